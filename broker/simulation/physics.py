"""Closed-loop runs on `mujoco.batch`: the controller acts on the whole chunk, then MuJoCo steps it."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np
from mujoco import batch as mjbatch

from broker.simulation.conditions import Conditions, rounded
from broker.simulation.controllers import controller_for
from broker.simulation.experiment import HOLD_S, Job
from broker.simulation.kinematics import Array, length, total
from broker.simulation.results import Failure, Run
from broker.simulation.scene import Scene

_SATURATED = 0.999


@dataclass(frozen=True)
class Outcome:
    """Some runs, and their true state at each control step as (samples, …, runs); NaN once diverged."""

    runs: list[Run]
    time_s: Array
    error_m: Array
    tip: Array
    cube: Array
    qpos: Array
    torque_nm: Array

    def trajectory(self, position: int, stride: int = 1) -> Array:
        """One run's samples, in the columns of `tables.trajectory_header` that follow run_index."""
        series = (self.error_m, self.tip, self.cube, self.qpos, self.torque_nm)
        rows = np.column_stack([self.time_s, *(values[..., position] for values in series)])
        rows = rows[sorted({*range(0, len(rows), stride), len(rows) - 1})]
        return rows.compress(~np.isnan(rows[:, 1]), axis=0)


def simulate(
    scene: Scene, job: Job, indexes: Sequence[int], checkpoint: Callable[[], None] = lambda: None
) -> Outcome:
    """Runs the given runs of a job. `checkpoint` is called at every control step, and raises to stop."""
    conditions = Conditions(scene, job, indexes)
    control = controller_for(scene, job.experiment, conditions)
    periods = max(1, math.ceil(round(job.experiment.duration_s / scene.period_s, 6)))
    world = _World(scene, conditions, periods)
    for period in range(periods):
        checkpoint()
        encoders, cube = world.observe(period)
        world.advance(period, control(period * scene.period_s, encoders, cube))
    return world.finish()


