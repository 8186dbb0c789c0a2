import pytest

from broker.domain.errors import SetupError
from broker.policy.engine import load_policy
from broker.review.check import check
from tests.policy.helpers import CATALOG, SHIPPED, forbid, gate, write

pytestmark = pytest.mark.usefixtures("one_solver")

CALL = 'in Action::"call"'
START = '== Action::"simulation.start"'
RELEASE = '== Action::"release"'
READ = '== Action::"files.read"'
HOUR = "context.now.toTime()"
APPROVAL = '@approval("owner")'
ID = "400c2eb5-cbef-5e2c-9d70-2a423d890391"


def findings(folder, files):
    return check(write(folder, files), CATALOG).findings


@pytest.mark.parametrize(
    ("text", "line", "message", "hint"),
    [
        (forbid("context.input.amount > 0.5"), 3, "unexpected token", 'decimal("0.5")'),
        (forbid('context.tool = "a"'), 3, "=", "`==`"),
        (forbid("true and true"), 3, "unexpected token", "`&&`"),
        (forbid("context.tool == “a”"), 3, "invalid token", "straight double quotes"),
        (forbid("true").replace(";", "") + forbid("true", name="b"), 4, "unexpected token", "ends with `;`"),
        (forbid("true").replace("};", ""), 3, "end of input", "close every bracket"),
        (forbid("(" * 5000 + "true" + ")" * 5000), 1, "too long", "split it"),
        (forbid("context" + ".a" * 50_000), 1, "too long", "split it"),
        ('@id("t") forbid (principal == ?principal, action, resource);', 1, "template", "?principal"),
        ("\nforbid (principal, action, resource);", 2, "no `@id`", '@id("'),
        (forbid("true", name="a b"), 1, "no space", "`-`"),
        (forbid("true") + forbid("true"), 4, "already used at mine.cedar:1", "rename"),
        (forbid("true", name="expired"), 1, "already used at shipped/lifetime", "override lifetime.cedar"),
        (forbid("true", notes='@aproval("owner")'), 1, "unknown annotation", "`@approval`"),
        (forbid("true", notes='@shadow("false")'), 1, "takes no value", "remove it"),
        (forbid("true", '== Action::"shop.refnud"'), 2, "no tool or group", "`shop.refund`"),
        (forbid("true", 'in Action::"files.*"'), 2, "no tool or group", "`domain:files`"),
        (forbid("true", 'in Action::"label:privat"'), 2, "no tool or group", "`label:private`"),
        (forbid("resource is Recrod"), 3, "no entity type", "`Record`"),
        (forbid("context.input.rnus > 5", START), 3, "has no argument `rnus`", "`runs`"),
        (forbid("true &&\ncontext.input has nte"), 4, "has no argument `nte`", "`note`"),
        (forbid("context.input has to.bnk"), 3, "has no argument `to.bnk`", "`bank`"),
        (forbid("context has usr"), 3, "`context` has no `usr`", "`user`"),
        (forbid("context.grant.limits has calls"), 3, "has no `calls`", "`tool_calls`"),
        (forbid("{c: context}.c.present"), 3, "as a whole", "attributes"),
        (forbid("{c: context.input}.c has nte"), 3, "cannot be checked", "context.input"),
        (forbid("context.input has extra"), 3, "cannot see the argument `extra`", "no single type"),
        (forbid("context.input has note", '== Action::"files.write"'), 3, "cannot see", "redacted"),
        (forbid("context.input has note", CALL), 3, "`note` of `files.write`", "unless"),
        (forbid("context.input has runs", RELEASE), 3, "a release has no `input`", "on the call"),
        (forbid("context.input.runs > 5", CALL), 3, "not found", "narrow `action`"),
        (forbid("context.input.amount > 100"), 3, "saw decimal", "greaterThan"),
        (forbid('context.input.note == "a"'), 3, "optional attribute", "has"),
        (forbid('context.input has tags && context.input.tags like "a*"'), 3, "Set", ".contains"),
        (forbid("true", notes='@message("{used.tool_call}")'), 1, "unknown placeholder", "`used.tool_calls`"),
        (forbid("true", notes='@hint("{input.amuont}")'), 1, "has no argument", "`amount`"),
        (forbid("true", '== Action::"shop.refnud"', notes='@hint("{input.amount}")'), 2, "no tool", "refund"),
        (forbid("true", notes=APPROVAL), 1, "approval cannot lift", 'contains("mine")'),
        (forbid('!context.approvals.contains("other")', notes=APPROVAL), 1, "cannot lift", '"mine"'),
        (forbid('context.approvals.contains("mine")', notes=APPROVAL), 1, "cannot lift", "unless"),
        (gate("true", action=RELEASE), 1, "cannot lift", "a release cannot wait"),
        (gate("true", approver=""), 1, "names no approver", "owner"),
        ("// é".encode("latin-1"), 1, "not UTF-8", "save it as UTF-8"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "@id" not in value else "",
)
def test_a_mistake_stops_loading_with_file_line_and_suggestion(tmp_path, text, line, message, hint):
    with pytest.raises(SetupError) as raised:
        load_policy(write(tmp_path, {"mine.cedar": text}), CATALOG)
    assert raised.value.message.startswith(f"mine.cedar:{line}: ")
    assert message in raised.value.message
    assert hint in raised.value.hint


def test_an_override_of_no_shipped_file_stops_loading(tmp_path):
    with pytest.raises(SetupError, match=r"overrides/limit\.cedar.*did you mean `limits\.cedar`"):
        load_policy(write(tmp_path, {"overrides/limit.cedar": ""}), CATALOG)


@pytest.mark.parametrize("link", ["policies", "policies/overrides", "policies/mine.cedar"])
def test_a_broken_link_stops_loading_and_is_not_taken_for_no_rules(tmp_path, link):
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to("moved")
    with pytest.raises(SetupError, match=f"{link}.*cannot be read"):
        load_policy(tmp_path / "policies", CATALOG)


def test_check_lists_every_error(tmp_path):
    found = findings(
        tmp_path, {"a.cedar": forbid("1 +") + forbid("1", name="b"), "b.cedar": forbid("true", name="")}
    )
    assert [(f.severity, f.place) for f in found] == [
        ("error", "a.cedar:3"),
        ("error", "a.cedar:6"),
        ("error", "b.cedar:1"),
    ]


@pytest.mark.parametrize(
    ("text", "severity", "message"),
    [
        (gate("true", approver="finanse"), "fault", "no person is in the group `finanse`"),
        (forbid("false"), "fault", "never"),
        (forbid("1 > 2"), "fault", "never"),
        (forbid("context.present && !context.present"), "fault", "never"),
        (forbid("context.input.runs > 500 && 501 > context.input.runs", START), "fault", "never"),
        (forbid("context.used.tool_calls < 0"), "fault", "never"),
        (
            forbid('context.input.amount.lessThan(decimal("1.0")) && context.input.amount == decimal("2.0")'),
            "fault",
            "never",
        ),
        (forbid('principal.name == "a" && ["b", "c"].contains(principal.name)'), "fault", "never"),
        (forbid('principal.name == "a" && principal.name like "b*"'), "fault", "never"),
        (forbid("resource is Task && resource is Record"), "fault", "never"),
        (forbid("resource is Task && resource has kind"), "fault", "never"),
        (forbid("context has input", RELEASE), "error", "a release has no"),
        (forbid('context.tool == "files.read"'), "fault", "never"),
        (forbid('context.tool like "git.*"', CALL), "fault", "never"),
        (forbid('context.tool == "shop.refnud"', CALL), "fault", "there is no tool `shop.refnud`"),
        (forbid('context.seen.contains("privat")', CALL), "fault", "there is no label `privat`"),
        (forbid('resource in Task::"raech"', CALL), "fault", "there is no task `raech`"),
        (forbid('principal == Client::"coder"', CALL), "fault", "test `principal.name`"),
        (forbid(f'principal in [Client::"{ID.upper()}"]', CALL), "fault", "in lower case"),
        (f'@id("a") forbid (principal == Client::"coder", action {CALL}, resource);', "fault", "not `coder`"),
        (forbid('principal != Client::"coder"', CALL), "warning", "not `coder`"),
        (forbid(f'context.grant.id == "{ID[:8]}"', CALL), "fault", "a grant's id is a whole UUID"),
        (forbid('context.grant.delegates.contains("coder")', CALL), "fault", "a client's id"),
        (forbid('resource == Record::"exp_0123"', CALL), "fault", "a handle is no id"),
        (forbid("true", '== Action::"writes"'), "error", "`action in`"),
        (forbid('context has path && context.path like "srv/*"', CALL), "fault", "is absolute"),
        (forbid('context has path && context.path like "*/.git/"', CALL), "fault", "ends in no `/`"),
        (forbid('context has path && context.path == ".env"', CALL), "fault", "is absolute"),
        (forbid('context has path && ["~/.ssh", "/a"].contains(context.path)', CALL), "warning", "absolute"),
        (forbid('context.input.path like "secrets/*"', READ), "fault", "`context.input.path` is absolute"),
        (forbid('context.input.path == "/srv/secrets/*"', READ), "warning", "only after `like`"),
        (forbid('context.input has tags && context.input.tags.contains("*@a.org")'), "warning", "a set"),
        (forbid(f'{HOUR} >= duration("22h") && {HOUR} < duration("6h30m")', CALL), "fault", "never"),
        (forbid("context.cost.transmission_bytes > 1000", CALL), "fault", "a call costs no bytes"),
        (forbid("context has path"), "fault", "declares `paths`"),
        (forbid("context has path", 'in Action::"domain:tasks"'), "warning", "declares `paths`"),
        (forbid('context.tool != "shop.refnud"', CALL), "warning", "there is no tool"),
        (forbid('["privat"].containsAll(context.seen)', CALL), "warning", "there is no label"),
        (forbid(f'context.tool like "{"*" * 60}!"', CALL), "fault", "never"),
        (forbid('principal.name == "a" && principal.name like "[a]"'), "fault", "never"),
        (forbid("context.present", ""), "warning", "`action` is unscoped"),
        (forbid("true", 'in Action::"label:untrusted"'), "warning", "no tool is in"),
        (f'@id("more") permit (principal, action {CALL}, resource);', "warning", "adds nothing"),
    ],
    ids=lambda value: value.split("\n")[-2][7:60] if "\n" in value else "",
)
def test_check_finds_rules_that_cannot_do_what_they_say(tmp_path, text, severity, message):
    (finding,) = findings(tmp_path, {"mine.cedar": text})
    assert finding.severity == severity
    assert message in f"{finding.message} {finding.hint}"


def test_sound_rules_have_no_findings(tmp_path):
    rules = [
        gate("context.input.runs > 500 && context.input.runs < 502", name="a", action=START),
        forbid('context.input has note && action != Action::"files.write"', CALL, "b", '@ticket("SEC-1")'),
        forbid('context.tool == "files.read" && context.cost.transmission_bytes > 9', RELEASE, "c"),
        forbid('context.seen.contains("private")', 'in Action::"label:outbound"', "d"),
        forbid('action in Action::"band:critical"', CALL, "e"),
        forbid(f'principal in [Client::"{ID}"] && context.grant.id == "{ID}"', CALL, "f"),
        forbid('context.input.path like "*.pem" && context.input.path != "/"', READ, "g"),
        forbid('context.input has to.bank && context.input.to.bank == "*"', name="h"),
        forbid(f'{HOUR} >= duration("90m") && {HOUR} < duration("2h")', CALL, "i"),
    ]
    files = {
        "mine.cedar": "".join(rules),
        ".#mine.cedar": "junk",
        "overrides/limits.cedar": SHIPPED["shipped/limits.cedar"],
    }
    assert findings(tmp_path, files) == []


RUNS = "context.input.runs"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (forbid(f"{RUNS} > context.input.seed && context.input.seed > {RUNS}", START), "it can never apply"),
        (forbid('principal.name like "a*" && principal.name like "b*"'), "it can never apply"),
        (forbid('context.seen.isEmpty() && context.seen.contains("private")'), "it can never apply"),
        (forbid(f"{RUNS} > 5 || {RUNS} < 9", START), "it always applies"),
        (gate('context.input.path like "/*"', action=READ), "it always applies"),
        (forbid(f"{RUNS} * 1000 > 5000", START), "it can fail on `simulation.start`, as by overflow"),
        (forbid(f"{RUNS} > 9", START) + forbid(f"{RUNS} > 5", START, "wide"), "it is covered by `wide`"),
        (gate(f"{RUNS} > 9", action=START) + forbid(f"{RUNS} > 5", START, "wide"), "covered by `wide`"),
        (forbid(f"{RUNS} > 9", START) + forbid(f"9 < {RUNS}", START, "twin"), "covered by `twin`"),
        (forbid("context.grant.revoked && context.present"), "it is covered by `revoked`"),
    ],
    ids=lambda value: value.split("\n")[2][7:60] if "\n" in value else "",
)
def test_what_only_the_solver_finds_is_a_note(tmp_path, text, message):
    (finding,) = findings(tmp_path, {"mine.cedar": text})
    assert (finding.severity, finding.rule) == ("note", "mine")
    assert message in finding.message


