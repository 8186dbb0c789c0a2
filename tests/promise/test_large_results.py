import json
from hashlib import sha256

import duckdb
import pandas as pd
import pytest

from broker.client import BrokerError, result_of
from tests.harness import prepared
from tests.promise.hosts import ForkedHost, command
from tests.promise.support import ONE_WORKER

RUNS = 32


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    with ForkedHost(tmp_path_factory.mktemp("large"), config=ONE_WORKER) as host:
        agent = host.agent(size=10**8)
        arguments = {"preparation": prepared(agent)["preparation"], "runs": RUNS, "seed": 1}
        evidence = result_of(agent.call("simulation.start", arguments, wait=True))
        artifacts = result_of(agent.call("evidence.read", evidence))["artifacts"]
        yield host, agent, {artifact["name"]: artifact for artifact in artifacts}


def test_the_client_and_the_cli_save_artifacts_that_pandas_and_duckdb_open(simulated, tmp_path):
    host, agent, artifacts = simulated
    for name, artifact in artifacts.items():
        saved = agent.fetch(artifact["artifact"], tmp_path / name)
        assert sha256(saved.read_bytes()).hexdigest() == artifact["sha256"]
        assert pd.read_csv(saved).shape == duckdb.read_csv(saved).shape
    assert list(pd.read_csv(tmp_path / "runs.csv")["run_index"]) == list(range(RUNS))

    handle, copy = artifacts["trajectories.csv"]["artifact"], tmp_path / "copy.csv"
    done = command("fetch", handle, "-o", copy, "--credential", agent.credential, "--root", host.root)
    assert done.exit_code == 0, done.output
    assert copy.read_bytes() == (tmp_path / "trajectories.csv").read_bytes()


def test_pages_count_toward_the_byte_limit_and_a_fetch_past_it_saves_nothing(simulated, tmp_path):
    host, agent, artifacts = simulated
    artifact = artifacts["trajectories.csv"]
    assert artifact["pages"] > 1
    before = agent.call("tasks.discover").remaining.transmission_bytes
    page = agent.call("artifacts.read", {"artifact": artifact["artifact"], "page": 0})
    size = len(json.dumps(page.result, separators=(",", ":")))
    assert page.remaining.transmission_bytes == before - size

    reader = host.agent(resources=[f"grant:{agent.grant_id}"], size=size + 20_000)
    (experiment,) = result_of(reader.call("experiments.list"))["experiments"]
    (listed,) = result_of(reader.call("evidence.list", {"experiment": experiment["experiment"]}))["evidence"]
    own = result_of(reader.call("evidence.read", {"evidence": listed["evidence"]}))["artifacts"]
    with pytest.raises(BrokerError, match="does not fit"):
        reader.fetch(max(own, key=lambda file: file["bytes"])["artifact"], tmp_path / "part.csv")
    assert list(tmp_path.iterdir()) == []


def test_artifacts_are_private(simulated):
    host, _, artifacts = simulated
    arguments = {"artifact": artifacts["runs.csv"]["artifact"], "page": 0}
    assert host.agent().call("artifacts.read", arguments).error.code == "unknown_handle"
    assert {path.stat().st_mode & 0o077 for path in host.workspace.evidence.rglob("*")} == {0}


def test_an_artifact_that_changed_on_disk_is_not_saved(simulated, tmp_path):
    host, agent, artifacts = simulated
    (file,) = host.workspace.evidence.glob("*/runs.csv")
    original = file.read_bytes()
    file.write_bytes(original.replace(b"0", b"1", 1))
    try:
        with pytest.raises(BrokerError, match="does not match its digest"):
            agent.fetch(artifacts["runs.csv"]["artifact"], tmp_path / "runs.csv")
    finally:
        file.write_bytes(original)
    assert list(tmp_path.iterdir()) == []
