"""Servers that work in their users' clients, and once did not behind the gate."""

import asyncio
import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

from broker.upstream import transports
from tests.harness import eventually, local_host
from tests.upstream.authorization import serving
from tests.upstream.support import (
    ACT,
    NODE_ON_LOOPBACK,
    JsonHandler,
    Scripted,
    governed,
    real_server,
    tool,
    upstream_cli,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def everything(mode, port, folder):
    env = NODE_ON_LOOPBACK | {"PORT": str(port)}
    log = folder / "everything.log"
    with (
        log.open("w") as out,
        subprocess.Popen([real_server("everything"), mode], env=env, stdout=out, stderr=out) as server,
    ):
        try:
            eventually(lambda: f"port {port}" in log.read_text(), 60)
            yield server
        finally:
            server.kill()


def at(url):
    return f'[upstreams.s]\nurl = "{url}"\nband = "standard"\n'


async def echo(agent, message):
    return (await agent.result("s.echo", {"message": message}))["content"][0]["text"]


@pytest.mark.parametrize(("mode", "path"), [("streamableHttp", "mcp"), ("sse", "sse")])
async def test_the_official_server_may_restart_and_is_missed_when_killed(
    tmp_path, port, monkeypatch, mode, path
):
    with ExitStack() as servers:
        servers.enter_context(everything(mode, port, tmp_path))
        async with governed(tmp_path, at(f"http://127.0.0.1:{port}/{path}")) as (host, agent):
            assert await echo(agent, "one") == "Echo: one"
            servers.close()
            await asyncio.to_thread(servers.enter_context, everything(mode, port, tmp_path))
            assert transports.HEARTBEAT_S <= 20
            monkeypatch.setattr(transports, "HEARTBEAT_S", 0.05)
            assert await echo(agent, "two") == "Echo: two"

            servers.close()
            async with asyncio.timeout(15):
                while host.host.health()["upstreams"]["s"]["state"] != "down":
                    await asyncio.sleep(0.01)


def plain(calls, session=("one",)):
    """It has sessions, lives at `/mcp/`, and answers a bad call with HTTP 400."""

    async def application(scope, receive, send):
        if scope["type"] != "http":
            return
        answer = Response(status_code=405)
        if scope["path"] == "/mcp":
            answer = RedirectResponse("/mcp/")
        elif scope["path"] != "/mcp/":
            answer = Response(status_code=404)
        elif scope["method"] == "POST":
            request = await Request(scope, receive).json()
            if dict(scope["headers"]).get(b"mcp-session-id") not in (None, session[0].encode()):
                await Response(status_code=400)(scope, receive, send)
                return
            result = (JsonHandler.ANSWERS | {"ping": {}, "tools/call": {"content": []}}).get(
                request["method"]
            )
            if request["method"] == "tools/call":
                calls.append(request["params"]["arguments"])
                result = None if calls[-1] else result
            outcome = (
                {"error": {"code": -32602, "message": "bad call"}} if result is None else {"result": result}
            )
            body = {"jsonrpc": "2.0", "id": request.get("id")} | outcome
            status = 202 if "id" not in request else 400 if result is None else 200
            answer = JSONResponse(body, status, {"mcp-session-id": session[0]})
        await answer(scope, receive, send)

    return lambda _: application


async def test_a_redirect_within_the_origin_is_followed_and_no_call_runs_twice(tmp_path):
    calls, session = [], ["one"]
    with serving(plain(calls, session)) as origin:
        async with governed(tmp_path, at(f"{origin}/mcp")) as (_, agent):
            assert (await agent.call("s.act")).status == "succeeded"
            assert (await agent.call("s.act", {"do": "wrong"})).error.message == "bad call"
            session[0] = "two"
            assert (await agent.call("s.act")).status == "succeeded"
    assert calls == [{}, {"do": "wrong"}, {}]


def test_a_url_that_speaks_neither_transport_gives_its_first_answer(tmp_path):
    with serving(plain([])) as origin:
        assert "it answered: Not Found" in upstream_cli(tmp_path, "add", "s", "--url", origin, "--yes").stderr


def test_an_entry_of_the_older_transport_is_imported(tmp_path, port):
    entry = {"type": "sse", "url": f"http://127.0.0.1:{port}/sse"}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"s": entry}}))
    with everything("sse", port, tmp_path):
        done = upstream_cli(tmp_path / "workspace", "import", tmp_path / "mcp.json", "--yes")
    assert (done.exit_code, "accepted `s`" in done.stderr) == (0, True), done.output


async def test_a_program_that_ends_when_probed_is_started_again_without_the_probe(tmp_path):
    async with governed(tmp_path, Scripted(tmp_path / "s", strict=True).table()) as (_, agent):
        assert (await agent.call("s.act")).status == "succeeded"


async def test_odd_lists_lose_no_sound_tool(tmp_path):
    server = Scripted(tmp_path / "s")
    a, b = [tool("a")], [tool("b")]
    lists = {
        "an empty cursor": {"first": {"tools": a, "nextCursor": ""}, "": {"tools": b}},
        "that means the end": {at: {"tools": a + b, "nextCursor": ""} for at in ("first", "")},
        "on the last page": {at: {"tools": a, "nextCursor": "2"} for at in ("first", "")}
        | {"2": {"tools": b, "nextCursor": ""}},
        "no schema": {"first": {"tools": [*a, {"name": "b"}]}},
        "no type": {"first": {"tools": [*a, {"name": "b", "inputSchema": {"properties": {}}}]}},
        "an odd output": {"first": {"tools": [*a, b[0] | {"outputSchema": {"type": "array"}}]}},
        "no tools at all": {"first": {"tools": [*a, None, {}, ACT | {"inputSchema": {"type": "array"}}, *b]}},
    }
    async with local_host(tmp_path, config=server.table()) as host:
        for kind, pages in lists.items():
            server.offer(pages=pages)
            assert list((await host.act("review_upstream", name="s"))["tools"]) == ["a", "b"], kind


async def test_odd_tools_can_be_called_and_odd_results_arrive(tmp_path):
    fields = {
        "branch": {"type": "string", "nullable": True, "default": "main"},
        "name": {"type": "string", "pattern": r"^\p{L}+$"},
        "slug": {"type": "string", "pattern": r"^[\w-.]+$"},
        "price": {"type": "number", "multipleOf": 0.01},
    }
    server = Scripted(
        tmp_path / "s", ACT, {"name": "bare"}, {"name": "odd", "inputSchema": {"properties": fields}}
    )
    sent = {"branch": None, "name": "Zoë", "slug": "a-b.c", "price": 19.99}
    async with governed(tmp_path, server.table()) as (_, agent):
        for name, arguments in (("s.bare", {}), ("s.odd", sent), ("s.odd", {})):
            await agent.result(name, arguments)
        assert server.calls == [{}, sent, {"branch": "main"}]
        for result in ({}, {"structuredContent": {"a": 7}}, {"content": None}):
            arrived = await agent.result("s.act", {"do": "return", "result": result})
            assert arrived.get("structuredContent") == result.get("structuredContent")
            assert arrived["content"] == []
