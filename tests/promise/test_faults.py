import asyncio
import shutil
import sqlite3
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import uuid4

import httpx2
import pytest

from broker.client import Refusal, SetupError
from tests.harness import GOAL, Time, eventually, local_host
from tests.postgres import sqlite_only
from tests.promise.hosts import archived, verify
from tests.promise.support import auditor, full_disk, linux_only, refused, used

pytestmark = pytest.mark.anyio


def is_ready(host):
    tls = ssl.create_default_context(cafile=host.workspace.certificate)
    return httpx2.get(f"{host.url}/v1/info", verify=tls, trust_env=False).json()["ready"]


@linux_only
@sqlite_only
def test_a_full_disk_refuses_calls_runs_nothing_unrecorded_and_needs_no_restart(host):
    agent, done, held, turned_away = host.agent(["world.*"], calls=10), uuid4(), uuid4(), uuid4()
    first = agent.call("world.send", {"key": "done"}, request_id=done)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(agent.call, "world.send", {"key": "held", "held": True}, request_id=held)
        eventually(lambda: host.world.effects["held"])
        with full_disk(host):
            assert agent.grant_id in host.cli("grants", "--json").stdout
            assert "PROBLEM" in host.cli("status").stdout
            with refused("unavailable"):
                agent.call("world.send", {"key": "later"}, request_id=turned_away)
            with refused("unavailable"):
                host.act("revoke", grant_id=agent.grant_id)
            host.world.answer("held")
            assert not is_ready(host)
            assert agent.inspect(held, 0.3).status == "running"
            assert agent.call("world.send", {"key": "done"}, request_id=done).receipt == first.receipt
            assert host.world.effects == {"done": 1, "held": 1}
        assert waiting.result().result == {"key": "held"}
    last = agent.call("world.send", {"key": "later"}, request_id=turned_away)
    assert (last.status, last.remaining.tool_calls) == ("succeeded", 7)

    with full_disk(host), refused("unavailable"):
        agent.call("world.send", {"key": "never"})
    eventually(lambda: is_ready(host), 10)  # With no call to try the disk.
    assert host.world.effects == {"done": 1, "held": 1, "later": 1}
    host.verify()


@linux_only
@sqlite_only
def test_a_shutdown_with_the_disk_full_ends_and_calls_the_unrecorded_outcome_unknown(host):
    agent, key, request = host.agent(["world.*"]), uuid4(), ("world.send", {"key": "a", "held": True})
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(agent.call, *request, request_id=key)
        eventually(lambda: host.world.effects)
        with full_disk(host):
            host.world.answer("a")
            eventually(lambda: not is_ready(host))
            assert host.stop() == 0
        assert waiting.result().status == "running"
    host.start()
    assert agent.call(*request, request_id=key).status == "unknown"
    assert host.world.effects == {"a": 1}
    host.verify()


@sqlite_only
async def test_a_failed_write_takes_its_whole_transaction_and_spares_replays(tmp_path, world):
    async with local_host(tmp_path, tools=world.tools) as local:
        agent, key = await local.agent(["world.*", "experiments.*"]), uuid4()
        first = await agent.call("experiments.save", GOAL, request_id=key)
        execute = local.store.database.execute
        execute("PRAGMA max_page_count = 1")  # The file stays as large as it is.

        def crowd():
            calls = [agent.call("world.send", {"key": f"{n}" + "x" * 2000}) for n in range(50)]
            replay = agent.call("experiments.save", GOAL, request_id=key)
            return asyncio.gather(replay, *calls, return_exceptions=True)

        replies = [*(await crowd())[1:]]
        replay, *more = await crowd()
        assert (replay.receipt, replay.result) == (first.receipt, first.result)
        refusals = [reply for reply in replies + more if isinstance(reply, Refusal)]
        assert {refusal.code for refusal in refusals} == {"unavailable"}
        assert all("full" in refusal.message for refusal in refusals)
        execute("PRAGMA max_page_count = 1000000")
        assert (await agent.call("world.send", {"key": "after"})).status == "succeeded"
        admitted = 100 - len(refusals) + 1
        assert (world.effects.total(), used(local, agent).tool_calls) == (admitted, admitted + 1)
    verify(local.workspace.root)


