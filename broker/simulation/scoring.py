"""What happened in some runs, and whether each did its task."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from broker.simulation.conditions import Conditions, rounded
from broker.simulation.experiment import HOLD_S, Job
from broker.simulation.kinematics import Array, length, total
from broker.simulation.results import Failure, Run
from broker.simulation.scene import Scene

_LIFTED_M = 0.005
_AT_REST_M = 0.001
"""The most that a released object may move while the goal is held."""

_Mask = NDArray[np.bool_]


class Log:
    """The true state at each control step, as (samples, …, runs). It is NaN once a run has broken off."""

    def __init__(self, scene: Scene, periods: int, runs: int) -> None:
        self.positions = np.empty((periods + 1, scene.model.nq, runs))
        """Of the whole scene."""
        self.pose = np.broadcast_to(np.nan, (periods + 1, 7, runs))
        """The object's position and quaternion."""
        if scene.object_at is not None:
            self.pose = self.positions[:, scene.object_at : scene.object_at + 7]
        self.qvel, self.command, self.torque_nm = np.empty((3, periods + 1, len(scene.start), runs))
        self.tip = np.empty((periods + 1, 3, runs))
        self.held, self.supported = np.zeros((2, periods, runs), bool)
        """Whether the object touched the arm, and anything else, at some physics step of each period."""
        self.peak_torque_nm, self.saturated_steps = np.zeros((2, runs))
        self.first_contact_step = np.full(runs, np.inf)
        self.sound_samples = np.full(runs, periods + 1)
        self.invalid = np.zeros(runs, bool)
        """The run broke off at a command that was not finite."""


@dataclass(frozen=True)
class Outcome:
    runs: list[Run]
    time_s: Array
    error_m: Array
    qpos: Array
    log: Log

    def trajectory(self, position: int, stride: int = 1) -> Array:
        """One run's samples, in the columns of `tables.trajectory_header` that follow run_index."""
        log = self.log
        series = (
            self.error_m,
            log.tip,
            log.pose[:, :3],
            self.qpos,
            log.torque_nm,
            log.command,
            log.qvel,
            log.pose[:, 3:],
        )
        rows = np.column_stack([self.time_s, *(values[..., position] for values in series)])
        rows = rows[sorted({*range(0, len(rows), stride), len(rows) - 1})]
        return rows.compress(~np.isnan(rows[:, 1]), axis=0)


def score(scene: Scene, job: Job, drawn: Conditions, log: Log) -> Outcome:
    last, qpos, error = len(log.tip) - 1, log.positions[:, scene.qpos_at], _error(scene, job, drawn, log)
    hold = min(last, math.ceil(round(HOLD_S / scene.period_s, 6)))
    # The first sample from which the run never leaves the tolerance again.
    settled = (~(error <= drawn.tolerance_m) * np.arange(1, last + 2)[:, None]).max(axis=0)
    arrived, sound = settled <= last - hold, log.sound_samples > last
    faults: dict[Failure, _Mask] = {
        "invalid_action": log.invalid,
        "unstable": ~sound,
        "contact": np.isfinite(log.first_contact_step),
    }
    if scene.arm.object and job.scoring > 1:
        faults |= _object_faults(log, arrived, hold, scene.robot.released)
    faults.setdefault("missed", ~arrived)
    reasons: list[Failure | None] = [*faults, None]
    first = np.vstack([*faults.values(), np.ones_like(sound)]).argmax(axis=0)

    measured = {
        "final_error_m": error[last],
        "time_to_reach_s": np.where(arrived, settled * scene.period_s, np.nan),
        "first_contact_s": log.first_contact_step * scene.timestep_s,
        "peak_torque_nm": log.peak_torque_nm,
        "hold_torque_nm": abs(total(log.torque_nm[last - hold : last]) / hold).max(axis=0),
        "saturation_fraction": log.saturated_steps / (last * scene.substeps),
        "final_qpos": qpos[last],
        "final_tip": log.tip[last],
        "final_object": log.pose[last, :3],
    }
    if job.experiment.controller.joint_waypoints and job.scoring > 1:
        # A period's command is where the waypoints are at its end.
        measured["tracking_error_rad"] = np.sqrt(total(np.square(qpos[1:] - log.command[:-1])) / last)
    given = {
        "goal": drawn.goal,
        "start_qpos": drawn.start_qpos,
        "mass_scale": drawn.mass_scale,
        "friction_scale": drawn.friction_scale,
        "damping_scale": drawn.damping_scale,
        "encoder_offset_rad": drawn.encoder_offset,
        "payload_kg": drawn.payload_kg,
        "command_delay_s": drawn.command_delay_s,
        "object_start": log.pose[0, :3] if drawn.object_start is None else drawn.object_start,
    }
    columns = {name: _per_run(np.where(sound, values, np.nan)) for name, values in measured.items()}
    columns |= {name: _per_run(values) for name, values in given.items()}
    runs = [
        Run(
            run_index=index,
            cell=drawn.cell[position],
            success=reasons[reason] is None,
            failure=reasons[reason],
            swept=drawn.swept[position],
            **{name: column[position] for name, column in columns.items()},
        )
        for position, (index, reason) in enumerate(zip(drawn.indexes, first.tolist(), strict=True))
    ]
    return Outcome(runs, np.arange(last + 1) * scene.period_s, error, qpos, log)


def _error(scene: Scene, job: Job, drawn: Conditions, log: Log) -> Array:
    if not (moved := scene.arm.object):
        return length((log.tip - drawn.goal).swapaxes(0, 1))
    x, y, z = (log.pose[:, :3] - drawn.goal).swapaxes(0, 1)
    # Height counts once the goal is outside the object, so that a goal may name its surface or its middle.
    above = np.maximum(abs(z) - moved.half_height_m, 0) if job.scoring > 1 else 0 * z
    return length(np.array([x, y, above]))


def _object_faults(log: Log, arrived: _Mask, hold: int, released: bool) -> dict[Failure, _Mask]:
    """By stage, the earliest first."""
    standing = log.supported[-hold:].all(axis=0)
    if not released:
        return {"missed": ~(arrived & standing)}
    place = log.pose[:, :3]
    carried = log.held & ~log.supported & (place[1:, 2] > place[0, 2] + _LIFTED_M)
    fell = np.logical_or.accumulate(carried) & ~log.held & ~log.supported
    moving = length((place[-hold - 1 :] - place[-1]).swapaxes(0, 1)).max(axis=0) > _AT_REST_M
    return {
        "not_grasped": ~arrived & ~carried.any(axis=0),
        "dropped": ~arrived & fell.any(axis=0),
        "not_released": np.logical_or.reduce(log.held[-hold:]),
        "missed": ~(arrived & standing) | moving,
    }


def _per_run(values: Array) -> list[Any]:
    """A number or a list for each run, and None where it is not finite."""
    finite = np.logical_and.reduce(np.isfinite(np.atleast_2d(values))).tolist()
    return [value if known else None for value, known in zip(rounded(values).T.tolist(), finite, strict=True)]
