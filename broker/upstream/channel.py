"""One connection to an upstream, on either transport and in either era of the protocol."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import mcp_types as types
import msgspec
from mcp.client.session import ClientSession, IncomingMessage
from mcp.client.subscriptions import listen
from mcp.shared.exceptions import MCPError
from pydantic import TypeAdapter, ValidationError

from broker.upstream import bulk
from broker.upstream.address import Address
from broker.upstream.faults import Unanswered, UpstreamFault
from broker.upstream.pacing import Pace
from broker.upstream.transports import Dial, fault_of, open_session

MAX_PAGES = 1000
MAX_TOOLS = 5000

_AS_SENT: TypeAdapter[Any] = TypeAdapter(Any)
_WE = types.Implementation(name="broker", version=version("broker"))
_LONGEST_DEAFNESS_S = 60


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
            if fault := fault_of(error):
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

    async def notified(message: IncomingMessage) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            changed()

    pace, new_session = Pace(), partial(ClientSession, client_info=_WE, message_handler=notified)
    dial = Dial(name, address, limit, within_s, pace, changed, new_session)
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session(dial))
        offers = session.discover_result and session.discover_result.capabilities.tools
        if offers and offers.list_changed:
            heard = asyncio.Event()
            stack.callback(asyncio.create_task(_subscribe(session, changed, heard)).cancel)
            with suppress(TimeoutError):
                await asyncio.wait_for(heard.wait(), 1)
        yield Channel(session, address, pace)
