import asyncio
import random
from uuid import uuid4

import msgspec
import pytest

from broker.domain.actors import Actor
from broker.domain.grants import Person
from tests.people.support import ACTOR, APPEND, CLAIM, TASK, TOOLS, answer, in_the_record, refused, signed

pytestmark = pytest.mark.anyio


class Talk:
    """One agent in one session."""

    def __init__(self, agent, session_id=None, **fields):
        self.agent, self.id, self.fields = agent, session_id or uuid4().hex, fields

    async def call(self, tool, defaults, arguments):
        arguments = {"session_id": self.id, **defaults, **arguments}
        return await self.agent.call(f"agent_conversation.{tool}", arguments, **self.fields)

    async def claim(self, **arguments):
        return await self.call("claim", CLAIM, arguments)

    async def append(self, **arguments):
        return await self.call("append", APPEND, arguments)

    async def release(self, **arguments):
        return await self.call("release", ACTOR, arguments)

    async def get(self, **arguments):
        return await self.call("session_get", {}, arguments)

    async def events(self, **arguments):
        return (await self.get(**arguments)).result["events"]

    async def waiting(self, after):
        task = asyncio.create_task(self.get(after=after, wait_seconds=50))
        await asyncio.sleep(0.02)
        assert not task.done()
        return asyncio.wait_for(task, 10)


async def claimed(host, **terms):
    talk = Talk(await host.agent(TOOLS, **terms))
    assert (await talk.claim()).status == "succeeded"
    return talk


async def test_a_message_is_stored_with_its_data_and_no_more_is_claimed(host):
    talk = await claimed(host)
    stored = (await talk.append(role="status", data={"step": 2})).result
    assert (stored["seq"], stored["delivery"]) == (2, "stored")
    [event] = await talk.events(after=1)
    assert (event["role"], event["text"], event["data"]) == ("status", "Hello", {"step": 2})


async def test_unredacted_text_is_refused_and_kept_nowhere(host):
    talk = await claimed(host)
    with refused("invalid_request", "redaction_applied"):
        await talk.append(text="hunter2", redaction_applied=False)
    with refused("invalid_request", "redaction_applied"):
        await talk.call("append", ACTOR, {"role": "assistant", "text": "hunter2"})
    with refused("invalid_request", "role"):
        await talk.append(role="user")
    assert await talk.events(after=1) == []
    assert not in_the_record(host, "hunter2")


async def test_camel_case_spellings_are_the_same_arguments(host):
    agent, at = await host.agent(TOOLS), {"sessionId": "camel", "actorId": "a"}
    claim = {"providerId": "p", "providerDisplayName": "P", "modelId": "m", "reason": "r"}
    await agent.result("agent_conversation.claim", at | claim)
    await agent.result(
        "agent_conversation.append", at | {"role": "status", "text": "x", "redactionApplied": True}
    )
    await agent.result("agent_conversation.release", at)
    page = await agent.result("agent_conversation.session_get", {"sessionId": "camel", "waitSeconds": 1})
    assert [event["kind"] for event in page["events"]] == ["claimed", "message", "released"]


async def test_one_actor_holds_a_session_and_its_name_is_of_no_use_to_another_client(host):
    talk = await claimed(host)
    rival = Talk(await host.agent(TOOLS), talk.id)
    assert (await talk.claim()).status == "succeeded"
    assert (await talk.claim(actor_id="second")).error.code == "session_held"
    assert (await rival.claim()).error.code == "session_held"
    for attempt in (rival.append(), rival.release(), talk.append(actor_id="second")):
        assert (await attempt).error.code == "not_holder"
    await talk.release()
    assert (await rival.claim()).status == "succeeded"


