"""An operation as an MCP task. The task's id is the operation's, so nothing is kept here."""

import math
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from time import monotonic
from typing import Any
from uuid import UUID

import mcp_types as types
import msgspec
from mcp import Method
from mcp.server import Server
from mcp.server.context import CallNext, HandlerResult
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel

from broker.domain.errors import BrokerError
from broker.domain.operations import Operation
from broker.domain.requests import LedgerRequest
from broker.mcp.asking import TASKS, Asking, Context, protocol_error
from broker.mcp.names import request_uuid
from broker.mcp.results import OPERATION_KEY, plain_json
from broker.mcp.waiting import status_message

Json = dict[str, Any]

FIRST_REVISION = "2025-11-25"
"""In it a client asks for a task. Since then the server chooses, if the client has the extension."""
_POLL_MS = 1000
_STOPPING_S = 5


class _Answer(BaseModel, extra="allow"):
    pass


async def as_task(asking: Asking, operation: Operation) -> Json:
    request = LedgerRequest(operation_id=UUID(operation.operation_id))
    (entry,) = (await asking.agent.backend.ledger(request)).operations
    modern = asking.version in MODERN_PROTOCOL_VERSIONS
    status = (
        "cancelled" if operation.status == "cancelled" else "completed" if operation.finished else "working"
    )
    task = {
        "taskId": operation.operation_id,
        "status": "failed" if status == "completed" and operation.error and not modern else status,
        "createdAt": entry.created_at,
        "lastUpdatedAt": datetime.now(UTC).isoformat(),
        **(
            {"ttlMs": None, "pollIntervalMs": _POLL_MS} if modern else {"ttl": None, "pollInterval": _POLL_MS}
        ),
    }
    said = operation.error.message if operation.error else status_message(operation)
    return task | {"statusMessage": said} if said else task


async def _get(asking: Asking, operation: Operation) -> Json:
    task = await as_task(asking, operation)
    if task["status"] == "completed" and asking.version in MODERN_PROTOCOL_VERSIONS:
        task["result"] = await asking.outcome(operation)
    return task


async def _result(asking: Asking, operation: Operation) -> Json:
    result = await asking.outcome(await asking.follow(operation, math.inf))
    result.pop("resultType", None)
    result["_meta"]["io.modelcontextprotocol/related-task"] = {"taskId": operation.operation_id}
    return result


async def _cancel(asking: Asking, operation: Operation) -> Json:
    modern = asking.version in MODERN_PROTOCOL_VERSIONS
    if operation.finished and not modern:
        raise MCPError(types.INVALID_PARAMS, "the task has already ended")
    stopping = await asking.agent.cancel(UUID(operation.operation_id), asking.user_context)
    return {} if modern else await as_task(asking, await asking.follow(stopping, monotonic() + _STOPPING_S))


async def _update(asking: Asking, operation: Operation) -> Json:
    """No task of ours asks the client for input, and the protocol has what was not asked for ignored."""
    return {}


def serve_tasks(server: Server[Any], asking_of: Callable[[Context], Asking]) -> None:
    async def answer(
        step: Callable[[Asking, Operation], Awaitable[Json]],
        context: Context,
        params: types.GetTaskRequestParams,
    ) -> _Answer:
        asking = asking_of(context)
        modern = asking.version in MODERN_PROTOCOL_VERSIONS
        if step is (_result if modern else _update):
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found", context.method)
        if modern and not asking.takes_tasks:
            needed: Json = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
            raise MCPError(
                types.MISSING_REQUIRED_CLIENT_CAPABILITY, f"this needs the extension {TASKS}", needed
            )
        try:
            operation = await asking.agent.inspect(request_uuid(params.task_id), 0, asking.user_context)
            return _Answer(**plain_json(await step(asking, operation)))
        except BrokerError as error:
            known = error.code in ("unknown_operation", "invalid_request")
            raise protocol_error(error, types.INVALID_PARAMS if known else types.INTERNAL_ERROR) from None

    async def when_asked_for(ctx: Context, call_next: CallNext) -> HandlerResult:
        """Middleware, since the SDK lets no handler of 2025-11-25 answer a call with a task."""
        result: Any = await call_next(ctx)
        asked = ctx.method == "tools/call" and (ctx.params or {}).get("task") is not None
        if not asked or ctx.protocol_version != FIRST_REVISION:
            return result  # type: ignore[no-any-return]
        if OPERATION_KEY not in result.get("_meta", ()):
            raise MCPError(types.INVALID_PARAMS, result["content"][0]["text"])
        operation = msgspec.convert(result["_meta"][OPERATION_KEY] | {"result": None}, Operation)
        return {"task": await as_task(asking_of(ctx), operation)}

    for name, step in {"get": _get, "result": _result, "cancel": _cancel, "update": _update}.items():
        method = Method(f"tasks/{name}", types.GetTaskRequestParams, _Answer, name_param="taskId")
        server.add_method(method, partial(answer, step))
    server.middleware.append(when_asked_for)
