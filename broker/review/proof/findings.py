"""What the solver adds to `policy check`: rules that never or always apply, are covered, or can fail."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from broker.domain.errors import quoted
from broker.domain.tools import Catalog
from broker.policy.engine import Policy
from broker.policy.expressions import TRUE, Expr, may_fail, reads, simplify
from broker.policy.rules import OVERRIDES, Finding, SourceRule
from broker.policy.schema import RELEASE
from broker.review.proof.calls import SymbolicCall
from broker.review.proof.items import Items
from broker.review.proof.problem import Problem
from broker.review.proof.solver import Solver
from broker.review.proof.terms import Term, all_of, any_of, negated
from broker.review.proof.translation import Outcome
from broker.review.proof.values import Untranslatable
from broker.review.proof.verdicts import Judge, approval_test, only_tool, residues


class _Undecided(Exception):
    pass


class _Scene(NamedTuple):
    """One tool's calls, or its releases, and the rules that bear on them."""

    tool: str
    problem: Problem
    outcomes: dict[SourceRule, Outcome]
    unconditional: set[SourceRule]


class Analysis:
    def __init__(self, policy: Policy, catalog: Catalog, solver: Solver) -> None:
        self._policy, self._solver = policy, solver
        self._scene = lru_cache(maxsize=1024)(self._make_scene)
        self._places, self._situation = lru_cache(1)(self._find_places), lru_cache(None)(policy.situation)
        self._tools = {tool.id: tool for tool in catalog.tools}
        self._covered: set[SourceRule] = set()
        self._own = [rule for rule in policy.rules if not rule.shipped]
        self._shipped = {r: {*reads(r.condition)} for r in policy.rules if r.shipped and r.effect == "forbid"}

    def can_apply(self, rule: SourceRule) -> bool | None:
        """None if the solver cannot say."""
        try:
            return self._first(rule, lambda scene: scene.outcomes[rule].applies) is not None
        except (_Undecided, Untranslatable):
            return None

    def notes(self, rule: SourceRule) -> Iterator[Finding]:
        try:
            yield from self._notes(rule)
        except (_Undecided, Untranslatable) as error:
            yield rule.finding("note", f"what it does is unproved: {error}", "split it, or simplify it")

    def _notes(self, rule: SourceRule) -> Iterator[Finding]:
        if may_fail(rule.condition) and (
            scene := self._first(rule, lambda scene: scene.outcomes[rule].fails)
        ):
            message = f"it can fail on {quoted(scene.tool)}, as by overflow, and an error denies"
            yield rule.finding("note", message, "test a number's size before computing with it", "when")
        elif not self._first(rule, lambda scene: scene.outcomes[rule].applies):
            hint = "no call that the gate can be given meets its scope and all of its conditions at once"
            yield rule.finding("note", "it can never apply", hint)
        elif rule.effect == "forbid":
            yield from self._always(rule)
            yield from self._redundant(rule) if not rule.file.startswith(OVERRIDES) else ()

    def _always(self, rule: SourceRule) -> Iterator[Finding]:
        sometimes_not = self._first(rule, lambda scene: negated(scene.outcomes[rule].applies))
        if not sometimes_not and any(rule not in scene.unconditional for scene in self._scenes(rule)):
            hint = "if that is meant, leave the condition out"
            yield rule.finding("note", "it always applies: every call in its scope meets its condition", hint)

    def _redundant(self, rule: SourceRule) -> Iterator[Finding]:
        def escapes(scene: _Scene, others: list[SourceRule]) -> Term:
            stopped = (scene.outcomes[other].applies for other in others if other in scene.outcomes)
            return all_of(scene.outcomes[rule].applies, negated(any_of(*stopped)))

        def rivals(scene: _Scene) -> list[SourceRule]:
            # Of two rules that cover each other, one must stay.
            return [
                r for r in scene.outcomes if r is not rule and r not in self._covered and _outdoes(r, rule)
            ]

        if not all(map(rivals, self._scenes(rule))) or self._first(rule, lambda s: escapes(s, rivals(s))):
            return
        needed = list(dict.fromkeys(other for scene in self._scenes(rule) for other in rivals(scene)))
        for other in needed[::-1]:
            fewer = [each for each in needed if each is not other]
            if not self._first(rule, lambda scene: escapes(scene, fewer)):  # noqa: B023
                needed = fewer
        self._covered.add(rule)
        named = ", ".join(quoted(other.id) for other in needed)
        yield rule.finding("note", f"it is covered by {named}", "removing it would change no decision")

    def _first(self, rule: SourceRule, goal: Callable[[_Scene], Term]) -> _Scene | None:
        """The first of the rule's scenes in which the goal can be met."""
        for scene in self._scenes(rule):
            if (answer := self._solver.ask(scene.problem, goal(scene))).status == "unknown":
                raise _Undecided(answer.reason)
            if answer.status == "possible":
                return scene
        return None

    def _scenes(self, rule: SourceRule) -> Iterator[_Scene]:
        return (self._scene(*place) for place in self._places(rule))

    def _find_places(self, rule: SourceRule) -> list[tuple[str, str]]:
        is_named = rule.scope is not None and rule.scope <= self._tools.keys()
        tools = sorted(rule.scope or ()) if is_named else list(self._tools)
        if only := only_tool(rule):
            tools = [only] if only in tools else []
        actions = ("call",) if rule.label or is_named else ("call", RELEASE)
        places = ((action, tool) for action in actions for tool in tools)
        return [place for place in places if residues([rule], self._situation(*place))]

    def _make_scene(self, action: str, name: str) -> _Scene:
        call = SymbolicCall(self._tools[name], action)
        items = Items(call)
        judge = Judge(call, items, self._policy)
        own = [
            each for each in residues(self._own, judge.situation) if not (each[0].label and call.is_release)
        ]
        read = {path for _, condition in own for path in reads(condition)}
        # A shipped rule can only cover one that reads what it does.
        near = [rule for rule, paths in self._shipped.items() if not read.isdisjoint(paths)]
        left = [each for each in residues(near, judge.situation) if not read.isdisjoint(reads(each[1]))]
        heeded = {rule: _unapproved(rule, condition) for rule, condition in left + own}
        outcomes = {rule: judge.outcome(rule, condition) for rule, condition in heeded.items()}
        items.relate_parts()
        return _Scene(name, call.problem(), outcomes, {rule for rule in heeded if heeded[rule] == TRUE})


def _unapproved(rule: SourceRule, condition: Expr) -> Expr:
    test = approval_test(rule)
    return simplify(condition, lambda expr: False if expr == test else None) if rule.approver else condition


def _outdoes(other: SourceRule, rule: SourceRule) -> bool:
    """Whether `other` does at least as much as `rule`, where both apply."""
    if other.effect != "forbid" or other.shadow or rule.shadow:
        return False
    if other.approver:
        return (other.approver, other.quorum) == (rule.approver, rule.quorum)
    return not other.masks or bool(rule.masks and set(rule.masks) <= set(other.masks))
