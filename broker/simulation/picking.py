"""The baseline of pick-and-place, for the SO-101's gripper."""

import math

import numpy as np

from broker.simulation.conditions import Conditions
from broker.simulation.kinematics import Array, damped_least_squares, length, total
from broker.simulation.scene import Scene

_PAN, _LIFT, _ELBOW, _WRIST, _ROLL, _JAW = range(6)
_OVER, _DOWN, _GRASP, _CARRY, _LOWER, _OPEN, _LEAVE = range(7)

_JAWS_ASKEW_RAD = -0.0487
"""The direction from the fixed finger to the moving one, with the pan and the roll at zero."""
_OPEN_RAD, _EMPTY_RAD, _STALLED_RAD, _JAW_SPEED_RAD_S = 0.9, 0.25, 0.1, 2.0
_HALF_CUBE_M, _BESIDE_M = 0.02, 0.031
"""From the cube's middle to the fixed finger on its way down, with room for calibration error."""
_OVER_M, _GRASP_M, _CARRY_M = 0.06, 0.016, 0.025
_NEAR_M, _LOST_M = 0.004, 0.06
_SQUEEZED_M = 0.002
"""How far the cube springs from the fixed finger when it is let go."""
_UPRIGHT_TO_M, _LEAN_RAD_PER_M = 0.23, 2.5


class Picker:
    """Comes down astride the cube with the gripper upright, closes until the jaw stalls, and carries.

    From then on it steers the cube and not the tip, which cancels calibration error. If the jaw closes on
    nothing, or the cube is lost, it starts again.
    """

    def __init__(self, scene: Scene, conditions: Conditions) -> None:
        self._scene, self._conditions = scene, conditions
        self._command = conditions.start_qpos + conditions.encoder_offset
        self._phase = np.full(len(conditions.indexes), _OVER)
        self._away = np.zeros((2, len(conditions.indexes)))
        """Where the fixed finger is clear of the cube that it has put down."""

    def __call__(self, _time_s: float, encoders: Array, cube: Array) -> Array:
        scene, drawn, command = self._scene, self._conditions, self._command
        # Steering the commanded pose, which does not lag, keeps a torque-limited arm from hunting.
        commanded, jacobian = scene.chain.locate(command)
        tip, _ = scene.chain.locate(encoders, jacobian=False)
        turn = np.exp(1j * (command[_ROLL] - command[_PAN] + _JAWS_ASKEW_RAD))
        across = np.array([turn.real, turn.imag])
        aim = self._aim(tip, commanded, across, encoders[_JAW], cube[:3], _lowest(cube))

        # The wrist undoes the pitch of the two joints before it. Far out, it leans the gripper outward.
        jacobian[:, _LIFT : _WRIST + 1] -= jacobian[:, _WRIST, None].copy()
        step = damped_least_squares(jacobian, aim - commanded, drawn.ik_damping)
        upright = math.pi / 2 - _LEAN_RAD_PER_M * np.maximum(length(commanded[:2]) - _UPRIGHT_TO_M, 0)
        step[_WRIST] = upright - total((command + step)[_LIFT : _WRIST + 1])
        step[_ROLL] = np.where(self._phase <= _DOWN, _to_nearest_face(across, cube[3:]), 0)
        step *= drawn.gain
        longest = drawn.max_speed_rad_s * scene.period_s
        step *= longest / np.maximum(abs(step).max(axis=0), longest)

        closing = (self._phase >= _GRASP) & (self._phase <= _LOWER)
        jaw = np.where(closing, encoders[_JAW] - 2 * _STALLED_RAD, _OPEN_RAD)
        step[_JAW] = np.clip(jaw - command[_JAW], *np.array([-1, 1]) * _JAW_SPEED_RAD_S * scene.period_s)
        self._command = np.clip(command + step, scene.low[:, None], scene.high[:, None])
        return self._command

    def _aim(
        self, tip: Array, commanded: Array, across: Array, jaw: Array, cube: Array, lifted: Array
    ) -> Array:
        phase, goal, here = self._phase, self._conditions.goal, commanded[:2]
        beside, remaining = cube[:2] - across * _BESIDE_M, goal[:2] - across * _SQUEEZED_M - cube[:2]
        aside, there = length(beside - tip[:2]), tip[:2] + remaining
        lost = (jaw < _EMPTY_RAD) | (length(cube - tip) > _LOST_M)
        phase[(phase >= _GRASP) & (phase <= _LOWER) & lost] = _OVER
        for stage, done in (
            (_OPEN, jaw > _OPEN_RAD - _STALLED_RAD),
            (_LOWER, (lifted < _NEAR_M / 4) & (length(remaining) < _NEAR_M)),
            (_CARRY, length(remaining) < 2 * _NEAR_M),
            (_GRASP, jaw - self._command[_JAW] > _STALLED_RAD),
            (_DOWN, tip[2] < _GRASP_M + _NEAR_M),
            (_OVER, (aside < _NEAR_M) & (jaw > _OPEN_RAD - _STALLED_RAD)),
        ):
            phase[(phase == stage) & done] += 1

        # Neither the fingers nor the cube move sideways before they are clear.
        over = np.where(tip[2] > _OVER_M - 3 * _NEAR_M, beside, here)
        carry = np.where(lifted > 2 * _NEAR_M, there, here)
        self._away = np.where(phase < _OPEN, here - across * (_BESIDE_M - _HALF_CUBE_M), self._away)
        leave = np.where(jaw > _OPEN_RAD / 2, self._away, here)
        place = np.choose(phase, [over, beside, here, carry, there, leave, self._away])
        raised = tip[2] - lifted + _CARRY_M
        heights = [_OVER_M, _GRASP_M, _GRASP_M, raised, tip[2] - lifted, commanded[2], _OVER_M]
        return np.vstack([place, np.choose(phase, heights)])


def _lowest(cube: Array) -> Array:
    """The height of its lowest corner."""
    height, w, x, y, z = cube[2:]
    upward = np.array([2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)])
    lowest: Array = height - _HALF_CUBE_M * total(abs(upward))
    return lowest


def _to_nearest_face(across: Array, quaternion: Array) -> Array:
    """The turn that squares the jaws with the cube: a quarter of the sine of four times the angle."""
    w, x, y, z = quaternion
    forward, left = 1 - 2 * (y * y + z * z), 2 * (x * y + w * z)
    cos, sin = across[0] * forward + across[1] * left, across[0] * left - across[1] * forward
    turn: Array = sin * cos * (cos * cos - sin * sin)
    return turn
