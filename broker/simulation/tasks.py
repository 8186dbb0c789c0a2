"""The tasks that a workspace offers, and the checks that an experiment passes before it may run."""

import math
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from broker.simulation.arm import Arm, outside_limits
from broker.simulation.experiment import (
    MAX_CELLS,
    MAX_JOINTS,
    SCORING,
    Experiment,
    Job,
    Obstacle,
    Point,
    SimulationError,
    TaskInfo,
    invalid_model,
)
from broker.simulation.processes import call_once
from broker.simulation.reach import Reach
from broker.simulation.robot import Network, Robot, read_files

if TYPE_CHECKING:
    from broker.simulation.scene import Scene

MODELS = Path(__file__).parent / "models"
PICK_PLACE = "so101-pick-place"
_SO101_JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
_IK_SETTINGS = ("gain", "damping", "max_speed_rad_s")


class Task:
    """A robot and what counts as success for it. No method here steps physics."""

    def __init__(
        self,
        id: str,
        robot: Robot,
        arm: Arm,
        description: str,
        example_goal: Point | None = None,
        duration_s: float = 2.0,
    ) -> None:
        self.id, self.description, self.robot, self.arm = id, description, robot, arm
        self.model_digest, self._reach = robot.digest, Reach(arm)
        self._start_tip = Point(**{axis: round(m, 6) for axis, m in zip("xyz", arm.start_tip, strict=True)})
        at_rest = Point(**dict(zip("xyz", arm.object.start, strict=True))) if arm.object else self._start_tip
        self._example_goal, self._example_duration_s = example_goal or at_rest, duration_s
        self._bare_table = arm.object is not None and example_goal is not None
        """A shipped scene, which has nothing else to put the object on."""
        self.networks: dict[str, Network] = {}
        """The workspace's learned controllers, whether or not they fit this task."""

    @cached_property
    def scene(self) -> "Scene":
        """The compiled model. It loads MuJoCo, so a host never asks for it."""
        from broker.simulation.scene import Scene

        return Scene(self.robot)

    def describe(self) -> TaskInfo:
        return TaskInfo(
            id=self.id,
            kind="pick-place" if self.robot.released else "push" if self.robot.object_body else "reach",
            description=self.description,
            model_digest=self.model_digest,
            joints=self.arm.joints,
            start_tip=self._start_tip,
            example_goal=self._example_goal,
            example_duration_s=self._example_duration_s,
            controllers=[name for name, network in self.networks.items() if network.fits(self.robot)],
        )

    @property
    def shape(self) -> str:
        """What a learned controller must take and give."""
        parts = self.robot.observation
        listed = ", ".join(f"{name} {count}" for name, count in parts.items())
        return f"`{self.id}` has {sum(parts.values())} inputs ({listed}) and {len(self.robot.joints)} outputs"

    def network(self, experiment: Experiment) -> Network | None:
        if (name := experiment.controller.learned) is None:
            return None
        if (network := self.networks.get(name)) is None:
            known = ", ".join(self.describe().controllers) or "none"
            raise SimulationError(
                "unknown_controller", f"there is no learned controller `{name}`", f"this task has: {known}"
            )
        if not network.fits(self.robot):
            raise _invalid(f"`{name}` has {network.inputs} inputs and {network.outputs} outputs", self.shape)
        return network

    def prepare(self, experiment: Experiment) -> None:
        """Raises unless waypoints are within the joint limits and the tip can get to every point named."""
        controller = experiment.controller
        self.network(experiment)
        if experiment.start_qpos and (problem := outside_limits(self.arm.joints, experiment.start_qpos)):
            raise _invalid(f"`start_qpos` {problem}", "tasks.discover lists the joints")
        if (last_s := max(controller.times_s, default=0)) > experiment.duration_s:
            raise _invalid(
                f"the last waypoint is at {last_s:g} s, after the run ends at {experiment.duration_s:g} s",
                "raise `duration_s`, or move the waypoint earlier",
            )
        for index, waypoint in enumerate(controller.joint_waypoints):
            if problem := outside_limits(self.arm.joints, waypoint.qpos):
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
        if job.scoring > SCORING:
            raise SimulationError("newer_format", "a newer release scored these runs", "upgrade the broker")
        network = self.network(job.experiment)
        pinned = {
            "model": (f"the model of `{self.id}`", job.model_digest, self.model_digest),
            "controller": (
                f"`{job.experiment.controller.learned}`",
                job.controller_digest or "",
                network.digest if network else "",
            ),
        }
        for kind, (name, was, now) in pinned.items():
            if was != now:
                raise SimulationError(
                    f"{kind}_changed",
                    f"{name} has changed from {was[:12]} to {now[:12]}",
                    f"prepare the experiment again, or have the owner restore the {kind}",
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
            if name in _IK_SETTINGS and network:
                raise _invalid(f"`sweep.{name}` has no effect on a learned controller", "leave it out")
            if name in ("object_x", "object_y") and not self.arm.object:
                raise _invalid(f"`sweep.{name}` has no effect: the task has no object", "leave it out")
            if name == "goal_z" and self._bare_table:
                raise _invalid("`sweep.goal_z` has no effect: the cube stays on the table", "leave it out")

    def _places(self, experiment: Experiment) -> dict[str, Point]:
        goal, moved = experiment.goal, self.arm.object
        if not moved:
            return {"goal": goal}
        x, y, height = moved.start_in(experiment)
        if abs(goal.z - height) <= moved.half_height_m:
            goal = Point(x=goal.x, y=goal.y, z=height)
        elif self._bare_table:
            raise _unreachable(
                "goal", goal, "is off the table, where the cube must end", f"set `goal.z` to {height:g}"
            )
        return {"goal": goal, "object_start": Point(x=x, y=y, z=height)}

    def _check_points(self, points: dict[str, Point], experiment: Experiment) -> None:
        for name, point in points.items():
            if any(plane.covers(point.xyz) for plane in self.arm.ground):
                raise _unreachable(name, point, "is below the ground", "choose a point above it")
            for index, box in enumerate(experiment.obstacles):
                if _inside(point, box):
                    raise _unreachable(name, point, f"is inside `obstacles[{index}]`", "move one of them")
        for name, point in points.items():
            if (gap := self._reach.shortfall(point.xyz, experiment.tolerance_m)) > experiment.tolerance_m:
                hint = f"choose a point within the arm's reach, such as {_shown(self._example_goal)}"
                raise _unreachable(name, point, f"is about {gap:.3f} m out of reach", hint)


def builtin_tasks() -> dict[str, Task]:
    arm = MODELS / "so101.xml"
    reach = Robot(
        main=arm.name,
        files=read_files(arm, []),
        tip_site="gripperframe",
        joints=_SO101_JOINTS,
        steered=_SO101_JOINTS[:4],
        start=(0.0, -0.5, 0.5, 0.5, 0.0, 0.3),
    )
    table = MODELS / "so101_push.xml"
    push = Robot(
        main=table.name,
        files=read_files(table, [str(arm)]),
        tip_site="fingertips",
        joints=_SO101_JOINTS,
        steered=_SO101_JOINTS[:4],
        start=(0.0, -0.55, 0.55, 1.45, 0.0, -0.05),
        object_body="cube",
    )
    pick = msgspec.structs.replace(push, start=(0.0, -0.55, 0.35, 1.5, 0.0, 0.9), released=True, picks=True)
    tasks = [
        _shipped(
            "so101-reach",
            reach,
            "Bring the SO-101's tip to a goal and hold it there, touching nothing. "
            "Goals with x 0.20 to 0.35, y -0.15 to 0.15 and z 0.05 to 0.25 m are comfortable.",
            Point(x=0.25, y=0.1, z=0.15),
            duration_s=2.0,
        ),
        _shipped(
            "so101-push",
            push,
            "Push a 40 mm cube from `object_start` (x 0.22, y 0 by default) to a goal on the table "
            "with the SO-101's closed fingers, touching nothing else.",
            Point(x=0.27, y=0.04, z=0.02),
            duration_s=4.0,
        ),
        _shipped(
            PICK_PLACE,
            pick,
            "Pick up a 40 mm cube from `object_start` (x 0.22, y 0 by default) with the SO-101, "
            "and leave it at rest at a goal on the table, touching nothing else.",
            Point(x=0.2, y=0.1, z=0.02),
            duration_s=3.0,
        ),
    ]
    return {task.id: task for task in tasks}


def _shipped(id: str, robot: Robot, description: str, example_goal: Point, duration_s: float) -> Task:
    """Its arm is in a file that `python -m scripts.measure_arms` writes, and a test holds to the model."""
    arm = msgspec.json.decode((MODELS / f"{id}.json").read_bytes(), type=Arm)
    return Task(id, robot.sealed(), arm, description, example_goal, duration_s)


def own_task(
    id: str,
    mjcf: Path,
    tip_site: str,
    joints: list[str],
    start: list[float] | None = None,
    sha256: str | None = None,
    description: str = "",
    object: str | None = None,
    released: bool = False,
) -> Task:
    """A task for the owner's robot: to move the body `object` if there is one, or else Reach.

    `sha256` is the model digest. For a model in one file, the file's own SHA-256 will do as well.
    """
    if not 0 < len(joints) == len(set(joints)) <= MAX_JOINTS:
        raise invalid_model(f"`joints` must name 1 to {MAX_JOINTS} different joints")
    named = Robot(
        main=mjcf.name,
        files={},
        tip_site=tip_site,
        joints=tuple(joints),
        steered=tuple(joints),
        start=None if start is None else tuple(map(float, start)),
        object_body=object,
        released=released,
    )
    robot, arm = call_once("broker.simulation.loading:load", mjcf.absolute(), named, sha256)
    default = f"Bring the site `{tip_site}` to a goal and hold it there, touching nothing."
    if object:
        default = f"Move `{object}` to a goal{' and let go of it' * released}, touching nothing else."
    return Task(id, robot, arm, description or default, duration_s=4.0 if object else 2.0)


def own_network(onnx: Path, sha256: str | None = None) -> Network:
    network: Network = call_once("broker.simulation.networks:load", onnx.absolute(), sha256)
    return network


def _inside(point: Point, box: Obstacle) -> bool:
    x, y, z = (a - b for a, b in zip(point.xyz, box.center.xyz, strict=True))
    cos, sin = math.cos(box.yaw_rad), math.sin(box.yaw_rad)
    along, across = x * cos + y * sin, y * cos - x * sin
    return 2 * abs(along) < box.size.x and 2 * abs(across) < box.size.y and 2 * abs(z) < box.size.z


def _shown(point: Point) -> str:
    return f"({point.x:g}, {point.y:g}, {point.z:g})"


def _invalid(message: str, hint: str) -> SimulationError:
    return SimulationError("invalid_experiment", message, hint)


def _unreachable(name: str, point: Point, why: str, hint: str) -> SimulationError:
    return SimulationError("unreachable_goal", f"`{name}` {_shown(point)} {why}", hint)
