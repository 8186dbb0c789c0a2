import msgspec
import pytest

from tests.gate.bank import bank, forbid, write
from tests.promise.support import used

pytestmark = pytest.mark.anyio

TOKEN = "ghp_" + "Ex4mple" * 5 + "0"
CARD = "4111 1111 " + "1111-1111"
RELEASE = '== Action::"release"'


def masks(kind):
    return forbid(f'context.found.contains("{kind}")', RELEASE, f"mask-{kind}", f'@masks("{kind}")')


def saying(text, **others):
    return {"say": text[::-1], **others}


def anywhere(host, text):
    stored = host.store.database.execute("SELECT * FROM operations").fetchall()
    return text in repr(stored) or text.encode() in msgspec.json.encode(host.receipts)


async def test_only_the_masked_result_is_sent_charged_and_stored(tmp_path):
    async with bank(tmp_path, masks("secret") + masks("badge"), patterns=r"badge = 'B-\d+'") as host:
        agent = await host.teller()
        done = await agent.call("bank.pay", saying(f"{TOKEN} of B-17, {CARD}"))
        assert done.result == {"text": f"[masked secret] of [masked badge], {CARD}"}
        assert used(host, agent).transmission_bytes == len(msgspec.json.encode(done.result))
        receipt = host.receipts[-1]
        assert (receipt.detail.masked, receipt.facts.found) == (("badge", "secret"), ("card",))
        assert (await agent.inspect(done)).result == done.result
        assert not anywhere(host, TOKEN)


@pytest.mark.parametrize("ending", ["failed", "unknown", "error"])
async def test_a_tools_words_about_a_failure_are_masked_too(tmp_path, ending):
    async with bank(tmp_path, masks("secret")) as host:
        agent = await host.teller()
        ended = await agent.call("bank.pay", saying(f"bad {TOKEN}", ending=ending))
        assert "[masked secret]" in repr(ended)
        assert TOKEN[:12] not in repr([ended, await agent.inspect(ended)])
        assert not anywhere(host, TOKEN[:12])


async def test_any_other_rule_still_withholds(tmp_path):
    async with bank(tmp_path, masks("secret") + forbid('context.found.contains("card")', RELEASE)) as host:
        done = await (await host.teller()).call("bank.pay", saying(f"{TOKEN} {CARD}"))
        assert (done.result, done.error.code) == (None, "withheld")


async def test_a_rule_that_comes_later_masks_a_stored_result_and_a_persons_reason(tmp_path):
    async with bank(tmp_path) as host:
        agent = await host.teller()
        done = await agent.call("bank.pay", saying(TOKEN))
        assert (done.result["text"], host.receipts[-1].facts.found) == (TOKEN, None)
        write(tmp_path, masks("secret"))
        await host.act("reload_policy")
        assert (await agent.inspect(done)).result == {"text": "[masked secret]"}
        waiting = await agent.call("bank.risk")
        await host.resolve(agent, waiting, "deny", reason=f"use {TOKEN}")
        assert (await agent.inspect(waiting)).error.message.endswith("use [masked secret]")


async def test_a_denied_calls_secret_stays_out_of_the_record_and_only_ruled_tools_are_scanned(tmp_path):
    rule = forbid('context.found.contains("secret")', notes='@message("not {input.account}")')
    async with bank(tmp_path, rule) as host:
        agent = await host.teller()
        denied = await agent.call("bank.pay", {"account": "x" * 180 + " " + TOKEN})
        assert denied.error.message.endswith("[masked secret]")
        assert host.receipts[-1].detail.masked == ("secret",)
        assert not anywhere(host, TOKEN[:12])
        await agent.call("bank.check", {"account": TOKEN})
        assert [receipt.facts.found for receipt in host.receipts[-2:]] == [None, None]


async def test_what_cannot_be_scanned_is_denied_or_withheld_and_not_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr("broker.arguments.scanning.MAX_BYTES", 100)
    async with bank(tmp_path, masks("secret") + forbid('context.found.contains("secret")')) as host:
        agent = await host.teller()
        denied = await agent.call("bank.pay", {"account": TOKEN * 3})
        withheld = await agent.call("bank.check", saying(TOKEN * 3))
        assert denied.error.rules == withheld.error.rules == ("unreadable-argument",)
        assert (withheld.result, anywhere(host, TOKEN)) == (None, False)


async def test_a_mask_does_not_lift_a_rule_that_withholds(tmp_path):
    withholds = forbid('context.found.contains("secret")', RELEASE)
    async with bank(tmp_path, masks("secret") + withholds) as host:
        done = await (await host.teller()).call("bank.pay", saying(TOKEN))
        assert (done.result, done.error.code) == (None, "withheld")
