from hashlib import sha256

import pytest
from msgspec.structs import replace

from broker.domain.errors import SetupError
from broker.domain.facts import Resource
from broker.domain.grants import Usage
from broker.domain.tools import Catalog
from broker.policy.engine import Policy, load_policy
from tests.policy.helpers import ACTIONS, CATALOG, SHIPPED, facts, forbid, gate, policy_with, write

OVER_100 = 'context.input.amount.greaterThan(decimal("100.0"))'


@pytest.fixture(scope="module")
def shipped():
    return load_policy(None, CATALOG)


def test_a_denial_names_every_rule_once_with_its_figures(shipped):
    limits = {"tool_calls": 12, "simulation_runs": 0}
    spent = {"grant": {"limits": limits}, "used": {"tool_calls": 12}}
    verdict = shipped.decide(facts("simulation.start", arguments={"runs": 256}, ancestors=[spent], **spent))
    assert verdict.decision == "deny"
    assert [(rule.id, rule.message) for rule in verdict.rules] == [
        ("limit-tool-calls", "12 of 12 tool calls are used"),
        ("limit-simulation-runs", "the call needs 256 simulation runs, and 0 of 0 are used"),
    ]
    assert all(rule.hint for rule in verdict.rules)


def test_a_denial_says_when_the_budget_is_an_ancestors(shipped):
    parent = {"grant": {"limits": {"tool_calls": 5}}, "used": {"tool_calls": 5}}
    (rule,) = shipped.decide(facts("tasks.discover", ancestors=[parent])).rules
    assert rule.message == "5 of 5 tool calls are used (for the ancestor grant ancestor-1)"


def test_one_record_out_of_scope_denies_and_its_id_stays_unsaid(shipped):
    call = facts("experiments.read", record={})
    verdict = shipped.decide(replace(call, resources=(*call.resources, Resource("Record", "secret-id"))))
    assert verdict.rule_ids == ("record-scope",)
    assert "secret-id" not in str(verdict)


def test_an_agents_text_in_a_message_stays_short_plain_text():
    policy = policy_with(forbid("true", notes='@message("{input.note} {input.to.bank} {} {\\"a\\": 1}")'))
    (rule,) = policy.decide(facts("shop.refund", arguments={"note": "{tool}\x1b[2J" + "x" * 9999})).rules
    assert rule.message.startswith("{tool}\\x1b[2Jxx")
    assert rule.message.endswith('… none {} {"a": 1}')
    assert len(rule.message) < 300


@pytest.mark.parametrize(
    "fault",
    [
        {"cost": Usage(tool_calls=2**63 - 1)},
        {"cost": Usage(tool_calls=2**64)},
        {"input": {"amount": "101"}},
        {"input": {"amount": 1, "note": 7}},
        {"input": None},
        {"tool": "shop.gone"},
        {"now": "yesterday"},
        {"chain": ()},
        {"paths": ("/srv/a",)},
        {"paths": ("/srv/../w/key",), "workspace": "/w"},
        {"paths": ("key",), "workspace": "/w"},
    ],
    ids=str,
)
def test_any_fault_denies_with_an_error(shipped, fault):
    call = facts("shop.refund", used={"tool_calls": 1})
    assert shipped.decide(call).decision == "allow"
    verdict = shipped.decide(replace(call, **fault))
    assert verdict.decision == "deny"
    assert verdict.errors


@pytest.mark.parametrize(
    ("amount", "decision"), [(100, "allow"), (100.0, "allow"), (100.00004, "deny"), (1e99, "deny")]
)
def test_a_number_is_typed_by_the_schema(amount, decision):
    assert (
        policy_with(forbid(OVER_100)).decide(facts("shop.refund", arguments={"amount": amount})).decision
        == decision
    )


def test_a_large_integer_arrives_exactly():
    policy = policy_with(forbid("context.input.seed == 9007199254740993", '== Action::"simulation.start"'))
    calls = [facts("simulation.start", arguments={"seed": 9007199254740992 + n}) for n in range(2)]
    assert [policy.decide(call).decision for call in calls] == ["allow", "deny"]


def test_each_approval_rule_needs_its_own_approver():
    policy = policy_with(gate(OVER_100, "large") + gate("context.present", "any", "owner"))
    steps = [[], ["large"], ["large", "any"]]
    verdicts = [
        policy.decide(facts("shop.refund", arguments={"amount": 200}, approvals=step)) for step in steps
    ]
    assert [(v.decision, [rule.approver for rule in v.rules]) for v in verdicts] == [
        ("pending", ["finance", "owner"]),
        ("pending", ["owner"]),
        ("allow", []),
    ]


def test_a_call_that_approval_would_not_free_is_denied_at_once():
    capped = forbid(f'!context.approvals.contains("mine") || {OVER_100}', notes='@approval("owner")')
    policy = policy_with(capped)
    assert policy.decide(facts("shop.refund", arguments={"amount": 1})).decision == "pending"
    assert policy.decide(facts("shop.refund", arguments={"amount": 101})).decision == "deny"


def test_a_release_never_waits():
    policy = policy_with(gate("context.present", action=""))
    assert policy.decide(facts("files.read", action="release")).decision == "deny"


def test_without_a_permit_a_denial_still_has_a_name():
    policy = Policy.validated({name: text for name, text in SHIPPED.items() if "permit" not in name}, ACTIONS)
    assert policy.decide(facts("tasks.discover")).rule_ids == ("no-permit",)
    assert policy.decide(facts("files.write")).decision == "deny"


