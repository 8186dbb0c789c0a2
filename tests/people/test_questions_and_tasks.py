import asyncio

import msgspec
import pytest

from broker.admin.actions import Action, NoArguments
from tests.people.support import (
    QUESTION,
    TASK,
    TOOLS,
    answer,
    in_the_record,
    inbox,
    receipts_of,
    refused,
    signed,
)

pytestmark = pytest.mark.anyio

ASK, CREATE = "people.ask_question", "people.create_task"
FORM = {
    "type": "object",
    "properties": {"code": {"$ref": "#/$defs/code"}, "count": {"type": "integer"}},
    "required": ["code"],
    "$defs": {"code": {"type": "string", "pattern": "^[A-Z]{3}$"}},
}


async def test_a_question_goes_to_the_person_acted_for_and_its_answer_is_the_metered_result(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada", calls=3, size=100)
    asked = await agent.call(ASK, QUESTION)
    assert (asked.status, asked.remaining.tool_calls) == ("running", 2)
    assert [item.arguments["prompt"] for item in await inbox(host, "ada")] == ["Which?"]
    assert await inbox(host, "bo") == []
    assert (await answer(host, agent, asked, "bo", option_id="a")).error.code == "not_yours"
    watcher = asyncio.create_task(agent.inspect(asked, 60))
    await asyncio.sleep(0.01)
    await answer(host, agent, asked, "ada", option_id="b")
    done = await asyncio.wait_for(watcher, 10)
    assert done.result == {"option_id": "b"}
    assert done.remaining.transmission_bytes == 100 - len(msgspec.json.encode(done.result))
    assert [r.detail.by for r in receipts_of(host, asked) if r.kind == "approval"] == ["person:ada"]
    assert (await answer(host, agent, asked, "ada", option_id="a")).error.code == "not_waiting"


async def test_a_question_for_nobody_goes_to_the_owner(host):
    agent = await host.agent(TOOLS)
    asked = await agent.call(ASK, {"prompt": "Name?", "allowFreeform": True})
    assert await inbox(host, "ada") == []
    await answer(host, agent, asked, text="Größe 9")
    assert (await agent.inspect(asked)).result == {"text": "Größe 9"}


async def test_the_agent_is_told_when_the_owner_answers_in_its_users_place(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada")
    asked = await agent.call(ASK, QUESTION)
    await answer(host, agent, asked, option_id="a")
    assert (await agent.inspect(asked)).result == {"option_id": "a", "answered_by": "owner"}


@pytest.mark.parametrize(
    "given", [{"option_id": "z"}, {"text": "mine"}, {"action": "a"}, {}, {"option_id": "a", "text": "both"}]
)
async def test_an_answer_that_was_not_offered_is_refused_and_the_question_stays(host, given):
    agent = await host.agent(TOOLS)
    asked = await agent.call(ASK, QUESTION)
    with refused("invalid_request"):
        await answer(host, agent, asked, **given)
    assert (await agent.inspect(asked)).status == "running"


async def test_what_people_type_stays_out_of_the_record_even_when_their_answer_fails(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada")
    asked = await agent.call(ASK, {"prompt": "Salary?", "allow_freeform": True})
    task = await agent.call(CREATE, TASK)
    for person in ("bo", "ada", "ada"):
        await answer(host, agent, asked, person, text="seventy thousand")
    await answer(host, agent, task, "bo", action="accept", data={"salary": "seventy thousand"})
    assert (await agent.inspect(asked)).result == {"text": "seventy thousand"}
    assert not in_the_record(host, "seventy thousand")


async def test_asking_needs_transmission_and_an_answer_past_the_budget_is_withheld(host):
    question = {"prompt": "Why?", "allow_freeform": True}
    mute = await host.agent(TOOLS, transmission=False)
    assert "transmission-consent" in (await mute.call(ASK, question)).error.rules
    assert await inbox(host) == []
    agent = await host.agent(TOOLS, size=20)
    asked = await agent.call(ASK, question)
    assert (await answer(host, agent, asked, text="x" * 20)).result["error"]["code"] == "withheld"
    done = await agent.inspect(asked)
    assert (done.status, done.result, done.error.code) == ("succeeded", None, "withheld")


async def test_a_person_can_decline_and_the_reason_is_metered(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada", size=1000)
    asked = await agent.call(ASK, QUESTION)
    await host.resolve(agent, asked, "deny", person="ada", reason="neither")
    done = await agent.inspect(asked)
    assert (done.status, done.error.code) == ("failed", "declined")
    assert done.error.message.endswith(": neither")
    assert done.remaining.transmission_bytes == 1000 - len(done.error.message + done.error.hint)


async def test_descriptions_tell_agents_how_to_behave(host):
    page = await (await host.agent(TOOLS)).discover(domain="people")
    said = {tool.id: tool.description for tool in page.tools}
    assert "every choice through this tool" in said[ASK]
    assert "only when your user asked" in said[CREATE]
    assert all("then stop" in text and "do not retry after a denial" in text for text in said.values())


async def test_only_an_assignee_handles_a_task_and_only_once(host):
    backend = await host.agent(TOOLS)
    details = {"context": {"invoice": 9007199254740993}, "priority": "high", "delegationReason": "they pay"}
    task = await backend.call(
        CREATE, {"title": "Pay", "actions": ["pay"], "assignTo": {"groups": ["finance"]}} | details
    )
    [item] = await inbox(host, "bo")
    assert (item.arguments["context"], item.arguments["priority"]) == (details["context"], "high")
    for outsider in ("ada", None):
        assert (await answer(host, backend, task, outsider, action="pay")).error.code == "not_yours"
        assert (await host.resolve(backend, task, "deny", person=outsider)).error.code == "not_yours"
    replies = await asyncio.gather(*(answer(host, backend, task, who, action="pay") for who in ("bo", "cy")))
    assert [reply.status for reply in replies] == ["succeeded", "failed"]
    assert (await backend.inspect(task)).result == {"action": "pay", "data": {}, "handled_by": "bo"}


@pytest.mark.parametrize(
    ("user", "assign_to", "needed"),
    [
        ("ada", {"users": ["Ada@example.com", "bo"]}, False),
        ("ada", {"groups": ["support"]}, False),
        ("ada", {"users": ["bo"], "groups": ["finance"]}, True),
        ("ada", {"users": ["owner"]}, True),
        ("a customer", {"users": ["owner"]}, True),
        (None, {"users": ["owner"]}, False),
        (None, {"users": ["ada"]}, True),
    ],
)
async def test_a_task_for_others_needs_a_delegation_reason(host, user, assign_to, needed):
    agent = await host.agent(TOOLS)
    task, context = TASK | {"assign_to": assign_to}, user and signed(agent, user)
    bare = await agent.call(CREATE, task, user_context=context)
    assert (bare.error and bare.error.code) == ("delegation_reason_required" if needed else None)
    assert (await agent.call(CREATE, task | {"delegation_reason": "why"}, user_context=context)).waiting


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"assign_to": {"users": ["ada", "adda"]}}, "unknown_assignee"),
        ({"assign_to": {"users": ["ada"], "groups": ["legal"]}}, "unknown_assignee"),
        ({"deadline": "2001-01-01T00:00:00Z"}, "deadline_passed"),
        ({"form": {"properties": {"n": {"type": "whole"}}}}, "invalid_form"),
        ({"form": {"$schema": 7}}, "invalid_form"),
    ],
)
async def test_a_task_that_nobody_could_handle_fails_at_once(host, change, code):
    agent = await host.agent(TOOLS, on_behalf_of="ada")
    assert (await agent.call(CREATE, TASK | change)).error.code == code
    assert await inbox(host) == []


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        (ASK, {"prompt": "?"}, "allow_freeform"),
        (ASK, QUESTION | {"options": QUESTION["options"] * 2}, "the id `a`"),
        (ASK, QUESTION | {"allow_freeform": True, "allowFreeform": False}, "one argument"),
        (CREATE, TASK | {"actions": []}, "actions"),
        (CREATE, TASK | {"actions": ["x", {"id": "x", "label": "X"}]}, "the id `x`"),
        (CREATE, TASK | {"assign_to": {}}, "at least one"),
        (CREATE, TASK | {"deadline": "2099-01-01T00:00:00"}, "timezone"),
        (CREATE, TASK | {"context": {"text": "x" * 40_000}}, "`context` is"),
        (CREATE, TASK | {"form": {"type": "array"}}, "object"),
        (CREATE, TASK | {"form": {"allOf": [{}] * 200}}, "at most"),
        (CREATE, TASK | {"form": {"properties": {"a": {"$ref": "other.json"}}}}, "nothing is fetched"),
    ],
)
async def test_malformed_arguments_are_refused_with_the_cause(host, tool, arguments, cause):
    with refused("invalid_request", cause):
        await (await host.agent(TOOLS)).call(tool, arguments)


