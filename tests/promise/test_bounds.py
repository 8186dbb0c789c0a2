import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from pathlib import Path

import msgspec
import pytest

from broker.client import Refusal, SetupError
from broker.config import parse_config
from broker.domain.bounds import Bounds
from broker.domain.errors import Failure, invalid
from tests.harness import GOAL, eventually, local_host
from tests.promise.hosts import ForkedHost
from tests.promise.support import refused

pytestmark = pytest.mark.anyio


def bounds(**values):
    return "[bounds]\n" + "".join(f"{name} = {value}\n" for name, value in values.items())


def outcomes(replies):
    return Counter(reply.code if isinstance(reply, Refusal) else reply.status for reply in replies)


def test_every_bound_is_configurable_and_none_can_be_turned_off():
    for bound in fields(Bounds):
        assert getattr(parse_config(bounds(**{bound.name: 7}), Path("broker.toml")).bounds, bound.name) == 7
        with pytest.raises(SetupError, match=bound.name):
            parse_config(bounds(**{bound.name: 0}), Path("broker.toml"))


def test_size_nesting_and_open_requests_are_bounded_for_each_client(tmp_path):
    config = bounds(request_bytes=2000, nesting_depth=6, open_requests_per_client=2)
    with ForkedHost(tmp_path, config=config) as host, ThreadPoolExecutor(2) as pool:
        noisy, quiet = host.agent(["world.*"]), host.agent()
        with refused("too_large"):
            noisy.call("world.send", {"key": "x" * 2000})
        with pytest.raises(Refusal, match="6"):
            noisy.call("world.send", {"key": [[[[[[[]]]]]]]})
        calls = [pool.submit(noisy.call, "world.send", {"key": "a", "held": True}) for _ in range(2)]
        eventually(lambda: host.world.effects["a"] == 2)
        with refused("rate_limited"):
            noisy.call("world.send", {"key": "b"})
        assert quiet.call("tasks.discover").status == "succeeded"
        host.world.answer("a")
        assert [call.result().status for call in calls] == ["succeeded"] * 2


async def test_a_flood_of_denials_stops_reaching_the_disk_and_holds_nobody_up(tmp_path):
    async with local_host(tmp_path, config=bounds(refusal_burst=10, refusals_per_minute=6)) as local:
        noisy, quiet = await local.agent(["tasks.discover"]), await local.agent(["tasks.discover"])

        async def flood():
            before = len(local.receipts)
            calls = [noisy.call("experiments.save", GOAL) for _ in range(100)]
            return outcomes(await asyncio.gather(*calls, return_exceptions=True)), len(
                local.receipts
            ) - before

        assert await flood() == ({"denied": 10, "rate_limited": 90}, 10)
        assert (await noisy.call("tasks.discover")).status == "succeeded"
        assert (await quiet.call("experiments.save", GOAL)).status == "denied"
        await local.pass_time(35)
        assert await flood() == ({"denied": 3, "rate_limited": 97}, 3)


async def test_a_large_denial_uses_more_of_the_allowance(tmp_path, world):
    async with local_host(tmp_path, config=bounds(refusal_burst=10), tools=world.tools) as local:
        agent = await local.agent(["tasks.discover"])
        assert (await agent.call("world.send", {"key": "x" * 50_000})).status == "denied"
        with refused("rate_limited"):
            await agent.call("world.send", {"key": "x"})


async def test_slow_refusals_use_up_an_allowance_of_time_that_returns(tmp_path, world):
    def slowly_refuse(sent):
        time.sleep(0.26)
        raise invalid("no")

    send, _ = world.tools
    slow = replace(send, parse=slowly_refuse)
    async with local_host(tmp_path, config=bounds(refusal_time_s=1), tools=[slow]) as local:
        noisy, quiet = [await local.agent(["world.*", "tasks.*"]) for _ in range(2)]
        replies = await asyncio.gather(*(noisy.call("world.send") for _ in range(20)), return_exceptions=True)
        assert 1 <= outcomes(replies)["invalid_request"] <= 5
        assert outcomes(replies).keys() == {"invalid_request", "rate_limited"}
        assert (await quiet.call("tasks.discover")).status == "succeeded"
        await local.pass_time(600)
        assert (await noisy.call("tasks.discover")).status == "succeeded"


@pytest.mark.parametrize(("granted", "status"), [("tasks.*", "denied"), ("world.*", "pending_approval")])
async def test_slow_calls_that_cost_the_grant_nothing_use_up_that_time_too(tmp_path, world, granted, status):
    _, risk = world.tools
    slow = replace(risk, parse=lambda sent: time.sleep(0.26) or risk.parse(sent))
    async with local_host(tmp_path, config=bounds(refusal_time_s=1), tools=[slow]) as local:
        agent = await local.agent([granted])
        calls = (agent.call("world.risk", {"key": "a"}) for _ in range(8))
        replies = outcomes(await asyncio.gather(*calls, return_exceptions=True))
        assert replies.keys() == {status, "rate_limited"}


async def test_running_and_waiting_operations_are_bounded_for_each_client(tmp_path, world):
    def write_and_fail(call, arguments):
        call.store.settings.set("scratch", "rolled back")
        raise Failure("no", "it fails after writing")

    send, risk = world.tools
    failing = replace(
        send, spec=msgspec.structs.replace(send.spec, id="world.fail"), begin=write_and_fail, work=None
    )
    config = bounds(running_per_client=3, waiting_per_client=2)
    async with local_host(tmp_path, config=config, tools=[send, risk, failing]) as local:
        noisy, quiet = await local.agent(["world.*"]), await local.agent(["world.*"])
        calls = [
            noisy.call(tool, {"key": f"k{n}", "held": True}, wait_s=0)
            for n in range(10)
            for tool in ("world.send", "world.fail", "world.risk")
        ]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        assert outcomes(replies) == {"running": 3, "failed": 10, "pending_approval": 2, "rate_limited": 15}
        assert (await quiet.call("world.send", {"key": "quiet"})).status == "succeeded"
        for n in range(3):
            world.answer(f"k{n}")
        await noisy.inspect(replies[0], 5)
        assert (await noisy.call("world.send", {"key": "again"})).status == "succeeded"


async def test_a_result_past_its_bound_is_withheld_and_a_backlog_past_its_bound_refuses(tmp_path, world):
    config = bounds(result_bytes=100, archive_backlog=6)
    async with local_host(tmp_path, config=config, tools=world.tools) as local:
        agent = await local.agent(["world.*"])
        large = await agent.call("world.send", {"key": "x" * 100})
        assert (large.status, large.result, large.error.code) == ("succeeded", None, "withheld")
        with refused("unavailable"):
            await agent.call("world.send", {"key": "a"})
        await local.host.mover.move()
        assert (await agent.call("world.send", {"key": "a"})).status == "succeeded"
