"""Sends a request to an upstream, and follows it to its end: through progress, tasks and forms."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import mcp_types as types
from mcp.client.session import ClientSession
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError

from broker.upstream.caller import CANCELLED, Caller
from broker.upstream.faults import NotSent, TurnedAway, Unanswered
from broker.upstream.listings import sound_tools
from broker.upstream.transports import fault_of

Json = dict[str, Any]

_MOST_ROUNDS = 100
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 5
_FAREWELL_S = 1
_sender: ContextVar[Caller | None] = ContextVar("sender", default=None)
"""The SDK's HTTP transport hands it on to whatever comes back on a request's own stream."""


class Follower:
    def __init__(self, scrub: Callable[[Json], Json]) -> None:
        self._scrub = scrub
        self._callers: dict[Caller, str | None] = {}
        """Of the requests under way, each with its task's id."""
        self.session_options: Json = {
            "middleware": [sound_tools],
            "elicitation_callback": self._elicited,
            "elicitation_capabilities": types.ElicitationCapability(form=types.FormElicitationCapability()),
            "extensions": {"io.modelcontextprotocol/tasks": {}},
        }

    async def result(self, session: ClientSession, method: str, params: Json, caller: Caller) -> Json:
        """Raises MCPError for the server's own error, and else an UpstreamFault."""
        self._callers[caller], token = None, _sender.set(caller)
        try:
            answer = await _send(session, method, params, caller)
            try:
                return await self._follow(session, method, params, caller, answer)
            except (NotSent, TurnedAway):  # The first request did arrive, so it must not be sent again.
                raise Unanswered("the server was lost before the call ended") from None
        finally:
            _sender.reset(token)
            del self._callers[caller]
            caller.end()

    async def _follow(
        self, session: ClientSession, method: str, params: Json, caller: Caller, answer: Json
    ) -> Json:
        for turn in range(_MOST_ROUNDS):
            match answer:
                case {"resultType": "input_required"}:
                    again = {"requestState": answer["requestState"]} if "requestState" in answer else {}
                    if asked := answer.get("inputRequests"):
                        again["inputResponses"] = await self._responses(asked, caller)
                    else:
                        await asyncio.sleep(min(_SHORTEST_PAUSE_S * 2**turn, _LONGEST_PAUSE_S))
                    answer = await _send(session, method, params | again, caller)
                case {"resultType": "task", "taskId": str(task_id)}:
                    return await self._task(session, task_id, caller, self._polled)
                case {"task": {"taskId": str(task_id)}} if "task" in params:
                    return await self._task(session, task_id, caller, _awaited)
                case _:
                    return answer
        raise Unanswered(f"the server asked for further input {_MOST_ROUNDS} times")

    async def _task(
        self, session: ClientSession, task_id: str, caller: Caller, wait: Callable[..., Awaitable[Json]]
    ) -> Json:
        self._callers[caller] = task_id

        async def send(method: str, **more: object) -> Json:
            return await _send(session, method, {"taskId": task_id, **more}, caller, "taskId")

        try:
            return await wait(send, caller)
        except asyncio.CancelledError:
            with suppress(Exception):
                async with asyncio.timeout(_FAREWELL_S):
                    await send("tasks/cancel")
            raise

    async def _polled(self, send: Callable[..., Awaitable[Json]], caller: Caller) -> Json:
        """A task of 2026-07-28."""
        answered: set[str] = set()
        while True:
            try:
                match task := await send("tasks/get"):
                    case {"status": "completed", "result": dict(result)}:
                        return result
                    case {"status": "failed", "error": {"code": int(), "message": str()}}:
                        break
                    case {"status": "input_required", "inputRequests": dict(asked)}:
                        if new := {key: asked[key] for key in asked if key not in answered}:
                            await send("tasks/update", inputResponses=await self._responses(new, caller))
                            answered.update(new)
                    case {"status": "working"}:
                        pass
                    case _:
                        raise Unanswered("the server's task ended with no result")
            except MCPError:  # It says nothing of the call itself.
                raise Unanswered("the server has lost its task") from None
            asked_ms = task.get("pollIntervalMs")
            pause_s = asked_ms / 1000 if isinstance(asked_ms, int) else 1
            await asyncio.sleep(min(max(pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
        raise MCPError.from_error_data(types.ErrorData.model_validate(task["error"]))

    async def _responses(self, asked: object, caller: Caller) -> Json:
        match asked:
            case dict() if all(
                isinstance(r, dict) and r.get("method") == "elicitation/create" for r in asked.values()
            ):
                return {
                    key: await caller.elicit(self._scrub(r).get("params", {})) or CANCELLED
                    for key, r in asked.items()
                }
        raise Unanswered("the server asked for sampling or roots, which the broker does not give")

    async def _elicited(self, context: Any, params: types.ElicitRequestParams) -> types.ElicitResult:
        """Before 2026-07-28 a form need not say which call it is for, and it must reach no other's user."""
        form = self._scrub(params.model_dump(mode="json", by_alias=True, exclude_none=True))
        match form.get("_meta"):
            case {"io.modelcontextprotocol/related-task": {"taskId": str(named)}} if (
                named in self._callers.values()
            ):
                possible = [caller for caller, task_id in self._callers.items() if task_id == named]
            case _:
                possible = [sender] if (sender := _sender.get()) else list(self._callers)
        if len({caller.party for caller in possible}) == 1:
            # If the call that it was put under ends first, it was for one of the others.
            for caller in sorted(possible, key=lambda caller: caller.is_asking):
                if response := await caller.elicit(form):
                    return types.ElicitResult.model_validate(response)
        return types.ElicitResult.model_validate(CANCELLED)


async def _awaited(send: Callable[..., Awaitable[Json]], caller: Caller) -> Json:
    """A task of 2025-11-25, whose `tasks/result` answers when it has ended."""
    try:
        return await send("tasks/result")
    except MCPError:
        status = None
        with suppress(MCPError):
            status = (await send("tasks/get")).get("status")
        if status == "failed":
            raise
        raise Unanswered("the server's task ended with no result") from None


async def _send(
    session: ClientSession, method: str, params: Json, caller: Caller, name_param: str | None = None
) -> Json:
    """`send_request` would refuse a task, or a result with no `content`, when the call has had its effect."""
    request: Json = {"method": method, "params": dict(params)}
    options: CallOptions = {"on_progress": caller.progress, "headers": {}}
    session._stamp(request, options)
    options["headers"] |= session._headers_for_params(request, request["params"], name_param)
    try:
        return await session._dispatcher.send_raw_request(method, request["params"], options)
    except MCPError as error:
        raise fault_of(error) or error from None
