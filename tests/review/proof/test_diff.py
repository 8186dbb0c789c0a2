"""`diff` on whole sets of rules. Every example is saved, and run as a policy test under both."""

from collections import Counter
from random import Random

import pytest

from broker.cli.proof_reports import as_tests
from broker.config.models import validate
from broker.domain.tools import Catalog, ToolSpec
from broker.policy.engine import Policy
from broker.policy.schema import actions_of
from broker.review.imagined import ImaginedCall
from broker.review.proof import diff as diffing
from broker.review.proof import verdicts
from broker.review.proof.diff import diff
from broker.review.proof.solver import Solver
from broker.review.rehearsal import rehearse
from broker.review.testing import run_file
from tests.policy.helpers import INTEGER, NUMBER, SHIPPED, TEXT, forbid, gate, tool

pytestmark = pytest.mark.usefixtures("one_solver")

TEXTS = {"type": "array", "items": TEXT}
ROWS = {"type": "array", "items": {"type": "object", "properties": {"k": TEXT}}}
REFUND = {"amount": NUMBER, "order": TEXT | {"minLength": 3}, "rows": ROWS, "unit": {"enum": ["EUR", "USD"]}}
CATALOG = Catalog(
    tools=(
        tool("shop.refund", REFUND, ["amount", "order"], discloses=True),
        tool("shop.order", {"count": INTEGER | {"minimum": 1, "maximum": 10, "default": 1}}),
        tool("files.move", {"from": TEXT, "to": TEXT}, ["from", "to"], paths=("from", "to"), writes=True),
        tool("files.read", {"paths": TEXTS, "n": INTEGER}, ["paths"], paths=("paths",)),
        tool("web.fetch", {"url": TEXT}, ["url"], urls=("url",)),
        tool("web.mail", {"to": TEXTS}, ["to"], emails=("to",)),
        tool("web.post", {"to": {"properties": {"url": TEXT}}, "to.url": TEXT}, urls=("to.url",)),
        tool("web.resources.read", {"uri": TEXT, "paths": TEXTS}, ["uri"], paths=("paths",)),
        tool("db.query", {"q": TEXT}, ["q"], sql={"q": "postgres"}),
        tool("box.run", {"line": TEXT}, ["line"], commands=("line",)),
        tool("experiments.read", {"revision": TEXT}, discloses=True),
    ),
    groups=("finance", "legal"),
)
ACTIONS = actions_of(CATALOG)
RELEASE = '== Action::"release"'
SUM = '[spent]\ntools = ["shop.refund"]\nsum = "input.amount"\nwindow = "24h"\n'
CALLS = '[calls]\ntools = ["shop.order"]\n'
OF_REFUNDS = 'context.tool == "shop.refund"'


def over(amount, subject="context.input.amount"):
    return f'{subject}.greaterThan(decimal("{amount}.0"))'


def on(name, condition, rule="mine", **more):
    return forbid(condition, f'== Action::"{name}"', rule, **more)


def labels(pattern):
    rule = on(
        "files.read",
        f'context has path && context.path like "{pattern}"',
        "hr",
        notes='@adds_label("private")',
    )
    return rule.replace("forbid", "permit")


def policy_of(rules):
    return Policy.validated(SHIPPED | (rules if isinstance(rules, dict) else {"mine.cedar": rules}), ACTIONS)


@pytest.fixture
def compare(tmp_path):
    def run(old, new):
        before, after = policy_of(old), policy_of(new)
        found = diff(before, after, CATALOG)
        for policy, side in ((before, "before"), (after, "after")):
            tests = [(side, change.example, getattr(change, side)) for change in found.changes]
            (tmp_path / "saved.toml").write_text(as_tests(tests), "utf-8")
            outcomes = run_file(policy, CATALOG, tmp_path / "saved.toml", "") if tests else ()
            assert [outcome.problem for outcome in outcomes] == [None] * len(tests)
        return found

    return run


