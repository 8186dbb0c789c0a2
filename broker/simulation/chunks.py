"""The unit of work: a pure function from a robot, a job and a span of runs to bytes."""

import math
from collections.abc import Callable
from functools import lru_cache

import msgspec

from broker.simulation import tables
from broker.simulation.experiment import Job, Obstacle
from broker.simulation.folder import Chunk
from broker.simulation.physics import simulate
from broker.simulation.robot import Network, Robot
from broker.simulation.scene import Scene
from broker.simulation.summary import FIRST_RUNS, figures_of, worst_of

MAX_INTERVALS = 200
"""A longer trajectory is thinned to this for trajectories.csv. Replay gives every sample."""


def run_chunk(
    checkpoint: Callable[[], None], robot: Robot, network: Network | None, job: Job, span: range
) -> bytes:
    outcome = simulate(scene_for(robot, job), job, span, network, checkpoint)
    figures = figures_of(outcome.runs)
    notable = {*worst_of(figures)["run_index"].tolist(), *(i for i in range(FIRST_RUNS) if i in span)}
    stride = math.ceil((len(outcome.time_s) - 1) / MAX_INTERVALS)
    chunk = Chunk(
        jsonl=msgspec.json.Encoder().encode_lines(outcome.runs),
        csv=tables.runs_rows(outcome.runs, len(robot.joints)),
        figures=figures.tobytes(),
        trajectories={index: outcome.trajectory(span.index(index), stride).tobytes() for index in notable},
    )
    return msgspec.msgpack.encode(chunk)


def scene_for(robot: Robot, job: Job) -> Scene:
    return _compiled(robot, msgspec.json.encode(job.experiment.obstacles))


@lru_cache(maxsize=4)
def _compiled(robot: Robot, obstacles: bytes) -> Scene:
    return Scene(robot, msgspec.json.decode(obstacles, type=list[Obstacle]))
