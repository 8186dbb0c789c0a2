import re

import pytest
from msgspec.structs import replace

from broker.policy.engine import load_policy
from broker.review.check import check
from broker.review.testing import run_file
from broker.shipped import DOCS
from tests.policy.helpers import CATALOG, TEXT, forbid, gate, tool, write

pytestmark = pytest.mark.usefixtures("one_solver")

CALL, SEND = 'in Action::"call"', '== Action::"web.send"'
WEB = tool("web.send", dict.fromkeys(("url", "q"), TEXT), ["url", "q"], urls=("url",), sql={"q": "sqlite"})
TOOLS = replace(CATALOG, tools=(*CATALOG.tools, WEB), group_sizes={"finance": 2})
TALLY = '[refunds]\ntools = ["shop.refund"]\n'
LIMIT = forbid("context.tally.refunds > 3", name="limit")
LABEL = (
    f'@id("tag") @adds_label("hr") permit (principal, action {CALL}, resource) when {{ context has path }};'
)


def findings(folder, rules, tallies=TALLY):
    files = {"a.cedar": LIMIT + LABEL, "b.cedar": rules, "tallies.toml": tallies}
    return check(write(folder, files | {"patterns.toml": "staff = 'EMP-\\d+'"}), TOOLS).findings


def quorum(size):
    return f'@quorum("{size}") ' + gate("true")


@pytest.mark.parametrize(
    ("rules", "severity", "words"),
    [
        (forbid("context.tally.refnuds > 1"), "error", "`refunds`"),
        (forbid('context.found.contains("staf")'), "error", "`staff`"),
        (forbid('context.labels.contains("hrr")', CALL), "fault", "`hr`"),
        (forbid('context.unreadable.contains("urls")', SEND), "fault", "`url`"),
        (forbid('context has sql && context.sql.kinds.contains("selct")', SEND), "fault", "`select`"),
        (forbid('context has sql && context.sql.tables.contains("Pay")', SEND), "fault", "write `pay`"),
        (forbid('context has url && context.url.host == "a.org/"', SEND), "fault", "a bare name"),
        (forbid('context has email && context.email.domain != "a.org"', SEND), "fault", "declares `emails`"),
        (quorum(3), "fault", "needs 3 approvers, and the group `finance` has 2"),
        (forbid("true", notes='@quorom("2")'), "note", "`@quorum`"),
        (forbid("true", notes='@mask("secret")'), "note", "`@masks`"),
        (forbid("true", notes='@add_label("a")'), "note", "`@adds_label`"),
        (forbid('context.input.url like "https://a.org*"', SEND), "note", '`urls = ["url"]`'),
        (forbid('context.input.q like "SELECT *"', SEND), "note", "`context.sql.kinds`"),
        (forbid('context.input.q like "*@a.org"', SEND), "note", "`context.email.domain`"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, rules, severity, words):
    (finding,) = (each for each in findings(tmp_path, rules) if each.file == "b.cedar")
    assert finding.severity == severity
    assert words in f"{finding.message} {finding.hint}"


def test_sound_rules_have_no_findings(tmp_path):
    rules = [
        quorum(2),
        forbid('context.seen.contains("hr") && context.found.contains("staff")', name="b"),
        forbid('context has url && context.url.host like "*.a.org"', SEND, "c"),
        forbid('context.input.q like "selected *"', SEND, "d"),
    ]
    assert findings(tmp_path, "".join(rules)) == []


@pytest.mark.parametrize(
    ("tallies", "line", "words"),
    [
        (TALLY + '[idle]\ntools = ["shop.*"]', 3, "tally `idle`: no rule reads it"),
        ('[refunds]\ntools = ["writes"]\nsum = "input.runs"', 3, "`experiments.save`, `files.write`, `shop"),
    ],
)
def test_a_tally_that_limits_nothing_or_denies_whole_tools_is_a_warning(tmp_path, tallies, line, words):
    (finding,) = findings(tmp_path, "", tallies)
    assert (finding.file, finding.line, finding.severity) == ("tallies.toml", line, "warning")
    assert words in finding.message


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_example_of_the_page_on_tallies_passes_its_tests(tmp_path):
    (tallies, tests), (rule,) = blocks("tallies.md", "toml"), blocks("tallies.md", "cedar")
    write(tmp_path, {"tallies.toml": tallies, "a.cedar": rule, "tests/a.toml": tests})
    assert check(tmp_path, CATALOG).findings == []
    outcomes = run_file(load_policy(tmp_path, CATALOG), CATALOG, tmp_path / "tests/a.toml", "a")
    assert [(outcome.status, outcome.problem) for outcome in outcomes] == [("passed", None)] * 2
