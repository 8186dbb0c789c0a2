"""Runs the archiver when there is something to move, on the one thread that may use DuckDB."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from broker.audit.archive import Archiver
from broker.audit.database import KeptEngine
from broker.domain.errors import BrokerError, Refusal
from broker.gate.recorder import Recorder
from broker.state.hosts import Hosts
from broker.state.outbox import read_outbox
from broker.state.store import Store
from broker.workspace import Workspace

log = logging.getLogger(__name__)

T = TypeVar("T")

_INTERVAL_S = 3
_KEEP_ENGINE_S = 4
_CLEARED_PER_COMMIT = 2000


class Mover:
    def __init__(self, workspace: Workspace, store: Store, recorder: Recorder) -> None:
        self.engine = KeptEngine()
        """For use `in_thread`."""
        self._archiver = Archiver(workspace, self.engine)
        self._resting: asyncio.TimerHandle | None = None
        self._store = store
        self._recorder = recorder
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="archive")
        self._wanted = asyncio.Event()
        self._moving = asyncio.Lock()
        self._problem: str | None = None
        self.cleared = 0 if store.hosts else recorder.archived
        """The receipts below this have left the outbox, which they do once every host has them."""
        recorder.listeners.append(lambda _: self._wanted.set())

    async def in_thread(self, function: Callable[[], T]) -> T:
        """All use of DuckDB in the host goes through here."""
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._thread, function)
        finally:
            if self._resting:
                self._resting.cancel()
            self._resting = loop.call_later(_KEEP_ENGINE_S, self._rest)

    def _rest(self) -> None:
        with suppress(RuntimeError):  # The thread has been shut down.
            self._thread.submit(self.engine.close)

    async def prepare(self) -> None:
        await self.in_thread(self._archiver.prepare)

    def health(self) -> dict[str, Any]:
        return {
            "receipts": self._recorder.committed,
            "backlog": self._recorder.backlog,
            "problem": self._problem,
        }

    async def run(self) -> None:
        while True:
            if self.cleared == self._recorder.committed:
                self._wanted.clear()
                await self._wanted.wait()
            await asyncio.sleep(_INTERVAL_S)
            await self.move()

    async def move(self) -> str | None:
        """Says what kept receipts from the archive, if anything did."""
        async with self._moving:
            await self._move()
            return self._problem

    async def _move(self) -> None:
        store, problem = self._store, None
        try:
            size = await self.in_thread(self._archiver.move)
            if store.hosts:
                size = await self._report(store.hosts, size)
            while self.cleared < size:
                cleared = min(size, self.cleared + _CLEARED_PER_COMMIT)
                with store.database:
                    store.journal.clear_before(cleared)
                await store.database.durable()
                self.cleared, self._recorder.archived = cleared, max(cleared, self._recorder.archived)
        except Refusal as error:
            problem = error.message
        except (BrokerError, OSError) as error:
            problem = str(error)
        except Exception as error:
            log.exception("the archiver failed")
            problem = f"the archiver failed unexpectedly, with {type(error).__name__}"
        if problem and problem != self._problem:
            log.warning("receipts wait in the outbox: %s", problem)
        elif self._problem and not problem:
            log.info("archiving again")
        self._problem = problem

    async def _report(self, hosts: Hosts, size: int) -> int:
        """Returns how many receipts every host has."""
        database = self._store.database
        with database:
            if size != self._recorder.archived:
                hosts.set_archived(size)
            oldest, least = self._store.journal.oldest_seq(), min(host.archived for host in hosts.all())
        await database.durable()
        self._recorder.archived, self.cleared = size, size if oldest is None else oldest
        return least

    async def catch_up(self) -> None:
        """After a takeover. Even if an auditor holds the archive, the evidence must be here."""

        def fetch() -> None:
            with read_outbox(self._store.location) as outbox:
                outbox.fetch_evidence(outbox.first)

        if await self.move():
            await self.in_thread(fetch)

    async def close(self) -> None:
        if self._recorder.backlog:
            await self.move()
        self._rest()
        self._thread.shutdown()
