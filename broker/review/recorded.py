"""A recorded decision's facts, as other rules would have been given them, where that can be known."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from broker.arguments.cedar_types import InvalidFact
from broker.domain.errors import SetupError
from broker.domain.facts import Decision, Facts, Verdict
from broker.domain.receipts import Receipt
from broker.policy.engine import Policy
from broker.policy.expressions import Expr, path_of, reads, simplify, split, strings_of, walk
from broker.policy.patterns import BUILT_IN_KINDS

DECLARED_BY = {"url": "urls", "email": "emails", "sql": "sql", "command": "commands"}
"""Each parsed fact, and the key by which a tool declares it."""

DeclaredPaths = Mapping[str, tuple[str, ...]]
"""Each tool's path arguments, as they are declared now."""


class _Detail(Struct):
    redacted: dict[str, str] | None = None
    masked: tuple[str, ...] = ()


class Decided(Struct):
    """The part of a receipt that is needed to judge it."""

    version: int
    seq: int
    recorded_at: str
    operation_id: str | None = None
    decision: Decision | None = None
    release: Decision | None = None
    rules: tuple[str, ...] = ()
    policy_digest: str | None = None
    facts: Facts | None = None
    detail: _Detail | None = None
    erased: str | None = None


class RecordedSet(NamedTuple):
    """What a set of rules in the record parsed, scanned for and labelled."""

    parsed: dict[str, dict[str, tuple[str, ...]]] = {}
    patterns: dict[str, str] = {}
    added_labels: frozenset[str] = frozenset()


def recorded_sets(documents: Mapping[str, str]) -> dict[str, RecordedSet]:
    """By digest. A set that cannot be read is taken to have parsed nothing."""
    sets = {}
    for digest, document in documents.items():
        with suppress(SetupError):
            policy = Policy.from_document(document)
            parsed = {tool: action.parsed for tool, action in policy.actions.items() if action.parsed}
            sets[digest] = RecordedSet(parsed, policy.patterns, added_labels(policy))
    return sets


def added_labels(policy: Policy) -> frozenset[str]:
    return frozenset(rule.label for rule in policy.rules if rule.label)


class Judge:
    def __init__(self, policy: Policy, paths: DeclaredPaths, sets: Mapping[str, RecordedSet]) -> None:
        self.policy, self.paths, self.sets = policy, paths, sets
        self._labels = {
            tool: tuple(name.removeprefix("label:") for name in action.groups if name.startswith("label:"))
            for tool, action in policy.actions.items()
        }
        self._gap = lru_cache(8192)(self._gap_in)

    def refitted(self, facts: Facts) -> Facts:
        """`facts` with the tool's labels of today, and without what only the rules of the time asked for."""
        if (action := self.policy.actions.get(facts.tool)) is None:
            return facts
        labels = self._labels[facts.tool]
        parsed = facts.urls or facts.emails or facts.sql or facts.commands or facts.files
        has_more = facts.faults or facts.found or facts.unreadable or parsed
        if labels == facts.labels and not has_more:
            return facts
        gone: dict[str, Any] = {key: () for key in DECLARED_BY.values() if key not in action.parsed}
        kept = {fact for fact, key in DECLARED_BY.items() if key not in gone}
        kept |= {"text"} if self.policy.needs(facts.action, facts.tool).scan else set()
        gone |= {"files": ()} if "commands" in gone else {}
        kinds = (*BUILT_IN_KINDS, *self.policy.patterns)
        return replace(
            facts,
            labels=labels,
            faults=(),
            found=facts.found and tuple(kind for kind in facts.found if kind in kinds),
            unreadable=tuple(kind for kind in facts.unreadable if kind in kept),
            **gone,
        )

    def decide(self, receipt: Decided | Receipt, facts: Facts) -> Verdict:
        """The result is not in the record, so masking is taken to remove its kinds and to keep its size."""
        if facts.action == "release" and receipt.detail and receipt.detail.masked:
            facts = replace(facts, found=tuple({*(facts.found or ()), *receipt.detail.masked}))
        verdict = self.policy.decide(facts)
        if facts.action == "release" and verdict.rules and (kinds := self.policy.masks(verdict)):
            return self.policy.decide(replace(facts, found=tuple({*(facts.found or ())} - {*kinds})))
        return verdict

    def obstacle(self, receipt: Decided | Receipt, facts: Facts, verdict: Verdict) -> str | None:
        """Why the recorded facts are not those that the rules would be given today."""
        action, detail = self.policy.actions.get(facts.tool), receipt.detail
        if action is None:
            return f"the catalog has no tool `{facts.tool}`"
        if gap := self._gap(receipt.policy_digest, facts.action, facts.tool, facts.found is not None):
            return gap
        if facts.action == "release":
            return None
        if detail and detail.masked:
            return f"the arguments of `{facts.tool}` were masked in the record"
        if detail and not action.input.fields.keys().isdisjoint(detail.redacted or ()):
            return f"an argument of `{facts.tool}` that rules now see was redacted"
        if not facts.paths and facts.input and any(map(facts.input.get, self.paths.get(facts.tool, ()))):
            return f"the paths of `{facts.tool}` were not yet declared"
        if verdict.errors:
            try:
                self.policy.arguments(facts)
            except InvalidFact:
                return f"the arguments of `{facts.tool}` no longer fit its schema"
        return None

    def _gap_in(self, digest: str | None, action: str, tool: str, scanned: bool) -> str | None:
        """What the rules read, and was not gathered under that set."""
        policy, then = self.policy, self.sets.get(digest or "", RecordedSet())
        situation = policy.situation(action, tool)
        conditions = [simplify(r.condition, situation.oracle) for r in policy.rules if r.covers(situation)]
        read = {path[:2] for condition in conditions for path in reads(condition)}
        for fact, key in DECLARED_BY.items() if action == "call" else ():
            declared = policy.actions[tool].parsed.get(key)
            is_read = ("context", fact) in read or (fact == "command" and ("context", "path") in read)
            if is_read and declared and declared != then.parsed.get(tool, {}).get(key):
                return f"the `{key}` of `{tool}` were not parsed as they are now declared"
        if policy.needs(action, tool).scan:
            what = f"the {'arguments' if action == 'call' else 'results'} of `{tool}`"
            if not scanned:
                return f"{what} were not scanned"
            for kind, pattern in policy.patterns.items():
                named = any(f'"{kind}"' in rule.source for rule in policy.rules if rule.scans)
                if then.patterns.get(kind) != pattern and (named or _tests_any_kind(conditions)):
                    return f"{what} were not scanned for `{kind}` as it is now defined"
        return None


def _tests_any_kind(conditions: list[Expr]) -> bool:
    """Whether `found` is used otherwise than by asking whether it contains given kinds."""
    nodes = [node for condition in conditions for node in walk(condition)]
    asked = [
        body["left"]
        for operator, body in map(split, nodes)
        if operator.startswith("contains") and strings_of(body["right"])
    ]
    found = ("context", "found")
    return list(map(path_of, nodes)).count(found) > list(map(path_of, asked)).count(found)
