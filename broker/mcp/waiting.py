"""Waits for an operation to end, through its approval and its run, and tells a client of its progress."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from uuid import UUID

from broker.domain.errors import BrokerError
from broker.domain.operations import Operation
from broker.mcp.agent import Agent

Notify = Callable[[float, float | None, str | None], Awaitable[None]]
"""Sends `notifications/progress`: progress, total and message."""

PATIENT_WAIT_S = 600
"""For a request that hears of progress. If its client gives up all the same, nothing is lost."""
_HEARTBEAT_S = 10
_PAUSE_S = 0.02
_RETRY_S = 0.5


class Reporter:
    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._sent: float | None = None
        self._total = 0

    async def tell(self, operation: Operation) -> None:
        if not operation.finished:
            done, self._total = (
                (progress.done, progress.total) if (progress := operation.progress) else (0, 0)
            )
            # The protocol wants each figure above the last, also while nothing moves.
            self._sent = done if self._sent is None else max(done, round(self._sent + 0.001, 3))
            await self._notify(self._sent, self._total or None, status_message(operation))
        elif operation.status == "succeeded" and self._total > (self._sent or 0):
            await self._notify(self._total, self._total, None)


def status_message(operation: Operation) -> str | None:
    return f"waiting for a person: {operation.waiting.message}" if operation.waiting else None


async def follow(
    agent: Agent, operation: Operation, until: float, user_context: str | None, notify: Notify | None
) -> Operation:
    """The operation as it stands when it ends, or at `until` on the monotonic clock."""
    reporter = notify and Reporter(notify)
    while True:
        if reporter:
            await reporter.tell(operation)
        if operation.finished or (wait_s := until - (began := monotonic())) <= 0:
            return operation
        done = None
        if reporter:
            wait_s, done = min(wait_s, _HEARTBEAT_S), operation.progress.done if operation.progress else -1
        try:
            latest = await agent.inspect(UUID(operation.operation_id), wait_s, user_context, done)
        except BrokerError as error:
            if error.code not in ("unavailable", "rate_limited"):
                raise
            await asyncio.sleep(_RETRY_S)
            continue
        if not latest.finished:
            if latest == operation and monotonic() - began < min(wait_s, 0.2) / 2:
                return latest  # The host will not wait, as when it is stopping.
            await asyncio.sleep(began + _PAUSE_S - monotonic())
        operation = latest
