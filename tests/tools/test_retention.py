from functools import partial

import pytest

from broker.state.conversations import Sessions
from tests.harness import local_host
from tests.people.test_conversation import Talk

pytestmark = pytest.mark.anyio

KEPT_S = 20


@pytest.fixture(scope="module")
async def host(anyio_backend, tmp_path_factory):
    config = f"[bounds]\nconversation_retention_s = {KEPT_S}\n"
    async with local_host(tmp_path_factory.mktemp("retention"), config=config) as local:
        yield local


async def claimed(host):
    talk = Talk(await host.agent(["agent_conversation.*"]))
    await talk.claim()
    return talk


async def listed(host):
    return [session["session_id"] for session in (await host.act("list_sessions", limit=50.0))["sessions"]]


def numbered(page):
    return [(event["seq"], event["kind"]) for event in page["events"]]


async def test_old_events_go_and_cursors_read_on(host):
    talk = await claimed(host)
    await talk.append(text="old")
    await talk.release()
    await host.pass_time(KEPT_S - 1)
    await talk.claim()
    await talk.append(text="new")
    assert len(await talk.events()) == 5
    await host.pass_time(2)

    for after, missing in [(0, 3), (2, 1)]:
        page = (await talk.get(after=after)).result
        assert (numbered(page), page["position"], page["more"]) == (
            [(4, "claimed"), (5, "message")],
            5,
            False,
        )
        assert f"{missing} of those" in page["reply_guidance"]
    assert "reply_guidance" not in (await talk.get(after=3)).result
    first = (await talk.get(limit=1)).result
    assert (first["position"], first["more"]) == (4, True)
    read = await host.act("read_session", session_id=talk.id, after=0)
    assert (len(read["events"]), read["more"]) == (2, False)
    earlier = partial(Sessions(host.store.database).page_before, talk.id)
    assert (earlier(6, 1), earlier(6, 100), earlier(4, 100)) == (4, 3, None)


async def test_a_claim_is_kept_while_it_stands_and_no_seq_is_used_twice(host):
    talk = await claimed(host)
    await talk.append()
    await host.pass_time(KEPT_S + 1)
    page = (await talk.get()).result
    assert (numbered(page), page["position"], page["more"]) == ([(1, "claimed")], 2, False)
    assert page["events"][0]["holder"] == page["holder"]
    assert talk.id in await listed(host)

    await talk.release()
    await host.pass_time(KEPT_S + 1)
    page = (await talk.get()).result
    assert (page["events"], page["holder"], page["position"]) == ([], None, 3)
    assert talk.id not in await listed(host)
    news = await talk.waiting(after=3)
    await host.act("say", session_id=talk.id, text="Still there?")
    assert numbered((await news).result) == [(4, "message")]


async def test_a_dropped_message_takes_no_report_on_behalf_of_the_next(host):
    talk = await claimed(host)
    await talk.append()
    await host.pass_time(KEPT_S + 1)
    await talk.append()
    report = await host.perform("report_delivery", {"session_id": talk.id, "seq": 2, "state": "displayed"})
    assert report.error.code == "not_a_message"


async def test_a_backlog_goes_in_batches_without_a_pause(host):
    talk = await claimed(host)
    for _ in range(250):
        await talk.append()
    host.time.advance(KEPT_S + 1)
    assert await host.host.housekeeping.sweep() < 1
    await host.host.housekeeping.sweep()
    assert [event["kind"] for event in await talk.events()] == ["claimed"]
