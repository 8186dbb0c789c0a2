"""The gate as one client reaches it: over the API for stdio, and directly for /mcp."""

from typing import Any, Protocol

from broker.domain import requests as bodies
from broker.domain.operations import Operation

WATCH_S = 1.0
"""Time between looks for a change in the list of tools."""


class Portable(dict[str, Any]):
    """An MCP result that is valid in every revision. Its members are left for msgspec to encode."""


class Backend(Protocol):
    """Each method raises a BrokerError for a request that has no answer."""

    async def live_grants(self) -> list[str]: ...

    async def readiness(self, request: bodies.ReadinessRequest) -> bodies.Readiness: ...

    async def discover(self, request: bodies.DiscoverRequest) -> bodies.ToolPage: ...

    async def execute(self, request: bodies.ExecuteRequest) -> Operation:
        """An operation's `result` is decoded JSON, here and below."""

    async def inspect(self, request: bodies.InspectRequest) -> Operation: ...

    async def cancel(self, request: bodies.CancelRequest) -> Operation: ...

    async def ledger(self, request: bodies.LedgerRequest) -> bodies.Ledger: ...

    async def pause(self) -> bool:
        """Waits until it is time to look for changes again. False when there will be no more."""