def test_a_raised_bound_shows_the_plainest_call_that_it_lets_through(compare):
    found = compare(forbid(over(500)), forbid(over(600)))
    (change,) = found.changes
    assert change.example == {"tool": "shop.refund", "arguments": {"amount": 501, "order": "xxx"}}
    assert (change.before, change.after, change.rules_before, change.caveat) == (
        "deny",
        "allow",
        ("mine",),
        None,
    )
    assert (found.unproved, len(found.unchanged)) == ([], len(CATALOG.tools) - 1)


PATH, HOST = "context has path && context.path", "context has url && context.url.host"
ADDRESS, COMMAND = "context has email && context.email", "context has command && context.command"
ALLOWED, DENIED, GATED = ("deny", "allow"), ("allow", "deny"), ("allow", "pending")
CHANGES = {
    "a ten-thousandth": (forbid(over(5)), forbid(over(5).replace("Than", "ThanOrEqual")), {DENIED}),
    "a new approval": ("", gate(over(5)), {GATED}),
    "a denial made an approval": (forbid(over(5)), gate(over(5)), {ALLOWED, ("deny", "pending")}),
    "a quorum": ('@quorum("2")' + gate(over(5)), gate(over(5)), {("pending", "pending")}),
    "an approver": (gate(over(5)), gate(over(5), approver="legal"), {("pending", "pending")}),
    "an approval that then denies": (
        gate(over(5)),
        gate(over(5)) + forbid('context.approvals.contains("mine")', name="b"),
        {DENIED, ("pending", "deny")},
    ),
    "a shadow rule made live": (forbid(over(5), notes="@shadow"), forbid(over(5)), {DENIED}),
    "a release": ("", forbid(f"{OF_REFUNDS} && context.cost.transmission_bytes > 999", RELEASE), {DENIED}),
    "a mask": (
        forbid(f'{OF_REFUNDS} && context.found.contains("card")', RELEASE, notes='@masks("card")'),
        forbid(f'{OF_REFUNDS} && context.found.contains("card")', RELEASE),
        {DENIED},
    ),
    "an overflow": ("", on("files.read", "context.input has n && context.input.n * 2 == 1"), {DENIED}),
    "a default": ("", on("shop.order", "context.input.count < 2"), {DENIED}),
    "a set of records": ("", forbid("context.input has rows && !context.input.rows.isEmpty()"), {DENIED}),
    "either path": (
        on("files.move", 'context.input.to like "/a/*"'),
        on("files.move", f'{PATH} like "/a/*"'),
        {DENIED},
    ),
    "a host": (
        on("web.fetch", f'{HOST} like "*a.org"'),
        on("web.fetch", f'{HOST} like "*.a.org"'),
        {ALLOWED},
    ),
    "a URL's text for its host": (
        on("web.fetch", '!(context.input.url like "https://a.org*")'),
        on("web.fetch", f'!({HOST} == "a.org")'),
        {ALLOWED, DENIED},
    ),
    "an address": ("", on("web.fetch", "context has url.ip && context.url.ip.isLoopback()"), {DENIED}),
    "a port": (
        "",
        on("web.fetch", 'context has url && context.url.port != 443 && context.url.path like "*/admin"'),
        {DENIED},
    ),
    "a domain": ("", on("web.mail", f'{ADDRESS}.domain != "a.org"'), {DENIED}),
    "a table": ("", on("db.query", 'context has sql && context.sql.tables.contains("pay")'), {DENIED}),
    "a statement": (on("db.query", 'context has sql && context.sql.kinds.contains("drop")'), "", {ALLOWED}),
    "a command": (
        on(
            "box.run",
            f'{COMMAND}.program == "git" && context.command.arguments.contains("push")',
        ),
        "",
        {ALLOWED, ("deny", "pending")},  # The second is in an unreadable line.
    ),
    "a command in an unreadable line": (
        on("box.run", f'{COMMAND}.program == "rm"'),
        on("box.run", f'{COMMAND}.program == "rm" && context.unreadable.isEmpty()'),
        {ALLOWED, ("deny", "pending")},
    ),
    "a person's reason, of a tool that discloses nothing": (
        "",
        forbid('context.tool == "shop.order" && context.cost.transmission_bytes > 0', RELEASE),
        {DENIED},
    ),
    "a resource": ("", on("web.resources.read", '!(context.input.uri like "docs://*")'), {DENIED}),
    "a resource's file": ("", on("web.resources.read", f'{PATH} like "/h r/*"'), {DENIED}),
    "a redirection": (
        "",
        on("box.run", f'{PATH} like "/etc/*" && context.path_written'),
        {DENIED, ("pending", "deny")},
    ),
    "a record": ("", on("experiments.read", 'resource has kind && resource.kind == "evidence"'), {DENIED}),
    "a grant": ("", forbid('context.grant.limits.tool_calls > 50 && principal.name like "ci-*"'), {DENIED}),
    "a new count": (
        "",
        {"tallies.toml": CALLS, "a.cedar": on("shop.order", "context.tally.calls > 50000")},
        {DENIED},
    ),
    "a summand that may be negative": ("", {"tallies.toml": SUM}, {DENIED}),
    "a bound on a sum": (
        {"tallies.toml": SUM, "a.cedar": forbid(over(500))},
        {"tallies.toml": SUM, "a.cedar": forbid(over(500, "context.tally.spent"))},
        {DENIED},
    ),
    "a new pattern": (
        "",
        {"patterns.toml": "staff = 'E-\\d+'", "a.cedar": forbid('context.found.contains("staff")')},
        {DENIED},
    ),
    "no permit": (
        "",
        {
            "shipped/permit.cedar": SHIPPED["shipped/permit.cedar"].replace(
                ");", f") unless {{ {OF_REFUNDS} }};"
            )
        },
        {DENIED},
    ),
    "one behind another rule": (
        forbid('context.input.amount.lessThan(decimal("9.0"))', name="a"),
        forbid('context.input.amount.lessThan(decimal("9.0"))', name="a") + forbid(over(5)),
        {DENIED},
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_shown_by_an_example(compare, name):
    old, new, expected = CHANGES[name]
    found = compare(old, new)
    assert found.unproved == []
    assert {(change.before, change.after) for change in found.changes} == expected


REWRITINGS = {
    "a name and a message": (forbid(over(5)), forbid(over(5), name="other", notes='@message("no")')),
    "a negation": (forbid(over(5)), forbid('!context.input.amount.lessThanOrEqual(decimal("5.0"))')),
    "beyond the schema": ("", on("shop.order", "context.input.count > 10")),
    "outside an enum": ("", forbid('context.input has unit && context.input.unit like "G*"')),
    "too short": ("", forbid('context.input.order == "ab"')),
    "an unresolved path": ("", on("files.read", f'{PATH} like "*/../*"')),
    "behind a shipped rule": ("", forbid("context.grant.revoked")),
    "a shadow rule": ("", forbid(over(5), notes="@shadow")),
    "two patterns for one": (
        on("files.read", f'{PATH} like "*/d7/*.env"'),
        on("files.read", f'{PATH} like "*/d7/*" && context.path like "*.env"'),
    ),
    "both paths": (
        on("files.move", 'context.input.from like "/a/*" || context.input.to like "/a/*"'),
        on("files.move", f'{PATH} like "/a/*"'),
    ),
    "a domain for an address": (
        on("web.mail", f'{ADDRESS}.address like "*@a.org"'),
        on("web.mail", f'{ADDRESS}.domain == "a.org"'),
    ),
    "what a tally implies": (
        {"tallies.toml": SUM, "a.cedar": forbid(over(500, "context.tally.spent"))},
        {
            "tallies.toml": SUM,
            "a.cedar": forbid(over(500, "context.tally.spent")) + forbid(over(500), name="b"),
        },
    ),
    "a label's rule": (labels("/hr/*"), labels("/hr/**")),
}


@pytest.mark.parametrize("name", REWRITINGS)
def test_a_rewriting_is_proved_to_change_nothing(compare, name):
    found = compare(*REWRITINGS[name])
    assert (found.changes, found.unproved, len(found.unchanged)) == ([], [], len(CATALOG.tools))


SPENT = {"a.cedar": forbid(over(500, "context.tally.spent"))}
STAFF = {"a.cedar": forbid('context.found.contains("staff")')}


@pytest.mark.parametrize(
    ("kind", "old", "new", "tool_id"),
    [
        (
            "tally",
            SPENT | {"tallies.toml": SUM},
            SPENT | {"tallies.toml": SUM.replace("24h", "1h")},
            "shop.refund",
        ),
        (
            "pattern",
            STAFF | {"patterns.toml": "staff = 'a'"},
            STAFF | {"patterns.toml": "staff = 'b'"},
            "shop.refund",
        ),
        ("label", labels("/hr/*"), labels("/hr/pay/*"), "files.read"),
    ],
    ids=["tally", "pattern", "label"],
)
def test_a_changed_definition_is_never_passed_over(compare, kind, old, new, tool_id):
    found = compare(old, new)
    assert [(each.kind, each.change) for each in found.definitions] == [(kind, "changed")]
    assert [(each.tool, kind in each.reason) for each in found.unproved] == [(tool_id, True)]


def test_a_dotted_name_is_not_taken_for_only_one_of_its_two_arguments(compare):
    evil = f'{HOST} == "evil.org"'
    found = compare(on("web.post", evil), on("web.post", f'{evil} && context.input has "to.url"'))
    assert "web.post" not in found.unchanged


def test_a_bound_that_the_gate_does_not_hold_is_not_assumed():
    inner = {"$id": "https://example.com/n", "allOf": [{"$ref": "#/$defs/n"}], "$defs": {"n": INTEGER}}
    schema = {"properties": {"n": inner}, "required": ["n"], "$defs": {"n": INTEGER | {"maximum": 5}}}
    catalog = Catalog(tools=(ToolSpec(id="shop.refund", description="", input_schema=schema),))
    files = (SHIPPED | {"a.cedar": text} for text in ("", forbid("context.input.n > 5")))
    (change,) = diff(*(Policy.validated(each, actions_of(catalog)) for each in files), catalog).changes
    assert (change.example["arguments"], change.caveat) == ({"n": 6}, None)


def test_what_is_not_translated_is_unproved(compare):
    found = compare("", forbid('context.now < datetime("0000-01-01")'))
    assert found.changes == []
    assert "in the rule `mine`, a `datetime`" in found.unproved[0].reason


def test_an_example_that_cedar_does_not_confirm_is_unproved(compare, monkeypatch):
    monkeypatch.setattr(diffing.Writer, "example", lambda *_, **__: {"tool": "shop.refund"})
    found = compare("", forbid(over(5)))
    assert found.changes == []
    assert "a call that was allowed may now be denied" in found.unproved[0].reason


def test_only_a_changed_tool_needs_the_solver_and_alike_tools_share_its_answers(monkeypatch):
    asked, put = [], Solver._put
    monkeypatch.setattr(Solver, "_put", lambda *query: asked.append(query) or put(*query))

    def queries(size, rule):
        catalog = Catalog(tools=tuple(tool(f"many.t{n}", {"n": INTEGER}, ["n"]) for n in range(size)))
        before, after = (
            Policy.validated(SHIPPED | {"a.cedar": text}, actions_of(catalog)) for text in ("", rule)
        )
        asked.clear()
        return len(diff(before, after, catalog).changes), len(asked)

    everywhere = forbid("context.input.n > 5", 'in Action::"domain:many"')
    assert queries(20, everywhere) == (20, queries(1, everywhere)[1])
    assert queries(20, "// A comment.") == (0, 0)


ATOMS = [
    *(f'({PATH} like "{pattern}")' for pattern in ("/a/*", "*.env", "/a/*.env")),
    *(
        f"(context.input has n && context.input.n {test})"
        for test in ("> 1", "< 1", "* 9223372036854775807 > 0")
    ),
    *("context.tally.reads > 1", 'context.labels.contains("private")', "principal.read_only"),
    *('context.approvals.contains("r0")', "context.used.tool_calls > 0"),
]
READS = '[reads]\ntools = ["files.read"]\n'
ONE_TOOL = Catalog(tools=(CATALOG.tools[3],))


def random_rule(random, number):
    one, other = (random.choice(["", "", "!"]) + f"({atom})" for atom in random.sample(ATOMS, 2))
    condition, head = (
        random.choice([one, f"{one} && {other}", f"({one} && {other})"]),
        '== Action::"files.read"',
    )
    if random.random() < 0.5 and "approvals" not in condition:
        return gate(condition, f"r{number}", random.choice(["finance", "legal"]), action=head)
    return forbid(condition, head, f"r{number}")


def random_call(random):
    """With several items, and a grant above its own."""

    def link():
        used, tally = {"tool_calls": random.randrange(2)}, {"reads": random.randrange(1, 3)}
        return {"client": {"read_only": random.random() < 0.3}, "used": used, "tally": tally}

    paths = random.sample(["/a/x", "/a/.env", "/b/.env", "/b/x"], random.randrange(3))
    arguments = {"paths": paths} | random.choice([{}, {"n": 0}, {"n": 1}, {"n": 2}])
    table = {"tool": "files.read", "arguments": arguments, "ancestors": [link()] * random.randrange(2)}
    return validate(
        ImaginedCall, table | link() | {"approvals": random.sample(["r0", "r1", "r2"], random.randrange(2))}
    )


def missed_changes(seed, pairs, seen):
    """What Cedar decides differently under two sets, and their diff neither shows nor leaves unproved."""
    random, actions = Random(seed), actions_of(ONE_TOOL)
    calls = [random_call(random) for _ in range(60)]
    for _ in range(pairs):
        old = [random_rule(random, number) for number in range(3)]
        new, index = list(old), random.randrange(3)
        new[index] = random_rule(random, index)
        files = ({"a.cedar": "".join(rules) + labels("*.env"), "tallies.toml": READS} for rules in (old, new))
        policies = [Policy.validated(SHIPPED | each, actions) for each in files]
        found = diff(*policies, ONE_TOOL)
        seen["unproved" if found.unproved else "decided"] += 1
        shown = {change.after for change in found.changes}
        for call in () if found.unproved else calls:
            before, after = (rehearse(policy, ONE_TOOL, call).verdict.decision for policy in policies)
            seen[before, after] += 1
            if (
                before != after
                and after not in shown
                and (before, after, "allow" in shown) != ("deny", "pending", True)
            ):
                yield old, new, call


def test_no_change_that_cedar_can_see_is_missed():
    seen = Counter()
    assert next(missed_changes(4, 10, seen), None) is None
    assert seen["unproved"] <= 1
    assert all(seen[pair] for pair in (ALLOWED, DENIED, GATED, ("pending", "allow"), ("pending", "deny")))


def test_a_fault_in_combining_rules_is_noticed(monkeypatch):
    outcome = verdicts.Judge.outcome
    monkeypatch.setattr(verdicts.Judge, "outcome", lambda *given: outcome(*given)._replace(fails="false"))
    assert next(missed_changes(17, 40, Counter()), None)


def test_a_new_tallys_example_passes_its_limit_and_is_no_negative_sum(compare):
    limited = {"tallies.toml": SUM, "a.cedar": on("shop.refund", over(500, "context.tally.spent"))}
    (change,) = compare("", limited).changes
    assert (change.rules_after, change.terms_after) == (("mine",), ())
