import json
import math
import re

import msgspec
import mujoco
import numpy as np
import pytest

from broker.simulation import plots
from broker.simulation.experiment import SimulationError, Sweep
from broker.simulation.replay import replay_runs
from broker.simulation.results import Cell, Failures
from tests.simulation.support import EXACT, GOAL, experiment, job, outcome, tasks

BOX = {"center": {"x": 0.3, "y": 0, "z": 0.06}, "size": {"x": 0.06, "y": 0.02, "z": 0.12}}


def true_tip(qpos):
    model = tasks()["so101-reach"].scene.model
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_forward(model, data)
    jacobian = np.zeros((3, 6))
    mujoco.mj_jacSite(model, data, jacobian, None, model.site("gripperframe").id)
    return data.site("gripperframe").xpos.copy(), jacobian


@pytest.mark.parametrize(
    ("qpos", "tip"),
    [
        ([0, 0, 0, 0, 0, 0], [0.391361, -0.000979, 0.246345]),
        ([0, -0.5, 0.5, 0.5, 0, 0], [0.320214, -0.000979, 0.168185]),
        ([-0.8, 0.4, -0.6, 0.9, 1.2, 0.5], [0.279376, 0.263018, 0.14259]),
    ],
)
def test_the_model_and_the_controllers_kinematics_give_menageries_tip(qpos, tip):
    ours, jacobian = tasks()["so101-reach"].scene.chain.locate(np.array(qpos, float)[:, None])
    assert true_tip(qpos)[0] == pytest.approx(tip, abs=1e-6)
    assert ours[:, 0] == pytest.approx(tip, abs=1e-6)
    assert jacobian[:, :4, 0] == pytest.approx(true_tip(qpos)[1][:, :4])


@pytest.mark.parametrize("name", ["so101-reach", "so101-push", "so101-pick-place"])
def test_a_shipped_arm_is_what_mujoco_makes_of_its_model(name):
    def rounded(arm):
        return json.loads(msgspec.json.encode(arm), parse_float=lambda digits: round(float(digits), 9))

    task = tasks()[name]
    assert rounded(task.arm) == rounded(task.scene.arm), "run `python -m scripts.measure_arms`"


def test_a_run_reports_the_tip_as_it_truly_is():
    for run in outcome().runs:
        assert run.success
        assert run.final_tip == pytest.approx(true_tip(run.final_qpos)[0], abs=1e-8)
        assert run.final_error_m == pytest.approx(math.dist(run.final_tip, run.goal), abs=1e-8)


def test_the_final_error_comes_from_calibration():
    assert outcome(1, randomization=EXACT).runs[0].final_error_m < 1e-4
    assert {run.failure for run in outcome(randomization={"encoder_offset_rad": 0.2}).runs} == {"missed"}


@pytest.mark.parametrize("task", ["so101-reach", "so101-push"])
def test_a_run_is_the_same_alone_or_among_others_in_any_order(task):
    wanted = job(6, task=task, duration_s=1, command_delay_s=0.02, randomization={"command_delay_s": 0.02})
    together = replay_runs(tasks()[task], wanted, range(6)).runs
    assert replay_runs(tasks()[task], wanted, [4]).runs == [together[4]]
    assert replay_runs(tasks()[task], wanted, [5, 0]).runs == [together[5], together[0]]


def test_a_payload_adds_its_weight_to_the_holding_torque():
    light, heavy = outcome(2, randomization=EXACT, sweep={"payload_kg": [0, 0.2]}).runs
    lever_m = abs(true_tip(heavy.final_qpos)[1][2]).max()
    assert heavy.hold_torque_nm - light.hold_torque_nm == pytest.approx(0.2 * 9.81 * lever_m, rel=0.03)


def test_nothing_moves_until_a_delayed_command_arrives():
    pan = outcome(1, randomization=EXACT, command_delay_s=0.1).qpos[:, 0, 0]
    assert abs(pan[5]) < 1e-4 < abs(pan[6])


def test_joint_waypoints_are_reached_on_time():
    waypoints = [{"time_s": 1, "qpos": [0.5, -0.5, 0.5, 0.5, 1, 0.3]}]
    qpos = outcome(1, randomization=EXACT, controller={"joint_waypoints": waypoints}).qpos[..., 0]
    assert qpos[25, 0] == pytest.approx(0.25, abs=0.02)
    assert qpos[-1] == pytest.approx(waypoints[0]["qpos"], abs=0.005)


