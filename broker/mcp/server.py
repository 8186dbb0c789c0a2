"""The one MCP server behind both transports."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
import msgspec
from mcp.server import Server, ServerRequestContext
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.exceptions import MCPError

from broker.domain.decoding import convert
from broker.domain.errors import BrokerError, invalid
from broker.mcp import results
from broker.mcp.agent import Agent, NoSuchTool
from broker.mcp.free import FREE_TOOLS, free_tools
from broker.mcp.listing import REQUEST_ID, listed
from broker.mcp.names import request_uuid

Context = ServerRequestContext[Any, Any]
Json = dict[str, Any]

USER_CONTEXT_KEY = "broker/user_context"
USER_CONTEXT_HEADER = "broker-user-context"

_INSTRUCTIONS = """\
These tools stand behind a broker. Rules decide each call under a finite grant, and each call is recorded.
A denial names its rule and the next step: follow that, and do not look for a way around it.
A call that answers `pending_approval` or `running` has not ended. Do not send it again: use broker_inspect.
After `unknown`, the effect may have happened: check before you ask for it anew.
Heed any `reply_guidance`. If tools are missing, broker_readiness says why."""


def make_server(agent_of: Callable[[Context], Agent]) -> Server[Any]:
    async def list_tools(context: Context, params: types.PaginatedRequestParams) -> Json:
        # One page, because several clients never ask for a second.
        if params.cursor:
            raise MCPError(types.INVALID_PARAMS, "the list has one page, so there is no such cursor")
        tools, problem = await agent_of(context).tools()
        entries = [*map(listed, tools), *free_tools(problem)]
        return {"resultType": "complete", "tools": entries, "ttlMs": 0, "cacheScope": "private"}

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> Json:
        header = context.request.headers.get(USER_CONTEXT_HEADER) if context.request else None
        user_context = header or (context.meta or {}).get(USER_CONTEXT_KEY)
        result = await answer_call(
            agent_of(context), params.name, params.arguments, user_context, context.protocol_version
        )
        return msgspec.json.decode(msgspec.json.encode(result), type=Json)  # The SDK cannot encode `Bulky`.

    async def listen(
        context: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        agent, bus = agent_of(context), InMemorySubscriptionBus()
        handler, since = ListenHandler(bus), await agent.standing()

        async def watch() -> None:
            await agent.watch(since, partial(bus.publish, ToolsListChanged()))
            handler.close()

        offered = types.SubscriptionFilter(tools_list_changed=params.notifications.tools_list_changed)
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            ended = await handler(context, params.model_copy(update={"notifications": offered}))
            group.cancel_scope.cancel()
        return ended

    server: Server[Any] = Server(
        "broker", version=version("broker"), instructions=_INSTRUCTIONS, on_subscriptions_listen=listen
    )
    server.add_request_handler("tools/list", types.PaginatedRequestParams, list_tools)
    server.add_request_handler("tools/call", types.CallToolRequestParams, call_tool)
    server.middleware.clear()  # The host traces calls itself, and only when told to.
    return server


async def answer_call(
    agent: Agent, name: str, arguments: Json | None, user_context: object, protocol_version: str
) -> Json:
    arguments = dict(arguments or {})
    identity = arguments.pop(REQUEST_ID, None)
    try:
        if not isinstance(identity, str | None):
            raise invalid(f"`{REQUEST_ID}` must be a string", "give a new UUID, or leave it out")
        if not isinstance(user_context, str | None):
            raise invalid(f"`{USER_CONTEXT_KEY}` must be a string", "give the front end's signed JWT")
        if free := FREE_TOOLS.get(name):
            given = {key: value for key, value in arguments.items() if value is not None}
            return await convert(given, free, "arguments").run(agent, user_context, protocol_version)
        # Models fill optional strings with blanks, which must not make all their calls one request.
        request_id = request_uuid(identity) if identity and identity.strip() else None
        return results.outcome(await agent.call(name, arguments, request_id, user_context), protocol_version)
    except NoSuchTool as error:
        raise MCPError(types.INVALID_PARAMS, str(error), results.problem(error)) from None
    except BrokerError as error:
        return results.refused(error)
