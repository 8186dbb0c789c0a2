"""The official conformance suite's client scenarios, with a host as the client."""

import asyncio
import json
import os
import re
import shlex
import sys
from contextlib import closing
from functools import partial
from uuid import uuid4

import anyio
import httpx2
import pytest

from broker.client import result_of
from broker.domain.errors import BrokerError
from broker.upstream.settings import Settings
from tests.harness import local_host
from tests.mcp.test_conformance import NODE, SUITE
from tests.upstream.support import NODE_ON_LOOPBACK

pytestmark = pytest.mark.anyio

# The suite starts a program for each scenario. This one hands the scenario to the test, and waits.
MESSENGER = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as test:
    given = [os.environ.get(f"MCP_CONFORMANCE_{name}", "{}") for name in ("SCENARIO", "CONTEXT")]
    test.sendall(json.dumps([*given, sys.argv[2]]).encode() + b"\\n")
    test.recv(1)
"""

EXTENSIONS = {
    "auth/client-credentials-jwt",
    "auth/enterprise-managed-authorization",
    "auth/dpop",
    "auth/dpop-nonce",
    "auth/wif-jwt-bearer",
    "json-schema-2020-12-preservation",
}
"""No revision requires these."""
MUST_BE_REFUSED = {
    "auth/scope-retry-limit",
    "auth/resource-mismatch",
    "auth/metadata-issuer-mismatch",
    "auth/iss-supported-missing",
    "auth/iss-wrong-issuer",
    "auth/iss-unexpected",
    "auth/iss-normalized",
}
ARGUMENTS = {
    "add_numbers": {"a": 2, "b": 3},
    "valid_tool": {"region": "north"},
    "prompts.get": {"name": "test_prompt"},
    "resources.read": {"uri": "file:///path/to/file.txt"},
}

# How many different checks pass in each scenario. The suite ticks some in which it could check nothing.
SAME = {
    "auth/basic-cimd": 10,
    "auth/pre-registration": 10,
    "auth/client-credentials-basic": 5,
    "tools_call": 2,
}
METADATA = [f"auth/metadata-{name}" for name in ("default", "var1", "var2", "var3")]
SCOPES = [
    f"auth/scope-{name}"
    for name in ("from-scopes-supported", "from-www-authenticate", "omitted-when-undefined")
]
TOKEN_ENDPOINTS = [f"auth/token-endpoint-auth-{name}" for name in ("basic", "post", "none")]
PASSES = {
    "2025-11-25": {
        **SAME,
        **dict.fromkeys(METADATA, 15),
        **dict.fromkeys(SCOPES, 11),
        **dict.fromkeys(TOKEN_ENDPOINTS, 16),
        "auth/scope-retry-limit": 10,
        "auth/scope-step-up": 12,
        "elicitation-sep1034-client-defaults": 5,
        "initialize": 1,
        "sse-retry": 3,
    },
    "2026-07-28": {
        **SAME,
        **dict.fromkeys(METADATA, 16),
        **dict.fromkeys(SCOPES, 12),
        **dict.fromkeys(TOKEN_ENDPOINTS, 17),
        "auth/authorization-server-migration": 14,
        "auth/iss-normalized": 8,
        "auth/iss-not-advertised": 12,
        "auth/iss-supported": 12,
        "auth/iss-supported-missing": 8,
        "auth/iss-unexpected": 8,
        "auth/iss-wrong-issuer": 8,
        "auth/metadata-issuer-mismatch": 3,
        "auth/offline-access-not-supported": 12,
        "auth/offline-access-scope": 10,
        "auth/resource-mismatch": 2,
        "auth/scope-retry-limit": 11,
        "auth/scope-step-up": 14,
        "http-custom-headers": 18,
        "http-invalid-tool-headers": 12,
        "http-standard-headers": 9,
        "json-schema-ref-no-deref": 1,
        "request-metadata": 6,
        "sep-2322-client-request-state": 5,
    },
}


class Scenario:
    """Does what an owner and an agent would: logs in when the host asks, and calls every tool."""

    def __init__(self, host, browser, title, context):
        self.host, self.browser, self.title, self.context = host, browser, title, context
        self.name, self.logins = f"s{uuid4().hex[:8]}", 0

    async def oauth_client(self, url):
        if "client_secret" not in self.context:
            return {"metadata_url": "https://conformance-test.local/client-metadata.json"}
        secret = self.host.folder / self.name
        secret.write_text(self.context["client_secret"])
        client = {"id": self.context["client_id"], "secret": {"file": str(secret)}}
        if "issuer" in self.context:
            return client | {"issuer": self.context["issuer"]}
        published = await self.browser.get(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"))
        return client | {
            "issuer": published.json()["authorization_servers"][0],
            "grant": "client_credentials",
        }

    async def logged_in(self, attempt):
        while (done := await attempt()).error and done.error.code == "login_needed" and self.logins < 3:
            self.logins += 1
            url = (await self.host.act("start_upstream_login", name=self.name))["url"]
            assert httpx2.URL(url).host == "localhost"
            ended_at = (await self.browser.get(url)).headers["location"]
            await self.host.act("finish_upstream_login", name=self.name, callback_url=ended_at)
        return done

    async def call(self, agent, tool, arguments):
        operation = await agent.call(f"{self.name}.{tool}", arguments, wait_s=0)
        while not (operation := await agent.inspect(operation, 0.1)).finished:
            if operation.waiting:
                named = {"client_id": agent.client_id, "operation_id": operation.operation_id}
                data = {"confirmed": True} if "mrtr" in tool else {}
                result_of(await self.host.perform("answer", named | {"action": "accept", "data": data}))
        return operation

    async def play(self, url):
        table = {"url": url, "band": "standard"}
        if self.title.startswith("auth/"):
            table |= {"oauth": "shared", "oauth_client": await self.oauth_client(url)}
        if self.title == "http-standard-headers":
            table |= {"resources": True, "prompts": True}
        settings = Settings(self.host.workspace)
        settings.add(self.name, table)
        settings.save()
        review = result_of(
            await self.logged_in(partial(self.host.perform, "review_upstream", {"name": self.name}))
        )
        tools = (await self.host.act("accept_upstream", name=self.name, digest=review["digest"]))["tools"]
        names = [tool.partition(".")[2] for tool in tools if not tool.endswith(".complete")]
        calls = [{"name": name, "arguments": ARGUMENTS.get(name)} for name in names]
        agent = await self.host.agent(tools) if tools else None
        for call in self.context.get("toolCalls", calls):
            result_of(await self.logged_in(partial(self.call, agent, call["name"], call["arguments"])))


@pytest.mark.skipif(
    not (SUITE.exists() and NODE) and os.environ.get("CI") != "true",
    reason="the conformance suite is not installed: run tests/mcp/install-conformance.sh",
)
@pytest.mark.parametrize("revision", PASSES)
async def test_the_required_scenarios_pass(tmp_path, monkeypatch, revision):
    # The suite starts every scenario at once, and on a busy machine is slow to give its first answer.
    monkeypatch.setattr("mcp.client.session.DISCOVER_TIMEOUT_SECONDS", 30)
    errors = {}

    async def play(reader, writer):
        title, context, url = json.loads(await reader.readline())
        with closing(writer):
            try:
                if title not in EXTENSIONS:
                    await Scenario(host, browser, title, json.loads(context)).play(url)
            except BrokerError as error:
                errors[title] = error

    async with (
        local_host(tmp_path) as host,
        httpx2.AsyncClient(trust_env=False) as browser,
        await asyncio.start_server(play, "127.0.0.1", 0) as listener,
    ):
        command = shlex.join(
            [sys.executable, "-S", "-c", MESSENGER, str(listener.sockets[0].getsockname()[1])]
        )
        options = ["--requirements", revision, "--timeout", "240000", "--output-dir", tmp_path / "results"]
        run = await anyio.run_process(
            [NODE, SUITE, "client", "--command", command, *options], env=NODE_ON_LOOPBACK, check=False
        )
    checks = {
        re.sub(r"-\d{4}-\d\d-\d\dT.+", "", str(file.parent.relative_to(tmp_path / "results"))): json.loads(
            file.read_text()
        )
        for file in (tmp_path / "results").rglob("checks.json")
    }
    assert checks, run.stderr.decode()
    checks = {title: found for title, found in checks.items() if title not in EXTENSIONS}
    faults = [
        (title, c["id"], c.get("errorMessage"))
        for title, found in checks.items()
        for c in found
        if c["status"] in ("FAILURE", "WARNING")
    ]
    passes = {
        title: len({(c["id"], c["name"]) for c in found if c["status"] == "SUCCESS"})
        for title, found in checks.items()
    }
    assert faults == [], errors
    assert passes == PASSES[revision]
    assert errors.keys() == MUST_BE_REFUSED & passes.keys(), errors
