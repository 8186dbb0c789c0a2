import asyncio
import hashlib
import shutil

import msgspec
import pytest

from broker.config import Config
from broker.domain.errors import SetupError
from broker.host.catalog import load_tasks
from broker.simulation.experiment import SimulationError
from broker.simulation.tasks import own_task
from broker.workspace import Workspace
from tests.simulation.support import experiment, job, loaded_here, outcome

__all__ = ["loaded_here"]

# A SCARA with a slide, a geared servo, a mesh, degrees, and a first link that rests on its base.
SCARA = """<mujoco><compiler meshdir="parts"/><option integrator="implicitfast"/>
<asset><mesh name="tool" file="tool.obj" scale="0.02 0.02 0.02"/></asset>
<default><joint damping="2" armature="0.05"/><geom type="capsule" size="0.015"/></default>
<worldbody><geom type="cylinder" size="0.04 0.1428" pos="0 0 0.1428" condim="1"/>
<body pos="0 0 0.3"><joint name="a" range="-120 120"/><geom fromto="0 0 0 0.25 0 0" condim="1"/>
<body pos="0.25 0 0"><joint name="b" range="-150 150"/><geom fromto="0 0 0 0.2 0 0"/>
<body pos="0.2 0 0"><joint name="c" type="slide" range="-0.2 0"/><geom type="mesh" mesh="tool"/>
<site name="tip"/></body></body></body></worldbody><include file="../common/servos.xml"/></mujoco>"""
SERVOS = """<mujoco><actuator><position joint="c" kp="300"/><position joint="a" kp="60" dampratio="1"/>
<position joint="b" kp="20" gear="2"/></actuator></mujoco>"""
TOOL = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
STIFF = """<mujoco><worldbody><body><joint name="a" axis="0 1 0"/><site name="tip" pos="0.2 0 0"/>
<geom size="0.01" pos="0.2 0 0" mass="0.01"/></body></worldbody>
<actuator><position joint="a" kp="2000"/></actuator></mujoco>"""


@pytest.fixture
def scara(tmp_path):
    files = {"arm/scara.xml": SCARA, "common/servos.xml": SERVOS, "arm/parts/tool.obj": TOOL}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    given = {
        "mjcf": tmp_path / "arm/scara.xml",
        "tip_site": "tip",
        "joints": list("abc"),
        "start": [0, 1, -0.05],
    }
    return lambda **changes: own_task("scara", **given | changes)


def test_another_arm_reaches_from_the_files_as_they_were_loaded(scara, tmp_path):
    task = scara()
    shutil.rmtree(tmp_path)
    fields = {"goal": {"x": 0.25, "y": 0.25, "z": 0.18}, "tolerance_m": 0.015, "controller": {"gain": 0.05}}
    task.prepare(experiment(**fields))
    runs = outcome(robot=task, duration_s=3, **fields).runs
    assert [(run.failure, len(run.final_qpos)) for run in runs] == [(None, 3)] * 4
    with pytest.raises(SimulationError, match="out of reach"):
        task.prepare(experiment(goal={"x": 0.25, "y": 0.25, "z": 0.4}))


@pytest.mark.parametrize("name", ["arm/scara.xml", "common/servos.xml", "arm/parts/tool.obj"])
def test_the_pin_covers_every_file(scara, tmp_path, name):
    before = scara(sha256=scara().model_digest.upper())
    (tmp_path / name).write_text((tmp_path / name).read_text() + "\n")
    with pytest.raises(SimulationError, match=scara().model_digest):
        scara(sha256=before.model_digest)
    with pytest.raises(SimulationError, match="has changed"):
        scara().check(job(1, robot=before))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tip_site": "top"}, "no site `top`"),
        ({"joints": ["z"]}, "no joint `z`"),
        ({"start": [9, 0, 0]}, "range"),
    ],
)
def test_a_mistake_in_the_task_is_named(scara, tmp_path, changes, words):
    given = {"mjcf": "arm/scara.xml", "tip_site": "tip", "joints": list("abc")} | changes
    with pytest.raises(SetupError, match=f"broker.toml: the task `scara`: .*{words}") as raised:
        load_tasks(Workspace(tmp_path), Config(tasks={"scara": given}))
    assert raised.value.message.count("`scara`") == 1


@pytest.mark.parametrize(
    "text", ["", "<mujoco><oops", STIFF.replace("position", "motor").replace(' kp="2000"', "")]
)
def test_an_unusable_model_is_refused(tmp_path, text):
    (tmp_path / "arm.xml").write_text(text)
    with pytest.raises(SimulationError):
        own_task("arm", tmp_path / "arm.xml", "tip", ["a"])


def test_a_file_saved_with_a_bom_and_crlf_loads(tmp_path):
    (tmp_path / "arm.xml").write_text(STIFF, encoding="utf-8-sig", newline="\r\n")
    assert own_task("arm", tmp_path / "arm.xml", "tip", ["a"]).describe().start_tip.x == 0.2


def test_a_task_loads_in_a_worker_even_from_within_an_event_loop(scara, monkeypatch):
    async def load():
        return scara()

    here = scara()
    monkeypatch.undo()
    there = asyncio.run(load())
    assert (there.robot, there.arm) == (here.robot, here.scene.arm)
    with pytest.raises(SimulationError, match="the model has no site `top`"):
        scara(tip_site="top")


def test_a_run_that_diverges_fails_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "arm.xml").write_text(STIFF)
    task = own_task(
        "arm", tmp_path / "arm.xml", "tip", ["a"], sha256=hashlib.sha256(STIFF.encode()).hexdigest()
    )
    # The servo is too stiff for the time step unless a payload slows it.
    light, heavy = outcome(2, robot=task, sweep={"payload_kg": [0, 5]}, duration_s=0.4).runs
    assert (light.failure, light.final_error_m, light.final_qpos) == ("unstable", None, None)
    assert heavy.failure == "missed"
    assert msgspec.json.decode(msgspec.json.encode(light), type=type(light)) == light
    assert [path.name for path in tmp_path.iterdir()] == ["arm.xml"]
