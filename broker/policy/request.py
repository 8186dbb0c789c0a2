"""Facts in Cedar's JSON form, as schemas/broker.cedarschema declares them."""

import unicodedata
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict

from broker.arguments.cedar_types import InvalidFact
from broker.domain.errors import quoted
from broker.domain.facts import ChainedGrant, Facts, GrantFacts, Resource
from broker.domain.grants import Limits, Usage, User

Json = dict[str, Any]


def uid(kind: str, name: str) -> Json:
    return {"type": kind, "id": name}


def _datetime(text: str) -> Json:
    return {"__extn": {"fn": "datetime", "arg": text}}


def grant_record(grant: GrantFacts) -> Json:
    return {
        "id": grant.grant_id,
        "capabilities": grant.capabilities,
        "tasks": grant.tasks,
        "resources": grant.resources,
        "expires_at": _datetime(grant.expires_at),
        "revoked": grant.revoked,
        "transmission": grant.transmission,
        "require_user": grant.require_user,
        "delegates": grant.delegates,
        "limits": asdict(grant.limits),
    }


def client_entity(grant: GrantFacts) -> Json:
    attributes = {"name": grant.client_name, "read_only": grant.read_only}
    return {"uid": uid("Client", grant.client_id), "attrs": attributes, "parents": []}


def resource_entity(resource: Resource) -> Json:
    attributes: Json = {}
    parents = []
    if resource.type == "Task":
        attributes = {"task": resource.id}
    elif resource.type == "Record":
        attributes = {"scopes": resource.scopes}
        if resource.kind is not None:
            attributes["kind"] = resource.kind
        if resource.task is not None:
            attributes["task"] = resource.task
            parents = [uid("Task", resource.task)]
    elif resource.type == "Session" and resource.user:
        attributes = {"user": {"id": resource.user.id, "tenant": resource.user.tenant}}
    return {"uid": uid(resource.type, resource.id), "attrs": attributes, "parents": parents}


def _folded(path: str | None) -> str:
    """One spelling for all that macOS takes as the same name. Used everywhere, so that replays agree."""
    if path is None:
        raise InvalidFact("a path is given without the workspace")
    steps = [step for step in path.split("/") if step]
    if not path.startswith("/") or "." in steps or ".." in steps:
        raise InvalidFact(f"the path {quoted(path)} is not absolute and resolved")
    decomposed = unicodedata.normalize("NFD", "".join(f"{step}/" for step in steps))
    return unicodedata.normalize("NFD", decomposed.casefold())


def _in_workspace(facts: Facts, _: ChainedGrant, path: str | None) -> bool:
    return path is not None and _folded(path).startswith(_folded(facts.workspace))


def _above_workspace(facts: Facts, link: ChainedGrant, path: str | None) -> bool:
    if path is None or _in_workspace(facts, link, path):
        return False
    return _folded(facts.workspace).startswith(_folded(path))


Getter = Callable[[Facts, ChainedGrant, str | None], Any]

CONTEXT: dict[str, Getter] = {
    "grant": lambda facts, link, path: grant_record(link.grant),
    "tool": lambda facts, link, path: facts.tool,
    "now": lambda facts, link, path: _datetime(facts.now),
    "present": lambda facts, link, path: facts.present,
    "used": lambda facts, link, path: asdict(link.used),
    "cost": lambda facts, link, path: asdict(facts.cost),
    "path": lambda facts, link, path: path,
    "path_in_workspace": _in_workspace,
    "path_above_workspace": _above_workspace,
    "approvals": lambda facts, link, path: facts.approvals,
    "seen": lambda facts, link, path: facts.seen,
    "user": lambda facts, link, path: facts.user and asdict(facts.user),
}
"""Every attribute of the context but `input`. None is absent."""

_GRANT = (
    "id",
    "capabilities",
    "tasks",
    "resources",
    "expires_at",
    "revoked",
    "transmission",
    "require_user",
    "delegates",
)
ATTRIBUTES: Json = {
    "principal": dict.fromkeys(("name", "read_only")),
    "action": None,
    "resource": dict.fromkeys(("task", "kind", "scopes")) | {"user": dict.fromkeys(("id", "tenant"))},
    "context": dict.fromkeys((*CONTEXT, "input"))
    | {
        "grant": dict.fromkeys(_GRANT) | {"limits": dict.fromkeys(Limits.__struct_fields__)},
        "used": dict.fromkeys(Usage.__struct_fields__),
        "cost": dict.fromkeys(Usage.__struct_fields__),
        "user": dict.fromkeys(User.__struct_fields__),
    },
}
"""The schema's attributes, as a tree of names."""


def whole_context(facts: Facts, link: ChainedGrant, path: str | None, arguments: Json | None) -> Json:
    """The context as rules see it, with `arguments` already converted."""
    context = {name: get(facts, link, path) for name, get in CONTEXT.items()} | {"input": arguments}
    return {name: value for name, value in context.items() if value is not None}
