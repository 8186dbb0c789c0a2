"""What becomes of calls while their server starts, or is started again."""

import asyncio

import pytest

from tests.harness import local_host
from tests.upstream.support import ACT, Scripted, governed, tool

pytestmark = pytest.mark.anyio

HASTY = ACT | {"name": "hasty"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("broker.upstream.supervisor._SIGN_OF_LIFE_S", 0.1)
    monkeypatch.setattr("broker.upstream.process._GRACE_S", 0.1)
    monkeypatch.setattr("broker.gate.running._SHUTDOWN_GRACE_S", 0.05)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


async def test_a_call_keeps_its_own_time_when_another_times_out(tmp_path):
    server = Scripted(tmp_path / "s", ACT, HASTY)
    config = server.table(more='band = "standard"\ntools.hasty.timeout_s = 0.2')
    async with governed(tmp_path, config) as (host, agent):
        other = await host.agent(["s.*"], size=10**6)
        await agent.result("s.act")
        healthy, late = await asyncio.gather(
            other.call("s.act", {"do": "sleep", "seconds": 0.9}), agent.call("s.hasty")
        )
    assert (healthy.status, late.status) == ("succeeded", "unknown")


async def test_new_calls_do_not_keep_a_hung_server_from_its_restart(tmp_path):
    server = Scripted(tmp_path / "s", ACT, HASTY, tool("next"))
    config = server.table(more='band = "standard"\ntools.hasty.timeout_s = 0.1\ntools.act.timeout_s = 0.6')
    async with governed(tmp_path, config) as (_, agent):
        await agent.result("s.next")
        hung = asyncio.create_task(agent.call("s.act", {"do": "hang"}))
        await until(lambda: len(server.calls) == 2)
        assert (await agent.call("s.hasty")).status == "unknown"
        assert (await agent.call("s.next")).status == "succeeded"
        assert "no answer came in 0.6 seconds" in (await hung).error.message


@pytest.mark.parametrize("how", ["cancel", "revoke", "stop"])
async def test_a_call_that_waits_for_its_server_is_cancelled_cleanly(tmp_path, how):
    server = Scripted(tmp_path / "s")
    async with governed(tmp_path, server.table()) as (host, agent):
        await agent.result("s.act")
        server.offer(ACT, asleep=True)
        await agent.call("s.act", {"do": "die"})
        waiting = await agent.call("s.act", {"n": 1}, wait_s=0.05)
        assert waiting.status == "running"
        if how == "cancel":
            await agent.cancel(waiting)
        elif how == "revoke":
            await host.act("revoke", grant_id=agent.grant_id)
    server.offer(ACT)
    async with local_host(tmp_path) as host:
        assert host.store.operations[agent.client_id, str(waiting.operation_id)].status == "cancelled"
    assert server.calls == [{}, {"do": "die"}]
