"""Forward and inverse kinematics for many runs at once.

Runs are the last axis of every array. Sums are written out term by term, because `matmul`, `einsum` and
`linalg.solve` round differently with the array's size and the processor, and a run's result must not
depend on which chunk or machine it fell to. For the same reason sines come from the complex
exponential, which NumPy leaves to the C library.
"""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_IDENTITY = np.eye(3)[:, :, None]
# With rows and columns in this order, each cofactor is the determinant of adjacent entries.
_WRAP = np.ix_([1, 2, 0, 1], [1, 2, 0, 1])


def total(terms: Array) -> Array:
    """The sum over the first axis, in order."""
    return reduce(np.add, terms)  # type: ignore[no-any-return]


def length(vectors: Array) -> Array:
    return np.sqrt(total(vectors * vectors))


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
        self._inward = links[::-1]
        self._joints = [link.joint for link in self._inward]
        self._steered = [joint for joint in self._joints if joint in steered]
        axes = [link.axis for link in self._inward]
        self._skew = np.array([[[0, -z, y], [z, 0, -x], [-y, x, 0]] for x, y, z in axes])[..., None]
        self._along = np.array([np.outer(axis, axis) for axis in axes])[..., None]
        self._across = _IDENTITY - self._along

    def locate(self, qpos: Array) -> tuple[Array, Array]:
        """From positions (joints, runs): the tip (3, runs) and its Jacobian (3, joints, runs)."""
        moved = (qpos - self.home[:, None])[self._joints]
        phase = np.exp(1j * moved)[:, None, None]
        turns = self._across * phase.real.copy() + self._skew * phase.imag.copy() + self._along
        # Every joint turns the tip and the columns of the joints beyond it alike, so they share an array.
        carried, filled = np.empty((1 + len(self._steered), 3, qpos.shape[1])), 1
        tip = carried[0]
        tip[:] = self.home_tip[:, None]
        for link, amount, turn, skew in zip(self._inward, moved, turns, self._skew, strict=True):
            if link.slides:
                column = link.axis[:, None]
                tip += column * amount
            else:
                tip -= link.anchor[:, None]
                carried[:filled] = _times(turn, carried[:filled])
                column = _times(skew, tip)
                tip += link.anchor[:, None]
            if link.joint in self._steered:
                carried[filled] = column
                filled += 1
        jacobian = np.zeros((3, *qpos.shape))
        jacobian[:, self._steered] = carried[1:].swapaxes(0, 1)
        return tip, jacobian


def _times(matrix: Array, vectors: Array) -> Array:
    """A matrix (3, 3, runs) times vectors (…, 3, runs)."""
    product: Array = matrix[:, 0] * vectors[..., :1, :]
    product += matrix[:, 1] * vectors[..., 1:2, :]
    product += matrix[:, 2] * vectors[..., 2:, :]
    return product


def damped_least_squares(jacobian: Array, error: Array, damping: Array | float) -> Array:
    """The joint motion Jᵀ (J Jᵀ + λ² I)⁻¹ e, by Cramer's rule."""
    columns = np.ascontiguousarray(jacobian.swapaxes(0, 1))
    square = total(columns[:, :, None] * columns[:, None]) + damping * damping * _IDENTITY
    wrapped = square[_WRAP]
    adjugate = wrapped[:3, :3] * wrapped[1:, 1:] - wrapped[:3, 1:] * wrapped[1:, :3]
    weights = _times(adjugate, error) / total(square[0] * adjugate[0])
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
