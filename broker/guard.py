"""Puts one of a program's own functions behind the gate: ask, wait for any approval, run, report."""

import inspect
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, wraps
from pathlib import PurePath
from typing import Any, Literal, TypeVar, cast
from uuid import uuid4

from anyio import CancelScope, CapacityLimiter
from anyio.to_thread import run_sync
from msgspec import json

from broker.client import Client, Denied, OperationError, as_json, error_of, patiently
from broker.domain.errors import BrokerError, Refusal, invalid, quoted

__all__ = ["Denied", "guard"]

Function = TypeVar("Function", bound=Callable[..., Any])


def guard(
    client: Client,
    tool: str,
    *,
    ignore: Collection[str] = ("self", "cls"),
    user_context: Callable[[], str | None] = lambda: None,
) -> Callable[[Function], Function]:
    """Decorates a function, sync or async, whose parameters are the arguments of the external `tool`.

    A denial raises `Denied` before the function runs. A result that is withheld raises `OperationError`, and
    one that is masked comes back as JSON. Parameters in `ignore`, such as a context, are not sent.
    """

    @cache
    def path_arguments() -> tuple[str, ...]:
        """Raises LookupError for a tool outside the grant, so that a later grant is asked again."""
        found = {each.id: each for each in client.discover(tool.partition(".")[0])}[tool]
        if not found.external:
            raise invalid(f"the broker runs {quoted(tool)} itself", "guard a tool of `[external]`")
        return found.paths

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)

        def begin(*positional: Any, **named: Any) -> _Call:
            return _Call(client, tool, signature.bind(*positional, **named), ignore, user_context())

        @wraps(function)
        def guarded(*positional: Any, **named: Any) -> Any:
            call = begin(*positional, **named)
            try:
                call.ask(path_arguments)
                try:
                    result = function(*call.bound.args, **call.bound.kwargs)
                except Exception as error:
                    call.fail(error)
                    raise
                return call.succeed(result)
            finally:
                call.abandon()

        @wraps(function)
        async def guarded_async(*positional: Any, **named: Any) -> Any:
            call = begin(*positional, **named)
            # A thread of its own, or calls that wait for approvals would use up the program's pool.
            limiter = CapacityLimiter(2)
            try:
                await run_sync(call.ask, path_arguments, abandon_on_cancel=True, limiter=limiter)
                try:
                    result = await function(*call.bound.args, **call.bound.kwargs)
                except Exception as error:
                    await run_sync(call.fail, error, limiter=limiter)
                    raise
                return await run_sync(call.succeed, result, limiter=limiter)
            finally:
                with CancelScope(shield=True):
                    await run_sync(call.abandon, limiter=limiter)

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"`{tool}` cannot be a generator: its whole result is decided at once")
        return cast(Function, guarded_async if inspect.iscoroutinefunction(function) else guarded)

    return decorate


class _Call:
    def __init__(
        self,
        client: Client,
        tool: str,
        bound: inspect.BoundArguments,
        ignore: Collection[str],
        user_context: str | None,
    ) -> None:
        self._client, self._tool, self._user_context = client, tool, user_context
        self._open_id: str | None = None
        self._is_abandoned = False
        self.bound = bound
        bound.apply_defaults()
        self._holders: dict[str, dict[str, Any]] = {}
        """Where each argument is kept: among the parameters, or in their `**rest`."""
        for name, value in bound.arguments.items():
            if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                self._holders |= dict.fromkeys(value, value)
            elif name not in ignore:
                self._holders[name] = bound.arguments

    def ask(self, path_arguments: Callable[[], tuple[str, ...]]) -> None:
        with suppress(LookupError):
            for name in self._holders.keys() & path_arguments():
                self._holders[name][name] = _resolved(self._holders[name][name])
        arguments = {name: holder[name] for name, holder in self._holders.items()}
        while True:
            self._open_id = request_id = str(uuid4())
            first = self._client.call(
                self._tool, arguments, request_id=request_id, user_context=self._user_context
            )
            if self._is_abandoned:  # By an async caller, whose cancel came before this request.
                self.abandon()
                return
            operation = self._client.wait(first, request_id=request_id)
            if operation.go_ahead:
                break
            self._open_id = None
            if self._is_abandoned or first.finished or operation.status in ("denied", "cancelled"):
                raise error_of(operation)
            # An identical call that also waited has used the approval, so this one needs its own.
        for name in operation.go_ahead.arguments.keys() & self._holders.keys():
            self._holders[name][name] = operation.go_ahead.arguments[name]

    def succeed(self, result: Any) -> Any:
        try:
            sent = as_json(result, "the result")
        except Refusal:
            self._report("succeeded", None)
            raise
        released = self._report("succeeded", sent)
        return result if _same(released, sent) else released

    def fail(self, error: Exception) -> None:
        """Frameworks show an exception's text to the model, so it is released like a result."""
        sent = {"error": str(error)}
        if (released := self._report("failed", sent)) != sent:
            raise BrokerError("tool_error", next(iter(released.values()))) from None

    def _report(self, outcome: Literal["succeeded", "failed"], result: Any) -> Any:
        operation_id = self._open_id or ""
        operation = patiently(operation_id, lambda: self._client.report(operation_id, outcome, result))
        self._open_id = None
        if operation.status != outcome or (operation.result is None and result is not None):
            raise OperationError(operation) from None
        return operation.result

    def abandon(self) -> None:
        self._is_abandoned = True
        if self._open_id:
            with suppress(BrokerError):
                self._client.cancel(self._open_id)


def _same(released: Any, sent: Any) -> bool:
    """By their text, since a tuple comes back as a list."""
    return json.encode(released) == json.encode(sent)


def _resolved(path: Any) -> Any:
    """The host cannot see this machine's links and folders."""
    if isinstance(path, list | tuple):
        return [_resolved(each) for each in path]
    return type(path)(os.path.realpath(path)) if isinstance(path, str | PurePath) else path
