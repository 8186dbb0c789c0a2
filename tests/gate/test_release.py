"""Whatever a tool says is disclosure, however its operation ends."""

import asyncio

import pytest

from broker.plugin import Failure, Fields, OutcomeUnknown, tool
from tests.harness import local_host
from tests.promise.support import used

pytestmark = pytest.mark.anyio

TEXT = "the balance is 1,234"


class How(Fields):
    ending: str


@tool("bank.pay", band="standard")
async def pay(how: How) -> How:
    """Ends badly."""
    if how.ending == "never":
        await asyncio.Event().wait()
    raise {"failed": Failure, "unknown": OutcomeUnknown}[how.ending]("no_luck", TEXT)


@pytest.fixture(scope="module")
async def local(tmp_path_factory):
    async with local_host(tmp_path_factory.mktemp("release"), tools=[pay]) as host:
        yield host


@pytest.mark.parametrize("ending", ["failed", "unknown"])
async def test_a_tools_words_are_charged_and_each_delivery_is_decided(local, ending):
    agent = await local.agent(["bank.*"])
    ended = await agent.call("bank.pay", {"ending": ending})
    assert (ended.status, ended.error.message) == (ending, TEXT)
    assert used(local, agent).transmission_bytes == local.receipts[-1].transmitted_bytes == len(TEXT)
    assert (await agent.inspect(ended)).error.message == TEXT
    await local.act("revoke", grant_id=agent.grant_id)
    later = await agent.inspect(ended)
    assert (later.status, later.error.code, later.error.rules) == (ending, "withheld", ("revoked",))


@pytest.mark.parametrize("ending", ["failed", "unknown"])
async def test_a_tools_words_that_do_not_fit_are_withheld(local, ending):
    agent = await local.agent(["bank.*"], size=len(TEXT) - 1)
    ended = await agent.call("bank.pay", {"ending": ending})
    assert (ended.status, ended.error.code) == (ending, "withheld")
    assert TEXT not in repr([ended, await agent.inspect(ended), local.receipts[-1]])
    assert used(local, agent).transmission_bytes == 0


async def test_the_brokers_own_word_on_an_unknown_outcome_is_free_and_outlasts_the_grant(local):
    agent = await local.agent(["bank.*"], size=1)
    running = await agent.call("bank.pay", {"ending": "never"}, wait_s=0.01)
    await local.act("revoke", grant_id=agent.grant_id)
    ended = await agent.inspect(running, 10)
    assert (ended.status, ended.error.code) == ("unknown", "outcome_unknown")
    assert used(local, agent).transmission_bytes == 0
