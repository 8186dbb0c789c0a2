from functools import reduce

import pytest
from msgspec.structs import replace

from broker.domain.tools import Catalog
from broker.policy.engine import Policy
from broker.policy.schema import actions_of
from broker.review.explain import explain, explain_grant, explain_imagined
from tests.policy.helpers import ACTIONS, CATALOG, SHIPPED, TEXT, facts, forbid, gate, policy_with, tool

OVER_100 = 'context.input.amount.greaterThan(decimal("100.0"))'


def test_an_explanation_has_the_facts_as_cedar_saw_them_and_each_rules_source():
    policy = policy_with(gate(OVER_100) + forbid("true", name="watch", notes="@shadow"))
    explanation = explain(policy, facts("shop.refund", arguments={"amount": 100.00004, "extra": 1}))
    assert explanation.decision == "pending"
    assert [(rule.id, rule.file, rule.line, rule.shadow) for rule in explanation.rules] == [
        ("mine", "mine.cedar", 1, False),
        ("watch", "mine.cedar", 4, True),
    ]
    assert OVER_100 in explanation.rules[0].source
    (request,) = explanation.requests
    assert request.facts["context.input.amount"] == 'decimal("100.0001")'
    assert "context.input.extra" not in request.facts


def test_each_path_is_a_request_of_its_own():
    call = facts("files.write", arguments={"paths": ["/a", "/var/lib/broker/x"]}, approvals=["band-elevated"])
    requests = explain(policy_with(), call).requests
    assert [(request.facts["context.path"], request.rules) for request in requests] == [
        ('"/a"', ()),
        ('"/var/lib/broker/x"', ("workspace-paths",)),
    ]


def test_facts_that_never_reached_cedar_are_explained_by_the_error():
    explanation = explain(policy_with(), replace(facts("shop.refund"), input={"amount": "x"}))
    assert (explanation.decision, explanation.errors) == ("deny", ("`input.amount` is not a number",))


def outlooks(text, seen=(), **grant):
    call = facts("tasks.discover", grant={"capabilities": list(ACTIONS), "tasks": ["reach"], **grant})
    found = explain_grant(policy_with(text), CATALOG, call.chain, call.now, seen=seen)
    return {each.tool: (each.outlook, *each.rules, *each.depends_on) for each in found}


def test_a_grants_tools_are_allowed_denied_gated_or_depend_on_arguments():
    for_another = forbid(
        'context.input has revision && principal.name == "other"', 'in Action::"call"', "other"
    )
    assert outlooks(gate(OVER_100) + for_another, limits={"simulation_runs": 0}) == {
        "experiments.read": ("allowed",),
        "experiments.save": ("allowed",),
        "files.read": ("depends", "workspace-paths"),
        "files.write": ("gated", "band-elevated", "workspace-paths"),
        "shop.refund": ("depends", "mine"),
        "simulation.start": ("denied", "limit-simulation-runs"),
        "tasks.discover": ("allowed",),
    }


def test_an_outlook_knows_tasks_labels_and_rules_on_results():
    rules = forbid('context.seen.contains("private")', 'in Action::"label:outbound"') + forbid(
        'context.tool == "experiments.read" && context.cost.transmission_bytes > 99',
        '== Action::"release"',
        "size",
    )
    found = outlooks(rules, seen=("private",), tasks=[])
    assert found["experiments.save"] == ("denied", "task-scope")
    assert found["shop.refund"] == ("denied", "mine")
    assert found["experiments.read"] == ("depends", "size")


@pytest.mark.parametrize(("notes", "decision"), [("", "deny"), ("@shadow", "allow")])
def test_text_that_cannot_be_scanned_is_denied_only_for_a_live_rule(notes, decision):
    policy = policy_with(forbid('context.found.contains("secret")', notes=notes))
    deep = reduce(lambda inner, _: [inner], range(120), "")
    explained = explain(policy, policy.scanned(facts("shop.refund"), lambda: deep))
    assert (explained.decision, "unreadable: text" in explained.remarks) == (decision, not notes)


def test_each_command_of_a_line_is_shown_with_its_own_answer():
    catalog = Catalog(tools=(tool("sh.run", {"line": TEXT}, ["line"], commands=("line",)),))
    rule = forbid('context has command && context.command.program == "rm"', '== Action::"sh.run"')
    policy = Policy(SHIPPED | {"a.cedar": rule}, actions_of(catalog))
    explained = explain_imagined(policy, catalog, {"tool": "sh.run", "arguments": {"line": "ls; rm"}})
    shown = [(each.facts["context.command.program"], each.decision) for each in explained.requests]
    assert shown == [('"ls"', "allow"), ('"rm"', "deny")]
