"""The record as pages read it: the outbox, then the archive, and neither on the event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from broker.audit import browsing
from broker.audit.browsing import Archived, Filter, Line, Outbox, Timeline
from broker.domain.errors import BrokerError, Refusal
from broker.host.host import Host

T = TypeVar("T")


@dataclass(frozen=True)
class Found:
    lines: list[Line]
    problem: BrokerError | None = None
    """Why the archive could not be read. The lines are then only those that wait for it."""


class RecordReader:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._hits: Counter[str] = Counter()
        self._hits_counted = 0
        self._counting = asyncio.Lock()

    async def _from_outbox(self, read: Callable[[Outbox], T]) -> T:
        def work() -> T:
            with browsing.read_outbox(self._host.workspace.state) as outbox:
                return read(outbox)

        return await asyncio.to_thread(work)

    async def _from_archive(self, read: Callable[[Archived], T]) -> T:
        def work() -> T:
            with browsing.archived(self._host.workspace.archive) as archive:
                return read(archive)

        return await self._host.mover.in_thread(work)

    async def lines(self, wanted: Filter, before: int | None, limit: int) -> Found:
        end = self._host.recorder.committed if before is None else before
        lines, first = await self._from_outbox(lambda box: (box.lines(wanted, end, limit), box.first))
        missing, end = limit - len(lines), min(end, first)
        if missing and end:
            try:
                lines += await self._from_archive(lambda archive: archive.lines(wanted, end, missing))
            except BrokerError as problem:
                return Found(lines, problem)
        return Found(lines)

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
