"""Every bound on size, nesting, queues, rates and time. Each is a key of `[bounds]` in broker.toml."""

from dataclasses import dataclass, field
from typing import Any

BULK_BYTES = 256 << 10
"""JSON from an upstream that is larger than this is passed on as text, and not as objects."""

HEARTBEAT_S = 30
PRESENCE_LAPSE_S = 90
MAX_GRANT_S = 366 * 24 * 3600
SMALL_BYTES = 1 << 15
"""A result of this size, or less, needs no room in `buffered_bytes`."""
SHORTEST_ID = 4
"""A command takes this many characters, or more, as the start of an id."""


def _bound(default: int | None, meaning: str) -> Any:
    return field(default=default, metadata={"description": meaning, "gt": 0, "le": 10**9, "strict": True})


@dataclass(frozen=True)
class Bounds:
    request_bytes: int = _bound(1 << 20, "Size of a request's body")
    nesting_depth: int = _bound(32, "Depth of objects and arrays in a request")
    result_bytes: int = _bound(8 << 20, "Size of one result; a larger one is withheld")
    page_items: int = _bound(50, "Tools or experiments on one page")
    open_requests_per_client: int = _bound(512, "Requests of one client that the host holds at once")
    open_connections: int = _bound(4096, "Connections of all clients, up to half the limit on open files")
    buffered_bytes_per_client: int = _bound(32 << 20, "Room for a client's large replies, and for its bodies")
    buffered_bytes: int = _bound(128 << 20, "The same for all clients together")
    stall_s: int = _bound(20, "How long a reply may lie unread, or a MiB of a body take to arrive")
    running_per_client: int = _bound(128, "Operations of one client that run at once")
    waiting_per_client: int = _bound(1000, "Operations of one client that wait for a person")
    connections_per_client: int = _bound(64, "Named presence connections; the stalest makes way")
    refusal_burst: int = _bound(1000, "Denials that one client may cause at once; each 4 KiB counts as one")
    refusals_per_minute: int = _bound(60, "Rate at which that allowance returns")
    refusal_time_s: int = _bound(6, "Time in a minute for one client's slow calls that are not admitted")
    refusal_summary_s: int = _bound(60, "Time between receipts that count the refused requests")
    account_connections: int = _bound(100, "People connected at once to one `per-user` upstream")
    account_idle_s: int = _bound(300, "How long a person's connection to it stays open with no call")
    delegation_depth: int = _bound(4, "Sub-grants below an owner's grant")
    archive_backlog: int = _bound(5_000_000, "Receipts waiting for the archive, past which calls are refused")
    wait_s: int = _bound(60, "Longest that one request waits; a longer `wait_seconds` is cut to this")
    approval_wait_s: int = _bound(24 * 3600, "How long a call, question or task waits for a person")
    denial_memory_s: int = _bound(3600, "How long a person's denial answers the same call")
    sign_ins_per_minute: int = _bound(120, "Sign-ins from one address; also OAuth registrations and tokens")
    user_context_s: int = _bound(900, "Longest lifetime of a signed user context")
    result_retention_s: int = _bound(7 * 24 * 3600, "How long a finished operation's result can be read")
    conversation_retention_s: int = _bound(30 * 24 * 3600, "How long an event of a conversation can be read")
    retention_days: int | None = _bound(None, "Age at which receipts are erased; left out, they never are")
