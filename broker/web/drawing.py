"""Plots and films of evidence. Physics and drawing run in worker processes, which leave when idle."""

import asyncio
from pathlib import Path

from broker.domain.errors import Refusal
from broker.simulation.experiment import SimulationError
from broker.simulation.processes import Worker
from broker.simulation.renderers import find_renderer
from broker.simulation.results import Cell
from broker.simulation.robot import Robot

_DRAWING = "broker.simulation.drawing"
_KEPT_PICTURES = 32


class Plotter:
    def __init__(self, models: Path) -> None:
        self._models = models
        # Films have a worker of their own, so that no plot waits for one, or needs a renderer.
        # Each makes one picture at a time, since Matplotlib is not safe across threads.
        self._workers: dict[str, tuple[Worker, asyncio.Lock]] = {}
        self._drawn: dict[object, bytes] = {}

    async def picture(
        self, kind: str, dark: bool, folder: Path, runs: list[int], cells: list[Cell], robot: Robot | None
    ) -> bytes:
        """A GIF for a film, and else a PNG."""
        key = folder, kind, dark, *runs
        try:
            gl = await asyncio.to_thread(find_renderer) if kind == "film" else "disable"
            if gl not in self._workers:
                self._workers[gl] = Worker(_DRAWING, niceness=10, grace_s=1, idle_s=60, gl=gl), asyncio.Lock()
            worker, turn = self._workers[gl]
            async with turn:
                if key not in self._drawn:
                    self._drawn[key] = await worker.call(
                        f"{_DRAWING}:draw", kind, dark, folder, runs, cells, self._models, robot
                    )
                    if len(self._drawn) > _KEPT_PICTURES:
                        del self._drawn[next(iter(self._drawn))]
                return self._drawn[key]
        except (SimulationError, OSError) as error:
            raise Refusal("not_found", f"it cannot be drawn: {error}", getattr(error, "hint", None)) from None

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker, _ in self._workers.values()))
