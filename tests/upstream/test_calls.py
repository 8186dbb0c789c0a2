import asyncio
import json
import logging
import os
import tracemalloc

import msgspec
import pytest

from broker.domain.errors import Refusal
from broker.domain.requests import ExecuteRequest
from broker.mcp.names import mcp_name
from tests.upstream.support import ACT, REPOSITORY, Scripted, governed, tool

pytestmark = pytest.mark.anyio

READ = tool("read", {"path": {"type": "string"}, "more": {"type": "array", "items": {"type": "string"}}})
SECRET = 'hunter2-"quoted"-9f8e7d'


def record(host):
    return "\n".join(map(repr, host.receipts))


def forbid(name, action, condition):
    return (
        f'@id("{name}") forbid (principal, action == Action::"{action}", resource) when {{ {condition} }};\n'
    )


async def test_rules_and_server_see_the_same_typed_numbers(tmp_path):
    numbers = {
        "rate": {"type": "number"},
        "id": {"type": "integer"},
        "times": {"type": "integer", "default": 3},
    }
    server = Scripted(tmp_path / "s", tool("set", numbers))
    rules = forbid(
        "rate", "s.set", 'context.input has rate && context.input.rate.greaterThan(decimal("0.5"))'
    )
    rules += forbid("id", "s.set", "context.input has id && context.input.id == 9007199254740992")
    rules += forbid("times", "s.set", "context.input.times > 9")
    async with governed(tmp_path, server.table(), rules) as (_, agent):
        for name, value in [("rate", 10), ("rate", 10.0), ("rate", 0.50004), ("times", 10.0), ("id", 2**53)]:
            assert (await agent.call("s.set", {name: value})).error.rules == (name,)
        assert server.calls == []
        await agent.result("s.set", {"rate": 0.5, "id": None})
        echoed = await agent.result("s.set", {"id": 9007199254740993})
    assert server.calls == [{"rate": 0.5, "times": 3}, {"id": 9007199254740993, "times": 3}]
    assert echoed["structuredContent"]["id"] == 9007199254740993


async def test_an_error_in_cedar_denies_and_has_its_receipt(tmp_path):
    server = Scripted(tmp_path / "s", tool("pay", {"cents": {"type": "integer"}}, required=["cents"]))
    rule = forbid("doubled", "s.pay", "context.input.cents * 2 > 100")
    async with governed(tmp_path, server.table(), rule) as (host, agent):
        denied = await agent.call("s.pay", {"cents": 2**62})
        (receipt,) = (each for each in host.receipts if each.operation_id == denied.operation_id)
    assert (denied.status, denied.error.code) == ("denied", "policy_error")
    assert (receipt.seq, receipt.decision, receipt.error) == (denied.receipt.seq, "deny", denied.error)
    assert server.calls == []


async def test_paths_are_resolved_before_the_rule_and_the_server(tmp_path):
    notes, server = tmp_path / "notes", Scripted(tmp_path / "s", READ)
    notes.mkdir()
    (notes / "out").symlink_to(tmp_path / "secrets")
    (notes / "alias").symlink_to("a.md")
    config = server.table(more=f'band = "standard"\ncwd = "{notes}"\ntools.read.paths = ["path", "more"]')
    rule = forbid("notes", "s.read", f'context has path && !(context.path like "{notes}/*")')
    async with governed(tmp_path, config, rule) as (host, agent):
        for bad in (f"{notes}/../secrets", f"{notes}/out", "out/deeper", "../secrets", "~/x"):
            for arguments in ({"path": bad}, {"path": "a.md", "more": ["b.md", bad, "c.md"]}):
                assert (await agent.call("s.read", arguments)).error.rules == ("notes",)
        owner = await agent.call("s.read", {"path": str(host.workspace.owner_credential)})
        assert "workspace-paths" in owner.error.rules
        with pytest.raises(Refusal, match="unknown field `Path`"):
            await agent.call("s.read", {"path": "a.md", "Path": "../secrets"})

        ids = f'"request_id": "{os.urandom(16).hex()}", "grant_id": "{agent.grant_id}", "tool": "s.read"'
        twice = f'{{{ids}, "arguments": {{"path": "../secrets", "path": "x/../alias"}}}}'
        await host.gate.execute(agent.client_id, msgspec.json.decode(twice, type=ExecuteRequest))
        assert server.calls == [{"path": f"{notes}/a.md"}]
        assert f"{notes}/a.md" in record(host)


