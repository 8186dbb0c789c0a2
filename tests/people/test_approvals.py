import asyncio
from uuid import uuid4

import pytest

from broker.domain.actors import Actor
from broker.domain.errors import SetupError
from broker.domain.requests import OwnerRequest
from broker.domain.times import from_text
from tests.people.support import QUESTION, RULES, TOOLS, Stage, answer, inbox, receipts_of, refused, signed

pytestmark = pytest.mark.anyio

DAY_S = 24 * 3600


async def test_the_approver_sees_who_asks_for_whom_the_arguments_the_rule_and_the_budget(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada", calls=7)
    waiting = await agent.call("shop.refund", {"amount": 42})
    assert (waiting.status, waiting.remaining.tool_calls) == ("pending_approval", 7)
    assert waiting.operation_id not in host.ran
    [item] = await inbox(host, "ada")
    assert (item.client_name, item.user.id, item.arguments) == ("agent", "ada", {"amount": 42})
    assert ([rule.id for rule in item.rules], item.remaining.tool_calls) == (["band-elevated"], 7)
    assert await inbox(host, "bo") == []
    assert await inbox(host) == [item]


async def test_an_approval_wakes_the_agent_runs_once_and_names_who_decided(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada", calls=7)
    waiting = await agent.call("shop.refund", {"amount": 42})
    watcher = asyncio.create_task(agent.inspect(waiting, 60))
    await asyncio.sleep(0.01)
    await host.resolve(agent, waiting, person="ada")
    assert (await asyncio.wait_for(watcher, 10)).status != "pending_approval"
    done = await agent.inspect(waiting, 10)
    assert (done.result, done.remaining.tool_calls) == ({"amount": 42}, 6)
    assert host.ran.count(waiting.operation_id) == 1
    trail = [(r.kind, r.decision, r.detail and r.detail.by) for r in receipts_of(host, waiting)]
    assert trail == [
        ("call", "pending", None),
        ("approval", None, "person:ada"),
        ("call", "allow", None),
        ("outcome", None, None),
    ]


async def test_racing_approvers_run_the_call_once(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada")
    waiting = await agent.call("shop.close")
    replies = await asyncio.gather(*(host.resolve(agent, waiting, person=who) for who in ["ada", None] * 3))
    assert sorted(reply.error.code if reply.error else "ok" for reply in replies) == ["not_waiting"] * 5 + [
        "ok"
    ]
    assert (await agent.inspect(waiting, 10)).status == "succeeded"
    assert host.ran.count(waiting.operation_id) == 1


async def test_only_the_person_acted_for_or_the_owner_approves_a_band(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada")
    waiting = await agent.call("shop.close")
    assert (await host.resolve(agent, waiting, person="bo")).error.code == "not_yours"
    assert (await host.resolve(agent, waiting, "deny", person="bo")).error.code == "not_yours"
    assert (await answer(host, agent, waiting, "ada", text="yes")).error.code == "not_a_question"
    assert (await agent.inspect(waiting)).status == "pending_approval"


async def test_a_question_is_no_way_to_approve(host):
    agent = await host.agent(TOOLS)
    asked = await agent.call("people.ask_question", QUESTION)
    assert (await host.resolve(agent, asked)).error.code == "not_an_approval"


async def test_each_rule_needs_its_own_approver_and_nobody_approves_for_themselves(host):
    agent = await host.agent(TOOLS, on_behalf_of="cy")
    waiting = await agent.call("shop.refund", {"amount": 500})
    assert set(waiting.waiting.rules) == {"band-elevated", "large-refund"}
    await host.resolve(agent, waiting, person="cy")
    assert (await agent.inspect(waiting)).waiting.rules == ("large-refund",)
    assert (await host.resolve(agent, waiting, person="cy")).error.code == "not_yours"
    await host.resolve(agent, waiting, person="bo")
    assert (await agent.inspect(waiting, 10)).result == {"amount": 500}


async def test_an_elevated_approval_extends_to_that_tool_grant_and_user_only(host):
    agent = await host.agent(TOOLS)
    as_ada = {"user_context": signed(agent, "ada")}
    await host.resolve(agent, await agent.call("shop.refund", **as_ada), person="ada", extend=True)
    assert await agent.result("shop.refund", {"amount": 99}, **as_ada) == {"amount": 99}
    assert (await agent.call("shop.refund", {"amount": 500}, **as_ada)).waiting.rules == ("large-refund",)
    other_grant = await host.agent(TOOLS, client_id=agent.client_id)
    others = [
        await agent.call("shop.refund", user_context=signed(agent, "bo")),
        await agent.call("shop.close", **as_ada),
        await other_grant.call("shop.refund", **as_ada),
    ]
    assert [operation.status for operation in others] == ["pending_approval"] * 3


@pytest.mark.parametrize("tool", ["shop.refund", "shop.close"])
async def test_a_plain_approval_is_of_one_call(host, tool):
    agent = await host.agent(TOOLS)
    first = await agent.call(tool)
    await host.resolve(agent, first)
    second = await agent.call(tool)
    assert second.status == "pending_approval"
    assert second.operation_id != first.operation_id


async def test_a_critical_approval_is_never_extended(host):
    agent = await host.agent(TOOLS)
    waiting = await agent.call("shop.close")
    assert (await host.resolve(agent, waiting, extend=True)).error.code == "not_extendable"
    assert (await agent.inspect(waiting)).status == "pending_approval"


async def test_the_same_call_under_a_new_uuid_is_that_operation_then_and_ever_after(host):
    agent, second_id = await host.agent(TOOLS), uuid4()
    first = await agent.call("shop.close", {"amount": 10})
    assert (await agent.call("shop.close", {}, request_id=second_id)).operation_id == first.operation_id
    assert len(await inbox(host)) == 1
    assert (await agent.call("shop.close", {"amount": 11})).operation_id != first.operation_id
    await host.resolve(agent, first)
    await agent.inspect(first, 10)
    again = await agent.call("shop.close", {}, request_id=second_id)
    assert (again.operation_id, again.status) == (first.operation_id, "succeeded")
    with refused("request_conflict"):
        await agent.call("shop.close", {"amount": 12}, request_id=second_id)


async def test_a_denial_carries_the_reason_and_answers_the_same_call_for_a_stated_time(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada", calls=5, size=1000, duration_seconds=DAY_S)
    waiting = await agent.call("shop.close")
    await host.resolve(agent, waiting, "deny", person="ada", reason="zu früh")
    denied = await agent.call("shop.close")
    assert (denied.operation_id, denied.status, denied.error.code) == (
        waiting.operation_id,
        "denied",
        "denied",
    )
    assert denied.error.message == "`ada` denied this call: zu früh"
    assert host.clock.after(3600) in denied.error.hint
    assert (denied.remaining.tool_calls, denied.remaining.transmission_bytes) == (5, 1000 - 8)
    assert await inbox(host) == []
    [receipt] = [r for r in receipts_of(host, waiting) if r.kind == "approval"]
    assert (receipt.detail.by, receipt.detail.reason) == ("person:ada", "zu früh")
    await host.pass_time(3601)
    await agent.presence()
    assert (await agent.call("shop.close")).status == "pending_approval"


@pytest.mark.parametrize("terms", [{"transmission": False}, {"size": 3}])
async def test_a_reason_that_the_grant_cannot_carry_is_withheld_and_the_person_is_told(host, terms):
    agent = await host.agent(TOOLS, **terms)
    waiting = await agent.call("shop.close")
    assert (await host.resolve(agent, waiting, "deny", reason="the merger")).result["reason_withheld"]
    denied = await agent.inspect(waiting)
    assert (denied.status, denied.error.code, denied.remaining) == ("denied", "denied", waiting.remaining)
    assert "withheld" in denied.error.message
    assert "merger" not in repr(denied)


async def test_a_reason_cannot_be_read_after_revocation(host):
    agent = await host.agent(TOOLS)
    waiting = await agent.call("shop.close")
    await host.resolve(agent, waiting, "deny", reason="the merger")
    await host.act("revoke", grant_id=agent.grant_id)
    denied = await agent.inspect(waiting)
    assert denied.status == "denied"
    assert "merger" not in repr(denied)


@pytest.mark.parametrize("terms", [{"calls": 0}, {"present": False}, {"require_user": True}])
async def test_a_call_that_would_be_denied_anyway_troubles_nobody(host, terms):
    agent = await host.agent(TOOLS, **terms)
    assert (await agent.call("shop.close")).status == "denied"
    assert await inbox(host) == []


async def test_an_approved_call_is_decided_again(host):
    agent = await host.agent(TOOLS, calls=1)
    waiting = await agent.call("shop.close")
    await agent.result("tasks.discover")
    await host.resolve(agent, waiting)
    assert (await agent.inspect(waiting)).error.rules == ("limit-tool-calls",)
    assert waiting.operation_id not in host.ran


async def test_a_rule_that_gets_another_approver_is_no_longer_lifted_by_the_old_one(host):
    agent, rules = await host.agent(TOOLS), host.workspace.policies / "local.cedar"
    waiting = await agent.call("shop.refund", {"amount": 500})
    rules.write_text(RULES.replace('@approval("finance")', '@approval("support")'))
    await host.act("reload_policy")
    try:
        await host.resolve(agent, waiting, person="bo")
        await host.resolve(agent, waiting)
        assert (await agent.inspect(waiting)).waiting.rules == ("large-refund",)
        assert await inbox(host, "bo") == []
        await host.resolve(agent, waiting, person="ada")
        assert (await agent.inspect(waiting, 10)).result == {"amount": 500}
    finally:
        rules.write_text(RULES)
        await host.act("reload_policy")


async def test_presence_and_user_are_as_at_submission(host):
    agent = await host.agent(TOOLS, require_user=True)
    waiting = await agent.call("shop.close", user_context=signed(agent, "ada@example.com"))
    await agent.presence(False)
    await host.pass_time(1000)
    await host.resolve(agent, waiting, person="ada")
    assert (await agent.inspect(waiting, 10)).status == "succeeded"


@pytest.mark.parametrize(("grant_s", "waits_s"), [(3 * DAY_S, DAY_S), (600, 600)])
async def test_it_waits_a_day_and_never_past_the_grant(host, grant_s, waits_s):
    agent = await host.agent(TOOLS, duration_seconds=grant_s)
    waiting = await agent.call("shop.close")
    assert from_text(waiting.waiting.expires_at) - host.clock.now_ms() == waits_s * 1000
    await host.pass_time(waits_s - 1)
    assert (await agent.inspect(waiting)).status == "pending_approval"
    host.time.advance(1)
    assert (await host.resolve(agent, waiting)).error.code == "not_waiting"
    await host.pass_time(0)
    assert (await agent.inspect(waiting)).error.code == "approval_expired"


async def test_cancelling_or_revoking_takes_a_call_out_of_the_inbox(host):
    agent = await host.agent(TOOLS)
    first = await agent.call("shop.close")
    assert (await agent.cancel(first)).status == "cancelled"
    second = await agent.call("shop.close")
    assert second.status == "pending_approval"
    await host.act("revoke", grant_id=agent.grant_id)
    assert await inbox(host) == []
    assert (await host.resolve(agent, second)).error.code == "not_waiting"


async def test_a_waiting_call_follows_its_grant_when_that_is_renewed(host):
    agent = await host.agent(TOOLS)
    waiting = await agent.call("shop.close")
    renewed = agent.under((await host.act("renew", grant_id=agent.grant_id))["grant_id"])
    assert (await renewed.call("shop.close")).operation_id == waiting.operation_id
    await host.resolve(agent, waiting)
    assert (await renewed.inspect(waiting, 10)).status == "succeeded"


async def test_a_denial_follows_its_grant_when_that_is_renewed(host):
    agent, request_id = await host.agent(TOOLS), uuid4()
    denied = await agent.call("shop.close")
    await host.resolve(agent, denied, "deny", reason="not today")
    renewed = agent.under((await host.act("renew", grant_id=agent.grant_id))["grant_id"])
    again = await renewed.call("shop.close", request_id=request_id)
    assert again.operation_id == denied.operation_id
    assert again.error.message == "the owner denied this call: not today"
    assert await renewed.call("shop.close", request_id=request_id) == again
    assert await agent.call("shop.close", request_id=denied.operation_id) == again


async def test_a_client_has_no_actions_and_a_person_only_their_own(host):
    agent = await host.agent(TOOLS)
    waiting = await agent.call("shop.close")
    arguments = {"client_id": agent.client_id, "operation_id": waiting.operation_id, "decision": "approve"}
    request = OwnerRequest(request_id=uuid4(), action="resolve", arguments=arguments)
    with refused("unauthenticated"):
        await host.host.actions.perform(Actor("client", agent.client_id), request)
    with refused("invalid_request", "no action `set_groups`"):
        await host.perform("set_groups", {"name": "ada", "groups": ["finance"]}, person="ada")


async def test_what_waits_survives_a_restart_unless_its_tool_has_changed(tmp_path):
    stage = Stage(tmp_path)
    async with stage.open() as host:
        await stage.add_people(host)
        agent = await host.agent(TOOLS)
        kept, voided = await agent.call("shop.close"), await agent.call("shop.refund")
        asked = await agent.call("people.ask_question", QUESTION)
    async with stage.open() as host:
        agent.gate = host.gate
        assert (await agent.call("shop.close")).operation_id == kept.operation_id
        await host.resolve(agent, kept)
        await answer(host, agent, asked, option_id="b")
        assert (await agent.inspect(kept, 10)).status == "succeeded"
        assert (await agent.inspect(asked)).result == {"option_id": "b"}
    async with stage.open(description="Moves much more money.") as host:
        agent.gate = host.gate
        await host.resolve(agent, voided)
        assert (await agent.inspect(voided)).error.code == "tool_changed"
    assert stage.ran == [kept.operation_id]


async def test_cancelling_an_approved_question_does_not_undo_the_denial_of_its_twin(tmp_path):
    async with Stage(tmp_path).open('[tools."people.ask_question"]\nband = "critical"') as host:
        agent = await host.agent(TOOLS)
        approved = await agent.call("people.ask_question", QUESTION)
        await host.resolve(agent, approved)
        denied = await agent.call("people.ask_question", QUESTION)
        await host.resolve(agent, denied, "deny")
        await agent.cancel(approved)
        assert (await agent.call("people.ask_question", QUESTION)).operation_id == denied.operation_id


async def test_the_owner_raises_a_band_and_caps_what_one_client_has_waiting(tmp_path):
    stage = Stage(tmp_path)
    config = '[tools."people.ask_question"]\nband = "critical"\n[bounds]\nwaiting_per_client = 2'
    async with stage.open(config) as host:
        agent, other = await host.agent(TOOLS), await host.agent(TOOLS)
        asked = await agent.call("people.ask_question", QUESTION)
        assert asked.waiting.rules == ("band-critical",)
        await agent.call("shop.close")
        with refused("rate_limited", "already wait"):
            await agent.call("shop.refund")
        assert (await other.call("shop.refund")).status == "pending_approval"
        await host.resolve(agent, asked)
        await answer(host, agent, asked, option_id="a")
        assert (await agent.inspect(asked)).result == {"option_id": "a"}
        assert (await agent.call("shop.refund")).status == "pending_approval"
    with pytest.raises(SetupError, match="cannot lower"):
        async with stage.open('[tools."people.ask_question"]\nband = "read_only"'):
            pass
