"""Tools that their caller runs: the go-ahead, the report, and what happens when none comes."""

import asyncio
from contextlib import asynccontextmanager
from uuid import uuid4

import pytest
from msgspec.structs import replace

from broker.audit.verify import verify
from broker.domain.errors import Refusal, SetupError
from tests.gate.bank import forbid, write
from tests.harness import Time, local_host

pytestmark = pytest.mark.anyio

CONFIG = """
[external.shop.refund]
arguments = { amount = "integer", note = "string" }
optional = ["note"]
band = "standard"
timeout_s = 600

[external."shop.deploy"]
arguments = { url = "string" }
urls = ["url"]
"""
TOKEN = "ghp_" + "a1B2" * 9
MASK = forbid('context.found.contains("secret")', '== Action::"release"', "mask", '@masks("secret")')
REFUND, DEPLOY = ("shop.refund", {"amount": 5}), ("shop.deploy", {"url": "https://example.com/"})


@asynccontextmanager
async def shop(folder, rules=None, tallies=None, config=CONFIG, **options):
    write(folder, rules, tallies)
    async with local_host(folder, config=config, **options) as host:
        yield host
    verify(host.workspace, deep=True)


async def test_a_call_is_decided_then_reported_and_its_result_released(tmp_path):
    async with shop(tmp_path, MASK) as host:
        agent = await host.agent(["shop.*"])
        running = await agent.call(*REFUND)
        assert (running.status, running.go_ahead.arguments) == ("running", {})
        done = await agent.report(running, result={"said": f"key {TOKEN}"})
        assert (done.status, done.go_ahead) == ("succeeded", None)
        assert TOKEN not in done.result["said"]
        assert done.remaining.transmission_bytes < running.remaining.transmission_bytes
        again = await agent.report(running, "failed", result="another")
        assert (again.status, again.result, again.remaining) == ("succeeded", done.result, done.remaining)
        mine = [(r.kind, r.status) for r in host.receipts if r.tool == "shop.refund"]
        assert mine == [("call", "running"), ("outcome", "succeeded")]


@pytest.mark.parametrize("outcome", ["failed", "unknown"])
async def test_every_outcome_has_its_result_decided(tmp_path, outcome):
    async with shop(tmp_path) as host:
        agent = await host.agent(["shop.*"], size=20)
        small = await agent.report(await agent.call(*REFUND), outcome, result="no")
        assert (small.status, small.result) == (outcome, "no")
        large = await agent.report(await agent.call(*REFUND), outcome, result="x" * 30)
        assert (large.status, large.result, large.error.code) == (outcome, None, "withheld")


async def test_only_an_admitted_external_call_of_ones_own_takes_a_report(tmp_path):
    async with shop(tmp_path) as host:
        agent, other = await host.agent(["shop.*"]), await host.agent(["shop.*"])
        waiting, running = await agent.call(*DEPLOY), await agent.call(*REFUND)
        with pytest.raises(Refusal, match="no go-ahead yet"):
            await agent.report(waiting)
        with pytest.raises(Refusal, match="no operation"):
            await other.report(running)
        asker = await host.agent(["people.*"])
        question = await asker.call("people.ask_question", {"prompt": "Now?", "allow_freeform": True})
        with pytest.raises(Refusal, match="runs this tool itself"):
            await asker.report(question, result={"answer": "yes"})


async def test_with_no_report_a_call_ends_unknown_and_makes_room(tmp_path):
    async with shop(tmp_path, config=CONFIG + "[bounds]\nrunning_per_client = 2") as host:
        agent = await host.agent(["shop.*"])
        first, second = await agent.call(*REFUND), await agent.call(*REFUND)
        with pytest.raises(Refusal, match="already running"):
            await agent.call(*REFUND)
        assert (await agent.cancel(first)).status == "unknown"
        await host.pass_time(599)
        assert (await agent.inspect(second)).status == "running"
        await host.pass_time(1)
        late = await agent.report(second, result="late")
        assert (late.status, late.result) == ("unknown", None)
        assert "no report came in time" in late.error.message
        assert len(host.gate.running) == 0


async def test_a_call_and_its_deadline_outlive_a_restart(tmp_path):
    time = Time()
    async with shop(tmp_path, clock_time=time) as host:
        agent = await host.agent(["shop.*"])
        reported, forgotten = await agent.call(*REFUND), await agent.call(*REFUND)
    async with shop(tmp_path, clock_time=time) as host:
        agent.gate = host.gate
        assert (await agent.report(reported, result=1)).result == 1
        await host.pass_time(600)
        assert (await agent.inspect(forgotten)).status == "unknown"


