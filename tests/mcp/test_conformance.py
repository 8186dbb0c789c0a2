"""The official conformance suite's scenarios for servers. See install-conformance.sh."""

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

needs_node = pytest.mark.skipif(
    not (SUITE.exists() and NODE) and os.environ.get("CI") != "true",
    reason="the conformance suite is not installed: run tests/mcp/install-conformance.sh",
)

# How many checks pass in each scenario. The suite ticks some scenarios in which it could check nothing.
BOTH_ERAS = {"json-schema-2020-12": 8} | dict.fromkeys(
    [
        *(f"tools-call-{kind}" for kind in ("simple-text", "image", "audio", "embedded-resource")),
        *(f"tools-call-{kind}" for kind in ("mixed-content", "error", "with-progress")),
        *(f"resources-{kind}" for kind in ("list", "read-text", "read-binary", "templates-read")),
        *(f"prompts-get-{kind}" for kind in ("simple", "with-args", "embedded-resource", "with-image")),
        *("prompts-list", "completion-complete", "dns-rebinding-protection"),
    ],
    2,
)
PASSES = {
    "2025-11-25": BOTH_ERAS
    # With no sessions, the last finds nothing to check.
    | {"server-initialize": 2, "ping": 2, "tools-list": 3, "server-sse-multiple-streams": 0},
    "2026-07-28": BOTH_ERAS
    | {
        "server-stateless": 26,
        "tools-list": 4,
        "caching": 8,
        "sep-2164-resource-not-found": 4,
        "server-sse-multiple-streams": 1,
        "http-header-validation": 14,
        "http-custom-header-server-validation": 10,
        "input-required-result-unsupported-methods": 2,
        "input-required-result-ignore-extra-params": 2,
        "input-required-result-validate-input": 2,
    },
}
# The required scenarios that do not pass. docs/mcp.md gives the reasons.
EXCEPTIONS = {
    "2025-11-25": {
        *("logging-set-level", "tools-call-with-logging", "tools-call-sampling"),
        *("tools-call-elicitation", "elicitation-sep1034-defaults", "elicitation-sep1330-enums"),
        *("resources-subscribe", "resources-unsubscribe"),
    },
    "2026-07-28": {
        f"input-required-result-{kind}"
        for kind in (
            *("basic-sampling", "basic-list-roots", "capability-check", "multiple-input-requests"),
            *("basic-elicitation", "request-state", "multi-round", "missing-input-response"),
            *("non-tool-request", "result-type", "tampered-state"),
        )
    },
}
# Two checks of `server-stateless` need a tool that demands sampling of the client.
NOT_SERVED = {"sep-2575-server-rejects-undeclared-capability", "sep-2575-missing-capability-http-400"}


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


@needs_node
@pytest.mark.parametrize("revision", PASSES)
async def test_every_required_scenario_passes_or_is_a_stated_exception(host, tmp_path, revision):
    async with relay(host, host.agent(["test.*", "json.schema_2020_12_tool"])) as url:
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
    listed = (SUITE.parents[1] / f"requirements/{revision}.yaml").read_text()
    required = set(re.findall(r"- (\S+)", re.search(r"\nserver:\n(.+?)\n\n", listed, re.DOTALL)[1]))
    assert required - PASSES[revision].keys() == EXCEPTIONS[revision]
