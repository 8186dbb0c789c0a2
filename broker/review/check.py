"""`policy check`: all that stops a set from loading, and what loads but is not what its author meant."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from broker.domain.errors import nearest, quoted
from broker.domain.tools import Catalog
from broker.policy.engine import Policy, load_errors, read_rule_set
from broker.policy.expressions import Expr, Situation, joined, reads, simplify
from broker.policy.rules import (
    OVERRIDES,
    SHIPPED,
    Finding,
    InvalidPolicy,
    SourceRule,
    files_in,
    read_files,
)
from broker.policy.schema import PLACEHOLDER, RELEASE, RESOURCE_TYPES, actions_of
from broker.policy.validation import Vocabulary
from broker.review.advice import advice_on, advice_on_tallies, unread_files
from broker.review.literals import Literals, Mistake, idle_wildcards, known_names
from broker.review.proof.contradictions import FaceValue
from broker.review.proof.files import read_guarantees
from broker.review.proof.findings import Analysis
from broker.review.proof.guarantees import parse_guarantees
from broker.review.proof.solver import Solver
from broker.review.testing import TESTS, guards_of, replaced_guards, run_file
from broker.shipped import POLICIES

_STRICTNESS = {"allow": 0, "pending": 1, "deny": 2}
_BYTES = ("context", "cost", "transmission_bytes")
_COST: Expr = {".": {"left": {"Var": "context"}, "attr": "cost"}}
_NO_BYTES: Expr = {"==": {"left": {".": {"left": _COST, "attr": _BYTES[-1]}}, "right": {"Value": 0}}}
"""True of every call: a result's size is known only at its release."""


class Review(Struct, frozen=True):
    rules: int
    findings: list[Finding]


def check(folder: Path | None, catalog: Catalog) -> Review:
    try:
        files, guarantees = read_files(folder), read_guarantees(folder) if folder else {}
    except InvalidPolicy as error:
        return Review(0, error.findings)
    actions = actions_of(catalog)
    given = read_rule_set(files, actions)
    rules, errors = given.rules, load_errors(given, actions)
    findings = [*errors]
    if folder and folder.resolve() != POLICIES.resolve():
        findings += unread_files(folder)
    faulty = {(error.file, error.rule) for error in errors}
    vocabulary = given.vocabulary(actions)
    policy = None if errors else Policy(files, actions)
    unread_table = any(error.file.endswith(".toml") for error in errors)  # The rules are then not validated.
    with closing(Solver()) as solver:
        analysis = Analysis(policy, catalog, solver) if policy else None
        linter = _Linter(rules, catalog, vocabulary, solver, analysis)
        for rule in () if unread_table else rules:
            if rule.id and not rule.shipped and (rule.file, rule.id) not in faulty:
                advice = list(advice_on(rule, rules, catalog, vocabulary))
                findings += [*linter.lint(rule, is_blamed=any(f.severity != "note" for f in advice)), *advice]
        if policy and guarantees:
            stated, mistakes = parse_guarantees(guarantees, policy)
            findings += mistakes or [note for each in stated for note in linter.vacuous(each)]
    if policy:
        findings += [*_replaced_guards(policy, catalog), *advice_on_tallies(policy)]
    return Review(len(rules), sorted(findings, key=lambda finding: (finding.file, finding.line)))


