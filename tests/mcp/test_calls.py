"""The SDK's client, on both transports and in both eras of the protocol."""

import re
from itertools import product
from uuid import uuid4

import anyio
import pytest
from mcp import MCPError

from broker.mcp.asking import USER_CONTEXT_KEY
from broker.mcp.names import mcp_name
from tests.harness import GOAL, terms
from tests.mcp import upstream
from tests.mcp.support import ERAS, FREE, TOOLS, names, operation, over_http, over_stdio, said, user_context

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module", params=product(["stdio", "http"], ERAS), ids="-".join)
async def connected(request, host):
    (transport, era), agent = request.param, host.agent(TOOLS)
    client = over_http(host, agent, era) if transport == "http" else over_stdio(host, agent.credential, era)
    async with client as client:
        assert (client.protocol_version >= "2026") == (era == "stateless")
        yield client, agent.client_id


@pytest.fixture
def client(connected):
    return connected[0]


class Owner:
    """Changes what the connected client is granted."""

    def __init__(self, host, client_id):
        self.host, self.client_id = host, client_id

    def add_grant(self, capabilities=TOOLS, **policy):
        policy = terms(capabilities, **policy)
        return self.host.act("delegate", client_id=self.client_id, policy=policy)["grant_id"]

    def revoke_all(self):
        for grant in self.host.act("list")["grants"]:
            if grant["client_id"] == self.client_id and grant["state"] == "live":
                self.host.act("revoke", grant_id=grant["grant_id"])

    def grant(self, capabilities=TOOLS, **policy):
        self.revoke_all()
        return self.add_grant(capabilities, **policy)

    def resolve(self, result, decision="approve"):
        target = {"client_id": self.client_id, "operation_id": operation(result)["operation_id"]}
        self.host.act("resolve", **target, decision=decision)


@pytest.fixture
def owner(host, connected):
    owner = Owner(host, connected[1])
    yield owner
    owner.grant()


async def count(client, key, **more):
    return await client.call_tool("test_count", {"key": key, **more})


async def test_the_list_has_the_grants_tools_with_typed_schemas(client):
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert {*FREE, "experiments_save", "test_echo"} <= set(tools)
    assert "evidence_read" not in tools
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in tools)
    assert all("broker_request_id" in tool.input_schema["properties"] for tool in tools.values())
    assert {"task", "goal"} <= set(tools["experiments_save"].input_schema["required"])
    assert tools["test_count"].output_schema["anyOf"][0]["required"] == ["count", "again"]
    assert tools["test_echo"].output_schema is None
    assert tools["experiments_read"].annotations.read_only_hint
    assert not tools["experiments_save"].annotations.read_only_hint


async def test_a_write_needs_no_heartbeat_and_gives_text_and_structure_alike(client):
    saved = await client.call_tool("experiments_save", GOAL)
    assert not saved.is_error
    assert said(saved) == saved.structured_content
    read = await client.call_tool("experiments_read", {"revision": said(saved)["revision"]})
    assert read.structured_content["goal"] == GOAL["goal"]


async def test_names_that_would_collide_reach_their_own_tools(client):
    for tool_id in ["test.search", "json.search", "test.a.b", "test.a_b"]:
        assert mcp_name(tool_id) in await names(client)
        result = await client.call_tool(mcp_name(tool_id))
        assert result.content[0].text == tool_id.replace(".", " ", 1)


async def test_an_upstreams_results_are_passed_on_whole(client):
    for name, sent in upstream.RESULTS.items():
        result = await client.call_tool(f"test_{name}")
        content = [block.model_dump(by_alias=True, exclude_none=True) for block in result.content]
        if sent.get("isError"):
            assert said(result)["error"]["code"] == "tool_error"
            assert said(result)["error"]["hint"]
            content.pop()
        assert content == sent["content"]
        assert result.structured_content == sent.get("structuredContent")
        assert result.is_error == sent.get("isError", False)


async def test_a_big_integer_arrives_exactly_both_ways(client):
    result = await client.call_tool("test_echo", {"number": 9007199254740993})
    assert said(result) == result.structured_content == {"number": 9007199254740993}


