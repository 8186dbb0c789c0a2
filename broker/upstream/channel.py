"""One connection to an upstream, on either transport and in either era of the protocol."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib.metadata import version
from typing import Any

import mcp_types as types
import msgspec
from mcp.client._probe import negotiate_auto
from mcp.client.session import ClientSession, IncomingMessage
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import listen
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from pydantic import TypeAdapter, ValidationError

from broker.domain.errors import quoted
from broker.upstream import bulk, http
from broker.upstream.address import Address
from broker.upstream.faults import NotSent, Oversized, Unanswered, UpstreamFault
from broker.upstream.pacing import Pace
from broker.upstream.stdio import Pipes, open_pipes

MAX_PAGES = 1000
MAX_TOOLS = 5000

_AS_SENT: TypeAdapter[Any] = TypeAdapter(Any)
_WE = types.Implementation(name="broker", version=version("broker"))
_GOODBYE_S = 5
_LONGEST_DEAFNESS_S = 60

# These log URLs and what servers send, unscrubbed.
for _logger in ("httpx2", "httpcore2", "mcp.client", "client"):
    logging.getLogger(_logger).setLevel(logging.CRITICAL)


class Channel:
    def __init__(self, session: ClientSession, address: Address, pace: Pace) -> None:
        self._session = session
        self.address = address
        self._pace = pace

    async def tools(self) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        cursors: list[str] = []
        while len(cursors) < MAX_PAGES and len(found) <= MAX_TOOLS:
            after = types.PaginatedRequestParams(cursor=cursors[-1]) if cursors else None
            page = await self._session.list_tools(params=after)
            found += [tool.model_dump(mode="json", by_alias=True, exclude_none=True) for tool in page.tools]
            if not page.next_cursor:
                return list(self.address.scrubber.value(found))
            if page.next_cursor in cursors:
                raise UpstreamFault("its list of tools never ends: a cursor came twice")
            cursors.append(page.next_cursor)
        raise UpstreamFault(f"its list of tools goes past {MAX_PAGES} pages or {MAX_TOOLS} tools")

    async def call(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Sends the call once. A protocol error comes back as a result with `isError`.

        A large `content` or `structuredContent` is `msgspec.Raw`.
        """
        request = types.CallToolRequest(params=types.CallToolRequestParams(name=tool, arguments=arguments))
        try:
            result: dict[str, Any] = await self._session.send_request(request, _AS_SENT)
        except MCPError as error:
            if fault := _fault_of(error):
                raise fault from None
            result = {"content": [{"type": "text", "text": error.message}], "isError": True}
            result["_meta"] = {"broker/error": error.error.model_dump(mode="json", exclude_none=True)}
        except ValidationError:
            raise Unanswered("the server's answer is not a tool's result") from None
        if result.pop("resultType", "complete") != "complete":
            raise Unanswered("the server asked for further input, which the broker does not give")
        # The server's name and version belong to this connection, not to the result.
        if (meta := result.get("_meta")) and meta.pop(types.SERVER_INFO_META_KEY, None) and not meta:
            del result["_meta"]
        aside, scrubber = result.pop(bulk.KEY, {}), self.address.scrubber
        result = dict(scrubber.value(result))
        try:
            for name, text in aside.items():
                result[name] = msgspec.Raw(await scrubber.encoded(text.encode(), self._pace))
        except ValueError:
            raise Unanswered("the server's answer is not valid JSON") from None
        return result


def _fault_of(error: MCPError) -> UpstreamFault | None:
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
        return str(_fault_of(error) or f"it answered: {error.message}")
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"its answer is not valid MCP: {quoted('.'.join(map(str, fault['loc'])))}: {fault['msg']}"
    return str(error) or type(error).__name__


@asynccontextmanager
async def _over_stdio(
    name: str, address: Address, limit: int, pace: Pace, changed: Callable[[], None]
) -> AsyncIterator[ClientSession]:
    pipes = Pipes(name, address, limit, changed)
    async with open_pipes(address, pipes, pace) as process:
        try:
            async with ClientSession(dispatcher=pipes, client_info=_WE) as session:
                yield session
        except Exception as error:
            reason = explain(error)
            if await process.ended():
                reason = f"it ended with status {process.server.returncode}"
            said = f"; it last said {', '.join(pipes.last_words)}" if pipes.last_words else ""
            raise UpstreamFault(reason + said) from None


@asynccontextmanager
async def _over_http(
    name: str, address: Address, limit: int, pace: Pace, changed: Callable[[], None]
) -> AsyncIterator[ClientSession]:
    async def notified(message: IncomingMessage) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            changed()

    client = await asyncio.to_thread(http.http_client, address, limit, pace)
    # Bulk that is set aside is escaped once more, which at most doubles it.
    transport = streamable_http_client(
        address.url, http_client=client, max_sse_event_size=2 * limit, keep_open_on_network_error=True
    )
    async with (
        asyncio.timeout(None) as goodbye,
        client,
        transport as streams,
        ClientSession(*streams, message_handler=notified, client_info=_WE) as session,
    ):
        try:
            yield session
        finally:
            goodbye.reschedule(asyncio.get_running_loop().time() + _GOODBYE_S)


async def _subscribe(session: ClientSession, changed: Callable[[], None], heard: asyncio.Event) -> None:
    """Since 2026-07-28, a server tells of changes only those who ask."""
    pause_s = 1
    while True:
        with suppress(Exception):
            async with listen(session, tools_list_changed=True) as events:
                if heard.is_set():  # A change may have come while no one listened.
                    changed()
                heard.set()
                async for _ in events:
                    changed()
        heard.set()
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_DEAFNESS_S)


@asynccontextmanager
async def connect(
    name: str, address: Address, limit: int, within_s: float, changed: Callable[[], None]
) -> AsyncIterator[Channel]:
    """`changed` is called if the tools may have changed or the server has ended. `limit` is in bytes."""
    async with AsyncExitStack() as stack:
        over = _over_stdio if address.command else _over_http
        pace = Pace()
        session = await stack.enter_async_context(over(name, address, limit, pace, changed))
        async with asyncio.timeout(within_s):
            await negotiate_auto(session)
        offers = session.discover_result and session.discover_result.capabilities.tools
        if offers and offers.list_changed:
            heard = asyncio.Event()
            stack.callback(asyncio.create_task(_subscribe(session, changed, heard)).cancel)
            with suppress(TimeoutError):
                await asyncio.wait_for(heard.wait(), 1)
        yield Channel(session, address, pace)
