"""What has changed while a call waited for a person counts when it is approved."""

import pytest

from tests.harness import local_host
from tests.promise.support import refused, soon
from tests.promise.world import World

pytestmark = pytest.mark.anyio

SUPPORT_ONLY = """
@id("support-only")
forbid (principal, action in [Action::"call", Action::"release"], resource)
when { context has user } unless { context has user && context.user.groups.contains("support") };
"""


@pytest.fixture
async def local(tmp_path):
    world = World(tmp_path)
    config = "bounds.running_per_client = 2"
    async with local_host(tmp_path, config=config, rules=SUPPORT_ONLY, tools=world.tools) as host:
        host.world = world
        await host.add_person("ada", groups=["support"])
        yield host


async def test_an_approved_call_is_decided_with_the_persons_present_groups(local):
    agent = await local.agent(["world.*"], on_behalf_of="ada")
    waiting = await agent.call("world.risk", {"key": "a"})
    await local.act("set_groups", name="ada", groups=[])
    await local.resolve(agent, waiting, person="ada")
    ended = await agent.inspect(waiting)
    assert (ended.status, ended.error.rules, local.world.effects) == ("denied", ("support-only",), {})


async def test_a_result_is_released_with_the_persons_present_groups(local):
    agent = await local.agent(["world.*"], on_behalf_of="ada")
    done = await agent.call("world.send", {"key": "a"})
    running = await agent.call("world.send", {"key": "b", "held": True}, wait_s=0)
    await local.act("set_groups", name="ada", groups=[])
    local.world.answer("b")
    for operation in (done, running):
        read = await agent.inspect(operation, 10)
        assert (read.result, read.error.code, read.error.rules) == (None, "withheld", ("support-only",))


async def test_approvals_do_not_pass_the_bound_on_running_operations(local):
    agent = await local.agent(["world.*"])
    *first, last = [await agent.call("world.risk", {"key": key, "held": True}) for key in "abc"]
    for waiting in first:
        await local.resolve(agent, waiting)
    with refused("rate_limited"):
        await local.resolve(agent, last)
    await soon(lambda: len(local.world.effects) == 2)
    assert (await agent.inspect(last)).waiting.rules == ("band-elevated",)

    local.world.answer("a")
    await agent.inspect(first[0], 10)
    assert (await local.resolve(agent, last)).result["status"] == "running"
    for key in "bc":
        local.world.answer(key)
    assert (await agent.inspect(last, 10)).result == {"key": "c"}