async def test_a_claim_lasts_as_long_as_unbroken_presence(host):
    talk = await claimed(host)
    for _ in range(3):
        await host.pass_time(60)
        await talk.agent.presence()
    assert (await talk.append()).status == "succeeded"
    await host.pass_time(91)
    await talk.agent.presence()
    assert (await talk.append()).error.code == "not_holder"
    page = (await talk.get()).result
    assert (page["holder"], page["events"][-1]["kind"]) == (None, "lapsed")


async def test_a_reader_that_waits_learns_that_the_holder_has_left(host):
    talk = await claimed(host)
    page = await Talk(await host.agent(TOOLS), talk.id).waiting(after=1)
    await talk.agent.presence(False)
    assert [event["kind"] for event in (await page).result["events"]] == ["lapsed"]


async def test_a_claim_outlasts_a_renewal_but_not_the_clients_last_grant(host):
    talk = await claimed(host)
    talk.agent = talk.agent.under((await host.act("renew", grant_id=talk.agent.grant_id))["grant_id"])
    assert (await talk.append()).status == "succeeded"
    await host.act("revoke", grant_id=talk.agent.grant_id)
    assert (await Talk(await host.agent(TOOLS), talk.id).claim()).status == "succeeded"


async def test_what_a_person_says_wakes_the_agent_is_metered_and_stays_out_of_the_record(host):
    talk = await claimed(host, on_behalf_of="ada", size=5000)
    page = await talk.waiting(after=1)
    await host.perform("say", {"session_id": talk.id, "text": "my diagnosis"}, person="ada")
    page = await page
    [event] = page.result["events"]
    assert (event["role"], event["by"], event["text"]) == ("user", "person:ada", "my diagnosis")
    assert page.remaining.transmission_bytes == 5000 - len(msgspec.json.encode(page.result))
    assert not in_the_record(host, "my diagnosis")
    mute = Talk(await host.agent(TOOLS, on_behalf_of="ada", transmission=False), talk.id)
    assert (await mute.get()).status == "denied"


async def test_a_wait_with_no_news_ends_empty_and_can_be_cancelled(host):
    talk = await claimed(host)
    page = (await talk.get(after=1, wait_seconds=0.02)).result
    assert (page["events"], page["position"]) == ([], 1)
    running = await Talk(talk.agent, talk.id, wait_s=0).get(after=1, wait_seconds=50)
    await talk.agent.cancel(running)
    assert (await talk.agent.inspect(running, 10)).status == "cancelled"


async def test_a_session_is_closed_to_calls_and_people_that_it_is_not_with(host):
    agent = await host.agent(TOOLS)
    talk = Talk(agent, user_context=signed(agent, "ada", tenant="acme"))
    await talk.claim()
    for context in (None, signed(agent, "bo", tenant="acme"), signed(agent, "ada", tenant="other")):
        other = Talk(agent, talk.id, user_context=context)
        task = agent.call("people.create_task", TASK | {"session_id": talk.id}, user_context=context)
        for attempt in (other.get(), other.append(), other.claim(), other.release(), task):
            assert (await attempt).error.rules == ("session-scope",)
    for action, arguments in (("read_session", {}), ("say", {"text": "hi"})):
        with refused("not_found"):
            await host.perform(action, {"session_id": talk.id, **arguments}, person="bo")
    for person, listed in (("ada", True), ("bo", False), (None, True)):
        sessions = (await host.perform("list_sessions", person=person)).result["sessions"]
        assert (talk.id in [session["session_id"] for session in sessions]) == listed


async def test_waiting_on_a_name_gives_no_way_into_the_session_that_another_user_then_starts(host):
    early = Talk(await host.agent(TOOLS, on_behalf_of="bo"))
    page = await early.waiting(after=0)
    await Talk(await host.agent(TOOLS, on_behalf_of="ada"), early.id).claim()
    page = await page
    assert (page.result, page.error.code) == (None, "session_changed")


