"""Ways to reach the broker as an MCP client: through the SDK, and as bare messages."""

import json
import subprocess
import sys
import time
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx2
import jwt
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from broker.connection import read_token
from broker.mcp.results import OPERATION_KEY

FREE = ["broker_readiness", "broker_inspect", "broker_cancel", "broker_ledger", "broker_approvals"]
ERAS = {"initialize": "legacy", "stateless": "auto"}
TOOLS = ["tasks.*", "experiments.*", "simulation.*", "test.*", "json.*"]
FRONT_END_SECRET = "a secret that only these tests know"
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def proxy_arguments(host, credential, *flags):
    return ["mcp", "--root", str(host.root), "--credential", str(credential), *flags]


def http_options(agent):
    headers = {"authorization": f"Bearer {read_token(agent.credential)}"}
    return {"verify": agent.connection.endpoint.tls, "headers": headers, "trust_env": False, "timeout": 60}


@asynccontextmanager
async def over_http(host, agent, era="stateless", query="", headers=(), **options):
    async with httpx2.AsyncClient(**http_options(agent)) as http:
        http.headers.update(headers)
        transport = streamable_http_client(f"{host.url}/mcp{query}", http_client=http)
        async with Client(transport, mode=ERAS[era], **options) as client:
            yield client


def over_stdio(host, credential, era="stateless", *flags, **options):
    arguments = ["-m", "broker", *proxy_arguments(host, credential, *flags)]
    return Client(StdioServerParameters(command=sys.executable, args=arguments), mode=ERAS[era], **options)


async def names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


def said(result):
    """What the broker tells the model: the last text of a result."""
    return json.loads(result.content[-1].text)


def operation(result):
    return result.meta[OPERATION_KEY]


def user_context(client_id, user="ada"):
    claims = {"iss": "portal", "aud": client_id, "sub": user, "iat": time.time(), "exp": time.time() + 60}
    return jwt.encode(claims, FRONT_END_SECRET, "HS256")


async def soon(probe):
    with anyio.fail_after(30):
        while not (value := probe()):
            await anyio.sleep(0.02)
    return value


def request(method, params, number=1):
    return json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode()


def call_text(name, arguments):
    """A call whose arguments are JSON text, so that they can be what no encoder would write."""
    return request("tools/call", {"name": name, "arguments": "?"}).replace(b'"?"', arguments)


class Proxy(subprocess.Popen):
    """`broker mcp`, with `prelude` run first in the same process."""

    def __init__(self, host, credential, *flags, prelude=""):
        program = f"{prelude}\nfrom broker.cli.main import main\nmain()"
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        super().__init__([sys.executable, "-c", program, *proxy_arguments(host, credential, *flags)], **pipes)

    def send(self, line):
        self.stdin.write(line + b"\n")
        self.stdin.flush()

    def ask(self, line):
        self.send(line)
        return json.loads(self.stdout.readline())

    def greet(self):
        assert "result" in self.ask(request("initialize", HELLO))
        self.send(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}')
        return self

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


@contextmanager
def bare_http(host, agent):
    with httpx2.Client(base_url=host.url, **http_options(agent)) as http:
        http.headers.update(
            {"content-type": "application/json", "accept": "application/json, text/event-stream"}
        )
        yield http