@pytest.mark.parametrize(
    "text",
    [
        forbid(f"{RUNS} > 0 && {RUNS} < 1000 && {RUNS} * 1000 > 5000", START),
        forbid(f"{RUNS} > 9", START) + gate(f"{RUNS} > 5", "asks", action=START),
        forbid(f"{RUNS} > 9", START) + forbid(f"{RUNS} > 5", START, "watches", "@shadow"),
        gate("true"),
    ],
    ids=["bounded first", "beside an approval", "beside a shadow rule", "an approval for every call"],
)
def test_the_solver_says_nothing_of_a_rule_that_is_as_meant(tmp_path, text):
    assert findings(tmp_path, {"mine.cedar": text}) == []


def test_guarantees_are_validated_and_are_not_stray_files(tmp_path):
    assert findings(tmp_path, {"guarantees/a.cedar": forbid("true")}) == []
    (finding,) = findings(tmp_path, {"guarantees/a.cedar": forbid("context.input.amuont > 1")})
    assert (finding.severity, finding.place) == ("error", "guarantees/a.cedar:3")
    (finding,) = findings(tmp_path, {"guarantees/a.cedar": forbid('context.seen.contains("privat")')})
    assert (finding.severity, finding.hint) == ("note", "did you mean `private`?")


def test_a_file_that_is_not_loaded_is_pointed_out(tmp_path):
    found = findings(tmp_path, {"team/a.cedar": "", "b.cedar.txt": "", "override/limits.cedar": ""})
    assert [finding.file for finding in found] == ["b.cedar.txt", "override/limits.cedar", "team/a.cedar"]


