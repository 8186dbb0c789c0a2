"""`context.seen`, and the owner's clearing of it."""

import asyncio

import pytest
from msgspec import Struct

from broker.gate.tool import ToolError, define
from tests.harness import local_host

pytestmark = pytest.mark.anyio

RULE = """
@id("no-outbound")
forbid (principal, action in Action::"label:outbound", resource)
when { context.seen.contains("private") };
"""


class Nothing(Struct):
    pass


def fail(call, arguments):
    raise ToolError("no such secret", {})


@pytest.fixture(scope="module")
async def local(tmp_path_factory):
    answered = asyncio.Event()
    private = {"discloses": True, "labels": ("private",), "answer_within_s": 0}
    tools = [
        define("notes.read", "Reads.", Nothing, Nothing, begin=lambda *_: {}, **private),
        define("notes.fail", "Fails.", Nothing, Nothing, begin=fail, **private),
        define("notes.slow", "Waits.", Nothing, Nothing, work=lambda *_: answered.wait(), **private),
        define("notes.mail", "Sends.", Nothing, Nothing, begin=lambda *_: {}, labels=("outbound",)),
    ]
    async with local_host(tmp_path_factory.mktemp("labels"), rules=RULE, tools=tools) as host:
        host.answered = answered
        yield host


async def may_mail(agent):
    return (await agent.call("notes.mail")).status == "succeeded"


@pytest.mark.parametrize("tool", ["notes.read", "notes.fail"])
async def test_reading_a_result_again_brings_back_the_labels_that_were_cleared(local, tool):
    agent = await local.agent(["notes.*"])
    read = await agent.call(tool)
    assert not await may_mail(agent)
    await local.act("clear_seen", client_id=agent.client_id)
    assert await may_mail(agent)
    assert (await agent.inspect(read)).result == {}
    assert not await may_mail(agent)


async def test_a_result_that_comes_after_the_clearing_brings_its_labels(local):
    agent = await local.agent(["notes.*"])
    running = await agent.call("notes.slow")
    await local.act("clear_seen", client_id=agent.client_id)
    local.answered.set()
    assert (await agent.inspect(running, 10)).result is True
    assert not await may_mail(agent)


async def test_a_result_that_is_withheld_brings_no_label_back(local):
    agent = await local.agent(["notes.*"])
    read = await agent.call("notes.read")
    renewed = agent.under((await local.act("renew", grant_id=agent.grant_id))["grant_id"])
    await local.act("clear_seen", client_id=agent.client_id)
    assert (await renewed.inspect(read)).error.code == "withheld"
    assert await may_mail(renewed)
