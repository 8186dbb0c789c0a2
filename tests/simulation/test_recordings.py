"""`broker simulation import`, and playing what it writes."""

import json
import math

import duckdb
import numpy as np
import pytest
from click.testing import CliRunner

from broker.cli.bodies import parse_arguments
from broker.cli.main import main
from tests.harness import local_host
from tests.simulation.support import EXACT, outcome, tasks

JOINTS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
HEADER = ",".join(["time_s", *(f"{joint}_deg" for joint in JOINTS)])
CSV = f"{HEADER}\n0,0,-30,30,30,0,10\n0.5,22.5,-30,30,30,0,10\n"


@pytest.fixture
def imported(tmp_path):
    def invoke(source, *flags):
        if isinstance(source, str | bytes):
            (tmp_path / "episode.csv").write_bytes(source if isinstance(source, bytes) else source.encode())
            source = tmp_path / "episode.csv"
        words = ["simulation", "import", source, *flags, "--root", tmp_path]
        done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        return done.stderr if done.exit_code else done.stdout and json.loads(done.stdout)

    return invoke


def data_set(folder, names):
    """Two episodes of 60 s in one file, as LeRobot 3.0 writes them. The pan swings by 20 units."""
    (folder / "data/chunk-000").mkdir(parents=True)
    (folder / "meta").mkdir()
    (folder / "meta/info.json").write_text(json.dumps({"fps": 30, "features": {"action": {"names": names}}}))
    duckdb.sql("""
        SELECT [50, 0, 30, 30, -30, 20 * sin(frame / 30) * episode]::FLOAT[] AS action,
            action AS "observation.state", {'bytes': 'x'::BLOB} AS "observation.images.top",
            (frame / 30)::FLOAT AS timestamp, frame AS frame_index, episode AS episode_index
        FROM range(1801) f(frame), range(2) e(episode) ORDER BY hash(frame)
    """).write_parquet(str(folder / "data/chunk-000/file-000.parquet"))
    return folder


def waypoints(experiment):
    return np.array([[each["time_s"], *each["qpos"]] for each in experiment["controller"]["joint_waypoints"]])


@pytest.mark.anyio
async def test_a_minute_of_a_data_set_plays_and_its_tracking_error_is_evidence(imported, tmp_path):
    source = data_set(tmp_path / "so101 [1]", [f"{joint}.pos" for joint in reversed(JOINTS)])
    assert "give --episode, from 0 to 1" in imported(source)
    assert "give --units, one of: degrees, lerobot-degrees, lerobot-percent" in imported(
        source, "--episode", 1
    )
    imported(source, "--episode", 1, "--units", "lerobot-degrees", "-o", tmp_path / "episode.json")
    experiment = parse_arguments(f"@{tmp_path / 'episode.json'}")
    assert len(waypoints(experiment)) == 1801
    assert waypoints(experiment)[30] == pytest.approx(
        [1, *np.radians([20 * math.sin(1), -30, 30, 30, 0, 45])], abs=1e-5
    )
    async with local_host(tmp_path / "host") as local:
        agent = await local.agent()
        start = {"preparation": (await agent.prepared(**experiment))["preparation"], "runs": 1, "seed": 1}
        evidence = await agent.result(
            "evidence.read", await agent.result("simulation.start", start, wait_s=60)
        )
    assert evidence["successes"] == 1
    assert 0.002 < evidence["tracking_error_rad"]["max"] < 0.02  # A calibration error of up to 1°.


def test_percent_spans_each_joints_range_and_unnamed_joints_are_asked_for(imported, tmp_path):
    file = next(data_set(tmp_path, None).rglob("*.parquet"))
    flags = "--episode", 0, "--units", "lerobot-percent", "--start", 1, "--end", 2
    assert "joint order is ambiguous" in imported(file, *flags)
    rows = waypoints(imported(file, *flags, "--joints", "6,5,4,3,2,1"))
    assert rows[-1] == pytest.approx(
        [1, 0, -0.3 * 1.7453, 0.3 * 1.69, 0.3 * 1.6581, 0, math.pi / 4], abs=1e-4
    )
    assert "one of: action, observation.state" in imported(file, *flags, "--feature", "state")


