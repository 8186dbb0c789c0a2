"""Runs jobs in chunks, fairly, on this machine's cores or on a cluster.

The host only hands out spans and files the bytes that come back. Physics, summaries and comparisons all
run in other processes, because one busy Python thread would slow every governed call.
"""

import asyncio
import itertools
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from broker.simulation.collating import Collated, Collation
from broker.simulation.environment import environment
from broker.simulation.experiment import Job
from broker.simulation.folder import Folder
from broker.simulation.processes import Worker
from broker.simulation.results import Comparison, Evidence, Run
from broker.simulation.robot import Network, Robot
from broker.simulation.scheduling import FairSlots, cut, missing
from broker.simulation.tasks import Task

T = TypeVar("T")

IDLE_S = 60.0
_CHUNKS, _CLUSTER = "broker.simulation.chunks", "broker.simulation.cluster"
_SUMMARY, _COMPARE = "broker.simulation.summary", "broker.simulation.compare"
_PHYSICS_NICENESS, _SUMMARY_NICENESS = 10, 2
# A process that serves one chunk is killed if it is slow to stop. One that serves many calls gets longer.
_OWN_GRACE_S, _SHARED_GRACE_S = 0.1, 2.0


class _Cores:
    """A worker process for each core."""

    def __init__(self, count: int, idle_s: float) -> None:
        self.slots = FairSlots(count)
        self.workers = [
            Worker(_CHUNKS, niceness=_PHYSICS_NICENESS, grace_s=_OWN_GRACE_S, idle_s=idle_s)
            for _ in range(count)
        ]
        self._free = list(self.workers)

    async def measure(self) -> None:
        """The cores do not change."""

    async def run(self, robot: Robot, network: Network | None, job: Job, span: range) -> bytes:
        worker = max(self._free, key=lambda worker: len(worker.pids))  # One that is already up, if any.
        self._free.remove(worker)
        try:
            chunk: bytes = await worker.call(f"{_CHUNKS}:run_chunk", robot, network, job, span)
            return chunk
        finally:
            self._free.append(worker)


class _Cluster:
    """A slot for each of a Dask cluster's threads, so that the order of chunks is ours and not Dask's."""

    _MEASURE_EVERY_S = 2.0

    def __init__(self, address: str, idle_s: float) -> None:
        self.slots = FairSlots(1)
        self._relay = Worker(_CLUSTER, niceness=_SUMMARY_NICENESS, grace_s=_SHARED_GRACE_S, idle_s=idle_s)
        self.workers = [self._relay]
        self._address, self._measure_at = address, 0.0

    async def measure(self) -> None:
        if time.monotonic() >= self._measure_at:
            self.slots.resize(await self._relay.call(f"{_CLUSTER}:count_slots", self._address))
            self._measure_at = time.monotonic() + self._MEASURE_EVERY_S

    async def run(self, robot: Robot, network: Network | None, job: Job, span: range) -> bytes:
        chunk: bytes = await self._relay.call(
            f"{_CLUSTER}:relay_chunk", self._address, robot, network, job, span
        )
        return chunk


