"""What each run meets. Run i depends only on the job's experiment, sweep and seed, and on i."""

from collections.abc import Sequence

import numpy as np

from broker.simulation.experiment import Job
from broker.simulation.kinematics import Array
from broker.simulation.scene import Scene

PLACES = 9
"""Decimal places kept of every figure. Draws are rounded before use, so the record holds them exactly."""


class Conditions:
    """The drawn and swept values of some runs, with runs on the last axis."""

    def __init__(self, scene: Scene, job: Job, indexes: Sequence[int]) -> None:
        experiment, spread, joints = job.experiment, job.experiment.randomization, len(scene.start)
        cells = job.cells()
        self.indexes = indexes
        self.cell = [index % len(cells) for index in indexes]
        self.swept = [cells[cell] for cell in self.cell]

        def setting(name: str, unswept: float) -> Array:
            return np.array([cell.get(name, unswept) for cell in self.swept], dtype=float)

        # Each quantity has its own place in a run's stream, whether or not it varies. So two experiments
        # with one seed meet the same luck, which is what pairs them.
        luck = np.array([_stream(job.seed, index).uniform(-1, 1, 10 + 2 * joints) for index in indexes]).T
        mass, friction, damping, payload, delay = luck[:5]
        goal, placing, start, offset = np.split(luck[5:], [3, 5, 5 + joints])

        start, offset = start * scene.per_radian, offset * scene.per_radian

        self.tolerance_m = setting("tolerance_m", experiment.tolerance_m)
        self.gain = setting("gain", experiment.controller.gain)
        self.ik_damping = setting("damping", experiment.controller.damping)
        self.max_speed_rad_s = setting("max_speed_rad_s", experiment.controller.max_speed_rad_s)

        self.mass_scale = rounded(setting("mass_scale", 1) * (1 + spread.mass * mass))
        self.friction_scale = rounded(setting("friction_scale", 1) * (1 + spread.friction * friction))
        self.damping_scale = rounded(setting("damping_scale", 1) * (1 + spread.damping * damping))
        self.servo_gain_scale = setting("servo_gain_scale", 1)
        self.encoder_offset = rounded(setting("encoder_offset_rad", spread.encoder_offset_rad) * offset)
        start = (
            np.array(experiment.start_qpos or scene.start)[:, None]
            + setting("start_rad", spread.start_rad) * start
        )
        self.start_qpos = rounded(np.clip(start, scene.low[:, None], scene.high[:, None]))
        payload = setting("payload_kg", experiment.payload_kg) + spread.payload_kg * payload
        self.payload_kg = rounded(np.maximum(payload, 0))
        delay = setting("command_delay_s", experiment.command_delay_s) + spread.command_delay_s * delay
        self.delay_steps = np.rint(np.maximum(delay, 0) / scene.timestep_s).astype(int)
        self.command_delay_s = rounded(self.delay_steps * scene.timestep_s)
        nominal = [setting(f"goal_{axis}", getattr(experiment.goal, axis)) for axis in "xyz"]
        self.goal = rounded(np.array(nominal) + spread.goal_m * goal)

        self.object_start: Array | None = None
        if moved := scene.arm.object:
            x, y, z = moved.start_in(experiment)
            # A goal within the object's own height means the surface that it stands on.
            self.goal[2] = np.where(abs(nominal[2] - z) <= moved.half_height_m, z, nominal[2])
            place = (
                np.array([setting("object_x", x), setting("object_y", y)]) + spread.object_start_m * placing
            )
            self.object_start = rounded(np.vstack([place, np.full(len(indexes), z)]))


def rounded(values: Array) -> Array:
    return np.round(values, PLACES) + 0.0  # Adding zero turns -0.0 into 0.0.


def _stream(seed: int, index: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(index,))))