async def test_a_denial_tells_the_model_the_operation_the_rule_and_the_next_step(client):
    result = await client.call_tool("test_echo", {"path": "/secret"})
    assert result.is_error
    assert result.structured_content is None
    assert said(result)["operation_id"] == operation(result)["operation_id"]
    assert said(result)["error"] == {
        "code": "denied",
        "rules": ["no-secrets"],
        "message": "that path is secret",
        "hint": "use another path",
        "retry_at": None,
    }
    (latest,) = said(await client.call_tool("broker_ledger", {"limit": 1}))["operations"]
    assert (latest["operation_id"], latest["rules"]) == (said(result)["operation_id"], ["no-secrets"])


async def test_a_hidden_tool_is_decided_like_any_other(client):
    result = await client.call_tool("evidence_read", {"evidence": "evi_" + "0" * 24})
    assert result.is_error
    assert "capability" in said(result)["error"]["rules"]
    assert said(result)["receipt"]["seq"] > 0


async def test_mistakes_are_named_and_cost_nothing(client):
    before = said(await client.call_tool("broker_readiness"))["grant"]["remaining"]
    for name in ("experiments_sav", "experiments.save"):
        with pytest.raises(MCPError, match="did you mean `experiments_save`"):
            await client.call_tool(name)
    for name, arguments, words in [
        ("experiments_save", {"task": "so101-reach"}, "`goal`"),
        ("test_echo", {"path": "/a", "Path": "/secret"}, "Path"),
        ("test_echo", {"broker_request_id": 7}, "must be a string"),
        ("broker_inspect", {"operation": "x"}, "did you mean `operation_id`"),
        ("broker_inspect", {"operation_id": str(uuid4())}, "unknown_operation"),
    ]:
        result = await client.call_tool(name, arguments)
        assert result.is_error
        assert words in result.content[0].text
    assert said(await client.call_tool("broker_readiness"))["grant"]["remaining"] == before


async def test_a_request_id_of_any_text_makes_a_call_run_once(client):
    for identity in (str(uuid4()), "my first try"):
        key = uuid4().hex
        replies = [await count(client, key, broker_request_id=identity) for _ in range(2)]
        assert [reply.structured_content["count"] for reply in replies] == [1, 1]
        other = await count(client, "other", broker_request_id=identity)
        assert said(other)["error"]["code"] == "request_conflict"
        found = await client.call_tool("broker_inspect", {"operation_id": identity})
        assert found.structured_content["result"]["structuredContent"]["count"] == 1
    replies = [await count(client, key, broker_request_id=blank) for blank in ("", "", None)]
    assert [reply.structured_content["count"] for reply in replies] == [2, 3, 4]


async def test_a_waiting_call_returns_its_operation_and_inspect_brings_the_result(client, owner):
    key = f"ask {uuid4()}"
    pending = await count(client, key)  # The SDK checks this against the tool's output schema.
    assert not pending.is_error
    assert said(pending)["status"] == "pending_approval"
    assert said(pending)["waiting"]["rules"] == ["ask-first"]
    assert "broker_inspect" in said(pending)["next_step"]
    operation_id = said(pending)["operation_id"]
    assert said(await count(client, key))["operation_id"] == operation_id
    waiting = said(await client.call_tool("broker_approvals"))["operations"]
    assert [entry["operation_id"] for entry in waiting] == [operation_id]

    owner.resolve(pending)
    done = await client.call_tool("broker_inspect", {"operation_id": operation_id, "wait_seconds": 30})
    assert done.structured_content["status"] == "succeeded"
    assert said(done) == {"count": 1, "again": 1}


async def test_cancel_withdraws_a_waiting_call(client):
    target = {"operation_id": said(await count(client, f"ask {uuid4()}"))["operation_id"]}
    cancelled = await client.call_tool("broker_cancel", target)
    assert (cancelled.is_error, said(cancelled)["status"]) == (False, "cancelled")
    assert said(await client.call_tool("broker_approvals"))["operations"] == []


async def test_a_renewal_is_followed_and_repeats_nothing(host, client, owner):
    grant_id, key, identity = owner.grant(calls=1), uuid4().hex, str(uuid4())
    assert not (await count(client, key, broker_request_id=identity)).is_error
    assert said(await count(client, key))["error"]["rules"] == ["limit-tool-calls"]
    host.act("renew", grant_id=grant_id)
    replayed = await count(client, key, broker_request_id=identity)
    assert (operation(replayed)["operation_id"], operation(replayed)["status"]) == (identity, "succeeded")
    assert (await count(client, key)).structured_content["count"] == 2


