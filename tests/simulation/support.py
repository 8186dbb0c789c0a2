import asyncio
import os
import pkgutil
from ctypes.util import find_library
from functools import cache

import msgspec
import numpy as np
import pytest

from broker.simulation.experiment import SCORING, Experiment, Job, Sweep
from broker.simulation.replay import replay_runs
from broker.simulation.tasks import builtin_tasks

tasks = cache(builtin_tasks)
GOAL = {"x": 0.25, "y": 0.1, "z": 0.15}
EXACT = dict.fromkeys(("start_rad", "mass", "friction", "damping", "encoder_offset_rad", "object_start_m"), 0)


needs_renderer = pytest.mark.skipif(
    os.environ.get("CI") != "true" and not find_library("OSMesa"), reason="OSMesa is missing"
)


@pytest.fixture(autouse=True)
def loaded_here(monkeypatch):
    """Spares each load the start of a process."""
    monkeypatch.setattr(
        "broker.simulation.tasks.call_once", lambda name, *given: pkgutil.resolve_name(name)(None, *given)
    )


def network(weights, then="Identity", runs="runs", **attributes):
    """An ONNX model: the observation times `weights`, and then one operator."""
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node(then, ["h"], ["y"], **attributes),
    ]
    x, y = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [runs, n])]
        for name, n in zip("xy", weights.shape, strict=True)
    )
    graph = helper.make_graph(nodes, "net", x, y, [numpy_helper.from_array(np.float32(weights), "w")])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])


def experiment(**fields):
    return msgspec.convert({"task": "so101-reach", "goal": GOAL} | fields, Experiment)


def job(runs, seed=7, sweep=None, robot=None, scoring=SCORING, **fields):
    wanted = experiment(**fields)
    task = robot or tasks()[wanted.task]
    network = task.network(wanted)
    swept = sweep and msgspec.convert(sweep, Sweep)
    return Job(wanted, runs, seed, task.model_digest, swept, scoring, network and network.digest)


def outcome(runs=4, robot=None, **fields):
    wanted = job(runs, robot=robot, **fields)
    return replay_runs(robot or tasks()[wanted.experiment.task], wanted, range(runs))


def start(runner, wanted, folder, client="a", progress=lambda _: None, stop=None, **options):
    task = tasks()[wanted.experiment.task]
    stop = stop or asyncio.Event()
    return asyncio.create_task(
        runner.run(task, wanted, folder, client=client, progress=progress, stop=stop, **options)
    )
