import asyncio
from datetime import UTC, datetime

import pytest

from broker.domain.times import later
from tests.gate.bank import bank, forbid, write
from tests.harness import Time
from tests.promise.support import auditor

pytestmark = pytest.mark.anyio


def tally(*lines, tools='["bank.pay"]'):
    return "\n".join(["[t]", f"tools = {tools}", *lines]) + "\n"


def at_most(limit, **options):
    test = f'.greaterThan(decimal("{limit}"))' if isinstance(limit, float) else f" > {limit}"
    return forbid(f"context.tally.t{test}", notes='@message("that makes {tally.t}")', **options)


async def pay(agent, amount=None, **arguments):
    await agent.presence()
    wait_s = 0 if "until" in arguments else None
    return await agent.call("bank.pay", {"amount": amount, **arguments}, wait_s=wait_s)


async def statuses(agent, *amounts, **arguments):
    return [(await pay(agent, amount, **arguments)).status for amount in amounts]


async def test_a_sum_is_exact_and_rounded_last(tmp_path):
    async with bank(tmp_path, at_most(0.6), tally('sum = "input.amount"')) as host:
        agent = await host.teller()
        assert await statuses(agent, 0.1, 0.2, 0.29998, 0.00001, 0.00001) == ["succeeded"] * 5
        assert (await pay(agent, 1e-300)).error.message == "that makes 0.6001"
        assert (await pay(agent, 1e300)).status == "denied"
        assert (await pay(agent, 0)).status == "succeeded"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"account": "a"}, "`input.amount`, which is missing"),
        ({"account": "a", "amount": -1}, "negative"),
        ({"amount": 1}, "kept by `input.account`"),
    ],
)
async def test_a_missing_key_or_a_bad_summand_denies_though_no_rule_reads_the_tally(
    tmp_path, arguments, words
):
    async with bank(tmp_path, "", tally('sum = "input.amount"', 'per = ["input.account"]')) as host:
        denied = await pay(await host.teller(), **arguments)
        assert (denied.status, words in denied.error.message) == ("denied", True)


@pytest.mark.parametrize(
    ("counts", "left"), [("admitted", [0, 0, 0]), ("unless_failed", [0, 1, 0]), ("succeeded", [1, 2, 2])]
)
async def test_what_counts(tmp_path, counts, left):
    async with bank(tmp_path, at_most(1), tally(f'counts = "{counts}"', 'window = "1h"')) as host:
        for ending, expected in zip(("succeeded", "failed", "unknown"), left, strict=True):
            agent = await host.teller()
            assert (await pay(agent, ending=ending)).status == ending
            assert (await statuses(agent, 1, 1, 1)).count("succeeded") == expected


async def test_a_call_counts_once_it_is_admitted_and_a_repeat_never(tmp_path):
    rules = at_most(1, action='== Action::"bank.risk"')
    async with bank(tmp_path, rules, tally(tools='["band:elevated"]')) as host:
        agent = await host.teller()
        first, second = [await agent.call("bank.risk", {"amount": amount}) for amount in (1, 2)]
        assert (await host.resolve(agent, second)).result["status"] == "running"
        await agent.inspect(second, 10)
        await agent.call("bank.risk", {"amount": 2}, request_id=second.operation_id)
        assert (await host.resolve(agent, first)).result["error"]["message"] == "that makes 2"


async def test_delegating_and_renewing_escape_nothing(tmp_path):
    async with bank(tmp_path, at_most(2), tally()) as host:
        helper_id = await host.enroll()
        agent = await host.teller(delegates=[helper_id])
        limits = {"tool_calls": 9, "transmission_bytes": 999}
        terms = {"capabilities": ["bank.*"], "duration_seconds": 60, "transmission": True, "limits": limits}
        helper = agent.under(
            (await agent.result("grants.delegate", {"client_id": helper_id, "policy": terms}))["grant_id"]
        )
        helper.client_id = helper_id
        assert [*await statuses(agent, 1), *await statuses(helper, 1)] == ["succeeded"] * 2
        assert "that makes 3 (for the ancestor" in (await pay(helper)).error.message
        renewed = agent.under((await host.act("renew", grant_id=agent.grant_id))["grant_id"])
        assert await statuses(renewed, 1) == ["denied"]


