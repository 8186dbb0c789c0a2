"""Opens a session with an upstream, on any transport and in either era of the protocol."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import mcp_types as types
from mcp.client._probe import negotiate_auto
from mcp.client.session import ClientSession
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from pydantic import ValidationError

from broker.domain.errors import quoted
from broker.upstream import http
from broker.upstream.address import Address
from broker.upstream.faults import NotSent, Oversized, Unanswered, UpstreamFault
from broker.upstream.pacing import Pace
from broker.upstream.stdio import Pipes, open_pipes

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


def explain(error: BaseException) -> str:
    """Why a connection failed, for the owner. It is not yet scrubbed."""
    if isinstance(error, BaseExceptionGroup):
        return explain(error.exceptions[0])
    if isinstance(error, MCPError):
        return str(fault_of(error) or f"it answered: {error.message}")
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"its answer is not valid MCP: {quoted('.'.join(map(str, fault['loc'])))}: {fault['msg']}"
    return str(error) or type(error).__name__


@asynccontextmanager
async def _over_stdio(dial: Dial) -> AsyncIterator[ClientSession]:
    pipes = Pipes(dial.name, dial.address, dial.limit_bytes, dial.changed)
    async with open_pipes(dial.address, pipes, dial.pace) as process:
        try:
            async with dial.new_session(dispatcher=pipes) as session:
                yield session
        except Exception as error:
            reason = explain(error)
            if await process.ended():
                reason = f"it ended with status {process.server.returncode}"
            said = f"; it last said {', '.join(pipes.last_words)}" if pipes.last_words else ""
            raise UpstreamFault(reason + said) from None


@asynccontextmanager
async def _over_http(dial: Dial) -> AsyncIterator[ClientSession]:
    client = await asyncio.to_thread(http.http_client, dial.address, dial.limit_bytes, dial.pace)
    # Bulk that is set aside is escaped once more, which at most doubles it.
    transport = streamable_http_client(
        dial.address.url,
        http_client=client,
        max_sse_event_size=2 * dial.limit_bytes,
        keep_open_on_network_error=True,
    )
    async with (
        asyncio.timeout(None) as goodbye,
        client,
        transport as streams,
        dial.new_session(*streams) as session,
    ):
        try:
            yield session
        finally:
            goodbye.reschedule(asyncio.get_running_loop().time() + _GOODBYE_S)


@asynccontextmanager
async def open_session(dial: Dial) -> AsyncIterator[ClientSession]:
    async with (_over_stdio if dial.address.command else _over_http)(dial) as session:
        async with asyncio.timeout(dial.within_s):
            await negotiate_auto(session)
        yield session
