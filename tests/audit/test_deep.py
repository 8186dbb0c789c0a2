"""A real host, honest or with a fault planted in it, against the steps that add up what rules remember."""

import json
import shlex

import pytest
from msgspec import Struct

from broker.audit.findings import Step
from broker.audit.verify import VerificationFailed, verify
from broker.domain.facts import Rule
from broker.domain.inbox import Item
from broker.domain.receipts import Detail
from broker.gate.approvals import Approvals
from broker.gate.tool import define
from broker.policy import counting
from broker.policy.engine import Policy
from broker.shipped import DOCS
from broker.state.tallies import StoredCounter
from tests.harness import local_host
from tests.policy.helpers import forbid, gate
from tests.promise.hosts import command

pytestmark = pytest.mark.anyio

SECRET = "ghp_" + "a1B2" * 9
TALLY = '[refunded]\ntools = ["shop.refund"]\nsum = "input.amount"\nper = ["user"]\nwindow = "{}"\n'
RULES = (
    forbid('context.tally.refunded.greaterThan(decimal("500.0"))', name="daily")
    + forbid('context.found.contains("secret")', name="no-secrets")
    + forbid('context.found.contains("secret")', '== Action::"release"', "hide", '@masks("secret")')
    + '@id("gift") @adds_label("gift") permit (principal, action == Action::"shop.refund", resource)'
    + ' when { context.input.note == "gift" };\n'
)
QUORUM = '@quorum("2")' + gate('context.input.note == "large"', "two")


class Refund(Struct):
    amount: float
    note: str


TOOLS = [
    define("shop.refund", "Refund.", Refund, Refund, begin=lambda _, given: given),
    define("shop.peek", "Peek.", Refund, Refund, discloses=True, begin=lambda *_: Refund(0, SECRET)),
]


class Shop:
    def __init__(self, host):
        self.host = host

    async def open(self):
        for name in ("ana", "bo", "cy"):
            await self.host.add_person(name, groups=["finance"])
        self.agent = await self.host.agent(["shop.*"], on_behalf_of="ana")
        await self.refund(100.1)  # Before there is any tally.
        await self.reload("10m")
        return self

    async def reload(self, window, quorum=QUORUM):
        policies = self.host.workspace.policies
        (policies / "tallies.toml").write_text(TALLY.format(window))
        (policies / "local.cedar").write_text(RULES + quorum)
        await self.host.act("reload_policy")

    async def refund(self, amount, note=""):
        return await self.agent.call("shop.refund", {"amount": amount, "note": note})

    async def approved_by(self, *names):
        operation = await self.refund(1, "large")
        for name in names:
            await self.host.resolve(self.agent, operation, person=name)
        return await self.agent.inspect(operation)

    def findings(self):
        with pytest.raises(VerificationFailed) as failed:
            verify(self.host.workspace, deep=True)
        return [(finding.step, finding.message) for finding in failed.value.findings]


@pytest.fixture
async def shop(tmp_path):
    async with local_host(tmp_path, tools=TOOLS) as host:
        yield await Shop(host).open()


async def test_an_honest_host_verifies_and_the_guides_queries_show_its_tallies_and_masks(shop):
    assert [(await shop.refund(n, "gift")).status for n in (399.9, 0.1, -1)] == ["succeeded", *["denied"] * 2]
    await shop.host.pass_time(601)
    assert (await shop.approved_by("bo", "cy")).status == "succeeded"
    assert (await shop.refund(1, SECRET)).error.rules == ("no-secrets",)
    assert SECRET not in (await shop.agent.result("shop.peek", {"amount": 0, "note": ""}))["note"]
    await shop.reload("1h")
    assert (await shop.refund(1)).error.rules == ("daily",)
    await shop.reload("10m")
    assert (await shop.refund(1)).status == "succeeded"

    root = ("--root", shop.host.workspace.root)
    verified = command("audit", "verify", "--deep", *root)
    assert verified.exit_code == 0, verified.output
    assert "Cedar repeats 10 decisions" in verified.output
    assert "masked in the record: 1 denied or waiting call\n" in verified.output

    def documented(word):
        (line,) = [line for line in (DOCS / "auditor.md").read_text().splitlines() if f"AS {word} " in line]
        rows = json.loads(command(*shlex.split(line)[1:], "--json", *root).stdout)
        return [json.loads(row[word]) if isinstance(row[word], str) else row[word] for row in rows]

    assert documented("tallies")[:2] == [{"refunded": "500.0000"}, {"refunded": "500.1000"}]
    assert documented("masked") == [["secret"], ["secret"]]


