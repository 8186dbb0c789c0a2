import asyncio
from collections import Counter

import pytest

from tests.harness import GOAL, LocalAgent, local_host, terms
from tests.promise.support import refused, used
from tests.promise.world import World

pytestmark = pytest.mark.anyio

TOOLS = ["grants.delegate", "tasks.discover", "experiments.*", "world.*"]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sub-grants")
    async with local_host(folder, tools=World(folder).tools) as host:
        yield host


@pytest.fixture
async def helper(local):
    return await local.enroll("helper")


def delegation(parent, client_id, capabilities=TOOLS, **policy):
    return parent.call("grants.delegate", {"client_id": client_id, "policy": terms(capabilities, **policy)})


async def child_of(parent, client_id, capabilities=TOOLS, **policy):
    operation = await delegation(parent, client_id, capabilities, **policy)
    assert operation.status == "succeeded", operation
    child = LocalAgent(parent, client_id, operation.result["grant_id"])
    child.handles = operation.result["handles"]
    await child.presence()
    return child


@pytest.mark.parametrize(
    "wider",
    [
        {"capabilities": ["simulation.start"]},
        {"capabilities": ["simulation.*"]},
        {"capabilities": ["no.such_tool"]},
        {"tasks": ["so101-push"]},
        {"duration_seconds": 3601},
        {"transmission": True},
        {"delegates": ["00000000-0000-4000-8000-000000000000"]},
    ],
    ids=str,
)
async def test_a_sub_grant_can_only_narrow(local, helper, wider):
    parent = await local.agent(TOOLS, delegates=[helper], transmission=False)
    before = local.store.grants.count()
    operation = await delegation(parent, helper, **({"transmission": False} | wider))
    assert (operation.status, operation.error.code) == ("failed", "not_narrower")
    assert local.store.grants.count() == before


async def test_a_child_has_only_the_tools_and_records_that_it_was_handed(local, helper):
    parent = await local.agent(TOOLS, delegates=[helper])
    shared, private = [(await parent.result("experiments.save", GOAL))["experiment"] for _ in range(2)]
    child = await child_of(parent, helper, ["experiments.*"], resources=[shared])
    assert (await child.call("tasks.discover")).error.rules == ("capability",)
    listed = (await child.result("experiments.list"))["experiments"]
    assert [entry["experiment"] for entry in listed] == [child.handles[shared]]
    assert (await child.call("experiments.read", {"experiment": private})).error.code == "unknown_handle"

    await child.result("experiments.save", GOAL)
    assert len((await parent.result("experiments.list"))["experiments"]) == 3

    narrow = await local.agent(TOOLS, client_id=parent.client_id, delegates=[helper])
    assert (await delegation(narrow, helper, resources=[shared])).error.rules == ("record-scope",)


async def test_a_sub_grant_goes_only_to_a_listed_client(local, helper):
    other = await local.enroll("other")
    parent = await local.agent(TOOLS, delegates=[helper])
    child = await child_of(parent, helper)
    for giver, recipient in [(parent, other), (child, other), (child, helper)]:
        operation = await delegation(giver, recipient)
        assert (operation.status, operation.error.rules) == ("denied", ("delegate-recipient",))
    with refused("unknown_grant"):
        await parent.under(child.grant_id).call("tasks.discover")


async def test_ten_children_racing_cannot_exceed_one_parent(local, helper):
    parent = await local.agent(TOOLS, delegates=[helper], calls=35)
    children = [await child_of(parent, helper, calls=35) for _ in range(10)]
    replies = await asyncio.gather(*(child.call("tasks.discover") for child in children * 10))
    assert Counter(reply.status for reply in replies) == {"succeeded": 25, "denied": 75}
    assert used(local, parent).tool_calls == 35
    assert sum(used(local, child).tool_calls for child in children) == 25


async def test_the_person_is_inherited_and_approvals_are_not(local, helper):
    await local.add_person("ada")
    parent = await local.agent(TOOLS, delegates=[helper], on_behalf_of="ada")
    await local.resolve(parent, await parent.call("world.risk", {"key": "a"}), person="ada", extend=True)
    assert (await parent.call("world.risk", {"key": "b"})).status == "succeeded"
    with refused("invalid_request"):
        await delegation(parent, helper, on_behalf_of="someone else")

    child = await child_of(parent, helper)
    waiting = await child.call("world.risk", {"key": "b"})
    assert (waiting.status, local.receipts[-1].facts.user.id) == ("pending_approval", "ada")
    await local.resolve(child, waiting, person="ada")
    assert (await child.inspect(waiting, 5)).status == "succeeded"


async def test_a_tree_has_a_depth_limit_and_is_revoked_from_any_grant_down(local, helper):
    line = [await local.agent(TOOLS, delegates=[helper])]
    for _ in range(local.bounds.delegation_depth):
        line.append(await child_of(line[-1], helper, delegates=[helper]))
    assert (await delegation(line[-1], helper)).error.code == "too_deep"

    held = await line[-1].call("world.send", {"key": "held", "held": True}, wait_s=0)
    waiting = await line[-1].call("world.risk", {"key": "waiting"})
    await local.act("revoke", grant_id=line[1].grant_id)
    assert [(await agent.call("tasks.discover")).status for agent in line] == ["succeeded"] + ["denied"] * 4
    assert [(await line[-1].inspect(op, 5)).status for op in (held, waiting)] == ["unknown", "cancelled"]


async def test_a_child_ends_with_its_parent(local, helper):
    parent = await local.agent(TOOLS, delegates=[helper], duration_seconds=60)
    await local.pass_time(50)
    child = await child_of(parent, helper, duration_seconds=60)
    assert (await child.call("tasks.discover")).status == "succeeded"
    await local.pass_time(11)
    assert (await child.call("tasks.discover")).error.rules == ("expired",)


async def test_what_a_child_reads_is_charged_to_its_parent_and_seen_by_its_client(local, helper):
    parent = await local.agent(TOOLS, delegates=[helper])
    child = await child_of(parent, helper)
    saved = await child.result("experiments.save", GOAL)
    before = used(local, parent).transmission_bytes - used(local, child).transmission_bytes
    await child.result("experiments.read", {"revision": saved["revision"]})
    assert used(local, parent).transmission_bytes - before == used(local, child).transmission_bytes > 0
    with local.store.database:
        local.store.seen.add(local.store.grants.chain(child.grant_id), ["private"])
    unrelated = await local.agent(TOOLS, client_id=parent.client_id)
    assert local.store.seen.of(local.store.grants.chain(unrelated.grant_id)) == ("private",)