async def test_a_denial_says_when_enough_will_have_left_the_window(tmp_path):
    async with bank(tmp_path, at_most(10.0), tally('sum = "input.amount"', 'window = "1h"')) as host:
        agent, times = await host.teller(), []
        for _ in range(5):
            times.append(host.clock.now())
            await pay(agent, 2)
            await host.pass_time(60)
        denied = (await pay(agent, 5)).error
        assert denied.retry_at == later(times[2], 3600)
        assert denied.retry_at in denied.hint
        assert (await pay(agent, 11)).error.retry_at is None
        host.time.advance(3600 - 3 * 60 - 0.01)
        assert await statuses(agent, 5) == ["denied"]
        host.time.advance(0.02)
        assert await statuses(agent, 5) == ["succeeded"]


@pytest.mark.parametrize(
    ("window", "now", "next_start"),
    [
        ("day", "2031-03-09T05:00:00", "2031-03-10T04:00:00.000Z"),  # A day of 23 hours.
        ("day", "2031-03-09T04:59:59", "2031-03-09T05:00:00.000Z"),
        ("month", "2032-01-01T04:00:00", "2032-01-01T05:00:00.000Z"),
        ("month", "2032-01-31T12:00:00", "2032-02-01T05:00:00.000Z"),
    ],
)
def test_a_calendars_window_ends_at_its_zones_midnight(window, now, next_start):
    from broker.policy.tallies import read_tallies

    text = tally(f'window = "{window}"', 'timezone = "America/New_York"')
    charged_at = datetime.fromisoformat(now).replace(tzinfo=UTC).isoformat()
    assert read_tallies({"tallies.toml": text})[0]["t"].ends_at(charged_at) == next_start


@pytest.mark.parametrize("starts_first", ["check", "edit"])
@pytest.mark.parametrize("ends_first", ["check", "edit"])
async def test_a_call_that_overlaps_a_resetting_one_does_not_count(tmp_path, starts_first, ends_first):
    definition = tally('counts = "succeeded"', 'reset_by = ["bank.edit"]', tools='["bank.check"]')
    async with bank(tmp_path, forbid("context.tally.t == 0"), definition) as host:
        agent = await host.teller()
        order = sorted(["check", "edit"], key=starts_first.__ne__)
        running = {name: await agent.call(f"bank.{name}", {"until": name}, wait_s=0) for name in order}
        for name in sorted(running, key=ends_first.__ne__):
            assert (await host.finish(agent, running[name], name)).status == "succeeded"
        assert await statuses(agent, 1) == ["denied"]
        await agent.call("bank.check")
        assert await statuses(agent, 1) == ["succeeded"]


async def test_a_reset_applies_to_its_own_call_and_a_later_failure_gives_nothing_back(tmp_path):
    rules = at_most(1) + at_most(0, action='== Action::"bank.edit"', name="edit")
    async with bank(tmp_path, rules, tally('counts = "unless_failed"', 'reset_by = ["bank.edit"]')) as host:
        agent = await host.teller()
        failing = await pay(agent, ending="failed", until="now")
        assert (await agent.call("bank.edit")).status == "succeeded"
        await host.finish(agent, failing, "now")
        assert await statuses(agent, 1, 1) == ["succeeded", "denied"]


@pytest.mark.parametrize("per", ["client", "input.account"])
async def test_bytes_are_charged_at_the_first_release_and_not_if_withheld(tmp_path, per):
    definition = tally('sum = "cost.transmission_bytes"', f'per = ["{per}"]')
    async with bank(tmp_path, at_most(60, action='== Action::"release"'), definition) as host:
        agent, frame = await host.teller(), len('{"text":""}')
        first = await pay(agent, account="a", say="x" * (40 - frame))
        assert (await agent.inspect(first)).result == first.result
        withheld = await pay(agent, account="a", say="x" * (21 - frame))
        assert (withheld.result, withheld.error.message) == (None, "that makes 61")
        assert (await pay(agent, account="a", say="x" * (20 - frame))).result
        assert bool((await pay(agent, account="b")).result) == (per != "client")


@pytest.mark.parametrize("by", ["reload", "restart"])
async def test_a_new_or_changed_tally_starts_from_the_record(tmp_path, by):
    time, definition = Time(), tally('sum = "input.amount"', 'per = ["user"]', 'counts = "unless_failed"')
    async with bank(tmp_path, clock_time=time) as host:
        await host.add_person("ada")
        agent = await host.teller(on_behalf_of="ada")
        await statuses(agent, 4, None, -1)
        await host.host.mover.move()
        await asyncio.gather(*(pay(agent, 0.01) for _ in range(100)), pay(agent, 50, ending="failed"))
        write(tmp_path, at_most(10.0), definition)
        if by == "reload":
            failing = await pay(agent, 3, ending="failed", until="now")
            await asyncio.gather(host.act("reload_policy"), *(pay(agent, 0) for _ in range(100)))
            assert (await pay(agent, 20)).error.message == "that makes 28"
            await host.finish(agent, failing, "now")
    async with bank(tmp_path, clock_time=time) as host:
        agent = await host.teller(on_behalf_of="ada")
        assert (await pay(agent, 20)).error.message == "that makes 25"
        write(tmp_path, tallies=definition.replace("unless_failed", "admitted"))
        await host.act("reload_policy")
        assert (await pay(agent, 20)).error.message == f"that makes {78 if by == 'reload' else 75}"


