"""What a server sends between a call and its result, in both eras and on both transports."""

import asyncio
import json
import socket
import sys
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import json as strict_json

from broker.domain.errors import Refusal
from broker.domain.operations import Progress
from broker.upstream.surrogates import mended
from tests.forking import Forked
from tests.upstream.support import HERE, governed

pytestmark = pytest.mark.anyio

SERVERS = ["legacy-stdio", "legacy-http", "modern-stdio", "modern-http"]
ACCEPTED = {"action": "accept", "content": {"name": "Ada", "age": 30}}
BOTH_WAYS = pytest.mark.parametrize(
    "tool", [f"{server}.{name}" for server in SERVERS for name in ("ask", "task")]
)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def host(tmp_path_factory):
    script, config = HERE / "asking_server.py", "[bounds]\napproval_wait_s = 300\n"
    with ExitStack() as stack:
        for name in SERVERS:
            mode = name.split("-")
            where = f"command = {json.dumps([sys.executable, str(script), *mode])}"
            if "http" in mode:
                listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                server = Forked(
                    mode, script=script, stdin=listener, stdout=sys.__stderr__, stderr=sys.__stderr__
                )
                stack.callback(server.wait, 30)
                stack.callback(server.kill)
                where = f'url = "http://127.0.0.1:{listener.getsockname()[1]}/mcp"'
            config += f'[upstreams.{name}]\n{where}\nband = "standard"\n'
        config += "[upstreams.modern-http.tools.ask]\ntimeout_s = 1.5\n"
        async with governed(tmp_path_factory.mktemp("asking"), config) as (host, _):
            for person in ("ada", "bob"):
                await host.add_person(person)
            yield host


async def agent_for(host, person="ada"):
    return await host.agent([f"{name}.*" for name in SERVERS], on_behalf_of=person)


async def until(agent, operation, probe):
    async with asyncio.timeout(20):
        while not probe(operation := await agent.inspect(operation)):
            assert not operation.finished, operation
            await asyncio.sleep(0.01)
    return operation


async def asked(agent, tool):
    return await until(agent, await agent.call(tool, wait_s=0), lambda operation: operation.waiting)


async def fill_in(host, agent, operation, person, **data):
    named = {"client_id": agent.client_id, "operation_id": operation.operation_id}
    return await host.perform("answer", {**named, "action": "accept", "data": data}, person=person)


async def heard_by_the_server(agent, operation):
    ended = await agent.inspect(operation, 20)
    assert ended.status == "succeeded", ended.error
    return json.loads(ended.result["content"][0]["text"])


@BOTH_WAYS
async def test_a_form_goes_to_the_person_acted_for_and_their_answer_to_the_server(host, tool):
    agent = await agent_for(host)
    operation = await asked(agent, tool)
    item = host.store.inbox.get((agent.client_id, operation.operation_id))
    assert (operation.status, item.assigned_people, item.arguments["description"]) == (
        "running",
        ("ada",),
        "Who are you?",
    )
    for other in ("bob", None):
        assert (await fill_in(host, agent, operation, other, name="Eve")).error.code == "not_yours"
    assert (await host.resolve(agent, operation, person="ada")).error.code == "not_an_approval"
    await fill_in(host, agent, operation, "ada", name="Ada")
    assert await heard_by_the_server(agent, operation) == ACCEPTED


@pytest.mark.parametrize("server", ["legacy-stdio", "modern-http"])
async def test_a_server_learns_that_its_form_was_declined_or_lapsed_and_not_why(host, server):
    agent = await agent_for(host)
    operation = await asked(agent, f"{server}.ask")
    with pytest.raises(Refusal, match="not filled in correctly"):
        await fill_in(host, agent, operation, "ada", age=3)
    await host.resolve(agent, operation, "deny", person="ada", reason="private")
    assert await heard_by_the_server(agent, operation) == {"action": "decline"}
    operation = await asked(agent, f"{server}.ask")
    await host.pass_time(host.gate.bounds.approval_wait_s + 1)
    assert await heard_by_the_server(agent, operation) == {"action": "cancel"}


async def test_a_persons_time_does_not_count_against_the_server(host):
    agent = await agent_for(host)
    operation = await asked(agent, "modern-http.ask")
    assert (await agent.inspect(operation, 1.6)).status == "running"
    await fill_in(host, agent, operation, "ada", name="Ada")
    assert await heard_by_the_server(agent, operation) == ACCEPTED


@pytest.mark.parametrize("server", SERVERS)
async def test_cancelling_takes_back_the_form_and_cancels_the_task(host, server):
    agent = await agent_for(host)
    operation = await asked(agent, f"{server}.task")
    await agent.cancel(operation)
    assert (await agent.inspect(operation, 20)).status == "unknown"
    assert host.store.inbox.count(agent.client_id) == 0
    assert len(await heard_by_the_server(agent, await agent.call(f"{server}.cancelled"))) == 1


@pytest.mark.parametrize("server", SERVERS)
async def test_progress_arrives_and_a_form_never_reaches_the_person_of_another_call(host, server):
    bobs, adas = await agent_for(host, "bob"), await agent_for(host)
    idle = await bobs.call(f"{server}.idle", progress_after=-1)
    assert idle.progress == Progress(25, 100)
    if server == "legacy-stdio":  # Nothing there says which call a form is for.
        assert await heard_by_the_server(adas, await adas.call(f"{server}.ask")) == {"action": "cancel"}
    else:
        await adas.cancel(await asked(adas, f"{server}.ask"))
    assert host.store.inbox.count(bobs.client_id) == 0
    await bobs.cancel(idle)
    await bobs.inspect(idle, 20)


async def test_a_call_that_only_hands_back_its_state_goes_on_to_its_result(host):
    agent = await agent_for(host)
    assert await heard_by_the_server(agent, await agent.call("modern-stdio.resume")) == "xxx"
    refused = await agent.call("modern-stdio.sample")
    assert (refused.status, "sampling or roots" in refused.error.message) == ("unknown", True)


@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "ude00", "a"]), max_size=8).map("".join))
def test_only_a_lone_half_of_an_emoji_is_replaced(text):
    right = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert strict_json.decode(mended(json.dumps(text).encode())) == right
