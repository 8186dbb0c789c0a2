"""How many calls an approval costs: by broker_inspect, with progress, and as a task."""

import asyncio
import json
from uuid import uuid4

import mcp_types as types
import pytest
from mcp import Client
from msgspec import Struct

from broker.domain.actors import Actor
from broker.gate.tool import define
from broker.mcp import agent as sending
from broker.mcp.agent import Agent
from broker.mcp.asking import TASKS
from broker.mcp.local import LocalBackend
from broker.mcp.server import make_server
from tests.harness import local_host
from tests.mcp.support import bare_http, operation, over_http, over_stdio, request

pytestmark = pytest.mark.anyio


class Nothing(Struct):
    pass


async def unhurried(work, arguments):
    await asyncio.sleep(0.2)
    return Nothing()


@pytest.fixture(scope="module")
async def local(tmp_path_factory):
    tools = [define("slow.work", "Takes a moment.", Nothing, Nothing, work=unhurried, band="elevated")]
    async with local_host(tmp_path_factory.mktemp("waiting"), tools=tools) as it:
        yield it


async def approve(local, agent, after_s):
    await asyncio.sleep(after_s)
    while not (keys := local.store.inbox.keys_of(agent.client_id)):
        await asyncio.sleep(0.01)
    await local.act("resolve", client_id=keys[0][0], operation_id=keys[0][1], decision="approve")


@pytest.mark.parametrize(
    ("hears", "answer_within_s", "approved_after_s", "calls"),
    [(False, 30, 0.3, 2), (True, 30, 0, 1), (True, 0.2, 0.8, 2)],
)
async def test_a_wait_goes_through_the_approval_to_the_end(
    local, monkeypatch, hears, answer_within_s, approved_after_s, calls
):
    monkeypatch.setattr(sending, "ANSWER_WITHIN_S", answer_within_s)
    agent, heard = await local.agent(["slow.*"]), []

    async def hear(*progress):
        heard.append(progress)

    session, options = (
        Agent(LocalBackend(local.gate, Actor("client", agent.client_id))),
        {"progress_callback": hear} if hears else {},
    )
    async with Client(make_server(lambda _: session), mode="legacy") as client, asyncio.TaskGroup() as group:
        group.create_task(approve(local, agent, approved_after_s))
        replies = [await client.call_tool("slow_work", **options)]
        while (last := operation(replies[-1]))["status"] != "succeeded":
            arguments = {"operation_id": last["operation_id"], "wait_seconds": 600}
            replies.append(await client.call_tool("broker_inspect", arguments, **options))
    assert len(replies) == calls
    assert not hears or heard[0][2].startswith("waiting for a person")


@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_an_upstreams_progress_arrives_without_its_words(host, transport):
    agent, heard = host.agent(["test.*"]), []

    async def hear(*progress):
        heard.append(progress)

    async with (
        over_http(host, agent) if transport == "http" else over_stdio(host, agent.credential) as client
    ):
        result = await client.call_tool("test_tool_with_progress", progress_callback=hear)
    assert result.content[0].text == "test tool_with_progress"
    figures = [progress for progress, _, _ in heard]
    assert (figures == sorted(set(figures)), figures[0] < 100, heard[-1]) == (True, True, (100, 100, None))
    assert "the server's words" not in str(heard)


def test_a_client_with_the_extension_gets_a_task_for_a_call_that_waits(host):
    agent = host.agent(["test.*"])

    def send(method, params, extensions=(TASKS,)):
        meta = {
            types.PROTOCOL_VERSION_META_KEY: "2026-07-28",
            types.CLIENT_CAPABILITIES_META_KEY: {"extensions": {name: {} for name in extensions}},
        }
        name = params.get("name") or params["taskId"]
        headers = {"mcp-protocol-version": "2026-07-28", "mcp-method": method, "mcp-name": name}
        reply = json.loads(
            http.post("/mcp", content=request(method, params | {"_meta": meta}), headers=headers).text
        )
        return reply.get("result") or reply["error"]["code"]

    def waiting():
        task = send("tools/call", {"name": "test_count", "arguments": {"key": f"ask {uuid4()}"}})
        assert (task["resultType"], task["status"]) == ("task", "working")
        return {"taskId": task["taskId"]}

    with bare_http(host, agent) as http:
        assert send("tools/call", {"name": "test_simple_text"})["resultType"] == "complete"
        task = waiting()
        assert "needs approval" in send("tasks/get", task)["statusMessage"]
        assert send("tasks/get", task)["ttlMs"] is None
        assert send("tasks/get", task, ()) == types.MISSING_REQUIRED_CLIENT_CAPABILITY
        send("tasks/update", task | {"inputResponses": {"approval": {"action": "accept"}}})
        assert agent.inspect(task["taskId"]).status == "pending_approval"
        host.act("resolve", client_id=agent.client_id, operation_id=task["taskId"], decision="approve")
        agent.inspect(task["taskId"], 30)
        assert send("tasks/get", task)["result"]["structuredContent"] == {"count": 1, "again": 1}
        send("tasks/cancel", task := waiting())
        assert send("tasks/get", task)["status"] == "cancelled"
        assert send("tasks/get", {"taskId": "none"}) == types.INVALID_PARAMS
