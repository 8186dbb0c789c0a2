import asyncio
import os
import signal
from dataclasses import replace
from uuid import uuid4

import pytest

from tests.harness import GOAL, Time, local_host
from tests.promise.support import ONE_WORKER, evidence_of, refused, soon, under_way, used

pytestmark = pytest.mark.anyio


async def test_a_request_uuid_returns_its_operation_after_a_restart_with_the_budget_spent(tmp_path):
    saved, denied = uuid4(), uuid4()
    async with local_host(tmp_path) as local:
        agent = await local.agent(calls=1)
        first = await agent.call("experiments.save", GOAL, request_id=saved)
        refusal = await agent.call("experiments.save", GOAL, request_id=denied)
        assert (first.status, refusal.error.rules) == ("succeeded", ("limit-tool-calls",))
    async with local_host(tmp_path) as local:
        agent.gate = local.gate
        assert await agent.call("experiments.save", dict(reversed(GOAL.items())), request_id=saved) == first
        assert await agent.call("experiments.save", GOAL, request_id=denied) == refusal
        with refused("request_conflict"):
            await agent.call("experiments.save", GOAL | {"name": "other"}, request_id=saved)
        assert local.receipts == []
        other = await local.agent()
        assert (await other.call("experiments.save", GOAL, request_id=saved)).receipt != first.receipt


async def test_a_caller_that_goes_away_changes_nothing(tmp_path, world):
    async with local_host(tmp_path, tools=world.tools) as local:
        agent, key = await local.agent(["world.*"]), uuid4()
        request = ("world.send", {"key": "a", "held": True})
        leaving = asyncio.create_task(agent.call(*request, request_id=key))
        staying = asyncio.create_task(agent.call("world.send", {"key": "b"}))
        await asyncio.sleep(0)  # Both now wait for one commit.
        leaving.cancel()
        assert (await staying).status == "succeeded"
        world.answer("a")
        assert (await agent.call(*request, request_id=key)).result == {"key": "a"}
        assert world.effects == {"a": 1, "b": 1}


def crash(*_):
    raise RuntimeError("a fault in the tool")


@pytest.mark.parametrize("finish", [crash, lambda *_: object()], ids=["raises", "is not JSON"])
async def test_an_effect_whose_result_cannot_be_made_is_unknown(tmp_path, world, finish):
    async with local_host(tmp_path, tools=[replace(world.tools[0], finish=finish)]) as local:
        agent = await local.agent(["world.send"])
        assert (await agent.call("world.send", {"key": "a"}, wait_s=5)).status == "unknown"
        assert (world.effects, used(local, agent).tool_calls) == ({"a": 1}, 1)


async def test_a_simulation_outlives_a_restart_and_a_dead_worker_with_the_same_digest(tmp_path):
    runs = 96
    async with local_host(tmp_path, config=ONE_WORKER) as local:
        agent = await local.agent(runs=2 * runs)
        interrupted = await under_way(local, agent, runs)
        waited = await agent.inspect(interrupted, 0.001)
        assert waited.status == "running"
        assert 0 < waited.progress.done < waited.progress.total == runs
    async with local_host(tmp_path, config=ONE_WORKER) as local:
        agent.gate = local.gate
        await soon(lambda: len(local.host.runner.pids) == 2)
        assert (await agent.inspect(interrupted)).progress.done >= waited.progress.done
        for pid in local.host.runner.pids:
            os.kill(pid, signal.SIGKILL)
        assert (await agent.call("tasks.discover")).status == "succeeded"
        assert (await agent.inspect(interrupted, 60)).status == "succeeded"
        assert used(local, agent).simulation_runs == runs

        undisturbed = await under_way(local, agent, runs)
        assert (await agent.inspect(undisturbed, 60)).status == "succeeded"
        assert evidence_of(local, interrupted).digest == evidence_of(local, undisturbed).digest


async def test_a_simulation_does_not_resume_under_a_grant_that_has_ended(tmp_path):
    time = Time()
    async with local_host(tmp_path, config=ONE_WORKER, clock_time=time) as local:
        agent = await local.agent(duration_seconds=60)
        operation = await under_way(local, agent, 10_000)
    chunks = local.workspace.evidence.glob("*/chunks/*")
    finished = sum(int(end) - int(first) for first, end in (path.stem.split("-") for path in chunks))
    time.advance(61)
    async with local_host(tmp_path, config=ONE_WORKER, clock_time=time) as local:
        agent.gate = local.gate
        ended = await agent.inspect(operation, 60)
        assert (ended.status, ended.result, ended.error.rules) == ("cancelled", None, ("expired",))
        assert evidence_of(local, operation).runs == used(local, agent).simulation_runs == finished > 0
