"""Running recorded runs again, and saying why the result differs if it does."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from broker.simulation.chunks import scene_for
from broker.simulation.environment import environment
from broker.simulation.experiment import Job
from broker.simulation.physics import simulate
from broker.simulation.results import Environment, Evidence
from broker.simulation.robot import Network, Robot
from broker.simulation.runner import Runner
from broker.simulation.scoring import Outcome
from broker.simulation.tasks import Task


def recorded_task(job: Job, robot: Robot, network: Network | None) -> Task:
    task = Task(job.experiment.task, robot, scene_for(robot, job).arm, "")
    if network and (name := job.experiment.controller.learned):
        task.networks[name] = network
    return task


def replay_runs(task: Task, job: Job, indexes: Sequence[int]) -> Outcome:
    """A few runs with every sample, in this process. A host calls it only in a worker."""
    task.check(job)
    return simulate(scene_for(task.robot, job), job, indexes, task.network(job.experiment))


def replay_all(
    task: Task, job: Job, spans: list[range], folder: Path, progress: Callable[[int], None]
) -> Evidence:
    """The given runs, on all cores, into an empty folder."""

    async def replay() -> Evidence:
        runner = Runner()
        try:
            return await runner.run(
                task, job, folder, client="replay", progress=progress, stop=asyncio.Event(), only=spans
            )
        finally:
            await runner.close()

    task.check(job)
    return asyncio.run(replay())


def spans_of(indexes: Iterable[int]) -> list[range]:
    """Ascending indexes as spans. A cancelled operation's runs may have gaps."""
    spans: list[range] = []
    for index in indexes:
        start = spans.pop().start if spans and spans[-1].stop == index else index
        spans.append(range(start, index + 1))
    return spans


def differing_fields(recorded: bytes, replayed: bytes) -> list[str]:
    old, new = msgspec.json.decode(recorded), msgspec.json.decode(replayed)
    return [name for name in old | new if old.get(name) != new.get(name)]


def reasons_to_differ(job: Job, evidence: Evidence) -> list[str]:
    recorded = Environment(evidence.versions, evidence.platform)
    names = {"mujoco": "MuJoCo", "numpy": "NumPy"}
    return [
        f"it was recorded with {names.get(name, name)} {then}, and this is {now}"
        for name, then, now in recorded.differences(environment(job))
    ]
