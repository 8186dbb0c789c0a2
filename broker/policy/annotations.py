"""The mistakes in a rule's annotations that stop it from loading."""

import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from broker.domain.errors import nearest, quoted
from broker.policy.expressions import FALSE, Expr, Oracle, path_of, reads, simplify, split, strings_of
from broker.policy.rules import Finding, SourceRule
from broker.policy.schema import RELEASE

ANNOTATIONS = ("id", "message", "hint", "approval", "shadow")
"""A near miss of one of these is an error."""
LATER_ANNOTATIONS = ("quorum", "adds_label", "masks")
"""A near miss of one of these is only noted, since 0.1.0 let rules carry such names."""
MAX_QUORUM = 100

_ID = re.compile(r"[^\s,]{1,100}")
_LABEL = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")


def annotation_errors(rule: SourceRule, first: SourceRule, kinds: Collection[str]) -> Iterator[Finding]:
    """`first` is the first rule with this id, and `kinds` are those of sensitive text."""
    yield from _identity(rule, first)
    for name in rule.annotations:
        known = name in (*ANNOTATIONS, *LATER_ANNOTATIONS)
        if not known and (close := get_close_matches(name.lower(), ANNOTATIONS, 1, 0.75)):
            yield rule.finding("error", f"unknown annotation `@{name}`", f"did you mean `@{close[0]}`?", name)
    if rule.annotations.get("shadow") not in (None, "", "true"):
        yield rule.finding("error", "`@shadow` takes no value", "remove it to make the rule live", "shadow")
    for name in ("approval", "shadow", "quorum", "masks"):
        if name in rule.annotations and rule.effect == "permit":
            yield rule.finding(
                "error", f"`@{name}` is only for `forbid` rules", "write it as a `forbid`", name
            )
    checks = {"approval": _approval, "quorum": _quorum, "adds_label": _label}
    for name, check in checks.items():
        if name in rule.annotations:
            yield from (rule.finding("error", message, hint, name) for message, hint in check(rule))
    if "masks" in rule.annotations:
        yield from (rule.finding("error", message, hint, "masks") for message, hint in _masks(rule, kinds))


def _identity(rule: SourceRule, first: SourceRule) -> Iterator[Finding]:
    if not rule.id:
        yield rule.finding(
            "error", "the rule has no `@id`", 'put @id("a-name") before it; denials give that name'
        )
    elif not (_ID.fullmatch(rule.id) and rule.id.isprintable()):
        yield rule.finding(
            "error", "an `@id` has at most 100 characters, and no space or comma", "join words with `-`"
        )
    elif first is not rule:
        name = first.file.partition("/")[2]
        hint = f"rename it, or replace the shipped file with `broker policy override {name}`"
        repeated = f"this `@id` is already used at {first.file}:{first.line}"
        yield rule.finding("error", repeated, hint if first.shipped else "rename one of them")


def _approval(rule: SourceRule) -> Iterator[tuple[str, str]]:
    if rule.effect == "permit" or not rule.id:
        return
    if not rule.approver:
        yield "`@approval` names no approver", 'give "owner", "user" or a group'
    if rule.scope == frozenset({RELEASE}):
        yield "approval cannot lift it", "a release cannot wait for a person: put the rule on the call"
        return
    after, before = (
        simplify(rule.condition, _approved(rule.id, given), keep_errors=False) for given in (True, False)
    )
    if after == rule.condition or before == FALSE:
        yield "approval cannot lift it", f'end it with: unless {{ context.approvals.contains("{rule.id}") }}'


def _approved(rule_id: str, given: bool) -> Oracle:
    def oracle(expr: Expr) -> bool | None:
        operator, body = split(expr)
        tests_approvals = operator.startswith("contains") and path_of(body["left"]) == (
            "context",
            "approvals",
        )
        return given if tests_approvals and rule_id in (strings_of(body["right"]) or ()) else None

    return oracle


def _quorum(rule: SourceRule) -> Iterator[tuple[str, str]]:
    if not 0 < rule.quorum <= MAX_QUORUM:
        yield f"`@quorum` is not a whole number from 1 to {MAX_QUORUM}", 'write it as in @quorum("2")'
    if rule.approver in (None, "owner", "user"):
        yield "`@quorum` counts the members of a group", 'name one beside it, as in @approval("finance")'


def _label(rule: SourceRule) -> Iterator[tuple[str, str]]:
    if rule.effect != "permit":
        yield "`@adds_label` is only for `permit` rules", "write it as a `permit`; it will permit nothing"
    if not _LABEL.fullmatch(rule.label or ""):
        yield "`@adds_label` does not give one label", "use up to 64 of a-z, 0-9, `_` and `-`"
    if rule.scope and RELEASE in rule.scope:
        yield "a label is added to a call, not to a release", "scope the rule to the tools that it is about"
    for name in ("tally", "labels", "approvals"):
        if any(path[:2] == ("context", name) for path in reads(rule.condition)):
            hint = "labels are added first; test it in the `forbid` that reads the label"
            yield f"a rule that adds a label cannot read `context.{name}`", hint


def _masks(rule: SourceRule, kinds: Collection[str]) -> Iterator[tuple[str, str]]:
    for kind in rule.masks or ("",):
        if kind not in kinds:
            yield f"`@masks` names no kind of text with {quoted(kind)}", nearest(kind, kinds)
    if rule.scope is not None and RELEASE not in rule.scope:
        yield "only a result can be masked", 'scope the rule with `action == Action::"release"`'
    if not rule.scans:
        hint = f'give it the condition `context.found.contains("{next(iter(rule.masks), "secret")}")`'
        yield "masking cannot lift it", hint
