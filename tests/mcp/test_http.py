"""What is particular to /mcp."""

import re
from pathlib import Path
from uuid import uuid4

import anyio
import pytest
from mcp_types import CLIENT_CAPABILITIES_META_KEY, PROTOCOL_VERSION_META_KEY

from broker.connection import read_token
from broker.mcp.asking import USER_CONTEXT_HEADER
from tests.harness import prepared, terms
from tests.mcp.support import FREE, TOOLS, bare_http, names, over_http, request, said, user_context

pytestmark = pytest.mark.anyio

PING = request("ping", {})


def test_only_a_clients_own_token_is_let_in(host):
    agent = host.agent()
    with bare_http(host, agent) as http:
        for token in ("wrong", read_token(host.workspace.owner_credential)):
            refused = http.post("/mcp", content=PING, headers={"authorization": f"Bearer {token}"})
            assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer")
        assert http.post("/mcp", content=PING).status_code == 200
        host.act("revoke", client_id=agent.client_id, expected_revision=1)
        assert http.post("/mcp", content=PING).status_code == 401


def test_a_request_whose_body_arrives_after_its_client_was_revoked_is_refused(host):
    agent = host.agent()

    def body():
        yield b" "
        host.act("revoke", client_id=agent.client_id, expected_revision=1)
        yield PING

    with bare_http(host, agent) as http:
        assert http.post("/mcp", content=body()).status_code == 401


def test_another_host_or_origin_is_refused_and_is_no_presence(host):
    agent = host.agent()
    with bare_http(host, agent) as http:
        assert http.post("/mcp", content=PING, headers={"host": "other.example"}).status_code == 421
        for origin in ("https://other.example", "null", "https://127.0.0.1:1", host.url + ".example"):
            assert http.post("/mcp", content=PING, headers={"origin": origin}).status_code == 403
        assert not agent.readiness().present
        assert http.post("/mcp", content=PING, headers={"origin": host.url}).status_code == 200
        assert agent.readiness().present


@pytest.mark.parametrize(
    ("query", "words"),
    [("grant=7", "query.grant"), ("domian=test", "did you mean `domain`"), ("domain=a&domain=b", "twice")],
)
def test_a_mistake_in_the_url_is_named(host, query, words):
    with bare_http(host, host.agent()) as http:
        reply = http.post(f"/mcp?{query}", content=PING)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


@pytest.mark.parametrize("revision", ["2025-03-26", "2025-11-25", "2026-07-28"])
def test_the_short_way_answers_as_the_sdk_does(host, revision):
    envelope = {PROTOCOL_VERSION_META_KEY: revision, CLIENT_CAPABILITIES_META_KEY: {}}
    good = {"_meta": envelope} if revision >= "2026" else {}
    tools = ["tasks_discover", "test_multiple_content_types", "test_only_structured", "test_error_handling"]
    cases = [({"name": name}, {}) for name in [*tools, "evidence_list", "no_tool", "broker_approvals"]]
    short_cases = len(cases)
    for params in [{"name": 7}, {"arguments": []}, {"_meta": 7}, {"_meta": {"progressToken": []}}]:
        cases.append(({"name": "tasks_discover"} | params, {}))
    cases += [
        ({"name": "tasks_discover"}, {header: "other"}) for header in ("accept", "mcp-protocol-version")
    ]
    with bare_http(host, host.agent(TOOLS)) as http:
        for number, (params, odd_headers) in enumerate(cases):
            params = good | {"arguments": {"broker_request_id": str(uuid4())}} | params
            routing = {"mcp-protocol-version": revision, "mcp-method": "tools/call"}
            headers = routing | {"mcp-name": str(params["name"])} | odd_headers
            body, longer = request("tools/call", params), {"content-type": "application/json; charset=utf-8"}
            short, long = (http.post("/mcp", content=body, headers=headers | h) for h in ({}, longer))
            assert (short.status_code, short.text and short.json()) == (
                long.status_code,
                long.text and long.json(),
            )
            # Only the broker's own writer forbids storing, which shows the way that each reply took.
            assert ("cache-control" in short.headers) == (number < short_cases)
            assert "cache-control" not in long.headers


async def test_the_url_chooses_the_grant_and_the_domain(host):
    agent, stranger = host.agent(TOOLS), host.agent(TOOLS)
    host.act("delegate", client_id=agent.client_id, policy=terms())
    async with over_http(host, agent, query=f"?grant={agent.grant_id}&domain=tasks") as client:
        assert await names(client) == ["tasks_discover", *FREE]
        assert not (await client.call_tool("tasks_discover")).is_error
        assert "outside `tasks`" in said(await client.call_tool("test_echo"))["error"]["message"]
    async with over_http(host, agent, query=f"?grant={agent.grant_id}&domain=task") as client:
        assert said(await client.call_tool("broker_readiness"))["problem"]["hint"] == "did you mean `tasks`?"
    async with over_http(host, agent, query=f"?grant={stranger.grant_id}") as client:
        assert await names(client) == FREE
        assert said(await client.call_tool("tasks_discover"))["error"]["code"] == "unknown_grant"


async def test_the_manuals_example_runs(host):
    page, example = (Path(__file__).parents[2] / "docs" / "mcp.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    result = await example["tasks"](host.url, host.workspace.certificate, host.agent().credential)
    assert "so101-reach" in str(result["tasks"])


async def test_a_header_carries_the_user_context(host):
    agent = host.agent(require_user=True)
    for audience, refused in [(agent.client_id, False), (str(uuid4()), True)]:
        async with over_http(host, agent, headers={USER_CONTEXT_HEADER: user_context(audience)}) as client:
            assert (await client.call_tool("tasks_discover")).is_error == refused


async def test_a_listener_hears_that_the_list_changed(host):
    agent = host.agent()
    async with over_http(host, agent) as client, client.listen(tools_list_changed=True) as changes:
        host.act("revoke", grant_id=agent.grant_id)
        with anyio.fail_after(30):
            await anext(aiter(changes))
        assert await names(client) == FREE


async def test_a_long_call_returns_its_operation_within_its_output_schema(host):
    agent = host.agent()
    arguments = {"preparation": prepared(agent)["preparation"], "runs": 5000, "seed": 1}
    async with over_http(host, agent) as client:
        started = await client.call_tool("simulation_start", arguments)
        assert (started.is_error, started.structured_content["status"]) == (False, "running")
        stopping = await client.call_tool("broker_cancel", {"operation_id": said(started)["operation_id"]})
        assert said(stopping)["status"] in ("cancelling", "cancelled")


async def test_an_unknown_effect_is_an_error_that_warns_against_resending(host):
    async with over_http(host, host.agent(TOOLS)) as client:
        result = await client.call_tool("json_die")
    assert (result.is_error, said(result)["status"]) == (True, "unknown")
    assert said(result)["operation_id"]
    assert "check" in said(result)["error"]["hint"]
