"""The plots and films of a finished operation, from its folder. A host has a worker make them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib

from broker.simulation import documents, plots
from broker.simulation.chunks import scene_for
from broker.simulation.folder import Folder
from broker.simulation.physics import simulate
from broker.simulation.results import Cell
from broker.simulation.robot import Robot

_INK, _CLEAR = "#e7eaf0", "none"
_ON_DARK: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    **dict.fromkeys(("figure.facecolor", "axes.facecolor", "legend.facecolor"), _CLEAR),
}


def draw(
    checkpoint: Callable[[], None],
    kind: str,
    dark: bool,
    folder: Path,
    runs: list[int],
    cells: list[Cell],
    models: Path,
    robot: Robot | None,
) -> bytes:
    """`robot` is the job's, if the host still has it. Else it is read from `models`.

    A dark plot has no background of its own. Colours are set for the process, so draw one at a time.
    """

    def kept(digest: str | None) -> Any:
        return digest and documents.decode(documents.path_of(models, digest).read_bytes())

    job = Folder(folder).job()
    with matplotlib.rc_context(_ON_DARK if dark else {}):
        if kind == "map":
            return plots.success_map(job, cells, "png")
        robot, network = robot or kept(job.model_digest), kept(job.controller_digest)
        if kind == "film":
            from broker.simulation.filming import film

            return film(checkpoint, robot, network, job, runs[0], "gif")
        outcome = simulate(scene := scene_for(robot, job), job, runs, network, checkpoint)
        if kind == "error":
            return plots.error_over_time(job, outcome, "png")
        return plots.arm_path(job, scene, outcome, "png")