async def test_a_sum_that_the_host_lost_is_found(shop, monkeypatch):
    with monkeypatch.context() as planted:
        planted.setattr(StoredCounter, "add", lambda *_: None)
        await shop.refund(300)
    assert (await shop.refund(300)).status == "succeeded"
    ((step, message),) = shop.findings()
    assert step == Step.TALLIES
    assert "`refunded` were `400.1000`" in message
    assert message.endswith("make it `700.1000`")


async def test_an_owners_reset_is_followed_and_one_that_the_record_hides_is_found(shop):
    reset = {"tally": "refunded", "key": {"user": "ana"}}
    await shop.host.act("reset_tally", **reset)
    await shop.reload("1h")  # A tally that starts from the record follows it too.
    assert (await shop.refund(500)).status == "succeeded"
    await shop.host.act("reset_tally", **reset)
    recorded = shop.host.receipts[-1]
    assert (await shop.refund(500)).status == "succeeded"
    with shop.host.store.database:
        shop.host.recorder.follow(recorded)  # Once more, with no receipt.
    assert (await shop.refund(1)).status == "succeeded"
    ((step, message),) = shop.findings()
    assert (step, message.endswith("make it `501.0000`")) == (Step.TALLIES, True)


async def test_a_changed_tally_that_the_host_started_from_zero_is_found(shop, monkeypatch):
    monkeypatch.setattr("broker.audit.recount.Recount._follow", lambda *_: None)
    await shop.reload("1h")
    assert (await shop.refund(500)).status == "succeeded"
    assert [step for step, _ in shop.findings()] == [Step.TALLIES]


async def test_a_tally_or_its_fault_that_the_host_left_out_is_found(shop, monkeypatch):
    with monkeypatch.context() as planted:
        planted.setattr(counting, "_summand", lambda *_: 0)
        assert (await shop.refund(-1)).status == "succeeded"
        planted.setattr(counting.Counting, "read", lambda _, facts: facts)
        await shop.refund(1)
    messages = " ".join(message for step, message in shop.findings() if step == Step.TALLIES)
    assert "records the faults [], but the tallies give" in messages
    assert "were `absent`" in messages


async def test_a_label_that_the_host_left_out_is_found(shop, monkeypatch):
    with monkeypatch.context() as planted:
        planted.setattr(Policy, "labelled", lambda _, facts: facts)
        await shop.refund(1, "gift")
    ((step, message),) = shop.findings()
    assert step == Step.DECISIONS
    assert message.endswith("records the labels [], but its policy set gives ['gift']")


async def test_a_quorum_of_one_person_twice_or_with_anyone_who_does_not_count_is_found(shop, monkeypatch):
    monkeypatch.setattr(Rule, "takes_vote_of", lambda *_: True)
    monkeypatch.setattr(Item, "decidable_by", lambda item, _: item.rules)
    await shop.host.add_person("outsider")
    for second in ("bo", None, "ana", "outsider"):
        assert (await shop.approved_by("bo", second)).status == "succeeded"
    monkeypatch.setattr(Approvals, "drop_votes", lambda *_: None)
    waiting = await shop.approved_by("bo")
    await shop.host.act("remove_person", name="bo")
    await shop.host.resolve(shop.agent, waiting, person="cy")
    assert [(step, text[-13:]) for step, text in shop.findings()] == [(Step.QUORUMS, "approval of 1")] * 5


async def test_masking_is_no_way_to_dodge_the_check(shop, monkeypatch):
    record = shop.host.recorder.record

    def claiming_a_mask(row, kind, **fields):
        record(row, kind, **fields | {"detail": Detail(masked=("secret",))})

    monkeypatch.setattr(shop.host.recorder, "record", claiming_a_mask)
    assert [(await shop.refund(amount)).status for amount in (1, 999)] == ["succeeded", "denied"]
    (_, of_allowed), (_, of_denied) = shop.findings()
    assert of_allowed.endswith("which only those of a denied or waiting call may be")
    assert of_denied.endswith("says that ['secret'] was masked, but its facts and rules give []")
