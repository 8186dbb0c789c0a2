"""The host's end of a worker process, which starts on first use and leaves when idle."""

import asyncio
import itertools
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from broker.simulation import worker
from broker.simulation.experiment import SimulationError

ATTEMPTS = 3
"""How often a call is made before the death of its worker fails it."""

# A worker is one core's work, so it needs no thread pools.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class _Process:
    """One life of a worker."""

    def __init__(self, module: str, niceness: int, gl: str) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, str(niceness), module],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT | {"MUJOCO_GL": gl, "PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Out of reach of the terminal's Ctrl-C, even while it starts.
            )
        except OSError:
            self._socket.close()
            raise
        finally:
            theirs.close()
        self.pid, self.alive = self._child.pid, True
        self._numbers = itertools.count()
        self._sent: set[str] = set()
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future[bytes | None]] = {}
        self.ended = asyncio.create_task(self._converse())

    async def call(self, call: object, grace_s: float) -> bytes | None:
        """The pickled answer, or None if the process died. A cancel returns once the work has ceased."""
        number, packed = next(self._numbers), worker.pack_call(call, self._sent)
        answer: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()
        self._answers[number] = answer
        self._outgoing.put_nowait(worker.HEADER.pack(number, len(packed)) + packed)
        try:
            return await asyncio.shield(answer)
        except asyncio.CancelledError:
            self._outgoing.put_nowait(worker.HEADER.pack(number, 0))
            try:
                await asyncio.wait([answer], timeout=grace_s)
            finally:
                if not answer.done():
                    self.kill()
            raise

    def kill(self) -> None:
        self.alive = False
        self._child.kill()

    async def _converse(self) -> None:
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                await self._exchange(*await asyncio.open_unix_connection(sock=self._socket, limit=1 << 20))
        finally:
            self.kill()
            for answer in self._answers.values():
                answer.set_result(None)
            await asyncio.to_thread(self._child.wait)

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def send() -> None:
            while True:
                frame = await self._outgoing.get()
                if not writer.is_closing():
                    writer.write(frame)

        sending = asyncio.create_task(send())
        try:
            while True:
                number, size = worker.HEADER.unpack(await reader.readexactly(worker.HEADER.size))
                answer = await reader.readexactly(size)
                self._answers.pop(number).set_result(answer)
        finally:
            sending.cancel()
            writer.close()


class Worker:
    """Calls functions in another process. Each takes first a checkpoint, which raises once it should stop.

    A call that is cancelled has `grace_s` to reach its checkpoint, and then the process is killed.
    `gl` is its renderer.
    """

    def __init__(
        self, module: str, *, niceness: int, grace_s: float, idle_s: float, gl: str = "disable"
    ) -> None:
        self._gl = gl
        self._module, self._niceness, self._grace_s, self._idle_s = module, niceness, grace_s, idle_s
        self._processes: list[_Process] = []
        self._users = 0
        self._leaving: asyncio.TimerHandle | None = None
        self._closed = False

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes if process.alive]

    async def call(self, function: str, *arguments: object) -> Any:
        """`function` is `module:name`, so that the host need not import it.

        The call is made again if the process dies, so the function must be safe to repeat.
        """
        with self.held():
            for _ in range(ATTEMPTS):
                if answer := await self._process().call((function, arguments), self._grace_s):
                    result, error = pickle.loads(answer)
                    if error:
                        raise error
                    return result
        raise SimulationError(
            "simulation_failed",
            f"a worker process died {ATTEMPTS} times on the same work",
            "the machine may be short of memory; the host's log has any details",
        )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Starts the process, and keeps it from leaving."""
        self._process()
        if self._leaving:
            self._leaving.cancel()
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._leaving = asyncio.get_running_loop().call_later(self._idle_s, self._leave)

    async def close(self) -> None:
        self._closed = True
        self._leave()
        await asyncio.gather(*(process.ended for process in self._processes))

    def _leave(self) -> None:
        for process in self._processes:
            process.kill()

    def _process(self) -> _Process:
        if self._closed:
            raise SimulationError("simulation_failed", "the simulator has shut down")
        if not self.pids:
            dying = [process for process in self._processes if not process.ended.done()]
            self._processes = [*dying, _Process(self._module, self._niceness, self._gl)]
        return self._processes[-1]


def call_once(function: str, *arguments: object, gl: str = "disable") -> Any:
    """Blocks on one call to a worker, which then leaves."""

    async def call() -> Any:
        once = Worker(function.partition(":")[0], niceness=0, grace_s=0, idle_s=0, gl=gl)
        try:
            return await once.call(function, *arguments)
        finally:
            await once.close()

    # In a thread, because the caller's may have an event loop already.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, call()).result()
