"""`policy diff`: what a change of rules does, to every possible call."""

from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct, json

from broker.domain.errors import quoted
from broker.domain.facts import Decision
from broker.domain.tools import Catalog, ToolSpec
from broker.policy.engine import Policy
from broker.policy.expressions import reads
from broker.policy.rules import SourceRule
from broker.policy.schema import RELEASE
from broker.policy.tallies import covers
from broker.review.proof.calls import SymbolicCall
from broker.review.proof.examples import Example, Writer
from broker.review.proof.items import Items
from broker.review.proof.solver import TOTAL_S, Solver
from broker.review.proof.terms import FALSE, Term, all_of, any_of, negated, same
from broker.review.proof.trials import NO_EXAMPLE, Trial, as_written, caveat, trials
from broker.review.proof.values import Untranslatable
from broker.review.proof.verdicts import Judge, SymbolicVerdict, residues
from broker.review.rehearsal import Rehearsal

Kind = Literal["allowed", "denied", "gated"]

_KINDS: dict[Decision, Kind] = {"allow": "allowed", "deny": "denied", "pending": "gated"}
_ALLOWED, _HELD, _DENIED = range(3)


class Change(Struct, frozen=True, omit_defaults=True):
    tool: str
    action: str
    before: Decision
    after: Decision
    example: Example
    kind: Kind
    """Masking more of a result counts as `denied`, and masking less as `allowed`."""
    rules_before: tuple[str, ...]
    rules_after: tuple[str, ...]
    terms_before: tuple[str, ...] = ()
    terms_after: tuple[str, ...] = ()
    """Who must approve, what is masked, or the error that denies."""
    caveat: str | None = None


class Unproved(Struct, frozen=True):
    tool: str
    reason: str


class Definition(Struct, frozen=True):
    kind: Literal["tally", "label", "pattern"]
    name: str
    change: Literal["added", "removed", "changed"]


class Diff(Struct, frozen=True):
    changes: list[Change]
    unproved: list[Unproved]
    definitions: list[Definition]
    unchanged: list[str]
    """The tools for which it is proved that no call and no release gets another decision."""

    def has(self, kind: str) -> bool:
        """Whether there is such a change, or may be."""
        return bool(self.unproved) or any(change.kind == kind for change in self.changes)


def diff(before: Policy, after: Policy, catalog: Catalog, *, within_s: float = TOTAL_S) -> Diff:
    """Both sets must be loaded against `catalog`. What is not settled in time is unproved."""
    changes, unproved, unchanged = [], [], []
    with closing(Solver(within_s)) as solver:
        comparison = _Comparison(before, after, solver)
        for tool in sorted(catalog.tools, key=lambda tool: tool.id):
            found = [each for action in ("call", RELEASE) for each in comparison.of(tool, action)]
            changes += [each for each in found if isinstance(each, Change)]
            unproved += [Unproved(tool.id, each) for each in found if isinstance(each, str)]
            unchanged += [] if found else [tool.id]
    return Diff(changes, list(dict.fromkeys(unproved)), comparison.definitions, unchanged)


class _Goal(NamedTuple):
    before: int
    after: int
    term: Term


def _meaning(rule: SourceRule) -> bytes:
    """All of a rule that can bear on a decision."""
    traits = (rule.effect, rule.approver, rule.quorum, rule.shadow, rule.label, rule.masks)
    return json.encode([rule.id if rule.approver else None, *traits, rule.condition])


def _definitions(policy: Policy) -> dict[tuple[Literal["tally", "label", "pattern"], str], object]:
    found: dict[tuple[Literal["tally", "label", "pattern"], str], object] = {}
    for name, tally in policy.tallies.items():
        found["tally", name] = tally.definition
    for label in dict.fromkeys(rule.label for rule in policy.rules if rule.label):
        found["label", label] = {_meaning(rule) for rule in policy.rules if rule.label == label}
    return found | {("pattern", name): source for name, source in policy.patterns.items()}


