"""What MuJoCo makes of a robot, as plain data. With it, a host describes and checks a task without MuJoCo."""

import math
from collections.abc import Sequence

from msgspec import Struct

from broker.simulation.experiment import Experiment, JointInfo, TablePoint

Vector = tuple[float, float, float]


class Link(Struct, frozen=True):
    """A joint between the base and the tip, in the world's frame at the start pose."""

    joint: int
    slides: bool
    axis: Vector
    anchor: Vector


class Plane(Struct, frozen=True):
    origin: Vector
    normal: Vector

    def covers(self, point: Vector) -> bool:
        return sum((p - o) * n for p, o, n in zip(point, self.origin, self.normal, strict=True)) < 0


class Movable(Struct, frozen=True):
    """A task's object, as its model has it."""

    start: Vector
    half_width_m: float
    half_height_m: float
    """How far its shapes extend from its origin."""

    def start_in(self, experiment: Experiment) -> Vector:
        place = experiment.object_start
        return self.start if place == TablePoint() else (place.x, place.y, self.start[2])


class Arm(Struct, frozen=True, kw_only=True):
    joints: list[JointInfo]
    steered: list[int]
    """The joints that inverse kinematics moves."""
    links: list[Link]
    start_tip: Vector
    ground: list[Plane]
    object: Movable | None
    timestep_s: float


def limits_of(joint: JointInfo) -> tuple[float, float]:
    return -math.inf if joint.low is None else joint.low, math.inf if joint.high is None else joint.high


def outside_limits(joints: Sequence[JointInfo], qpos: Sequence[float]) -> str | None:
    """Why these are not positions of the joints, if they are not."""
    if len(qpos) != len(joints):
        names = ", ".join(joint.name for joint in joints)
        return f"has {len(qpos)} positions for the {len(joints)} joints {names}"
    for joint, value in zip(joints, qpos, strict=True):
        low, high = limits_of(joint)
        if not (math.isfinite(value) and low <= value <= high):
            return f"puts `{joint.name}` at {value:g}, outside its range of {low:g} to {high:g}"
    return None
