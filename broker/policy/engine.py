"""A set of rules, loaded against a set of tools, that decides calls.

A call's facts are completed in this order, each step only if a rule for that tool needs it: `scanned`,
`labelled`, the tallies (counting.py), and then `decide`.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from broker.arguments.cedar_types import InvalidFact, to_cedar
from broker.domain.errors import SetupError, Unscannable, quoted
from broker.domain.facts import Facts, Rule, Verdict
from broker.domain.tools import Catalog
from broker.policy.expressions import Situation, reads, simplify
from broker.policy.messages import describe
from broker.policy.patterns import read_patterns, scanner_of
from broker.policy.request import CedarRequest, Evaluator, Json, requests
from broker.policy.rules import (
    COMMANDS,
    UNREADABLE,
    Files,
    Finding,
    InvalidPolicy,
    SourceRule,
    parse_files,
    read_files,
)
from broker.policy.schema import RELEASE, Action, Actions, TallyTypes, actions_of
from broker.policy.slices import MAX_SLICES, Slices, situation_of
from broker.policy.tallies import Tally, read_tallies
from broker.policy.validation import Vocabulary, validate

HIDING_RULES = frozenset({"capability", "expired", "revoked", "read-only", "transmission-consent"})
"""The rules that need no argument, and so can keep a tool out of discovery."""

NO_PERMIT = Rule(
    "no-permit",
    "no `permit` rule covers this request",
    "the reviewer has replaced the shipped permit; ask them to cover it",
)
_ALLOW = Verdict("allow")

MakeEvaluator = Callable[[Sequence[SourceRule], Actions, TallyTypes], Evaluator]


class _Document(msgspec.Struct):
    version: Literal[1]
    files: dict[str, str]
    actions: dict[str, Action]


class Needs(NamedTuple):
    """What the rules that can apply to one tool's call, or to its release, must be given."""

    tallies: frozenset[str]
    scan: bool
    labels: bool


class RuleSet(NamedTuple):
    """All that could be read from a set's files, and an error for the rest."""

    files: dict[str, str]
    rules: list[SourceRule]
    tallies: dict[str, Tally]
    patterns: dict[str, str]
    errors: list[Finding]

    def vocabulary(self, actions: Actions) -> Vocabulary:
        return Vocabulary(actions, self.tallies, self.patterns)


def read_rule_set(files: Files, actions: Actions) -> RuleSet:
    """A shipped rule on what is unreadable is part of the set only where it can apply."""
    rules, errors = parse_files(files)
    parsed = {key for action in actions.values() for key in action.parsed}
    applies = {
        UNREADABLE: bool(parsed - {"commands"}) or any(rule.scans for rule in rules),
        COMMANDS: "commands" in parsed,
    }
    files = {name: text for name, text in files.items() if applies.get(name, True)}
    rules = [rule for rule in rules if applies.get(rule.file, True)]
    (tallies, in_tallies), (patterns, in_patterns) = read_tallies(files), read_patterns(files)
    return RuleSet(dict(files), rules, tallies, patterns, errors + in_tallies + in_patterns)


def load_errors(given: RuleSet, actions: Actions) -> list[Finding]:
    """All that stops the set from loading. No rule is blamed for naming an entry with a mistake."""
    if any(error.file.endswith(".toml") for error in given.errors):
        return given.errors
    return given.errors + validate(given.rules, given.vocabulary(actions), given.files)


def load_policy(folder: Path | None, catalog: Catalog) -> "Policy":
    """The shipped rules and those of `folder`, validated strictly. Raises SetupError."""
    return Policy.validated(read_files(folder), actions_of(catalog))


