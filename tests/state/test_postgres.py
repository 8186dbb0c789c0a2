"""What is particular to a state on a server: a way to it that can fail, and a second dialect."""

import asyncio
import os
from contextlib import closing
from dataclasses import replace
from uuid import uuid4

import pytest

from broker.domain.browsing import Filter
from broker.domain.errors import SetupError
from broker.shipped import migrations
from broker.state import postgres as driver
from broker.state import sqlite, writer
from broker.state.outbox import read_outbox
from broker.state.store import Store, create_state
from tests import postgres
from tests.harness import GOAL, eventually, local_host
from tests.policy.helpers import forbid
from tests.promise.hosts import verify
from tests.promise.support import refused, soon, used
from tests.promise.world import World

pytestmark = pytest.mark.anyio


@pytest.fixture
def relay():
    with closing(postgres.Relay(postgres.shared())) as relay:
        yield relay


def host_on(folder, url=None, **options):
    return local_host(folder, config=postgres.state_table(folder / "workspace", url), **options)


async def test_a_commit_whose_answer_was_lost_is_resolved_and_a_silent_server_is_survived(tmp_path, relay):
    world = World(tmp_path)
    async with host_on(tmp_path, relay.url, tools=world.tools) as local:
        agent = await local.agent(["world.*"])
        for lost, effects in (("request", 0), ("answer", 1)):
            harms, key = [lost], uuid4()
            # Only the commit carries the receipt.
            relay.harm = lambda data, harms=harms: harms and b'"recorded_at"' in data and harms.pop()
            with refused("unavailable"):
                await agent.call("world.send", {"key": lost}, request_id=key)
            assert not world.effects[lost]
            await soon(local.host.is_ready)
            await soon(lambda: not len(local.gate.running))
            assert (world.effects[lost], used(local, agent).tool_calls) == (effects, 2 * effects)
            assert (await agent.call("world.send", {"key": lost}, request_id=key)).status == "succeeded"
            assert world.effects[lost] == 1

        held = await agent.call("world.send", {"key": "held", "held": True}, wait_s=0)
        await soon(lambda: world.effects["held"])
        local.store.writer.connection.answer_s = 0.2
        relay.passing.clear()
        with refused("unavailable"):
            await agent.call("world.send", {"key": "refused"})
        assert not local.host.is_ready()
        world.answer("held")
        relay.passing.set()
        await soon(local.host.is_ready)
        assert (await agent.inspect(held, 30)).status == "succeeded"
        assert world.effects == {"request": 1, "answer": 1, "held": 1}
    verify(local.workspace.root)


@pytest.mark.parametrize("noticed_by", ["reconnecting", "a commit", "a heartbeat"])
async def test_a_database_that_was_rolled_back_is_refused_at_once_and_at_the_next_start(tmp_path, noticed_by):
    """A dump that is loaded into a running server leaves the host's connection open."""
    with postgres.shared().connect() as server:
        async with host_on(tmp_path) as local:
            agent = await local.agent()
            server.execute(f"SET search_path = {postgres.schema_of(local.workspace.root)}")
            before = server.execute("SELECT size, frontier, mark FROM tree, writer").fetchone()
            await agent.call("tasks.discover")
            await local.host.mover.move()
            if noticed_by == "reconnecting":
                local.store.writer.close()
            server.execute("UPDATE tree SET size = %s, frontier = %s", before[:2])
            server.execute("UPDATE writer SET mark = %s", before[2:])
            if noticed_by == "a commit":
                with local.store.database:
                    local.store.settings.set("later", "written")
                assert not local.store.database.commit()
            await asyncio.wait_for(local.host.deposed.wait(), 30)
            with refused("unavailable"):
                await agent.call("tasks.discover")
    for _ in ("by the mark", "by the archive"):
        with pytest.raises(SetupError, match="the database is older than the record"):
            async with host_on(tmp_path):
                pass
        local.workspace.high_water.unlink(missing_ok=True)


