"""`policy check`: all that stops a set from loading, and what loads but is not what its author meant."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from broker.domain.errors import nearest, quoted
from broker.domain.tools import Catalog
from broker.policy.engine import Policy
from broker.policy.expressions import (
    Expr,
    Situation,
    entity_of,
    joined,
    matches,
    path_of,
    reads,
    simplify,
    split,
    strings_of,
    walk,
)
from broker.policy.logic import satisfiable
from broker.policy.ranges import Range, ranges_in
from broker.policy.rules import (
    OVERRIDES,
    SHIPPED,
    Finding,
    InvalidPolicy,
    SourceRule,
    files_in,
    parse_files,
    read_files,
)
from broker.policy.schema import PLACEHOLDER, RECORD_KINDS, RELEASE, RESOURCE_TYPES, actions_of
from broker.policy.testing import TESTS, guards_of, run_file
from broker.policy.validation import Vocabulary, validate
from broker.shipped import POLICIES

_STRICTNESS = {"allow": 0, "pending": 1, "deny": 2}
_NAME_TESTS = ("==", "!=", "in", "contains", "containsAny", "containsAll")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ID_HINTS = {
    "Client": "`broker clients` lists the ids; to go by name, test `principal.name`",
    "Grant": "`broker grants --json` lists the ids",
    "Record": "a handle is no id; the owner's `list` shows the ids",
}
_ID_FACTS = {("context", "grant", "id"): "Grant", ("context", "grant", "delegates"): "Client"}
_BYTES = ("context", "cost", "transmission_bytes")
_COST: Expr = {".": {"left": {"Var": "context"}, "attr": "cost"}}
_NO_BYTES: Expr = {"==": {"left": {".": {"left": _COST, "attr": _BYTES[-1]}}, "right": {"Value": 0}}}
"""True of every call: a result's size is known only at its release."""

_Subjects = set[tuple[str, ...]]


class Review(Struct, frozen=True):
    rules: int
    findings: list[Finding]


def check(folder: Path | None, catalog: Catalog) -> Review:
    try:
        files = read_files(folder)
    except InvalidPolicy as error:
        return Review(0, error.findings)
    actions = actions_of(catalog)
    rules, errors = parse_files(files)
    errors += validate(rules, actions)
    findings = [*errors, *_unread(folder)]
    faulty = {(error.file, error.rule) for error in errors}
    linter = _Linter(rules, catalog, Vocabulary(actions))
    for rule in rules:
        if rule.id and not rule.shipped and (rule.file, rule.id) not in faulty:
            findings += linter.lint(rule)
    if not errors:
        findings += _replaced_guards(Policy(files, actions), catalog)
    return Review(len(rules), sorted(findings, key=lambda finding: (finding.file, finding.line)))


def _unread(folder: Path | None) -> Iterator[Finding]:
    if folder is None or folder.resolve() == POLICIES.resolve():
        return
    read = {*files_in(folder), *files_in(folder / OVERRIDES)}
    for path in sorted({*folder.glob("*"), *folder.glob("*/*")} - read):
        name = path.relative_to(folder).as_posix()
        if ".cedar" in map(str.lower, path.suffixes) and not (name[0] == "." or path.name[0] == "."):
            hint = "rules are read from `*.cedar` and `overrides/*.cedar` alone"
            yield Finding("warning", name, 1, "this file is not loaded", hint)


