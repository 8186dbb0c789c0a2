"""Replays of a real host's record under rules with other tallies, labels and scans."""

import random

import pytest

from broker.audit import reading
from broker.policy.engine import Policy
from broker.policy.rules import read_files
from broker.review.replay import replay
from tests.gate.bank import bank, forbid

pytestmark = pytest.mark.anyio

PAID = '[t]\ntools = ["bank.pay"]\nsum = "input.amount"\nwindow = "1m"\n'
OVER_10 = 'context.tally.t.greaterThan(decimal("10.0"))'
LABEL = """@id("tag") @adds_label("hr") permit (principal, action == Action::"bank.check", resource)
when { context.input has account };"""
SECRET = 'context.found.contains("secret")'


def replayed(host, rules, tallies="", patterns=""):
    files = read_files(None) | {"a.cedar": rules, "tallies.toml": tallies, "patterns.toml": patterns}
    policy = Policy.validated(files, host.registry.policy.actions)
    with reading.read_record(host.workspace, None) as record:
        documents = reading.policy_documents(record.connection)
        return replay(policy, reading.receipt_bodies(record.connection), documents=documents)


def changes(report):
    return {change: count for change, count in report.changed.items() if count}


async def call(agent, tool="pay", **arguments):
    await agent.presence()
    return (await agent.call(f"bank.{tool}", arguments)).status


async def play(host):
    """The same payments on any host. Returns how many were denied."""
    chance, agents, denied = random.Random(7), [await host.teller(), await host.teller()], 0
    for _ in range(24):
        await host.pass_time(chance.choice((0, 7, 23)))
        ending = chance.choice(("succeeded", "succeeded", "failed"))
        denied += await call(chance.choice(agents), amount=chance.randint(1, 8), ending=ending) == "denied"
    return denied


@pytest.mark.parametrize("counts", ["admitted", "unless_failed"])
async def test_a_replay_denies_what_a_host_with_that_tally_denies(tmp_path, counts):
    tallies = PAID + f'counts = "{counts}"'
    async with bank(tmp_path / "strict", forbid(OVER_10), tallies) as strict:
        denied = await play(strict)
    async with bank(tmp_path / "open") as host:
        assert await play(host) == 0 < denied < 24
    assert changes(replayed(host, forbid(OVER_10), tallies)) == {"denied": denied}
    assert changes(replayed(strict, forbid(OVER_10), tallies)) == {}
    assert changes(replayed(strict, "")) == {"allowed": denied}


async def test_a_shadow_rule_reads_tallies_and_scans_and_denies_nothing(tmp_path):
    rules = forbid(OVER_10, notes="@shadow") + forbid(SECRET, name="scan", notes="@shadow")
    async with bank(tmp_path, rules, PAID) as host:
        agent = await host.teller()
        assert await call(agent, amount=6, say="ghp_" + "Ex4mple" * 5 + "0") == "succeeded"
        assert await call(agent, amount=6) == "succeeded"
    assert replayed(host, rules, PAID).shadow == {"mine": 1, "scan": 1}
    with reading.read_record(host.workspace, None) as record:
        bodies = "".join(body for batch in reading.receipt_bodies(record.connection) for body in batch)
    assert (bodies.count('"shadow":["scan"]'), bodies.count('"shadow":["mine"]')) == (1, 1)


async def test_added_labels_are_seen_by_later_calls_until_the_owner_clears_them(tmp_path):
    async with bank(tmp_path) as host:
        agent = await host.teller()
        await call(agent)
        await call(agent, "check", account="a")
        await call(await host.teller())
        await call(agent)
        await host.act("clear_seen", client_id=agent.client_id)
        await call(agent)
    assert changes(replayed(host, LABEL + forbid('context.seen.contains("hr")'))) == {"denied": 1}


async def test_what_was_never_scanned_is_counted_as_unjudged(tmp_path):
    async with bank(tmp_path, forbid(SECRET)) as host:
        agent = await host.teller()
        await call(agent, say="EMP-1")
        await call(agent, "check")
    assert replayed(host, forbid(SECRET)).unjudged == {}
    wider = replayed(
        host, forbid('context.found.contains("staff")', 'in Action::"call"'), "", "staff = 'EMP'"
    )
    assert wider.unjudged == {
        "the arguments of `bank.check` were not scanned": 1,
        "the arguments of `bank.pay` were not scanned for `staff` as it is now defined": 1,
    }
