from xml.etree import ElementTree

import pytest

from broker.domain.tools import Catalog
from broker.policy.engine import Policy, load_policy
from broker.policy.rules import parse_files
from broker.review.explain import imagined_facts
from broker.review.formatting import formatted
from broker.review.testing import junit, run_file, run_tests
from broker.shipped import POLICIES
from tests.policy.helpers import ACTIONS, CATALOG, SHIPPED, TEXT, forbid, gate, policy_with, tool, write

RULE = gate('context.input.amount.greaterThan(decimal("100.0"))')


def test_the_shipped_tests_pass_and_trigger_every_rule():
    report = run_tests(load_policy(None, CATALOG), CATALOG, None)
    assert (report.failures, report.untriggered) == ([], [])


@pytest.mark.parametrize("rule", parse_files(SHIPPED)[0], ids=lambda rule: rule.id)
def test_removing_any_shipped_rule_fails_a_test(rule):
    policy = Policy(SHIPPED | {rule.file: SHIPPED[rule.file].replace(rule.source, "")}, ACTIONS)
    tests = POLICIES / rule.file.replace("shipped", "tests").replace(".cedar", ".toml")
    assert any(outcome.status == "failed" for outcome in run_file(policy, CATALOG, tests, tests.name))


def test_the_shipped_files_are_formatted():
    for path in POLICIES.rglob("*.cedar"):
        assert formatted(path.name, path.read_text()) == path.read_text(), path


@pytest.mark.parametrize("arguments", [{}, {"log": None}])
def test_an_imagined_call_is_decided_on_a_default_path_as_a_real_one_is(arguments):
    properties = {"folder": TEXT | {"default": "/etc"}, "log": {"type": ["string", "null"]}}
    catalog = Catalog(tools=(tool("files.list", properties, paths=("folder", "log")),))
    assert imagined_facts({"tool": "files.list", "arguments": arguments}, catalog).paths == ("/etc",)


def outcomes(folder, text):
    return list(run_file(policy_with(RULE), CATALOG, write(folder, {"t.toml": text}) / "t.toml", "t.toml"))


def test_defaults_are_merged_into_each_test_of_a_file_saved_on_windows(tmp_path):
    text = """\ufeff[defaults]
    tool = "shop.refund"
    grant.limits.tool_calls = 1
    [[test]]
    arguments.amount = 100.00001
    expect = "pending"
    rules = ["mine"]
    [[test]]
    grant.limits.transmission_bytes = 0
    used.tool_calls = 1
    expect = "deny"
    rules = ["limit-transmission-bytes", "limit-tool-calls"]
    """
    found = outcomes(tmp_path, text.replace("\n", "\r\n"))
    assert [(outcome.name, outcome.problem) for outcome in found] == [("test 1", None), ("test 2", None)]


@pytest.mark.parametrize(
    ("lines", "status", "problem"),
    [
        ('expect = "deny"', "failed", "expected deny, got allow"),
        ('expect = "pending"\narguments.amount = 101\nrules = ["mien"]', "failed", "did you mean `mine`"),
        ('expect = "allow"\nshadow = ["mine"]', "failed", "expected the shadow rules"),
        ('expect = "allow"\narguments.amuont = 101', "invalid", "did you mean `amount`"),
        ('expect = "allow"\narguments.amount = "101"', "invalid", "`arguments.amount` is not a number"),
        ('expect = "allow"\ngrant.revokd = true', "invalid", "did you mean `revoked`"),
        ('expect = "allow"\nused.tool_calls = -1', "invalid", "used.tool_calls"),
        ('expect = "allow"\nnow = 2030-01-07T09:00:00', "invalid", "timezone"),
        ('expect = "allow"\naction = "release"\narguments.amount = 1', "invalid", "a release has no"),
        ("", "invalid", "`expect` is required"),
        ("expect = allow", "invalid", "line 3"),
    ],
)
def test_a_test_that_is_wrong_says_why(tmp_path, lines, status, problem):
    (outcome,) = outcomes(tmp_path, f'[[test]]\ntool = "shop.refund"\n{lines}')
    assert outcome.status == status
    assert problem in outcome.problem


def test_tests_in_the_wrong_place_fail_and_other_toml_files_are_left_alone(tmp_path):
    passing = '[[test]]\ntool = "tasks.discover"\nexpect = "allow"\n'
    misplaced = ["a.toml", "test/b.toml", "tests/c.toml.txt", "tests/team/d.toml"]
    files = dict.fromkeys([*misplaced, "tests/e.toml", "tests/.#e.toml", "tests/f.toml.off"], passing)
    folder = write(tmp_path, files | {"pyproject.toml": '[project]\nname = "rules"'})
    report = run_tests(load_policy(folder, CATALOG), CATALOG, folder)
    assert [outcome.file for outcome in report.failures] == misplaced


def test_a_report_has_untriggered_rules_replaced_tests_and_junit(tmp_path):
    passing = '[[test]]\nname = "<a>\\u0007"\ntool = "tasks.discover"\nexpect = "allow"\n'
    files = {
        "mine.cedar": forbid("true"),
        "overrides/writes.cedar": "",
        "overrides/writes.toml": passing,
        "tests/a.toml": passing + passing.replace("allow", "deny"),
        "tests/empty.toml": "",
    }
    report = run_tests(load_policy(write(tmp_path, files), CATALOG), CATALOG, tmp_path)
    assert report.untriggered == ["mine"]
    root = ElementTree.fromstring(junit(report))
    assert (root.get("tests"), root.get("failures"), root.get("errors")) == (
        str(len(report.outcomes)),
        "1",
        "1",
    )
    assert root.find("testsuite[@name='tests/a.toml']/testcase[failure]").get("name") == "<a>\\x07"