async def test_the_old_rules_stay_while_the_record_cannot_be_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("broker.audit.recount.WAIT_S", 0)
    async with bank(tmp_path) as host:
        agent = await host.teller()
        await host.host.mover.move()
        write(tmp_path, at_most(0), tally())
        with auditor(host.workspace.archive):
            assert "starts from the record" in (await host.perform("reload_policy")).error.message
        assert await statuses(agent, 1) == ["succeeded"]


async def test_storage_follows_the_live_windows_and_tallies(tmp_path):
    def rows():
        tables = ("tallies", "tally_totals", "tally_charges", "tally_claims")
        return [host.store.database.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in tables]

    definition = tally('per = ["input.account"]', 'window = "1m"', 'counts = "unless_failed"')
    async with bank(tmp_path, "", definition) as host:
        agent = await host.teller()
        for account in "aab":
            await pay(agent, account=account)
            await host.pass_time(20)
        assert rows() == [1, 2, 2, 0]
        await host.pass_time(20)
        assert rows() == [1, 1, 1, 0]
        write(tmp_path, tallies="")
        await host.act("reload_policy")
        await host.pass_time(1)
        assert rows() == [0, 0, 0, 0]


async def test_what_was_charged_under_a_wrong_clock_does_not_last_ten_years(tmp_path):
    async with bank(tmp_path, at_most(1), tally("per = []", 'window = "1h"')) as host:
        host.time.wall += 10**8
        await pay(await host.teller())
        host.time.wall -= 10**8
        await host.act("reset_clock")
        agent = await host.teller()
        assert await statuses(agent, 1) == ["denied"]
        await host.pass_time(3601)
        assert await statuses(agent, 1) == ["succeeded"]


async def test_a_charge_that_was_swept_away_stays_ended_after_a_restart_under_an_earlier_clock(tmp_path):
    async with bank(tmp_path, at_most(1), tally("per = []", 'window = "1h"')) as host:
        await pay(await host.teller())
        await host.pass_time(3601)
        host.store.database.execute("PRAGMA query_only = ON")  # As in a crash, it records nothing more.
    async with bank(tmp_path) as host:
        assert await statuses(await host.teller(), 1, 1) == ["succeeded", "denied"]


async def test_a_label_that_a_rule_adds_counts_and_is_seen(tmp_path):
    rules = """@id("large") @adds_label("large") permit (principal, action == Action::"bank.pay", resource)
        when { context.input has amount && context.input.amount.greaterThan(decimal("9.0")) };"""
    rules += forbid('context.labels.contains("large") && context.tally.t > 1')
    rules += forbid('context.seen.contains("large")', '== Action::"bank.check"', "seen")
    async with bank(tmp_path, rules, tally(tools='["label:large"]')) as host:
        agent = await host.teller()
        await pay(agent, 9)
        assert (await agent.call("bank.check")).status == "succeeded"
        assert await statuses(agent, 10, 10, 1) == ["succeeded", "denied", "succeeded"]
        assert (await agent.call("bank.check")).error.rules == ("seen",)


async def test_a_label_rule_that_fails_denies(tmp_path):
    rules = """@id("l") @adds_label("l") permit (principal, action in Action::"call", resource)
        when { context.cost.tool_calls + 9223372036854775807 > 0 };"""
    async with bank(tmp_path, rules) as host:
        assert (await pay(await host.teller())).error.code == "policy_error"


async def test_a_sum_past_cedars_largest_number_is_read_as_that_number(tmp_path):
    config = '[external.till.add]\narguments = { n = "integer" }\nband = "standard"'
    rule = at_most(2**63 - 2, action='== Action::"till.add"')
    async with bank(tmp_path, rule, tally('sum = "input.n"', tools='["till.add"]'), config=config) as host:
        agent = await host.agent(["till.add"])
        assert (await agent.call("till.add", {"n": 2**62})).status == "running"
        denied = await agent.call("till.add", {"n": 2**62})
        assert (denied.error.code, denied.error.message) == ("denied", f"that makes {2**63 - 1}")
