"""Every shortcut, held against Cedar on the rules as written; and the verdict, against a small model."""

from collections import Counter
from itertools import product
from random import Random

import pytest
from msgspec.structs import replace

from broker.domain.facts import WORKSPACE, ChainedGrant, Facts, GrantFacts, Verdict
from broker.domain.grants import Limits, Usage
from broker.domain.tools import BUILTIN_DOMAINS, CONTENT_KEYS, Catalog
from broker.policy import slices
from broker.policy.engine import Policy
from broker.policy.plain import Plain
from broker.policy.request import ATTRIBUTES, CedarRequest, whole_context
from broker.policy.rules import MAX_DEPTH, parse_files
from broker.policy.schema import actions_of
from broker.review.check import check
from broker.review.explain import explain_grant
from tests.policy import edges
from tests.policy.edges import EXPIRY, ID, allowed_request, near_an_edge
from tests.policy.helpers import (
    ACTIONS,
    CATALOG,
    SHIPPED,
    TEXT,
    facts,
    forbid,
    gate,
    policy_with,
    tool,
    write,
)

BOTH = 'in [Action::"call", Action::"release"]'
WITH_TALLIES = {"tallies.toml": edges.TALLIES}
OVERFLOW = "context.cost.simulated_seconds * 9223372036854775807 < 0"
"""False up to one second, and an error from two."""
EVERY_OUTCOME = "".join(
    [
        gate('context.input.amount.greaterThan(decimal("100.0"))', "large"),
        gate('context.input.amount.greaterThan(decimal("500.0"))', "larger"),
        forbid(
            'context.approvals.contains("large") && context.seen.contains("private")', name="not-even-then"
        ),
        forbid(
            'context.input.amount.lessThan(decimal("0.5"))', name="unliftable", notes='@approval("finance")'
        ).replace("};", '} unless { context.approvals.contains("unliftable") && !context.present };'),
        gate("context.cost.transmission_bytes == 1", "one-byte", action=BOTH),
        forbid(OVERFLOW, BOTH, "overflows"),
        forbid(f"{OVERFLOW} && resource is Session", BOTH, "fails-first"),
        forbid("context.used.tool_calls == 2", BOTH, "watched", "@shadow"),
        forbid("context.input has to.bank && context.input has note", name="optional", notes="@shadow"),
        forbid(OVERFLOW, BOTH, "watched-and-fails", "@shadow"),
    ]
)
TESTS = """
true
context.present
principal.read_only
principal.name like "a*"
principal == Client::"<id>0"
Client::"<id>0".read_only
context.tool == "files.read"
"shop.refund" != context.tool
context.tool like "*s.r*"
["files.write", "tasks.discover"].contains(context.tool)
action == Action::"release"
action != Action::"shop.refund"
action in Action::"writes"
action in [Action::"label:private", Action::"band:elevated"]
[Action::"writes", Action::"files.read"].contains(action)
action in (if context.present then Action::"writes" else Action::"discloses")
Action::"files.read" in Action::"discloses"
resource is Record
resource is Record in Task::"reach"
resource in Task::"push"
resource == Task::"reach"
resource has kind && resource.kind == "evidence"
resource has task && resource.task != "push"
resource is Session && resource has user.tenant && resource.user.tenant == "acme"
context has path
context has path && context.path like "/srv/*"
context.path_in_workspace
context.path_above_workspace
context has user && context.user.groups.contains("finance")
context.seen.contains("private")
context.approvals.isEmpty()
context has now && context.now < datetime("2030-01-07T12:30:00Z")
context.now < context.grant.expires_at
context.grant.expires_at <= context.now
context.now > context.grant.expires_at
context.grant.expires_at < context.now
context.now == context.grant.expires_at
context.now.toTime() >= duration("12h")
context has grant.limits.tool_calls && context.grant.limits.tool_calls > 1
context.grant.id == "<id>1"
context.grant.delegates.contains("<id>1")
context.grant.resources.contains("r1")
context.grant.limits == {tool_calls: 9, transmission_bytes: 999, simulation_runs: 7}
{a: context.grant}.a.transmission
context.used == context.cost
context.used has simulated_seconds && context.used.simulated_seconds > 0
context.cost.tool_calls == 0
context.cost.tool_calls == 1
context.cost.transmission_bytes >= 50
context.used.tool_calls > 0
context.used.tool_calls < 1
context.used.tool_calls * 9223372036854775807 > 0
-context.cost.simulation_runs < -1
context.tally.calls > 20
context.tally.refunded.greaterThan(decimal("500.0"))
context has tally.calls && context.tally.calls == 20
context.labels.contains("private")
context.found.contains("secret")
context.found.isEmpty()
context.unreadable.contains("sql")
context has url
context has url && context.url.host like "*.example.com" && context.url.path == "/a"
context has url && context.url.scheme == "https" && context.url.port != 443
context has url.ip && context.url.ip.isInRange(ip("10.0.0.0/8"))
context has url.ip && context.url.ip.isLoopback()
context has email && context.email.domain != "example.com"
context has email && context.email == {address: "jo@example.com", domain: "example.com"}
context has command && context.command.program == "git" && context.command.arguments.contains("push")
context has command && (context.command.alone || !context.command.literal)
context has command && context.command.line like "cat *" && context has path
context.path_written
context has sql && context.sql.kinds != ["select"]
context has sql && context.sql.tables.contains("orders") && context.sql.functions.isEmpty()
""".replace("<id>", ID)
ON_REFUNDS = """
context.input.amount.greaterThan(decimal("100.0"))
context.input.amount.lessThanOrEqual(decimal("0.5"))
context.input has note && context.input.note == "x"
context.input has to.bank
context.input has tags && context.input.tags.contains("a")
[context.input].contains(context.input)
"""
SCOPES = [
    "",
    'in Action::"call"',
    '== Action::"release"',
    'in [Action::"release", Action::"discloses"]',
    'in Action::"domain:files"',
    '== Action::"shop.refund"',
    '== Action::"shop.refund"',
]


