"""Whatever a server lists or answers, the TypeScript SDK's client takes what we make of it."""

import json
from pathlib import Path

import anyio
import pytest

from broker.mcp.results import OPERATION_KEY
from tests.mcp.test_conformance import NODE, SUITE, needs_node, relay
from tests.mcp.upstream import HINTS, TOOLS, text

pytestmark = [pytest.mark.anyio, needs_node]

DATED = {"content": [], "structuredContent": {"a": "2026-01-01T00:00:00Z"}}
CALLS = {
    "fitting": ("dated", DATED),
    "misfit": ("dated", {"content": [], "structuredContent": {"a": 7}}),
    "misfit format": ("dated", {"content": [], "structuredContent": {"a": "2026-01-01 00:00"}}),
    "unstructured": ("dated", {"content": [text("words")]}),
    "not an object": ("dated", {"content": [], "structuredContent": [7]}),
    "misfit error": ("dated", {"content": [text("no")], "structuredContent": {"why": 7}, "isError": True}),
    "tuple": ("tuple", {"content": [], "structuredContent": {"a": ["x"]}}),
    "twin": ("twin_b", {"content": [], "structuredContent": {"twin_b": 1}}),
    "dangling": ("dangling", DATED),
    "no content": ("free", {"structuredContent": {"a": 7}}),
    "half an emoji": ("free", {"content": [text("cut \ud83d")]}),
    "not base64": ("free", {"content": [{"type": "image", "data": "data:;base64,AA", "mimeType": "a/b"}]}),
    "no time zone": (
        "free",
        {"content": [text("x") | {"annotations": {"lastModified": "2026-01-01T00:00:00"}}]},
    ),
}


@pytest.fixture(scope="module")
async def seen(host):
    calls = json.dumps([(f"odd_{name}", json.dumps(result)) for name, result in CALLS.values()])
    async with relay(host, host.agent(["odd.*", "test.count"])) as url:
        script = Path(__file__).with_name("typescript_client.mjs")
        run = await anyio.run_process([NODE, script, SUITE.parents[2] / "sdk", url, calls], check=False)
    assert run.returncode == 0, run.stderr.decode()[-2000:]
    seen = json.loads(run.stdout)
    tools = {tool["_meta"]["broker/tool"]["id"]: tool for tool in seen["tools"] if "_meta" in tool}
    return seen | {"tools": tools, "results": dict(zip(CALLS, seen["results"], strict=True))}


async def test_every_tool_is_listed_with_its_title_its_hints_and_any_usable_output_schema(seen):
    tools = seen["tools"]
    assert set(tools) == {"test.count", *(f"odd.{name}" for name in TOOLS["odd"])}
    assert ("outputSchema" in tools["odd.dated"], "outputSchema" in tools["odd.dangling"]) == (True, False)
    # The owner has not taken the server's word that it only reads.
    assert (tools["odd.free"]["title"], tools["odd.free"]["annotations"]) == (
        "Anything",
        HINTS | {"readOnlyHint": False},
    )
    assert max(len(f"mcp__broker__{tool['name']}") for tool in tools.values()) == 64


async def test_every_result_arrives_with_its_operation(seen):
    results = seen["results"]
    assert {case: result["thrown"] for case, result in results.items() if "thrown" in result} == {}
    for case, result in results.items():
        assert result["_meta"][OPERATION_KEY]["status"] == ("failed" if "error" in case else "succeeded"), (
            case
        )
    assert results["fitting"]["structuredContent"] == DATED["structuredContent"]
    assert results["misfit"]["structuredContent"]["result"]["structuredContent"] == {"a": 7}
    assert results["no content"]["structuredContent"] == {"a": 7}
    assert results["half an emoji"]["content"] == [text("cut \ufffd")]


async def test_a_call_can_be_a_task(seen):
    created, *_, ended = seen["task"]
    assert "thrown" not in ended, ended["thrown"]
    assert ended["result"]["structuredContent"] == {"count": 1, "again": 1}
    assert created["task"]["taskId"] == ended["result"]["_meta"][OPERATION_KEY]["operation_id"]
