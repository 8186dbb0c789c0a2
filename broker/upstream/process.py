"""An upstream's program, in a process group that cannot outlive the host."""

import asyncio
import os
import signal
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen

from broker.domain.errors import quoted
from broker.upstream.address import Address
from broker.upstream.faults import NotSent

# The group's leader waits on a pipe that only the host holds. However the host ends, the kernel closes the
# pipe, and the leader ends the group: also a server that ignores end of input, and whatever that started.
_LEADER = "trap '' TERM HUP INT; read _; kill -TERM 0; sleep 1; kill -KILL 0"
_USUAL_UMASK = 0o022
_GRACE_S = 1.0


class Process:
    def __init__(self, address: Address, inherited: dict[str, str]) -> None:
        self._leader = Popen(
            ["/bin/sh", "-c", _LEADER],
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=DEVNULL,
            cwd="/",
            env={"PATH": os.defpath},
            process_group=0,
        )
        try:
            self.server = Popen(
                address.command,
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                bufsize=0,
                cwd=address.cwd,
                env=inherited | address.env,
                umask=_USUAL_UMASK,
                process_group=self._leader.pid,
            )
        except (OSError, ValueError) as error:
            self._kill()
            culprit = getattr(error, "filename", None) or address.command[0]
            reason = error.strerror if isinstance(error, OSError) else error
            raise NotSent(f"cannot start it: {quoted(culprit, 400)}: {reason}") from None

    async def stop(self) -> None:
        """The protocol's order: end of input, which the caller has sent, then SIGTERM, then SIGKILL."""
        try:
            if not await self.ended():
                self._signal(signal.SIGTERM)
                await self.ended()
        finally:
            self._kill()
        await self.ended()

    async def ended(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_S):
                while self.server.poll() is None:
                    await asyncio.sleep(0.01)
        return self.server.returncode is not None

    def _signal(self, number: int) -> None:
        # The leader is reaped last, so the group's id cannot have passed to anyone else.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader.pid, number)

    def _kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._leader.communicate()