async def test_delivery_is_exactly_what_the_person_reported(host):
    talk = await claimed(host, on_behalf_of="ada")
    await talk.append()

    async def report(state, person="ada", seq=2):
        return await host.perform(
            "report_delivery", {"session_id": talk.id, "seq": seq, "state": state}, person=person
        )

    assert (await report("displayed", person=None)).error.code == "not_yours"
    assert [(await report("displayed", seq=seq)).error.code for seq in (1, 9)] == ["not_a_message"] * 2
    assert await talk.events(after=2) == []
    for state in ("announcement_requested", "announcement_requested", "acknowledged"):
        known = (await report(state)).result["delivery"]
    assert known == ["stored", "announcement_requested", "acknowledged"]
    assert [(e["message_seq"], e["state"]) for e in await talk.events(after=2)] == [(2, s) for s in known[1:]]


async def test_a_tasks_outcome_is_posted_to_the_conversation_that_it_came_from(host):
    talk = await claimed(host, on_behalf_of="ada")
    agent = talk.agent
    handled = await agent.call("people.create_task", TASK)
    cancelled = await agent.call("people.create_task", TASK | {"sessionId": talk.id})
    lapsed = await agent.call("people.create_task", TASK | {"deadline": host.clock.after(5)})
    page = await talk.waiting(after=4)
    await answer(host, agent, handled, "ada", action="reject")
    [event] = (await page).result["events"]
    assert (event["operation_id"], event["action"], event["by"]) == (
        handled.operation_id,
        "reject",
        "person:ada",
    )
    await agent.cancel(cancelled)
    await host.pass_time(5)
    endings = [(event["operation_id"], event["ending"]) for event in await talk.events(after=5)]
    assert endings == [(cancelled.operation_id, "cancelled"), (lapsed.operation_id, "lapsed")]


async def test_a_withheld_outcome_does_not_reach_the_conversation(host):
    talk = await claimed(host, on_behalf_of="ada", size=10)
    await answer(host, talk.agent, await talk.agent.call("people.create_task", TASK), "ada", action="reject")
    [event] = await Talk(await host.agent(TOOLS, on_behalf_of="ada"), talk.id).events(after=2)
    assert event["ending"] == "handled"
    assert "action" not in event


async def test_a_page_can_wait_for_the_agent(host):
    talk = await claimed(host, on_behalf_of="ada")
    conversations, ada = host.host.conversations, Actor.of(host.store.people.get("ada"))
    reading = asyncio.create_task(conversations.read(ada, talk.id, after=1, wait_s=50))
    await asyncio.sleep(0.01)
    await talk.append()
    transcript = await asyncio.wait_for(reading, 10)
    assert (transcript.deliveries, transcript.session.yours) == ({2: ["stored"]}, True)
    assert transcript.session in await conversations.sessions_for(ada)
    with refused("not_found"):
        await conversations.read(Actor.of(Person(name="bo")), talk.id, after=2, wait_s=50)


@pytest.mark.parametrize("seed", range(3))
async def test_replaying_the_events_in_pages_of_any_size_gives_the_holder(host, seed):
    chance, first = random.Random(seed), await claimed(host)
    talks = [first, Talk(await host.agent(TOOLS), first.id)]
    reader, holder, position = Talk(await host.agent(TOOLS), first.id), None, 0
    for _ in range(25):
        talk = chance.choice(talks)
        if chance.random() < 0.15:
            await talk.agent.presence(False)
            await talk.agent.presence()
        await chance.choice([talk.claim, talk.claim, talk.append, talk.release])(actor_id=chance.choice("xy"))
        page = {"more": True}
        while page["more"]:
            page = (await reader.get(after=position, limit=chance.randint(1, 2))).result
            for event in page["events"]:
                position += 1
                assert event["seq"] == position
                assert (event["kind"] == "claimed") == (holder is None)
                assert event["kind"] == "claimed" or event["actor_id"] == holder["actor_id"]
                holder = holder if event["kind"] == "message" else event.get("holder")
        assert (page["holder"], page["position"]) == (holder, position)
