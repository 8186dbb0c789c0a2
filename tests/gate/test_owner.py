import asyncio
import json
from contextlib import nullcontext
from pathlib import Path
from uuid import uuid4

import pytest
from jsonschema import Draft202012Validator

from broker.config.models import validate
from broker.domain.errors import Refusal
from broker.domain.requests import ReadinessRequest
from broker.domain.tokens import new_token
from tests.harness import GOAL, terms

pytestmark = pytest.mark.anyio


async def listed(local, kind, key, value):
    return next(row for row in (await local.act("list"))[kind] if row[key] == value)


async def test_enrolling_writes_a_private_file_and_grants_nothing(local):
    file = Path(local.new_file())
    client_id = (await local.act("enroll", name="a", credential_file=str(file)))["client_id"]
    assert file.stat().st_mode & 0o777 == 0o600
    assert local.gate.authenticate(json.loads(file.read_text())["token"], "client").id == client_id
    assert (await local.gate.readiness(client_id, ReadinessRequest())).grants == []


@pytest.mark.parametrize("obstacle", ["file", "dangling link", "folder", "no parent"])
async def test_enrolling_never_writes_over_anything_and_then_makes_no_client(local, tmp_path, obstacle):
    path, name = tmp_path / "agent.json", uuid4().hex
    if obstacle == "file":
        path.write_text("mine")
    elif obstacle == "dangling link":
        path.symlink_to(tmp_path / "elsewhere")
    elif obstacle == "folder":
        path.mkdir()
    else:
        path = tmp_path / "missing" / "agent.json"
    before = list(tmp_path.iterdir())
    operation = await local.perform("enroll", {"name": name, "credential_file": str(path)})
    assert (operation.status, operation.error.code) == ("failed", "credential_file")
    assert list(tmp_path.iterdir()) == before
    assert obstacle != "file" or path.read_text() == "mine"
    assert name not in [client["name"] for client in (await local.act("list"))["clients"]]


@pytest.mark.parametrize("action", ["enroll", "delegate", "renew", "revoke", "list", "status", "discover"])
async def test_an_action_happens_once_for_its_uuid_and_has_one_receipt(local, action):
    agent, request_id = await local.agent(), uuid4()
    arguments = {
        "enroll": {"name": "a", "credential_file": local.new_file()},
        "delegate": {"client_id": agent.client_id, "policy": terms()},
        "renew": {"grant_id": agent.grant_id},
        "revoke": {"grant_id": agent.grant_id},
    }.get(action, {})
    first, *again = await asyncio.gather(
        *(local.perform(action, arguments, request_id=request_id) for _ in "123")
    )
    assert first.status == "succeeded"
    assert again == [first, first]
    (receipt,) = (r for r in local.receipts if r.operation_id == str(request_id))
    assert (receipt.kind, receipt.tool, receipt.seq) == ("owner", action, first.receipt.seq)
    assert (await local.act("status", request_id=str(request_id)))["result"] == first.result
    with pytest.raises(Refusal) as caught:
        await local.perform("list", {"limit": 1}, request_id=request_id)
    assert caught.value.code == "request_conflict"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"capabilities": ["experiments.sav"]}, "did you mean `experiments.save`"),
        ({"capabilities": ["experiment.*"]}, "did you mean `experiments.*`"),
        ({"tasks": ["so101-reech"]}, "did you mean `so101-reach`"),
        ({"transmision": True}, "did you mean `transmission`"),
        ({"limits": {"tool_cals": 1}}, "did you mean `tool_calls`"),
        ({"limits": {}}, "`policy.limits.tool_calls` is required"),
        ({"limits": 12}, "`policy.limits` should have named fields"),
        ({"limits": {"tool_calls": -1}}, "`policy.limits.tool_calls`"),
        ({"limits": {"tool_calls": 2**63}}, "`policy.limits.tool_calls`"),
        ({"limits": {"tool_calls": True}}, "`policy.limits.tool_calls`"),
        ({"duration_seconds": "900"}, "without quotes"),
        ({"duration_seconds": 0}, "`policy.duration_seconds`"),
        ({"duration_seconds": 1.5}, "`policy.duration_seconds`"),
        ({"duration_seconds": None}, "`policy.duration_seconds`"),
        ({"transmission": "no"}, "`policy.transmission`"),
        ({"resources": ["exp_1234"]}, "`resources`"),
        ({"on_behalf_of": "nobody"}, "`on_behalf_of`"),
        ({"on_behalf_of": new_token()}, "holds a broker token"),
    ],
)
async def test_faulty_terms_are_refused_by_name_and_leave_the_uuid_unused(local, change, said):
    client_id, request_id = await local.enroll(), uuid4()
    count = len(local.receipts)
    with pytest.raises(Refusal) as caught:
        await local.perform(
            "delegate", {"client_id": client_id, "policy": terms() | change}, request_id=request_id
        )
    assert said in str(caught.value)
    assert len(local.receipts) == count
    mended = await local.perform(
        "delegate", {"client_id": client_id, "policy": terms()}, request_id=request_id
    )
    assert mended.status == "succeeded"


