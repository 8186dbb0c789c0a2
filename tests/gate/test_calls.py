"""What a grant means to the agent that holds it."""

import asyncio
import json
from uuid import uuid4

import pytest

from broker.domain.errors import Refusal
from broker.domain.requests import LedgerRequest, ReadinessRequest
from broker.domain.tokens import new_token
from tests.harness import GOAL

pytestmark = pytest.mark.anyio


async def refusal(request):
    with pytest.raises(Refusal) as caught:
        await request
    return caught.value


async def test_the_call_limit_is_exact_under_concurrent_calls(local):
    agent = await local.agent(calls=12)
    operations = await asyncio.gather(*(agent.call("experiments.save", GOAL) for _ in range(40)))
    denied = [operation.error for operation in operations if operation.status != "succeeded"]
    assert len(denied) == 28
    assert {(error.rules, error.message) for error in denied} == {
        (("limit-tool-calls",), "12 of 12 tool calls are used")
    }


async def test_a_denial_names_every_rule_and_has_a_receipt(local):
    client_id = await local.enroll(read_only=True)
    agent = await local.agent(["tasks.*"], client_id=client_id, present=False, calls=0, tasks=[])
    denied = await agent.call("experiments.save", GOAL)
    assert set(denied.error.rules) == {
        "capability",
        "limit-tool-calls",
        "presence",
        "read-only",
        "task-scope",
    }
    assert denied.error.hint
    receipt = local.receipts[-1]
    assert (receipt.seq, receipt.decision, receipt.rules) == (denied.receipt.seq, "deny", denied.error.rules)


async def test_only_an_admitted_call_costs_and_a_failed_one_does_too(local):
    agent = await local.agent(["experiments.*"], calls=5)
    saved = await agent.call("experiments.save", GOAL)
    assert (
        await agent.call("experiments.save", dict(reversed(GOAL.items())), request_id=saved.operation_id)
        == saved
    )
    assert (await agent.call("tasks.discover")).status == "denied"
    await agent.discover()
    await agent.presence()
    assert await agent.inspect(saved) == await agent.cancel(saved) == saved
    failed = await agent.call("experiments.read", {"revision": "nothing"})
    assert (failed.status, failed.remaining.tool_calls) == ("failed", 3)


async def test_a_uuid_belongs_to_one_request_of_one_client(local):
    agent, other = await local.agent(), await local.agent()
    second = await local.agent(client_id=agent.client_id)
    used = await agent.call("experiments.save", GOAL)
    changed = await refusal(
        agent.call("experiments.save", GOAL | {"name": "b"}, request_id=used.operation_id)
    )
    moved = await refusal(second.call("experiments.save", GOAL, request_id=used.operation_id))
    assert changed.code == moved.code == "request_conflict"
    assert "a different request" in changed.message
    assert agent.grant_id in moved.message
    assert moved.hint.startswith(f"inspect the operation `{used.operation_id}`")
    assert (await refusal(other.inspect(used))).code == "unknown_operation"
    assert (await refusal(other.under(agent.grant_id).call("tasks.discover"))).code == "unknown_grant"
    assert (await other.call("tasks.discover", request_id=used.operation_id)).status == "succeeded"


async def test_a_denied_uuid_stays_denied_and_a_malformed_one_stays_free(local):
    agent, request_id = await local.agent(present=False), uuid4()
    for arguments in ({}, GOAL | {"name": f"see {new_token()}"}):
        assert (
            await refusal(agent.call("experiments.save", arguments, request_id=request_id))
        ).http_status == 400
    denied = await agent.call("experiments.save", GOAL, request_id=request_id)
    await agent.presence()
    assert denied.error.rules == ("presence",)
    assert await agent.call("experiments.save", GOAL, request_id=request_id) == denied


async def test_presence_holds_on_any_connection_and_lapses_after_90_seconds(local):
    agent = await local.agent(present=False)
    await agent.presence(connection="a")
    await agent.presence(connection="b")
    assert (await agent.presence(False, "a")).active
    await local.pass_time(89)
    assert (await agent.call("experiments.save", GOAL)).status == "succeeded"
    await local.pass_time(2)
    assert (await agent.call("experiments.save", GOAL)).error.rules == ("presence",)
    assert (await agent.call("experiments.list")).status == "succeeded"