@pytest.mark.parametrize(("height", "failure"), [(0.08, "contact"), (0.22, None)])
def test_a_path_clears_a_box_only_if_it_goes_over(height, failure):
    places = [(0.28, 0.12, 0.18), (0.28, 0.12, height), (0.28, -0.12, height), (0.28, -0.12, 0.08)]
    path = [
        {"time_s": 0.6 * (i + 1), "position": dict(zip("xyz", p, strict=True))} for i, p in enumerate(places)
    ]
    fields = {"controller": {"cartesian_waypoints": path}, "goal": path[-1]["position"], "duration_s": 3}
    (run,) = outcome(1, obstacles=[BOX], randomization=EXACT, **fields).runs
    assert run.failure == failure
    assert (run.first_contact_s is None) if run.success else (1.2 < run.first_contact_s < 1.8)


def test_the_baseline_pushes_the_cube_to_its_goal():
    (run,) = outcome(1, task="so101-push", goal={"x": 0.27, "y": 0.04, "z": 0.02}, randomization=EXACT).runs
    assert run.success
    assert (
        math.dist(run.final_object[:2], (0.27, 0.04)) < 0.01 < math.dist(run.object_start[:2], (0.27, 0.04))
    )


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"goal": GOAL | {"x": 5}}, "unreachable_goal", "out of reach"),
        ({"goal": {"x": 0.52, "y": 0, "z": 0.15}}, "unreachable_goal", "out of reach"),
        ({"goal": GOAL | {"z": -0.05}}, "unreachable_goal", "below the ground"),
        ({"obstacles": [{"center": GOAL}]}, "unreachable_goal", r"inside `obstacles\[0\]`"),
        ({"task": "so101-push"}, "unreachable_goal", "off the table"),
        (
            {"controller": {"joint_waypoints": [{"time_s": 1, "qpos": [3] * 6}]}},
            "invalid_experiment",
            "shoulder_pan",
        ),
        ({"controller": {"joint_waypoints": [{"time_s": 1, "qpos": [0]}]}}, "invalid_experiment", "6 joints"),
        (
            {"controller": {"joint_waypoints": [{"time_s": 9, "qpos": [0] * 6}]}},
            "invalid_experiment",
            "run ends",
        ),
    ],
)
def test_prepare_names_what_is_wrong(fields, code, words):
    wanted = experiment(**fields)
    with pytest.raises(SimulationError, match=words) as raised:
        tasks()[wanted.task].prepare(wanted)
    assert raised.value.code == code


def test_prepare_accepts_every_point_that_the_tip_can_be_at():
    task, random = tasks()["so101-reach"], np.random.default_rng(1)
    poses = [[*random.uniform(task.scene.low, task.scene.high)[:4], 0, 0] for _ in range(150)]
    for tip in (tip for pose in poses if (tip := true_tip(pose)[0])[2] > 0):
        task.prepare(experiment(goal=dict(zip("xyz", tip.tolist(), strict=True))))


@pytest.mark.parametrize(
    "fields", [{"tolerance_m": math.nan}, {"payload_kg": math.inf}, {"xml": "<mujoco/>"}]
)
def test_an_experiment_holds_only_bounded_numbers(fields):
    with pytest.raises(msgspec.ValidationError):
        experiment(**fields)


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"gain": [0.1, 0.2], "payload_kg": [0, 1, 2]}, "cannot cover"),
        ({"gain": [0.1, 0.1]}, "twice"),
        ({"goal_x": list(range(21)), "goal_y": list(range(20))}, "limit is 400"),
    ],
)
def test_a_sweep_must_fit(sweep, words):
    with pytest.raises(SimulationError, match=words):
        tasks()["so101-reach"].check(job(4, sweep=sweep))


def test_simulated_seconds_round_up_without_float_error():
    assert [job(runs, duration_s=0.1).simulated_seconds for runs in (30, 31)] == [3, 4]


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_agents_name_stays_text_in_a_plot():
    from xml.etree import ElementTree

    fields = {"name": "$\\bad{$ --><script>\x00日本", "obstacles": [BOX], "duration_s": 0.2}
    image = plots.arm_path(job(1, **fields), tasks()["so101-reach"].scene, outcome(1, **fields))
    assert not [element for element in ElementTree.fromstring(image).iter() if "script" in element.tag]


def test_a_success_map_rounds_neither_a_failure_nor_a_success_away():
    successes = {0.1: 0, 0.2: 2, 0.3: 498, 0.4: 500}
    unused = {"success_rate": None, "success_interval": None, "median_error_m": None, "failures": Failures()}
    cells = [
        Cell(cell=index, swept={"gain": gain}, runs=500, successes=count, **unused)
        for index, (gain, count) in enumerate(successes.items())
    ]
    swept = msgspec.structs.replace(job(2000), sweep=Sweep(gain=list(successes)))
    labels = re.findall(r"<!-- (\S+%) -->", plots.success_map(swept, cells).decode())
    assert labels == ["0%", "&lt;1%", "&gt;99%", "100%"]
