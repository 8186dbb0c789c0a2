"""The HTTP client under the SDK's transport. It bounds and paces answers, and reads their status."""

import ssl
from collections.abc import AsyncIterator
from functools import cache

import httpx2
from msgspec import Raw, Struct, json

from broker.domain.bounds import BULK_BYTES
from broker.upstream import bulk
from broker.upstream.address import Address, own_trust
from broker.upstream.faults import NotSent, Oversized, TurnedAway, Unanswered, UpstreamFault
from broker.upstream.pacing import Pace

_CONNECT_TIMEOUT_S = 10
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
# The SDK does this work in tasks of its own, where it cannot be timed.
_LINE_COST_S, _EVENT_COST_S, _REQUEST_COST_S, _BYTE_COST_S = 10e-6, 150e-6, 3e-3, 10e-9


class _Carried(httpx2.RequestError):
    """The SDK hands a request's caller only httpx2's errors."""

    def __init__(self, fault: UpstreamFault) -> None:
        super().__init__(str(fault))
        self.fault = fault


def fault_of(cause: BaseException | None) -> UpstreamFault:
    if isinstance(cause, _Carried):
        return cause.fault
    # A GET resumes the answer to a call that did arrive, so its failure must not pass for the call's.
    if isinstance(cause, _NEVER_CONNECTED) and cause.request.method == "POST":
        return NotSent(_distrust(cause) or f"cannot connect: {str(cause) or type(cause).__name__}")
    return Unanswered("the connection ended before the answer")


def _distrust(error: BaseException | None) -> str | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = (getattr(error, "verify_message", None) or str(error)).rstrip(".")
        return f"its certificate is not trusted: {reason}; `ca` names the certificates to trust"
    return _distrust(error.__cause__ or error.__context__) if error else None


class _Message(Struct):
    id: int | str | None = None
    method: str | None = None
    result: Raw = Raw()


def _lightened(text: bytes) -> bytes:
    """A large message, with its bulk set aside. No large request or notification is of use to us."""
    try:
        message = json.decode(text, type=_Message)
    except (ValueError, RecursionError):
        return text
    if not message.result:
        return b"" if message.method else text
    try:
        return json.encode({"jsonrpc": "2.0", "id": message.id, "result": bulk.set_aside(message.result)})
    except (ValueError, RecursionError):
        return b"unreadable"


class _Body(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, limit: int, pace: Pace) -> None:
        self._stream, self._limit, self._pace = stream, limit, pace

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async for chunk in self._stream:
            held += chunk
            if len(held) > self._limit:
                raise _Carried(Oversized("its answer is larger than `bounds.result_bytes`"))
            await self._pace.spend(len(chunk) * _BYTE_COST_S)
        yield _lightened(bytes(held)) if len(held) > BULK_BYTES else bytes(held)

    async def aclose(self) -> None:
        await self._stream.aclose()


class _Events(_Body):
    """An event stream, line by line. The SDK bounds each event."""

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async for chunk in self._stream:
            for piece in chunk.splitlines(keepends=True):
                held += piece
                cost_s = _EVENT_COST_S if piece.isspace() else _LINE_COST_S + len(piece) * _BYTE_COST_S
                if piece.endswith((b"\n", b"\r")) or len(held) > 2 * self._limit:
                    line, held = bytes(held), bytearray()
                    if len(line) > BULK_BYTES and line.startswith(b"data:"):
                        data = line[5:].rstrip(b"\r\n")
                        line = b"data:" + _lightened(data) + line[5 + len(data) :]
                    elif b'"method"' in line and b'"id"' in line:
                        cost_s += _REQUEST_COST_S
                    yield line
                await self._pace.spend(cost_s)
        yield bytes(held)


def _fault_in(response: httpx2.Response) -> UpstreamFault | None:
    """The SDK would report each of these as the server's own answer."""
    status, kind = response.status_code, response.headers.get("content-type", "").lower()
    if response.request.method != "POST":
        return None
    if status == 401:
        return TurnedAway("it answered HTTP 401, so its credential is missing or wrong")
    if b'"tools/call"' not in response.request.content[:100]:
        return None
    if status in (403, 413, 429):
        return TurnedAway(f"it answered HTTP {status}")
    is_answer = status == 200 and kind.startswith(("application/json", "text/event-stream"))
    if status >= 500 or (response.is_success and not is_answer):
        return Unanswered(f"it answered HTTP {status}, with no result")
    return None


@cache
def _system_trust() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def http_client(address: Address, limit: int, pace: Pace) -> httpx2.AsyncClient:
    """Reads certificates, so it is made off the event loop."""

    async def examine(response: httpx2.Response) -> None:
        if fault := _fault_in(response):
            raise _Carried(fault)
        is_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = (_Events if is_stream else _Body)(response.stream, limit, pace)

    return httpx2.AsyncClient(
        verify=own_trust(address.ca) if address.ca else _system_trust(),
        headers={**address.headers, "accept-encoding": "identity"},
        timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_S),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=4),
        event_hooks={"response": [examine]},
        # A proxy in the environment is for other machines.
        trust_env=httpx2.URL(address.url).host not in ("127.0.0.1", "localhost", "::1"),
    )