@pytest.mark.parametrize(
    ("old", "new", "severity"),
    [
        ("when { principal.read_only }", "when { principal.read_only && !context.present }", "alarm"),
        ('@id("read-only")', '@id("read-only") @shadow', "alarm"),
        ("when { principal.read_only }", 'when { principal.read_only && principal.name != "x" }', "warning"),
    ],
)
def test_a_replaced_guard_is_reported_by_what_it_lets_through(tmp_path, old, new, severity):
    masking = forbid("true", CALL)
    files = {
        "overrides/writes.cedar": SHIPPED["shipped/writes.cedar"].replace(old, new),
        "mine.cedar": masking,
    }
    assert [(f.severity, f.rule) for f in findings(tmp_path, files)] == [(severity, "read-only")]


def test_a_subfolder_that_is_a_set_of_its_own_is_only_noted(tmp_path):
    files = {"team/a.cedar": "", "team/tests/a.toml": "", "tests/tallies.toml": "", "tests/b.cedar": ""}
    found = findings(tmp_path, files | {"tally.toml": "", "overrides/patterns.toml": ""})
    assert [(finding.file, finding.severity) for finding in found] == [
        ("overrides/patterns.toml", "note"),
        ("tally.toml", "note"),
        ("team", "note"),
        ("tests/b.cedar", "warning"),
    ]
