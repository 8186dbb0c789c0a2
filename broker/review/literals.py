"""Literals in a rule that no request can hold: an unknown name, an id that is none, a path not resolved."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from broker.domain.errors import nearest, quoted
from broker.domain.facts import SQL_KINDS
from broker.domain.records import RECORD_KINDS
from broker.domain.tools import Catalog
from broker.policy.expressions import Expr, entity_of, matches, path_of, split, strings_of, walk
from broker.policy.rules import SourceRule
from broker.policy.validation import Vocabulary

Fact = tuple[str, ...]
Names = dict[Fact, tuple[str, set[str]]]

_NAME_TESTS = ("==", "!=", "in", "contains", "containsAny", "containsAll")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_NO_BARE_NAME = re.compile(r"[.:]$|/[^@]*$")
_ID_HINTS = {
    "Client": "`broker clients` lists the ids; to go by name, test `principal.name`",
    "Grant": "`broker grants --json` lists the ids",
    "Record": "a handle is no id; the owner's `list` shows the ids",
}
_ID_FACTS = {("context", "grant", "id"): "Grant", ("context", "grant", "delegates"): "Client"}
_ASCII_NAMES = (("url", "scheme"), ("url", "host"), ("email", "address"), ("email", "domain"))
_IN_LOWER_CASE = {("context", *steps) for steps in (*_ASCII_NAMES, ("sql", "tables"), ("sql", "functions"))}


class Mistake(NamedTuple):
    message: str
    hint: str
    near: str
    """Text by which to find its line."""


def known_names(rules: Sequence[SourceRule], catalog: Catalog, vocabulary: Vocabulary) -> Names:
    """The facts that hold only certain names: what each is called, and those names."""
    labels = {name.removeprefix("label:") for name in vocabulary.members if name.startswith("label:")}
    labels |= {rule.label for rule in rules if rule.label}
    tools, tasks = {tool.id for tool in catalog.tools}, set(catalog.tasks)
    return {
        ("context", "tool"): ("tool", tools),
        ("context", "grant", "capabilities"): ("tool", tools),
        ("context", "seen"): ("label", labels),
        ("context", "labels"): ("label", labels),
        ("context", "found"): ("kind of text", set(vocabulary.kinds)),
        ("context", "unreadable"): ("unreadable kind", {"url", "email", "sql", "command", "text"}),
        ("context", "sql", "kinds"): ("kind of statement", set(SQL_KINDS)),
        ("context", "approvals"): ("`@approval` rule", {rule.id for rule in rules if rule.approver}),
        ("context", "grant", "tasks"): ("task", tasks),
        ("resource", "task"): ("task", tasks),
        ("resource", "kind"): ("kind of record", set(RECORD_KINDS)),
    }


class Literals(NamedTuple):
    names: Names
    paths: set[Fact]
    """The facts that hold resolved paths."""

    def mistakes(self, condition: Expr) -> list[Mistake]:
        return [found for node in walk(condition) for found in self._in_test(node)]

    def oracle(self, expr: Expr) -> bool | None:
        """Settles a comparison with names that do not exist, and a pattern that fits no resolved path."""
        operator, body = split(expr)
        if operator == "like":
            return False if self._in_test(expr) else None
        if operator not in _NAME_TESTS:
            return None
        if operator == "containsAll" and "Set" in body["left"]:
            return None  # Whatever it names, it holds all of an empty set.
        named = max(len(side.get("Set", [side])) for side in (body["left"], body["right"]))
        unknown = len(self._in_test(expr))
        return operator == "!=" if unknown and unknown == named else None

    def _in_test(self, expr: Expr) -> list[Mistake]:
        operator, body = split(expr)
        if operator == "like" and (fact := path_of(body["left"])) and fact in self.paths:
            return [] if _fits_a_path(body["pattern"]) else [_no_path(fact, "like")]
        if operator == "like" and (fact := path_of(body["left"])) in _IN_LOWER_CASE:
            text = "".join("*" if part == "Wildcard" else part["Literal"] for part in body["pattern"])
            return _misspelt(fact or (), [text])
        if operator not in _NAME_TESTS:
            return []
        for subject, other in ((body["left"], body["right"]), (body["right"], body["left"])):
            fact, texts = path_of(subject) or (), strings_of(other) or []
            if fact in self.names:
                return _not_among(texts, *self.names[fact])
            if fact in self.paths:
                return [_no_path(fact, text) for text in texts if not _is_resolved(text)]
            if fact in _IN_LOWER_CASE:
                return _misspelt(fact, texts)
            if fact in _ID_FACTS:
                return _no_ids([(_ID_FACTS[fact], text) for text in texts])
            if fact in (("principal",), ("resource",)):
                entities = list(filter(None, map(entity_of, other.get("Set", [other]))))
                tasks = [name for kind, name in entities if kind == "Task"]
                return _not_among(tasks, *self.names["resource", "task"]) + _no_ids(entities)
        return []


def idle_wildcards(condition: Expr) -> Iterator[Mistake]:
    for operator, body in map(split, walk(condition)):
        for side in (body["left"], body["right"]) if operator in _NAME_TESTS else ():
            for text in strings_of(side) or []:
                if text.strip("*") not in ("", text):
                    hint = "it is a wildcard only after `like`, which does not reach into a set"
                    yield Mistake(f"the `*` in {quoted(text)} matches only a `*`", hint, text)


def _is_resolved(text: str) -> bool:
    return text == posixpath.normpath("/" + text.lstrip("/"))


def _fits_a_path(pattern: list[Any]) -> bool:
    sample = "".join("x" if part == "Wildcard" else part["Literal"] for part in pattern)
    return matches(pattern, "/") or _is_resolved(f"/{sample}" if pattern[:1] == ["Wildcard"] else sample)


def _no_path(fact: Fact, near: str) -> Mistake:
    message = f"`{'.'.join(fact)}` is absolute and resolved, and ends in no `/`"
    hint = 'write it as in `== "/srv/notes"`, `like "/srv/notes/*"` or `like "*/.env"`'
    return Mistake(message, hint, near)


def _misspelt(fact: Fact, texts: list[str]) -> list[Mistake]:
    """The texts that are not in the one form which the parser gives."""
    mistakes, name = [], ".".join(fact)
    for text in texts:
        if text != text.lower():
            message, hint = f"`{name}` is in lower case", f"write {quoted(text.lower())}"
        elif fact[1:] in _ASCII_NAMES and (not text.isascii() or _NO_BARE_NAME.search(text)):
            message = f"`{name}` is a bare name in ASCII, so it is never {quoted(text)}"
            hint = "leave out any `/` and final `.` or `:`, and write other letters in the form `xn--…`"
        else:
            continue
        mistakes.append(Mistake(message, hint, text))
    return mistakes


def _not_among(names: list[str], noun: str, known: set[str]) -> list[Mistake]:
    return [
        Mistake(f"there is no {noun} {quoted(name)}", nearest(name, known), name)
        for name in names
        if name not in known
    ]


def _no_ids(entities: list[tuple[str, str]]) -> list[Mistake]:
    message = "a {}'s id is a whole UUID in lower case, not {}"
    return [
        Mistake(message.format(kind.lower(), quoted(name)), _ID_HINTS[kind], name)
        for kind, name in entities
        if kind in _ID_HINTS and not _UUID.fullmatch(name)
    ]