def test_a_further_permit_widens_nothing():
    policy = policy_with('@id("all") permit (principal, action, resource);')
    assert policy.decide(facts("tasks.discover", grant={"capabilities": []})).rule_ids == ("capability",)


def test_shadow_rules_are_recorded_and_change_nothing_even_when_they_fail():
    overflow = "context.used.tool_calls + 9223372036854775807 > 0"
    policy = policy_with(forbid(OVER_100, notes="@shadow") + forbid(overflow, name="broken", notes="@shadow"))
    verdict = policy.decide(facts("shop.refund", arguments={"amount": 101}, used={"tool_calls": 1}))
    assert (verdict.decision, verdict.rules, verdict.errors, verdict.shadow) == (
        "allow",
        (),
        (),
        ("mine", "broken"),
    )


@pytest.mark.parametrize("path", ["/Users/Zoë/ws/key", "/users/ZOE\u0308/WS", "//Users//Zoë/ws/"])
def test_the_workspace_is_known_under_any_spelling(shipped, path):
    call = replace(facts("files.read"), paths=(path,), workspace="/Users/Zoë/ws")
    verdict = shipped.decide(call)
    assert (verdict.rule_ids, verdict.errors) == (("workspace-paths",), ())


@pytest.mark.parametrize(
    ("table", "visible"),
    [
        ({}, True),
        ({"present": False, "grant": {"limits": {"tool_calls": 0, "transmission_bytes": 0}}}, True),
        ({"grant": {"require_user": True}}, True),
        ({"grant": {"capabilities": []}}, False),
        ({"grant": {"expires_at": "2020-01-01T00:00:00Z"}}, False),
        ({"ancestors": [{"grant": {"revoked": True}}]}, False),
        ({"client": {"read_only": True}}, False),
        ({"grant": {"transmission": False}}, False),
    ],
    ids=str,
)
def test_only_rules_that_need_no_argument_hide_a_tool(table, visible):
    policy = policy_with(forbid(f"!{OVER_100}"))
    assert policy.visible(replace(facts("shop.refund", **table), input=None)) is visible


def test_a_document_is_one_line_and_decides_again():
    policy = policy_with(gate(OVER_100))
    again = Policy.from_document(policy.document)
    call = facts("shop.refund", arguments={"amount": 101})
    assert "\n" not in policy.document
    assert again.digest == policy.digest == sha256(policy.document.encode()).hexdigest()
    assert again.decide(call) == policy.decide(call)
    assert again.decide(call).decision == "pending"
    with pytest.raises(SetupError, match="not a policy set"):
        Policy.from_document('{"version": 2}')


def test_a_change_of_tools_is_followed_or_refused(shipped):
    raised = Catalog(tools=tuple(replace(tool, band="critical") for tool in CATALOG.tools))
    assert shipped.with_catalog(raised).decide(facts("tasks.discover")).rule_ids == ("band-critical",)
    assert shipped.with_catalog(raised).digest != shipped.digest
    with pytest.raises(SetupError, match=r"mine\.cedar:2.*no tool or group `shop\.refund`"):
        policy_with(forbid(OVER_100)).with_catalog(Catalog(tools=CATALOG.tools[:1]))


def test_a_bom_and_crlf_change_nothing(tmp_path):
    text = "// a; comment\n" + forbid('context.input has note && context.input.note == "a;b//"')
    clean = load_policy(write(tmp_path / "a", {"x.cedar": text}), CATALOG)
    saved = load_policy(write(tmp_path / "b", {"x.cedar": "\ufeff" + text.replace("\n", "\r\n")}), CATALOG)
    assert saved.digest == clean.digest
    assert (saved.rules[-1].file, saved.rules[-1].line) == ("x.cedar", 2)


def test_a_file_named_in_capitals_is_loaded(tmp_path):
    assert load_policy(write(tmp_path, {"RULES.CEDAR": forbid("true")}), CATALOG).rule("mine")


def test_only_an_override_replaces_a_shipped_file(tmp_path):
    absent = facts("experiments.save", present=False)
    assert load_policy(tmp_path / "missing", CATALOG).decide(absent).rule_ids == ("presence",)
    assert load_policy(write(tmp_path, {"writes.cedar": ""}), CATALOG).decide(absent).decision == "deny"
    assert (
        load_policy(write(tmp_path, {"overrides/writes.cedar": ""}), CATALOG).decide(absent).decision
        == "allow"
    )


def test_a_long_list_of_alternatives_works():
    policy = policy_with(
        forbid(" || ".join(f"context.input.runs == {n}" for n in range(200)), '== Action::"simulation.start"')
    )
    verdicts = [policy.decide(facts("simulation.start", arguments={"runs": runs})) for runs in (199, 200)]
    assert [(verdict.decision, verdict.errors) for verdict in verdicts] == [("deny", ()), ("allow", ())]


def test_a_rule_that_its_approval_does_not_lift_denies_and_troubles_nobody():
    """Loading refuses such a rule. The engine does not count on that."""
    policy = Policy(SHIPPED | {"mine.cedar": gate("true").replace("&& !", "|| !")}, ACTIONS)
    verdict = policy.decide(facts("shop.refund", approvals=["mine"]))
    assert (verdict.decision, verdict.errors) == ("deny", ())