async def test_a_removed_persons_tasks_do_not_pass_to_a_namesake(host):
    await host.add_person("kim")
    agent, task = await host.agent(TOOLS), TASK | {"delegation_reason": "They know"}
    alone, *shared = [
        await agent.call(CREATE, task | {"assign_to": to})
        for to in ({"users": ["kim"]}, {"users": ["kim", "bo"]}, {"users": ["kim"], "groups": ["finance"]})
    ]
    await host.act("remove_person", name="kim")
    await host.add_person("kim")
    assert await inbox(host, "kim") == []
    assert (await agent.inspect(alone)).status == "cancelled"
    for each in shared:
        assert (await answer(host, agent, each, "bo", action="accept")).result["status"] == "succeeded"


async def test_a_form_is_checked_unless_the_action_skips_it(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada")
    actions = ["accept", {"id": "reject", "label": "Reject", "skips_form": True}]
    first, second = [await agent.call(CREATE, TASK | {"form": FORM, "actions": actions}) for _ in range(2)]
    with refused("invalid_request", r"\$\.code: 'abc' does not match"):
        await answer(host, agent, first, "ada", action="accept", data={"code": "abc"})
    data = {"code": "ABC", "count": 9007199254740993}
    await answer(host, agent, first, "ada", action="accept", data=data)
    await answer(host, agent, second, "ada", action="reject")
    assert (await agent.inspect(first)).result["data"] == data
    assert (await agent.inspect(second)).result == {"action": "reject", "data": {}, "handled_by": "ada"}


async def test_a_pattern_that_never_ends_is_cut_off(host):
    agent, form = (
        await host.agent(TOOLS, on_behalf_of="ada"),
        {"properties": {"x": {"pattern": "^(?!b)(a|aa)+$"}}},
    )
    task = await agent.call(CREATE, TASK | {"form": form})
    stuck = await answer(host, agent, task, "ada", action="accept", data={"x": "a" * 80 + "!"})
    assert stuck.error.code == "form_unusable"


async def test_an_answer_does_not_wait_behind_a_slow_action_of_the_owner(host):
    agent, ready = await host.agent(TOOLS), asyncio.Event()
    asked = await agent.call(ASK, QUESTION)
    host.host.actions.add([Action("slow", NoArguments, lambda *_: {}, prepare=lambda _: ready.wait())])
    slow = asyncio.create_task(host.act("slow"))
    await asyncio.sleep(0)
    try:
        await asyncio.wait_for(answer(host, agent, asked, option_id="a"), 10)
    finally:
        ready.set()
        await slow
    assert (await agent.inspect(asked)).result == {"option_id": "a"}


async def test_a_task_lapses_at_its_deadline_and_never_outlasts_the_grant(host):
    agent = await host.agent(TOOLS, on_behalf_of="ada")
    soon = await agent.call(CREATE, TASK | {"deadline": host.clock.after(60)})
    far = await agent.call(CREATE, TASK | {"deadline": "9999-12-31T23:59:59-12:00"})
    assert far.waiting.expires_at == host.clock.after(3600)
    await host.pass_time(60)
    assert (await agent.inspect(soon)).error.code == "unanswered"
    assert (await agent.inspect(far)).status == "running"
