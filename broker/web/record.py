"""The record as pages read it: the outbox, then the archive, and neither on the event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from broker.audit import browsing
from broker.audit.browsing import Archived, Filter, Line, Outbox, Timeline
from broker.config.state import state_of
from broker.domain.errors import BrokerError, Refusal
from broker.domain.receipts import Receipt
from broker.domain.times import later
from broker.host.host import Host

T = TypeVar("T")

_HOURS = 24
_CHART_WAIT_S = 0.2


class Hour(NamedTuple):
    start: str
    allowed: int
    denied: int

    @property
    def calls(self) -> int:
        return self.allowed + self.denied


@dataclass(frozen=True)
class Found:
    lines: list[Line]
    count: int = 0
    """How many match on all pages, if that was asked."""
    problem: BrokerError | None = None
    """Why the archive could not be read. The lines are then only those that wait for it."""


class RecordReader:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._hits: Counter[str] = Counter()
        self._hits_counted = 0
        self._counting = asyncio.Lock()
        self._calls: Counter[tuple[str, bool]] = Counter()
        self._calls_from: int | None = None
        self._earlier_calls: asyncio.Task[bool] | None = None

    async def _from_outbox(self, read: Callable[[Outbox], T]) -> T:
        def work() -> T:
            with browsing.read_outbox(state_of(self._host.workspace)) as outbox:
                return read(outbox)

        return await asyncio.to_thread(work)

    async def _from_archive(self, read: Callable[[Archived], T]) -> T:
        def work() -> T:
            with browsing.archived(self._host.workspace.archive) as archive:
                return read(archive)

        return await self._host.mover.in_thread(work)

    async def lines(self, wanted: Filter, before: int | None, limit: int, *, counted: bool = False) -> Found:
        end = self._host.recorder.committed if before is None else before
        lines, count, first = await self._from_outbox(
            lambda box: (box.lines(wanted, end, limit), box.count(wanted) if counted else 0, box.first)
        )
        missing, end = limit - len(lines), min(end, first)

        def read(archive: Archived) -> Found:
            archived = archive.count(wanted, first) if counted and wanted.given else first
            return Found(lines + archive.lines(wanted, end, min(missing, archived)), count + archived)

        try:
            needed = first and (missing or (counted and wanted.given))
            return await self._from_archive(read) if needed else Found(lines, count + first)
        except BrokerError as problem:
            return Found(lines, count, problem)

    async def timeline(self, seq: int, limit: int) -> Timeline:
        size = self._host.recorder.committed
        if not 0 <= seq < size:
            raise Refusal("not_found", f"there is no receipt {seq}", f"the record has {size:,}, from 0")
        return await self._host.mover.in_thread(partial(browsing.timeline, self._host.workspace, seq, limit))

    async def rule_hits(self) -> Counter[str]:
        """How often each rule has applied. Receipts never change, so each is counted only once."""
        async with self._counting:
            start = self._hits_counted
            new, first, size = await self._from_outbox(
                lambda box: (box.rule_hits(start), box.first, box.size)
            )
            if start < first:
                new += await self._from_archive(lambda archive: archive.rule_hits(start, first))
            self._hits, self._hits_counted = self._hits + new, size
            return self._hits

    async def recent_calls(self) -> list[Hour] | None:
        """None while the record cannot be read. That is done once; later calls are counted as they come."""
        recorder, now = self._host.recorder, self._host.clock.now()
        hours = [later(now, -3600 * back)[:13] for back in reversed(range(_HOURS))]
        if self._calls_from is None:
            self._calls_from = recorder.committed
            recorder.listeners.append(self._count_call)
        if (task := self._earlier_calls) is None or (task.done() and not task.result()):
            task = self._earlier_calls = asyncio.create_task(self._count_earlier(hours[0], self._calls_from))
            await asyncio.wait([task], timeout=_CHART_WAIT_S)
        if not (task.done() and task.result()):
            return None
        return [Hour(hour, self._calls[hour, False], self._calls[hour, True]) for hour in hours]

    def _count_call(self, receipt: Receipt) -> None:
        denied = receipt.status == "denied" and receipt.kind in ("call", "approval")
        if (denied or receipt.decision == "allow") and receipt.seq >= (self._calls_from or 0):
            self._calls[receipt.recorded_at[:13], denied] += 1

    async def _count_earlier(self, hour: str, before: int) -> bool:
        try:
            rows, first = await self._from_outbox(lambda box: (box.calls_by_hour(before), box.first))
            rows += await self._from_archive(
                lambda old: old.calls_by_hour(f"{hour}:00:00", min(before, first))
            )
        except BrokerError:
            return False
        for start, denied, calls in rows:
            self._calls[start, bool(denied)] += calls
        return True