async def test_a_disclosure_costs_its_compact_json_once(local):
    agent = await local.agent(size=10_000)
    saved = await agent.call("experiments.save", GOAL | {"name": "café"})
    assert saved.remaining.transmission_bytes == 10_000
    read = await agent.call("experiments.read", {"revision": saved.result["revision"]})
    size = len(json.dumps(read.result, separators=(",", ":"), ensure_ascii=False).encode())
    assert read.remaining.transmission_bytes == 10_000 - size
    assert await agent.inspect(read) == read


async def test_a_disclosure_needs_consent_and_room(local):
    assert (await (await local.agent(transmission=False)).call("experiments.list")).error.rules == (
        "transmission-consent",
    )
    tight = await (await local.agent(size=5)).call("experiments.list")
    assert (tight.status, tight.result, tight.error.code) == ("succeeded", None, "withheld")
    assert tight.remaining.transmission_bytes == 5


@pytest.mark.parametrize("end", ["expired", "revoked"])
async def test_after_a_grant_ends_a_status_can_be_read_and_a_result_cannot(local, end):
    agent = await local.agent(duration_seconds=60)
    done = await agent.call("experiments.list")
    await (local.pass_time(60) if end == "expired" else local.act("revoke", grant_id=agent.grant_id))
    for again in (
        await agent.inspect(done),
        await agent.call("experiments.list", request_id=done.operation_id),
    ):
        assert (again.status, again.result, again.error.code) == ("succeeded", None, "withheld")
    assert (await agent.call("experiments.list")).error.rules == (end,)
    assert (await agent.discover()).tools == []


async def discovered(agent, **fields):
    page = await agent.discover(**fields)
    rest = await discovered(agent, **fields | {"cursor": page.next_cursor}) if page.next_cursor else []
    assert len(page.tools) <= 3
    return [tool.id for tool in page.tools] + rest


async def test_discovery_pages_through_only_what_the_grant_permits(local):
    tools = ["tasks.discover", *(f"experiments.{name}" for name in ("save", "list", "read", "prepare"))]
    agent = await local.agent(tools, present=False)
    assert await discovered(agent) == tools
    assert await discovered(agent, domain="experiments") == tools[1:]
    assert await discovered(agent, domain="simulation") == []
    assert (await refusal(agent.discover(domain="experiment"))).hint == "did you mean `experiments`?"
    mute = await local.agent(tools, client_id=await local.enroll(read_only=True), transmission=False)
    assert await discovered(mute) == ["tasks.discover"]


async def test_a_cursor_is_void_once_the_selection_changes(local):
    agent = await local.agent()
    cursor = (await agent.discover()).next_cursor
    assert "void" in (await refusal(agent.discover(cursor=cursor, domain="experiments"))).message
    await local.act("revoke", grant_id=agent.grant_id)
    assert "void" in (await refusal(agent.discover(cursor=cursor))).message


async def test_the_ledger_shows_a_client_its_own_operations_newest_first(local):
    agent, other = await local.agent(["tasks.*"]), await local.agent()
    await agent.call("tasks.discover")
    await other.call("tasks.discover")
    await agent.call("experiments.list")
    entries = (await local.gate.ledger(agent.client_id, LedgerRequest())).operations
    assert [(entry.status, entry.rules) for entry in entries] == [
        ("denied", ("capability",)),
        ("succeeded", ()),
    ]


async def test_readiness_gives_many_grants_a_page_at_a_time(local):
    client_id = await local.enroll()
    made = [(await local.agent(client_id=client_id, present=False)).grant_id for _ in range(101)]
    first = await local.gate.readiness(client_id, ReadinessRequest())
    rest = await local.gate.readiness(client_id, ReadinessRequest(cursor=first.next_cursor))
    assert (len(first.grants), rest.next_cursor) == (100, None)
    assert sorted(grant.grant_id for grant in first.grants + rest.grants) == sorted(made)
