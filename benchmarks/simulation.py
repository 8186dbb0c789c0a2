"""Simulation through a real host's API, beside raw MuJoCo on the same cores."""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import mujoco
import numpy as np
import psutil
from mujoco.batch import Batch

from benchmarks.report import Figure, main
from broker.client import Client, result_of
from broker.domain.operations import Operation
from broker.host.catalog import load_tasks
from broker.simulation.runner import usable_cores
from broker.simulation.scene import Scene
from broker.simulation.tasks import Task
from broker.workspace import Workspace
from tests.harness import GOAL, HostProcess, prepared
from tests.simulation.support import EXACT, outcome

STEPS = 400
"""In a default run: 2 s at 5 ms."""
RAW_BATCH, COPIES = 256, 512
TRAIN = Path(__file__).parents[1] / "examples/learned-controller/train.py"
PICK = {"task": "so101-pick-place", "goal": {"x": 0.2, "y": 0.1, "z": 0.02}, "duration_s": 3}
CASES = {
    "Reach": (GOAL, 0.85),
    "Pick-and-place": (GOAL | PICK, 0.75),
    "Reach under a 64 by 64 network": (GOAL | {"controller": {"learned": "reach"}}, 0.75),
}
"""Each experiment, with its target against plain stepping."""


def raw_step(task: Task, commands: np.ndarray, runs: int) -> float:
    """Seconds for plain `Batch.step` on all cores to play one run's commands in as many copies."""
    scene = task.scene
    batch = Batch(scene.model, COPIES, usable_cores())
    began = time.perf_counter()
    for _ in range(runs // COPIES):
        batch.reset()
        batch.qpos = scene.rest_qpos
        for command in commands:
            batch.ctrl = command
            batch.step(nstep=scene.substeps)
    return time.perf_counter() - began


def raw_rollout(scene: Scene, runs: int) -> float:
    """Steps a second of `Batch.rollout` on all cores, open loop, on a motion like a run's."""
    _, commands = one_run(scene, np.random.default_rng(0))
    batch = Batch(scene.model, min(runs, RAW_BATCH), usable_cores())
    began = time.perf_counter()
    for _ in range(runs // batch.nsim):
        batch.reset()
        batch.qpos = scene.start
        batch.rollout(STEPS, commands)
    return runs * STEPS / (time.perf_counter() - began)


def one_run(scene: Scene, random: np.random.Generator) -> tuple[bool, np.ndarray]:
    """The default Reach as one would first write it. Returns its success and its commands."""
    model = copy.copy(scene.model)
    data, believed = mujoco.MjData(model), mujoco.MjData(model)
    model.body_mass[:] *= random.uniform(0.9, 1.1)
    model.dof_frictionloss[:] *= random.uniform(0.8, 1.2)
    model.dof_damping[:] *= random.uniform(0.8, 1.2)
    mujoco.mj_setConst(model, data)
    data.qpos[:] = scene.start + random.uniform(-0.1, 0.1, 6)
    offset = random.uniform(-0.0175, 0.0175, 6)
    site, goal = model.site("gripperframe").id, np.array(list(GOAL["goal"].values()))
    command, jacobian = data.qpos + offset, np.zeros((3, 6))
    commands, errors, torques, touched = [], [], [], False
    for step in range(STEPS):
        if step % scene.substeps == 0:
            believed.qpos[:] = data.qpos + offset
            mujoco.mj_kinematics(model, believed)
            mujoco.mj_comPos(model, believed)
            mujoco.mj_jacSite(model, believed, jacobian, None, site)
            arm = jacobian[:, :4]
            error = goal - believed.site_xpos[site]
            move = 0.3 * arm.T @ np.linalg.solve(arm @ arm.T + 0.03**2 * np.eye(3), error)
            command[:4] += move * 0.04 / max(abs(move).max(), 0.04)
            data.ctrl[:] = np.clip(command, scene.low, scene.high) - offset
            errors.append(np.linalg.norm(goal - data.site_xpos[site]))
        mujoco.mj_step(model, data)
        touched |= data.ncon > 0
        torques.append(abs(data.qfrc_actuator).max())
        commands.append(data.ctrl.copy())
    return max(errors[-13:]) <= 0.01 and not touched, np.array(commands)


def python_loop(scene: Scene, runs: int) -> float:
    began = time.perf_counter()
    for index in range(runs):
        one_run(scene, np.random.default_rng(index))
    return runs * STEPS / (time.perf_counter() - began)


def start(agent: Client, preparation: str, runs: int) -> Operation:
    return agent.call("simulation.start", {"preparation": preparation, "runs": runs, "seed": 1})


def through_api(host: HostProcess, agent: Client, preparation: str, runs: int) -> tuple[float, float]:
    """Seconds from the request to its success, and the largest worker's megabytes meanwhile."""
    began, largest = time.perf_counter(), 0
    operation = start(agent, preparation, runs)
    while not operation.finished:
        operation = agent.inspect(operation.operation_id, 0.5)
        workers = psutil.Process(host.process.pid).children()
        largest = max([largest, *(worker.memory_info().rss for worker in workers)])
    result_of(operation)
    return time.perf_counter() - began, largest / 1e6


def against_stepping(
    host: HostProcess, agent: Client, tasks: dict[str, Task], runs: int, rounds: int
) -> list[Figure]:
    figures = []
    for name, (experiment, target) in CASES.items():
        task, preparation = tasks[experiment["task"]], prepared(agent, **experiment)["preparation"]
        commands = outcome(1, robot=task, randomization=EXACT, **experiment).log.command[:-1, :, 0]
        through_api(host, agent, preparation, 4 * usable_cores())  # Each worker loads what it needs.
        samples = [
            (raw_step(task, commands, runs), *through_api(host, agent, preparation, runs))
            for _ in range(rounds)
        ]
        raw_s, api_s, megabytes = zip(*samples, strict=True)
        api, raw = (runs * len(commands) * task.scene.substeps / statistics.median(s) for s in (api_s, raw_s))
        figures += [
            Figure(f"{name}, {runs:,} runs", api, "steps/s", raw, "plain Batch.step", at_least=target),
            Figure(f"{name}, largest worker", max(megabytes), "MB", at_most=250),
        ]
    return figures


def median_call_ms(agent: Client, revision: str, calls: int) -> float:
    times = []
    for _ in range(calls):
        began = time.perf_counter()
        result_of(agent.call("experiments.read", {"revision": revision}))
        times.append(time.perf_counter() - began)
        time.sleep(0.002)
    return 1000 * statistics.median(times)


def under_load(host: HostProcess, agent: Client, handles: dict[str, str], calls: int) -> list[Figure]:
    other = host.agent(name="other")
    theirs = prepared(other)["preparation"]
    idle_ms = median_call_ms(agent, handles["revision"], calls)
    large = start(agent, handles["preparation"], 100_000)
    time.sleep(2)
    busy_ms = median_call_ms(agent, handles["revision"], calls)
    small_s, _ = through_api(host, other, theirs, 10)
    began = time.perf_counter()
    assert agent.wait(agent.cancel(large.operation_id)).status == "cancelled"
    cancel_ms = 1000 * (time.perf_counter() - began)
    return [
        Figure("Median governed call while a batch runs", busy_ms, "ms", idle_ms, "idle host", at_most=2),
        Figure("10 runs behind another client's 100,000", small_s, "s"),
        Figure("From cancel to `cancelled`", cancel_ms, "ms", at_most=250),
    ]


def measure(quick: bool) -> list[Figure]:
    runs, rounds, (fewer, more) = (512, 1, (256, 1024)) if quick else (2048, 5, (10_000, 100_000))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run([sys.executable, TRAIN, folder / "reach.onnx"], check=True)
        host = stack.enter_context(HostProcess(folder, config='controllers.reach.onnx = "../reach.onnx"'))
        tasks = load_tasks(Workspace.locate(host.root))
        scene = tasks["so101-reach"].scene
        agent = host.agent(runs=10**6, calls=10**5, tasks=list(tasks))
        handles = prepared(agent)
        preparation = handles["preparation"]
        # Taken in turns, so that a change in the machine's load falls on all of them alike.
        cold_s, _ = through_api(host, agent, preparation, runs)
        samples = [
            (
                raw_rollout(scene, runs),
                runs * STEPS / through_api(host, agent, preparation, runs)[0],
                python_loop(scene, runs // 16),
            )
            for _ in range(rounds)
        ]
        raw, api, loop = map(statistics.median, zip(*samples, strict=True))
        loaded = under_load(host, agent, handles, 100 if quick else 500)
        fewer_s, fewer_mb = through_api(host, agent, preparation, fewer)
        more_s, more_mb = through_api(host, agent, preparation, more)
        stepping = against_stepping(host, agent, tasks, runs, rounds)
    name, rollout, few = f"{runs:,} runs through the API", "raw Batch.rollout", f"{fewer:,} runs"
    return [
        *stepping,
        Figure(name, api, "steps/s", raw, rollout, at_least=0.75),
        Figure(
            f"{name}, starting the workers",
            runs * STEPS / cold_s,
            "steps/s",
            raw,
            rollout,
            at_least=None if quick else 0.65,
        ),
        Figure(name, api, "steps/s", loop, "one run at a time in Python", at_least=4),
        Figure(
            f"Time a run, in {more:,}", 1000 * more_s / more, "ms", 1000 * fewer_s / fewer, few, at_most=1.1
        ),
        Figure(f"Largest worker, in {few}", fewer_mb, "MB", at_most=250),
        Figure(f"Largest worker, in {more:,} runs", more_mb, "MB", at_most=250),
        *loaded,
    ]


if __name__ == "__main__":
    main(measure)
