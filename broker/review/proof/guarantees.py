"""`policy prove`: guarantees are `forbid`s that are never in force, and say what the rules never allow."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import cached_property
from typing import Literal

from msgspec import Struct

from broker.domain.errors import quoted
from broker.domain.tools import Catalog, ToolSpec
from broker.policy.engine import Policy, read_rule_set
from broker.policy.expressions import reads
from broker.policy.rules import PATTERNS, TALLIES, Finding, InvalidPolicy, SourceRule, parse_files
from broker.policy.schema import RELEASE
from broker.policy.validation import validate
from broker.review.proof.calls import SymbolicCall
from broker.review.proof.examples import Example, Writer
from broker.review.proof.items import Items
from broker.review.proof.solver import TOTAL_S, Solver
from broker.review.proof.terms import all_of, any_of
from broker.review.proof.trials import NO_EXAMPLE, as_written, caveat, trials
from broker.review.proof.values import Untranslatable
from broker.review.proof.verdicts import Judge, residues

_ONLY_FOR_RULES = ("approval", "quorum", "shadow", "masks", "adds_label")
_PERMIT = '@id("(permit)") permit (principal, action, resource);'


class Result(Struct, frozen=True, omit_defaults=True):
    id: str
    file: str
    line: int
    status: Literal["proved", "broken", "unproved"]
    tool: str | None = None
    example: Example | None = None
    """A call or a release that the rules allow, and the guarantee forbids."""
    reason: str | None = None
    caveat: str | None = None


class Proof(Struct, frozen=True):
    guarantees: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.guarantees if result.status != "proved"]


def parse_guarantees(files: Mapping[str, str], policy: Policy) -> tuple[list[SourceRule], list[Finding]]:
    guarantees, errors = parse_files(files)
    for each in guarantees:
        if each.effect != "forbid":
            errors.append(each.finding("error", "a guarantee is a `forbid`", "say what is never allowed"))
        for name in (name for name in _ONLY_FOR_RULES if name in each.annotations):
            hint = "a guarantee is never in force; to speak of approvals, test `context.approvals`"
            errors.append(each.finding("error", f"`@{name}` means nothing in a guarantee", hint, name))
    if not errors:
        vocabulary = read_rule_set(policy.files, policy.actions).vocabulary(policy.actions)
        errors = [each for each in validate(guarantees, vocabulary, policy.files) if each.file in files]
    return guarantees, errors


def prove(policy: Policy, files: Mapping[str, str], catalog: Catalog, *, within_s: float = TOTAL_S) -> Proof:
    """`files` are the guarantees, from `read_guarantees`. Raises InvalidPolicy if one has a mistake."""
    guarantees, errors = parse_guarantees(files, policy)
    if errors:
        raise InvalidPolicy(errors)
    with closing(Solver(within_s)) as solver:
        prover = _Prover(policy, catalog, solver)
        return Proof([prover.result(guarantee) for guarantee in guarantees])


def require_proved(policy: Policy, files: Mapping[str, str], catalog: Catalog) -> None:
    """Raises InvalidPolicy."""
    findings = []
    for result in prove(policy, files, catalog).failures:
        what = f"is broken by a call of {quoted(result.tool)}"
        if result.status == "unproved":
            what = f"is not proved for {quoted(result.tool)}: {result.reason}"
        message = f"the guarantee {quoted(result.id)} {what}"
        hint = "`broker policy prove` says more; add a rule that keeps the guarantee, or change the guarantee"
        findings.append(Finding("error", result.file, result.line, message, hint, result.id))
    if findings:
        raise InvalidPolicy(findings[:1])


class _Prover:
    def __init__(self, policy: Policy, catalog: Catalog, solver: Solver) -> None:
        self._policy, self._solver = policy, solver
        self._tools = sorted(catalog.tools, key=lambda tool: tool.id)

    @cached_property
    def _twin(self) -> Policy:
        return as_written(self._policy)

    def result(self, guarantee: SourceRule) -> Result:
        """The first call that breaks it, or else the first doubt."""
        doubt = None
        for failure in self._failures(guarantee):
            if failure.status == "broken":
                return failure
            doubt = doubt or failure
        return doubt or Result(guarantee.id, guarantee.file, guarantee.line, "proved")

    def _failures(self, guarantee: SourceRule) -> Iterator[Result]:
        # Fewer forbids allow more. These few mostly suffice, and are alike for most tools.
        read = set(reads(guarantee.condition)) - {("action",)}
        general = [
            rule
            for rule in self._policy.rules
            if rule.effect == "permit" or ("/" in rule.file and not read.isdisjoint(reads(rule.condition)))
        ]
        for action in ("call", RELEASE):
            for tool in self._tools:
                try:
                    found = self._example(guarantee, general, tool, action)
                except Untranslatable as error:
                    found = str(error)
                place = (guarantee.id, guarantee.file, guarantee.line)
                if isinstance(found, str):
                    yield Result(*place, "unproved", tool.id, reason=found)
                elif found:
                    yield Result(*place, "broken", tool.id, found, caveat=caveat(found, tool))

    def _example(
        self, guarantee: SourceRule, general: list[SourceRule], tool: ToolSpec, action: str
    ) -> Example | str | None:
        """What breaks it, or why nothing is known, or None if it holds."""
        for _, condition in residues([guarantee], self._policy.situation(action, tool.id)):
            for rules in (general, self._policy.rules):
                call = SymbolicCall(tool, action)
                items = Items(call)
                judge = Judge(call, items, self._policy)
                # A guarantee that ends in an error would deny, as a rule does.
                goal = all_of(judge.allows(rules), any_of(*judge.outcome(guarantee, condition)))
                items.relate_parts()
                statable, problem = call.script.shared(all_of(*call.statable)), call.problem()
                if (answer := self._solver.ask(problem, goal)).status == "impossible":
                    return None
            if answer.status == "possible":
                answer = self._solver.ask(problem, all_of(goal, statable), example=True)
            if answer.status == "possible":
                for trial in trials(Writer(call, items, answer), tool, [self._twin, self._alone(guarantee)]):
                    by_rules, by_guarantee = (each.verdict for each in trial.outcomes)
                    is_forbidden = guarantee.id in by_guarantee.rule_ids or by_guarantee.errors
                    if by_rules.decision == "allow" and not trial.outcomes[0].masked and is_forbidden:
                        return trial.example
            return answer.reason or NO_EXAMPLE
        return None

    def _alone(self, guarantee: SourceRule) -> Policy:
        """The guarantee in force, with nothing else but what gives it its facts."""
        policy = self._policy
        sources = [_PERMIT, *(rule.source for rule in policy.rules if rule.label), guarantee.source]
        tables = {name: text for name, text in policy.files.items() if name in (TALLIES, PATTERNS)}
        return as_written(Policy(tables | {guarantee.file: "\n".join(sources)}, policy.actions))