def random_condition(random, tests, depth=3):
    if depth == 0 or random.random() < 0.2:
        return f"({random.choice(tests)})"
    shape = random.choice(["({} && {})", "({} && {})", "({} || {})", "(!{})", "(if {} then {} else {})"])
    return shape.format(*(random_condition(random, tests, depth - 1) for _ in range(3)))


def random_rules(random, count, *, may_fail, live=1.0):
    rules = []
    for number in range(count):
        scope = random.choice(SCOPES)
        tests = (TESTS + (ON_REFUNDS * 3 if "refund" in scope else "")).split("\n")
        tests = [test for test in tests if test and (may_fail or not ("* 9" in test or '0".read' in test))]
        notes = "" if random.random() < live else "@shadow"
        rule = forbid(random_condition(random, tests), scope, f"r{number}", notes)
        rules.append(
            rule.replace("resource)\n", random.choice(["resource)\n"] * 4 + ["resource is Task)\n"]))
        )
    return "".join(rules)


class Judge:
    """Decides in three ways, and labels in two, which must agree."""

    def __init__(self, files):
        files = files | WITH_TALLIES
        self.fast = Policy.validated(files, edges.ACTIONS)
        self.plain = Policy(files, edges.ACTIONS, Plain)
        live = [rule for rule in self.fast.rules if not (rule.shadow or rule.label)]
        self.live = Plain(live, edges.ACTIONS, self.fast.tally_types)
        self.gates = {rule.id for rule in self.fast.rules if rule.approver}

    def decide(self, given):
        verdict, twin = self.fast.decide(given), self.plain.decide(given)
        assert verdict == twin, given
        assert verdict.decision == self.model(given), given
        assert self.fast.labelled(given) == self.plain.labelled(given), given
        return verdict

    def model(self, given):
        items = (given.paths, given.urls, given.emails, given.sql, given.commands)
        combinations = product(given.chain, given.resources, *(each or [None] for each in items))
        if given.files:  # Here each is named by the line's one command.
            combinations = [(*c[:2], f.path, *c[3:], f) for c in combinations for f in given.files]
        answers = [
            self.live.ask(CedarRequest(given, self.plain.arguments(given), *each)) for each in combinations
        ]
        assert all(answer.decision != "NoDecision" for answer in answers), answers
        refusals = [set(answer.diagnostics.reason) for answer in answers if answer.decision != "Allow"]
        if any(answer.diagnostics.errors for answer in answers):
            return "deny"
        if not refusals:
            return "allow"
        if given.action == "call" and all(ids and ids <= self.gates - {*given.approvals} for ids in refusals):
            approved = replace(given, approvals=(*given.approvals, *set().union(*refusals)))
            return "deny" if self.model(approved) == "deny" else "pending"
        return "deny"


