"""An imagined call: the table that policy tests and `policy explain` share, and its facts.

Whatever the table leaves out is as harmless as can be: a live grant that includes the call, with budget
to spare. So a test states only what it is about.
"""

import posixpath
from collections.abc import Iterator
from copy import deepcopy
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

from msgspec.structs import replace
from pydantic import AfterValidator, AwareDatetime, BeforeValidator, Field, StrictBool

from broker.arguments.cedar_types import InvalidFact, Type, input_type, to_cedar
from broker.arguments.contents import read_contents
from broker.arguments.schemas import Arguments
from broker.arguments.shell_files import Disk
from broker.arguments.uris import file_paths
from broker.config.models import StrictModel
from broker.domain import times
from broker.domain.errors import invalid, nearest, quoted
from broker.domain.facts import WORKSPACE, ChainedGrant, Facts, GrantFacts, Resource
from broker.domain.grants import MAX_COUNT, Limits, Usage, User, grant_scope
from broker.domain.tools import BUILTIN_DOMAINS, Catalog, ToolSpec

DEFAULT_NOW = datetime(2030, 1, 7, 12, tzinfo=UTC)
"""A Monday at noon."""
DEFAULT_LIMIT = 10**9
DEFAULT_WORKSPACE = "/var/lib/broker"
_HOUR_MS = 3_600_000
_BLANK = {"String": "", "Long": 0, "decimal": 0, "Bool": False, "Set": ()}


def _resolved(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"the path {quoted(path)} is not absolute")
    return posixpath.normpath("/" + path.lstrip("/"))


