"""The plots of a finished operation, from its folder. A host has a worker draw them."""

from collections.abc import Callable
from pathlib import Path

from broker.simulation import plots
from broker.simulation.chunks import scene_for
from broker.simulation.folder import Folder
from broker.simulation.physics import simulate
from broker.simulation.results import Evidence
from broker.simulation.robot import Robot


def draw(_checkpoint: Callable[[], None], kind: str, robot: Robot, folder: Path, evidence: Evidence) -> bytes:
    job = Folder(folder).job()
    if kind == "map":
        return plots.success_map(job, evidence.cells, "png")
    scene = scene_for(robot, job)
    if kind == "error":
        return plots.error_over_time(job, simulate(scene, job, evidence.trajectory_runs), "png")
    return plots.arm_path(job, scene, simulate(scene, job, [evidence.worst[0].run_index]), "png")