def outcomes(given, verdict):
    found = ["error" if verdict.errors else verdict.decision, *["shadow"] * bool(verdict.shadow)]
    return [(given.action, outcome) for outcome in found]


def test_the_requests_start_from_one_that_is_allowed():
    random, policy = Random(0), Policy(SHIPPED, edges.ACTIONS)
    assert {policy.decide(allowed_request(random)) for _ in range(200)} == {Verdict("allow")}


def test_slices_decide_as_the_rules_as_written_at_the_edge_of_each_shipped_rule():
    random, judge = Random(0), Judge(SHIPPED | {"mine.cedar": EVERY_OUTCOME})
    reached, alone = Counter(), Counter()
    for _ in range(1_200):
        given = near_an_edge(random)
        verdict = judge.decide(given)
        reached.update(outcomes(given, verdict))
        if len(verdict.rules) == 1 and not verdict.errors:
            alone.update(verdict.rule_ids)
    assert reached.pop(("release", "pending"), 0) == 0
    assert len(reached) == 9
    assert min(reached.values()) >= 25, reached
    assert alone.keys() >= {rule.id for rule in judge.fast.rules if rule.shipped and rule.effect == "forbid"}


def could_come_from_the_gate(given):
    spec = next(each for each in edges.CATALOG.tools if each.id == given.tool)
    cost = Usage(transmission_bytes=given.cost.transmission_bytes * spec.discloses)
    if given.action == "call":
        cost = replace(given.cost, tool_calls=1) if spec.id == "simulation.start" else Usage(tool_calls=1)
    names_nothing = spec.domain in BUILTIN_DOMAINS or set(given.resources) <= {WORKSPACE}
    declared = {key for key in ("paths", *CONTENT_KEYS) if getattr(spec, key) and given.action == "call"}
    held = {key for key in ("paths", *CONTENT_KEYS) if getattr(given, key)}
    return given.cost == cost and names_nothing and held == declared and not (given.files and not held)


@pytest.mark.parametrize("seed", range(4))
def test_slices_decide_as_random_rules_as_written(seed, tmp_path):
    random = Random(seed)
    # Shadow rules are compared one by one, and deny nothing, so that many requests are still allowed.
    text = random_rules(random, 40, may_fail=seed % 2, live=0.05)
    alone = [(test, BOTH) for test in TESTS.strip().split("\n")]
    alone += [(test, '== Action::"shop.refund"') for test in ON_REFUNDS.strip().split("\n")]
    text += "".join(forbid(*rule, f"alone{n}", "@shadow") for n, rule in enumerate(alone[seed::4]))
    text += '@id("label") @adds_label("far") permit (principal, action in Action::"call", resource)'
    text += ' when { context has url.ip || context.found.contains("secret") };\n'
    gap = 'resource is Task && principal.name != "ann"'
    permit = f"permit (principal, action {BOTH}, resource) unless {{ {gap} }};"
    judge = Judge(SHIPPED | {"shipped/permit.cedar": f'@id("permit") {permit}', "mine.cedar": text})
    requests = [near_an_edge(random) for _ in range(120)]
    verdicts = [*map(judge.decide, requests)]
    assert {"far" in judge.fast.labelled(given).labels for given in requests} == {True, False}
    reached = Counter(verdict.decision for verdict in verdicts)
    assert min(reached["allow"], reached["deny"]) >= 15, reached
    ever_applied = {name for verdict in verdicts for name in (*verdict.rule_ids, *verdict.shadow)}
    assert "no-permit" in ever_applied
    assert len(ever_applied) >= 30

    findings = check(write(tmp_path, WITH_TALLIES | {"mine.cedar": text}), edges.CATALOG).findings
    never = [finding for finding in findings if "never" in finding.message]
    assert not ever_applied & {finding.rule for finding in never if finding.severity != "note"}
    # The solver's notes also rest on what the gate ensures, which some of these requests go against.
    real = [v for given, v in zip(requests, verdicts, strict=True) if could_come_from_the_gate(given)]
    assert len(real) >= 10
    assert not {name for v in real for name in (*v.rule_ids, *v.shadow)} & {each.rule for each in never}


@pytest.mark.parametrize("action", ["call", "release"])
def test_facts_with_nothing_optional_fit_the_schema_as_an_old_receipt_must(action):
    grant = GrantFacts(grant_id="g", client_id="c", client_name="", expires_at=EXPIRY, limits=Limits())
    given = Facts(action=action, tool="tasks.discover", now=EXPIRY, chain=(ChainedGrant(grant, Usage()),))
    verdict = Policy(SHIPPED, edges.ACTIONS, Plain).decide(given)
    assert not verdict.errors
    assert "expired" in verdict.rule_ids


