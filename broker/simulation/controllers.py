"""Controllers, each for a whole chunk of runs at once.

A controller sees only what a real one would: encoder readings, calibration error included, and the pose
of the task's object. It answers with joint commands in the encoders' terms.
"""

import bisect
from collections.abc import Callable

import numpy as np

from broker.simulation.arm import Movable
from broker.simulation.conditions import Conditions
from broker.simulation.experiment import Experiment
from broker.simulation.kinematics import Array, damped_least_squares, length, total
from broker.simulation.networks import Learned
from broker.simulation.picking import Picker
from broker.simulation.robot import Network
from broker.simulation.scene import Scene

Control = Callable[[float, Array, Array], Array]
"""From the time, the encoders (joints, runs) and the object (7, runs), to the commands (joints, runs)."""

Aim = Callable[[float, Array, Array], Array]
"""From the time, the tip as the encoders place it and the object, to where the tip should be."""


def controller_for(
    scene: Scene, experiment: Experiment, conditions: Conditions, network: Network | None
) -> Control:
    settings = experiment.controller
    if network:
        return Learned(scene, conditions, network)
    encoders = conditions.start_qpos + conditions.encoder_offset
    if settings.joint_waypoints:
        poses = _Path(encoders, settings.times_s, [waypoint.qpos for waypoint in settings.joint_waypoints])
        return lambda time_s, _encoders, _cube: poses.at(time_s + scene.period_s)
    if settings.cartesian_waypoints:
        places = [list(waypoint.position.xyz) for waypoint in settings.cartesian_waypoints]
        path = _Path(scene.chain.locate(encoders)[0], settings.times_s, places)
        return _InverseKinematics(
            scene, conditions, lambda time_s, _tip, _cube: path.at(time_s + scene.period_s)
        )
    if scene.robot.picks:
        return Picker(scene, conditions)
    if scene.arm.object:
        return _InverseKinematics(
            scene, conditions, _Pusher(scene.arm.object, scene.robot.released, conditions)
        )
    return _InverseKinematics(scene, conditions, lambda _time_s, _tip, _cube: conditions.goal)


class _Path:
    """Straight lines from each run's own start through timed points, and then the last point."""

    def __init__(self, start: Array, times_s: list[float], points: list[list[float]]) -> None:
        self._times_s = [0.0, *times_s]
        self._points = [
            start,
            *np.broadcast_to(np.array(points, float)[..., None], (len(points), *start.shape)),
        ]

    def at(self, time_s: float) -> Array:
        ahead = bisect.bisect_right(self._times_s, time_s)
        if ahead == len(self._times_s):
            return self._points[-1]
        left_s, due_s = self._times_s[ahead - 1 : ahead + 1]
        left, due = self._points[ahead - 1 : ahead + 1]
        between: Array = left + (due - left) * ((time_s - left_s) / (due_s - left_s))
        return between


class _InverseKinematics:
    """Damped least squares, added to the last command and not to the reading: that cancels sag under load."""

    def __init__(self, scene: Scene, conditions: Conditions, aim: Aim) -> None:
        self._scene, self._conditions, self._aim = scene, conditions, aim
        self._command = conditions.start_qpos + conditions.encoder_offset
        self._longest_step = conditions.max_speed_rad_s * scene.period_s

    def __call__(self, time_s: float, encoders: Array, cube: Array) -> Array:
        scene, conditions = self._scene, self._conditions
        tip, jacobian = scene.chain.locate(encoders)
        error = self._aim(time_s, tip, cube) - tip
        step = conditions.gain * damped_least_squares(jacobian, error, conditions.ik_damping)
        step *= self._longest_step / np.maximum(abs(step / scene.per_radian).max(axis=0), self._longest_step)
        self._command = np.clip(self._command + step, scene.low[:, None], scene.high[:, None])
        return self._command


class _Pusher:
    """The Push baseline: go over to behind the cube, come down, and push along the line to the goal.

    It keeps steering for the point behind the cube. If it loses that point, it lifts and goes round again.
    """

    _TRAVEL, _DESCEND, _PUSH, _DONE = range(4)
    _ARRIVED_M = 0.012
    _LEAD_M = 0.008
    _LOST_M = 0.02

    def __init__(self, moved: Movable, released: bool, conditions: Conditions) -> None:
        self._goal, self._close_m, self._released = conditions.goal[:2], conditions.tolerance_m / 2, released
        self._cube_top_m = moved.start[2] + moved.half_height_m
        self._stand_off_m = round(moved.half_width_m + 0.025, 9)
        self._travel_height_m = round(self._cube_top_m + 0.03, 9)
        self._push_height_m = round(moved.start[2] - 0.002, 9)
        self._phase = np.full(len(conditions.indexes), self._TRAVEL)

    def __call__(self, time_s: float, tip: Array, cube: Array) -> Array:
        here, height, cube = tip[:2], tip[2], cube[:2]
        remaining = length(self._goal - cube)
        heading = (self._goal - cube) / np.maximum(remaining, 1e-9)
        stand_off = cube - heading * self._stand_off_m
        behind = total((cube - here) * heading)
        aside = length(cube - heading * behind - here)

        phase = self._phase
        phase[(phase == self._TRAVEL) & (length(stand_off - here) < self._ARRIVED_M)] = self._DESCEND
        phase[(phase == self._DESCEND) & (height < self._push_height_m + self._ARRIVED_M)] = self._PUSH
        phase[(phase == self._PUSH) & ((aside > self._LOST_M) | (behind < 0))] = self._TRAVEL
        phase[remaining < self._close_m] = self._DONE

        # On the way round, rise clear of the cube before moving sideways.
        over = np.where(height > self._cube_top_m + self._ARRIVED_M, stand_off, here)
        pushing = cube - heading * (behind - np.minimum(self._LEAD_M, remaining))
        away = (here - cube) / np.maximum(length(here - cube), 1e-9)
        done = cube + away * self._stand_off_m if self._released else here
        place = np.choose(phase, [over, stand_off, pushing, done])
        level = np.where(phase == self._TRAVEL, self._travel_height_m, self._push_height_m)
        return np.vstack([place, np.where(phase == self._DONE, height, level)])
