import errno
from base64 import b64decode
from hashlib import sha256
from types import SimpleNamespace

import jsonschema
import pytest

from broker.simulation.collating import Collation
from tests.harness import GOAL
from tests.promise.support import soon, under_way

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def ran(local):
    """Two batches of one experiment, which asks for more precision than the arm has."""
    agent = await local.agent(runs=10)
    handles = await agent.prepared(tolerance_m=0.0001, duration_s=0.5)
    start = {"preparation": handles["preparation"], "seed": 7}
    begun = [await agent.call("simulation.start", start | {"runs": runs}) for runs in (4, 4.0)]
    ended = [await agent.inspect(operation, 60) for operation in begun]
    return SimpleNamespace(agent=agent, handles=handles, start=start, begun=begun, ended=ended)


async def test_a_start_answers_at_once_and_reserves_its_runs(ran):
    assert [(o.status, o.remaining.simulation_runs) for o in ran.begun] == [("running", 6), ("running", 2)]
    denied = await ran.agent.call("simulation.start", ran.start | {"runs": 3})
    assert denied.error.message == "the call needs 3 simulation runs, and 8 of 10 are used"


async def test_the_status_says_that_it_ran_and_the_evidence_whether_the_arm_arrived(ran):
    assert ran.ended[0].status == "succeeded"
    found = await ran.agent.result("evidence.read", ran.ended[0].result)
    assert (found["runs"], found["successes"], found["success_rate"], found["seed"]) == (4, 0, 0, 7)
    assert found["model_digest"]
    assert found["versions"]["mujoco"]


async def test_pages_add_up_to_each_artifact(ran):
    artifacts = (await ran.agent.result("evidence.read", ran.ended[1].result))["artifacts"]
    assert artifacts
    for artifact in artifacts:
        asked = [{"artifact": artifact["artifact"], "page": page} for page in range(artifact["pages"] + 1)]
        pages = [await ran.agent.result("artifacts.read", arguments) for arguments in asked[:-1]]
        data = b"".join(b64decode(page["data"]) for page in pages)
        assert (len(data), sha256(data).hexdigest()) == (artifact["bytes"], artifact["sha256"])
        assert (await ran.agent.call("artifacts.read", asked[-1])).error.code == "unknown_page"


async def test_evidence_is_listed_for_its_experiment_and_out_of_another_grants_reach(local, ran):
    listed = await ran.agent.result("evidence.list", {"experiment": ran.handles["experiment"]})
    assert {row["evidence"] for row in listed["evidence"]} == {o.result["evidence"] for o in ran.ended}
    apart = await local.agent(client_id=ran.agent.client_id)
    assert (await apart.call("evidence.read", ran.ended[0].result)).error.rules == ("record-scope",)


async def test_arguments_and_results_fit_the_published_schemas(local, ran):
    a, b = (operation.result["evidence"] for operation in ran.ended)
    artifact = (await ran.agent.result("evidence.read", {"evidence": a}))["artifacts"][0]["artifact"]
    calls = {
        "tasks.discover": {},
        "experiments.save": GOAL,
        "experiments.list": {},
        "experiments.read": {"experiment": ran.handles["experiment"]},
        "experiments.prepare": {"revision": ran.handles["revision"]},
        "evidence.list": {"experiment": ran.handles["experiment"]},
        "evidence.read": {"evidence": a},
        "evidence.compare": {"a": a, "b": b},
        "artifacts.read": {"artifact": artifact, "page": 0},
    }
    for tool, arguments in calls.items():
        spec = local.registry.tools[tool].spec
        jsonschema.validate(arguments, spec.input_schema)
        jsonschema.validate(await ran.agent.result(tool, arguments), spec.output_schema)


async def test_a_cancelled_batch_keeps_its_artifacts_and_not_its_chunks(local):
    agent = await local.agent(runs=10**5)
    operation = await under_way(local, agent, 10**5)
    folder = local.workspace.evidence / f"{agent.client_id}_{operation.operation_id}"
    assert list(folder.glob("chunks/*"))
    await agent.cancel(operation)
    assert (await agent.inspect(operation, 60)).status == "cancelled"
    await soon(lambda: not (folder / "chunks").exists())
    assert {path.name for path in folder.iterdir()} == {
        "job.json",
        "runs.jsonl",
        "runs.csv",
        "trajectories.csv",
    }


async def test_a_batch_that_is_cancelled_on_a_full_disk_frees_its_chunks(local, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "no space left")

    agent = await local.agent(runs=10**5)
    operation = await under_way(local, agent, 10**5)
    monkeypatch.setattr(Collation, "publish", no_room)
    await agent.cancel(operation)
    assert "cannot be written" in (await agent.inspect(operation, 60)).error.message
    chunks = local.workspace.evidence / f"{agent.client_id}_{operation.operation_id}" / "chunks"
    await soon(lambda: not chunks.exists())
