"""Every shortcut, held against Cedar on the rules as written, with the whole context and the schema."""

import json
from itertools import product
from random import Random

import cedarpy
import pytest
from msgspec.structs import replace

from broker.domain.facts import WORKSPACE, ChainedGrant, Facts, GrantFacts, Resource, Verdict
from broker.domain.grants import Limits, Usage, User
from broker.policy.request import ATTRIBUTES, client_entity, resource_entity, uid, whole_context
from broker.policy.rules import MAX_DEPTH, parse_files
from broker.policy.schema import schema_text
from broker.review.check import check
from broker.review.explain import explain_grant
from tests.policy.helpers import ACTIONS, CATALOG, facts, forbid, policy_with, write

SCHEMA = cedarpy.Schema.from_str(schema_text(ACTIONS))
ID = "00000000-0000-4000-8000-00000000000"
"""With one more digit."""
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
context.now == context.grant.expires_at
context.now.toTime() >= duration("12h")
context has grant.limits.tool_calls && context.grant.limits.tool_calls > 1
context.grant.id == "<id>1"
context.grant.delegates.contains("<id>1")
context.grant.resources.contains("r1")
context.grant.limits == {tool_calls: 2, transmission_bytes: 100, simulation_runs: 0}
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


def random_rules(random, count, *, may_fail):
    rules = []
    for number in range(count):
        scope = random.choice(SCOPES)
        tests = (TESTS + (ON_REFUNDS * 3 if "refund" in scope else "")).split("\n")
        tests = [test for test in tests if test and (may_fail or not ("* 9" in test or '0".read' in test))]
        notes = "@shadow" if random.random() < 0.2 else ""
        rule = forbid(random_condition(random, tests), scope, f"r{number}", notes)
        rules.append(
            rule.replace("resource)\n", random.choice(["resource)\n"] * 4 + ["resource is Task)\n"]))
        )
    return "".join(rules)


def random_facts(random):
    def rarely():
        return random.random() < 0.1

    def some(*items):
        return tuple(item for item in items if random.random() < 0.7)

    def usage():
        return Usage(*(random.choice([0, 0, 1, most]) for most in (2, 100, 2, 5)))

    def link(number):
        grant = GrantFacts(
            grant_id=f"{ID}{number}",
            client_id=f"{ID}{random.randrange(2)}",
            client_name=random.choice(["ann", 'b"\n']),
            read_only=rarely(),
            capabilities=() if rarely() else tuple(ACTIONS),
            tasks=some("reach", "push"),
            resources=some("r1", "grant:g0"),
            expires_at="2030-01-07T13:00:00.000Z",
            revoked=rarely(),
            transmission=not rarely(),
            require_user=rarely(),
            delegates=some(f"{ID}1"),
            limits=random.choice([Limits(2, 100, 0), Limits(9, 999, 9), Limits(9, 999, 9)]),
        )
        return ChainedGrant(grant, usage())

    tool = random.choice([*CATALOG.tools, *[CATALOG.tools[4]] * 3])
    users = [None, User(id="ana", tenant="acme", groups=some("finance")), User(id="ana")]
    resources = [
        WORKSPACE,
        Resource("Task", random.choice(["reach", "push"])),
        Resource("Record", "r1", random.choice(["reach", None]), "evidence", some("r1", "grant:g0")),
        Resource("Session", "s", user=random.choice(users)),
    ]
    action = random.choice(["call", "call", "release"])
    optional = dict(some(("note", "x"), ("tags", ["a"]), ("to", {"bank": random.choice(["b", None])})))
    arguments = {"amount": random.choice([0.5, 0.50004, 101]), "runs": 2, "seed": 0, "task": "", "path": ""}
    return Facts(
        action=action,
        tool=tool.id,
        now=random.choice(
            ["2030-01-07T11:00:00.000Z"] * 3 + ["2030-01-07T12:59:59.999Z", "2030-01-07T13:00:00.000Z"]
        ),
        chain=tuple(link(number) for number in range(random.choice([1, 1, 2]))),
        resources=tuple(random.sample(resources, random.choice([1, 1, 2]))),
        present=not rarely(),
        cost=usage() if action == "release" else replace(usage(), transmission_bytes=0),
        input=arguments | optional if action == "call" else None,
        paths=some("/srv/a", random.choice(["/w/x", "/", "/b"])) if tool.paths and action == "call" else (),
        workspace="/w",
        approvals=some("band-elevated"),
        seen=some("private"),
        user=random.choice(users),
    )