async def test_a_revoked_grant_releases_nothing(tmp_path):
    async with shop(tmp_path) as host:
        agent = await host.agent(["shop.*"])
        running = await agent.call(*REFUND)
        await host.act("revoke", grant_id=agent.grant_id)
        ended = await agent.report(running, result="private")
        assert (ended.status, ended.result) == ("unknown", None)


async def test_a_reported_failure_gives_nothing_back_to_a_tally(tmp_path):
    tallies = '[refunded]\ntools = ["shop.refund"]\nsum = "input.amount"\ncounts = "unless_failed"'
    async with shop(
        tmp_path, forbid("context.tally.refunded > 9", '== Action::"shop.refund"'), tallies
    ) as host:
        agent = await host.agent(["shop.*"])
        await agent.report(await agent.call(*REFUND), "failed")
        assert (await agent.call(*REFUND)).status == "denied"


async def test_an_approval_waits_for_the_same_call_and_serves_one(tmp_path):
    async with shop(tmp_path) as host:
        agent = await host.agent(["shop.*"])
        abandoned = await agent.call(*DEPLOY)
        await host.resolve(agent, abandoned)
        retried = await agent.call(*DEPLOY, request_id=(request_id := uuid4()))
        assert (retried.operation_id, bool(retried.go_ahead)) == (abandoned.operation_id, True)
        assert (await agent.call(*DEPLOY, request_id=request_id)).go_ahead == retried.go_ahead
        assert (await agent.inspect(abandoned)).go_ahead is None
        assert (await agent.call(*DEPLOY)).status == "pending_approval"


async def test_an_approval_that_nobody_took_lapses_with_its_call(tmp_path):
    async with shop(tmp_path) as host:
        agent = await host.agent(["shop.*"], duration_seconds=10**5)
        await host.resolve(agent, await agent.call(*DEPLOY))
        await host.pass_time(3600)
        await agent.presence()
        assert (await agent.call(*DEPLOY)).status == "pending_approval"


@pytest.mark.parametrize("way", ["call", "inspect"])
async def test_an_approval_gives_no_go_ahead_once_its_grant_has_expired(tmp_path, way):
    async with shop(tmp_path) as host:
        agent = await host.agent(["shop.*"], duration_seconds=60)
        abandoned = await agent.call(*DEPLOY)
        await host.resolve(agent, abandoned)
        await host.pass_time(61)
        late = await (agent.call(*DEPLOY) if way == "call" else agent.inspect(abandoned))
        assert (late.status, late.go_ahead) == ("cancelled", None)
        assert "its grant has ended" in late.error.message
        assert "expired" in (await agent.call(*DEPLOY)).error.rules


@pytest.mark.parametrize("how", ["cancel", "revoke", "lapse"])
async def test_a_call_whose_go_ahead_nobody_took_is_known_not_to_have_run(tmp_path, how):
    async with shop(tmp_path) as host:
        agent = await host.agent(["shop.*"], duration_seconds=10**5)
        abandoned = await agent.call(*DEPLOY)
        await host.resolve(agent, abandoned)
        if how == "cancel":
            await agent.cancel(abandoned)
        else:
            await (host.pass_time(3600) if how == "lapse" else host.act("revoke", grant_id=agent.grant_id))
        assert (await agent.inspect(abandoned)).status == "cancelled"


@pytest.mark.parametrize("approved_first", [True, False])
async def test_whoever_waits_is_told_of_the_approval_at_once(tmp_path, approved_first):
    async with shop(tmp_path) as host:
        agent = await host.agent(["shop.*"])
        waiting = await agent.call(*DEPLOY)
        watching = None if approved_first else asyncio.create_task(agent.inspect(waiting, 60))
        await asyncio.sleep(0)
        await host.resolve(agent, waiting)
        assert (await asyncio.wait_for(watching or agent.inspect(waiting, 60), 20)).go_ahead


async def test_the_go_ahead_has_a_url_as_it_was_decided(tmp_path):
    async with shop(tmp_path, config=CONFIG + 'band = "standard"') as host:
        agent = await host.agent(["shop.*"])
        running = await agent.call("shop.deploy", {"url": "https://docs.example.com\\@other.test/"})
        assert running.go_ahead.arguments == {"url": "https://docs.example.com/@other.test/"}