class Policy:
    """Immutable: a reload or a change of tools makes a new one."""

    def __init__(self, files: Files, actions: dict[str, Action], evaluator: MakeEvaluator = Slices) -> None:
        self.files = dict(files)
        self.actions = actions
        self._in_force, rules, self.tallies, self.patterns, errors = read_rule_set(files, actions)
        if errors:
            raise InvalidPolicy(errors)
        self.rules: tuple[SourceRule, ...] = tuple(rules)
        self.tally_types = types = {name: tally.kind(actions) for name, tally in self.tallies.items()}
        self.needs = lru_cache(MAX_SLICES)(self._needs)
        self._scanner = scanner_of(self.patterns) if any(rule.scans for rule in rules) else None
        self._position = {rule.id: index for index, rule in enumerate(rules)}
        live = [rule for rule in rules if not (rule.shadow or rule.label)]
        shadow, labelling = [rule for rule in rules if rule.shadow], [rule for rule in rules if rule.label]
        self._live = evaluator(live, actions, types)
        self._shadow = evaluator(shadow, actions, types) if shadow else None
        self._labelling = evaluator(labelling, actions, types) if labelling else None
        hiding = [rule for rule in live if rule.id in HIDING_RULES and rule.effect == "forbid"]
        # Discovery has no arguments, so its requests would not fit the schema that `Plain` holds them to.
        self._hiding = Slices([rule for rule in hiding if not rule.approver], actions, types)

    @classmethod
    def validated(cls, files: Files, actions: dict[str, Action]) -> "Policy":
        if errors := load_errors(read_rule_set(files, actions), actions):
            raise InvalidPolicy(errors)
        return cls(files, actions)

    @classmethod
    def from_document(cls, text: str, evaluator: MakeEvaluator = Slices) -> "Policy":
        """The set that a receipt's `policy_digest` names. It was validated when it was loaded."""
        try:
            document = msgspec.json.decode(text, type=_Document)
        except msgspec.DecodeError as error:
            raise SetupError("invalid_policy", f"not a policy set that this release reads: {error}") from None
        return cls(document.files, document.actions, evaluator)

    def with_catalog(self, catalog: Catalog) -> "Policy":
        """The same rules for other tools. Raises SetupError if a rule no longer validates."""
        return self.validated(self.files, actions_of(catalog))

    @cached_property
    def document(self) -> str:
        """One line of JSON with all that is needed to decide again."""
        return msgspec.json.encode(_Document(1, self._in_force, self.actions)).decode()

    @cached_property
    def digest(self) -> str:
        return sha256(self.document.encode()).hexdigest()

    def rule(self, rule_id: str) -> SourceRule | None:
        return self.rules[self._position[rule_id]] if rule_id in self._position else None

    def arguments_read(self, tool: str) -> dict[tuple[str, ...], str]:
        """Each place in a tool's arguments that a rule in force reads, with the id of one such rule."""
        situation = self.situation("call", tool)
        return {
            path[2:]: rule.id
            for rule in self.rules
            if rule.covers(situation) and not rule.shadow
            for path in reads(simplify(rule.condition, situation.oracle))
            if path[:2] == ("context", "input")
        }

    def _needs(self, action: str, tool: str) -> Needs:
        if action != RELEASE and tool not in self.actions:
            return Needs(frozenset(), False, False)
        situation = self.situation(action, tool)
        rules = [
            rule for rule in self.rules if rule.covers(situation) and not (rule.label and action == RELEASE)
        ]
        conditions = (
            simplify(rule.condition, situation.oracle) for rule in rules if rule.tallies or rule.scans
        )
        read = {path[1:3] for condition in conditions for path in reads(condition) if path[0] == "context"}
        tallies = frozenset(path[1] for path in read if path[0] == "tally" and path[1:])
        return Needs(tallies, ("found",) in read, any(rule.label for rule in rules))

    def scanned(self, facts: Facts, value: Callable[[], object]) -> Facts:
        """`facts` with the kinds of sensitive text in `value()`."""
        if self._scanner is None or not self.needs(facts.action, facts.tool).scan:
            return facts
        try:
            return replace(facts, found=self._scanner.find(value()))
        except Unscannable:
            if not self.refuses_unscannable(facts.action, facts.tool):
                return facts
            return replace(facts, found=(), unreadable=(*facts.unreadable, "text"))

    def refuses_unscannable(self, action: str, tool: str) -> bool:
        """A shadow rule must not get a call denied."""
        situation = self.situation(action, tool)
        live = (rule for rule in self.rules if rule.scans and not rule.shadow)
        return self.needs(action, tool).scan and any(rule.covers(situation) for rule in live)

    def masked(self, value: Any, kinds: Iterable[str], parsed_from: Any = None) -> Any:
        """Raises Unscannable. Replayed facts may name kinds that these rules never scan for."""
        if (scanner := self._scanner) is None:
            return value
        known = {*kinds} & {*scanner.kinds}
        return scanner.mask_parsed(value, parsed_from, known) if parsed_from else scanner.mask(value, known)

    def labelled(self, facts: Facts) -> Facts:
        """`facts` with the label of each `@adds_label` rule that matches any item. An error is a fault."""
        if self._labelling is None or not self.needs(facts.action, facts.tool).labels:
            return facts
        rules, errors = self.label_rules(facts)
        labels = {*facts.labels, *(rule.label or "" for rule in rules)}
        return replace(facts, labels=tuple(sorted(labels)), faults=(*facts.faults, *errors))

    def label_rules(self, facts: Facts) -> tuple[list[SourceRule], list[str]]:
        """The `@adds_label` rules that match any item of a call, and the errors."""
        if self._labelling is None or facts.action == RELEASE:
            return [], []
        names, errors = set(), set()
        try:
            for request in requests(facts, self.arguments(facts)):
                outcome = self._labelling.ask(request).diagnostics
                names.update(outcome.reason)
                errors.update(outcome.errors)
        except Exception as error:
            errors.add(str(error) or type(error).__name__)
        return [self.rules[self._position[name]] for name in self._in_order(names)], sorted(errors)

    def decide(self, facts: Facts) -> Verdict:
        """Asks Cedar for each combination of the call's items. Never raises: whatever goes wrong denies."""
        try:
            verdict = self._decide(facts)
        except Exception as error:
            return Verdict("deny", errors=(str(error) or type(error).__name__,))
        if verdict.decision == "pending":
            # A call that would be denied even if approved must not trouble a person.
            approved = self.decide(replace(facts, approvals=facts.approvals + verdict.rule_ids))
            if approved.decision == "deny":
                further = tuple(rule for rule in approved.rules if rule.id not in verdict.rule_ids)
                return Verdict("deny", verdict.rules + further, approved.errors, verdict.shadow)
        return verdict

    def visible(self, facts: Facts) -> bool:
        """Whether discovery lists the tool. It says nothing of whether a call would be allowed."""
        if facts.tool not in self.actions:
            return False
        return not any(
            self._hiding.ask(CedarRequest(facts, None, link)).diagnostics.reason for link in facts.chain
        )

    def arguments(self, facts: Facts) -> Json | None:
        """`context.input` in Cedar's JSON form. Raises InvalidFact."""
        if facts.action == RELEASE:
            return None
        if facts.tool not in self.actions:
            raise InvalidFact(f"the rules know no tool {quoted(facts.tool)}")
        converted: Json = to_cedar(facts.input or {}, self.actions[facts.tool].input)
        return converted

    def _decide(self, facts: Facts) -> Verdict:
        if not facts.chain:
            raise InvalidFact("there is no grant")
        applied: dict[str, Rule] = {}
        errors = list(facts.faults)
        shadowed: set[str] = set()
        for request in requests(facts, self.arguments(facts)):
            answer = self._live.ask(request)
            errors += answer.diagnostics.errors
            if answer.decision != "Allow":
                for name in answer.diagnostics.reason:
                    if name not in applied:
                        applied[name] = describe(self.rules[self._position[name]], request, self.masked)
                if not answer.diagnostics.reason and not answer.diagnostics.errors:
                    applied[NO_PERMIT.id] = NO_PERMIT
            if self._shadow:
                # One that fails would deny if it were live, so it counts as applied.
                outcome = self._shadow.ask(request).diagnostics
                shadowed.update(outcome.reason, outcome.failed())
        if not (applied or errors or shadowed):
            return _ALLOW
        rules = tuple(applied[name] for name in self._in_order(applied))
        liftable = facts.action == "call" and all(
            rule.approver and rule.id not in facts.approvals for rule in rules
        )
        decision: Literal["allow", "deny", "pending"] = (
            "deny" if errors else "allow" if not rules else "pending" if liftable else "deny"
        )
        return Verdict(decision, rules, tuple(sorted(set(errors))), self._in_order(shadowed))

    def masks(self, verdict: Verdict) -> tuple[str, ...]:
        """The kinds to mask, if only `@masks` rules forbid a release."""
        kinds = [rule.masks if (rule := self.rule(name)) else () for name in verdict.rule_ids]
        return () if verdict.errors or not all(kinds) else tuple(sorted(set().union(*kinds)))

    def _in_order(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=lambda name: self._position.get(name, -1)))

    def situation(
        self, action: str, tool: str, resource_type: str | None = None, has_path: bool | None = None
    ) -> Situation:
        return situation_of(self.actions, action, tool, resource_type, has_path)
