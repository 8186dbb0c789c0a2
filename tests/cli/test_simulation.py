import io
import json
import math

import mujoco
import pandas as pd
import pytest
from click.testing import CliRunner

from broker.cli.main import main
from broker.client import result_of
from broker.simulation import conditions
from tests.harness import HostProcess, eventually, prepared

SWEEP = {"gain": [0.02, 0.3], "payload_kg": [0, 0.1]}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A stopped host's record of a sweep, and of a cancelled operation."""
    with HostProcess(tmp_path_factory.mktemp("host")) as host:
        agent = host.agent(runs=10**6)
        start = {"preparation": prepared(agent, duration_s=0.8)["preparation"], "runs": 12, "seed": 2**63 - 1}
        swept = agent.call("simulation.start", start | {"sweep": SWEEP}, wait=True)
        host.evidence = result_of(agent.call("evidence.read", result_of(swept)))
        start = {"preparation": prepared(agent, duration_s=0.1)["preparation"], "runs": 500_000, "seed": 1}
        long = agent.call("simulation.start", start)
        eventually(lambda: (progress := agent.inspect(long.operation_id).progress) and progress.done)
        assert agent.wait(agent.cancel(long.operation_id)).status == "cancelled"
    host.swept, host.cancelled = swept.operation_id, long.operation_id
    return host


@pytest.fixture
def simulation(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        words = ["simulation", *map(str, arguments), "--root", str(recorded.root)]
        return CliRunner().invoke(main, words, catch_exceptions=False)

    return invoke


def test_an_operation_replays_to_the_digest_that_the_agent_saw(recorded, simulation):
    done = simulation("replay", recorded.swept.upper())
    assert done.exit_code == 0
    assert recorded.evidence["digest"] in done.stdout


def test_a_cancelled_operation_replays_the_runs_that_finished(recorded, simulation):
    report = json.loads(simulation("replay", recorded.cancelled, "--json").stdout)
    assert report["match"]
    assert 0 < report["runs"] < 500_000


def test_a_mismatch_names_the_other_mujoco(recorded, simulation, monkeypatch):
    assert simulation("replay", recorded.swept, "--run", 5).exit_code == 0
    version = mujoco.__version__
    monkeypatch.setattr(mujoco, "__version__", "9.9.9")
    monkeypatch.setattr(conditions, "PLACES", 5)
    done = simulation("replay", recorded.swept, "--run", 5)
    assert done.exit_code == 1
    assert f"MuJoCo {version}, and this is 9.9.9" in done.stdout


@pytest.mark.parametrize(("kind", "words"), [("error", "tolerance"), ("path", "side"), ("map", "payload_kg")])
def test_plots_are_written(recorded, simulation, tmp_path, kind, words):
    assert simulation("plot", recorded.swept, "--kind", kind, "-o", "plot.svg").exit_code == 0
    assert words in (tmp_path / "plot.svg").read_text()


def test_a_trajectory_exports_as_csv(recorded, simulation):
    worst = recorded.evidence["worst"][0]
    table = pd.read_csv(io.StringIO(simulation("export", recorded.swept, "--run", worst["run_index"]).stdout))
    assert len(table) == 41
    assert math.isclose(table.error_m.iloc[-1], worst["final_error_m"], abs_tol=1e-6)


def test_mistakes_are_named(recorded, simulation):
    assert "its runs are: 0 to 11" in simulation("replay", recorded.swept, "--run", 12).stderr
    assert "no operation" in simulation("replay", "nothing").stderr
    assert "needs a sweep" in simulation("plot", recorded.cancelled, "--kind", "map", "-o", "a.png").stderr
    assert ".svg or .png" in simulation("plot", recorded.swept, "-o", "a.gif").stderr
