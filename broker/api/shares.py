"""Each client's share of the host's memory and of its event loop."""

import asyncio
from collections import Counter, defaultdict
from time import monotonic

from broker.domain.bounds import Bounds

_SHARE_IN_COMPANY = 0.2
_SHARE_ALONE = 0.8
"""Not all, so that whoever comes next finds the loop turning."""
_COMPANY_S = 60
_BURST_S = 0.1


class Room:
    """Bytes held for each client and for all. One item always fits where nothing else is held."""

    def __init__(self, bounds: Bounds) -> None:
        self._each, self._all = bounds.buffered_bytes_per_client, bounds.buffered_bytes
        self._held: Counter[Share] = Counter()
        self._total = 0
        # Only the first in each client's queue waits for room, so clients take turns.
        self._queues: dict[Share, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._freed = asyncio.Event()

    def add(self, share: "Share", size: int) -> None:
        self._held[share] += size
        self._total += size
        if size < 0:
            self._freed.set()
            self._freed.clear()

    def is_free(self, share: "Share", size: int) -> bool:
        return not self._queues[share].locked() and self._fits(share, size)

    async def wait_for(self, share: "Share", size: int) -> None:
        async with self._queues[share]:
            while not self._fits(share, size):
                await self._freed.wait()

    def is_overdrawn(self, share: "Share") -> bool:
        return self._held.get(share, 0) > self._each

    async def wait_while_overdrawn(self, share: "Share") -> None:
        while self.is_overdrawn(share):
            await self._freed.wait()

    def _fits(self, share: "Share", size: int) -> bool:
        held, total = self._held[share], self._total
        return (not held or held + size <= self._each) and (not total or total + size <= self._all)


class Share:
    def __init__(self, bodies: Room, replies: Room) -> None:
        # Apart, or a request that holds room for its body could wait for ever on room for its reply.
        self.bodies, self.replies = bodies, replies
        self.open_requests = 0
        self.repaid_at = 0.0
        self._queue = asyncio.Lock()

    def must_wait(self) -> bool:
        return self.repaid_at > monotonic() or self._queue.locked() or self.replies.is_overdrawn(self)

    async def turn(self) -> None:
        """Requests go on one at a time, so that each waits for what the one before it cost."""
        async with self._queue:
            await self.replies.wait_while_overdrawn(self)
            await self.repay()

    async def repay(self) -> None:
        while (wait_s := self.repaid_at - monotonic()) > 0:
            await asyncio.sleep(wait_s)


class Shares:
    def __init__(self, bounds: Bounds) -> None:
        rooms = Room(bounds), Room(bounds)
        self._shares: dict[str, Share] = defaultdict(lambda: Share(*rooms))
        self._latest = ""
        self._company_until = 0.0
        self.owners = Share(Room(bounds), Room(bounds))

    def arrive(self, subject: str) -> Share:
        if self._latest != subject:
            self._company_until = monotonic() + _COMPANY_S if self._latest else 0
            self._latest = subject
        return self._shares[subject]

    def charge(self, share: Share, spent_s: float) -> float:
        """The loop's time is repaid by waiting. Returns how much longer that makes the wait."""
        now = monotonic()
        debt_s = spent_s / (_SHARE_IN_COMPANY if now < self._company_until else _SHARE_ALONE)
        share.repaid_at = max(share.repaid_at, now - spent_s - _BURST_S) + debt_s
        return debt_s