def plainly(policy, rules, given):
    """The ids of the forbids that apply, and of the rules that fail."""
    applied, failed = set(), set()
    members, handle = rules
    for link, resource, path in product(given.chain, given.resources, given.paths or [None]):
        entities = [client_entity(link.grant), resource_entity(resource)]
        request = {
            "principal": entities[0]["uid"],
            "action": uid("Action", given.tool if given.action == "call" else "release"),
            "resource": entities[1]["uid"],
            "context": whole_context(given, link, path, policy.arguments(given)),
        }
        answer = cedarpy.is_authorized(request, handle, json.dumps(entities), SCHEMA)
        assert answer.decision != cedarpy.Decision.NoDecision, answer.diagnostics.errors
        if not answer.allowed:
            applied |= set(answer.diagnostics.id_annotations_by_reason.values())
        failed |= {
            members[int(error.split("`")[1].removeprefix("policy"))].id for error in answer.diagnostics.errors
        }
    return applied, failed


def as_written(policy, shadow):
    members = [rule for rule in policy.rules if rule.shadow == shadow]
    return members, cedarpy.PolicySet.from_str("\n".join(rule.source for rule in members))


@pytest.mark.parametrize("seed", range(6))
def test_slices_decide_as_the_rules_as_written(seed, tmp_path):
    random = Random(seed)
    text = random_rules(random, 25 if seed else 0, may_fail=seed % 2)
    policy = policy_with(text)
    live, shadow = as_written(policy, False), as_written(policy, True)
    ever_applied = set()
    for _ in range(60):
        given = random_facts(random)
        verdict = policy.decide(given)
        applied, failed = plainly(policy, live, given)
        assert set(verdict.rule_ids) == applied, given
        assert {error.split("`")[1] for error in verdict.errors} == failed, given
        assert (verdict.decision == "allow") == (not applied and not failed)
        shadowed, shadow_failed = plainly(policy, shadow, given)
        assert set(verdict.shadow) == shadowed | shadow_failed
        ever_applied |= applied | shadowed
    assert len(ever_applied) >= 10

    findings = check(write(tmp_path, {"mine.cedar": text}), CATALOG).findings
    assert not ever_applied & {finding.rule for finding in findings if "never" in finding.message}


@pytest.mark.parametrize("seed", range(3))
def test_a_grants_outlook_holds_for_every_call(seed):
    random = Random(seed)
    policy = policy_with(random_rules(random, 4, may_fail=False))
    decisions = {"allowed": {"allow"}, "denied": {"deny"}, "gated": {"pending", "deny"}}
    for _ in range(6):
        base = random_facts(random)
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
    assert names(whole_context(given, given.chain[0], "/a", {})) == ATTRIBUTES["context"]


def test_many_rules_of_the_greatest_depth_can_be_joined():
    def nested(levels):
        test = "{a: context.grant}.a.limits.tool_calls < context.used.tool_calls"
        for _ in range(levels):
            test = f"if context.present then {test} else false"
        return test

    def rules(levels, count):
        return "".join(forbid(nested(levels), 'in Action::"call"', f"r{n}") for n in range(count))

    deepest = next(n for n in range(MAX_DEPTH, 0, -1) if not parse_files({"mine.cedar": rules(n, 1)})[1])
    assert MAX_DEPTH - 12 < deepest < MAX_DEPTH
    policy = policy_with(rules(deepest, 40))
    assert policy.decide(facts("experiments.read")) == Verdict("allow")


def test_rules_for_other_tools_are_not_put_to_cedar(monkeypatch):
    from broker.policy import slices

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
