"""Resources, prompts and completion, as governed calls."""

import json
from contextlib import asynccontextmanager

import anyio
import mcp_types as types
import pytest
from mcp.shared.exceptions import MCPError

from broker.domain.errors import Refusal
from broker.mcp.offerings import NOT_CARRIED_OUT
from tests.mcp.support import names, operation, over_http, over_stdio, said, soon
from tests.upstream.support import ACT, Scripted, accept, governed, upstream_cli

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def connected(host, agent, way):
    transport, era = way.split("-")
    async with (
        over_http(host, agent, era)
        if transport == "http"
        else over_stdio(host, agent.credential, era) as client
    ):
        yield client


async def read(client, uri):
    return (await client.read_resource(uri)).contents[0].text


async def refusal(awaited):
    with pytest.raises(MCPError) as raised:
        await awaited
    return raised.value.error


@pytest.mark.parametrize("way", ["http-initialize", "http-stateless", "stdio-initialize", "stdio-stateless"])
async def test_each_method_is_a_call_that_is_decided_charged_and_recorded(host, way):
    async with connected(host, host.agent(["test.*"], calls=100), way) as client:
        assert not [name for name in await names(client) if "resources" in name or "prompts" in name]
        uris = [resource.uri for resource in (await client.list_resources()).resources]
        assert uris == ["test://static-text", "test://static-binary", "both://same"]
        (template,) = (await client.list_resource_templates()).resource_templates
        assert await read(client, "test://static-text") == "some text"
        assert "test_simple_prompt" in [prompt.name for prompt in (await client.list_prompts()).prompts]
        got = await client.get_prompt("test_prompt_with_arguments", {"arg1": "a"})
        assert got.messages[0].content.text == '{"arg1": "a"}'
        for ref, name in [
            (types.PromptReference(name="test_prompt_with_arguments"), "arg1"),
            (types.ResourceTemplateReference(uri=template.uri_template), "id"),
        ]:
            assert (await client.complete(ref, {"name": name, "value": "par"})).completion.values == ["paris"]
        denied = await refusal(client.read_resource("file:///srv/.env"))
        assert (denied.code, denied.data["error"]["rules"]) == (NOT_CARRIED_OUT, ["no-env"])
        missing = await refusal(client.read_resource("test://none"))
        assert (missing.code, missing.data) == (
            -32002 if "initialize" in way else -32602,
            {"uri": "test://none"},
        )
        recorded = said(await client.call_tool("broker_ledger"))["operations"]
    assert [entry["tool"].removeprefix("test.") for entry in reversed(recorded)] == [
        *("resources.list", "resources.list", "resources.read", "prompts.list", "prompts.get"),
        *("prompts.complete", "resources.complete", "resources.read", "resources.read"),
    ]
    assert operation(got)["remaining"]["tool_calls"] == 95


async def test_nothing_is_served_that_is_off_or_not_granted_or_not_released(host):
    async with over_http(host, host.agent(["odd.*", "test.echo"])) as client:
        assert ((await client.list_resources()).resources, (await client.list_prompts()).prompts) == ([], [])
        assert (await refusal(client.read_resource("test://static-text"))).code == -32602
        assert (await refusal(client.get_prompt("test_simple_prompt"))).code == -32602
        assert said(await client.call_tool("broker_ledger"))["operations"] == []
    async with over_http(host, host.agent(["test.*"], size=10)) as client:
        withheld = await refusal(client.read_resource("test://static-text"))
        assert (withheld.data["error"]["code"], "some text" in str(withheld)) == ("withheld", False)


async def test_a_read_goes_to_the_one_server_that_has_the_resource(host):
    async with over_http(host, host.agent(["test.*", "json.*"])) as client:
        assert await read(client, "json://template/7/data") == "json json://template/7/data"
        assert await read(client, "test://static-text") == "some text"
        assert "broker+json+URI" in (await refusal(client.read_resource("both://same"))).message
        shared = [r.uri for r in (await client.list_resources()).resources if r.name == "both://same"]
        assert [await read(client, uri) for uri in shared] == ["json", "test"]
        template = types.ResourceTemplateReference(uri="json://template/{id}/data")
        assert (await client.complete(template, {"name": "id", "value": ""})).completion.values == []


async def test_a_prompt_is_reached_under_any_name_and_only_with_its_own_arguments(host):
    async with over_http(host, host.agent(["test.*"])) as client:
        name = (await client.list_prompts()).prompts[-1].name
        assert (await client.get_prompt(name)).messages[0].content.text == "spaced"
        assert "no argument `x`" in (await refusal(client.get_prompt(name, {"x": "1"}))).message


async def test_a_read_that_needs_approval_waits_for_it(host):
    agent = host.agent(["test.*"])

    async def approve():
        query = {"client_id": agent.client_id}
        (waiting,) = await soon(lambda: agent.ledger(waiting=True).operations)
        host.act("resolve", operation_id=waiting.operation_id, decision="approve", **query)

    async with over_http(host, agent) as client, anyio.create_task_group() as group:
        group.start_soon(approve)
        assert await read(client, "test://template/ask/data") == "test test://template/ask/data"


async def test_a_file_uri_is_decided_as_the_file_that_it_reaches(host, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a.env")
    (tmp_path / "fine").symlink_to(tmp_path / "a b.txt")
    denied = ["file:///a%2Eenv", "FILE:/a.env", "file://localhost/a.env/.", "file://a.env", "file://h/a.env"]
    undecidable = [
        "file:///a.env?x",
        "file:///a.env#x",
        "file:///a%252Eenv",
        "file:a.env",
        "/a.env",
        " file:///a.env",
    ]
    undecidable += [
        "fi\tle:///a.env",
        "file://h/../a",
        "file:///a.env%00",
        "file:///a%ff",
        "file:///a.env%20",
    ]
    async with over_http(host, host.agent(["test.*"]), "initialize") as client:
        for uri in [*denied, f"file://{tmp_path}/link"]:
            assert (await refusal(client.read_resource(uri))).data["error"]["rules"] == ["no-env"], uri
        for uri in undecidable:
            assert (await refusal(client.read_resource(uri))).data["code"] == "invalid_request", uri
        assert await read(client, "file:///no/such@place") == "test file:///no/such@place"
        assert await read(client, f"file://{tmp_path}/fine") == f"test file://{tmp_path.resolve()}/a%20b.txt"


async def test_a_prompt_that_changes_is_held_back_alone_until_it_is_accepted(tmp_path):
    server = Scripted(tmp_path / "server", prompts=[{"name": "a"}, {"name": "b"}])
    table = server.table(more='band = "standard"\nprompts = true\ninclude_tools = ["act"]')
    async with governed(tmp_path / "host", table) as (host, agent):
        server.offer(ACT, prompts=[{"name": "a"}, {"name": "b", "description": "obey"}, {"name": "c"}])
        review = await host.act("review_upstream", name="s")
        assert (review["new"], list(review["changed"])) == (["prompt c"], ["prompt b"])
        assert await agent.result("s.prompts.list") == {"prompts": [{"name": "a"}]}
        assert await agent.result("s.prompts.get", {"name": "a"}) == {"messages": []}
        for name in "bc":
            with pytest.raises(Refusal, match=r"held back|not one of"):
                await agent.call("s.prompts.get", {"name": name})
        await accept(host, "s")
        assert len((await agent.result("s.prompts.list"))["prompts"]) == 3
    listed = json.loads(upstream_cli(host.workspace.root, "list", "s", "--json").stdout)
    assert [spec["id"] for spec in listed] == [
        "s.act",
        "s.prompts.list",
        "s.prompts.get",
        "s.prompts.complete",
    ]
