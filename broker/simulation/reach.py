"""How near an arm's tip can come to a point, within the joint limits. Collisions are left to physics.

The host asks this while it prepares an experiment, about a few points, so it is in plain Python.
`kinematics` has the same mathematics for whole chunks of runs, and needs NumPy.
"""

import heapq
import math
import random
from collections.abc import Container, Iterable, Iterator
from functools import cached_property

from broker.simulation.arm import Arm, Vector, limits_of

_SAMPLES, _STARTS, _ITERATIONS = 1024, 4, 12
_ZERO: Vector = (0.0, 0.0, 0.0)

_Pose = dict[int, float]
"""Positions of the steered joints. The others stay at their start."""


class Reach:
    def __init__(self, arm: Arm) -> None:
        self._tip = arm.start_tip
        self._inward = [link for link in reversed(arm.links) if link.joint in arm.steered]
        self._start = {joint: arm.joints[joint].start for joint in arm.steered}
        self._limits = {joint: limits_of(arm.joints[joint]) for joint in arm.steered}

    def shortfall(self, point: Vector, enough: float) -> float:
        """The least distance found, from the nearest sampled poses. The search ends once it is `enough`."""
        best = math.inf
        for _, pose in heapq.nsmallest(_STARTS, self._samples, key=lambda at: math.dist(at[0], point)):
            for distance in self._approach(point, pose):
                if (best := min(best, distance)) <= enough:
                    return best
        return best

    @cached_property
    def _samples(self) -> list[tuple[Vector, _Pose]]:
        draw = random.Random(0).uniform
        ranges = {
            joint: (max(low, self._start[joint] - math.pi), min(high, self._start[joint] + math.pi))
            for joint, (low, high) in self._limits.items()
        }
        poses = [{joint: draw(*ends) for joint, ends in ranges.items()} for _ in range(_SAMPLES - 1)]
        return [(self._locate(pose, ())[0], pose) for pose in [self._start, *poses]]

    def _approach(self, point: Vector, pose: _Pose) -> Iterator[float]:
        """The distance at each step of damped least squares."""
        for _ in range(_ITERATIONS):
            tip, columns = self._locate(pose, pose)
            error, distance = _plus(point, -1, tip), math.dist(point, tip)
            yield distance
            # A joint that presses on its limit is left out, so that the others make up for it.
            for joint, (low, high) in self._limits.items():
                pull = _dot(columns[joint], error)
                if (pose[joint] <= low and pull < 0) or (pose[joint] >= high and pull > 0):
                    columns[joint] = _ZERO
            weights = _damped_weights(columns.values(), error, distance + 0.001)
            pose = {
                joint: min(high, max(low, pose[joint] + _dot(columns[joint], weights)))
                for joint, (low, high) in self._limits.items()
            }

    def _locate(self, pose: _Pose, wanted: Container[int]) -> tuple[Vector, dict[int, Vector]]:
        """The tip, and the Jacobian's columns for the wanted joints."""
        tip = self._tip
        columns: dict[int, Vector] = {}
        for link in self._inward:
            amount = pose[link.joint] - self._start[link.joint]
            if link.slides:
                tip, column = _plus(tip, amount, link.axis), link.axis
            else:
                lever = _turned(_plus(tip, -1, link.anchor), link.axis, amount)
                tip, column = _plus(link.anchor, 1, lever), _cross(link.axis, lever)
                columns = {joint: _turned(beyond, link.axis, amount) for joint, beyond in columns.items()}
            if link.joint in wanted:
                columns[link.joint] = column
        return tip, columns


def _damped_weights(columns: Iterable[Vector], error: Vector, damping: float) -> Vector:
    """(J Jᵀ + λ² I)⁻¹ e, by Cramer's rule."""
    a, b, c = (damping**2, 0.0, 0.0), (0.0, damping**2, 0.0), (0.0, 0.0, damping**2)
    for column in columns:
        a, b, c = _plus(a, column[0], column), _plus(b, column[1], column), _plus(c, column[2], column)
    x, y, z = (_dot(error, _cross(*pair)) for pair in ((b, c), (c, a), (a, b)))
    determinant = _dot(a, _cross(b, c))
    return x / determinant, y / determinant, z / determinant


def _turned(vector: Vector, axis: Vector, angle: float) -> Vector:
    across = _cross(axis, vector)
    return _plus(_plus(vector, math.sin(angle), across), 1 - math.cos(angle), _cross(axis, across))


def _plus(a: Vector, scale: float, b: Vector) -> Vector:
    return a[0] + scale * b[0], a[1] + scale * b[1], a[2] + scale * b[2]


def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
