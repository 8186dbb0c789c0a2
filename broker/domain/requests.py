"""The bodies that clients send, and the replies that are not operations."""

from typing import Annotated, Any, Literal
from uuid import UUID

from msgspec import Meta, Struct

from broker.domain.grants import Limits
from broker.domain.inbox import Item
from broker.domain.operations import Status
from broker.domain.proposals import Proposal
from broker.domain.tokens import TOKEN
from broker.domain.tools import Band

Short = Annotated[str, Meta(min_length=1, max_length=256)]
WaitSeconds = Annotated[float, Meta(ge=0, le=86400, description="Cut to the host's bound, 60 by default")]
ProgressAfter = Annotated[int, Meta(ge=-1, description="Answer as soon as `progress.done` is above this")]
TakesGoAhead = Annotated[bool, Meta(description="False for a caller that cannot run an external tool")]
OneUsers = Annotated[
    str, Meta(max_length=16384, description="A front end's signed JWT: find only that user's operations")
]


class Request(Struct, kw_only=True, forbid_unknown_fields=True):
    schema_version: Literal[1] = 1


class OwnerRequest(Request, kw_only=True):
    request_id: UUID
    action: Short
    arguments: dict[str, Any] = {}


class DiscoverRequest(Request, kw_only=True):
    grant_id: UUID
    cursor: Short | None = None
    domain: Short | None = None


class PresenceRequest(Request, kw_only=True):
    active: bool
    connection: Short | None = None

    def __post_init__(self) -> None:
        if TOKEN.search(self.connection or ""):
            raise ValueError("`connection` is stored, so it must not hold a token")


class ExecuteRequest(Request, kw_only=True):
    request_id: UUID
    grant_id: UUID
    tool: Short
    arguments: dict[str, Any] = {}
    expected_revision: Short | None = None
    user_context: Annotated[str, Meta(max_length=16384, description="A front end's signed JWT")] | None = None
    progress_after: ProgressAfter | None = None
    takes_go_ahead: TakesGoAhead = True


class CancelRequest(Request, kw_only=True):
    grant_id: UUID
    operation_id: UUID
    user_context: OneUsers | None = None


class InspectRequest(CancelRequest, kw_only=True):
    wait_seconds: WaitSeconds | None = None
    progress_after: ProgressAfter | None = None
    takes_go_ahead: TakesGoAhead = True


class ReportRequest(CancelRequest, kw_only=True):
    outcome: Literal["succeeded", "failed", "unknown"]
    result: Any = None


class ReadinessRequest(Request, kw_only=True):
    grant_id: UUID | None = None
    cursor: Annotated[UUID, Meta(description="The `next_cursor` of an earlier reply")] | None = None


class LedgerRequest(Request, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50
    unreported_under: Annotated[UUID, Meta(description="Only this grant's open external calls")] | None = None
    waiting: Annotated[bool, Meta(description="Only the operations that wait for a person")] = False
    operation_id: Annotated[UUID, Meta(description="Only the one that answers this UUID")] | None = None
    grant_id: Annotated[UUID, Meta(description="Only those under this grant")] | None = None
    user_context: OneUsers | None = None


class WatchRequest(Request, kw_only=True):
    after: Annotated[int, Meta(ge=-1, description="The `position` of an earlier reply")] | None = None
    wait_seconds: WaitSeconds = 0


class ToolDescription(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None
    band: Band
    domain: str
    writes: bool
    discloses: bool
    external: bool = False
    """The caller runs it, once `execute` answers `running`, and then sends a `report`."""
    paths: tuple[str, ...] = ()
    """The arguments that hold paths. The caller of an external tool resolves them."""
    title: str | None = None
    hints: Annotated[dict[str, Any], Meta(description="Its server's annotations, as accepted")] | None = None
    method: Annotated[str, Meta(description="The MCP method that it serves, if not `tools/call`")] | None = (
        None
    )


class ToolPage(Struct, frozen=True):
    tools: list[ToolDescription]
    next_cursor: str | None


class Presence(Struct, frozen=True):
    active: bool
    heartbeat_seconds: int
    lapse_seconds: int


class GrantStatus(Struct, frozen=True, kw_only=True):
    grant_id: str
    state: str
    expires_at: str
    remaining: Limits
    capabilities: tuple[str, ...]
    tasks: tuple[str, ...]
    transmission: bool
    delegates: tuple[str, ...]
    on_behalf_of: str | None


class Readiness(Struct, frozen=True, kw_only=True):
    client_id: str
    name: str
    present: bool
    grants: list[GrantStatus]
    """The grant that was asked for, or else a page of the live ones."""
    tools_digest: str
    """Changes when the host's tools or rules do."""
    next_cursor: str | None = None


class LedgerEntry(Struct, frozen=True, kw_only=True):
    operation_id: str
    grant_id: str | None
    tool: str
    status: Status
    created_at: str
    error_code: str | None
    rules: tuple[str, ...]
    taken_by: str | None = None
    """For an external call that awaits a report, the request that has its go-ahead."""


class Ledger(Struct, frozen=True):
    operations: list[LedgerEntry]


class InboxPage(Struct, frozen=True, omit_defaults=True):
    items: list[Item]
    position: int
    proposals: list[Proposal] = []


class ReceiptLine(Struct, frozen=True):
    seq: int
    recorded_at: str
    kind: str
    client_id: str | None
    operation_id: str | None
    tool: str | None
    decision: str | None
    rules: tuple[str, ...]
    status: Status | None
    error_code: str | None = None


class ReceiptPage(Struct, frozen=True):
    receipts: list[ReceiptLine]
    client_names: dict[str, str]
    position: int
    skipped: int = 0
    """If `after` is -1 or left out: how many were passed over. After a `seq`, none ever is."""


class Ready(Struct):
    ready: bool


class Info(Struct, frozen=True, kw_only=True):
    version: str
    schema_version: int = 1
    ready: bool
    features: list[str]
