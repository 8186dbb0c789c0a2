"""One request to Cedar and its answer, with the facts as schemas/broker.cedarschema declares them."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import asdict

from broker.arguments.cedar_types import InvalidFact
from broker.domain.errors import quoted
from broker.domain.facts import (
    WORKSPACE,
    ChainedGrant,
    Command,
    Email,
    Facts,
    GrantFacts,
    NamedFile,
    Resource,
    Sql,
    Url,
)
from broker.domain.grants import Limits, Usage, User

Json = dict[str, Any]

MAX_COMBINATIONS = 1_000
MAX_SHELL_COMBINATIONS = 2_500
_NONE = (None,)


class CedarRequest(Struct, frozen=True):
    """One of the combinations that a decision is made of."""

    facts: Facts
    arguments: Json | None
    """`context.input`, in Cedar's JSON form."""
    link: ChainedGrant
    resource: Resource = WORKSPACE
    path: str | None = None
    url: Url | None = None
    email: Email | None = None
    sql: Sql | None = None
    command: Command | None = None
    file: NamedFile | None = None
    """Given if `path` comes from a shell line."""


def requests(facts: Facts, arguments: Json | None) -> Iterator[CedarRequest]:
    if facts.commands or facts.files:
        yield from _shell_requests(facts, arguments)
        return
    items: list[Sequence[Any]] = [facts.paths or _NONE]
    if facts.urls or facts.emails or facts.sql:
        items += [facts.urls or _NONE, facts.emails or _NONE, facts.sql or _NONE]
        if prod(map(len, items)) > MAX_COMBINATIONS:
            message = f"the call's paths, URLs, addresses and SQL make over {MAX_COMBINATIONS} combinations"
            raise InvalidFact(message)
    for combination in product(facts.chain, facts.resources or (WORKSPACE,), *items):
        yield CedarRequest(facts, arguments, *combination)


def _shell_requests(facts: Facts, arguments: Json | None) -> Iterator[CedarRequest]:
    """A command meets its own files. One with a word that is not known may be handed any of the line's."""
    items: list[tuple[Command | None, str | None, NamedFile | None]] = []
    for index, command in enumerate(facts.commands or _NONE):
        meets_all = command is None or not command.literal
        files = {(f.path, f.written): f for f in facts.files if meets_all or f.command in (index, None)}
        own = [(command, path, None) for path in facts.paths]
        items += [*own, *((command, file.path, file) for file in files.values())] or [(command, None, None)]
    others = (facts.urls or _NONE, facts.emails or _NONE, facts.sql or _NONE)
    if len(items) * prod(map(len, others)) > MAX_SHELL_COMBINATIONS:
        raise InvalidFact(f"the call's commands and files make over {MAX_SHELL_COMBINATIONS} combinations")
    for link, resource, item, url, email, sql in product(
        facts.chain, facts.resources or (WORKSPACE,), items, *others
    ):
        yield CedarRequest(facts, arguments, link, resource, item[1], url, email, sql, item[0], item[2])


class Diagnostics(Struct):
    reason: list[str]
    errors: list[str]

    def failed(self) -> list[str]:
        """The rules that ended in an error."""
        return [found[1] for error in self.errors if (found := re.search(r"policy `(\S+)`:", error))]


class Answer(Struct):
    """As Cedar gives it, with each rule named by its `@id`."""

    decision: str
    diagnostics: Diagnostics


class Evaluator(Protocol):
    """Puts requests to Cedar under one set of rules: `Slices` quickly, and `Plain` as they are written."""

    def ask(self, request: CedarRequest) -> Answer: ...


def uid(kind: str, name: str) -> Json:
    return {"type": kind, "id": name}


def extension(function: str, text: str) -> Json:
    return {"__extn": {"fn": function, "arg": text}}


def grant_record(grant: GrantFacts) -> Json:
    return {
        "id": grant.grant_id,
        "capabilities": grant.capabilities,
        "tasks": grant.tasks,
        "resources": grant.resources,
        "expires_at": extension("datetime", grant.expires_at),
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


def _in_workspace(request: CedarRequest) -> bool:
    return request.path is not None and _folded(request.path).startswith(_folded(request.facts.workspace))


def _above_workspace(request: CedarRequest) -> bool:
    """Never for a shell line's files: `ls /` and `grep -r x ..` name such a folder, and change nothing."""
    if request.path is None or request.file or _in_workspace(request):
        return False
    return _folded(request.facts.workspace).startswith(_folded(request.path))


def _url(request: CedarRequest) -> Json | None:
    if (url := request.url) is None:
        return None
    parts = {"scheme": url.scheme, "host": url.host, "port": url.port, "path": url.path}
    return parts | {"ip": extension("ip", url.ip)} if url.ip else parts


def _tallies(request: CedarRequest) -> Json:
    values = request.link.tally.items()
    return {name: extension("decimal", value) if isinstance(value, str) else value for name, value in values}


CONTEXT: dict[str, Callable[[CedarRequest], Any]] = {
    "grant": lambda request: grant_record(request.link.grant),
    "tool": lambda request: request.facts.tool,
    "now": lambda request: extension("datetime", request.facts.now),
    "present": lambda request: request.facts.present,
    "used": lambda request: asdict(request.link.used),
    "cost": lambda request: asdict(request.facts.cost),
    "path": lambda request: request.path,
    "path_in_workspace": _in_workspace,
    "path_above_workspace": _above_workspace,
    "path_written": lambda request: bool(request.file and request.file.written),
    "url": _url,
    "email": lambda request: request.email and asdict(request.email),
    "sql": lambda request: request.sql and asdict(request.sql),
    "command": lambda request: request.command and asdict(request.command),
    "found": lambda request: request.facts.found or (),
    "unreadable": lambda request: request.facts.unreadable,
    "labels": lambda request: request.facts.labels,
    "tally": _tallies,
    "approvals": lambda request: request.facts.approvals,
    "seen": lambda request: request.facts.seen,
    "user": lambda request: request.facts.user and asdict(request.facts.user),
    "input": lambda request: request.arguments,
}
"""Every attribute of the context. None is absent."""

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
    "context": dict.fromkeys(CONTEXT)
    | {
        "grant": dict.fromkeys(_GRANT) | {"limits": dict.fromkeys(Limits.__struct_fields__)},
        "used": dict.fromkeys(Usage.__struct_fields__),
        "cost": dict.fromkeys(Usage.__struct_fields__),
        "user": dict.fromkeys(User.__struct_fields__),
        "url": dict.fromkeys(Url.__struct_fields__),
        "email": dict.fromkeys(Email.__struct_fields__),
        "sql": dict.fromkeys(Sql.__struct_fields__),
        "command": dict.fromkeys(Command.__struct_fields__),
    },
}
"""The schema's attributes, as a tree of names."""


def whole_context(request: CedarRequest) -> Json:
    """The context as rules see it."""
    return {name: value for name, get in CONTEXT.items() if (value := get(request)) is not None}
