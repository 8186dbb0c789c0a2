"""Forward and inverse kinematics for many runs at once.

Runs are the last axis of every array. Sums are written out term by term, because `matmul`, `einsum` and
`linalg.solve` round differently with the array's size and the processor, and a run's result must not
depend on which chunk or machine it fell to. Sines come from the C library for the same reason.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_IDENTITY = np.eye(3)[:, :, None]


def total(terms: Array) -> Array:
    """The sum over the first axis, in order."""
    return reduce(np.add, terms)  # type: ignore[no-any-return]


def length(vectors: Array) -> Array:
    return np.sqrt(total(vectors * vectors))


def _each(function: Callable[[float], float], values: Array) -> Array:
    return np.array(list(map(function, values.tolist())))


def _cross(a: Array, b: Array) -> Array:
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


@dataclass(frozen=True)
class Link:
    """A joint between the base and the tip, in the world's frame at the chain's home pose."""

    joint: int
    slides: bool
    axis: Array
    anchor: Array


class Chain:
    """The tip's position as a product of exponentials."""

    def __init__(self, links: list[Link], home: Array, home_tip: Array, steered: list[int]) -> None:
        self.home, self.home_tip = home, home_tip
        self._unsteered = [joint for joint in range(len(home)) if joint not in steered]
        self._inward = []
        for link in reversed(links):
            x, y, z = link.axis
            skew = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])[:, :, None]
            self._inward.append((link, skew, np.outer(link.axis, link.axis)[:, :, None] - _IDENTITY))

    def locate(self, qpos: Array) -> tuple[Array, Array]:
        """From positions (joints, runs): the tip (3, runs) and its Jacobian (3, joints, runs)."""
        moved = qpos - self.home[:, None]
        # Every joint turns the tip and the columns of the joints beyond it alike, so they share an array.
        carried = np.zeros((3, len(qpos) + 1, qpos.shape[1]))
        carried[:, -1] = self.home_tip[:, None]
        for link, skew, skew_squared in self._inward:
            axis, anchor, amount = link.axis[:, None], link.anchor[:, None], moved[link.joint]
            if link.slides:
                carried[:, -1] += axis * amount
                carried[:, link.joint] = axis
                continue
            turn = _IDENTITY + _each(math.sin, amount) * skew + (1 - _each(math.cos, amount)) * skew_squared
            carried[:, -1] -= anchor
            carried = total(turn.swapaxes(0, 1)[:, :, None] * carried[:, None])
            carried[:, link.joint] = total(skew.swapaxes(0, 1) * carried[:, None, -1])
            carried[:, -1] += anchor
        carried[:, self._unsteered] = 0
        return carried[:, -1], carried[:, :-1]


def damped_least_squares(jacobian: Array, error: Array, damping: Array | float) -> Array:
    """The joint motion Jᵀ (J Jᵀ + λ² I)⁻¹ e, by Cramer's rule."""
    columns = jacobian.swapaxes(0, 1)
    a, b, c = total(columns[:, :, None] * columns[:, None]) + damping * damping * _IDENTITY
    adjugate = np.array([_cross(b, c), _cross(c, a), _cross(a, b)])
    weights = total(adjugate * error[:, None]) / total(a * adjugate[0])
    return total(jacobian * weights[:, None])


class Reach:
    """How near the tip can come to a point, within the joint limits. Collisions are left to physics."""

    _SAMPLES, _STARTS, _ITERATIONS = 1024, 4, 12

    def __init__(self, chain: Chain, low: Array, high: Array, steered: list[int]) -> None:
        self._chain, self._low, self._high = chain, low[:, None], high[:, None]
        self._poses = np.repeat(chain.home[:, None], self._SAMPLES, axis=1)
        random = np.random.default_rng(0)
        for joint in steered:
            bounds = (
                max(low[joint], chain.home[joint] - math.pi),
                min(high[joint], chain.home[joint] + math.pi),
            )
            self._poses[joint, 1:] = random.uniform(*bounds, self._SAMPLES - 1)
        self._tips, _ = chain.locate(self._poses)

    def shortfall(self, points: Array, enough: float) -> Array:
        """The least distance found to each of points (3, n); the search ends once all are within `enough`."""
        distances = length(points[:, :, None] - self._tips[:, None])
        qpos = self._poses[:, np.argpartition(distances, self._STARTS)[:, : self._STARTS].ravel()]
        targets = np.repeat(points, self._STARTS, axis=1)
        best = np.full(points.shape[1], np.inf)
        for _ in range(self._ITERATIONS):
            tip, jacobian = self._chain.locate(qpos)
            error = targets - tip
            distance = length(error)
            best = np.minimum(best, distance.reshape(-1, self._STARTS).min(axis=1))
            if best.max() <= enough:
                break
            # A joint that presses on its limit is left out, so that the others make up for it.
            pull = total(jacobian * error[:, None])
            free = ~(((qpos <= self._low) & (pull < 0)) | ((qpos >= self._high) & (pull > 0)))
            step = damped_least_squares(jacobian * free, error, distance + 0.001)
            qpos = np.clip(qpos + step, self._low, self._high)
        return best
