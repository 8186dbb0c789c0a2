"""How runs are cut into chunks, and whose chunk goes next."""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

CHUNK_RUNS = 512
CHUNK_STEPS = 204_800
"""A second or two of a core: the longest that another client waits, and what a crash costs a core."""
LEAST_CHUNK_RUNS = 4


def missing(wanted: Iterable[range], finished: list[range]) -> list[range]:
    """The parts of the wanted spans that the finished ones, which are in order, do not cover."""
    gaps = []
    for span in wanted:
        start = span.start
        for done in finished:
            if done.start < span.stop and done.stop > start:
                gaps.append(range(start, done.start))
                start = done.stop
        gaps.append(range(start, span.stop))
    return [gap for gap in gaps if gap]


def cut(spans: list[range], steps_per_run: float, slots: int) -> Iterator[range]:
    """Equal chunks, as many as makes whole rounds, so that all slots are busy to the end."""
    runs = sum(map(len, spans))
    longest = min(CHUNK_RUNS, max(LEAST_CHUNK_RUNS, round(CHUNK_STEPS / steps_per_run)))
    rounds = max(1, math.ceil(runs / (longest * slots)))
    size = max(LEAST_CHUNK_RUNS, math.ceil(runs / (rounds * slots)))
    return (span[first : first + size] for span in spans for first in range(0, len(span), size))


@dataclass
class _Client:
    running: int = 0
    served_at: int = -1
    waiting: deque[asyncio.Future[None]] = field(default_factory=deque)


class FairSlots:
    """A free slot goes to the client with the fewest chunks running; then to the longest unserved.

    So a client gains nothing by starting many operations. Its own operations take turns.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self._running = capacity, 0
        self._clients: dict[str, _Client] = {}
        self._clock = itertools.count()

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self._serve()

    @asynccontextmanager
    async def slot(self, name: str) -> AsyncIterator[None]:
        client = self._clients.setdefault(name, _Client())
        turn = asyncio.get_running_loop().create_future()
        client.waiting.append(turn)
        self._serve()
        try:
            await asyncio.shield(turn)
            yield
        finally:
            if turn.done():
                client.running -= 1
                self._running -= 1
            else:
                client.waiting.remove(turn)
            if not client.running and not client.waiting:
                del self._clients[name]
            self._serve()

    def _serve(self) -> None:
        while self._running < self.capacity:
            waiting = [client for client in self._clients.values() if client.waiting]
            if not waiting:
                return
            client = min(waiting, key=lambda client: (client.running, client.served_at))
            client.running += 1
            client.served_at = next(self._clock)
            self._running += 1
            client.waiting.popleft().set_result(None)
