"""A program's own functions behind a real host."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from broker.client import BrokerError, OperationError, Refusal
from broker.guard import Denied, guard
from tests.harness import HostProcess, eventually

CONFIG = """
[external.shop.refund]
arguments = { amount = "integer", note = "string" }
optional = ["note"]
band = "standard"

[external.shop.open]
arguments = { file = "string", url = "string" }
paths = ["file"]
urls = ["url"]
band = "standard"

[external.shop.deploy]
"""
RULES = """
@id("small") @message("too much") @hint("ask for less")
forbid (principal, action == Action::"shop.refund", resource) when { context.input.amount > 500 };
@id("no-env") forbid (principal, action == Action::"shop.open", resource)
when { context has path && context.path like "*/.env" };
@id("mask") @masks("secret") forbid (principal, action == Action::"release", resource)
when { context.found.contains("secret") };
"""
TOKEN = "ghp_" + "a1B2" * 9


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with HostProcess(tmp_path_factory.mktemp("guard"), config=CONFIG, rules=RULES) as host:
        yield host


def statuses(client):
    return [entry.status for entry in reversed(client.ledger().operations)]


def approve_next(host):
    (item,) = eventually(lambda: host.owner.inbox().items)
    host.act("resolve", client_id=item.client_id, operation_id=item.operation_id, decision="approve")


def test_a_function_runs_only_when_allowed(host):
    client, ran = host.agent(["shop.*"]), []

    class Shop:
        @guard(client, "shop.refund")
        def refund(self, amount, note=None):
            ran.append(amount)
            return (amount, Path("receipt"))

    assert Shop().refund(5) == (5, Path("receipt"))
    with pytest.raises(Denied) as denial:
        Shop().refund(amount=501)
    assert (denial.value.rules, denial.value.hint) == (("small",), "ask for less")
    with pytest.raises(Refusal, match="amount"):
        Shop().refund("five")
    assert (ran, statuses(client)) == ([5], ["succeeded", "denied"])


def test_results_and_errors_are_masked_or_withheld(host):
    client = host.agent(["shop.*"], size=1000)

    @guard(client, "shop.refund")
    def refund(amount, **rest):
        if amount < 0:
            raise KeyError(TOKEN if amount == -1 else "no such order")
        return {1: {"key": TOKEN}, 2: "x" * 1000, 3: object()}[amount]

    assert TOKEN not in refund(1, note="by name")["key"]
    with pytest.raises(KeyError, match="no such order"):
        refund(-2)
    with pytest.raises(BrokerError) as masked:
        refund(-1)
    assert TOKEN not in str(masked.value)
    with pytest.raises(OperationError, match="does not fit"):
        refund(2)
    with pytest.raises(Refusal, match="the result cannot be sent"):
        refund(3)
    assert statuses(client) == ["succeeded", "failed", "failed", "succeeded", "succeeded"]


def test_the_function_gets_paths_and_urls_as_they_were_decided(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to(".env")
    opened = guard(host.agent(["shop.*"]), "shop.open")(lambda file, url: (file, url))
    assert opened(Path("a"), "HTTPS://Example.com") == (tmp_path.resolve() / "a", "https://example.com/")
    with pytest.raises(Denied, match="no-env"):
        opened("link", "https://example.com")


def test_two_identical_calls_need_two_approvals(host):
    client, ran = host.agent(["shop.*"]), []
    deploy = guard(client, "shop.deploy")(lambda: ran.append(1))
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(deploy) for _ in range(2)]
        approve_next(host)
        eventually(lambda: any(call.done() for call in calls))
        eventually(lambda: host.owner.inbox().items)
        assert ran == [1]
        approve_next(host)
    assert [call.result() for call in calls] == [None, None]
    assert ran == [1, 1]


@pytest.mark.anyio
async def test_an_async_function_waits_without_holding_the_loop_and_can_be_cancelled(host):
    client, started = host.agent(["shop.*"]), asyncio.Event()

    @guard(client, "shop.deploy")
    async def deploy():
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()
        return "done"

    for reached in (
        lambda: host.owner.inbox().items,
        lambda: approve_next(host) or eventually(started.is_set),
    ):
        task = asyncio.create_task(deploy())
        await asyncio.to_thread(eventually, reached)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert (await asyncio.gather(deploy(), asyncio.to_thread(approve_next, host)))[0] == "done"
    assert statuses(client) == ["cancelled", "unknown", "succeeded"]


def test_a_tool_that_the_broker_runs_cannot_be_guarded(host):
    client = host.agent(["tasks.*"])
    with pytest.raises(Refusal, match="the broker runs"):
        guard(client, "tasks.discover")(lambda: None)()
    assert statuses(client) == []


def test_the_guides_example_runs_after_a_reload(host, monkeypatch, capsys):
    guide = (Path(__file__).parents[1] / "docs" / "external-tools.md").read_text()
    table, program = re.findall(r"```\w+\n(.*?)```", guide, re.DOTALL)
    host.workspace.config.write_text(CONFIG + table)
    assert "billing.refund" in host.cli("tools", "reload").stdout.split()
    monkeypatch.setenv("BROKER_ROOT", str(host.root))
    names = {}
    exec(program.replace("agent.json", str(host.agent(["billing.*"]).credential)), names)
    names["agent"].close()
    assert capsys.readouterr().out == "A-1 is refunded\n"


@pytest.mark.anyio
async def test_a_call_that_is_cancelled_on_its_way_to_the_host_is_not_left_waiting(host, monkeypatch):
    client, sending, cancelled = host.agent(["shop.*"]), threading.Event(), threading.Event()
    call = client.call

    def slow(*given, **named):
        sending.set()
        cancelled.wait(30)
        return call(*given, **named)

    async def deploy():
        pass

    monkeypatch.setattr(client, "call", slow)
    task = asyncio.create_task(guard(client, "shop.deploy")(deploy)())
    await asyncio.to_thread(sending.wait, 30)
    task.cancel()
    await asyncio.wait([task])
    cancelled.set()
    eventually(lambda: statuses(client) == ["cancelled"], 5)
