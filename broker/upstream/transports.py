"""Opens a session with an upstream, on any transport and in either era of the protocol."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import httpx2
import mcp_types as types
from mcp.client._probe import negotiate_auto
from mcp.client.session import ClientSession
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import LATEST_MODERN_VERSION
from pydantic import ValidationError

from broker.domain.errors import quoted
from broker.upstream import http
from broker.upstream.address import Address
from broker.upstream.faults import NotSent, Oversized, TurnedAway, Unanswered, UpstreamFault
from broker.upstream.pacing import Pace
from broker.upstream.stdio import Pipes, open_pipes

HEARTBEAT_S = 20.0
_PROMPTLY_S = 10
"""For HTTP+SSE to name its endpoint, and for a heartbeat's answer."""
_GOODBYE_S = 5

# These log URLs and what servers send, unscrubbed.
for _logger in ("httpx2", "httpcore2", "mcp.client", "client"):
    logging.getLogger(_logger).setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Dial:
    """All that opening a session takes."""

    name: str
    address: Address
    limit_bytes: int
    within_s: float
    pace: Pace
    changed: Callable[[], None]
    """Called if the tools may have changed or the server has ended."""
    new_session: Callable[..., ClientSession]
    """`ClientSession`, with all of its options but the transport."""


def fault_of(error: MCPError) -> UpstreamFault | None:
    """None for an error that the server itself gave as its answer."""
    if isinstance(error, SessionNotFoundError):
        return NotSent("the server has forgotten the session")
    if isinstance(error, ConnectionClosedError):
        return http.fault_of(error.__cause__)
    if error.code == types.CONNECTION_CLOSED and error.message.startswith("SSE stream failed"):
        if "exceed" in error.message:
            return Oversized("its answer is larger than `bounds.result_bytes`")
        return Unanswered("the server's answer could not be read")
    if error.code == types.PARSE_ERROR:
        return Unanswered("the server's answer could not be read")
    return None


def root_of(error: BaseException) -> BaseException:
    """Without the wrappings of task groups and of the SDK."""
    if isinstance(error, BaseExceptionGroup):
        return root_of(error.exceptions[0])
    return (isinstance(error, MCPError) and fault_of(error)) or error


def explain(error: BaseException) -> str:
    """Why a connection failed, for the owner. It is not yet scrubbed."""
    error = root_of(error)
    if isinstance(error, MCPError):
        return f"it answered: {error.message}"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"its answer is not valid MCP: {quoted('.'.join(map(str, fault['loc'])))}: {fault['msg']}"
    return str(error) or type(error).__name__


class _Ended(UpstreamFault):
    """The program is gone."""


@asynccontextmanager
async def _over_stdio(dial: Dial, *, older: bool) -> AsyncIterator[ClientSession]:
    pipes = Pipes(dial.name, dial.address, dial.limit_bytes, dial.changed)
    async with open_pipes(dial.address, pipes, dial.pace) as process:
        try:
            async with dial.new_session(dispatcher=pipes) as session:
                yield session
        except Exception as error:
            reason = explain(error)
            if ended := await process.ended():
                reason = f"it ended with status {process.server.returncode}"
            said = f"; it last said {', '.join(pipes.last_words)}" if pipes.last_words else ""
            raise (_Ended if ended else UpstreamFault)(reason + said) from None


def _http_client(dial: Dial, *, older: bool) -> httpx2.AsyncClient:
    client = http.http_client(dial.address, dial.limit_bytes, dial.pace, dial.changed if older else None)
    if dial.address.oauth:
        from broker.upstream.oauth import AccountAuth

        client.auth = AccountAuth(dial.address)
    return client


@asynccontextmanager
async def _over_http(dial: Dial, *, older: bool) -> AsyncIterator[ClientSession]:
    client = await asyncio.to_thread(_http_client, dial, older=older)
    # Bulk that is set aside is escaped once more, which at most doubles it.
    url, largest = dial.address.url, 2 * dial.limit_bytes
    async with asyncio.timeout(min(dial.within_s, _PROMPTLY_S)) as deadline, AsyncExitStack() as stack:
        if older:
            transport = sse_client(
                url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=largest
            )
        else:
            await stack.enter_async_context(client)
            transport = streamable_http_client(
                url, http_client=client, max_sse_event_size=largest, keep_open_on_network_error=True
            )
        async with transport as streams, dial.new_session(*streams) as session:
            deadline.reschedule(None)
            watch = asyncio.create_task(_watch(session, dial.changed))
            try:
                yield session
            finally:
                watch.cancel()
                deadline.reschedule(asyncio.get_running_loop().time() + _GOODBYE_S)


async def _watch(session: ClientSession, changed: Callable[[], None]) -> None:
    """Unlike a program, a server on HTTP can end without our hearing of it."""
    while True:
        await asyncio.sleep(HEARTBEAT_S)
        try:
            async with asyncio.timeout(_PROMPTLY_S):
                if session.initialize_result:
                    await session.send_ping()
                elif session.discover_result:
                    await session.send_discover(LATEST_MODERN_VERSION)
        except Exception as error:
            if not (isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND):
                changed()


@asynccontextmanager
async def open_session(dial: Dial) -> AsyncIterator[ClientSession]:
    """A server that fails in the way of an older one gets a second try, with `initialize` first.

    That is a program which ends when it is probed, and a URL that turns POST down, as HTTP+SSE does.
    """
    over = _over_stdio if dial.address.command else _over_http
    refusal = None
    for older in (False, True):
        is_open = False
        try:
            async with over(dial, older=older) as session:
                async with asyncio.timeout(dial.within_s):
                    await (session.initialize() if older else negotiate_auto(session))
                is_open = True
                yield session
            return
        except Exception as error:
            cause = root_of(error)
            if is_open or not (older or isinstance(cause, _Ended | MCPError)):
                raise
            if older:
                # If it does not speak HTTP+SSE either, its first answer says more.
                raise cause if refusal is None or isinstance(cause, TurnedAway) else refusal from None
            refusal = cause if isinstance(cause, MCPError) else None
