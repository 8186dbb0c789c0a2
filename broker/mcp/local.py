"""The backend of /mcp: the gate itself."""

from contextlib import suppress
from typing import Any, Literal

import msgspec

from broker.domain import requests as bodies
from broker.domain.actors import Actor
from broker.domain.bounds import HEARTBEAT_S
from broker.domain.errors import Refusal
from broker.domain.operations import Operation
from broker.gate.access import R
from broker.gate.gate import Gate
from broker.mcp.backend import WATCH_S, Portable

_GRANTS_NAMED = 100
_PRESENT = bodies.PresenceRequest(active=True, connection="mcp-http")


class LocalBackend:
    def __init__(self, gate: Gate, client: Actor) -> None:
        self._gate = gate
        self._client, self._client_id = client, client.id
        self._beat_at_ms = 0

    def _confined(self, request: R) -> R:
        return self._gate.confined(self._client, request) if self._client.grant_id else request

    async def keep_presence(self) -> None:
        """A heartbeat is a commit, so it is not spent on every request."""
        now_ms = self._gate.clock.now_ms()
        if abs(now_ms - self._beat_at_ms) >= HEARTBEAT_S * 1000:
            self._beat_at_ms = now_ms
            try:
                await self._gate.presence(self._client_id, _PRESENT)
            except Refusal:  # Whatever needs the disk reports its fault, and the rest still works.
                self._beat_at_ms = 0

    async def live_grants(self) -> list[str]:
        if self._client.grant_id:
            return [self._client.grant_id]
        return await self._gate.live_grants(self._client_id, _GRANTS_NAMED)

    async def readiness(self, request: bodies.ReadinessRequest) -> bodies.Readiness:
        return await self._gate.readiness(self._client_id, self._confined(request))

    async def discover(self, request: bodies.DiscoverRequest) -> bodies.ToolPage:
        return await self._gate.discover(self._client_id, self._confined(request))

    async def execute(self, request: bodies.ExecuteRequest) -> Operation:
        return _decoded(await self._gate.execute(self._client_id, self._confined(request)))

    async def inspect(self, request: bodies.InspectRequest) -> Operation:
        return _decoded(await self._gate.inspect(self._client_id, self._confined(request)))

    async def cancel(self, request: bodies.CancelRequest) -> Operation:
        return _decoded(await self._gate.cancel(self._client_id, self._confined(request)))

    async def ledger(self, request: bodies.LedgerRequest) -> bodies.Ledger:
        return await self._gate.ledger(self._client_id, self._confined(request))

    async def pause(self) -> bool:
        return await self._gate.wait_for_tools(WATCH_S)


class _Text(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    type: Literal["text"]
    text: str


class _Plain(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    """An upstream's result that every revision of the protocol carries as it is."""

    content: list[_Text]
    structured_content: dict[str, msgspec.Raw] | None = None
    is_error: bool | None = None
    meta: dict[str, Any] | None = msgspec.field(default=None, name="_meta")


def _decoded(operation: Operation) -> Operation:
    if operation.result is None:
        return operation
    with suppress(msgspec.ValidationError):
        plain = msgspec.json.decode(operation.result, type=_Plain)
        members = zip(_Plain.__struct_encode_fields__, msgspec.structs.astuple(plain), strict=True)
        portable = Portable({name: value for name, value in members if value is not None})
        return msgspec.structs.replace(operation, result=portable)
    return msgspec.structs.replace(operation, result=msgspec.json.decode(operation.result))