@sqlite_only
async def test_a_stranger_s_lock_on_the_state_refuses_calls_while_it_lasts(tmp_path, world):
    async with local_host(tmp_path, tools=world.tools) as local:
        agent, key = await local.agent(["world.*"]), uuid4()
        with closing(sqlite3.connect(local.workspace.state, isolation_level=None)) as stranger:
            stranger.execute("BEGIN IMMEDIATE")
            with refused("unavailable"):
                await agent.call("world.send", {"key": "a"}, request_id=key)
        assert (world.effects, local.gate.running.count(agent.client_id)) == ({}, 0)
        assert (await agent.call("world.send", {"key": "a"}, request_id=key)).status == "succeeded"


def test_calls_go_on_under_an_auditor_and_the_backlog_drains_whole(host):
    agent = host.agent()
    with auditor(host.workspace.archive):
        replies = [agent.call("tasks.discover") for _ in range(20)]
        assert "another program holds" in eventually(lambda: host.act("status")["archive"]["problem"])
        assert host.stop() == 0
        host.start()
        replies += [agent.call("tasks.discover") for _ in range(20)]
        assert host.act("status")["archive"]["backlog"] >= 80
    eventually(lambda: host.act("status")["archive"]["backlog"] < 80)
    assert host.stop() == 0
    receipts = archived(host.root)
    assert [receipt["seq"] for receipt in receipts] == list(range(len(receipts)))
    assert all(receipts[reply.receipt.seq]["hash"] == reply.receipt.hash for reply in replies)
    host.verify()


async def start_fails(folder):
    with pytest.raises(SetupError) as caught:
        async with local_host(folder):
            pass
    return caught.value.code


async def test_a_missing_or_damaged_archive_is_reported_and_never_started_afresh(tmp_path):
    async with local_host(tmp_path) as local:
        agent, archive = await local.agent(), local.workspace.archive
        await local.host.mover.move()
        kept = archive.rename(tmp_path / "kept.duckdb")
        assert (await agent.call("tasks.discover")).status == "succeeded"
        await local.host.mover.move()
        assert "is missing" in (await local.act("status"))["archive"]["problem"]
    assert await start_fails(tmp_path) == "archive_missing"
    assert not archive.exists()
    archive.write_bytes(damaged := kept.read_bytes()[:20_000])
    assert await start_fails(tmp_path) == "archive_damaged"
    assert archive.read_bytes() == damaged
    kept.replace(archive)
    async with local_host(tmp_path):
        pass
    verify(local.workspace.root)


@sqlite_only
async def test_state_older_than_the_archive_refuses_to_start_also_under_an_auditor(tmp_path):
    async with local_host(tmp_path) as local:
        agent = await local.agent()
    shutil.copy(local.workspace.state, tmp_path / "old.sqlite")
    async with local_host(tmp_path) as local:
        agent.gate = local.gate
        await agent.call("tasks.discover")
    shutil.copy(tmp_path / "old.sqlite", local.workspace.state)
    assert await start_fails(tmp_path) == "state_older_than_archive"
    with auditor(local.workspace.archive):
        assert await start_fails(tmp_path) == "state_older_than_archive"


async def test_setting_the_clock_back_neither_revives_nor_prolongs_a_grant(tmp_path):
    time = Time()
    async with local_host(tmp_path, clock_time=time) as local:
        short, long = [await local.agent(duration_seconds=seconds) for seconds in (60, 120)]
        await local.pass_time(61)  # No call sees it expire.
    time.wall -= 86400
    time.elapsed = 0
    async with local_host(tmp_path, clock_time=time) as local:
        short.gate = long.gate = local.gate
        assert (await short.call("tasks.discover")).error.rules == ("expired",)
        assert (await long.call("tasks.discover")).status == "succeeded"
        time.advance(60)
        time.wall -= 86400
        assert (await long.call("tasks.discover")).error.rules == ("expired",)
