"""A server made with the SDK whose tools ask for input: on stdio or, given `http`, at the socket 0."""

import asyncio
import json
import sys

import mcp_types as types
import uvicorn
from mcp.server import Server
from mcp.server.runner import serve_loop
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata

FORM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "default": 30}},
    "required": ["name"],
}
TOOLS = ["ask", "idle", "resume", "sample", "task", "cancelled"]
LEGACY = "legacy" in sys.argv
ASKED = {"method": "elicitation/create", "params": {"message": "Who are you?", "requestedSchema": FORM}}
tasks, cancelled = {}, []


def said(value):
    return {"resultType": "complete", "content": [{"type": "text", "text": json.dumps(value)}]}


async def elicit(context, **more):
    request = types.ElicitRequest(params=types.ElicitRequestFormParams(**ASKED["params"], **more))
    related = ServerMessageMetadata(related_request_id=context.request_id)
    answer = await context.session.send_request(request, types.ElicitResult, metadata=related)
    return said(answer.model_dump(exclude_none=True))


async def answer(context, call_next):
    """As middleware, so that the SDK lets every kind of result through."""
    params = context.params or {}
    match context.method, params.get("name"):
        case "server/discover", _ if LEGACY:
            raise MCPError(types.METHOD_NOT_FOUND, "unknown")
        case "tools/call", "ask" if LEGACY:
            return await elicit(context)
        case "tools/call", "ask" if params.get("requestState") == "asked":
            return said(params["inputResponses"]["who"])
        case "tools/call", "ask":
            return {"resultType": "input_required", "inputRequests": {"who": ASKED}, "requestState": "asked"}
        case "tools/call", "idle":
            await context.session.report_progress(0.25, 1)
            await asyncio.Event().wait()
        case "tools/call", "resume":
            state = params.get("requestState", "") + "x"
            return said(state) if state == "xxx" else {"resultType": "input_required", "requestState": state}
        case "tools/call", "sample":
            return {"resultType": "input_required", "inputRequests": {"roots": {"method": "roots/list"}}}
        case "tools/call", "task":
            tasks[task_id := str(len(tasks))] = None
            if LEGACY and "task" not in params:
                raise MCPError(types.METHOD_NOT_FOUND, "this tool runs only as a task")
            return {"task": {"taskId": task_id}} if LEGACY else {"resultType": "task", "taskId": task_id}
        case "tools/call", "cancelled":
            return said(cancelled)
        case "tasks/result", _:
            return await elicit(
                context, _meta={"io.modelcontextprotocol/related-task": {"taskId": params["taskId"]}}
            )
        case "tasks/get", _ if response := tasks[params["taskId"]]:
            return {"status": "completed", "result": said(response)}
        case "tasks/get", _:
            return {"status": "input_required", "inputRequests": {"who": ASKED}, "pollIntervalMs": 1}
        case "tasks/update", _:
            tasks[params["taskId"]] = params["inputResponses"]["who"]
            return {}
        case "tasks/cancel", _:
            cancelled.append(params["taskId"])
            return {}
    return await call_next(context)


async def list_tools(context, params):
    tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in TOOLS]
    tools[TOOLS.index("task")].execution = types.ToolExecution(task_support="required")
    return types.ListToolsResult(tools=tools)


async def over_stdio():
    async with stdio_server() as streams:
        if LEGACY:
            await serve_loop(server, *streams, lifespan_state=None)
        else:
            await server.run(*streams, server.create_initialization_options())


server = Server("asking", on_list_tools=list_tools)
server.middleware.append(answer)
if "http" in sys.argv:
    uvicorn.run(server.streamable_http_app(), fd=0, log_level="error")
else:
    asyncio.run(over_stdio())