async def test_calls_in_flight_during_a_renewal_are_not_denied(host, client, owner):
    grant_id, failures = owner.grant(), []

    async def keep_calling():
        for _ in range(8):
            if (result := await client.call_tool("tasks_discover")).is_error:
                failures.append(said(result))

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(keep_calling)
        await anyio.to_thread.run_sync(lambda: host.act("renew", grant_id=grant_id))
    assert failures == []


async def test_with_several_grants_or_none_it_says_what_is_wrong(client, owner):
    grants = [owner.grant()]
    done = await client.call_tool("tasks_discover")
    grants.append(owner.add_grant())
    problem = said(await client.call_tool("tasks_discover"))["error"]
    assert problem["code"] == "several_grants"
    assert all(grant_id in problem["message"] for grant_id in grants)

    owner.revoke_all()
    listed = (await client.list_tools()).tools
    assert [tool.name for tool in listed] == FREE
    assert "no live grant" in listed[0].description
    assert said(await client.call_tool("broker_readiness"))["problem"]["code"] == "no_live_grant"
    assert "revoked" in said(await client.call_tool("tasks_discover"))["error"]["rules"]
    earlier = await client.call_tool("broker_inspect", {"operation_id": operation(done)["operation_id"]})
    assert (said(earlier)["status"], said(earlier)["result"]) == ("succeeded", None)


async def test_a_user_context_comes_from_meta_and_never_from_the_arguments(client, owner):
    owner.grant(require_user=True)
    signed = user_context(owner.client_id)
    assert said(await client.call_tool("tasks_discover"))["status"] == "denied"
    smuggled = await client.call_tool("tasks_discover", {"user_context": signed})
    assert said(smuggled)["error"]["code"] == "invalid_request"
    assert not (await client.call_tool("tasks_discover", meta={USER_CONTEXT_KEY: signed})).is_error


async def test_the_free_tools_reach_only_the_operations_of_the_user_acted_for(client, owner):
    owner.grant()
    ada, bo = ({USER_CONTEXT_KEY: user_context(owner.client_id, user)} for user in (uuid4().hex, "bo"))
    asked = await client.call_tool("test_count", {"key": f"ask{uuid4()}"}, meta=ada)
    waiting = {"operation_id": operation(asked)["operation_id"]}
    for name in ("broker_ledger", "broker_approvals"):
        assert said(await client.call_tool(name, meta=bo))["operations"] == []
        (entry,) = said(await client.call_tool(name, meta=ada))["operations"]
        assert (entry["operation_id"], entry["rules"]) == (waiting["operation_id"], ["ask-first"])
    for name, status in (("broker_inspect", "pending_approval"), ("broker_cancel", "cancelled")):
        for meta, code in ((bo, "unknown_operation"), ({USER_CONTEXT_KEY: 7}, "invalid_request")):
            assert said(await client.call_tool(name, waiting, meta=meta))["error"]["code"] == code
        assert said(await client.call_tool(name, waiting, meta=ada))["status"] == status


async def test_an_id_that_was_answered_with_a_waiting_call_outlives_a_renewal(host, client, owner):
    grant_id, key, identity = owner.grant(), f"ask{uuid4()}", str(uuid4())
    first = operation(await count(client, key))["operation_id"]
    await count(client, key, broker_request_id=identity)
    await client.call_tool("broker_cancel", {"operation_id": first})
    host.act("renew", grant_id=grant_id)
    assert operation(await count(client, key, broker_request_id=identity))["operation_id"] == first


async def test_an_external_tool_is_not_listed_or_called_and_its_go_ahead_is_not_taken(host):
    agent = host.agent(["shop.*"])
    agent.presence()
    async with over_http(host, agent) as client:
        assert await names(client) == FREE
        assert (
            "run by the agent's own program"
            in said(await client.call_tool("shop_deploy"))["error"]["message"]
        )
        assert agent.ledger().operations == []
        waiting = {"operation_id": agent.call("shop.deploy", {}).operation_id}
        host.act("resolve", client_id=agent.client_id, **waiting, decision="approve")
        assert "sent again" in said(await client.call_tool("broker_inspect", waiting))["error"]["message"]
    assert agent.call("shop.deploy", {}).go_ahead
