import asyncio
from functools import cache

import msgspec

from broker.simulation.experiment import Experiment, Job, Sweep
from broker.simulation.replay import replay_runs
from broker.simulation.tasks import builtin_tasks

tasks = cache(builtin_tasks)
GOAL = {"x": 0.25, "y": 0.1, "z": 0.15}
EXACT = dict.fromkeys(("start_rad", "mass", "friction", "damping", "encoder_offset_rad", "object_start_m"), 0)


def experiment(**fields):
    return msgspec.convert({"task": "so101-reach", "goal": GOAL} | fields, Experiment)


def job(runs, seed=7, sweep=None, robot=None, **fields):
    wanted = experiment(**fields)
    digest = (robot or tasks()[wanted.task]).model_digest
    return Job(wanted, runs, seed, digest, sweep and msgspec.convert(sweep, Sweep))


def outcome(runs=4, robot=None, **fields):
    wanted = job(runs, robot=robot, **fields)
    return replay_runs(robot or tasks()[wanted.experiment.task], wanted, range(runs))


def start(runner, wanted, folder, client="a", progress=lambda _: None, stop=None, **options):
    task = tasks()[wanted.experiment.task]
    stop = stop or asyncio.Event()
    return asyncio.create_task(
        runner.run(task, wanted, folder, client=client, progress=progress, stop=stop, **options)
    )
