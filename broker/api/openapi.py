"""The OpenAPI document, made from the same table and types that serve the requests."""

from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from msgspec import json

from broker.api.routes import ROUTES
from broker.domain.operations import ErrorReply, Operation
from broker.domain.requests import Info

_ERRORS = (400, 401, 404, 409, 413, 429, 503)
_OPERATION_STATUSES = {200: "The operation has ended", 202: "It runs or waits", 403: "It was denied"}


def document() -> dict[str, Any]:
    types = list(dict.fromkeys([ErrorReply, Info, *(t for r in ROUTES for t in (r.request, r.reply))]))
    references, schemas = json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {t: {"application/json": {"schema": ref}} for t, ref in zip(types, references, strict=True)}

    def responses(kind: type, statuses: dict[int, str]) -> dict[str, Any]:
        return {str(code): {"description": text, "content": content[kind]} for code, text in statuses.items()}

    errors = responses(
        ErrorReply, {code: HTTPStatus(code).name.lower().replace("_", " ") for code in _ERRORS}
    )
    paths: dict[str, Any] = {
        route.path: {
            "post": {
                "operationId": route.path.removeprefix("/v1/").replace("/", "_"),
                "summary": route.summary,
                "security": [{route.role: []}],
                "requestBody": {"required": True, "content": content[route.request]},
                "responses": errors
                | responses(route.reply, _OPERATION_STATUSES if route.reply is Operation else {200: "OK"}),
            }
        }
        for route in ROUTES
    }
    info = {"operationId": "info", "summary": "Version, readiness and features"}
    paths["/v1/info"] = {"get": {**info, "responses": responses(Info, {200: "OK"})}}
    bearers = {
        role: {"type": "http", "scheme": "bearer"} for role in sorted({route.role for route in ROUTES})
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "broker", "version": version("broker")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": bearers},
    }
