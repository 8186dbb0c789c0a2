"""The HTTP client under the SDK's transport. It bounds and paces answers, and reads their status."""

import re
import ssl
from collections.abc import AsyncIterator, Callable
from functools import cache
from typing import Any
from uuid import uuid4

import httpx2
from mcp.shared._per_request_error import PerRequestError
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types import CONNECTION_CLOSED
from msgspec import Raw, Struct, json

from broker.domain.bounds import BULK_BYTES
from broker.upstream import bulk
from broker.upstream.address import Address, own_trust
from broker.upstream.faults import NotSent, Oversized, TurnedAway, Unanswered, UpstreamFault
from broker.upstream.pacing import Pace
from broker.upstream.surrogates import mended

_CONNECT_TIMEOUT_S = 10
_GOVERNED = re.compile(rb'"(tools/call"|prompts/get"|resources/|completion/|tasks/)')
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
# The SDK does this work in tasks of its own, where it cannot be timed.
_LINE_COST_S, _EVENT_COST_S, _REQUEST_COST_S, _BYTE_COST_S = 10e-6, 150e-6, 3e-3, 10e-9


class Carried(httpx2.RequestError):
    """The SDK hands a request's caller only httpx2's errors."""

    def __init__(self, fault: UpstreamFault) -> None:
        super().__init__(str(fault))
        self.fault = fault


def fault_of(cause: BaseException | None) -> UpstreamFault:
    if isinstance(cause, Carried):
        return cause.fault
    # A GET resumes the answer to a call that did arrive, so its failure must not pass for the call's.
    if isinstance(cause, _NEVER_CONNECTED) and cause.request.method == "POST":
        return NotSent(distrust(cause) or f"cannot connect: {str(cause) or type(cause).__name__}")
    return Unanswered("the connection ended before the answer")


def distrust(error: BaseException | None) -> str | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = (getattr(error, "verify_message", None) or str(error)).rstrip(".")
        return f"its certificate is not trusted: {reason}; `ca` names the certificates to trust"
    return distrust(error.__cause__ or error.__context__) if error else None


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
                raise Carried(Oversized("its answer is larger than `bounds.result_bytes`"))
            await self._pace.spend(len(chunk) * _BYTE_COST_S)
        whole = mended(bytes(held))
        yield _lightened(whole) if len(whole) > BULK_BYTES else whole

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
                    line, held = mended(bytes(held)), bytearray()
                    if len(line) > BULK_BYTES and line.startswith(b"data:"):
                        data = line[5:].rstrip(b"\r\n")
                        line = b"data:" + _lightened(data) + line[5 + len(data) :]
                    elif b'"method"' in line and b'"id"' in line:
                        cost_s += _REQUEST_COST_S
                    yield line
                await self._pace.spend(cost_s)
        yield bytes(held)


class _Session(_Events):
    """HTTP+SSE's one stream, whose end is the session's."""

    def __init__(
        self, stream: httpx2.AsyncByteStream, limit: int, pace: Pace, ended: Callable[[], None]
    ) -> None:
        super().__init__(stream, limit, pace)
        self._ended = ended

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for line in super().__aiter__():
                yield line
        finally:
            self._ended()


class _Unposted(ConnectionClosedError, PerRequestError):
    pass


class _SseClient(httpx2.AsyncClient):
    """After any other error, the SDK's HTTP+SSE transport stops writing, and leaves its callers waiting."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            return await super().send(request, **options)
        except httpx2.RequestError as error:
            raise _Unposted(CONNECTION_CLOSED, "the request failed") from error


def _unauthorized(response: httpx2.Response) -> TurnedAway:
    said = "it answered HTTP 401, so its credential is missing or wrong"
    if "resource_metadata" in response.headers.get("www-authenticate", ""):
        said += "; it offers OAuth, for which there are `broker upstream login` and `add --oauth`"
    return TurnedAway(said)


def _fault_of_call(response: httpx2.Response) -> UpstreamFault | None:
    """The SDK would report each of these as the server's own answer."""
    status, kind = response.status_code, response.headers.get("content-type", "").lower()
    if status in (403, 413, 429):
        return TurnedAway(f"it answered HTTP {status}")
    is_answer = status == 200 and kind.startswith(("application/json", "text/event-stream"))
    if status >= 500 or (response.is_success and not is_answer):
        return Unanswered(f"it answered HTTP {status}, with no result")
    return None


def _fault_of_post(response: httpx2.Response) -> UpstreamFault | None:
    """In HTTP+SSE no answer comes this way, so the status says only whether the message was taken."""
    said = f"it answered HTTP {response.status_code}"
    if response.status_code == 404:
        return NotSent("the server has forgotten the session")
    if response.is_success or response.status_code in (307, 308):
        return None
    return TurnedAway(said) if response.is_client_error else Unanswered(f"{said}, with no result")


async def _session_is_lost(client: httpx2.AsyncClient, refused: httpx2.Request) -> bool:
    """Many servers answer 400, not 404, to an unknown session. A ping tells that from a bad call."""
    if "mcp-session-id" not in refused.headers:
        return False
    headers = {name: value for name, value in refused.headers.items() if name != "content-length"}
    ping = {"jsonrpc": "2.0", "id": f"ping-{uuid4()}", "method": "ping"}
    try:
        async with client.stream(
            "POST", refused.url, json=ping, headers=headers, extensions=refused.extensions
        ) as answer:
            return answer.status_code in (400, 404) and b"-32601" not in await answer.aread()
    except httpx2.RequestError:
        return False


@cache
def _system_trust() -> ssl.SSLContext:
    return httpx2.create_ssl_context()


def trust(address: Address) -> ssl.SSLContext:
    return own_trust(address.ca) if address.ca else _system_trust()


def http_client(
    address: Address, limit: int, pace: Pace, sse_ended: Callable[[], None] | None = None
) -> httpx2.AsyncClient:
    """Reads certificates, so it is made off the event loop. With `sse_ended`, it is for HTTP+SSE."""

    async def fault_in(response: httpx2.Response) -> UpstreamFault | None:
        request, status = response.request, response.status_code
        wants_scopes = status == 403 and "insufficient_scope" in response.headers.get("www-authenticate", "")
        if address.oauth and (status == 401 or wants_scopes):
            return None  # The login sees to these.
        if status == 401 and (request.method == "POST" or sse_ended):
            return _unauthorized(response)
        if request.method != "POST":
            return None
        if sse_ended:
            return _fault_of_post(response)
        if not _GOVERNED.search((await request.aread())[:100]):
            return None
        if status == 400 and await _session_is_lost(client, request):
            return NotSent("the server has forgotten the session")
        return _fault_of_call(response)

    async def examine(response: httpx2.Response) -> None:
        if fault := await fault_in(response):
            raise Carried(fault)
        stream = response.stream
        assert isinstance(stream, httpx2.AsyncByteStream)
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            response.stream = _Body(stream, limit, pace)
        elif sse_ended and response.request.method == "GET":
            response.stream = _Session(stream, limit, pace, sse_ended)
        else:
            response.stream = _Events(stream, limit, pace)

    client = (_SseClient if sse_ended else httpx2.AsyncClient)(
        verify=trust(address),
        headers={**address.headers, "accept-encoding": "identity"},
        timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_S),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=4),
        event_hooks={"response": [examine]},
        # A proxy in the environment is for other machines.
        trust_env=httpx2.URL(address.url).host not in ("127.0.0.1", "localhost", "::1"),
    )
    return client
