"""The OpenAPI document, made from the same table and types that serve the requests."""

from collections.abc import Collection
from importlib.metadata import version
from typing import Any

from msgspec import json
from pydantic.json_schema import models_json_schema

from broker.admin.actions import Action
from broker.admin.role_rules import role_actions
from broker.api.routes import ROUTES, Route
from broker.domain.operations import ErrorReply, Operation
from broker.domain.requests import Info, OwnerRequest, Ready

_ERRORS = {
    400: "The request is malformed",
    401: "The credential is missing, ended or of another role",
    404: "Something that it names does not exist",
    409: "Its UUID was used for another request",
    413: "It is too large",
    429: "The client has reached one of its bounds",
    503: "The host cannot write its record; send it again with the same UUID",
}
_OPERATION_STATUSES = {200: "The operation has ended", 202: "It runs or waits", 403: "It was denied"}


def _action_schemas(actions: Collection[Action], frame: dict[str, Any]) -> dict[str, Any]:
    """A request for each action, and the types of its arguments."""
    references, found = models_json_schema(
        [(action.arguments, "validation") for action in actions],
        ref_template="#/components/schemas/arguments.{model}",
    )
    schemas = {f"arguments.{name}": schema for name, schema in found.get("$defs", {}).items()}
    for action in actions:
        reference = references[action.arguments, "validation"]
        own = {"action": {"const": action.name}, "arguments": reference}
        needs_arguments = schemas[reference["$ref"].rpartition("/")[2]].keys() & {"required", "oneOf"}
        schemas[f"action.{action.name}"] = frame | {
            "title": action.name,
            "description": action.description,
            "properties": frame["properties"] | own,
            "required": [*frame["required"], "arguments"] if needs_arguments else frame["required"],
        }
    return schemas


def document(actions: Collection[Action] = ()) -> dict[str, Any]:
    """Given a host's `actions`, it describes the arguments of each."""
    types = list(dict.fromkeys([ErrorReply, Info, Ready, *(t for r in ROUTES for t in (r.request, r.reply))]))
    references, schemas = json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {t: {"application/json": {"schema": ref}} for t, ref in zip(types, references, strict=True)}
    schemas |= _action_schemas(actions, schemas[OwnerRequest.__name__])

    def request(route: Route) -> dict[str, Any]:
        if route.request is not OwnerRequest or not actions:
            return content[route.request]
        names = [a.name for a in actions if route.role == "owner" or a.for_people or a.name in role_actions()]
        choices = [{"$ref": f"#/components/schemas/action.{name}"} for name in names]
        return {"application/json": {"schema": {"oneOf": choices}}}

    def responses(kind: type, statuses: dict[int, str]) -> dict[str, Any]:
        return {str(code): {"description": text, "content": content[kind]} for code, text in statuses.items()}

    errors = responses(ErrorReply, _ERRORS)
    paths: dict[str, Any] = {
        route.path: {
            "post": {
                "operationId": route.path.removeprefix("/v1/").replace("/", "_"),
                "summary": route.summary,
                "security": [{route.role: []}],
                "requestBody": {"required": True, "content": request(route)},
                "responses": errors
                | responses(ErrorReply, {403: "No role reaches it"} if route.role == "person" else {})
                | responses(route.reply, _OPERATION_STATUSES if route.reply is Operation else {200: "OK"}),
            }
        }
        for route in ROUTES
    }
    info = {"operationId": "info", "summary": "Version, readiness and features"}
    paths["/v1/info"] = {"get": {**info, "responses": responses(Info, {200: "OK"})}}
    ready = {"operationId": "ready", "summary": "200 on the active host alone, and else 503"}
    paths["/v1/ready"] = {"get": {**ready, "responses": responses(Ready, {200: "OK"})}}
    bearers = {
        role: {"type": "http", "scheme": "bearer"} for role in sorted({route.role for route in ROUTES})
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "broker", "version": version("broker")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": bearers},
    }