class Runner:
    """`workers` defaults to the cores that this process may use. With a Dask `scheduler`, it is ignored."""

    def __init__(
        self, workers: int | None = None, scheduler: str | None = None, idle_s: float = IDLE_S
    ) -> None:
        self._backend = (
            _Cluster(scheduler, idle_s) if scheduler else _Cores(workers or usable_cores(), idle_s)
        )
        # Summaries have a process of their own, so that a stopped job never waits behind others' chunks.
        self._clerk = Worker(_COMPARE, niceness=_SUMMARY_NICENESS, grace_s=_SHARED_GRACE_S, idle_s=idle_s)

    @property
    def pids(self) -> list[int]:
        """The worker processes that are up."""
        return [pid for worker in (*self._backend.workers, self._clerk) for pid in worker.pids]

    async def run(
        self,
        task: Task,
        job: Job,
        folder: Path,
        *,
        client: str,
        progress: Callable[[int], None],
        stop: asyncio.Event,
        only: list[range] | None = None,
    ) -> Evidence:
        """Runs what `folder` does not hold yet, or `only` those spans of it, and summarises the folder.

        `progress` is told how many runs are on disk in all. Once `stop` is set, the evidence is of those.
        After a cancel or any error, calling again resumes.
        """
        job, store = job.plain(), Folder(folder)
        here = await asyncio.to_thread(environment, job)
        found = await asyncio.to_thread(store.open, job, here)
        if isinstance(found, Evidence):
            progress(found.runs)
            return found
        finished = sum(map(len, found))
        if finished:
            progress(finished)

        joints = len(task.robot.joints)
        collation = Collation(store, joints, job.axes)
        landed: asyncio.Queue[range | None] = asyncio.Queue()
        for span in found:
            landed.put_nowait(span)

        async def keep(span: range, chunk: bytes) -> None:
            await asyncio.to_thread(store.keep, span, chunk)
            landed.put_nowait(span)

        async def run_chunk(span: range) -> None:
            nonlocal finished
            async with self._backend.slots.slot(client):
                chunk = await self._backend.run(task.robot, task.network(job.experiment), job, span)
            await _uninterrupted(keep(span, chunk))
            finished += len(span)
            progress(finished)

        async def run_all(spans: list[range]) -> None:
            await self._backend.measure()
            # An object is always in contact, which makes a step at least twice the work.
            steps_per_run = job.experiment.duration_s / task.arm.timestep_s * (2 if task.arm.object else 1)
            await self._feed(run_chunk, cut(spans, steps_per_run, self._backend.slots.capacity))

        collating = asyncio.create_task(_collate(collation, landed))
        try:
            with self._clerk.held():
                wanted = [range(job.runs)] if only is None else only
                if (spans := missing(wanted, found)) and not stop.is_set():
                    task.check(job)
                    await _until(stop, asyncio.create_task(run_all(spans)))
                landed.put_nowait(None)
                evidence: Evidence = await self._clerk.call(
                    f"{_SUMMARY}:summarise", folder, job, joints, here, await collating
                )
        finally:
            await _uninterrupted(_abandon(collating, collation))
        if evidence.runs != finished:
            progress(evidence.runs)
        return evidence

    async def compare(self, folder_a: Path, folder_b: Path) -> Comparison:
        comparison: Comparison = await self._clerk.call(f"{_COMPARE}:compare", folder_a, folder_b)
        return comparison

    async def some_runs(self, folder: Path, first: int, count: int, *, failed: bool) -> list[Run]:
        runs: list[Run] = await self._clerk.call(f"{_COMPARE}:some_runs", folder, first, count, failed)
        return runs

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in (*self._backend.workers, self._clerk)))

    async def _feed(
        self, run_chunk: Callable[[range], Coroutine[None, None, None]], spans: Iterator[range]
    ) -> None:
        """Asks for twice as many slots as there are, so that none idles while a chunk is filed."""
        flying: set[asyncio.Task[None]] = set()
        try:
            while True:
                room = max(0, 2 * self._backend.slots.capacity - len(flying))
                flying.update(asyncio.create_task(run_chunk(span)) for span in itertools.islice(spans, room))
                if not flying:
                    return
                landed, _ = await asyncio.wait(flying, return_when=asyncio.FIRST_COMPLETED)
                for chunk in landed:
                    chunk.result()
                flying -= landed
                await self._backend.measure()
        finally:
            for chunk in flying:
                chunk.cancel()
            await _uninterrupted(asyncio.gather(*flying, return_exceptions=True))


async def _collate(collation: Collation, landed: asyncio.Queue[range | None]) -> Collated:
    """Joins chunks as they land, until None says that no more will."""
    ended = False
    while not ended:
        if span := await landed.get():
            collation.expect(span)
        ended = span is None
        while due := collation.due(skipping=ended):
            await _uninterrupted(asyncio.to_thread(collation.join, due))
    return await _uninterrupted(asyncio.to_thread(collation.publish))


async def _abandon(collating: asyncio.Task[Collated], collation: Collation) -> None:
    collating.cancel()
    await asyncio.gather(collating, return_exceptions=True)
    with suppress(OSError):  # The folder's next opening clears what is left.
        await asyncio.to_thread(collation.discard)


async def _until(stop: asyncio.Event, work: asyncio.Task[None]) -> None:
    """Waits for the work, or for it to cease once `stop` is set or the caller is cancelled."""
    stopping = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([work, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopping.cancel()
        work.cancel()
        await asyncio.wait([work])
    if not work.cancelled():
        work.result()


async def _uninterrupted(awaited: Awaitable[T]) -> T:
    """Lets the work end before a cancel takes effect, so that nothing touches the folder afterwards."""
    work = asyncio.ensure_future(awaited)
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.wait([work])
        raise


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
