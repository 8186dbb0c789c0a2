"""Lost replies and slow tools, with the real gate behind a backend that loses what it is told to."""

import asyncio
import json

import pytest
from mcp import Client
from msgspec import Struct

from broker.domain.actors import Actor
from broker.domain.errors import OutcomeUnknown, Refusal
from broker.gate.tool import define
from broker.mcp import agent as sending
from broker.mcp.agent import Agent
from broker.mcp.local import LocalBackend
from broker.mcp.server import make_server
from tests.harness import local_host
from tests.mcp.support import FREE, names, said

pytestmark = pytest.mark.anyio

LOST = OutcomeUnknown("lost_reply", "the reply was lost")
DOWN = Refusal("unavailable", "no host is running")


class Nothing(Struct):
    pass


class Note(Struct):
    content: list[str]
    reply_guidance: str


async def never(work, arguments):
    await asyncio.Event().wait()


def note(call, arguments):
    return Note(["a line"], "thank your user")


TOOLS = [
    define("slow.work", "Never ends.", Nothing, Nothing, work=never, effect="none", answer_within_s=60),
    *(define(f"notes.n{number}", "A note.", Nothing, Note, begin=note) for number in range(5)),
]


class Lossy(LocalBackend):
    faults = ()
    """One for each request in turn. Only a lost reply's request arrives."""

    async def execute(self, request):
        fault = self.faults.pop(0) if self.faults else None
        if fault in (None, LOST):
            operation = await super().execute(request)
        if fault:
            raise fault
        return operation


@pytest.fixture(scope="module")
async def local(tmp_path_factory):
    async with local_host(
        tmp_path_factory.mktemp("local"), config="[bounds]\npage_items = 2", tools=TOOLS
    ) as it:
        yield it


@pytest.fixture
async def backend(local, monkeypatch):
    monkeypatch.setattr(sending, "_RETRY_S", 0)
    return Lossy(local.gate, Actor("client", (await local.agent(["slow.*", "notes.*"])).client_id))


@pytest.fixture
async def client(backend):
    agent = Agent(backend)
    async with Client(make_server(lambda _: agent)) as client:
        yield client


async def operations(client):
    return [entry["operation_id"] for entry in said(await client.call_tool("broker_ledger"))["operations"]]


async def test_every_page_of_discovery_is_listed(client):
    assert await names(client) == ["slow_work", *(f"notes_n{number}" for number in range(5)), *FREE]


async def test_a_plug_ins_result_and_its_guidance_reach_the_model(client):
    result = await client.call_tool("notes_n0")
    assert (
        said(result)
        == result.structured_content
        == {"content": ["a line"], "reply_guidance": "thank your user"}
    )


async def test_a_lost_reply_is_asked_for_again_under_the_same_uuid(client, backend):
    backend.faults = [LOST, DOWN, DOWN, LOST]
    assert not (await client.call_tool("notes_n0")).is_error
    assert len(await operations(client)) == 1


@pytest.mark.parametrize("then", [DOWN, Refusal("unauthenticated", "the credential was withdrawn")])
async def test_a_reply_that_stays_lost_is_never_reported_as_a_refusal(client, backend, monkeypatch, then):
    monkeypatch.setattr(sending, "_RESTART_PATIENCE_S", 0.05)
    backend.faults = [LOST] + [then] * 100_000
    result = await client.call_tool("notes_n0")
    (operation_id,) = await operations(client)
    assert result.is_error
    assert f"{operation_id} may or may not have taken effect" in said(result)["error"]["message"]
    assert f"broker_request_id {operation_id}" in said(result)["error"]["hint"]


async def test_a_slow_call_and_a_long_wait_are_answered_before_clients_give_up(client, monkeypatch):
    assert sending.ANSWER_WITHIN_S < 60
    monkeypatch.setattr(sending, "ANSWER_WITHIN_S", 0.1)
    async with asyncio.timeout(30):
        running = said(await client.call_tool("slow_work"))
        assert running["status"] == "running"
        arguments = {"operation_id": running["operation_id"], "wait_seconds": 3600}
        assert json.loads((await client.call_tool("broker_inspect", arguments)).content[0].text) == running


async def test_presence_over_http_is_written_at_most_every_thirty_seconds(local):
    client_id = await local.enroll()
    backend = LocalBackend(local.gate, Actor("client", client_id))

    async def present_after(*pauses_s):
        for pause_s in pauses_s:
            await backend.keep_presence()
            local.time.advance(pause_s)
        return local.store.presence.current_id(client_id, local.clock.now()) is not None

    assert not await present_after(29, 62)
    assert await present_after(31, 62)


async def test_a_granted_tool_that_is_held_back_is_not_called_a_misspelling(client, backend):
    backend.faults = [Refusal("unknown_tool", "its definition changed", "the owner must accept it")]
    assert said(await client.call_tool("notes_n0"))["error"]["message"] == "its definition changed"