def test_arguments_that_look_like_cedars_own_json_are_plain_records_to_both():
    values = {"a": {"type": "Client", "id": "x"}, "b": {"fn": "decimal", "arg": "1.0"}, 'if "é\n': {"in": ""}}
    shapes = {name: {"type": "object", "properties": dict.fromkeys(values[name], TEXT)} for name in values}
    actions = actions_of(Catalog(tools=(tool("shop.refund", shapes),)))
    files = SHIPPED | {"mine.cedar": forbid("context.input has a.id && context.input has b.arg")}
    given = replace(facts("shop.refund", arguments={"amount": 1}), input=values)
    for evaluator in (slices.Slices, Plain):
        verdict = Policy(files, actions, evaluator).decide(given)
        assert (verdict.rule_ids, verdict.errors) == (("mine",), ())


@pytest.mark.parametrize("seed", range(3))
def test_a_grants_outlook_holds_for_every_call(seed):
    random = Random(seed)
    rules = {"mine.cedar": random_rules(random, 4, may_fail=False, live=0.8)}
    policy = Policy.validated(SHIPPED | WITH_TALLIES | rules, ACTIONS)
    decisions = {"allowed": {"allow"}, "denied": {"deny"}, "gated": {"pending", "deny"}}
    for _ in range(6):
        base = near_an_edge(random)
        for outlook in explain_grant(policy, CATALOG, base.chain, base.now, user=base.user, seen=base.seen):
            if outlook.tool.startswith(("shop", "files")) and not any(
                link.grant.require_user for link in base.chain
            ):
                arguments = {
                    "shop.refund": {"amount": random.choice([0, 200])},
                    "files.read": {"path": "/srv/a"},
                }
                call = facts(outlook.tool, arguments=arguments.get(outlook.tool, {}))
                verdict = policy.decide(
                    replace(call, chain=base.chain, now=base.now, user=base.user, seen=base.seen)
                )
                assert verdict.decision in decisions.get(outlook.outlook, {"allow", "deny"})
                assert set(outlook.rules) <= set(verdict.rule_ids)
                if outlook.outlook != "denied":
                    assert set(verdict.rule_ids) <= {*outlook.rules, *outlook.depends_on}


def test_the_known_attributes_are_those_of_a_request_that_fits_the_schema():
    def names(value):
        nested = isinstance(value, dict) and "__extn" not in value and value
        return {key: names(item) for key, item in value.items()} if nested else None

    given = facts("files.read", arguments={"path": "/a"}, user={})
    items = ("/a", edges.URLS[1], edges.EMAILS[0], edges.STATEMENTS[0], edges.COMMANDS[0])
    request = CedarRequest(given, {}, given.chain[0], WORKSPACE, *items)
    assert names(whole_context(request)) == ATTRIBUTES["context"]


def test_a_rule_of_the_greatest_depth_can_be_rewritten():
    def nested(levels):
        test = "{a: context.grant}.a.limits.tool_calls < context.used.tool_calls"
        for _ in range(levels):
            test = f"if context.present then {test} else false"
        return test

    def rule(levels):
        return forbid(nested(levels), 'in Action::"call"')

    deepest = next(n for n in range(MAX_DEPTH, 0, -1) if not parse_files({"mine.cedar": rule(n)})[1])
    assert MAX_DEPTH - 12 < deepest < MAX_DEPTH
    policy = policy_with(rule(deepest))
    assert policy.decide(facts("experiments.read")) == Verdict("allow")


def test_rules_for_other_tools_are_not_put_to_cedar(monkeypatch):
    asked, ask = [], slices.is_authorized_batch
    monkeypatch.setattr(slices, "is_authorized_batch", lambda *given: asked.append(given[1]) or ask(*given))
    others = forbid("true", name="by-action") + forbid(
        'context.used.tool_calls > 3 && context.tool like "shop.*"',
        'in [Action::"call", Action::"release"]',
        "by-name",
    )
    for policy in (policy_with(), policy_with(others)):
        for action in ("call", "release", "call"):
            assert policy.decide(facts("experiments.read", action=action)).decision == "allow"
    assert len(asked) == 6
    assert asked[:3] == asked[3:]
