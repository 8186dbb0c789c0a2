"""Push, pick-and-place and an object of one's own, and what each counts as success."""

import copy
import hashlib
import math
import sys

import msgspec
import mujoco
import numpy as np
import pytest

from broker.admin.consent import usual_tasks
from broker.simulation import tables
from broker.simulation.conditions import Conditions
from broker.simulation.experiment import SimulationError
from broker.simulation.replay import replay_runs
from broker.simulation.scoring import score
from broker.simulation.tasks import MODELS, own_task
from tests.simulation.support import EXACT, experiment, job, loaded_here, outcome, tasks

__all__ = ["loaded_here"]

PICK = {"task": "so101-pick-place", "goal": {"x": 0.2, "y": 0.1, "z": 0.02}, "duration_s": 2.5}


@pytest.fixture(scope="module")
def placed():
    return outcome(1, randomization=EXACT, **PICK)


def played(commands, **fields):
    """Open loop, in the scene of pick-and-place."""
    waypoints = [{"time_s": 0.02 * (i + 1), "qpos": qpos} for i, qpos in enumerate(commands.tolist())]
    start = [joint.start for joint in tasks()[PICK["task"]].arm.joints]
    fields = {
        "randomization": EXACT,
        "start_qpos": start,
        "controller": {"joint_waypoints": waypoints},
    } | fields
    return outcome(1, **PICK | fields)


def highest(placed):
    """The commands up to the top of the carry."""
    return placed.log.command[: placed.log.pose[:, 2, 0].argmax(), :, 0]


def test_the_baseline_carries_the_cube_to_goals_all_over_the_table():
    done = outcome(
        16, sweep={"goal_x": [0.16, 0.2, 0.24, 0.28], "goal_y": [-0.15, -0.03, 0.08, 0.15]}, **PICK
    )
    assert sum(run.success for run in done.runs) >= 15
    assert all(math.dist(run.final_object, run.goal) < 0.01 for run in done.runs if run.success)
    assert (done.log.pose[:, 2].max(axis=0) > 0.025).all()
    assert replay_runs(tasks()[PICK["task"]], job(16, **PICK), [5]).runs == outcome(7, **PICK).runs[5:6]


def test_a_failure_names_its_stage(placed):
    commands, carried = placed.log.command[:-1, :, 0], highest(placed)
    opened, shut = commands.copy(), commands.copy()
    opened[:, 5] = 0.9
    put_down = np.flatnonzero(placed.log.held[:, 0] & ~placed.log.supported[:, 0]).max()
    stages = {
        None: played(commands),
        "not_grasped": played(opened[:10]),
        "dropped": played(np.vstack([carried, opened[len(carried) - 1]]), goal={"x": 0.3, "y": 0, "z": 0}),
        "not_released": played(shut[: min(put_down, shut[:, 5].argmin() + 1)]),
        "missed": played(commands, goal={"x": 0.2, "y": 0.13, "z": 0}),
    }
    assert {stage: done.runs[0].failure for stage, done in stages.items()} == {
        stage: stage for stage in stages
    }


def edit(series, place, value):
    return lambda log: getattr(log, series).__setitem__(place, value)


def shift(place, metres):
    return lambda log: np.add.at(log.pose, place, metres)


@pytest.mark.parametrize(
    ("change", "failure"),
    [
        pytest.param(edit("held", -13, True), "not_released", id="brushed while the goal is held"),
        pytest.param(edit("held", -14, True), None, id="let go just in time"),
        pytest.param(edit("supported", -13, False), "missed", id="bounces"),
        pytest.param(edit("supported", -14, False), None, id="fell onto the goal"),
        pytest.param(shift((-10, 1), 0.0015), "missed", id="slides within the tolerance"),
        pytest.param(shift((-10, 1), 0.0005), None, id="creeps"),
        pytest.param(shift((slice(-14, None), 2), 0.04), "missed", id="rests on something above the goal"),
    ],
)
def test_a_placed_cube_rests_untouched_through_the_whole_hold(placed, change, failure):
    scene, wanted = tasks()[PICK["task"]].scene, job(1, randomization=EXACT, **PICK)
    change(log := copy.deepcopy(placed.log))
    assert score(scene, wanted, Conditions(scene, wanted, [0]), log).runs[0].failure == failure


def test_a_cube_that_touches_an_obstacle_fails_though_the_arm_does_not():
    box = {"center": {"x": 0.264, "y": 0, "z": 0.005}, "size": {"x": 0.05, "y": 0.05, "z": 0.01}}
    fields = PICK | {"duration_s": 0.1, "randomization": EXACT, "obstacles": [box]}
    runs = outcome(2, sweep={"object_x": [0.22, 0.21]}, **fields).runs
    assert [run.failure for run in runs] == ["contact", "not_grasped"]


@pytest.mark.parametrize("tolerance_m", [0.01, 0.2])
def test_push_does_not_count_a_cube_that_is_held_above_its_goal(placed, tolerance_m):
    lifted = np.vstack([carried := highest(placed), carried[-1] + [0, -0.4, 0, 0.4, 0, 0]])
    x, y, z = played(lifted).runs[0].final_object
    assert z > 0.06
    fields = {"task": "so101-push", "goal": {"x": x, "y": y, "z": 0.02}, "tolerance_m": tolerance_m}
    assert played(lifted, scoring=1, **fields).runs[0].success
    assert played(lifted, **fields).runs[0].failure == "missed"


