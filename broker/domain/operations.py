"""An operation's life cycle, and the shape in which it is answered."""

from typing import Any, Literal

from msgspec import Struct

from broker.domain.errors import BrokerError, Forbidden
from broker.domain.grants import Limits

Status = Literal[
    "pending_approval", "running", "cancelling", "succeeded", "failed", "cancelled", "unknown", "denied"
]

TRANSITIONS: dict[Status | None, frozenset[Status]] = {
    None: frozenset({"denied", "pending_approval", "running"}),
    # A restored backup cannot tell whether a waiting call was approved since, so that ends as unknown.
    "pending_approval": frozenset({"pending_approval", "denied", "cancelled", "running", "unknown"}),
    "running": frozenset({"cancelling", "succeeded", "failed", "cancelled", "unknown"}),
    # Work may finish, or be lost, before it notices that it was asked to stop.
    "cancelling": frozenset({"succeeded", "failed", "cancelled", "unknown"}),
}
"""Every change of status. None is an operation not yet decided; a status with no row is final."""


class Problem(Struct, frozen=True, kw_only=True):
    code: str
    rules: tuple[str, ...] = ()
    message: str
    hint: str | None = None
    retry_at: str | None = None
    """If only tallies with a window stand in the way: when the same call would pass them."""

    @classmethod
    def of(cls, error: BrokerError) -> "Problem":
        rules = error.rules if isinstance(error, Forbidden) else ()
        return cls(code=error.code, rules=rules, message=error.message, hint=error.hint)


class ReceiptRef(Struct, frozen=True):
    seq: int
    hash: str


NO_RECEIPT = ReceiptRef(-1, "")


class Progress(Struct, frozen=True):
    done: int
    total: int
    """0 if it is not known."""


class Waiting(Struct, frozen=True, kw_only=True):
    """Why an operation waits for a person, and until when."""

    rules: tuple[str, ...] = ()
    message: str
    hint: str
    expires_at: str


class GoAhead(Struct, frozen=True):
    """Tells the caller of an external tool to run it now."""

    report_by: str
    arguments: dict[str, Any]
    """Those that were decided in another form than they were sent in, such as a URL. Use these."""


class Operation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    operation_id: str
    tool: str
    status: Status
    result: Any
    error: Problem | None
    remaining: Limits | None
    receipt: ReceiptRef
    progress: Progress | None = None
    waiting: Waiting | None = None
    go_ahead: GoAhead | None = None

    @property
    def finished(self) -> bool:
        return self.status not in TRANSITIONS

    @property
    def http_status(self) -> int:
        return 403 if self.status == "denied" else 200 if self.finished else 202


class ErrorReply(Struct, frozen=True):
    """The answer to a request that made no operation."""

    error: Problem
