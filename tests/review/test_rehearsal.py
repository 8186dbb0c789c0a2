import pytest

from broker.policy.engine import load_policy
from broker.review.testing import run_tests
from tests.policy.helpers import CATALOG, forbid, write

TOKEN = "ghp_" + "a" * 36
RELEASE = '== Action::"release"'
FILES = {
    "tallies.toml": """
        [refunded]
        tools = ["shop.refund"]
        sum = "input.amount"
        per = ["user"]
        window = "24h"
        counts = "unless_failed"
        [checked]
        tools = ["tasks.discover"]
        counts = "succeeded"
        reset_by = ["experiments.save"]
        [read]
        tools = ["files.read"]
        sum = "cost.transmission_bytes"
        per = ["input.path"]
    """,
    "mine.cedar": forbid('context.tally.refunded.greaterThan(decimal("500.0"))', name="daily")
    + forbid("context.tally.checked == 0", '== Action::"simulation.start"', "checked")
    + forbid('context.tool == "files.read" && context.tally.read > 100', RELEASE, "bytes")
    + forbid('context.found.contains("secret")', RELEASE, "mask", '@masks("secret")')
    + forbid('context.found.contains("secret")', '== Action::"files.write"', "secret")
    + forbid('context.seen.contains("hr")', name="leak")
    + '@id("hr") @adds_label("hr") permit (principal, action == Action::"files.read", resource)'
    + ' when { context has path && context.path like "/hr/*" };',
}
REFUND = 'tool = "shop.refund"\nuser = "ada"\narguments.amount = 200\n'
START = 'tool = "simulation.start"\n'
READ = 'tool = "files.read"\naction = "release"\n'
CHECK, SAVE = 'tool = "tasks.discover"', 'tool = "experiments.save"'
ALLOW = 'expect = "allow"'


def denied(rule):
    return f'expect = "deny"\nrules = ["{rule}"]'


def earlier(*calls):
    return "history = [" + ", ".join(f"{{{call}}}" for call in calls) + "]\n"


def run(folder, tests, head=""):
    text = head + "".join(f"\n[[test]]\n{test}\n" for test in tests)
    write(folder, FILES | {"tests/t.toml": text})
    return run_tests(load_policy(folder, CATALOG), CATALOG, folder)


def test_an_imagined_call_is_counted_labelled_scanned_and_masked(tmp_path):
    spent = "arguments.amount = 300.01"
    tests = [
        REFUND + "tally.refunded = 500\n" + ALLOW,
        REFUND + "tally.refunded = 500.00001\n" + denied("daily"),
        REFUND + "ancestors = [{tally.refunded = 501}]\n" + denied("daily"),
        REFUND + earlier(f'{spent}, ago = "23h 59m"') + denied("daily"),
        REFUND + earlier(f'{spent}, ago = "24h"') + ALLOW,
        REFUND + earlier(f"{spent}, now = 2030-01-07T11:00:00Z, client = 'b'") + denied("daily"),
        REFUND + earlier(f'{spent}, user = "bob"') + ALLOW,
        REFUND + earlier(f'{spent}, outcome = "failed"', f'{spent}, status = "denied"') + ALLOW,
        REFUND + earlier(f'{spent}, status = "unknown"') + denied("daily"),
        REFUND + earlier("arguments.amount = 0.1, times = 3000") + ALLOW,
        'tool = "shop.refund"\narguments.amount = -1\nexpect = "deny"\nfault = "negative"',
        START + earlier(SAVE, CHECK) + ALLOW,
        START + earlier(CHECK, SAVE) + denied("checked"),
        START + earlier(CHECK, f'{SAVE}, ago = "1m"') + ALLOW,
        START + earlier(f'{CHECK}, ago = "5m", took = "2m"', f'{SAVE}, ago = "4m"') + denied("checked"),
        START + earlier(f'{CHECK}, client.name = "other"') + denied("checked"),
        READ + 'arguments.path = "/a"\n' + earlier('arguments.path = "/a", cost.transmission_bytes = 100')
        + denied("bytes"),
        READ + 'arguments.path = "/b"\n' + earlier('arguments.path = "/a", cost.transmission_bytes = 100')
        + ALLOW,
        READ + f'result.text = "{TOKEN}"\nmasked = ["secret"]\n' + ALLOW,
        READ + 'found = ["secret"]\nmasked = ["secret"]\n' + ALLOW,
        f'tool = "files.write"\narguments.note = "{TOKEN}"\napprovals = ["band-elevated"]\nexpect = "deny"',
        'tool = "files.write"\nfound = ["secret"]\nexpect = "deny"',
        'tool = "files.read"\narguments.path = "/hr/a"\nadds_labels = ["hr"]\n' + ALLOW,
        REFUND + earlier('tool = "files.read", arguments.path = "/hr/a"') + denied("leak"),
        REFUND + earlier('tool = "files.read", arguments.path = "/a"') + ALLOW,
    ]  # fmt: skip
    report = run(tmp_path, tests)
    assert ([(each.name, each.problem) for each in report.failures], report.untriggered) == ([], [])


def test_a_test_of_tallies_labels_or_masks_that_is_wrong_says_why(tmp_path):
    wrong = {
        REFUND + "tally.refundd = 1\n" + ALLOW: "did you mean `refunded`",
        START + "tally.checked = 0.5\n" + ALLOW: "not a whole number",
        REFUND + earlier('ago = "soon"') + ALLOW: "in call 1 of `history`, `ago`",
        REFUND + earlier("now = 2031-01-01T00:00:00Z") + ALLOW: "after the call itself",
        REFUND + earlier("times = 10000", "") + ALLOW: "may have 10,000 calls",
        REFUND + 'found = ["secrets"]\n' + ALLOW: "did you mean `secret`",
        REFUND + 'result = "a"\n' + ALLOW: "a call has no `result`",
        REFUND + 'adds_labels = ["hr"]\n' + ALLOW: "expected rules to add the labels ['hr'], got []",
        READ + 'masked = ["secret"]\n' + ALLOW: "expected the masking of",
        'tool = "shop.refund"\narguments.amount = -1\n' + denied("daily"): "got deny: the tally `refunded`",
        REFUND + 'fault = "negative"\n' + ALLOW: "expected a fault",
    }
    report = run(tmp_path, wrong)
    for outcome, words in zip(report.failures, wrong.values(), strict=True):
        assert words in outcome.problem
    assert "hr" in report.untriggered


def test_an_earlier_call_is_made_by_the_caller_of_the_defaults(tmp_path):
    head = f"[defaults]\n{REFUND}{earlier('arguments.amount = 400')}"
    assert run(tmp_path, [denied("daily"), 'user = "bob"\n' + ALLOW], head).failures == []


@pytest.mark.parametrize("override", ["", forbid("context.tally.calls > 5", 'in Action::"call"')])
def test_the_shipped_tests_pass_whatever_tallies_there_are(tmp_path, override):
    tallies = '[calls]\ntools = ["call"]\n[odd]\ntools = ["call"]\nsum = "input.amount"'
    original = load_policy(None, CATALOG).files["shipped/writes.cedar"]
    write(tmp_path, {"tallies.toml": tallies, "overrides/writes.cedar": original + override})
    assert run_tests(load_policy(tmp_path, CATALOG), CATALOG, tmp_path).failures == []
