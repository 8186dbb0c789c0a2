"""A server made with the SDK: on stdio or, given `json|sse modern|legacy`, on HTTP at the socket 0."""

import json
import os
import sys

import uvicorn
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("sdk", log_level="ERROR")


@server.tool()
def add(a: int, b: int = 1) -> int:
    return a + b


@server.tool(structured_output=False)
def flood(size: int) -> str:
    return "x" * size


@server.tool()
def die() -> str:
    os._exit(3)


@server.tool()
async def grow(context: Context) -> str:
    server.add_tool(lambda: "new", name="sprout")
    await context.notify_tools_changed()
    return "grown"


def guarded(app, era):
    """Wants a token, can fail as a gateway does, and as a legacy server knows only `initialize`."""

    async def guard(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        status = None
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer open-sesame":
            status = 401
        elif era == "legacy" and headers.get(b"mcp-method") == b"server/discover":
            status = 400
        elif headers.get(b"mcp-name") == b"die":
            status = 504
        if status is None:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": status, "headers": []})
        return await send({"type": "http.response.body", "body": json.dumps(status).encode()})

    return guard


if len(sys.argv) == 1:
    server.run()
else:
    application = guarded(server.streamable_http_app(json_response=sys.argv[1] == "json"), sys.argv[2])
    uvicorn.run(application, fd=0, log_level="error")
