"""The question put to Cedar, and its answer. A receipt holds the facts, so anyone can ask again."""

from typing import Any, Literal

from msgspec import Struct

from broker.domain.actors import Actor
from broker.domain.grants import NOTHING, Client, Grant, Limits, Usage, User, grant_scope

Decision = Literal["allow", "deny", "pending"]


class GrantFacts(Struct, frozen=True, kw_only=True, cache_hash=True, omit_defaults=True):
    """A grant and its client. Hashable, and the same from call to call."""

    grant_id: str
    client_id: str
    client_name: str
    read_only: bool = False
    capabilities: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    """Record ids and `grant:ID` scopes, the grant's own among them."""
    expires_at: str
    revoked: bool = False
    transmission: bool = False
    require_user: bool = False
    delegates: tuple[str, ...] = ()
    limits: Limits


def grant_facts(grant: Grant, client: Client) -> GrantFacts:
    return GrantFacts(
        grant_id=grant.grant_id,
        client_id=client.client_id,
        client_name=client.name,
        read_only=client.read_only,
        capabilities=grant.capabilities,
        tasks=grant.tasks,
        resources=(grant_scope(grant.grant_id), *grant.resources),
        expires_at=grant.expires_at,
        revoked=grant.revoked,
        transmission=grant.transmission,
        require_user=grant.require_user,
        delegates=grant.delegates,
        limits=grant.limits,
    )


class ChainedGrant(Struct, frozen=True, omit_defaults=True):
    """One grant of a chain, with what it had spent before this decision."""

    grant: GrantFacts
    used: Usage
    tally: dict[str, int | str] = {}
    """The tallies that rules read or the call counts in, under this grant's keys. A decimal is its text."""


class Resource(Struct, frozen=True, omit_defaults=True):
    type: Literal["Workspace", "Task", "Record", "Session"]
    id: str
    task: str | None = None
    """A record's task."""
    kind: str | None = None
    """A record's kind: experiment, revision, preparation, evidence or artifact."""
    scopes: tuple[str, ...] = ()
    """A grant reaches a record if its `resources` hold any of these."""
    user: User | None = None
    """Whom a conversation session is with (id and tenant); none for the owner's."""


WORKSPACE = Resource("Workspace", "workspace")


DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}


class Url(Struct, frozen=True, omit_defaults=True):
    scheme: str
    host: str
    """In lower case and ASCII, with no final dot. An IPv6 address is in brackets."""
    port: int
    """The one written, else the scheme's own, else 0."""
    path: str
    ip: str | None = None
    """The host as Cedar's `ip()` takes it, if it is an address. One mapped from IPv4 is given as IPv4."""


class Email(Struct, frozen=True):
    address: str
    domain: str


SQL_KINDS = ("select", "insert", "update", "delete", "create", "drop", "alter", "other")


class Sql(Struct, frozen=True):
    """What all the statements of one text do and name. Each is sorted."""

    kinds: tuple[str, ...]
    tables: tuple[str, ...]
    functions: tuple[str, ...]


class Command(Struct, frozen=True):
    """One simple command of a shell line."""

    program: str
    arguments: tuple[str, ...]
    """Sorted, and each once."""
    line: str
    literal: bool
    alone: bool


class NamedFile(Struct, frozen=True, omit_defaults=True):
    """A file that a shell line redirects, or that one of its words names."""

    path: str
    written: bool = False
    command: int | None = None
    """The index of its command. None if it is not any one command's."""


class Contents(Struct, frozen=True, omit_defaults=True):
    """What was read from the arguments that a tool declares to hold URLs, addresses, SQL or shell lines."""

    urls: tuple[Url, ...] = ()
    emails: tuple[Email, ...] = ()
    sql: tuple[Sql, ...] = ()
    commands: tuple[Command, ...] = ()
    files: tuple[NamedFile, ...] = ()
    unreadable: tuple[str, ...] = ()
    """The kinds that could not be read: `url`, `email`, `sql` or `command`."""


class Facts(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Decided for each combination of a grant, a resource, a path, a URL, an address, SQL and a command."""

    action: Literal["call", "release"]
    tool: str
    now: str
    chain: tuple[ChainedGrant, ...]
    """The caller's grant, then its ancestors."""
    resources: tuple[Resource, ...] = (WORKSPACE,)
    present: bool = False
    cost: Usage = NOTHING
    input: dict[str, Any] | None = None
    """The validated arguments as JSON, defaults filled in, less the redacted ones. None at release."""
    paths: tuple[str, ...] = ()
    workspace: str | None = None
    """The workspace's resolved folder, given whenever there are `paths` or `files`."""
    approvals: tuple[str, ...] = ()
    seen: tuple[str, ...] = ()
    user: User | None = None
    labels: tuple[str, ...] = ()
    """The call's own: its tool's, and those that rules added."""
    urls: tuple[Url, ...] = ()
    emails: tuple[Email, ...] = ()
    sql: tuple[Sql, ...] = ()
    commands: tuple[Command, ...] = ()
    files: tuple[NamedFile, ...] = ()
    found: tuple[str, ...] | None = None
    """The kinds of sensitive text in the arguments or the result. None if they were not scanned."""
    unreadable: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    """Why a label or a tally could not be worked out. Any fault denies."""


class Rule(Struct, frozen=True, omit_defaults=True):
    """A `forbid` that applied, with the figures of this call in its message and hint."""

    id: str
    message: str
    hint: str | None = None
    approver: str | None = None
    quorum: int = 0
    """How many different members of that group must approve. 0 is any one approver, or the owner."""
    approved_by: tuple[str, ...] = ()
    """While it waits for its quorum: who has approved."""

    def takes_vote_of(self, actor: Actor) -> bool:
        return actor.person is not None and actor.id not in self.approved_by


class Verdict(Struct, frozen=True):
    decision: Decision
    rules: tuple[Rule, ...] = ()
    errors: tuple[str, ...] = ()
    """Evaluation errors. Any error denies."""
    shadow: tuple[str, ...] = ()
    """The `@shadow` rules that applied."""

    @property
    def rule_ids(self) -> tuple[str, ...]:
        return tuple(rule.id for rule in self.rules) if self.rules else ()
