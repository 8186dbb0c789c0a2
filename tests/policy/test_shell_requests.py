from msgspec.structs import replace

from broker.domain.facts import Command, NamedFile
from broker.policy.engine import Policy
from broker.policy.plain import Plain
from tests.policy.helpers import ACTIONS, SHIPPED, facts, forbid

GIT, LS = Command("git", ("push",), "git push", True, False), Command("ls", (), "ls", False, False)
CALL = facts("files.read", arguments={"path": "/a"})


def policy(condition, *evaluator):
    return Policy(SHIPPED | {"a.cedar": forbid(condition, '== Action::"files.read"')}, ACTIONS, *evaluator)


def test_a_command_reads_the_same_in_a_slice_as_in_the_rule_as_written():
    whole = '{program: "git", arguments: ["push"], line: "git push", literal: true, alone: false}'
    tests = ['context.command.arguments.contains("push")', f"context.command == {whole}"]
    tests += [f"[{whole}].contains(context.command)", "context has command.line && context.command.literal"]
    for test in tests:
        for evaluator in ((), (Plain,)):
            rules = policy(f"context has command && {test}", *evaluator)
            verdicts = [rules.decide(replace(CALL, commands=given)) for given in ((LS, GIT), (LS,), ())]
            assert [(verdict.rule_ids, verdict.errors) for verdict in verdicts] == [
                (("mine",), ()),
                ((), ()),
                ((), ()),
            ]


def test_a_line_past_the_bound_on_combinations_is_denied():
    files = tuple(NamedFile(f"/{number}", False, 0) for number in range(1000))
    verdict = policy("false").decide(replace(CALL, commands=(GIT, LS, LS), files=files))
    assert verdict.decision == "deny"
    assert "combinations" in verdict.errors[0]
