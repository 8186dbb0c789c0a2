"""The tasks that a workspace offers, and the checks that an experiment passes before it may run."""

import hashlib
import math
from pathlib import Path

import mujoco
import numpy as np

from broker.simulation.experiment import (
    MAX_CELLS,
    MAX_JOINTS,
    Experiment,
    Job,
    JointInfo,
    Obstacle,
    Point,
    SimulationError,
    TaskInfo,
)
from broker.simulation.kinematics import Array, Reach
from broker.simulation.robot import Robot, read_files
from broker.simulation.scene import Scene, invalid_model

_MODELS = Path(__file__).parent / "models"
_SO101_JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
_IK_SETTINGS = ("gain", "damping", "max_speed_rad_s")


class Task:
    """A robot and what counts as success for it. No method here steps physics."""

    def __init__(
        self,
        id: str,
        robot: Robot,
        description: str,
        example_goal: Point | None = None,
        duration_s: float = 2.0,
    ) -> None:
        self.id, self.description, self.robot = id, description, robot.sealed()
        self.model_digest = self.robot.digest
        self.scene = scene = Scene(self.robot)
        self._reach = Reach(scene.chain, scene.low, scene.high, scene.steered)
        self._planes = scene.planes()
        self._start_tip = _point(scene.chain.home_tip)
        self._example_goal, self._example_duration_s = example_goal or self._start_tip, duration_s

    def describe(self) -> TaskInfo:
        scene = self.scene
        return TaskInfo(
            id=self.id,
            kind="push" if self.robot.pushed_body else "reach",
            description=self.description,
            model_digest=self.model_digest,
            joints=[
                JointInfo(name=name, low=_finite(low), high=_finite(high), start=float(start))
                for name, low, high, start in zip(
                    self.robot.joints, scene.low, scene.high, scene.start, strict=True
                )
            ],
            start_tip=self._start_tip,
            example_goal=self._example_goal,
            example_duration_s=self._example_duration_s,
        )

    def prepare(self, experiment: Experiment) -> None:
        """Raises unless waypoints are within the joint limits and the tip can get to every point named."""
        controller = experiment.controller
        if (last_s := max(controller.times_s, default=0)) > experiment.duration_s:
            raise _invalid(
                f"the last waypoint is at {last_s:g} s, after the run ends at {experiment.duration_s:g} s",
                "raise `duration_s`, or move the waypoint earlier",
            )
        for index, waypoint in enumerate(controller.joint_waypoints):
            if problem := self.scene.outside_limits(waypoint.qpos):
                raise _invalid(
                    f"`controller.joint_waypoints[{index}].qpos` {problem}", "tasks.discover lists the joints"
                )
        points = self._places(experiment)
        for index, via in enumerate(controller.cartesian_waypoints):
            points[f"controller.cartesian_waypoints[{index}].position"] = via.position
        self._check_points(points, experiment)

    def check(self, job: Job) -> None:
        """Raises unless the job is for this very model, and its sweep fits its experiment and runs.

        Swept goals need not be reachable: a cell out of reach is a result, and its runs miss.
        """
        if job.model_digest != self.model_digest:
            was, now = job.model_digest[:12], self.model_digest[:12]
            raise SimulationError(
                "model_changed",
                f"the model of `{self.id}` has changed from {was} to {now}",
                "prepare the experiment again, or have the owner restore the model",
            )
        if job.sweep is None:
            return
        cells = job.sweep.cell_count
        if cells > MAX_CELLS:
            raise _invalid(f"the sweep has {cells} cells; the limit is {MAX_CELLS}", "list fewer values")
        if job.runs < cells:
            raise _invalid(
                f"{job.runs} runs cannot cover the sweep's {cells} cells",
                f"`runs` is the total over all cells: ask for a multiple of {cells}",
            )
        for name, values in job.axes.items():
            if len(set(values)) < len(values):
                raise _invalid(f"`sweep.{name}` lists a value twice", "for more runs in a cell, raise `runs`")
            if name in _IK_SETTINGS and job.experiment.controller.joint_waypoints:
                raise _invalid(f"`sweep.{name}` has no effect on joint waypoints", "leave it out")
            if name == "goal_z" and self.robot.pushed_body:
                raise _invalid("`sweep.goal_z` has no effect: the cube stays on the table", "leave it out")

    def _places(self, experiment: Experiment) -> dict[str, Point]:
        goal, start = experiment.goal, experiment.object_start
        if not self.robot.pushed_body:
            return {"goal": goal}
        height = self.scene.object_half_size_m
        if not 0 <= goal.z <= 2 * height:
            raise _unreachable(
                "goal", goal, "is off the table, where the cube stays", f"set `goal.z` to {height:g}"
            )
        return {
            "goal": Point(x=goal.x, y=goal.y, z=height),
            "object_start": Point(x=start.x, y=start.y, z=height),
        }

    def _check_points(self, points: dict[str, Point], experiment: Experiment) -> None:
        for name, point in points.items():
            if any(np.dot(point.xyz - origin, normal) < 0 for origin, normal in self._planes):
                raise _unreachable(name, point, "is below the ground", "choose a point above it")
            for index, box in enumerate(experiment.obstacles):
                if _inside(point, box):
                    raise _unreachable(name, point, f"is inside `obstacles[{index}]`", "move one of them")
        coordinates = np.array([point.xyz for point in points.values()], dtype=float).T
        gaps = self._reach.shortfall(coordinates, experiment.tolerance_m)
        for (name, point), gap in zip(points.items(), gaps, strict=True):
            if gap > experiment.tolerance_m:
                hint = f"choose a point within the arm's reach, such as {_shown(self._example_goal)}"
                raise _unreachable(name, point, f"is about {gap:.3f} m out of reach", hint)


