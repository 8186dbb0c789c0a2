"""A governed call through /mcp, beside FastMCP's shared-session proxy on the same echo upstream.

The broker's side has TLS, a bearer token, two Cedar decisions and two receipts on disk. FastMCP's has none
of them. It is installed under .tools/, in an environment of its own, on first use.
"""

import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.call import drained
from benchmarks.load import Load, post_load
from benchmarks.report import Figure, main
from broker.connection import read_token
from tests.harness import HostProcess

FASTMCP = "4.2.10"
ERAS = ["2025-11-25", "2026-07-28"]

# Without the SDK, whose stdio server would be the slowest part and hide the difference between the gateways.
ECHO = """
import json, sys

SAY = {"name": "say", "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}}
ABOUT = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
ANSWERS = {
    "initialize": lambda _: ABOUT | {"serverInfo": {"name": "echo", "version": "1"}},
    "tools/list": lambda _: {"tools": [SAY]},
    "tools/call": lambda call: {"content": [{"type": "text", "text": call["arguments"]["text"]}]},
    "ping": lambda _: {},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        if answer := ANSWERS.get(request["method"]):
            reply = {"result": answer(request.get("params"))}
        else:
            reply = {"error": {"code": -32601, "message": "no such method"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
UPSTREAM = [sys.executable, "-c", ECHO]

# Its quickest setting: one upstream session for all, no sessions of its own, JSON replies, uvloop.
PROXY = """
import asyncio, socket, sys
import uvicorn, uvloop
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

async def serve():
    async with Client(StdioTransport(sys.argv[1], sys.argv[2:])) as shared:
        app = create_proxy(shared).http_app(stateless_http=True, json_response=True)
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(app, http="httptools", log_level="warning"))
        serving = asyncio.create_task(server.serve([listener]))
        print(listener.getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)
        server.should_exit = True
        await serving

uvloop.run(serve())
"""


def _fastmcp_python() -> Path:
    folder = Path(__file__).parents[1] / ".tools" / f"fastmcp-{FASTMCP}"
    python, installed = folder / "bin" / "python", folder / "installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = [f"fastmcp=={FASTMCP}", "uvloop", "httptools"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        installed.touch()
    return python


@contextmanager
def fastmcp_proxy(folder: str) -> Iterator[str]:
    command = [_fastmcp_python(), "-c", PROXY, *UPSTREAM]
    quiet = {"FASTMCP_LOG_LEVEL": "WARNING", "FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_HOME": folder}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=quiet) as proxy:
        yield f"http://127.0.0.1:{int(proxy.stdout.readline())}/mcp"


def echoes(url: str, tool: str, era: str, connections: int, seconds: float, token="", tls=None) -> Load:
    params = {"name": tool, "arguments": {"text": "hello"}}
    headers = {"accept": "application/json, text/event-stream", "mcp-protocol-version": era}
    if era >= "2026":
        headers |= {"mcp-method": "tools/call", "mcp-name": tool}
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": era,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    if token:
        headers["authorization"] = f"Bearer {token}"
    call = b'{"jsonrpc":"2.0","id":%%d,"method":"tools/call","params":%s}' % json.dumps(params).encode()
    numbers = itertools.count()
    return post_load(
        url,
        lambda: call % next(numbers),
        b'"text":"hello"',
        connections=connections,
        seconds=seconds,
        headers=headers,
        tls=tls,
    )


def measure(quick: bool) -> list[Figure]:
    seconds, rounds = (2, 1) if quick else (5, 3)
    config = f'[upstreams.echo]\ncommand = {json.dumps(UPSTREAM)}\nband = "standard"\n'
    with (
        TemporaryDirectory() as folder,
        HostProcess(folder, "--http-mcp", config=config) as host,
        fastmcp_proxy(folder) as proxy_url,
    ):
        host.cli("upstream", "accept", "echo", "--yes").check_returncode()
        agent = host.agent(["echo.*"], calls=10**9, size=10**13)
        access = {"token": read_token(agent.credential), "tls": agent.connection.endpoint.tls}
        sides = {
            "broker": partial(echoes, f"{host.url}/mcp", "echo_say", **access),
            "FastMCP": partial(echoes, proxy_url, "say"),
        }
        for side, era in itertools.product(sides, ERAS):
            sides[side](era, 4, 0.5)
        loads = {case: [] for case in itertools.product(ERAS, (32, 1), sides)}
        for _ in range(rounds):
            for (era, connections, side), results in loads.items():
                drained(host)
                results.append(sides[side](era, connections, seconds if connections > 1 else seconds / 2))
        drained(host)
        time.sleep(15)  # The last move, and then the archiver closes its DuckDB.
        idle_mb = psutil.Process(host.process.pid).memory_info().rss / 1e6

    def figure(name: str, era: str, connections: int, measured: str, unit: str, **target: float) -> Figure:
        ours, theirs = (
            statistics.median(getattr(load, measured) for load in loads[era, connections, side])
            for side in sides
        )
        return Figure(f"MCP {era}, {name}", ours, unit, theirs, f"FastMCP {FASTMCP}", **target)

    return [
        *(figure("32 connections", era, 32, "rate", "calls/s", at_least=4) for era in ERAS),
        *(figure("median at 1 connection", era, 1, "median_ms", "ms", at_most=1) for era in ERAS),
        Figure("Idle host's memory with an upstream and /mcp, after that load", idle_mb, "MB", at_most=200),
    ]


if __name__ == "__main__":
    main(measure)