async def test_what_a_grant_leaves_out_is_zero_or_empty_and_patterns_are_expanded(local):
    policy = {"capabilities": ["tasks.*"], "duration_seconds": 60.0, "limits": {"tool_calls": 3.0}}
    made = await local.act("delegate", client_id=(await local.enroll()).upper(), policy=policy)
    grant = await listed(local, "grants", "grant_id", made["grant_id"])
    assert grant["capabilities"] == ["tasks.discover"]
    assert grant["limits"] == {"tool_calls": 3, "transmission_bytes": 0, "simulation_runs": 0}
    assert (grant["transmission"], grant["tasks"], grant["resources"], grant["delegates"]) == (
        False,
        [],
        [],
        [],
    )


async def test_renewing_gives_a_fresh_budget_and_keeps_the_records_of_every_earlier_grant(local):
    first = agent = await local.agent(calls=1, duration_seconds=60)
    saved = await agent.result("experiments.save", GOAL)
    for _ in range(2):
        await local.pass_time(61)
        agent = agent.under((await local.act("renew", grant_id=agent.grant_id))["grant_id"])
        read = await agent.result("experiments.read", {"revision": saved["revision"]})
        assert read["experiment"] == saved["experiment"]
    assert "revoked" in (await first.call("tasks.discover")).error.rules
    assert (await local.perform("renew", {"grant_id": first.grant_id})).error.code == "revoked"


async def test_renewals_do_not_make_a_grant_grow_and_lose_no_record(local):
    first = agent = await local.agent()
    saved = await agent.result("experiments.save", GOAL)
    revisions = [saved["revision"]]
    for _ in range(3):
        agent = agent.under((await local.act("renew", grant_id=agent.grant_id))["grant_id"])
        update = {"experiment": saved["experiment"], "expected_revision": revisions[-1]}
        revisions.append((await agent.result("experiments.save", GOAL | update))["revision"])
    assert local.store.grants.get(agent.grant_id).resources == (f"grant:{first.grant_id}",)
    for revision in revisions:
        assert (await agent.result("experiments.read", {"revision": revision}))["revision"] == revision


async def test_revoking_a_client_needs_its_revision_and_ends_its_token_and_grants(local):
    file = Path(local.new_file())
    client_id = (await local.act("enroll", name="a", credential_file=str(file)))["client_id"]
    agent = await local.agent(client_id=client_id)
    stale = await local.perform("revoke", {"client_id": client_id, "expected_revision": 7})
    assert stale.error.code == "stale_revision"
    assert (await agent.call("tasks.discover")).status == "succeeded"

    revision = (await listed(local, "clients", "client_id", client_id))["revision"]
    ended = await local.act("revoke", client_id=client_id, expected_revision=revision)
    assert ended == {"revoked_grants": [agent.grant_id]}
    with pytest.raises(Refusal, match="credential"):
        local.gate.authenticate(json.loads(file.read_text())["token"], "client")
    assert (
        await local.perform("delegate", {"client_id": client_id, "policy": terms()})
    ).error.code == "revoked"


async def test_the_owner_reads_a_result_that_its_client_no_longer_can(local):
    agent = await local.agent()
    operation = await agent.call("experiments.save", GOAL)
    await local.act("revoke", grant_id=agent.grant_id)
    seen = await local.act("inspect", client_id=agent.client_id, operation_id=operation.operation_id)
    assert seen["result"] == operation.result


async def test_a_person_has_none_of_the_owners_actions(local):
    await local.add_person("pat")
    with pytest.raises(Refusal, match="no action `list` for this credential"):
        await local.perform("list", person="pat")


ID = str(uuid4())


@pytest.mark.parametrize(
    ("action", "arguments", "fits"),
    [
        ("revoke", {}, False),
        ("revoke", {"grant_id": ID, "client_id": None}, True),
        ("revoke", {"grant_id": ID, "expected_revision": 1}, False),
        ("revoke", {"client_id": ID}, False),
        ("revoke", {"client_id": ID, "expected_revision": 1.0}, True),
        ("remove_person", {"name": " "}, False),
        ("remove_person", {"name": " a "}, True),
        ("enroll", {"name": "a", "credential_file": "a.json"}, False),
        ("enroll", {"name": "a", "credential_file": "/a\0"}, False),
        ("enroll", {"name": "a", "credential_file": "/a.json"}, True),
    ],
)
async def test_an_actions_schema_says_what_the_host_accepts(local, action, arguments, fits):
    model = local.host.actions.known[action].arguments
    assert Draft202012Validator(model.model_json_schema()).is_valid(arguments) == fits
    with nullcontext() if fits else pytest.raises(Refusal):
        validate(model, arguments)


async def test_an_unknown_person_is_not_found_like_an_unknown_client(local):
    with pytest.raises(Refusal) as caught:
        await local.perform("remove_person", {"name": "nobody"})
    assert caught.value.http_status == 404