class _Comparison:
    def __init__(self, before: Policy, after: Policy, solver: Solver) -> None:
        self._policies, self._solver = (before, after), solver
        old, new = ({_meaning(rule): rule for rule in policy.rules} for policy in self._policies)
        self._changed = [rule for key, rule in (old | new).items() if (key in old) != (key in new)]
        self._passive = {
            rule
            for policy in self._policies
            for rule in policy.rules
            if (key := _meaning(rule)) in old and key in new and _only_denies(rule)
        }
        was, now = map(_definitions, self._policies)
        self.definitions = [
            Definition(*key, "added" if key not in was else "changed" if key in now else "removed")
            for key in was | now
            if was.get(key) != now.get(key)
        ]

    @cached_property
    def _twins(self) -> list[Policy]:
        return [as_written(policy) for policy in self._policies]

    def _named(self, kind: str, *changes: str) -> set[str]:
        return {each.name for each in self.definitions if each.kind == kind and each.change in changes}

    def of(self, tool: ToolSpec, action: str) -> Iterator[Change | str]:
        """The changes, and the reasons for which there may be others."""
        yield from (doubts := list(self._redefinitions(tool, action)))
        if self._may_differ(tool, action):
            try:
                yield from (
                    self._compare(tool, action) if self._solver.left_s > 0 else ["the solver ran out of time"]
                )
            except Untranslatable as error:
                yield from [] if doubts else [str(error)]

    def _redefinitions(self, tool: ToolSpec, action: str) -> Iterator[str]:
        """The same rule on a fact that now means something else."""
        tallies, patterns = self._named("tally", "changed"), self._named("pattern", "changed")
        for needs in (policy.needs(action, tool.id) for policy in self._policies if tallies or patterns):
            for name in sorted(tallies & needs.tallies):
                yield f"its rules read the tally {quoted(name)}, whose definition changed"
            for name in sorted(patterns) if needs.scan else ():
                yield f"it is scanned for the pattern {quoted(name)}, whose definition changed"

    def _may_differ(self, tool: ToolSpec, action: str) -> bool:
        """If not, the tool needs no solver."""
        policy = self._policies[0]
        situation, call = policy.situation(action, tool.id), policy.situation("call", tool.id)
        if residues([rule for rule in self._changed if not rule.label], situation):
            return True
        if residues([rule for rule in self._changed if rule.label], call):
            return True
        if any(rule.scans and rule.covers(situation) for rule in self._changed):
            return True
        labels = (
            {rule.label for each in self._policies for rule in each.rules if rule.label}
            if self.definitions
            else ()
        )
        names = self._named("tally", "added", "removed", "changed")
        return any(
            (self._named("pattern", "added", "removed") and each.needs(action, tool.id).scan)
            or any(
                covers(tally.tools + tally.reset_by, tool.id, call.groups or (), labels)
                or name in each.needs(action, tool.id).tallies
                for name in names
                if (tally := each.tallies.get(name))
            )
            for each in self._policies
        )

    def _compare(self, tool: ToolSpec, action: str) -> list[Change | str]:
        """An unchanged rule that only denies can hide a change and make none, so it waits until needed."""
        situation = self._policies[0].situation(action, tool.id)
        rules = [[rule for rule in policy.rules if rule.covers(situation)] for policy in self._policies]
        waiting = {rule.id for rule in rules[0] if rule in self._passive}
        while True:
            heeded = [
                [rule for rule in each if not (rule.id in waiting and rule in self._passive)]
                for each in rules
            ]
            found, applied = self._search(tool, action, heeded, waiting)
            if not waiting or all(isinstance(each, Change) for each in found):
                return found
            waiting = waiting - applied if waiting & applied else set()

    def _search(
        self, tool: ToolSpec, action: str, rules: list[list[SourceRule]], waiting: set[str]
    ) -> tuple[list[Change | str], set[str]]:
        """Also returns the rules that stood in an example's way."""
        call, ask = SymbolicCall(tool, action), self._solver.ask
        items = Items(call)
        judges = [Judge(call, items, policy, self._named("tally", "changed")) for policy in self._policies]
        old, new = (judge.verdict(own) for judge, own in zip(judges, rules, strict=True))
        relabelled = {} if call.is_release else _relabelled(*judges)
        items.relate_parts()
        faults = [term for judge in judges for term in judge.faults.values()]
        statable, problem = call.script.shared(all_of(*call.statable)), call.problem()
        reasons = [
            f"other calls of it get the label {quoted(label)}, which later calls' rules can read"
            for label, term in relabelled.items()
            if ask(problem, term).status != "impossible"
        ]
        shown: dict[tuple[Decision, Decision, Kind], Change] = {}
        doubts: list[tuple[_Goal, str]] = []
        for goal in [] if old == new else _goals(old, new):
            # What the rules do to a sound call says more than that a tally refuses a negative sum.
            answer = ask(problem, all_of(goal.term, statable, *map(negated, faults)), example=True)
            if faults and answer.status != "possible":
                answer = ask(problem, all_of(goal.term, statable), example=True)
            tried, is_possible = None, answer.status == "possible"
            for tried in trials(Writer(call, items, answer), tool, self._twins) if is_possible else ():
                if _meets(tried, goal):
                    change = _change(tool, action, tried)
                    shown.setdefault((change.before, change.after, change.kind), change)
                    break
            else:
                if tried and waiting:
                    return [NO_EXAMPLE], {name for each in tried.outcomes for name in each.verdict.rule_ids}
                doubts.append((goal, answer.reason or NO_EXAMPLE))
        for goal, reason in doubts:
            if not _is_covered(goal, list(shown.values()), call.is_release):
                answer = ask(problem, goal.term)
                if answer.status != "impossible":
                    reasons.append(f"{_in_words(goal, action)}: {answer.reason or reason}")
        return [*shown.values(), *reasons], set()


