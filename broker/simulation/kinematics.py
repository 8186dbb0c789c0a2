"""Forward and inverse kinematics for many runs at once.

Runs are the last axis of every array. Sums are written out term by term, because `matmul`, `einsum` and
`linalg.solve` round differently with the array's size and the processor, and a run's result must not
depend on which chunk or machine it fell to. For the same reason sines come from the complex
exponential, which NumPy leaves to the C library.
"""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from broker.simulation.arm import Arm

Array = NDArray[np.float64]

_IDENTITY = np.eye(3)[:, :, None]
# With rows and columns in this order, each cofactor is the determinant of adjacent entries.
_WRAP = np.ix_([1, 2, 0, 1], [1, 2, 0, 1])


def total(terms: Array) -> Array:
    """The sum over the first axis, in order."""
    return reduce(np.add, terms)  # type: ignore[no-any-return]


def length(vectors: Array) -> Array:
    return np.sqrt(total(vectors * vectors))


class Chain:
    """The tip's position as a product of exponentials."""

    def __init__(self, arm: Arm) -> None:
        self._home = np.array([joint.start for joint in arm.joints])
        self._home_tip = np.array(arm.start_tip)[:, None]
        self._inward = arm.links[::-1]
        self._joints = [link.joint for link in self._inward]
        self._steered = [joint for joint in self._joints if joint in arm.steered]
        axes = [link.axis for link in self._inward]
        self._axes = np.array(axes)[..., None]
        self._anchors = np.array([link.anchor for link in self._inward])[..., None]
        self._skew = np.array([[[0, -z, y], [z, 0, -x], [-y, x, 0]] for x, y, z in axes])[..., None]
        self._along = np.array([np.outer(axis, axis) for axis in axes])[..., None]
        self._across = _IDENTITY - self._along

    def locate(self, qpos: Array, jacobian: bool = True) -> tuple[Array, Array]:
        """From positions (joints, runs): the tip (3, runs) and, if wanted, its Jacobian (3, joints, runs)."""
        moved = (qpos - self._home[:, None])[self._joints]
        phase = np.exp(1j * moved)[:, None, None]
        turns = self._across * phase.real.copy() + self._skew * phase.imag.copy() + self._along
        # Every joint turns the tip and the columns of the joints beyond it alike, so they share an array.
        steered = self._steered if jacobian else []
        carried, filled = np.empty((1 + len(steered), 3, qpos.shape[1])), 1
        tip = carried[0]
        tip[:] = self._home_tip
        for link, axis, anchor, amount, turn, skew in zip(
            self._inward, self._axes, self._anchors, moved, turns, self._skew, strict=True
        ):
            if link.slides:
                tip += axis * amount
                column = axis
            else:
                tip -= anchor
                carried[:filled] = _times(turn, carried[:filled])
                column = _times(skew, tip) if link.joint in steered else axis
                tip += anchor
            if link.joint in steered:
                carried[filled] = column
                filled += 1
        columns = np.zeros((3, *qpos.shape))
        columns[:, steered] = carried[1:].swapaxes(0, 1)
        return tip, columns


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
