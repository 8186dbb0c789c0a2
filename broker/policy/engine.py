"""A set of rules, loaded against a set of tools, that decides calls."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from broker.arguments.cedar_types import InvalidFact, to_cedar
from broker.domain.errors import SetupError, quoted
from broker.domain.facts import Facts, Rule, Verdict
from broker.domain.tools import Catalog
from broker.policy.expressions import Situation
from broker.policy.messages import describe
from broker.policy.request import Evaluator, Json, Request, requests
from broker.policy.rules import Files, InvalidPolicy, SourceRule, parse_files, read_files
from broker.policy.schema import RELEASE, Action, Actions, actions_of
from broker.policy.slices import Slices, situation_of
from broker.policy.validation import validate

HIDING_RULES = frozenset({"capability", "expired", "revoked", "read-only", "transmission-consent"})
"""The rules that need no argument, and so can keep a tool out of discovery."""

NO_PERMIT = Rule(
    "no-permit",
    "no `permit` rule covers this request",
    "the reviewer has replaced the shipped permit; ask them to cover it",
)
_ALLOW = Verdict("allow")

MakeEvaluator = Callable[[Sequence[SourceRule], Actions], Evaluator]


class _Document(msgspec.Struct):
    version: Literal[1]
    files: dict[str, str]
    actions: dict[str, Action]


def load_policy(folder: Path | None, catalog: Catalog) -> "Policy":
    """The shipped rules and those of `folder`, validated strictly. Raises SetupError."""
    return Policy.validated(read_files(folder), actions_of(catalog))


class Policy:
    """Immutable: a reload or a change of tools makes a new one."""

    def __init__(self, files: Files, actions: dict[str, Action], evaluator: MakeEvaluator = Slices) -> None:
        self.files = dict(files)
        self.actions = actions
        rules, errors = parse_files(files)
        if errors:
            raise InvalidPolicy(errors)
        self.rules: tuple[SourceRule, ...] = tuple(rules)
        self._position = {rule.id: index for index, rule in enumerate(rules)}
        live, shadow = [rule for rule in rules if not rule.shadow], [rule for rule in rules if rule.shadow]
        self._live = evaluator(live, actions)
        self._shadow = evaluator(shadow, actions) if shadow else None
        hiding = [rule for rule in live if rule.id in HIDING_RULES and rule.effect == "forbid"]
        # Discovery has no arguments, so its requests would not fit the schema that `Plain` holds them to.
        self._hiding = Slices([rule for rule in hiding if not rule.approver], actions)

    @classmethod
    def validated(cls, files: Files, actions: dict[str, Action]) -> "Policy":
        rules, errors = parse_files(files)
        if errors := errors + validate(rules, actions):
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
        return msgspec.json.encode(_Document(1, self.files, self.actions)).decode()

    @cached_property
    def digest(self) -> str:
        return sha256(self.document.encode()).hexdigest()

    def rule(self, rule_id: str) -> SourceRule | None:
        return self.rules[self._position[rule_id]] if rule_id in self._position else None

    def decide(self, facts: Facts) -> Verdict:
        """Asks Cedar for each grant, resource and path. Never raises: whatever goes wrong denies."""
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
            self._hiding.ask(Request(facts, None, link)).diagnostics.reason for link in facts.chain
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
        errors: list[str] = []
        shadowed: set[str] = set()
        for request in requests(facts, self.arguments(facts)):
            answer = self._live.ask(request)
            errors += answer.diagnostics.errors
            if answer.decision != "Allow":
                for name in answer.diagnostics.reason:
                    if name not in applied:
                        applied[name] = describe(self.rules[self._position[name]], request)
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

    def _in_order(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=lambda name: self._position.get(name, -1)))

    def situation(
        self, action: str, tool: str, resource_type: str | None = None, has_path: bool | None = None
    ) -> Situation:
        return situation_of(self.actions, action, tool, resource_type, has_path)