def _only_denies(rule: SourceRule) -> bool:
    """And does so alike under both sets, since it reads no fact that a set has a say in."""
    own = {("context", name) for name in ("labels", "tally", "approvals", "found", "unreadable")}
    is_plain = rule.effect == "forbid" and not (rule.approver or rule.masks)
    return is_plain and own.isdisjoint(path[:2] for path in reads(rule.condition))


def _relabelled(old: Judge, new: Judge) -> dict[str, Term]:
    labels = sorted({*old.added_labels, *new.added_labels} - {*old.call.tool.labels})
    return {
        label: negated(same(old.added_labels.get(label, FALSE), new.added_labels.get(label, FALSE)))
        for label in labels
    }


def _goals(old: SymbolicVerdict, new: SymbolicVerdict) -> list[_Goal]:
    steps = ((2, 0), (1, 0), (2, 1), (0, 1), (0, 2), (1, 2))
    goals = [_Goal(was, now, all_of(old[:3][was], new[:3][now])) for was, now in steps]
    for one, other in ((old, new), (new, old)):
        lost = [
            all_of(term, negated(other.held_for.get(key, FALSE)))
            for key, term in one.held_for.items()
            if term != other.held_for.get(key)
        ]
        goals.append(_Goal(_HELD, _HELD, all_of(old.held, new.held, any_of(*lost))))
    return goals


def _level(outcome: Rehearsal) -> int:
    return {"allow": _HELD if outcome.masked else _ALLOWED, "pending": _HELD, "deny": _DENIED}[
        outcome.verdict.decision
    ]


def terms_of(outcome: Rehearsal) -> tuple[str, ...]:
    verdict = outcome.verdict
    if verdict.decision == "pending":
        wanted = (
            f"{rule.quorum} of {rule.approver}" if rule.quorum else rule.approver for rule in verdict.rules
        )
        return tuple(sorted({f"approval by {each}" for each in wanted}))
    return (
        verdict.errors if verdict.decision == "deny" else tuple(f"{kind} masked" for kind in outcome.masked)
    )


def _meets(trial: Trial, goal: _Goal) -> bool:
    old, new = trial.outcomes
    levels = _level(old), _level(new)
    return levels == goal[:2] and (goal.before != goal.after or terms_of(old) != terms_of(new))


def _change(tool: ToolSpec, action: str, trial: Trial) -> Change:
    old, new = trial.outcomes
    before, after = old.verdict.decision, new.verdict.decision
    kind = "denied" if before == after == "allow" and set(old.masked) < set(new.masked) else _KINDS[after]
    rules = [(*each.verdict.rule_ids, *each.masked_by) for each in (old, new)]
    doubt = caveat(trial.example, tool)
    return Change(
        tool.id,
        action,
        before,
        after,
        trial.example,
        kind,
        rules[0],
        rules[1],
        terms_of(old),
        terms_of(new),
        doubt,
    )


def _is_covered(goal: _Goal, shown: list[Change], is_release: bool) -> bool:
    """Whether a change that is shown already fails whatever this one would."""
    kinds = {change.kind for change in shown}
    if goal.after != _HELD:
        return ("allowed" if goal.after == _ALLOWED else "denied") in kinds
    if is_release:
        return {_DENIED: {"allowed"}, _ALLOWED: {"denied"}, _HELD: {"allowed", "denied"}}[
            goal.before
        ] <= kinds
    # A call that is no longer denied may still wait, for the sake of another of its items.
    return "gated" in kinds or (goal.before == _DENIED and "allowed" in kinds)


def _in_words(goal: _Goal, action: str) -> str:
    words = ("released", "masked", "withheld") if action == RELEASE else ("allowed", "gated", "denied")
    later = f"{words[goal.after]}{' otherwise' * (goal.before == goal.after)}"
    return f"a {'result' if action == RELEASE else 'call'} that was {words[goal.before]} may now be {later}"
