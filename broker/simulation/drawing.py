"""The plots of a finished operation, from its folder. A host has a worker draw them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib

from broker.simulation import plots
from broker.simulation.chunks import scene_for
from broker.simulation.experiment import Job
from broker.simulation.folder import Folder
from broker.simulation.physics import simulate
from broker.simulation.results import Evidence
from broker.simulation.robot import Robot

_INK, _CLEAR = "#e7eaf0", "none"
_ON_DARK: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    **dict.fromkeys(("figure.facecolor", "axes.facecolor", "legend.facecolor"), _CLEAR),
}


def draw(
    _checkpoint: Callable[[], None], kind: str, dark: bool, robot: Robot, folder: Path, evidence: Evidence
) -> bytes:
    """A dark plot has no background of its own. Colours are set for the process, so draw one at a time."""
    with matplotlib.rc_context(_ON_DARK if dark else {}):
        return _drawn(kind, robot, Folder(folder).job(), evidence)


def _drawn(kind: str, robot: Robot, job: Job, evidence: Evidence) -> bytes:
    if kind == "map":
        return plots.success_map(job, evidence.cells, "png")
    scene = scene_for(robot, job)
    if kind == "error":
        return plots.error_over_time(job, simulate(scene, job, evidence.trajectory_runs), "png")
    return plots.arm_path(job, scene, simulate(scene, job, [evidence.worst[0].run_index]), "png")
