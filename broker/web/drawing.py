"""Plots of evidence. Physics and Matplotlib run in a worker process, which leaves when it is idle."""

import asyncio
from pathlib import Path

from broker.domain.errors import Refusal
from broker.simulation.experiment import SimulationError
from broker.simulation.processes import Worker
from broker.simulation.results import Evidence
from broker.simulation.robot import Robot

_DRAWING = "broker.simulation.drawing"
_KEPT_PLOTS = 32


class Plotter:
    def __init__(self) -> None:
        self._worker = Worker(_DRAWING, niceness=10, grace_s=1, idle_s=60)
        self._drawn: dict[tuple[Path, str, bool], bytes] = {}
        self._one_at_a_time = asyncio.Lock()  # Matplotlib is not safe across threads.

    async def png(self, kind: str, dark: bool, robot: Robot, folder: Path, evidence: Evidence) -> bytes:
        key = folder, kind, dark
        async with self._one_at_a_time:
            if key not in self._drawn:
                try:
                    image = await self._worker.call(f"{_DRAWING}:draw", kind, dark, robot, folder, evidence)
                except (SimulationError, OSError) as error:
                    raise Refusal("not_found", f"the plot cannot be drawn: {error}") from None
                self._drawn[key] = image
                if len(self._drawn) > _KEPT_PLOTS:
                    del self._drawn[next(iter(self._drawn))]
            return self._drawn[key]

    async def close(self) -> None:
        await self._worker.close()