def test_the_tracking_error_is_the_distance_from_the_waypoints(imported):
    experiment = imported(CSV) | {"randomization": EXACT, "command_delay_s": 0.1}
    done = outcome(1, **experiment)
    wanted = np.interp(done.time_s, [0, 0.5], [0, math.pi / 8])
    assert done.runs[0].start_qpos == experiment["start_qpos"] != tasks()["so101-reach"].scene.start.tolist()
    assert done.runs[0].tracking_error_rad[0] == pytest.approx(
        np.sqrt(np.mean((done.qpos[1:, 0, 0] - wanted[1:]) ** 2)), rel=1e-4
    )
    assert done.runs[0].tracking_error_rad[0] > 0.03
    assert done.runs[0].success


@pytest.mark.parametrize(
    ("between", "obstacles", "touches"),
    [
        ("0,-30,30,30,0,10", [], False),
        ("0,70,0,30,0,10", [], True),
        ("0,-30,30,30,0,10", [{"center": {"x": 0.17, "y": 0.03, "z": 0.02}}], True),
    ],
)
def test_an_arm_may_lie_folded_where_it_starts_and_touch_nothing_else(imported, between, obstacles, touches):
    folded = "0,-99,96,69,0,-8"
    experiment = imported(f"{HEADER}\n0,{folded}\n1,{between}\n2,{folded}\n")
    assert (outcome(1, obstacles=obstacles, **experiment).runs[0].failure == "contact") == touches


@pytest.mark.parametrize(
    ("saved", "flags"),
    [
        ("\ufeff" + CSV.replace("\n", "\r\n") + ",,,,,,\r\n\r\n", []),
        (CSV.replace(",", ";").replace(".", ","), []),
        (CSV.replace(",", "\t"), []),
        (CSV.replace(",", "\t").replace(".", ","), []),
        ("sep=;\nArm log;;;;;;\nRate:;2 Hz\n\n" + CSV.replace(",", ";"), []),
        ("# " + CSV, []),
        (CSV.replace("time_s", "Time (s)").replace("_deg", " [deg]").replace("_", " "), []),
        (CSV.replace(",", ", ").replace("_deg", " (degrees)").replace("gripper", "Gripper"), []),
        (CSV.removeprefix(HEADER), ["--joints", "2,3,4,5,6,7", "--fps", 2, "--units", "degrees"]),
    ],
)
def test_a_csv_as_people_save_it_gives_the_same(imported, saved, flags):
    assert imported(saved, *flags) == imported(CSV)
    assert waypoints(imported(CSV))[1, :2] == pytest.approx([0.5, math.pi / 8])


@pytest.mark.parametrize(
    ("saved", "flags", "words"),
    [
        (CSV.replace("_deg", ""), [], "units are ambiguous"),
        (CSV.replace("22.5", ""), [], "`shoulder_pan_deg` is `` at frame 1"),
        (CSV.replace("22.5", "nan"), [], "not a number"),
        (CSV.replace("0.5", "0"), [], "does not increase at frame 1"),
        (CSV.replace("0.5", "500"), [], "--start and --end"),
        (CSV.replace("22.5", "120"), [], "--clip"),
        (CSV.replace("time_s", "when"), [], "give --fps"),
        (CSV + "1,2\n", [], "frame 2 has 2 values for 7 columns"),
        (CSV.encode("utf-16"), [], "not UTF-8"),
        (HEADER, [], "no frames"),
        (CSV, ["--episode", 3], "no column `episode_index`"),
        (CSV.replace("gripper_deg", "gripper_rad"), ["--units", "degrees"], "some in radians"),
        ("0,1\n" + CSV.removeprefix(HEADER), [], "frame 1 has 7 values for 2 columns"),
        (CSV, ["--task", "so101-pick-place"], "give --goal"),
        (CSV, ["--start", 9], "0 frames"),
    ],
)
def test_what_is_wrong_or_open_is_named(imported, saved, flags, words):
    assert words in imported(saved, *flags)
