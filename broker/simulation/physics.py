"""Closed-loop runs on `mujoco.batch`: the controller acts on the whole chunk, then MuJoCo steps it."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import mujoco
import numpy as np
from mujoco import batch as mjbatch

from broker.simulation.conditions import Conditions
from broker.simulation.controllers import controller_for
from broker.simulation.experiment import Job
from broker.simulation.kinematics import Array, total
from broker.simulation.robot import Network
from broker.simulation.scene import Contacts, Scene
from broker.simulation.scoring import Log, Outcome, score

_SATURATED = 0.999
_NEAR_START_RAD = 0.3


def simulate(
    scene: Scene,
    job: Job,
    indexes: Sequence[int],
    network: Network | None,
    checkpoint: Callable[[], None] = lambda: None,
) -> Outcome:
    """Runs the given runs of a job. `checkpoint` is called at every control step, and raises to stop."""
    conditions = Conditions(scene, job, indexes)
    control = controller_for(scene, job.experiment, conditions, network)
    periods = max(1, math.ceil(round(job.experiment.duration_s / scene.period_s, 6)))
    world = _World(scene, job, conditions, periods)
    for period in range(periods):
        checkpoint()
        encoders, moved = world.observe(period)
        world.advance(period, control(period * scene.period_s, encoders, moved))
    return score(scene, job, conditions, world.finish())


class _World:
    """The batch, and a log of it. Contact and torque are watched at every physics step."""

    def __init__(self, scene: Scene, job: Job, conditions: Conditions, periods: int) -> None:
        self._scene, self._conditions, self._periods = scene, conditions, periods
        model, runs = scene.model, len(conditions.indexes)
        self._batch = _randomized(scene, job, conditions)
        self._qpos, self._qvel = self._batch.qpos, self._batch.qvel
        self._recorded = {
            "sensordata": np.zeros((runs, scene.substeps, model.nsensordata)),
            "qfrc_actuator": np.zeros((runs, scene.substeps, model.nv)),
        }
        # Row 0 is what a servo holds until its first command arrives.
        self._targets = np.tile(scene.rest_ctrl, (periods + 1, runs, 1))
        self._targets[0][:, scene.ctrl_at] = conditions.start_qpos.T * scene.gear
        self._lag = (np.arange(scene.substeps) - conditions.delay_steps[:, None]) // scene.substeps
        self._rows = np.arange(runs)[:, None]
        self._saturated_nm = _SATURATED * scene.torque_limit[:, None]
        self._log = Log(scene, periods, runs)
        self._may_lie = bool(job.experiment.start_qpos)
        self._lying = np.zeros(runs, bool)

    def observe(self, period: int) -> tuple[Array, Array]:
        scene, log = self._scene, self._log
        log.positions[period] = self._qpos.T
        log.qvel[period] = self._qvel.T[scene.dof_at]
        return log.positions[period, scene.qpos_at] + self._conditions.encoder_offset, log.pose[period]

    def advance(self, period: int, command: Array) -> None:
        scene, log = self._scene, self._log
        if not (finite := np.isfinite(command)).all():
            log.invalid |= ~finite.all(axis=0) & (log.sound_samples > period)
            self._retire(np.flatnonzero(~finite.all(axis=0)), period)
            command = np.where(finite, command, self._conditions.start_qpos)
        log.command[period] = command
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
        log.tip[period] = scene.tip(sensors[:, 0]).T
        if contacts := scene.contacts(sensors):
            log.held[period], log.supported[period] = (
                contacts.held.any(axis=1),
                contacts.supported.any(axis=1),
            )
            if (touching := self._forbidden(period, contacts)).any():
                step = np.where(
                    touching.any(axis=1), period * scene.substeps + touching.argmax(axis=1), np.inf
                )
                np.minimum(log.first_contact_step, step, out=log.first_contact_step)
        torque = self._recorded["qfrc_actuator"].transpose(1, 2, 0).take(scene.dof_at, axis=1)
        log.torque_nm[period] = total(torque) / scene.substeps
        effort = abs(torque)
        np.maximum(log.peak_torque_nm, effort.max(axis=(0, 1)), out=log.peak_torque_nm)
        log.saturated_steps += (effort >= self._saturated_nm).any(axis=1).sum(axis=0)

    def _forbidden(self, period: int, contacts: Contacts) -> Any:
        """A recording begins and ends with the arm folded on itself and the table. Near there, it may."""
        if not self._may_lie:
            return contacts.forbidden
        if period == 0:
            self._lying = np.logical_or.reduce(contacts.forbidden, axis=1)
        scene = self._scene
        moved = (self._log.positions[period, scene.qpos_at] - self._conditions.start_qpos) / scene.per_radian
        near = abs(moved[scene.steered]).max(axis=0) < _NEAR_START_RAD
        return np.where((self._lying & near)[:, None], contacts.obstructed, contacts.forbidden)

    def _retire_diverged(self, period: int) -> None:
        batch = self._batch
        bounded = abs(self._qpos) < mujoco.mjMAXVAL, abs(self._qvel) < mujoco.mjMAXVAL
        if all(part.all() for part in bounded) and not batch.status.any() and not batch.warning.any():
            return
        unbounded = ~np.hstack(bounded).all(axis=1)
        self._retire(
            np.flatnonzero(unbounded | (batch.status != 0) | batch.warning[:, :, 1].any(axis=1)), period
        )

    def _retire(self, runs: Any, period: int) -> None:
        """They are stepped on with the rest, and ignored, from a state that is harmless to compute with."""
        if runs.size:
            self._log.sound_samples[runs] = np.minimum(self._log.sound_samples[runs], period)
            self._batch.reset(runs, stage=mujoco.mjtStage.mjSTAGE_NONE)
            for recorded in self._recorded.values():
                recorded[runs] = 0

    def finish(self) -> Log:
        log, last = self._log, self._periods
        self.observe(last)
        sensors = self._batch.bind("sensordata")
        with suppress(mjbatch.SimulationError):
            self._batch.forward(stage=mujoco.mjtStage.mjSTAGE_POS)
        self._retire_diverged(last)
        log.tip[last] = self._scene.tip(sensors).T
        log.torque_nm[last], log.command[last] = log.torque_nm[last - 1], log.command[last - 1]
        if (log.sound_samples <= last).any():
            lost = np.arange(last + 1)[:, None, None] >= log.sound_samples
            for series in (log.positions, log.qvel, log.command, log.torque_nm, log.tip):
                np.copyto(series, np.nan, where=lost)
        return log


def _randomized(scene: Scene, job: Job, conditions: Conditions) -> Any:
    model = scene.model
    if model.ntree == 1 and job.scoring > 1:
        # A lone arm is one island, and finding that out anew costs some 4% of each step.
        model = copy.copy(model)
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_ISLAND)
    # One thread: the runner has a worker process for each core.
    batch = mjbatch.Batch(model, len(conditions.indexes), 1)
    batch.expand("body_mass")[:] *= conditions.mass_scale[:, None]
    batch.expand("body_inertia")[:] *= conditions.mass_scale[:, None, None]
    batch.expand("body_mass")[:, scene.payload_body] = conditions.payload_kg
    batch.expand("dof_damping")[:] *= conditions.damping_scale[:, None]
    batch.expand("dof_frictionloss")[:] *= conditions.friction_scale[:, None]
    batch.expand("geom_friction")[:, :, 0] *= conditions.friction_scale[:, None]
    if (conditions.servo_gain_scale != 1).any():
        batch.expand("actuator_gainprm")[:, scene.actuators, 0] *= conditions.servo_gain_scale[:, None]
        batch.expand("actuator_biasprm")[:, scene.actuators, 1] *= conditions.servo_gain_scale[:, None]
    batch.set_const()
    batch.qpos = scene.rest_qpos
    batch.qpos[:, scene.qpos_at] = conditions.start_qpos.T
    if scene.object_at is not None and conditions.object_start is not None:
        batch.qpos[:, scene.object_at : scene.object_at + 3] = conditions.object_start.T
    return batch