class _World:
    """The batch, and a log of it. Contact and torque are watched at every physics step."""

    def __init__(self, scene: Scene, conditions: Conditions, periods: int) -> None:
        self._scene, self._conditions, self._periods = scene, conditions, periods
        model, runs, joints = scene.model, len(conditions.indexes), len(scene.start)
        self._batch = _randomized(scene, conditions)
        self._positions = self._batch.qpos
        self._recorded = {
            "sensordata": np.zeros((runs, scene.substeps, model.nsensordata)),
            "qfrc_actuator": np.zeros((runs, scene.substeps, model.nv)),
        }
        # Row 0 is what a servo holds until its first command arrives.
        self._targets = np.tile(scene.rest_ctrl, (periods + 1, runs, 1))
        self._targets[0][:, scene.ctrl_at] = conditions.start_qpos.T * scene.gear
        self._lag = (np.arange(scene.substeps) - conditions.delay_steps[:, None]) // scene.substeps
        self._rows = np.arange(runs)[:, None]

        self._qpos = np.empty((periods + 1, joints, runs))
        self._torque = np.empty((periods + 1, joints, runs))
        self._tip = np.empty((periods + 1, 3, runs))
        self._cube = np.full((periods + 1, 3, runs), np.nan)
        self._peak_torque = np.zeros(runs)
        self._saturated_steps = np.zeros(runs)
        self._first_contact_step = np.full(runs, np.inf)
        self._sound_samples = np.full(runs, periods + 1)

    def observe(self, period: int) -> tuple[Array, Array]:
        scene, qpos = self._scene, self._positions
        self._qpos[period] = qpos[:, scene.qpos_at].T
        if scene.object_at is not None:
            self._cube[period] = qpos[:, scene.object_at : scene.object_at + 3].T
        return self._qpos[period] + self._conditions.encoder_offset, self._cube[period]

    def advance(self, period: int, command: Array) -> None:
        scene = self._scene
        # A servo drives its encoder to the command, so the joint itself ends off by the calibration error.
        target = (command - self._conditions.encoder_offset) * scene.gear[:, None]
        self._targets[period + 1].T[scene.ctrl_at] = target
        _, runs, controls = self._targets.shape
        arrived = np.maximum(period + 1 + self._lag, 0) * runs + self._rows
        ctrl = self._targets.reshape(-1, controls).take(arrived, axis=0)
        with suppress(mjbatch.SimulationError):  # It leaves a status on the runs at fault.
            self._batch.rollout(scene.substeps, ctrl, record=tuple(self._recorded), out=self._recorded)
        self._retire_diverged(period)

        # What is recorded for a step describes the state before it.
        sensors = self._recorded["sensordata"]
        self._tip[period] = scene.tip(sensors[:, 0]).T
        touching = scene.forbidden_contacts(sensors) > 0
        if touching.any():
            step = np.where(touching.any(axis=1), period * scene.substeps + touching.argmax(axis=1), np.inf)
            np.minimum(self._first_contact_step, step, out=self._first_contact_step)
        torque = self._recorded["qfrc_actuator"].transpose(1, 2, 0).take(scene.dof_at, axis=1)
        self._torque[period] = total(torque) / scene.substeps
        effort = abs(torque)
        np.maximum(self._peak_torque, effort.max(axis=(0, 1)), out=self._peak_torque)
        self._saturated_steps += (effort >= _SATURATED * scene.torque_limit[:, None]).any(axis=1).sum(axis=0)

    def _retire_diverged(self, period: int) -> None:
        batch = self._batch
        if abs(batch.state).max() < mujoco.mjMAXVAL and not batch.status.any() and not batch.warning.any():
            return
        bounded = (abs(batch.qpos) < mujoco.mjMAXVAL).all(axis=1) & (abs(batch.qvel) < mujoco.mjMAXVAL).all(
            axis=1
        )
        diverged = np.flatnonzero(~bounded | (batch.status != 0) | batch.warning[:, :, 1].any(axis=1))
        if diverged.size:
            self._sound_samples[diverged] = np.minimum(self._sound_samples[diverged], period)
            # They are stepped on with the rest, and ignored, from a state that is harmless to compute with.
            batch.reset(diverged, stage=mujoco.mjtStage.mjSTAGE_NONE)
            for recorded in self._recorded.values():
                recorded[diverged] = 0

    def finish(self) -> Outcome:
        scene, last = self._scene, self._periods
        self.observe(last)
        sensors = self._batch.bind("sensordata")
        with suppress(mjbatch.SimulationError):
            self._batch.forward(stage=mujoco.mjtStage.mjSTAGE_POS)
        self._retire_diverged(last)
        self._tip[last], self._torque[last] = scene.tip(sensors).T, self._torque[last - 1]
        lost = np.arange(last + 1)[:, None, None] >= self._sound_samples
        for series in (self._qpos, self._torque, self._tip, self._cube):
            np.copyto(series, np.nan, where=lost)

        judged = self._tip if scene.object_at is None else self._cube[:, :2]
        error = length((judged - self._conditions.goal[: judged.shape[1]]).swapaxes(0, 1))
        time_s = np.arange(last + 1) * scene.period_s
        return Outcome(self._judge(error), time_s, error, self._tip, self._cube, self._qpos, self._torque)

    def _judge(self, error: Array) -> list[Run]:
        scene, drawn, last = self._scene, self._conditions, self._periods
        hold = min(last, math.ceil(round(HOLD_S / scene.period_s, 6)))
        # The first sample from which the run never leaves the tolerance again.
        settled = (~(error <= drawn.tolerance_m) * np.arange(1, last + 2)[:, None]).max(axis=0)
        stable = [samples > last for samples in self._sound_samples.tolist()]
        failures: list[Failure | None] = [
            "unstable" if not sound else "contact" if touched else None if held else "missed"
            for sound, touched, held in zip(
                stable, np.isfinite(self._first_contact_step), settled <= last - hold, strict=True
            )
        ]
        measured = {
            "final_error_m": error[last],
            "time_to_reach_s": np.where(settled <= last - hold, settled * scene.period_s, np.nan),
            "first_contact_s": self._first_contact_step * scene.timestep_s,
            "peak_torque_nm": self._peak_torque,
            "hold_torque_nm": abs(total(self._torque[last - hold : last]) / hold).max(axis=0),
            "saturation_fraction": self._saturated_steps / (last * scene.substeps),
            "final_qpos": self._qpos[last],
            "final_tip": self._tip[last],
            "final_object": self._cube[last],
        }
        given = {
            "goal": drawn.goal,
            "start_qpos": drawn.start_qpos,
            "mass_scale": drawn.mass_scale,
            "friction_scale": drawn.friction_scale,
            "damping_scale": drawn.damping_scale,
            "encoder_offset_rad": drawn.encoder_offset,
            "payload_kg": drawn.payload_kg,
            "command_delay_s": drawn.command_delay_s,
            "object_start": self._cube[0] * np.nan if drawn.object_start is None else drawn.object_start,
        }
        columns = {name: _per_run(np.where(stable, values, np.nan)) for name, values in measured.items()}
        columns |= {name: _per_run(values) for name, values in given.items()}
        return [
            Run(
                run_index=index,
                cell=drawn.cell[position],
                success=failures[position] is None,
                failure=failures[position],
                swept=drawn.swept[position],
                **{name: column[position] for name, column in columns.items()},
            )
            for position, index in enumerate(drawn.indexes)
        ]


def _per_run(values: Array) -> list[Any]:
    """A number or a list for each run, and None where it is not finite."""
    finite = np.logical_and.reduce(np.isfinite(np.atleast_2d(values))).tolist()
    return [value if known else None for value, known in zip(rounded(values).T.tolist(), finite, strict=True)]


def _randomized(scene: Scene, conditions: Conditions) -> Any:
    # One thread: the runner has a worker process for each core.
    batch = mjbatch.Batch(scene.model, len(conditions.indexes), 1)
    batch.expand("body_mass")[:] *= conditions.mass_scale[:, None]
    batch.expand("body_inertia")[:] *= conditions.mass_scale[:, None, None]
    batch.expand("body_mass")[:, scene.payload_body] = conditions.payload_kg
    batch.expand("dof_damping")[:] *= conditions.damping_scale[:, None]
    batch.expand("dof_frictionloss")[:] *= conditions.friction_scale[:, None]
    batch.expand("geom_friction")[:, :, 0] *= conditions.friction_scale[:, None]
    batch.set_const()
    batch.qpos = scene.rest_qpos
    batch.qpos[:, scene.qpos_at] = conditions.start_qpos.T
    if scene.object_at is not None and conditions.object_start is not None:
        batch.qpos[:, scene.object_at : scene.object_at + 3] = conditions.object_start.T
    return batch
