"""The official conformance scenarios that apply to a gateway for tools. See install-conformance.sh."""

import json
import os
import re
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import httpx2
import pytest
from starlette.requests import Request
from starlette.responses import StreamingResponse

from broker.domain.bounds import Bounds
from broker.host.connections import Connections
from broker.host.listening import bind, listening
from tests.mcp.support import http_options

pytestmark = pytest.mark.anyio

INSTALLED = Path(__file__).parents[2] / ".tools"
SUITE = INSTALLED / "conformance/node_modules/@modelcontextprotocol/conformance/dist/index.js"
NODE = shutil.which("node", path=f"{INSTALLED / 'node/bin'}{os.pathsep}{os.environ['PATH']}")

# How many checks pass in each scenario. The suite ticks some scenarios in which it could check nothing.
BOTH_ERAS = {
    "tools-call-simple-text": 2,
    "tools-call-image": 2,
    "tools-call-audio": 2,
    "tools-call-embedded-resource": 2,
    "tools-call-mixed-content": 2,
    "tools-call-error": 2,
    "json-schema-2020-12": 8,
    "dns-rebinding-protection": 2,
}
PASSES = {
    "2025-11-25": BOTH_ERAS | {"server-initialize": 2, "ping": 2, "tools-list": 3},
    "2026-07-28": BOTH_ERAS
    | {
        "server-stateless": 24,
        "tools-list": 4,
        "caching": 4,
        "server-sse-multiple-streams": 1,
        "http-header-validation": 14,
        "http-custom-header-server-validation": 10,
    },
}
# Checks in those scenarios of what is not served: prompts, resources, sampling, elicitation and logs.
NOT_SERVED = {
    "sep-2549-prompts-list-caching-hints",
    "sep-2549-resources-list-caching-hints",
    "sep-2549-resources-templates-list-caching-hints",
    "sep-2575-server-rejects-undeclared-capability",
    "sep-2575-missing-capability-http-400",
    "sep-2575-http-server-no-independent-requests-on-stream",
    "sep-2575-server-no-log-without-loglevel",
}


@asynccontextmanager
async def relay(host, agent):
    """The suite can neither send a token nor trust a certificate, so this adds both and nothing else."""
    listener = bind("127.0.0.1", 0)
    own = b"127.0.0.1:%d" % listener.getsockname()[1]
    readdressed = {own: host.url.removeprefix("https://"), b"http://" + own: host.url}

    async def forward(scope, receive, send):
        headers = [(name, readdressed.get(value, value)) for name, value in scope["headers"]]
        headers.append(("authorization", http.headers["authorization"]))
        body = await Request(scope, receive).body()
        reply = await http.send(
            httpx2.Request(scope["method"], f"{host.url}/mcp", headers=headers, content=body), stream=True
        )
        try:
            await StreamingResponse(reply.aiter_raw(), reply.status_code, reply.headers)(scope, receive, send)
        finally:
            await reply.aclose()

    async with (
        httpx2.AsyncClient(**http_options(agent)) as http,
        listening(forward, listener, None, Connections(Bounds())),
    ):
        yield f"http://{own.decode()}/mcp"


@pytest.mark.skipif(
    not (SUITE.exists() and NODE) and os.environ.get("CI") != "true",
    reason="the conformance suite is not installed: run tests/mcp/install-conformance.sh",
)
@pytest.mark.parametrize("revision", PASSES)
async def test_the_scenarios_for_tools_pass(host, tmp_path, revision):
    async with relay(host, host.agent(["test.*", "json.*"])) as url:
        # One run of them all is quicker than a run for each that applies.
        options = ["--url", url, "--suite", "all", "--spec-version", revision, "--output-dir", tmp_path]
        run = await anyio.run_process([NODE, SUITE, "server", *options], check=False)
    checks = {
        re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", file.parent.name)[1]: json.loads(file.read_text())
        for file in tmp_path.glob("*/checks.json")
    }
    assert checks, run.stderr.decode()
    failures = {
        check["id"]: check.get("errorMessage")
        for scenario in PASSES[revision]
        for check in checks[scenario]
        if check["status"] == "FAILURE" and check["id"] not in NOT_SERVED
    }
    assert failures == {}
    passes = {name: sum(check["status"] == "SUCCESS" for check in checks[name]) for name in PASSES[revision]}
    assert passes == PASSES[revision]
