import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import pytest

from broker.admin import maintenance
from tests.harness import eventually, local_host, prepared
from tests.promise.hosts import ForkedHost, archived
from tests.promise.support import (
    BRIEF,
    ONE_WORKER,
    evidence_of,
    linux_only,
    soon,
    under_way,
    use_small_chunks,
    used,
)

pytestmark = pytest.mark.anyio


async def test_a_stopped_simulation_keeps_its_finished_runs_and_returns_the_rest(tmp_path):
    async with local_host(tmp_path, config=ONE_WORKER) as local:
        agent = await local.agent(runs=10_000)
        operation = await under_way(local, agent, 10_000)
        asked = await agent.cancel(operation)
        assert (asked.status, asked.remaining.simulation_runs) == ("cancelling", 0)
        ended = await agent.inspect(operation, 60)
        assert (ended.status, len(local.gate.running)) == ("cancelled", 0)
        kept = (await agent.result("evidence.read", ended.result))["runs"]
        assert 0 < kept == 10_000 - ended.remaining.simulation_runs < 10_000
        assert (await agent.cancel(operation)).receipt == ended.receipt

        agent = await local.agent(runs=10_000)
        operation = await under_way(local, agent, 10_000)
        await local.act("revoke", grant_id=agent.grant_id)
        assert (await agent.inspect(operation, 60)).status == "cancelled"
        assert 0 < evidence_of(local, operation).runs == used(local, agent).simulation_runs < 10_000


async def test_an_operation_is_cancelling_until_its_work_has_ceased(tmp_path, world):
    asked, ceased = asyncio.Event(), asyncio.Event()

    async def slow_to_stop(work, arguments):
        try:
            await asyncio.Event().wait()
        finally:
            asked.set()
            await ceased.wait()

    async with local_host(
        tmp_path, tools=[replace(world.tools[0], work=slow_to_stop, effect="none")]
    ) as local:
        agent = await local.agent(["world.send"])
        operation = await agent.call("world.send", {"key": "a"}, wait_s=0)
        await agent.cancel(operation)
        await asked.wait()
        assert (await agent.inspect(operation, 0.05)).status == "cancelling"
        ceased.set()
        assert (await agent.inspect(operation, 5)).status == "cancelled"


async def test_a_simulation_that_cannot_write_its_runs_waits_and_can_be_stopped(tmp_path, caplog):
    async with local_host(tmp_path, config=ONE_WORKER) as local:
        agent = await local.agent(runs=10)
        local.workspace.evidence.write_text("in the way")
        arguments = {"preparation": (await agent.prepared())["preparation"], "runs": 10, "seed": 1}
        operation = await agent.call("simulation.start", arguments)
        await soon(lambda: "a simulation waits" in caplog.text)
        await agent.cancel(operation)
        ended = await agent.inspect(operation, 10)
        assert (ended.status, ended.remaining.simulation_runs) == ("cancelled", 10)


async def test_the_owner_inspects_and_stops_under_grants_that_have_ended(tmp_path, world):
    async with local_host(tmp_path, tools=world.tools) as local:
        agent = await local.agent(["world.send"], duration_seconds=10)
        done = await agent.call("world.send", {"key": "a"})
        held = await agent.call("world.send", {"key": "b", "held": True}, wait_s=0)

        def as_owner(action, operation):
            return local.act(action, client_id=agent.client_id, operation_id=operation.operation_id)

        await local.pass_time(11)
        assert (await as_owner("inspect", held))["status"] == "running"
        assert (await as_owner("stop", held))["status"] == "cancelling"
        assert (await agent.inspect(held, 5)).status == "unknown"
        await local.act("revoke", grant_id=agent.grant_id)
        assert (await agent.inspect(done)).result is None
        assert (await as_owner("inspect", done))["result"] == {"key": "a"}
        assert (await as_owner("stop", done))["status"] == "succeeded"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=lambda how: how.name)
def test_a_signal_lets_an_outside_call_answer_and_archives_everything(host, how):
    agent, key = host.agent(["world.send"]), uuid4()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(agent.call, "world.send", {"key": "a", "held": True}, request_id=key)
        eventually(lambda: host.world.effects)
        os.kill(host.process.pid, how)
        assert waiting.result().status == "running"
    host.world.answer("a")
    assert host.process.wait(60) == 0
    *_, last, stopped = archived(host.root)
    assert stopped["detail"]["event"] == "stopped"
    assert (last["operation_id"], last["status"]) == (str(key), "succeeded")
    assert "Traceback" not in host.log.read_text()
    assert not [*host.root.glob("host.json"), *host.root.glob("*wal")]


def terminate_while_making_the_workspace():
    create = maintenance.identity.create

    def signalled(workspace):
        os.kill(os.getpid(), signal.SIGTERM)
        return create(workspace)

    maintenance.identity.create = signalled


def test_sigterm_during_the_first_start_leaves_a_whole_workspace(tmp_path):
    host = ForkedHost(tmp_path)
    host.launch(prepare=terminate_while_making_the_workspace)
    assert host.process.wait(60) == 0
    with host:
        assert host.agent().call("tasks.discover").status == "succeeded"


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@linux_only
def test_sigkill_leaves_no_child_behind_and_the_simulation_is_taken_up_again(host):
    host.kill()
    host.start(prepare=use_small_chunks)
    agent = host.agent()
    arguments = {"preparation": prepared(agent, **BRIEF)["preparation"], "runs": 10_000, "seed": 1}
    operation = agent.call("simulation.start", arguments)
    eventually(lambda: (progress := agent.inspect(operation.operation_id).progress) and progress.done, 60)
    lists = Path(f"/proc/{host.process.pid}/task").glob("*/children")
    children = [pid for path in lists for pid in path.read_text().split()]
    assert len(children) == 2
    host.kill()
    eventually(lambda: all(map(has_ended, children)), 10)
    host.start()
    resumed = agent.call("simulation.start", arguments, request_id=operation.operation_id)
    assert (resumed.status, resumed.remaining) == ("running", operation.remaining)
    assert resumed.receipt.seq > operation.receipt.seq
