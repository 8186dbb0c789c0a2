import subprocess
import sys
from contextlib import closing

import pytest

from broker.domain.errors import SetupError
from broker.host.catalog import load_catalog
from broker.policy.engine import Policy
from broker.policy.schema import actions_of
from broker.review.proof import solver as solving
from broker.review.proof.diff import diff
from broker.review.proof.files import read_guarantees
from broker.review.proof.guarantees import prove
from broker.review.proof.solver import Solver
from broker.review.proof.terms import Script
from broker.shipped import POLICIES
from broker.workspace import Workspace
from tests.policy.helpers import ACTIONS, CATALOG, SHIPPED, forbid, gate, policy_with

OVER = 'context.input.amount.greaterThan(decimal("500.0"))'
READ = '== Action::"files.read"'


def result_of(guarantee, files):
    (result,) = prove(
        Policy.validated(SHIPPED | files, ACTIONS), {"guarantees/a.cedar": guarantee}, CATALOG
    ).guarantees
    return result


class TestProving:
    pytestmark = pytest.mark.usefixtures("one_solver")

    def test_the_shipped_rules_keep_the_shipped_guarantees(self, tmp_path):
        (tmp_path / "broker.toml").write_text("[coding_agent]\n")
        catalog = load_catalog(Workspace(tmp_path))
        proof = prove(Policy.validated(SHIPPED, actions_of(catalog)), read_guarantees(POLICIES), catalog)
        assert [result.status for result in proof.guarantees] == ["proved"] * 3

    @pytest.mark.parametrize(
        ("file", "old", "new", "broken"),
        [
            ("lifetime", "context.now >=", "context.now >", "nothing-under-an-ended-grant"),
            ("limits", "calls + context.cost.tool_calls >", "calls >", "nothing-past-a-limit"),
            ("limits", "bytes + context.cost.transmission_bytes >", "bytes >", "nothing-past-a-limit"),
            ("limits", "runs + context.cost.simulation_runs >", "runs >", "nothing-past-a-limit"),
            ("transmission", "bytes > 0", "bytes > 1", "no-disclosure-without-consent"),
            (
                "transmission",
                "bytes > 0",
                'bytes > 0 && context.tool != "tasks.discover"',
                "no-disclosure-without-consent",
            ),
        ],
    )
    def test_a_guard_that_is_off_by_one_breaks_its_guarantee(self, file, old, new, broken):
        name = f"shipped/{file}.cedar"
        policy = Policy.validated(SHIPPED | {name: SHIPPED[name].replace(old, new)}, ACTIONS)
        failures = prove(policy, read_guarantees(POLICIES), CATALOG).failures
        assert [(result.id, result.status) for result in failures] == [(broken, "broken")]

    def test_an_approval_does_not_keep_a_never(self):
        example = result_of(forbid(OVER), {"a.cedar": gate(OVER)}).example
        assert example == {"tool": "shop.refund", "arguments": {"amount": 501}, "approvals": ["mine"]}
        unless_approved = forbid(f'{OVER} && !context.approvals.contains("mine")')
        assert result_of(unless_approved, {"a.cedar": gate(OVER)}).status == "proved"

    def test_a_bound_on_a_sum_bounds_each_call(self):
        tally = '[spent]\ntools = ["shop.refund"]\nsum = "input.amount"\n'
        rule = {"a.cedar": forbid(OVER.replace("input.amount", "tally.spent"))}
        assert result_of(forbid(OVER), rule | {"tallies.toml": tally}).status == "proved"
        assert (
            result_of(forbid(OVER), rule | {"tallies.toml": tally + 'counts = "succeeded"'}).status
            == "broken"
        )

    def test_a_rule_on_a_label_keeps_a_guarantee_on_what_earns_it(self):
        under = 'context has path && context.path like "/hr/*"'
        rules = forbid(under, READ, "hr", '@adds_label("hr")').replace("forbid", "permit")
        rules += forbid('context.labels.contains("hr")', READ)
        assert result_of(forbid(under, READ), {"a.cedar": rules}).status == "proved"
        assert result_of(forbid(under.replace("/hr/", "/hr"), READ), {"a.cedar": rules}).status == "broken"

    def test_a_shadow_rule_keeps_nothing(self):
        assert result_of(forbid(OVER), {"a.cedar": forbid(OVER, notes="@shadow")}).status == "broken"

    def test_a_guarantee_may_read_what_no_rule_does(self):
        result = result_of(forbid('context.found.contains("secret")'), {})
        assert (result.status, result.example["found"]) == ("broken", ["secret"])

    @pytest.mark.parametrize("text", [forbid(OVER).replace("forbid", "permit"), gate(OVER), forbid("1 +")])
    def test_a_guarantee_with_a_mistake_is_refused(self, text):
        with pytest.raises(SetupError, match=r"guarantees/a\.cedar:\d"):
            result_of(text, {})


def test_what_is_not_settled_in_time_is_unproved():
    before, after = policy_with(), policy_with(forbid(OVER))
    assert [each.reason for each in diff(before, after, CATALOG, within_s=0).unproved] == [
        "the solver ran out of time"
    ]
    (result,) = prove(after, {"guarantees/a.cedar": forbid(OVER)}, CATALOG, within_s=0).guarantees
    assert result.status == "unproved"


def test_a_hard_question_ends_at_its_limit_and_the_next_is_answered(monkeypatch):
    script = Script("tool")
    x, y, z = (script.declare("Int", "0") for _ in range(3))
    cubes = f"(and (> {x} 0) (> {y} 0) (= (+ (* {x} {x} {x}) (* {y} {y} {y})) (* {z} {z} {z})))"
    with closing(Solver()) as solver:
        with monkeypatch.context() as patch:
            patch.setattr(solving, "QUERY_S", 0.2)
            assert solver.ask(script.problem(), cubes).status == "unknown"
        assert solver.ask(script.problem(), f"(> {x} 0)").status == "possible"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_a_solver_that_runs_out_of_memory_proves_nothing():
    with closing(Solver(memory_bytes=2**20)) as solver:
        answer = solver.ask(Script("tool").problem(), "true" + " " * 2**24)
    assert (answer.status, answer.reason) == ("unknown", "the solver ran out of memory, or failed")


def test_the_solver_is_never_loaded_by_whoever_asks_it():
    program = "import sys, broker.host.host, broker.review.proof.files\n"
    program += "assert 'broker.review.proof.solver' not in sys.modules\n"
    program += "import broker.review.proof.diff, broker.review.check\nassert 'cvc5' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