def builtin_tasks() -> dict[str, Task]:
    arm = _MODELS / "so101.xml"
    reach = Robot(
        main=arm.name,
        files=read_files(arm, []),
        tip_site="gripperframe",
        joints=_SO101_JOINTS,
        steered=_SO101_JOINTS[:4],
        start=(0.0, -0.5, 0.5, 0.5, 0.0, 0.3),
    )
    table = _MODELS / "so101_push.xml"
    push = Robot(
        main=table.name,
        files=read_files(table, [str(arm)]),
        tip_site="fingertips",
        joints=_SO101_JOINTS,
        steered=_SO101_JOINTS[:4],
        start=(0.0, -0.55, 0.55, 1.45, 0.0, -0.05),
        pushed_body="cube",
    )
    tasks = [
        Task(
            "so101-reach",
            reach,
            "Bring the SO-101's tip to a goal and hold it there, touching nothing. "
            "Goals with x 0.20 to 0.35, y -0.15 to 0.15 and z 0.05 to 0.25 m are comfortable.",
            Point(x=0.25, y=0.1, z=0.15),
        ),
        Task(
            "so101-push",
            push,
            "Push a 40 mm cube from `object_start` (x 0.22, y 0 by default) to a goal on the table "
            "with the SO-101's closed fingers, touching nothing else.",
            Point(x=0.27, y=0.04, z=0.02),
            duration_s=4.0,
        ),
    ]
    return {task.id: task for task in tasks}


def own_task(
    id: str,
    mjcf: Path,
    tip_site: str,
    joints: list[str],
    start: list[float] | None = None,
    sha256: str | None = None,
    description: str = "",
) -> Task:
    """A Reach task for the owner's robot.

    `sha256` is the model digest. For a model in one file, the file's own SHA-256 will do as well.
    """
    try:
        if not 0 < len(joints) == len(set(joints)) <= MAX_JOINTS:
            raise invalid_model(f"`joints` must name 1 to {MAX_JOINTS} different joints")
        robot = Robot(
            main=mjcf.name,
            files=_model_files(mjcf.absolute()),
            tip_site=tip_site,
            joints=tuple(joints),
            steered=tuple(joints),
            start=None if start is None else tuple(map(float, start)),
        )
        if sha256 is not None:
            _check_pin(robot.sealed(), sha256.lower())
        default = f"Bring the site `{tip_site}` to a goal and hold it there, touching nothing."
        return Task(id, robot, description or default)
    except SimulationError as error:
        raise SimulationError(error.code, f"task `{id}`: {error.message}", error.hint) from None


def _model_files(mjcf: Path) -> dict[str, bytes]:
    try:
        read_files(mjcf, [])
        return read_files(mjcf, mujoco.mju_getXMLDependencies(str(mjcf)))
    except OSError as error:
        raise invalid_model(f"cannot read `{error.filename}`: {error.strerror}") from None
    except (mujoco.FatalError, ValueError) as error:
        raise invalid_model(f"MuJoCo cannot load `{mjcf.name}`: {error}") from None


def _check_pin(robot: Robot, pin: str) -> None:
    alone = len(robot.files) == 1 and pin == hashlib.sha256(robot.files[robot.main]).hexdigest()
    if pin != robot.digest and not alone:
        raise SimulationError(
            "model_changed",
            f"`sha256` is {pin}, but the model's digest is {robot.digest}",
            f"restore `{robot.main}` and the files it uses, or pin the new digest if you meant the change",
        )


def _inside(point: Point, box: Obstacle) -> bool:
    x, y, z = (a - b for a, b in zip(point.xyz, box.center.xyz, strict=True))
    cos, sin = math.cos(box.yaw_rad), math.sin(box.yaw_rad)
    along, across = x * cos + y * sin, y * cos - x * sin
    return 2 * abs(along) < box.size.x and 2 * abs(across) < box.size.y and 2 * abs(z) < box.size.z


def _point(xyz: Array) -> Point:
    x, y, z = xyz.round(6).tolist()
    return Point(x=x, y=y, z=z)


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _shown(point: Point) -> str:
    return f"({point.x:g}, {point.y:g}, {point.z:g})"


def _invalid(message: str, hint: str) -> SimulationError:
    return SimulationError("invalid_experiment", message, hint)


def _unreachable(name: str, point: Point, why: str, hint: str) -> SimulationError:
    return SimulationError("unreachable_goal", f"`{name}` {_shown(point)} {why}", hint)