class _Linter:
    def __init__(self, rules: Sequence[SourceRule], catalog: Catalog, vocabulary: Vocabulary) -> None:
        self._catalog = catalog
        self._vocabulary = vocabulary
        self._tools = {tool.id: tool for tool in catalog.tools}
        self._with_paths = {tool.id for tool in catalog.tools if tool.paths}
        labels = {name.removeprefix("label:") for name in vocabulary.members if name.startswith("label:")}
        tools, tasks = set(self._tools), set(catalog.tasks)
        self._names: dict[tuple[str, ...], tuple[str, set[str]]] = {
            ("context", "tool"): ("tool", tools),
            ("context", "grant", "capabilities"): ("tool", tools),
            ("context", "seen"): ("label", labels),
            ("context", "approvals"): ("`@approval` rule", {rule.id for rule in rules if rule.approver}),
            ("context", "grant", "tasks"): ("task", tasks),
            ("resource", "task"): ("task", tasks),
            ("resource", "kind"): ("kind of record", set(RECORD_KINDS)),
        }
        """The facts that hold only certain names."""

    def lint(self, rule: SourceRule) -> Iterator[Finding]:
        approvers = ("owner", "user", *self._catalog.groups)
        if rule.approver and rule.approver not in approvers:
            hint = f"{nearest(rule.approver, approvers)} Until someone is in it, only the owner can approve"
            yield rule.finding(
                "fault", f"no person is in the group {quoted(rule.approver)}", hint, "approval"
            )
        if rule.effect == "permit" and not rule.file.startswith(OVERRIDES):
            hint = "to make an exception, add an `unless` to the `forbid`"
            yield rule.finding(
                "warning", "a `permit` cannot lift a `forbid`, so it adds nothing", hint, "permit"
            )
        if rule.scope is None:
            message = "`action` is unscoped, so the rule also applies when a result is released"
            if rule.approver:
                message += ", where no approval can lift it"
            hint = 'write `action in Action::"call"`, or `action in [Action::"call", Action::"release"]`'
            yield rule.finding("warning", message, hint, "action")
        paths = self._paths(rule)
        unknown = [found for node in walk(rule.condition) for found in self._unknown_names(paths, node)]
        if not self._can_apply(rule):
            yield self._never(rule, unknown)
            return
        for message, hint, name in unknown or _idle_wildcards(rule.condition):
            yield rule.finding("warning", message, hint, name)
        if rule.scope and all(self._vocabulary.members[name] == [PLACEHOLDER] for name in rule.scope):
            message = f"no tool is in {quoted(min(rule.scope))} yet, so the rule applies to nothing"
            yield rule.finding("warning", message, "the owner sets bands and labels in broker.toml", "action")

    def _never(self, rule: SourceRule, unknown: list[tuple[str, str, str]]) -> Finding:
        if unknown:
            message, hint, name = unknown[0]
            return rule.finding("fault", f"it can never apply: {message}", hint, name)
        for situation, condition in self._remainders(rule, any_tool_has_paths=False):
            if satisfiable(condition):
                ranges = self._ranges(situation, condition)
                hint = f"the schema of {quoted(situation.action)} has " + "; ".join(map(str, ranges))
                message = "it can never apply: no valid arguments meet its conditions"
                return rule.finding("fault", message, hint, ranges[0].steps[-1])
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
        for situation, condition in self._remainders(rule, any_tool_has_paths):
            if satisfiable(condition):
                valid = [each.test for each in self._ranges(situation, condition)]
                if not valid or satisfiable(joined("&&", [*valid, condition])):
                    return True
        return False

    def _remainders(self, rule: SourceRule, any_tool_has_paths: bool) -> Iterator[tuple[Situation, Expr]]:
        condition = simplify(rule.condition, partial(self._oracle, self._paths(rule)), keep_errors=False)
        for situation in self._situations(rule, any_tool_has_paths):
            left = simplify(condition, situation.oracle, keep_errors=False)
            yield situation, left if situation.action == RELEASE else joined("&&", [_NO_BYTES, left])

    def _paths(self, rule: SourceRule) -> _Subjects:
        """The facts that hold resolved paths, whichever tool of the rule's scope is called."""
        declared: dict[str, bool] = {}
        for tool in filter(None, map(self._tools.get, self._vocabulary.covered(rule))):
            for name in self._vocabulary.actions[tool.id].input.fields:
                declared[name] = declared.get(name, True) and name in tool.paths
        return {("context", "path"), *(("context", "input", name) for name in declared if declared[name])}

    def _ranges(self, situation: Situation, condition: Expr) -> list[Range]:
        if (tool := self._tools.get(situation.action)) is None:
            return []
        return list(ranges_in(condition, tool, self._vocabulary.actions[tool.id].input))

    def _situations(self, rule: SourceRule, any_tool_has_paths: bool) -> Iterator[Situation]:
        actions = self._vocabulary.actions
        for resource_type in RESOURCE_TYPES:
            for tool in self._vocabulary.covered(rule):
                if tool != PLACEHOLDER:
                    has_path = None if any_tool_has_paths or tool in self._with_paths else False
                    yield Situation(tool, actions[tool].groups, tool, resource_type, has_path)
            # A rule that names an empty group is waiting for tools, of which nothing is known yet.
            if any(self._vocabulary.members.get(name) == [PLACEHOLDER] for name in rule.actions):
                yield Situation(PLACEHOLDER, None, None, resource_type)
            if rule.scope is None or RELEASE in rule.scope:
                for spec in self._catalog.tools:
                    yield Situation(RELEASE, (), spec.id, resource_type, False)

    def _oracle(self, paths: _Subjects, expr: Expr) -> bool | None:
        """Settles a comparison with names that do not exist, and a pattern that fits no resolved path."""
        operator, body = split(expr)
        if operator == "like":
            return False if self._unknown_names(paths, expr) else None
        if operator not in _NAME_TESTS:
            return None
        if operator == "containsAll" and "Set" in body["left"]:
            return None  # Whatever it names, it holds all of an empty set.
        named = max(len(side.get("Set", [side])) for side in (body["left"], body["right"]))
        unknown = len(self._unknown_names(paths, expr))
        return operator == "!=" if unknown and unknown == named else None

    def _unknown_names(self, paths: _Subjects, expr: Expr) -> list[tuple[str, str, str]]:
        """A message, a hint and the name, for each name that this one test gets wrong."""
        operator, body = split(expr)
        if operator == "like" and (path := path_of(body["left"])) and path in paths:
            return [] if _fits_a_path(body["pattern"]) else [_no_path(path, "like")]
        if operator not in _NAME_TESTS:
            return []
        for subject, other in ((body["left"], body["right"]), (body["right"], body["left"])):
            path = path_of(subject)
            if path in self._names:
                return _not_among(strings_of(other) or [], *self._names[path])
            if path and path in paths:
                return [_no_path(path, text) for text in strings_of(other) or [] if not _is_resolved(text)]
            if path in _ID_FACTS:
                return _no_ids([(_ID_FACTS[path], name) for name in strings_of(other) or []])
            if path in (("principal",), ("resource",)):
                entities = list(filter(None, map(entity_of, other.get("Set", [other]))))
                tasks = [name for kind, name in entities if kind == "Task"]
                return _not_among(tasks, "task", set(self._catalog.tasks)) + _no_ids(entities)
        return []


