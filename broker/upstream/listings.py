"""Keeps one malformed tool from costing a server its whole list, which the SDK validates as one."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from mcp_types import methods
from pydantic import ValidationError

log = logging.getLogger("broker.upstream")


async def sound_tools(message: Any, send: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Middleware for the SDK's session."""
    page = await send(message)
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


def _readings(tool: object) -> list[dict[str, Any]]:
    """Arguments are an object, said or not, and a tool can do without an output schema."""
    if not isinstance(tool, dict) or not isinstance(schema := tool.get("inputSchema") or {}, dict):
        return []
    typed = tool | {"inputSchema": {"type": "object"} | schema}
    return [typed, {key: value for key, value in typed.items() if key != "outputSchema"}]
