import itertools

import pytest

from broker.audit.verify import verify
from broker.domain.times import from_text
from broker.ops.health import problems
from tests.harness import GOAL, Time, local_host
from tests.promise.support import refused
from tests.promise.world import World

pytestmark = pytest.mark.anyio

TEN_YEARS_S = 3650 * 86400


async def jump(local, agent):
    """The machine's clock is ten years ahead for one call."""
    local.time.wall += TEN_YEARS_S
    assert (await agent.call("tasks.discover")).error.rules == ("expired",)
    local.time.wall -= TEN_YEARS_S


async def test_the_owner_returns_to_true_time_and_nothing_revives(tmp_path):
    time, world = Time(), World(tmp_path)
    async with local_host(tmp_path, clock_time=time, tools=world.tools) as local:
        before = await local.agent(["tasks.*", "world.*"])
        waiting = await before.call("world.risk", {"key": "a"})
        await jump(local, before)
        during = await local.agent(duration_seconds=900)
        assert [name for name, _ in problems(await local.act("status"))] == ["clock"]

        ended = {before.grant_id, during.grant_id}
        assert set((await local.act("reset_clock", dry_run=True))["revoked_grants"]) == ended
        assert (await during.call("tasks.discover")).status == "succeeded"
        assert set((await local.act("reset_clock"))["revoked_grants"]) == ended
        receipt = local.receipts[-1]
        assert (receipt.detail.event, receipt.detail.by) == ("clock_reset", "owner")
        assert from_text(receipt.recorded_at) == pytest.approx(time.wall * 1000, abs=2)
        assert problems(await local.act("status")) == []

    async with local_host(tmp_path, clock_time=time, tools=world.tools) as local:
        assert local.clock.now_ms() == pytest.approx(time.wall * 1000, abs=2)
        for agent in (before, during):
            agent.gate = local.gate
            assert "revoked" in (await agent.call("tasks.discover")).error.rules
        assert (await before.inspect(waiting)).error.code == "approval_expired"
        after = await local.agent(client_id=during.client_id, present=False, duration_seconds=900)
        assert (await after.call("experiments.save", GOAL)).error.rules == ("presence",)
        await local.pass_time(901)
        assert (await after.call("tasks.discover")).error.rules == ("expired",)
    assert verify(local.workspace, deep=True).decisions


async def test_a_grant_that_the_wrong_time_did_not_touch_stays(tmp_path):
    async with local_host(tmp_path) as local:
        long, short = [await local.agent(duration_seconds=seconds) for seconds in (7200, 60)]
        assert (await local.perform("reset_clock")).error.code == "clock_not_ahead"
        local.time.wall += 3600
        local.clock.now()
        local.time.wall -= 3600
        assert (await local.act("reset_clock"))["revoked_grants"] == [short.grant_id]
        assert (await long.call("tasks.discover")).status == "succeeded"


async def test_a_reset_that_is_not_recorded_does_not_happen(tmp_path):
    async with local_host(tmp_path) as local:
        agent = await local.agent()
        await jump(local, agent)

        def fail_once():
            local.store.database.before_commit.remove(fail_once)
            local.store.database.execute("SELECT * FROM no_such_table")

        local.store.database.before_commit.append(fail_once)
        with refused("unavailable"):
            await local.act("reset_clock")
        assert (await agent.call("tasks.discover")).error.rules == ("expired",)


async def test_the_times_of_receipts_follow_their_order(tmp_path):
    class Ticking(Time):
        def clock(self):
            clock, ticks = super().clock(), itertools.count()
            clock.elapsed_s = lambda: next(ticks) / 100
            return clock

    world = World(tmp_path)
    async with local_host(tmp_path, clock_time=Ticking(), tools=world.tools) as local:
        agent = await local.agent(["world.*"])
        await local.resolve(agent, await agent.call("world.risk", {"key": "a"}))
        await local.act("reload_policy")
        await agent.call("world.risk", {"key": "b"})
        await local.act("revoke", grant_id=agent.grant_id)
        times = [receipt.recorded_at for receipt in local.receipts]
    assert times == sorted(set(times))
