"""The translation against real Cedar, in both directions, and the search for texts against brute force."""

from collections import Counter
from contextlib import closing
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from random import Random

import pytest

from broker.policy.engine import Policy, load_errors, read_rule_set
from broker.policy.plain import Plain
from broker.policy.request import requests
from broker.policy.rules import parse_files
from broker.review.explain import imagined_facts
from broker.review.proof import translation, values
from broker.review.proof.calls import SymbolicCall
from broker.review.proof.examples import Writer
from broker.review.proof.items import Items
from broker.review.proof.patterns import AtLeast, MadeOf, find_text, glob
from broker.review.proof.solver import Solver
from broker.review.proof.terms import all_of, any_of, negated, same, truth
from broker.review.proof.verdicts import Judge
from tests.policy.helpers import forbid
from tests.review.proof import generator
from tests.review.proof.generator import ACTIONS, CATALOG, FORMS, PROBE, SCOPE, expression

SEED = 17
BATCH = 30


@pytest.fixture(scope="module")
def solver():
    with closing(Solver()) as started:
        yield started


def policy_of(conditions):
    """Of those that Cedar validates."""
    texts = {f"{n}.cedar": forbid(condition, SCOPE, f"r{n}") for n, condition in enumerate(conditions)}
    invalid = {error.file for error in load_errors(read_rule_set(texts, ACTIONS), ACTIONS)}
    assert len(invalid) <= len(texts) // 5
    return Policy({name: text for name, text in texts.items() if name not in invalid}, ACTIONS)


class Cedar:
    def __init__(self, policy):
        self.policy, self.plain = policy, Plain(policy.rules, ACTIONS, {})

    def outcomes(self, table):
        facts = imagined_facts(table, CATALOG)
        (request,) = requests(facts, self.policy.arguments(facts))
        said = self.plain.ask(request).diagnostics
        return {rule.id: (rule.id in said.reason, rule.id in said.failed()) for rule in self.policy.rules}


def translated(policy):
    call = SymbolicCall(PROBE, "call")
    items = Items(call)
    judge = Judge(call, items, policy)
    return call, items, judge, {rule.id: judge.outcome(rule, rule.condition) for rule in policy.rules}


def disagreements(solver, conditions, calls, seen=None):
    """From Cedar to the solver: with a call's facts fixed, it must find Cedar's answers, and no others."""
    cedar = Cedar(policy := policy_of(conditions))
    call, _, judge, outcomes = translated(policy)
    pins = [judge.outcome(rule, rule.condition).applies for rule in (pinned(pin) for _, pin in calls)]
    problem = call.problem()
    for (table, _), pin in zip(calls, pins, strict=True):
        expected = cedar.outcomes(table)
        (Counter() if seen is None else seen).update(expected.values())
        wrong = {
            name: negated(all_of(*map(same, outcomes[name], map(truth, expected[name])))) for name in expected
        }
        assert solver.ask(problem, pin).status == "possible", f"a real call is ruled out: {table}"
        if solver.ask(problem, all_of(pin, any_of(*wrong.values()))).status != "impossible":
            name = next(n for n in wrong if solver.ask(problem, all_of(pin, wrong[n])).status != "impossible")
            yield policy.rule(name).source, table, expected[name]


@cache
def pinned(pin):
    (rule,), _ = parse_files({"pin": forbid(pin, "")})
    return rule


def corpus(seed, calls):
    """Every form once at the top, so that no operator is left to chance."""
    random = Random(seed)
    conditions = [expression(random, form=form) for form in FORMS["bool"]]
    for kind in ("long", "time", "span", "text"):
        conditions += [expression(random, form=f"({form} == <{kind}>)") for form in FORMS[kind]]
    return conditions, [generator.call(random) for _ in range(calls)]


def test_the_solver_decides_each_call_as_cedar_does(solver):
    conditions, calls = corpus(SEED, 8)
    seen = Counter()
    for start in range(0, len(conditions), BATCH):
        assert next(disagreements(solver, conditions[start : start + BATCH], calls, seen), None) is None
    assert min(seen[each] for each in [(True, False), (False, False), (False, True)]) > 30


def examples_that_cedar_refutes(solver, conditions, seen):
    """From the solver to Cedar. Its examples lie at the very edge of a condition."""
    for rule in policy_of(conditions).rules:
        cedar = Cedar(policy := Policy({"one.cedar": rule.source}, ACTIONS))
        call, items, _, outcomes = translated(policy)
        statable, problem = all_of(*call.statable), call.problem()
        for wanted in [(True, False), (False, False), (False, True)]:
            goal = all_of(statable, *map(same, outcomes[rule.id], map(truth, wanted)))
            answer = solver.ask(problem, goal, example=True)
            seen[wanted, answer.status] += 1
            if answer.status == "possible":
                example = Writer(call, items, answer).example()
                if cedar.outcomes(example)[rule.id] != wanted:
                    yield rule.source, example, wanted


def test_cedar_decides_each_example_as_the_solver_does(solver):
    seen = Counter()
    assert list(examples_that_cedar_refutes(solver, corpus(SEED + 1, 0)[0][::4], seen)) == []
    assert min(seen[each, "possible"] for each in [(True, False), (False, False), (False, True)]) >= 3


FAULTS = {
    "an edge": (translation.ORDERS, "greaterThan", ">=", "<decimal>.greaterThan(<decimal>)"),
    "no overflow": (translation, "LONG_MAX", 2**64, "(I.n + <long> > 0)"),
    "a sign": (translation._ARITHMETIC, "neg", ("{}", "Long", "Long"), "(-I.n > <long>)"),
    "a unit": (translation._IN_UNITS, "toHours", "m", "(context.now.toTime().toHours() > 30)"),
    "a range": (translation._RANGES, "isIpv6", ("0.0.0.0/0",), "<net>.isIpv6()"),
    "a subset": (translation, "subset", lambda a, b: values.subset(b, a), "I.tags.containsAll(<texts>)"),
    "a wildcard": (translation, "glob_of", lambda _: glob("a*"), '(I.s like "*a")'),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_noticed(solver, monkeypatch, name):
    holder, key, fault, form = FAULTS[name]
    (monkeypatch.setitem if isinstance(holder, dict) else monkeypatch.setattr)(holder, key, fault)
    random = Random(SEED)
    conditions = [expression(random, depth=1, form=form) for _ in range(8)]
    assert next(disagreements(solver, conditions, [generator.call(random) for _ in range(16)]), None)


def test_a_text_is_found_wherever_one_exists():
    random, found = Random(SEED), Counter()
    texts = ["".join(letters) for size in range(6) for letters in product("abx", repeat=size)]
    truths = {AtLeast(3): lambda text: len(text) >= 3, MadeOf("ab"): lambda text: set(text) <= {"a", "b"}}
    for written in ("".join(random.choices("ab**", k=random.randrange(5))) for _ in range(40)):
        truths[glob(written)] = lambda text, written=written: fnmatchcase(text, written)

    def meets(text, demands):
        return all(truths[pattern](text) == wanted for pattern, wanted in demands)

    for _ in range(300):
        demands = [(pattern, random.random() < 0.5) for pattern in random.sample(list(truths), 4)]
        answer = find_text(demands)
        found[type(answer)] += 1
        if isinstance(answer, str):
            assert meets(answer, demands)
        else:
            assert set(answer) <= set(demands)
            assert not any(meets(text, answer) for text in texts)
    assert min(found[str], found[list]) > 50
