"""What is particular to `broker mcp`: a process with a life of its own."""

import json
import signal
from contextlib import ExitStack
from uuid import uuid4

import anyio
import pytest

from broker.mcp import stdio
from tests.harness import GOAL, HostProcess, terms
from tests.mcp.support import (
    FREE,
    HELLO,
    TOOLS,
    Proxy,
    bare_http,
    names,
    over_http,
    over_stdio,
    request,
    said,
    soon,
)

pytestmark = pytest.mark.anyio

NOISY = """
import atexit, os, sys

def noise(event, arguments):
    if event == "open" and str(arguments[0]).endswith("host.json"):
        os.write(1, b"noise on a call\\n")
    if event == "import" and arguments[0] == "mcp":
        print("noise on import", flush=True)

sys.addaudithook(noise)
atexit.register(lambda: print("loaded:", *sys.modules))
"""


def call(proxy, name, **arguments):
    return proxy.ask(request("tools/call", {"name": name, "arguments": arguments}))["result"]


def test_piped_requests_get_a_clean_stream_from_a_light_process(host):
    agent = host.agent(TOOLS)
    lines = [request("initialize", HELLO, 1), b'{"jsonrpc": "2.0", "method": "notifications/initialized"}']
    lines += [request("tools/list", {}, 2), request("tools/call", {"name": "tasks_discover"}, 3)]
    with Proxy(
        host, agent.credential, "--domain", "tasks", "--grant", agent.grant_id, prelude=NOISY
    ) as proxy:
        output, errors = proxy.communicate(b"\n".join(lines), timeout=60)
    replies = {reply["id"]: reply["result"] for reply in map(json.loads, output.splitlines())}
    assert replies[1]["capabilities"]["tools"] == {"listChanged": True}
    assert [tool["name"] for tool in replies[2]["tools"]] == ["tasks_discover", *FREE]
    assert not replies[3]["isError"]
    assert proxy.returncode == 0
    assert b"noise on a call" in errors
    assert b"noise on import" in errors
    loaded = set(errors.decode().partition("loaded:")[2].split())
    assert "mcp" in loaded
    assert not loaded & {"litestar", "duckdb", "mujoco", "cedarpy", "broker.host", "broker.gate"}


async def test_no_answer_is_awaited_to_a_cancelled_request(tmp_path, monkeypatch):
    monkeypatch.setattr(stdio, "_LAST_ANSWERS_S", 3600)
    cancel = b'{"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}}'
    (tmp_path / "lines").write_bytes(request("ping", {}, 7) + b"\n" + cancel)
    incoming, received = anyio.create_memory_object_stream(2)
    with (tmp_path / "lines").open("r+b") as file, received, anyio.fail_after(30):
        await stdio.Wire(file.fileno(), file.fileno()).read(incoming)
        assert [sent.message.method async for sent in received] == ["ping", "notifications/cancelled"]


async def test_several_proxies_and_an_auditor_share_one_budget_and_each_ends_its_own_presence(host):
    agent, key = host.agent(TOOLS, calls=3), uuid4().hex
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(host, agent.credential)) for _ in range(3)]
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, host.sql, "SELECT count(*) FROM receipts")
            await anyio.lowlevel.checkpoint()
            counts = [
                await anyio.to_thread.run_sync(lambda p=proxy: call(p.greet(), "test_count", key=key))
                for proxy in proxies
            ]
        assert [count["structuredContent"]["count"] for count in counts] == [1, 2, 3]
        assert "limit-tool-calls" in call(proxies[0], "tasks_discover")["content"][0]["text"]

        closed, signalled, abandoned = proxies
        closed.stdin.close()
        signalled.send_signal(signal.SIGTERM)
        assert (closed.wait(30), signalled.wait(30)) == (0, 0)
        assert agent.readiness().present
        abandoned.stdout.close()
        abandoned.send(request("ping", {}))
        assert abandoned.wait(30) == 0
        assert not agent.readiness().present
        assert [proxy.stderr.read() for proxy in proxies] == [b""] * 3
    async with over_http(host, agent) as client:
        assert said(await client.call_tool("tasks_discover"))["error"]["rules"] == ["limit-tool-calls"]


async def test_an_approval_after_the_client_left_runs_the_call_once_and_decides_it_again(host):
    agent, key = host.agent(TOOLS, calls=1), f"ask {uuid4()}"
    with Proxy(host, agent.credential) as proxy:
        proxy.greet()
        waiting = [call(proxy, "test_count", key=k)["structuredContent"] for k in (key, f"{key} too")]
        proxy.stdin.close()
        proxy.wait(30)
    assert not agent.readiness().present
    for pending in waiting:
        target = {"client_id": agent.client_id, "operation_id": pending["operation_id"]}
        host.act("resolve", **target, decision="approve")
    async with over_http(host, agent) as client:
        first, second = [
            await client.call_tool("broker_inspect", {"operation_id": p["operation_id"], "wait_seconds": 30})
            for p in waiting
        ]
    assert said(first)["count"] == 1
    assert said(second)["error"]["rules"] == ["limit-tool-calls"]


async def test_a_listener_hears_that_the_list_changed(host):
    client_id, credential = host.enroll()
    async with over_stdio(host, credential) as client, client.listen(tools_list_changed=True) as changes:
        assert await names(client) == FREE
        assert said(await client.call_tool("tasks_discover"))["error"]["code"] == "no_live_grant"
        host.act("delegate", client_id=client_id, policy=terms(["tasks.*"]))
        with anyio.fail_after(30):
            await anext(aiter(changes))
        assert await names(client) == ["tasks_discover", *FREE]


async def test_it_starts_before_the_host_and_outlives_it(tmp_path):
    host, credential, heard = HostProcess(tmp_path), tmp_path / "agent.json", []

    async def hear(message):
        heard.append(message.method)

    async def problem():
        return said(await client.call_tool("broker_readiness"))["problem"]

    async with over_stdio(host, credential, "initialize", message_handler=hear) as client:
        assert await names(client) == FREE
        assert "broker serve" in (await problem())["hint"]
        with host:
            assert "cannot read the credential" in (await problem())["message"]
            agent = host.agent()
            credential.write_bytes(agent.credential.read_bytes())
            heard.clear()
            assert await soon(lambda: heard) == ["notifications/tools/list_changed"]
            tools = await names(client)
            saved = said(await client.call_tool("experiments_save", GOAL))
            with bare_http(host, agent) as http:
                assert http.post("/mcp").status_code == 404, "/mcp is served only with --http-mcp"

            host.kill()
            assert said(await client.call_tool("tasks_discover"))["error"]["code"] == "unavailable"
            assert await names(client) == tools
            host.start()
            assert not (
                await client.call_tool("experiments_prepare", {"revision": saved["revision"]})
            ).is_error
