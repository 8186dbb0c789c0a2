"""One request to /v1 or /mcp, from its credential until its reply has left.

All clients share one event loop and one heap. So a request takes room before its body is read or a large
result is loaded, and the loop's time that no grant pays for is repaid by waiting; see shares.py.
It works at the ASGI level, where the governed call's time is saved.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from time import monotonic, thread_time
from types import coroutine
from typing import Any, NamedTuple, TypeVar

from broker.api.shares import Room, Share, Shares
from broker.domain.actors import Actor, Role
from broker.domain.bounds import SMALL_BYTES
from broker.domain.errors import Refusal, invalid
from broker.domain.tokens import Audience
from broker.domain.transport import TRANSPORT, Transport
from broker.gate.gate import as_refusal
from broker.host.connections import Connection
from broker.host.host import Host

T = TypeVar("T")
Reply = tuple[int, bytes]
"""A status, and JSON."""

_JSON = [(b"content-type", b"application/json"), (b"cache-control", b"no-store")]
_JSON_LINES = b"".join(b"%s: %s\r\n" % header for header in _JSON)
_EXTRA_HEADERS = {
    405: [(b"allow", b"POST")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}
_SLICE_BYTES = 1 << 16
_SMALL_BODY_BYTES = 1 << 13
_PARSED_PER_BYTE = 4
"""A body is held as objects too, which take more than its text."""


class Endpoint(NamedTuple):
    answer: Callable[["Exchange"], Awaitable[Reply | None]]
    """Begins with `Exchange.read`. It gives None if it has sent the reply itself."""
    refuse: Callable[[Refusal, bytes], Reply]
    """Is given as much of the body as was read."""
    audience: Audience = "api"
    challenge: Callable[[Any], bytes] = lambda scope: b"Bearer"
    """The `WWW-Authenticate` of a 401."""


class Exchange(Transport):
    def __init__(self, host: Host, shares: Shares, scope: Any, receive: Any, send: Any) -> None:
        self.scope, self.receive, self._send = scope, receive, send
        self.body = b""
        self._host, self._shares = host, shares
        self._connection: Connection = scope["state"]["connection"]
        self._share: Share | None = None
        self._held: dict[Room, int] = {}
        self._actor: Actor | None = None
        self._is_counted = False
        self._debt_s = 0.0
        self._audience: Audience = "api"
        self._free, self._metering = True, False

    async def serve(self, endpoint: Endpoint) -> None:
        token, self._audience = TRANSPORT.set(self), endpoint.audience
        try:
            await self.metered(self._serve(endpoint))
        except asyncio.CancelledError:
            if not self._connection.is_gone:  # Else the host is stopping, and uvicorn would log a failure.
                raise
        finally:
            TRANSPORT.reset(token)
            self.body = b""
            for room in self._held:
                self._hold(room, 0)
            if self._share:
                self._share.open_requests -= 1
                self._share = None

    async def _serve(self, endpoint: Endpoint) -> None:
        try:
            reply = await endpoint.answer(self)
        except Exception as error:
            # Under another name, the error would be in a cycle with this frame, and keep the whole request.
            reply = endpoint.refuse(as_refusal(error), self.body)
            if isinstance(error, Refusal):
                self.refused(error)
        if reply:
            status, body = reply
            is_small = len(body) <= SMALL_BYTES
            if status == 200 and is_small and self._connection.reply_at_once(self._send, _JSON_LINES, body):
                return
            headers = [*_JSON, (b"content-length", b"%d" % len(body)), *_EXTRA_HEADERS.get(status, ())]
            if status == 401:
                headers.append((b"www-authenticate", endpoint.challenge(self.scope)))
            send = self._send if is_small else self.send
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    async def read(self, role: Role, parse: Callable[[bytes], T], limit_bytes: int = 0) -> tuple[Actor, T]:
        gate, (token, size) = self._host.gate, _token_and_size(self.scope)
        limit_bytes = limit_bytes or gate.bounds.request_bytes
        share = self._open(gate.authenticate(token, role, self._audience))
        if share.must_wait():
            await share.turn()
        is_small = size is not None and size <= _SMALL_BODY_BYTES and size <= limit_bytes
        if is_small and self._connection.has_whole_request:  # As most are, which spares them a timer.
            self.body = _part(await self.receive())
        else:
            self.body = await self._read_body(share, size, limit_bytes)
            await share.turn()
        actor = gate.authenticate(token, role, self._audience)  # A body can outlast its credential.
        started = monotonic()
        try:
            parsed = parse(self.body)
        except Refusal:
            self.parsing_s = monotonic() - started
            if role == "client":
                gate.throttle.spend_time(actor.id)
                gate.throttle.require_time(actor.id)
            raise
        self.parsing_s = monotonic() - started
        return actor, parsed

    def _open(self, actor: Actor) -> Share:
        shares, bound = self._shares, self._host.connections.requests_per_client
        self._connection.holder, self._actor = actor.id, actor
        share = shares.owners if actor.is_owner else shares.arrive(actor.id)
        if share.open_requests >= bound:
            message = f"this client already has {bound} requests open"
            raise Refusal("rate_limited", message, "wait for their replies")
        share.open_requests += 1
        self._share, self._free = share, not actor.is_owner
        return share

    async def _read_body(self, share: Share, size: int | None, limit_bytes: int) -> bytes:
        """Stops reading as soon as the limit is passed."""
        bounds, body = self._host.bounds, bytearray()
        size = limit_bytes if size is None else min(size, limit_bytes)
        if size > _SMALL_BODY_BYTES:
            await share.bodies.wait_for(share, size * _PARSED_PER_BYTE)
            self._hold(share.bodies, size * _PARSED_PER_BYTE)
        allowed_s = bounds.stall_s * max(1, size >> 20)
        stalled = asyncio.get_running_loop().call_later(allowed_s, self._connection.drop)
        try:
            while True:
                body += _part(message := await self.receive())
                if len(body) > limit_bytes:
                    reason = f"the request is larger than {limit_bytes} bytes"
                    raise Refusal("too_large", reason, "send less")
                if not message["more_body"]:
                    if len(body) < size and self._held:
                        self._hold(share.bodies, len(body) * _PARSED_PER_BYTE)
                    return bytes(body)
        finally:
            stalled.cancel()

    async def send(self, message: Any) -> None:
        """In slices, since TLS would keep a buffer as large as the largest write."""
        body = message.get("body", b"")
        if len(body) > SMALL_BYTES and (share := self._share):
            self._hold(share.replies, len(body))
            for start in range(0, len(body), _SLICE_BYTES):
                if self._connection.is_gone:
                    break
                await self._send(message | {"body": body[start : start + _SLICE_BYTES], "more_body": True})
            message = message | {"body": b""}
        await self._send(message)

    def admitted(self) -> None:
        self._free = False
        if self._share:
            self._share.repaid_at -= self._debt_s
        self._debt_s = 0

    def take_room(self, size: int) -> bool:
        if (share := self._share) and (free := share.replies.is_free(share, size)):
            self._hold(share.replies, size)
        return not share or free

    async def wait_for_room(self, size: int) -> None:
        if share := self._share:
            self._hold(share.replies, 0)
            await share.replies.wait_for(share, size)
            self._hold(share.replies, size)
            if self._connection.is_gone:
                raise invalid("the connection closed before there was room for the reply")
            await share.repay()

    def refused(self, refusal: Refusal) -> None:
        if not self._is_counted:
            self._is_counted = True
            self._host.refusals.count(self.scope, refusal, self._actor)

    def _hold(self, room: Room, size: int) -> None:
        if self._share:
            room.add(self._share, size - self._held.get(room, 0))
            self._held[room] = size

    @coroutine
    def metered(self, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Awaits `work`, and charges each of its steps on the loop to the client, if the request is free."""
        resume: Callable[[Any], Any] = work.send
        value = None
        while True:
            nested, self._metering = self._metering, True
            started = thread_time() if self._free else 0
            try:
                awaited = resume(value)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            finally:
                value, self._metering = None, nested
                if self._free and self._share and not nested:
                    self._debt_s += self._shares.charge(self._share, thread_time() - started)
            try:
                resume, value = work.send, (yield awaited)
            except BaseException as error:
                resume, value = work.throw, error
            del awaited


def _part(message: Any) -> bytes:
    if message["type"] != "http.request":
        raise invalid("the connection closed before the request was whole")
    part: bytes = message["body"]
    return part


def _token_and_size(scope: Any) -> tuple[str, int | None]:
    """A chunked body has no size."""
    token: str | None = None
    size: int | None = 0
    for name, value in scope["headers"]:
        if name == b"authorization" and token is None:
            scheme, _, rest = value.decode("latin-1").partition(" ")
            token = rest.strip() if scheme.lower() == "bearer" else ""
        elif name == b"content-length":
            size = int(value)
        elif name == b"transfer-encoding":
            size = None
    return token or "", size
