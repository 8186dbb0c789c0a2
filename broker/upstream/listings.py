"""Keeps one oddity from costing a server its list of tools, which the SDK takes or refuses whole."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS, methods
from pydantic import ValidationError

Json = dict[str, Any]
Send = Callable[[Any], Awaitable[Json]]

log = logging.getLogger("broker.upstream")


async def sound_tools(message: Any, send: Send) -> Json:
    """Middleware for the SDK's session."""
    page = await send(message)
    if message.method == "tools/list" and page.get("nextCursor") == "":
        page = await _past_empty_cursor(page, message, send)
    if message.method != "tools/list" or not isinstance(listed := page.get("tools"), list):
        return page

    def is_valid(*tools: object) -> bool:
        try:
            methods.validate_server_result(
                "tools/list", message.context.protocol_version, page | {"tools": [*tools]}
            )
        except ValidationError:
            return False
        return True

    if is_valid(*listed) or not is_valid():
        return page
    kept = [next(filter(is_valid, _readings(tool)), None) for tool in listed]
    if lost := kept.count(None):
        log.warning("an upstream lists tools that are not valid MCP; left out: %d", lost)
    return page | {"tools": [tool for tool in kept if tool]}


async def _past_empty_cursor(page: Json, message: Any, send: Send) -> Json:
    """An empty cursor is a cursor, but some servers end a list with one, and refuse it or begin again."""
    params = {name: value for name, value in message.params.items() if name != "cursor"}
    try:
        following = await send(replace(message, params=params | {"cursor": ""}))
    except MCPError as error:
        if error.code != INVALID_PARAMS:
            raise
        following = {}
    first = await send(replace(message, params=params)) if "cursor" in message.params else page
    tools, more = page.get("tools"), following.get("tools")
    if isinstance(tools, list) and isinstance(more, list) and more != first.get("tools"):
        return following | {"tools": tools + more}
    return {name: value for name, value in page.items() if name != "nextCursor"}


def _readings(tool: object) -> list[Json]:
    """Arguments are an object, said or not, and a tool can do without an output schema."""
    if not isinstance(tool, dict) or not isinstance(schema := tool.get("inputSchema") or {}, dict):
        return []
    typed = tool | {"inputSchema": {"type": "object"} | schema}
    return [typed, {key: value for key, value in typed.items() if key != "outputSchema"}]
