import json
import os
import sys
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from click.testing import CliRunner

from broker.cli.main import main
from tests.harness import local_host

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
SERVERS = {
    "git": REPOSITORY / ".tools/servers/bin/mcp-server-git",
    "time": REPOSITORY / ".tools/servers/bin/mcp-server-time",
    "everything": REPOSITORY / ".tools/everything/node_modules/.bin/mcp-server-everything",
    "files": REPOSITORY / ".tools/filesystem/node_modules/.bin/mcp-server-filesystem",
}
NODE_ON_LOOPBACK = {
    "PATH": f"{REPOSITORY / '.tools/node/bin'}{os.pathsep}{os.environ['PATH']}",
    "NODE_OPTIONS": f'--require "{HERE / "loopback.cjs"}"',
}


def real_server(name):
    if not SERVERS[name].exists() and os.environ.get("CI") != "true":
        pytest.skip("needs the real servers: run tests/upstream/install-servers.sh")
    return str(SERVERS[name])


def tool(name, properties=None, *, hints=None, description="", **schema):
    definition = {"name": name, "inputSchema": {"type": "object", "properties": properties or {}, **schema}}
    return definition | {"description": description} | ({"annotations": hints} if hints else {})


ACT = tool("act", {"do": {"type": "string"}}, additionalProperties=True)


class Scripted:
    """The files that drive one server.py."""

    def __init__(self, folder, *tools, **script):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.command = [sys.executable, "-S", str(HERE / "server.py"), str(folder)]
        self.offer(*tools or [ACT], **script)

    def offer(self, *tools, **script):
        (self.folder / "next.json").write_text(json.dumps({"tools": tools, **script}))
        (self.folder / "next.json").replace(self.folder / "script.json")

    def table(self, name="s", more='band = "standard"'):
        return f"[upstreams.{name}]\ncommand = {json.dumps(self.command)}\n{more}\n"

    @property
    def calls(self):
        log = self.folder / "calls.jsonl"
        return (
            [json.loads(line)["arguments"] for line in log.read_text().splitlines()] if log.exists() else []
        )


class JsonHandler(BaseHTTPRequestHandler):
    """A server on streamable HTTP with the tool `act`. A subclass's `call` answers it."""

    ANSWERS = {
        "initialize": {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "plain", "version": "1"},
        },
        "tools/list": {"tools": [ACT]},
    }

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if request["method"] == "tools/call":
            self.call(request)
        elif request["method"] in self.ANSWERS:
            self.answer(request, self.ANSWERS[request["method"]])
        else:
            self.reply(400 if "id" in request else 202)

    def answer(self, request, result):
        self.reply(
            200, "application/json", json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
        )

    def reply(self, status, kind="text/plain", body=""):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


async def accept(host, name):
    review = await host.act("review_upstream", name=name)
    return await host.perform("accept_upstream", {"name": name, "digest": review["digest"]})


@asynccontextmanager
async def governed(folder, config, rules=""):
    """A host with every upstream accepted and `rules` in force, and an agent that may call them all."""
    async with local_host(folder, config=config) as host:
        for name in host.host.config.upstreams:
            accepted = await accept(host, name)
            assert accepted.status == "succeeded", accepted.error
        if rules:
            (host.workspace.policies / "local.cedar").write_text(rules)
            await host.act("reload_policy")
        yield host, await host.agent([f"{name}.*" for name in host.host.config.upstreams], size=10**8)


def upstream_cli(root, *arguments, **options):
    """`broker upstream …` in this process."""
    arguments = ["--root", str(root), "upstream", *map(str, arguments)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)
