"""Activity's Verify button: `broker audit verify` in a process of its own, so that no call waits for it."""

import asyncio
import os
import sys
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from broker.audit.verify import last_verification
from broker.workspace import Workspace

_NICENESS = 10


class Verifier:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._task: asyncio.Task[None] | None = None
        self.problem: str | None = None
        """Why the last run came to no verdict."""

    @property
    def is_running(self) -> bool:
        return bool(self._task and not self._task.done())

    def start(self) -> None:
        if not self.is_running:
            self.problem, self._task = None, asyncio.create_task(self._run())

    async def _run(self) -> None:
        before, root = last_verification(self._workspace), str(self._workspace.root)
        command = sys.executable, "-P", "-m", "broker", "audit", "verify", "--root", root
        try:
            process = await asyncio.create_subprocess_exec(
                *command, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE
            )
        except OSError as error:
            self.problem = f"it could not be started: {error.strerror}"
            return
        try:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
            _, said = await process.communicate()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if last_verification(self._workspace) == before:
            self.problem = (
                said.decode(errors="replace")[-500:].strip() or "it left no verdict in the workspace"
            )

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
