"""Lets requests wait for a change without polling."""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

# An operation's key is a topic too.
DEADLINES = "deadlines"
INBOX = "inbox"
PRESENCE = "presence"
RECEIPTS = "receipts"
TOOLS = "tools"


class Signals:
    def __init__(self) -> None:
        self._waiters: dict[Hashable, set[asyncio.Future[object]]] = {}
        self.closed = False

    def __contains__(self, topic: Hashable) -> bool:
        return topic in self._waiters

    async def wait(self, topic: Hashable, timeout_s: float) -> object:
        """What was next sent on `topic`; None after the time-out, or when the host is stopping."""
        with self.listening(topic, timeout_s) as waiter:
            return await waiter

    @contextmanager
    def listening(self, topic: Hashable, timeout_s: float) -> Iterator[asyncio.Future[object]]:
        """Like `wait`, for a caller that has something else to await first."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[object] = loop.create_future()
        if self.closed or timeout_s <= 0:
            waiter.set_result(None)
        waiters = self._waiters.setdefault(topic, set())
        waiters.add(waiter)
        timer = loop.call_later(timeout_s, _resolve, waiter, None)
        try:
            yield waiter
        finally:
            timer.cancel()
            waiters.discard(waiter)
            if not waiters:
                del self._waiters[topic]

    def send(self, topic: Hashable, value: object = True) -> None:
        for waiter in self._waiters.get(topic, ()):
            _resolve(waiter, value)

    def close(self) -> None:
        self.closed = True
        for topic in self._waiters:
            self.send(topic, None)


def _resolve(waiter: asyncio.Future[object], value: object) -> None:
    if not waiter.done():
        waiter.set_result(value)
