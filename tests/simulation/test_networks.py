import asyncio
import hashlib
import re

import msgspec
import numpy as np
import onnx
import pytest

from broker.config import Config
from broker.domain.errors import SetupError
from broker.host.catalog import load_tasks
from broker.simulation.experiment import SimulationError
from broker.simulation.replay import replay_runs
from broker.simulation.runner import Runner
from broker.workspace import Workspace
from tests.simulation.support import EXACT, experiment, job, loaded_here, network, outcome
from tests.upstream.test_examples import follow_readme

__all__ = ["loaded_here"]

LEARNED = {"controller": {"learned": "net"}, "duration_s": 0.2}


@pytest.fixture
def load(tmp_path):
    def loaded(model, task="so101-reach", **table):
        if model:
            onnx.save(model, tmp_path / "net.onnx")
        config = Config(controllers={"net": {"onnx": "net.onnx", **table}})
        return load_tasks(Workspace.locate(tmp_path), config)[task]

    return loaded


def test_the_observation_is_as_documented(load):
    """Each network hands six of its inputs back as its action, scaled to stay within the joints' ranges."""
    fields = LEARNED | {
        "task": "so101-push",
        "goal": {"x": 0.27, "y": 0.04, "z": 0.02},
        "randomization": EXACT,
    }
    for first in range(0, 32, 6):
        weights = np.eye(32, 6, -first) / 100
        done = outcome(1, robot=load(network(weights), "so101-push"), **fields)
        qpos, command, tip, pose = (
            s[..., 0] for s in (done.qpos, done.log.command, done.log.tip, done.log.pose)
        )
        observed = [
            *qpos[3],
            *(qpos[3] - qpos[2]) / 0.02,
            *command[2],
            *tip[3],
            0.27,
            0.04,
            0.02,
            0.06,
            *pose[3],
        ]
        assert command[3] == pytest.approx(observed @ weights, abs=1e-7)


def test_a_nan_fails_its_run_alone(load):
    weights = np.zeros((25, 6))
    weights[22, 0] = 1  # The pan is the square root of the goal's y.
    task, sweep = load(network(weights, "Sqrt")), {"goal_y": [0.1, -0.1, 0.2]}
    runs = outcome(3, robot=task, sweep=sweep, **LEARNED).runs
    assert [(run.failure, run.final_qpos is None) for run in runs] == [
        ("missed", False),
        ("invalid_action", True),
        ("missed", False),
    ]
    assert replay_runs(task, job(3, robot=task, sweep=sweep, **LEARNED), [2]).runs == runs[2:]


@pytest.mark.anyio
async def test_workers_give_the_bytes_of_any_other_chunking(load, tmp_path):
    task = load(network(np.random.default_rng(0).normal(size=(25, 6)), "Tanh"))
    wanted, runner = job(37, robot=task, **LEARNED), Runner(1)
    try:
        evidence = await runner.run(
            task, wanted, tmp_path / "job", client="a", progress=int, stop=asyncio.Event()
        )
    finally:
        await runner.close()
    runs = [
        run for span in (range(1), range(1, 4), range(4, 37)) for run in replay_runs(task, wanted, span).runs
    ]
    assert hashlib.sha256(msgspec.json.Encoder().encode_lines(runs)).hexdigest() == evidence.digest
    assert evidence.controller_digest == hashlib.sha256((tmp_path / "net.onnx").read_bytes()).hexdigest()
    assert "onnxruntime" in evidence.versions


@pytest.mark.parametrize(
    ("model", "table", "words"),
    [
        (network(np.zeros((24, 6))), {}, "24 inputs and 6 outputs, and fits no task"),
        (network(np.zeros((25, 6)), runs=1), {}, r"needs one input .* and has .*\[1, 25\]"),
        (network(np.ones((25, 6)), "Softmax", axis=0), {}, "depends on the other runs"),
        (network(np.zeros((25, 6)), "RandomNormalLike"), {}, "is random"),
        (network(np.zeros((25, 6)), "Unheard"), {}, "cannot load it"),
        (network(np.zeros((25, 6))), {"sha256": "0" * 64}, "but the file's is"),
        (None, {}, "cannot read"),
    ],
)
def test_a_controller_that_cannot_work_stops_the_host(load, model, table, words):
    with pytest.raises(SetupError, match=words):
        load(model, **table)


def test_weights_in_another_file_would_escape_the_digest_and_are_refused(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(np.ones((25, 6))), "net.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.raises(SetupError) as refused:
        load(None)
    assert "weights inside" in refused.value.hint


def test_an_experiment_is_held_to_a_controller_that_fits_and_has_not_changed(load):
    task = load(network(np.zeros((25, 6))))
    assert (task.describe().controllers, load(None, "so101-push").describe().controllers) == (["net"], [])
    with pytest.raises(SimulationError, match="has 25 inputs") as misfit:
        load(None, "so101-push").prepare(experiment(**LEARNED))
    assert "32 inputs (qpos 6," in misfit.value.hint
    with pytest.raises(SimulationError, match="no learned controller `other`"):
        task.prepare(experiment(controller={"learned": "other"}))
    with pytest.raises(SimulationError, match="`net` has changed"):
        load(network(np.ones((25, 6)))).check(job(1, robot=task, **LEARNED))


def test_the_example_trains_a_controller_that_rivals_the_baseline(tmp_path):
    rates = dict(
        re.findall(r"(baseline|learned): (\d+)% of 96", follow_readme("learned-controller", tmp_path))
    )
    assert min(map(int, (rates["baseline"], rates["learned"]))) >= 90
