"""Calls that waited under 0.1.0, and its standing approvals, name a tool by the digest of its definition."""

import pytest

from tests.harness import GOAL, local_host

DEFINITIONS = {
    "tasks.discover": "79c9d136a416",
    "experiments.save": "620ca65a6453",
    "experiments.list": "224fd98b49d2",
    "experiments.read": "604440dcc9a3",
    "experiments.prepare": "5c4fee15cbd2",
    "simulation.start": "816b909c296a",
    "evidence.list": "2e453e3eefb3",
    "evidence.read": "1c274a467a0c",
    "evidence.compare": "5c156727580d",
    "artifacts.read": "77504ab8748e",
    "grants.delegate": "c0dc42a314ab",
    "people.ask_question": "27e4eee888c5",
    "people.create_task": "a4106c988bff",
    "agent_conversation.claim": "ce5672aa2ff0",
    "agent_conversation.append": "ecba111e8198",
    "agent_conversation.release": "b1011f3721ac",
    "agent_conversation.session_get": "e347b97ea231",
}


@pytest.mark.anyio
async def test_a_tool_that_only_gained_optional_fields_is_still_the_one_that_was_approved(tmp_path):
    async with local_host(tmp_path) as local:
        tools = local.host.registry.tools
        assert {name: tools[name].definition[:12] for name in DEFINITIONS} == DEFINITIONS


@pytest.mark.anyio
@pytest.mark.parametrize(("seen", "code"), [({}, None), ({"duration_s": 1.0}, "tool_changed")])
async def test_a_call_that_was_shown_without_the_newer_fields_can_be_approved(tmp_path, seen, code):
    rules = """@id("ask") @approval("owner")
    forbid (principal, action == Action::"experiments.save", resource)
    unless { context.approvals.contains("ask") };"""
    async with local_host(tmp_path, rules=rules) as local:
        agent = await local.agent()
        waiting = await agent.call("experiments.save", GOAL)
        (item,) = local.store.inbox.all()
        del item.arguments["start_qpos"], item.arguments["controller"]["learned"]
        item.arguments.update(seen)
        with local.store.database:
            local.store.inbox.save(item)
        await local.resolve(agent, waiting)
        ended = await agent.inspect(waiting)
    assert (ended.status == "succeeded", ended.error and ended.error.code) == (code is None, code)
