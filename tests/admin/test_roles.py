from uuid import uuid4

import pytest

from broker.admin.role_rules import SHIPPED_ROLES, RoleRules, role_actions
from broker.admin.role_tests import run_tests
from broker.client import result_of
from broker.domain.actors import Actor
from broker.domain.errors import Forbidden, Refusal
from broker.domain.tokens import new_token, token_digest
from broker.state.teams import Identity
from tests.harness import local_host, terms

pytestmark = pytest.mark.anyio

CONFIG = """
[roles]
reviewer = ["security"]
[bounds]
refusal_burst = 60
[tools."evidence.read"]
labels = ["reaches-workspace"]
"""
TASKS = ["tasks.discover"]


@pytest.fixture
async def team(tmp_path):
    async with local_host(tmp_path, config=CONFIG) as local:
        await local.add_person("olga", roles=["operator"])
        await local.add_person("rita", groups=["security"])
        await local.add_person("ada", email="ada@example.com", groups=["finance"])
        yield local


async def refused(local, person, action, **arguments):
    with pytest.raises(Forbidden) as caught:
        await local.perform(action, arguments, person=person)
    return caught.value.rules


def own_token():
    return {"token_sha256": token_digest(new_token()).hex()}


async def add_rules(local, text):
    local.workspace.roles.mkdir(exist_ok=True)
    (local.workspace.roles / "own.cedar").write_text(text)
    return await local.perform("reload_roles")


def test_the_shipped_tests_pass_and_fail_without_any_one_rule(monkeypatch):
    shipped = RoleRules({})
    assert [result for result in run_tests(shipped, SHIPPED_ROLES) if result[1]] == []
    for rule in shipped.rules:
        others = [other for other in shipped.rules if other is not rule]
        monkeypatch.setattr("broker.admin.role_rules.parse_files", lambda _, kept=others: (kept, []))
        assert any(failures for _, failures in run_tests(RoleRules({}), SHIPPED_ROLES)), rule.id


async def test_a_role_reaches_its_actions_and_the_receipts_name_the_person(team):
    enrolled = result_of(await team.perform("enroll", {"name": "a", **own_token()}, person="olga"))
    grant = {"client_id": enrolled["client_id"], "policy": terms(TASKS, on_behalf_of="OLGA")}
    result_of(await team.perform("delegate", grant, person="olga"))
    assert (team.receipts[-1].tool, team.receipts[-1].detail.by) == ("delegate", "person:olga")
    result_of(await team.perform("reload_policy", person="rita"))
    assert {receipt.detail.by for receipt in team.receipts[-2:]} == {"person:rita"}
    assert result_of(await team.perform("diff_reload", person="rita"))["changes"] == []
    assert await refused(team, "olga", "diff_reload") == ("no-role",)

    assert await refused(team, "rita", "delegate", **grant) == ("no-role",)
    assert await refused(team, "ada", "delegate", nonsense=1) == ("no-role",)
    await team.host.views.durable()
    last = team.receipts[-1]
    assert (last.status, last.rules, last.detail.by) == ("denied", ("no-role",), "person:ada")


async def test_no_rule_gives_away_an_action_that_the_schema_leaves_out(team):
    result_of(await add_rules(team, '@id("all") permit (principal, action, resource);'))
    known = team.host.actions.known
    owners = {name for name, action in known.items() if not action.for_people} - role_actions()
    assert {"set_roles", "reload_roles", "reissue_credential", "review_upstream", "accept_upstream"} <= owners
    for name in owners:
        assert await refused(team, "olga", name) == ("owner-only",)
    link = {"link_sha256": "0" * 64, "person": "rita"}
    team.host.actions.add([team.host.sign_ins.action("http://127.0.0.1", None)])
    assert (await team.perform("open_workbench", link, person="olga")).error.code == "not_yours"


async def test_whoever_manages_people_raises_nobody(team):
    rule = '@id("desk") permit (principal in Role::"operator", action in Action::"manage_people", resource);'
    result_of(await add_rules(team, rule))
    result_of(await team.perform("add_person", {"name": "new", **own_token()}, person="olga"))
    for action, arguments in [
        ("add_person", {"name": "twin", "roles": ["reviewer"], **own_token()}),
        ("add_person", {"name": "twin", "groups": ["security"], **own_token()}),
        ("set_groups", {"name": "new", "groups": [" security "]}),
        ("set_groups", {"name": "ada", "groups": ["finance", "approvers"]}),
        ("set_groups", {"name": "RITA", "groups": []}),
        ("remove_person", {"name": "rita"}),
    ]:
        assert await refused(team, "olga", action, **arguments) == ("promotion",)
    with team.store.database:
        team.store.identities.save(Identity("key", "https://login.example.com", "gone#123456", None))
    assert await refused(team, "olga", "add_person", name="gone#123456", **own_token()) == (
        "anothers-credential",
    )
    result_of(await team.perform("set_groups", {"name": "ada", "groups": []}, person="olga"))