async def test_both_dialects_read_the_same_from_an_outbox(tmp_path):
    rules = forbid(
        'context.input has name && context.input.name == "no"', '== Action::"experiments.save"', "nay"
    )
    async with host_on(tmp_path, rules=rules) as local:
        agent, copy = await local.agent(), tmp_path / "copy.sqlite"
        for name in ("no", "é \\u0000", "nul \0"):
            await agent.call("experiments.save", GOAL | {"name": name})
        await agent.call("experiments.read", {"revision": "nul \0"})
        driver.copy(local.store.location, copy)
        filters = [Filter(), Filter(rule="nay"), Filter(refused=True), Filter(tool="experiments.save")]
        filters += [Filter(client_id=agent.client_id[:6], since="2000-01-01", until="3000-01-01")]

        def answers(state):
            with read_outbox(state) as outbox:
                return [
                    *((outbox.lines(each, outbox.size, 50), outbox.count(each)) for each in filters),
                    list(outbox.batches(outbox.first)),
                    outbox.receipts([outbox.size - 2, outbox.size - 1]),
                    outbox.policy_documents(),
                    outbox.rule_hits(outbox.first),
                    sorted(outbox.calls_by_hour(outbox.size)),
                ]

        on_server = answers(local.store.location)
        assert on_server == answers(copy)
        assert all(answer and answer != ([], 0) for answer in on_server)


async def test_any_text_is_kept_and_a_second_writer_is_refused(tmp_path):
    create_state(state := postgres.location(tmp_path, True))
    texts = ["\0", "\1", "\1\1", "\1\2\0", "é ' ? :name $1", ""]
    with closing(Store(state)) as store:
        with store.database:
            for text in texts:
                store.settings.set(text, text)
        assert [store.settings.get(text) for text in texts] == texts
        names = [name for (name,) in store.database.execute("SELECT name FROM settings ORDER BY name")]
        assert names == sorted(names)
        with pytest.raises(SetupError, match="another host is active"):
            Store(state)
        create_state(neighbour := postgres.location(tmp_path / "neighbour", True))
        Store(neighbour).close()


def test_a_holder_that_is_cut_off_inside_a_message_loses_the_lock(tmp_path):

    create_state(state := replace(postgres.location(tmp_path, True), takeover_s=1))
    with closing(Store(state)) as store, closing(writer.session(state, 30)) as other:
        link = store.writer.connection._link
        link.send_query_params(b"SELECT 1", None)
        link.flush()
        os.write(link.socket, b"P\0\0\1\0")
        assert writer.is_held(other, state)
        eventually(lambda: not writer.is_held(other, state))


def test_a_schema_is_migrated_by_the_same_scripts_and_an_older_release_refuses_it(tmp_path, monkeypatch):
    scripts = migrations("state")
    later = tmp_path / "999-later.sql"
    later.write_text(
        "-- A note; more.\nCREATE TABLE later (position INTEGER PRIMARY KEY, data BLOB, name TEXT);"
    )
    hosts = next(script for script in scripts if script.name.endswith("-hosts.sql"))
    first = [*scripts[:2], hosts]

    def release(known):
        for module in (sqlite, driver):
            monkeypatch.setattr(module, "migrations", lambda _: known)

    def layout(state):
        query = """SELECT table_name, column_name, data_type, collation_name, is_identity
            FROM information_schema.columns WHERE table_schema = %s ORDER BY 1, 2"""
        with postgres.shared().connect() as server:
            return server.execute(query, [state.schema]).fetchall()

    release(first)
    create_state(old := postgres.location(tmp_path, True))
    before = layout(old)
    release([*first, *(script for script in scripts if script not in first), later])
    with pytest.raises(SetupError, match="older than this release's"):
        Store(old, read_only=True)
    with closing(Store(old)) as store:
        with pytest.raises(LookupError), store.opening():
            raise LookupError
        assert layout(old) == before
        with store.opening():
            pass
    create_state(new := postgres.location(tmp_path / "new", True))
    assert layout(old) == layout(new) != before
    assert {row[3] for row in layout(new) if row[2] == "text" and row[0] != "writer"} == {"C"}
    release(scripts)
    with pytest.raises(SetupError, match="newer than this release's"):
        Store(old, read_only=True)


@pytest.mark.parametrize("url", ["hunter2", "postgresql://127.0.0.1:hunter2/more@127.0.0.1/broker"])
def test_a_url_that_cannot_be_read_is_not_quoted(tmp_path, url):
    with pytest.raises(SetupError, match="not of the form") as caught:
        Store(postgres.location(tmp_path, True, url=url))
    assert "hunter2" not in str(caught.value)
