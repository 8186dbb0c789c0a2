import asyncio
import json
import socket
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.forking import Forked
from tests.harness import local_host
from tests.upstream.support import HERE, governed

pytestmark = pytest.mark.anyio

SDK_SERVER = [sys.executable, str(HERE / "sdk_server.py")]
SMALL_RESULTS = "[bounds]\nresult_bytes = 100000\n"


@contextmanager
def http_server(listener, *mode):
    streams = {"stdin": listener, "stdout": sys.__stderr__, "stderr": sys.__stderr__}
    server = Forked(mode, script=HERE / "sdk_server.py", **streams)
    try:
        yield server
    finally:
        server.kill()
        server.wait(30)


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setenv("SDK_TOKEN", "open-sesame")
    with socket.create_server(("127.0.0.1", 0)) as bound:
        yield bound


def over_http(listener):
    return f"""{SMALL_RESULTS}[upstreams.sdk]
url = "http://127.0.0.1:{listener.getsockname()[1]}/mcp"
headers = {{ Authorization = {{ env = "SDK_TOKEN", prefix = "Bearer " }} }}
band = "standard"
"""


async def passes_results_and_withholds_large_ones(agent):
    added = await agent.result("sdk.add", {"a": 9007199254740992})
    assert added["structuredContent"] == {"result": 9007199254740993}
    assert set(added) <= {"content", "structuredContent", "isError"}
    flooded = await agent.call("sdk.flood", {"size": 3 << 20})
    assert (flooded.status, flooded.error.code, flooded.result) == ("succeeded", "withheld", None)
    assert (await agent.call("sdk.add", {"a": 1})).status == "succeeded"


async def notices_a_new_tool(host, agent):
    await agent.result("sdk.grow")
    async with asyncio.timeout(20):
        while host.host.health()["upstreams"]["sdk"]["held_back"] != ["sprout"]:
            await asyncio.sleep(0.01)


async def test_a_server_of_the_stateless_era_on_stdio(tmp_path):
    config = f'{SMALL_RESULTS}[upstreams.sdk]\ncommand = {json.dumps(SDK_SERVER)}\nband = "standard"'
    async with governed(tmp_path, config) as (host, agent):
        await passes_results_and_withholds_large_ones(agent)
        await notices_a_new_tool(host, agent)


async def test_a_server_of_the_stateless_era_on_http(tmp_path, listener, monkeypatch):
    with http_server(listener, "json", "modern") as server:
        async with governed(tmp_path, over_http(listener)) as (host, agent):
            await passes_results_and_withholds_large_ones(agent)
            await notices_a_new_tool(host, agent)

            timed_out = await agent.call("sdk.die")
            assert timed_out.status == "unknown"
            assert "HTTP 504" in timed_out.error.message

            monkeypatch.setenv("SDK_TOKEN", "mistyped")
            assert "HTTP 401" in (await host.perform("review_upstream", {"name": "sdk"})).error.message

            server.kill()
            server.wait(30)
            listener.close()
            unsent = await agent.call("sdk.add", {"a": 1})
            assert (unsent.status, unsent.error.code) == ("failed", "upstream_unavailable")


async def test_a_server_with_sessions_on_http_may_restart(tmp_path, listener):
    with ExitStack() as servers:  # The second outlives the host, which would wait for its goodbye.
        first = servers.enter_context(http_server(listener, "sse", "legacy"))
        async with governed(tmp_path, over_http(listener)) as (_, agent):
            await passes_results_and_withholds_large_ones(agent)
            assert (await agent.call("sdk.die")).status == "unknown"
            first.wait(30)
            servers.enter_context(http_server(listener, "sse", "legacy"))
            assert (await agent.result("sdk.add", {"a": 2}))["structuredContent"] == {"result": 3}


async def test_a_host_with_no_accepted_upstream_starts_nothing(tmp_path):
    async with local_host(
        tmp_path, config=f'[upstreams.s]\ncommand = ["touch", "{tmp_path}/started"]'
    ) as host:
        assert (await host.act("status"))["upstreams"]["s"]["state"] == "not accepted"
    assert not (tmp_path / "started").exists()