@pytest.mark.skipif(
    (mujoco.__version__, sys.platform) != ("4.2.0", "linux"),
    reason="the digests are of MuJoCo 4.2.0 on Linux",
)
@pytest.mark.parametrize(
    ("fields", "digest"),
    [
        ({"task": "so101-push", "goal": {"x": 0.27, "y": 0.04, "z": 0}, "duration_s": 4}, "14dff012517e536e"),
        (
            {"controller": {"joint_waypoints": [{"time_s": 1, "qpos": [0, 1.2, 0, 0.5, 0, 0]}]}},
            "7b39557651156acc",
        ),
    ],
)
def test_the_first_scoring_gives_the_bytes_that_0_1_0_gave(fields, digest):
    lines = msgspec.json.Encoder().encode_lines(outcome(4, seed=1, scoring=1, **fields).runs)
    assert hashlib.sha256(lines).hexdigest().startswith(digest)


def test_a_job_of_a_later_release_is_refused():
    with pytest.raises(SimulationError, match="newer release"):
        outcome(1, scoring=99)


def test_a_trajectory_has_commands_velocities_and_the_objects_orientation(placed):
    table = dict(zip(tables.trajectory_columns(6), placed.trajectory(0).T, strict=True))
    assert table["command_0"][-1] == pytest.approx(table["qpos_0"][-1], abs=0.002)
    assert table["qvel_0"].sum() * 0.02 == pytest.approx(table["qpos_0"][-1], rel=0.2)
    # The cube turns with the arm that carries it, and the arm's pan is clockwise.
    assert 2 * math.atan2(table["object_qz"][-1], table["object_qw"][-1]) == pytest.approx(
        -table["qpos_0"][-1], abs=0.1
    )


def test_a_sweep_sets_each_randomized_quantity_and_the_servos_gain():
    axes = {
        "mass_scale": [2],
        "friction_scale": [0.5],
        "damping_scale": [3],
        "object_x": [0.3],
        "object_y": [0.1],
    }
    fields = PICK | {"duration_s": 0.1, "randomization": EXACT}
    still, scattered = outcome(2, sweep=axes | {"start_rad": [0, 0.1]}, **fields).runs
    assert (still.mass_scale, still.friction_scale, still.damping_scale) == (2, 0.5, 3)
    assert still.object_start == [0.3, 0.1, 0.02]
    assert scattered.start_qpos != still.start_qpos == tasks()[PICK["task"]].scene.start.tolist()

    holding = {"joint_waypoints": [{"time_s": 0, "qpos": [0, -0.5, 0.5, 0.5, 0, 0.3]}]}
    sweep = {"servo_gain_scale": [1, 0.01, 0.005]}
    sag = [
        run.tracking_error_rad[2]
        for run in outcome(3, sweep=sweep, controller=holding, randomization=EXACT).runs
    ]
    assert sag[0] < 0.001 < sag[1] == pytest.approx(sag[2] / 2, rel=0.25)


@pytest.fixture
def own(tmp_path):
    """A puck on a platform, in place of the cube."""
    (tmp_path / "scene.xml").write_text(f"""<mujoco><include file="{MODELS / "so101.xml"}"/><worldbody>
        <geom type="box" size="0.07 0.15 0.005" pos="0.26 0 0.005" friction="0.4"/><body name="fixed"/>
        <body name="puck" pos="0.25 -0.02 0.03"><freejoint/>
        <geom type="box" size="0.024 0.024 0.02" mass="0.05" friction="0.4" priority="1"/></body>
        </worldbody></mujoco>""")
    joints, start = zip(
        *((joint.name, joint.start) for joint in tasks()["so101-push"].arm.joints), strict=True
    )
    return lambda **given: own_task("own", tmp_path / "scene.xml", "fingertips", joints, start, **given)


@pytest.mark.parametrize(("released", "kind"), [(False, "push"), (True, "pick-place")])
def test_an_object_of_ones_own_is_pushed_recorded_and_judged(own, released, kind):
    task = own(object="puck", released=released)
    fields = {"goal": {"x": 0.29, "y": -0.02, "z": 0.01}, "duration_s": 4, "randomization": EXACT}
    task.prepare(experiment(**fields))
    (run,) = outcome(1, robot=task, **fields).runs
    assert (task.describe().kind, run.failure, run.object_start) == (kind, None, [0.25, -0.02, 0.03])
    assert run.final_object == pytest.approx([0.29, -0.02, 0.03], abs=0.01)
    assert not outcome(1, robot=task, **fields | {"goal": {"x": 0.29, "y": -0.02, "z": 0.1}}).runs[0].success


@pytest.mark.parametrize(("name", "words"), [("puk", "has no body `puk`"), ("fixed", "cannot be moved")])
def test_an_object_must_be_a_free_body(own, name, words):
    with pytest.raises(SimulationError, match=words):
        own(object=name)


def test_a_command_that_names_no_task_grants_those_of_0_1_0():
    assert usual_tasks([*tasks(), "own"]) == ["so101-reach", "so101-push", "own"]