class _Linter:
    def __init__(
        self,
        rules: Sequence[SourceRule],
        catalog: Catalog,
        vocabulary: Vocabulary,
        solver: Solver,
        analysis: Analysis | None,
    ) -> None:
        """There is no `analysis` of a set that does not load."""
        self._catalog, self._solver, self._analysis = catalog, solver, analysis
        self._vocabulary = vocabulary
        self._tools = {tool.id: tool for tool in catalog.tools}
        self._with_paths = {tool.id for tool in catalog.tools if tool.paths or tool.commands}
        self._names = known_names(rules, catalog, vocabulary)

    def lint(self, rule: SourceRule, *, is_blamed: bool) -> Iterator[Finding]:
        approvers = ("owner", "user", *self._catalog.groups)
        if rule.approver and rule.approver not in approvers:
            hint = f"{nearest(rule.approver, approvers)} Until someone is in it, only the owner can approve"
            yield rule.finding(
                "fault", f"no person is in the group {quoted(rule.approver)}", hint, "approval"
            )
        if rule.effect == "permit" and not (rule.label or rule.file.startswith(OVERRIDES)):
            hint = "to make an exception, add an `unless` to the `forbid`"
            yield rule.finding(
                "warning", "a `permit` cannot lift a `forbid`, so it adds nothing", hint, "permit"
            )
        if rule.scope is None and not rule.label:
            message = "`action` is unscoped, so the rule also applies when a result is released"
            if rule.approver:
                message += ", where no approval can lift it"
            hint = 'write `action in Action::"call"`, or `action in [Action::"call", Action::"release"]`'
            yield rule.finding("warning", message, hint, "action")
        unknown = self._literals(rule).mistakes(rule.condition)
        surely_applies = not unknown and self._analysis and self._analysis.can_apply(rule)
        if not (surely_applies or self._can_apply(rule)):
            yield self._never(rule, unknown)
            return
        if self._analysis and not (unknown or is_blamed or self._awaits_tools(rule)):
            yield from self._analysis.notes(rule)
        for message, hint, name in unknown or idle_wildcards(rule.condition):
            yield rule.finding("warning", message, hint, name)
        if rule.scope and all(self._vocabulary.members[name] == [PLACEHOLDER] for name in rule.scope):
            message = f"no tool is in {quoted(min(rule.scope))} yet, so the rule applies to nothing"
            yield rule.finding("warning", message, "the owner sets bands and labels in broker.toml", "action")

    def vacuous(self, guarantee: SourceRule) -> Iterator[Finding]:
        """One that can never apply is proved under any rules."""
        if not self._can_apply(guarantee):
            never = self._never(guarantee, self._literals(guarantee).mistakes(guarantee.condition))
            yield replace(never, severity="note")

    def _never(self, rule: SourceRule, unknown: list[Mistake]) -> Finding:
        if unknown:
            message, hint, name = unknown[0]
            return rule.finding("fault", f"it can never apply: {message}", hint, name)
        for situation, condition in self._remainders(rule, any_tool_has_paths=False):
            face = FaceValue(condition, self._solver)
            if face.is_possible() and not self._fits_schema(face, situation):
                hint = f"the schema of {quoted(situation.action)} has " + "; ".join(face.limits.values())
                message = "it can never apply: no valid arguments meet its conditions"
                return rule.finding("fault", message, hint, next(iter(face.limits), ""))
        if self._can_apply(rule, any_tool_has_paths=True):
            # A rule on a group may be waiting for its tools; one that names its tools has missed them.
            message, hint = "no tool in its scope declares `paths`", "the owner declares them in broker.toml"
            if rule.scope and rule.scope <= self._vocabulary.actions.keys():
                return rule.finding("fault", f"it can never apply: {message}", hint, "path")
            return rule.finding("warning", f"it applies to nothing yet: {message}", hint, "path")
        hint = "no request meets its scope and all of its conditions at once"
        if _BYTES in reads(rule.condition) and RELEASE not in (rule.scope or (RELEASE,)):
            hint = 'a call costs no bytes: test the size of its result on `action == Action::"release"`'
        return rule.finding("fault", "it can never apply", hint)

    def _can_apply(self, rule: SourceRule, *, any_tool_has_paths: bool = False) -> bool:
        remainders = self._remainders(rule, any_tool_has_paths)
        return any(self._fits_schema(FaceValue(left, self._solver), each) for each, left in remainders)

    def _fits_schema(self, face: FaceValue, situation: Situation) -> bool:
        tool = self._tools.get(situation.action)
        return face.is_possible(tool, self._vocabulary.actions[tool.id].input if tool else None)

    def _awaits_tools(self, rule: SourceRule) -> bool:
        """A rule that names an empty group is waiting for tools, of which nothing is known yet."""
        return any(self._vocabulary.members.get(name) == [PLACEHOLDER] for name in rule.actions)

    def _remainders(self, rule: SourceRule, any_tool_has_paths: bool) -> Iterator[tuple[Situation, Expr]]:
        condition = simplify(rule.condition, self._literals(rule).oracle, keep_errors=False)
        for situation in self._situations(rule, any_tool_has_paths):
            left = simplify(condition, situation.oracle, keep_errors=False)
            yield situation, left if situation.action == RELEASE else joined("&&", [_NO_BYTES, left])

    def _literals(self, rule: SourceRule) -> Literals:
        """An argument counts as a path only if it is one for every tool of the rule's scope that has it."""
        declared: dict[str, bool] = {}
        for tool in filter(None, map(self._tools.get, self._vocabulary.covered(rule))):
            for name in self._vocabulary.actions[tool.id].input.fields:
                declared[name] = declared.get(name, True) and name in tool.paths
        arguments = (("context", "input", name) for name in declared if declared[name])
        return Literals(self._names, {("context", "path"), *arguments})

    def _situations(self, rule: SourceRule, any_tool_has_paths: bool) -> Iterator[Situation]:
        actions = self._vocabulary.actions
        for resource_type in RESOURCE_TYPES:
            for tool in self._vocabulary.covered(rule):
                if tool != PLACEHOLDER:
                    has_path = None if any_tool_has_paths or tool in self._with_paths else False
                    yield Situation(tool, actions[tool].groups, tool, resource_type, has_path)
            if self._awaits_tools(rule):
                yield Situation(PLACEHOLDER, None, None, resource_type)
            if rule.scope is None or RELEASE in rule.scope:
                for spec in self._catalog.tools:
                    yield Situation(RELEASE, (), spec.id, resource_type, False)


def _replaced_guards(policy: Policy, catalog: Catalog) -> Iterator[Finding]:
    """A guard holds while every shipped test that it should stop is still stopped."""
    changed = [
        (guard, now)
        for guard in replaced_guards(policy)
        if (now := policy.rule(guard.id)) is None
        or (now.effect, now.condition, now.approver, now.shadow, now.masks, now.label)
        != (guard.effect, guard.condition, guard.approver, guard.shadow, guard.masks, guard.label)
    ]
    if not changed:
        return
    guards = guards_of(policy)
    lets_through: dict[str, str] = {}
    for path in files_in(POLICIES / TESTS, ".toml"):
        for outcome in run_file(guards, catalog, path, path.name):
            got, expected = outcome.verdict and outcome.verdict.decision, outcome.expected
            if got and expected and _STRICTNESS[got] < _STRICTNESS[expected]:
                for name in outcome.expected_rules:
                    lets_through.setdefault(name, f"the shipped test “{outcome.name}” now gets {got}")
    for guard, now in changed:
        override = OVERRIDES + guard.file.removeprefix(SHIPPED)
        file, line = (now.file, now.line) if now else (override, 1)
        if guard.id in lets_through:
            message = f"the shipped guard `{guard.id}` NO LONGER HOLDS: {lets_through[guard.id]}"
            yield Finding("alarm", file, line, message, f"remove {override} to have it back", guard.id)
        else:
            message = f"the shipped rule `{guard.id}` is {'rewritten' if now else 'gone'}"
            hint = (
                "no shipped test gets through, but tests do not cover every call, and upgrades skip this file"
            )
            yield Finding("warning", file, line, message, hint, guard.id)
