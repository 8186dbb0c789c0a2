"""Keeps what an upstream sends from taking the event loop away from everyone else."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_SHARE = 0.25
_BURST_S = 0.001
"""Work that a quiet upstream may cause at once, so that ordinary calls never pause."""
_SHORTEST_PAUSE_S = 0.001


class Pace:
    """One connection's share of the loop. While its reader pauses, the pipe fills and the server waits."""

    def __init__(self) -> None:
        self._paid_until = self._this_turn_s = 0.0

    async def spend(self, cost_s: float) -> None:
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now - _BURST_S / _SHARE) + cost_s / _SHARE
        self._this_turn_s += cost_s
        # On a busy machine the clock pays the debt while the host is not running, and nobody has had a turn.
        if (owed_s := self._paid_until - now) > 0 or self._this_turn_s > _BURST_S:
            self._this_turn_s = 0
            await asyncio.sleep(max(owed_s, _SHORTEST_PAUSE_S) if owed_s > 0 else 0)

    async def through(self, items: Iterable[T]) -> AsyncIterator[T]:
        """Spends the time that each item takes, so the loop's body must not await."""
        began = time.thread_time()
        for item in items:
            yield item
            await self.spend(time.thread_time() - began)
            began = time.thread_time()
