"""The one MCP server behind both transports."""

from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import anyio
import mcp_types as types
from mcp.server import Server
from mcp.server.subscriptions import (
    InMemorySubscriptionBus,
    ListenHandler,
    PromptsListChanged,
    ResourcesListChanged,
    ToolsListChanged,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from broker.domain.decoding import convert
from broker.domain.errors import BrokerError, invalid
from broker.mcp import results
from broker.mcp.agent import Agent, NoSuchTool
from broker.mcp.asking import TASKS, Asking, Context, protocol_error
from broker.mcp.free import FREE_TOOLS, free_tools
from broker.mcp.listing import REQUEST_ID, listed
from broker.mcp.offerings import UNCACHED, require_first_page, serve_offerings
from broker.mcp.tasks import as_task, serve_tasks

Json = dict[str, Any]

_INSTRUCTIONS = """\
These tools stand behind a broker. Rules decide each call under a finite grant, and each call is recorded.
A denial names its rule and the next step: follow that, and do not look for a way around it.
A call that answers `pending_approval` or `running` has not ended. Do not send it again: use broker_inspect.
After `unknown`, the effect may have happened: check before you ask for it anew.
Heed any `reply_guidance`. If tools are missing, broker_readiness says why."""


class _Server(Server[Any]):
    def get_capabilities(
        self, *given: Any, protocol_version: str | None = None, **named: Any
    ) -> types.ServerCapabilities:
        offered = super().get_capabilities(*given, protocol_version=protocol_version, **named)
        assert offered.resources is not None
        offered.resources.subscribe = False  # No rule would decide what its notifications tell.
        if protocol_version in MODERN_PROTOCOL_VERSIONS:
            offered.extensions = {TASKS: {}}
        else:
            offered.tasks = types.ServerTasksCapability.model_validate(
                {"cancel": {}, "requests": {"tools": {"call": {}}}}
            )
        return offered


def make_server(agent_of: Callable[[Context], Agent]) -> Server[Any]:
    def asking_of(context: Context) -> Asking:
        return Asking.of(agent_of(context), context)

    async def list_tools(context: Context, params: types.PaginatedRequestParams) -> Json:
        require_first_page(params)
        tools, problem = await agent_of(context).tools()
        callable_here = (tool for tool in tools if not (tool.method or tool.external))
        return {"tools": [*map(listed, callable_here), *free_tools(problem)], **UNCACHED}

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> Json:
        result: Json = results.plain_json(
            await answer_call(asking_of(context), params.name, params.arguments)
        )
        return result

    async def listen(
        context: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        agent, bus = agent_of(context), InMemorySubscriptionBus()
        handler, since = ListenHandler(bus), await agent.standing()

        async def tell() -> None:
            for event in ToolsListChanged(), PromptsListChanged(), ResourcesListChanged():
                await bus.publish(event)

        async def watch() -> None:
            await agent.watch(since, tell)
            handler.close()

        offered = params.notifications.model_copy(update={"resource_subscriptions": None})
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            ended = await handler(context, params.model_copy(update={"notifications": offered}))
            group.cancel_scope.cancel()
        return ended

    server = _Server(
        "broker", version=version("broker"), instructions=_INSTRUCTIONS, on_subscriptions_listen=listen
    )
    server.add_request_handler("tools/list", types.PaginatedRequestParams, list_tools)
    server.add_request_handler("tools/call", types.CallToolRequestParams, call_tool)
    server.middleware.clear()  # The host traces calls itself, and only when told to.
    serve_offerings(server, asking_of)
    serve_tasks(server, asking_of)
    return server


async def answer_call(asking: Asking, name: str, arguments: Json | None) -> Json:
    arguments = dict(arguments or {})
    identity = arguments.pop(REQUEST_ID, None)
    try:
        if not isinstance(identity, str | None):
            raise invalid(f"`{REQUEST_ID}` must be a string", "give a new UUID, or leave it out")
        if free := FREE_TOOLS.get(name):
            given = {key: value for key, value in arguments.items() if value is not None}
            return await convert(given, free, "arguments").run(asking)
        operation = await asking.run(await asking.agent.tool_id(name), arguments, identity)
    except NoSuchTool as error:
        raise protocol_error(error) from None
    except BrokerError as error:
        return results.refused(error)
    if not operation.finished and asking.takes_tasks:
        with suppress(BrokerError):
            return {"resultType": "task", **await as_task(asking, operation)}
    return await asking.outcome(operation)