async def test_a_coding_agents_paths_are_its_own_machines(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / ".env")
    rule = forbid('context has path && context.path like "*/.env"', 'in Action::"domain:coding_agent"')
    async with shop(tmp_path, rule, config="[coding_agent]") as host:
        agent = await host.agent(["coding_agent.*"])

        async def status(tool, **arguments):
            return (await agent.call(f"coding_agent.{tool}", arguments)).status

        assert await status("read", paths=[str(tmp_path / "link")]) == "running"
        assert await status("read", paths=["/p/a", "//p/src/../.env/"]) == "denied"
        assert host.receipts[-1].facts.paths == ("/p/a", "/p/.env")
        assert await status("write", paths=[str(host.workspace.config)], content="") == "denied"
        assert await status("shell", command="cat link", files=[{"path": "/p/.env"}]) == "denied"
        assert await status("shell", command="cat link", cwd=str(tmp_path), files=[]) == "running"
        assert await status("shell", command="echo > link", cwd=str(tmp_path)) == "denied"
        assert await status("shell", command="$X push") == "pending_approval"
        assert await status("other", name="Task", arguments={"any": ["thing"]}) == "running"
        with pytest.raises(Refusal, match="relative path"):
            await status("read", paths=[".env"])
        await status("write", paths=["/p/a"], content="the draft")
        assert not any(
            b"the draft" in row[0] for row in host.store.database.execute("SELECT data FROM operations")
        )


async def test_the_owner_adds_tools_without_a_restart(tmp_path):
    async with shop(tmp_path, config="# Mine.\n") as host:
        assert not any(tool.spec.external for tool in host.registry.tools.values())
        assert len((await host.act("reload_tools", coding_agent=True))["tools"]) == 5
        assert host.workspace.config.read_text().split() == ["#", "Mine.", "[coding_agent]"]
        host.workspace.config.write_text(
            "[coding_agent]\n[tools.coding_agent.fetch]\nband = 'critical'" + CONFIG
        )
        assert "shop.refund" in (await host.act("reload_tools"))["tools"]
        assert host.registry.tools["coding_agent.fetch"].spec.band == "critical"
        write(tmp_path, forbid("true", '== Action::"shop.refund"'))
        await host.act("reload_policy")
        host.workspace.config.write_text("")
        assert "would invalidate a rule" in (await host.perform("reload_tools")).error.message
        assert "shop.refund" in host.registry.tools


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("[external.refund]\ndescription = 'x'", "not an id such as"),
        ("[external.people.ask]", "built-in domain"),
        ("[external.a.b]\narguments = { n = 'int' }", "'integer'"),
        ("[external.a.b]\noptional = ['n']", "not in `arguments`"),
        ("[external.a.b]\npaths = ['file']", "which is no argument"),
        ("[external.a.b]\nschema = { type = 'objekt' }", "`schema` of `a.b`"),
        ("[external.a.b]\n[upstreams.a]\ncommand = ['true']", "an upstream"),
    ],
)
async def test_a_mistaken_table_is_named(tmp_path, table, message):
    with pytest.raises(SetupError, match=message):
        async with shop(tmp_path, config=table):
            pass


AWS_ID, AWS_SECRET = "AKIA" + "EX4MPLE2" * 2, "Ex4mple0" * 5


@pytest.mark.parametrize("waits", [False, True])
async def test_a_secret_stays_out_of_the_record_however_it_is_parsed_and_whoever_denies(tmp_path, waits):
    notes = '@approval("owner")' if waits else '@message("not to {url.host}") @hint("nor {url.path}")'
    condition = '!context.found.isEmpty() && !context.approvals.contains("mine")'
    rule = forbid(condition, 'in Action::"call"', notes=notes)
    async with shop(tmp_path, rule, config="[coding_agent]") as host:
        agent = await host.agent(["coding_agent.*"])
        for tool, arguments, secret in [
            ("shell", {"command": f"cat a > {TOKEN}", "files": [{"path": f"/p/{TOKEN}"}]}, TOKEN[4:]),
            ("shell", {"command": f"echo aws_secret_access_key = {AWS_SECRET}"}, AWS_SECRET),
            ("shell", {"command": "pay 3782 822463 10005"}, "822463"),
            ("fetch", {"url": f"https://{AWS_ID}.example.com/"}, AWS_ID),
            ("fetch", {"url": "https://example.com/3782 822463 10005"}, "822463"),
        ]:
            operation = await agent.call(f"coding_agent.{tool}", arguments)
            facts = host.receipts[-1].facts
            assert facts.commands or facts.urls[0].host.endswith("example.com")
            if waits:
                await host.resolve(agent, operation, "deny")
            assert (await agent.inspect(operation)).status == "denied"
            told = [(each.error, each.facts and replace(each.facts, chain=())) for each in host.receipts]
            assert secret.lower() not in repr(told).lower()
