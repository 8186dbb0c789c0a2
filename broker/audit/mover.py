"""Runs the archiver when there is something to move, on the one thread that may use DuckDB."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from broker.audit.archive import Archiver
from broker.domain.errors import BrokerError, Refusal
from broker.gate.recorder import Recorder
from broker.state.store import Store
from broker.workspace import Workspace

log = logging.getLogger(__name__)

T = TypeVar("T")

_INTERVAL_S = 3
_CLEARED_PER_COMMIT = 2000


class Mover:
    def __init__(self, workspace: Workspace, store: Store, recorder: Recorder) -> None:
        self._archiver = Archiver(workspace)
        self._store = store
        self._recorder = recorder
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="archive")
        self._wanted = asyncio.Event()
        self._moving = asyncio.Lock()
        self._problem: str | None = None
        recorder.listeners.append(lambda _: self._wanted.set())

    async def in_thread(self, function: Callable[[], T]) -> T:
        """All use of DuckDB in the host goes through here."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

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
            if not self._recorder.backlog:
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
            while self._recorder.archived < size:
                cleared = min(size, self._recorder.archived + _CLEARED_PER_COMMIT)
                with store.database:
                    store.journal.clear_before(cleared)
                await store.database.durable()
                self._recorder.archived = cleared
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

    async def close(self) -> None:
        if self._recorder.backlog:
            await self.move()
        self._thread.shutdown()