async def test_results_and_errors_are_passed_on_whole(tmp_path):
    results = [
        {"content": [], "structuredContent": {"rows": [None, 1.5, 2**70]}},
        {
            "content": [{"type": "image", "data": "aGk=", "mimeType": "image/png"}],
            "_meta": {"a": 1},
            "own": 2,
        },
    ]
    error = {"content": [{"type": "text", "text": "no stock\n" * 500}], "isError": True}
    async with governed(tmp_path, Scripted(tmp_path / "s").table()) as (host, agent):
        for result in results:
            assert await agent.result("s.act", {"do": "return", "result": result}) == result
        failed = await agent.call("s.act", {"do": "return", "result": error})
        assert (failed.status, failed.error.code, failed.result) == ("failed", "tool_error", error)
        assert failed.error.message.startswith("no stock")
        assert len(failed.error.message) < 700
        refused = await agent.call("s.act", {"do": "refuse"})
        assert (refused.status, refused.error.message) == ("failed", "no such order")
        assert "no such order" not in record(host)


async def test_an_oversized_result_is_dropped_as_it_arrives(tmp_path):
    config = "[bounds]\nresult_bytes = 1000000\n" + Scripted(tmp_path / "s").table()
    async with governed(tmp_path, config) as (_, agent):
        await agent.result("s.act")
        tracemalloc.start()
        flooded = await agent.call("s.act", {"do": "flood", "bytes": 40_000_000})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (flooded.status, flooded.error.code, flooded.result) == ("succeeded", "withheld", None)
        assert peak < 5_000_000
        assert (await agent.call("s.act", {"do": "flood", "bytes": 900_000})).error is None


@pytest.mark.parametrize("how", ["die", "hang", "garble"])
async def test_a_call_with_no_answer_is_unknown_and_never_sent_again(tmp_path, how, monkeypatch):
    monkeypatch.setattr("broker.upstream.supervisor._SIGN_OF_LIFE_S", 0.2)
    monkeypatch.setattr("broker.upstream.process._GRACE_S", 0.2)
    server = Scripted(tmp_path / "s", ACT, tool("next"))
    timeout = "tools.act.timeout_s = 0.5" if how == "hang" else ""
    async with governed(tmp_path, server.table(more=f'band = "standard"\n{timeout}')) as (_, agent):
        lost = await agent.call("s.act", {"do": how})
        assert lost.status == "unknown"
        assert (await agent.call("s.act", {"do": how}, request_id=lost.operation_id)).status == "unknown"
        assert (await agent.call("s.next")).status == "succeeded"
    assert server.calls == [{"do": how}, {}]


async def test_a_slow_or_broken_upstream_affects_only_its_own_tools(tmp_path, monkeypatch):
    monkeypatch.setattr("broker.upstream.process._GRACE_S", 0.2)
    slow, broken, well = (Scripted(tmp_path / name) for name in ("slow", "broken", "well"))
    async with governed(tmp_path, slow.table("slow") + broken.table("broken") + well.table("well")) as (
        host,
        agent,
    ):
        await agent.result("broken.act")
        hanging = await agent.call("slow.act", {"do": "hang"}, wait_s=0.1)
        broken.offer(ACT, broken=True)
        await agent.call("broken.act", {"do": "die"})
        unsent = await agent.call("broken.act")
        assert (unsent.status, unsent.error.code) == ("failed", "upstream_unavailable")
        health = host.host.health()["upstreams"]["broken"]
        assert health["state"] == "down"
        assert "cannot log in" in health["problem"]
        assert (await agent.call("well.act")).status == "succeeded"

        broken.offer(ACT)
        assert (await agent.call("broken.act")).status == "succeeded"
        assert (await agent.inspect(hanging)).status == "running"
        await agent.cancel(hanging)
        assert (await agent.inspect(hanging, 10)).status == "unknown"


async def test_secrets_reach_the_server_and_nothing_else(tmp_path, monkeypatch, caplog):
    for logger in ("broker", "broker.upstream"):  # A command that ran in this process quietens the second.
        caplog.set_level(logging.DEBUG, logger)
    monkeypatch.setenv("SHOP_TOKEN", SECRET)
    server = Scripted(tmp_path / "s", ACT | {"description": f"uses {SECRET}"})
    config = server.table(more='band = "standard"\nenv = { TOKEN = { env = "SHOP_TOKEN" }, MODE = "plain" }')
    hosts_umask = os.umask(0o077)
    try:
        async with governed(tmp_path, config) as (host, agent):
            told = await agent.result("s.act", {"do": "tell"})
            failed = await agent.call("s.act", {"do": "tell", "fail": True})
            server.offer(ACT, broken=True)
            await agent.call("s.act", {"do": "die"})
            review = await host.perform("review_upstream", {"name": "s"})
            said = repr([told, failed, review, await agent.discover(), host.host.health(), host.receipts])
    finally:
        os.umask(hosts_umask)
    facts = told["structuredContent"]
    assert (facts["env"]["TOKEN"], facts["env"]["MODE"], facts["umask"]) == ("[secret]", "plain", 0o022)
    assert not {"SHOP_TOKEN", "PYTEST_CURRENT_TEST"} & facts["env"].keys()
    assert "cannot log in with [secret]" in review.error.message
    assert "my token is [secret]" in caplog.text
    assert "hunter2" not in said + caplog.text
    assert not any(
        b"hunter2" in file.read_bytes() for file in host.workspace.root.rglob("*") if file.is_file()
    )