def _printable_instant(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise ValueError("the year is not from 1970 to 9998")
    return moment


def _by_name(*fields: str) -> BeforeValidator:
    """Lets `user = "ada"` stand for the table `user.id = "ada"`."""
    return BeforeValidator(lambda value: dict.fromkeys(fields, value) if isinstance(value, str) else value)


Count = Annotated[int, Field(strict=True, ge=0, le=MAX_COUNT)]
Instant = Annotated[AwareDatetime, AfterValidator(_printable_instant)]
AbsolutePath = Annotated[str, AfterValidator(_resolved)]


class LimitsTable(StrictModel):
    tool_calls: Count = DEFAULT_LIMIT
    transmission_bytes: Count = DEFAULT_LIMIT
    simulation_runs: Count = DEFAULT_LIMIT


class UsageTable(StrictModel):
    tool_calls: Count = 0
    transmission_bytes: Count = 0
    simulation_runs: Count = 0
    simulated_seconds: Count = 0


class GrantTable(StrictModel):
    id: str | None = None
    capabilities: tuple[str, ...] | None = None
    tasks: tuple[str, ...] | None = None
    resources: tuple[str, ...] = ()
    expires_at: Instant | None = None
    revoked: StrictBool = False
    transmission: StrictBool = True
    require_user: StrictBool = False
    delegates: tuple[str, ...] = ()
    limits: LimitsTable = LimitsTable()


class ClientTable(StrictModel):
    id: str = "client"
    name: str = "agent"
    read_only: StrictBool = False


class LinkTable(StrictModel):
    grant: Annotated[GrantTable, _by_name("id")] = GrantTable()
    client: Annotated[ClientTable, _by_name("id", "name")] = ClientTable()
    used: UsageTable = UsageTable()
    tally: dict[str, Any] = Field(default_factory=dict)
    """The values that rules see, whatever the history."""


class UserTable(StrictModel):
    id: str = "user"
    tenant: str = ""
    groups: tuple[str, ...] = ()


class RecordTable(StrictModel):
    id: str = "record"
    kind: Literal["experiment", "revision", "preparation", "evidence", "artifact"] = "experiment"
    own: StrictBool = True
    """Whether it was made under this grant."""


class SessionTable(StrictModel):
    user: UserTable | None = None


class CallTable(LinkTable):
    tool: str
    action: Literal["call", "release"] = "call"
    arguments: dict[str, Any] = Field(default_factory=dict)
    now: Instant = DEFAULT_NOW
    present: StrictBool = True
    cost: UsageTable = UsageTable()
    task: str | None = None
    record: RecordTable | None = None
    session: SessionTable | None = None
    approvals: tuple[str, ...] = ()
    seen: tuple[str, ...] = ()
    user: Annotated[UserTable | None, _by_name("id")] = None
    workspace: AbsolutePath = DEFAULT_WORKSPACE
    ancestors: tuple[LinkTable, ...] = ()
    result: Any = None
    labels: tuple[str, ...] = ()
    found: tuple[str, ...] = ()
    folder: str = "/project"
    """Where a shell line runs. Its home is /home/agent."""
    files: tuple[str, ...] = ()
    """The files that exist for a shell line, absolute or within `folder`."""
    unreadable: tuple[Literal["url", "email", "sql", "command", "text"], ...] = ()
    """These three are added to what the tool, the rules and the scan give."""


class ImaginedCall(CallTable):
    history: tuple[dict[str, Any], ...] = ()
    """Earlier calls. history.py reads them."""
    lenient: StrictBool = False
    """For a call that is put to two sets of rules: a tally or a scan that a set lacks is left out, and a
    test may expect the denial that comes of an error."""


class _ImaginedDisk(Disk):
    """Holds a call's `files` and the folders above them, so that a test gives one answer on every machine."""

    def __init__(self, call: CallTable) -> None:
        super().__init__(call.folder, "/home/agent")
        files = [PurePosixPath(self.real(f"{call.folder}/" * (f[:1] != "/") + f)) for f in (".", *call.files)]
        self._all = {path for file in files for path in (file, *file.parents)}

    def real(self, path: str) -> str:
        return posixpath.normpath(path)

    def exists(self, path: str) -> bool:
        return PurePosixPath(self.real(path)) in self._all

    def entries(self, folder: str) -> Iterator[str]:
        return (path.name for path in self._all if path.name and str(path.parent) == self.real(folder))


class Imagined(NamedTuple):
    facts: Facts
    """As the gate has them before it scans, labels and counts."""
    arguments: list[object]
    """What a scan of the call reads: redacted arguments too, and URLs both as sent and as parsed."""


def tool_named(name: str, catalog: Catalog) -> ToolSpec:
    tools = {tool.id: tool for tool in catalog.tools}
    if name not in tools:
        raise invalid(f"there is no tool {quoted(name)}", nearest(name, tools))
    return tools[name]


def imagine(call: CallTable, catalog: Catalog, chain: tuple[ChainedGrant, ...] | None = None) -> Imagined:
    """The call's facts, under a real grant's `chain` if one is given. Raises Refusal."""
    tool, at_call = tool_named(call.tool, catalog), call.action == "call"
    if call.arguments and not at_call:
        raise invalid("a release has no `arguments`", "give the result's size as `cost.transmission_bytes`")
    if call.result is not None and at_call:
        raise invalid("a call has no `result`", 'it is decided at its release: add `action = "release"`')
    given = Arguments(tool.input_schema).settle(deepcopy(call.arguments)) if at_call else {}
    if tool.reads_resources and "uri" in given and (named := file_paths(given["uri"])):
        given["paths"] = [f"/{path.lstrip('/')}" for path in named]
    contents = read_contents(given, tool, _ImaginedDisk(call).find)
    arguments = _arguments(given, tool) if at_call else None
    task = call.task or (call.arguments.get("task") if tool.domain in BUILTIN_DOMAINS else None)
    if chain is None:
        links = enumerate((call, *call.ancestors))
        chain = tuple(_link(table, level, call, task) for level, table in links)
    paths = tuple(dict.fromkeys(_paths(given, tool)))
    facts = Facts(
        action=call.action,
        tool=tool.id,
        now=times.to_text(times.from_datetime(call.now)),
        chain=chain,
        resources=(_resource(call, task, chain),),
        present=call.present,
        cost=replace(least_cost(tool, arguments), **call.cost.model_dump(exclude_unset=True)),
        input=arguments,
        paths=paths,
        workspace=call.workspace if paths or contents.files else None,
        approvals=call.approvals,
        seen=call.seen,
        user=_user(call.user),
        labels=tuple(dict.fromkeys((*tool.labels, *call.labels))),
        urls=contents.urls,
        emails=contents.emails,
        sql=contents.sql,
        commands=contents.commands,
        files=contents.files,
        unreadable=tuple(dict.fromkeys((*contents.unreadable, *call.unreadable))),
    )
    return Imagined(facts, [given, call.arguments])


def least_cost(tool: ToolSpec, arguments: dict[str, Any] | None) -> Usage:
    """The least that a call with these arguments costs or, with none, its release."""
    if arguments is None:
        return Usage(transmission_bytes=int(tool.discloses))
    runs = max(1, int(arguments.get("runs") or 1)) if tool.id == "simulation.start" else 0
    return Usage(tool_calls=1, simulation_runs=runs)


def _arguments(given: dict[str, Any], tool: ToolSpec) -> dict[str, Any]:
    declared = input_type(tool.input_schema, tool.redact)
    arguments = {
        name: value for name, value in _completed(given, declared).items() if name not in tool.redact
    }
    for name in tool.paths:
        if given.get(name) is not None and name in arguments:
            resolved = list(_paths({name: given[name]}, tool))
            arguments[name] = resolved if isinstance(given[name], list) else resolved[0]
    try:
        to_cedar(arguments, declared, "arguments")
    except InvalidFact as misfit:
        raise invalid(str(misfit), "`broker policy schema` prints the types") from None
    return arguments


def _completed(value: Any, declared: Type) -> Any:
    """`value` with its defaults, and a blank for each required field that is left out."""
    if declared.element and isinstance(value, list):
        return [_completed(item, declared.element) for item in value]
    if declared.kind != "Record" or not isinstance(value, dict):
        return value
    known = (*declared.fields, *declared.hidden)
    for name in value:
        if name not in known:
            raise invalid(f"there is no argument {quoted(name)}", nearest(name, known))
    blanks = {name: _BLANK.get(declared.fields[name].kind, {}) for name in declared.required}
    return {
        name: _completed(item, declared.fields[name]) if name in declared.fields else item
        for name, item in (blanks | declared.defaults | value).items()
    }


def _paths(arguments: dict[str, Any], tool: ToolSpec) -> Iterator[str]:
    """`..` is resolved by name alone: an imagined call follows no link."""
    for name in tool.paths:
        if (value := arguments.get(name)) is None:
            continue
        for path in value if isinstance(value, list) else [value]:
            try:
                yield _resolved(str(path))
            except ValueError as error:
                raise invalid(str(error), "an imagined call has no working folder") from None


def _link(table: LinkTable, level: int, call: CallTable, task: str | None) -> ChainedGrant:
    terms = table.grant
    grant_id = terms.id or (f"ancestor-{level}" if level else "grant")
    end = (
        times.from_datetime(terms.expires_at)
        if terms.expires_at
        else times.from_datetime(call.now) + _HOUR_MS
    )
    grant = GrantFacts(
        grant_id=grant_id,
        client_id=table.client.id,
        client_name=table.client.name,
        read_only=table.client.read_only,
        capabilities=(call.tool,) if terms.capabilities is None else terms.capabilities,
        tasks=terms.tasks if terms.tasks is not None else (task,) if task else (),
        resources=(*terms.resources, grant_scope(grant_id)),
        expires_at=times.to_text(end),
        revoked=terms.revoked,
        transmission=terms.transmission,
        require_user=terms.require_user,
        delegates=terms.delegates,
        limits=Limits(**terms.limits.model_dump()),
    )
    return ChainedGrant(grant, Usage(**table.used.model_dump()))


def _resource(call: CallTable, task: str | None, chain: tuple[ChainedGrant, ...]) -> Resource:
    if call.session:
        if call.record or call.task:
            raise invalid("a call on a `session` has no `record` or `task`")
        return Resource("Session", "session", user=_user(call.session.user))
    if call.record:
        made_under = [grant_scope(link.grant.grant_id) for link in chain if call.record.own]
        return Resource("Record", call.record.id, task, call.record.kind, (call.record.id, *made_under))
    return Resource("Task", task) if task else WORKSPACE


def _user(table: UserTable | None) -> User | None:
    return User(id=table.id, tenant=table.tenant, groups=table.groups) if table else None