def _is_resolved(text: str) -> bool:
    return text == posixpath.normpath("/" + text.lstrip("/"))


def _fits_a_path(pattern: list[Any]) -> bool:
    sample = "".join("x" if part == "Wildcard" else part["Literal"] for part in pattern)
    return matches(pattern, "/") or _is_resolved(f"/{sample}" if pattern[:1] == ["Wildcard"] else sample)


def _no_path(subject: tuple[str, ...], near: str) -> tuple[str, str, str]:
    message = f"`{'.'.join(subject)}` is absolute and resolved, and ends in no `/`"
    return message, 'write it as in `== "/srv/notes"`, `like "/srv/notes/*"` or `like "*/.env"`', near


def _idle_wildcards(condition: Expr) -> Iterator[tuple[str, str, str]]:
    for operator, body in map(split, walk(condition)):
        for side in (body["left"], body["right"]) if operator in _NAME_TESTS else ():
            for text in strings_of(side) or []:
                if text.strip("*") not in ("", text):
                    hint = "it is a wildcard only after `like`, which does not reach into a set"
                    yield f"the `*` in {quoted(text)} matches only a `*`", hint, text


def _not_among(names: list[str], noun: str, known: set[str]) -> list[tuple[str, str, str]]:
    return [
        (f"there is no {noun} {quoted(name)}", nearest(name, known), name)
        for name in names
        if name not in known
    ]


def _no_ids(entities: list[tuple[str, str]]) -> list[tuple[str, str, str]]:
    return [
        (f"a {kind.lower()}'s id is a whole UUID in lower case, not {quoted(name)}", _ID_HINTS[kind], name)
        for kind, name in entities
        if kind in _ID_HINTS and not _UUID.fullmatch(name)
    ]


def _replaced_guards(policy: Policy, catalog: Catalog) -> Iterator[Finding]:
    """A guard holds while every shipped test that it should stop is still stopped."""
    shipped = parse_files(read_files(None))[0]
    changed = [
        (guard, now)
        for guard in shipped
        if (now := policy.rule(guard.id)) is None
        or (now.effect, now.condition, now.approver, now.shadow)
        != (guard.effect, guard.condition, guard.approver, guard.shadow)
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
