"""Evidence of one's own robot and controller, from the record alone."""

import json
import shutil

import av
import duckdb
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from broker.cli.main import main
from broker.client import result_of
from broker.simulation import renderers
from broker.simulation.tasks import MODELS
from tests.harness import HostProcess, prepared
from tests.simulation.support import needs_renderer, network

CONFIG = """
simulation.workers = 1
controllers.net.onnx = "../net.onnx"
controllers.banned.onnx = "../net.onnx"
[tasks.own]
mjcf = "../models/so101_push.xml"
tip_site = "fingertips"
joints = ["shoulder_pan", "shoulder_lift"]
object = "cube"
"""
RULES = """@id("banned") forbid (principal, action == Action::"experiments.save", resource)
when { context.input.controller has learned && context.input.controller.learned == "banned" };"""


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Three batches, the first erased; a snapshot and a mirror. The files that they ran on are gone."""
    folder = tmp_path_factory.mktemp("own")
    shutil.copytree(MODELS, folder / "models")
    onnx.save(network(np.full((20, 2), -0.1), "Tanh"), folder / "net.onnx")
    fields = {"task": "own", "goal": {"x": 0.25, "y": 0, "z": 0.02}, "tolerance_m": 1, "duration_s": 0.4}
    with HostProcess(folder, config=CONFIG, rules=RULES) as host:
        agent = host.agent(tasks=["own"])
        host.denied = agent.call("experiments.save", fields | {"controller": {"learned": "banned"}})
        erased = {
            "preparation": prepared(agent, name="Zebulon", **fields)["preparation"],
            "runs": 1,
            "seed": 1,
        }
        host.erased = agent.call("simulation.start", erased, wait=True).operation_id
        assert (
            run(
                "audit", "erase", "--match", "zebulon", "--reason", "asked", "-y", "--root", host.root
            ).exit_code
            == 0
        )
        start = {
            "preparation": prepared(agent, controller={"learned": "net"}, **fields)["preparation"],
            "runs": 2,
        }
        for seed in (1, 2):
            result_of(operation := agent.call("simulation.start", start | {"seed": seed}, wait=True))
        host.operation = operation.operation_id
        assert run("audit", "mirror", folder / "mirror.duckdb", "--root", host.root).exit_code == 0
    assert run("audit", "export", folder / "snapshot.duckdb", "--root", host.root).exit_code == 0
    shutil.rmtree(folder / "models")
    (folder / "net.onnx").unlink()
    return host


def test_a_rule_reads_the_controllers_name(ran):
    assert ran.denied.error.rules == ("banned",)


@pytest.mark.parametrize("name", ["snapshot.duckdb", "mirror.duckdb"])
def test_a_copy_of_the_record_holds_each_file_once_and_replays_by_itself(ran, name, tmp_path):
    with duckdb.connect(ran.folder / name, read_only=True) as copy:
        assert copy.execute("SELECT count(*) FROM simulation_models").fetchall() == [(2,)]
    done = run(
        "simulation",
        "replay",
        ran.operation,
        "--run",
        1,
        "--json",
        "--file",
        ran.folder / name,
        "--root",
        tmp_path,
    )
    assert json.loads(done.stdout)["match"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("SELECT 1", "erified"),
        (
            "UPDATE simulation_models SET document = replace(document, 'fingertips', 'gripperframe')",
            "was changed",
        ),
        (
            """UPDATE simulation_models SET document = replace(document, '"onnx":"', '"onnx":"AAAA')""",
            "was changed",
        ),
        ("DELETE FROM simulation_models", "is missing"),
        ("INSERT INTO simulation_models VALUES ('a', 1, '{}')", "is named by no receipt"),
    ],
)
def test_verify_covers_them(ran, tmp_path, change, words):
    with duckdb.connect(copy := shutil.copy(ran.folder / "snapshot.duckdb", tmp_path)) as connection:
        connection.execute(change)
    done = run("audit", "verify", "--file", copy, "--root", ran.root)
    assert (words in done.output, done.exit_code == 0) == (True, change == "SELECT 1"), done.output
    replayed = run("simulation", "replay", ran.operation, "--run", 1, "--file", copy, "--root", tmp_path)
    assert ("is missing or changed" in replayed.stderr) == (words in ("was changed", "is missing"))


def test_an_erased_experiment_is_not_taken_for_damage(ran):
    assert "was erased" in run("simulation", "replay", ran.erased, "--root", ran.root).stderr


@needs_renderer
@pytest.mark.long
def test_a_run_is_filmed(ran, tmp_path):
    for name in ("run.gif", "run.mp4"):
        done = run(
            "simulation", "video", ran.operation, "--run", 1, "-o", tmp_path / name, "--root", ran.root
        )
        assert done.exit_code == 0, done.output
    with av.open(tmp_path / "run.mp4") as film:
        first, *_, last = (
            frame.to_ndarray(format="rgb24")[40:].astype(int) for frame in film.decode(video=0)
        )
    assert (abs(first - last).max(axis=2) > 60).mean() > 0.01  # Below the caption, the arm has moved.
    with Image.open(tmp_path / "run.gif") as film:
        assert (film.n_frames, film.info["duration"]) == (11, 40)


def test_without_a_renderer_it_says_what_to_install(ran, tmp_path, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(renderers, "find_library", lambda _: None)
    done = run("simulation", "video", ran.operation, "-o", tmp_path / "run.gif", "--root", ran.root)
    assert "libosmesa6" in done.stderr
    assert not list(tmp_path.iterdir())
