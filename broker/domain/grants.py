"""Clients, people, grants and budgets."""

from msgspec import Struct

MAX_COUNT = 10**15
"""The largest limit or cost. Sums of such numbers stay far inside Cedar's 64-bit integers."""


class Limits(Struct, frozen=True):
    tool_calls: int = 0
    transmission_bytes: int = 0
    simulation_runs: int = 0


class Usage(Struct, frozen=True, omit_defaults=True):
    """What was spent, or would be. Negative in a charge that returns a reservation."""

    tool_calls: int = 0
    transmission_bytes: int = 0
    simulation_runs: int = 0
    simulated_seconds: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.tool_calls + other.tool_calls,
            self.transmission_bytes + other.transmission_bytes,
            self.simulation_runs + other.simulation_runs,
            self.simulated_seconds + other.simulated_seconds,
        )

    def __neg__(self) -> "Usage":
        return Usage(
            -self.tool_calls, -self.transmission_bytes, -self.simulation_runs, -self.simulated_seconds
        )


NOTHING = Usage()


class Client(Struct, frozen=True, kw_only=True):
    client_id: str
    name: str
    read_only: bool = False
    revoked: bool = False
    revision: int = 1


class Person(Struct, frozen=True, kw_only=True):
    """Someone who approves, answers and is acted for. The name is the id that rules see."""

    name: str
    email: str | None = None
    groups: tuple[str, ...] = ()
    tenant: str = ""


class User(Struct, frozen=True, kw_only=True):
    """Whom a call is made for: `context.user`."""

    id: str
    tenant: str = ""
    groups: tuple[str, ...] = ()

    def same_as(self, other: "User | None") -> bool:
        """A user's groups may change from call to call."""
        return other is not None and (self.tenant, self.id) == (other.tenant, other.id)


class Grant(Struct, frozen=True, kw_only=True):
    """A grant's terms. Only `revoked` ever changes."""

    grant_id: str
    client_id: str
    parent_id: str | None = None
    capabilities: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    transmission: bool = False
    limits: Limits = Limits()
    delegates: tuple[str, ...] = ()
    on_behalf_of: str | None = None
    require_user: bool = False
    created_at: str
    expires_at: str
    revoked: bool = False

    def state(self, now: str) -> str:
        """For display and housekeeping. Whether a call may go ahead is Cedar's to say."""
        return "revoked" if self.revoked else "expired" if now >= self.expires_at else "live"


def grant_scope(grant_id: str) -> str:
    """The resource that stands for every record made under a grant or its sub-grants."""
    return f"grant:{grant_id}"


def remaining(budgets: list[tuple[Limits, Usage]]) -> Limits:
    """What a grant can still spend, given its own budget and each ancestor's."""
    calls = size = runs = MAX_COUNT
    for limits, used in budgets:
        calls = min(calls, limits.tool_calls - used.tool_calls)
        size = min(size, limits.transmission_bytes - used.transmission_bytes)
        runs = min(runs, limits.simulation_runs - used.simulation_runs)
    return Limits(max(0, calls), max(0, size), max(0, runs))