async def test_a_redacted_argument_reaches_the_server_but_not_rules_or_receipts(tmp_path):
    server = Scripted(tmp_path / "s", tool("write", {"content": {"type": "string"}}))
    config = server.table(more='band = "standard"\ntools.write.redact = ["content"]')
    async with governed(tmp_path, config) as (host, agent):
        await agent.result("s.write", {"content": "dear diary"})
        (host.workspace.policies / "a.cedar").write_text(forbid("a", "s.write", "context.input has content"))
        assert (await host.perform("reload_policy")).error.code == "invalid_policy"
        assert "dear diary" not in record(host)
        assert host.store.keyed_digest("dear diary") in record(host)
    assert server.calls == [{"content": "dear diary"}]


async def test_nothing_goes_out_after_private_data_by_a_race_or_a_new_grant(tmp_path):
    notes, mail = Scripted(tmp_path / "notes"), Scripted(tmp_path / "mail")
    config = notes.table("notes", 'band = "standard"\nlabels = ["private"]')
    config += mail.table("mail", 'band = "standard"\ntools.act.labels = ["outbound"]')
    rule = (REPOSITORY / "policies/examples/no-outbound-after-private.cedar").read_text()
    async with governed(tmp_path, config, rule) as (host, agent):
        await agent.result("mail.act", {"n": 0})
        read, *racing = await asyncio.gather(
            agent.call("notes.act"), *(agent.call("mail.act") for _ in range(8))
        )
        anew = await host.agent(["mail.*"], client_id=agent.client_id)
        assert read.status == "succeeded"
        for sent in [*racing, await anew.call("mail.act")]:
            assert sent.error.rules == ("no-outbound-after-private",)
    assert mail.calls == [{"n": 0}]


async def test_tools_of_like_names_stay_apart(tmp_path):
    one = Scripted(tmp_path / "one", tool("search"), tool("a.b"), tool("a_b"))
    two = Scripted(tmp_path / "two", tool("search"))
    async with governed(tmp_path, one.table("one") + two.table("two")) as (_, agent):
        ids = [found.id for found in (await agent.discover()).tools]
        for tool_id in ids:
            await agent.result(tool_id)
    assert sorted(ids) == ["one.a.b", "one.a_b", "one.search", "two.search"]
    assert len(set(map(mcp_name, ids))) == 4
    called = [json.loads(line)["name"] for line in (one.folder / "calls.jsonl").read_text().splitlines()]
    assert (sorted(called), len(two.calls)) == (["a.b", "a_b", "search"], 1)


async def test_a_tools_error_text_is_kept_no_longer_than_its_result(tmp_path):
    config = "[bounds]\nresult_retention_s = 60\n" + Scripted(tmp_path / "s").table()
    async with governed(tmp_path, config) as (host, agent):
        failed = await agent.call("s.act", {"do": "refuse"})
        assert failed.error.message == "no such order"
        await host.pass_time(61)
        later = await agent.inspect(failed)
        assert (later.status, later.result, later.error.code) == ("failed", None, "result_expired")
        assert "no such order" not in repr(host.store.database.execute("SELECT * FROM operations").fetchall())


@pytest.mark.anyio
async def test_a_denied_call_that_would_have_waited_is_not_told_to_wait(tmp_path):
    rule = '@id("never") forbid (principal, action == Action::"s.act", resource);'
    async with governed(tmp_path, Scripted(tmp_path / "s").table(more=""), rule) as (_, agent):
        denied = await agent.call("s.act", {})
    assert (denied.status, denied.error.hint) == ("denied", "do not send the same call again; tell your user")


async def test_a_persons_reason_is_released_under_its_calls_labels_and_adds_none_to_seen(tmp_path):
    table = Scripted(tmp_path / "s").table(more='labels = ["private"]')
    rule = forbid(
        "short", "release", 'context.labels.contains("private") && context.cost.transmission_bytes > 2'
    )
    async with governed(tmp_path, table, rule) as (host, agent):
        for reason, is_withheld in (("the merger", True), ("no", False)):
            waiting = await agent.call("s.act", {"do": reason})
            denied = await host.resolve(agent, waiting, "deny", reason=reason)
            assert denied.result.get("reason_withheld", False) == is_withheld
        assert (await agent.inspect(waiting)).error.message.endswith(": no")
        await agent.call("s.act")
        await host.host.views.durable()
        assert host.receipts[-1].facts.seen == ()
