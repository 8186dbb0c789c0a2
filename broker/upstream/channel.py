"""One connection to an upstream, on either transport and in either era of the protocol."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import mcp_types as types
import msgspec
from mcp.client.session import ClientSession, IncomingMessage
from mcp.client.subscriptions import listen
from mcp.shared.exceptions import MCPError
from mcp_types import methods
from mcp_types.version import LATEST_MODERN_VERSION
from pydantic import BaseModel, ValidationError

from broker.upstream import bulk
from broker.upstream.address import Address
from broker.upstream.caller import Caller
from broker.upstream.faults import Unanswered
from broker.upstream.following import Follower
from broker.upstream.pacing import Pace
from broker.upstream.transports import Dial, fault_of, open_session

Json = dict[str, Any]

MAX_PAGES = 1000
MAX_TOOLS = 5000

_LISTS = {"resources/list": "resources", "resources/templates/list": "resourceTemplates"}
_ENVELOPE = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_WE = types.Implementation(name="broker", version=version("broker"))
_OF_THE_CONNECTION = {types.SERVER_INFO_META_KEY, "io.modelcontextprotocol/related-task"}
"""These say nothing of a result."""
_LONGEST_DEAFNESS_S = 60


class Channel:
    def __init__(self, session: ClientSession, address: Address, pace: Pace, follower: Follower) -> None:
        self._session, self._follower = session, follower
        self._tasks_only: set[str] = set()
        self.address = address
        self._pace = pace

    async def tools(self) -> list[Json]:
        tools = await self._listed("tools", self._session.list_tools)
        self._tasks_only = {
            t["name"] for t in tools if t.get("execution", {}).get("taskSupport") == "required"
        }
        return tools

    async def prompts(self) -> list[Json]:
        return await self._listed("prompts", self._session.list_prompts)

    async def _listed(self, member: str, ask: Callable[..., Awaitable[BaseModel]]) -> list[Json]:
        async def page(params: Json) -> Json:
            listed = await ask(params=types.PaginatedRequestParams(**params) if params else None)
            return listed.model_dump(mode="json", by_alias=True, exclude_none=True)

        try:
            return list(self.address.scrubber.value(await _all(page, member)))
        except MCPError as error:
            # A server may have only resources, or only tools.
            if error.code != types.METHOD_NOT_FOUND or getattr(self._session.server_capabilities, member):
                raise
            return []

    async def send(self, method: str, params: Json, caller: Caller) -> Json:
        """Sends the request once. A protocol error comes back as a result with `isError`.

        A list comes back whole. A large `content` or `structuredContent` is `msgspec.Raw`.
        """
        try:
            if member := _LISTS.get(method):
                return {member: await _all(partial(self._result, method, caller=caller), member)}
            if (
                method == "tools/call"
                and params["name"] in self._tasks_only
                and self._session.initialize_result
            ):
                params = params | {"task": {}}
            return await self._result(method, params, caller)
        except MCPError as error:
            said = error.error.model_dump(mode="json", exclude_none=True)
            result = {"content": [{"type": "text", "text": error.message}], "isError": True}
            return dict(self.address.scrubber.value(result | {"_meta": {"broker/error": said}}))

    async def _result(self, method: str, params: Json, caller: Caller) -> Json:
        result = await self._follower.result(self._session, method, params, caller)
        if result.pop("resultType", "complete") != "complete":
            raise Unanswered("the server's answer is of a kind that the broker does not know")
        if method == "tools/call" and result.get("content") is None:
            result["content"] = []
        try:
            methods.validate_server_result(method, LATEST_MODERN_VERSION, result | _ENVELOPE)
        except ValidationError:
            raise Unanswered(f"the server's answer is not a result of `{method}`") from None
        if (
            (meta := result.get("_meta"))
            and [meta.pop(key) for key in _OF_THE_CONNECTION & meta.keys()]
            and not meta
        ):
            del result["_meta"]
        aside, scrubber = result.pop(bulk.KEY, {}), self.address.scrubber
        result = dict(scrubber.value(result))
        try:
            for name, text in aside.items():
                result[name] = msgspec.Raw(await scrubber.encoded(text.encode(), self._pace))
        except ValueError:
            raise Unanswered("the server's answer is not valid JSON") from None
        return result


async def _all(page_of: Callable[[Json], Awaitable[Json]], member: str) -> list[Json]:
    found: list[Json] = []
    cursors: list[str] = []
    while len(cursors) < MAX_PAGES and len(found) <= MAX_TOOLS:
        # Some servers end a list with an empty cursor. Given one, they refuse it or begin again.
        may_have_ended = cursors[-1:] == [""]
        try:
            page = await page_of({"cursor": cursors[-1]} if cursors else {})
        except MCPError as error:
            if not may_have_ended or fault_of(error):
                raise
            return found
        if may_have_ended and page[member][:1] in ([], found[:1]):
            return found
        found += page[member]
        if (cursor := page.get("nextCursor")) is None or (may_have_ended and not cursor):
            return found
        if cursor in cursors:
            raise Unanswered(f"its list of {member} never ends: a cursor came twice")
        cursors.append(cursor)
    raise Unanswered(f"its list of {member} goes past {MAX_PAGES} pages or {MAX_TOOLS} entries")


async def _subscribe(session: ClientSession, changed: Callable[[], None], heard: asyncio.Event) -> None:
    """Since 2026-07-28, a server tells of changes only those who ask."""
    pause_s = 1
    while True:
        with suppress(Exception):
            async with listen(session, tools_list_changed=True, prompts_list_changed=True) as events:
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
        if isinstance(message, types.ToolListChangedNotification | types.PromptListChangedNotification):
            changed()

    pace, follower = Pace(), Follower(address.scrubber.value)
    new_session = partial(
        ClientSession, client_info=_WE, message_handler=notified, **follower.session_options
    )
    dial = Dial(name, address, limit, within_s, pace, changed, new_session)
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session(dial))
        offers = session.discover_result and session.discover_result.capabilities
        if offers and any(kind and kind.list_changed for kind in (offers.tools, offers.prompts)):
            heard = asyncio.Event()
            stack.callback(asyncio.create_task(_subscribe(session, changed, heard)).cancel)
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await heard.wait()
        yield Channel(session, address, pace, follower)