async def test_an_operator_gains_nothing_by_a_grant(team):
    client_id = await team.enroll()
    for policy, rule in [
        (terms(TASKS, on_behalf_of="rita"), "acts-for-another"),
        (terms(TASKS, on_behalf_of="ada@example.com"), "acts-for-another"),
        (terms(["evidence.*"]), "reaches-workspace"),
    ]:
        assert await refused(team, "olga", "delegate", client_id=client_id, policy=policy) == (rule,)
        grant = {"grant_id": (await team.act("delegate", client_id=client_id, policy=policy))["grant_id"]}
        assert await refused(team, "olga", "renew", **grant) == (rule,)
        result_of(await team.perform("revoke", grant, person="olga"))


async def test_stopping_a_call_does_not_show_its_result(team):
    agent = await team.agent(TASKS, on_behalf_of="ada")
    target = {"client_id": agent.client_id, "operation_id": (await agent.call(TASKS[0])).operation_id}
    assert (await team.act("stop", **target))["result"]
    assert result_of(await team.perform("stop", target, person="olga"))["result"] is None


async def test_an_operator_writes_no_file_on_the_host_and_takes_over_no_credential(team):
    file = team.workspace.roles.with_suffix(".json")
    assert await refused(team, "olga", "enroll", name="a", credential_file=str(file)) == ("host-file",)
    assert not file.exists()

    request_id, token = uuid4(), new_token()
    digest = {"token_sha256": token_digest(token).hex()}
    owners = result_of(await team.perform("enroll", {"name": "a", **digest}, request_id=request_id))
    hers = await team.perform("enroll", {"name": "a", **own_token()}, person="olga", request_id=request_id)
    assert result_of(hers)["client_id"] != owners["client_id"]
    assert (await team.perform("enroll", {"name": "b", **digest}, person="olga")).error.code == "token_taken"
    assert team.store.credentials.holder(token) == Actor("client", owners["client_id"])
    with pytest.raises(Refusal, match="operation"):
        await team.perform("status", {"request_id": str(request_id)}, person="rita")


async def test_a_lost_role_ends_at_once_even_for_a_repeated_request(team):
    request_id = uuid4()
    for person, action, arguments in [
        ("olga", "set_roles", {"roles": []}),
        ("rita", "set_groups", {"groups": []}),
    ]:
        result_of(await team.perform("list", person=person, request_id=request_id))
        await team.act(action, name=person, **arguments)
        with pytest.raises(Forbidden):
            await team.perform("list", person=person, request_id=request_id)


async def test_a_role_does_not_pass_to_the_next_holder_of_a_name(team):
    await team.act("remove_person", name="olga")
    await team.add_person("olga")
    assert await refused(team, "olga", "list") == ("no-role",)


async def test_refusals_cannot_fill_the_record(team):
    before, codes = team.recorder.committed, []
    for _ in range(70):
        with pytest.raises(Refusal) as caught:
            await team.perform("enroll", {"name": "x" * 100_000}, person="ada")
        codes.append(caught.value.code)
    await team.host.views.durable()
    assert codes == ["forbidden"] * 60 + ["rate_limited"] * 10
    assert team.recorder.committed == before + 60
    assert "xxx" not in str(team.receipts[-1])


async def test_no_rule_or_fault_locks_the_owner_out(tmp_path):
    async with local_host(tmp_path) as local:
        await local.add_person("olga", roles=["operator"])
        result_of(await add_rules(local, '@id("none") forbid (principal, action, resource);'))
        assert await refused(local, "olga", "list") == ("none",)
        faulty = await add_rules(
            local, '@id("mine") permit (principal, action == Action::"set_roles", resource);'
        )
        assert "roles/own.cedar:1" in faulty.error.message
        assert await refused(local, "olga", "list") == ("none",)
    async with local_host(tmp_path) as local:
        assert "roles/own.cedar" in (await local.act("status"))["roles"]["problem"]
        assert await refused(local, "olga", "list") == ("policy-error",)
        result_of(await local.perform("list_sessions", person="olga"))
        result_of(await add_rules(local, ""))
        result_of(await local.perform("list", person="olga"))


async def test_without_roles_a_refusal_is_as_it_always_was(tmp_path):
    async with local_host(tmp_path) as local:
        await local.add_person("pat")
        before = local.recorder.committed
        with pytest.raises(Refusal, match="no action `list` for this credential") as caught:
            await local.perform("list", person="pat")
        await local.host.views.durable()
        assert (caught.value.http_status, local.recorder.committed) == (400, before)
