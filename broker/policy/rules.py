"""Rule files: finding them, and cutting them into rules that know their file and line."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import cedarpy
import msgspec

from broker.domain.errors import SetupError, nearest, quoted
from broker.policy.expressions import Expr, Situation, depth, joined, named_actions, reads, simplify
from broker.shipped import POLICIES

SHIPPED = "shipped/"
OVERRIDES = "overrides/"
UNREADABLE = SHIPPED + "unreadable.cedar"
COMMANDS = SHIPPED + "commands.cedar"
TALLIES = "tallies.toml"
PATTERNS = "patterns.toml"
MAX_FILE_BYTES = 4 * 2**20
MAX_DEPTH = 48
MAX_OPERATORS = 1_000
"""In one rule. Cedar's parser recurses, and would overflow the stack on far more."""

_TOKEN = re.compile(r'//[^\n]*|"(?:[^"\\]|\\.)*"|&&|\|\||\w+|\S', re.DOTALL)
_NESTING = frozenset({"&&", "||", "+", "-", "*", "if", ".", "["})
_PARSE_HINTS = (
    (r"[“”‘’]|'", 'strings take straight double quotes: "text"'),  # noqa: RUF001
    (r"\d\.\d", 'write a fraction as decimal("0.5"), and compare it with .lessThan or .greaterThan'),
    (r"[^=!<>]=[^=]", "compare with `==`"),
    (r"\b(and|or|not)\b", "write `&&`, `||` and `!`"),
    (r"^\s*#|/\*", "a comment starts with `//`"),
    (r"^\s*(@|forbid|permit)", "check that the rule before this line ends with `;`"),
)

Files = Mapping[str, str]
"""Texts by name: `shipped/limits.cedar`, `overrides/limits.cedar`, or the reviewer's `refunds.cedar`
and `tallies.toml`."""


Severity = Literal["error", "fault", "alarm", "warning", "note"]
"""An error stops a set from loading. A fault does not, but fails `policy check`. An alarm is the warning
that a shipped guard no longer holds. A note fails nothing, even under `--strict`."""


class Finding(msgspec.Struct, frozen=True):
    severity: Severity
    file: str
    line: int
    message: str
    hint: str | None = None
    rule: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


class InvalidPolicy(SetupError):
    """Names the first error, and holds them all."""

    def __init__(self, findings: list[Finding]) -> None:
        first, more = findings[0], len(findings) - 1
        rest = f" (and {more} more, which `broker policy check` lists)" if more else ""
        super().__init__("invalid_policy", f"{first.place}: {first.message}{rest}", first.hint)
        self.findings = findings


@dataclass(frozen=True, eq=False)
class SourceRule:
    id: str
    file: str
    line: int
    source: str
    effect: Literal["permit", "forbid"]
    message: str | None
    hint: str | None
    approver: str | None
    shadow: bool
    annotations: Mapping[str, str | None] = field(repr=False)
    scope: frozenset[str] | None = field(repr=False)
    """The actions and groups in the rule's head; None if `action` is unscoped."""
    condition: Expr = field(repr=False)
    """The head, each `when` and each `unless`, as one expression."""

    @property
    def shipped(self) -> bool:
        return self.file.startswith(SHIPPED)

    @cached_property
    def actions(self) -> frozenset[str]:
        """Every action and group that the rule names."""
        return named_actions(self.condition)

    @cached_property
    def tallies(self) -> frozenset[str]:
        return frozenset(
            path[2] for path in reads(self.condition) if path[:2] == ("context", "tally") and path[2:]
        )

    @cached_property
    def scans(self) -> bool:
        return ("context", "found") in reads(self.condition)

    @cached_property
    def label(self) -> str | None:
        return self.annotations.get("adds_label")

    @property
    def masks(self) -> tuple[str, ...]:
        return tuple((self.annotations.get("masks") or "").replace(",", " ").split())

    @property
    def quorum(self) -> int:
        text = self.annotations.get("quorum") or ""
        return int(text) if re.fullmatch("[0-9]{1,9}", text) else 0

    def covers(self, situation: Situation) -> bool:
        return (
            self.scope is None
            or situation.action in self.scope
            or not self.scope.isdisjoint(situation.groups or ())
        )

    def finding(self, severity: Severity, message: str, hint: str | None, near: str = "") -> Finding:
        """A finding on the line where the word `near` first stands, outside comments and messages."""
        line = self.line
        for token in _TOKEN.finditer(self.source):
            in_message = self.source.endswith(("@message(", "@hint(", "@id("), 0, token.start())
            if near and not in_message and token[0].strip('"') == near:
                line += self.source.count("\n", 0, token.start())
                break
        subject = f"rule {quoted(self.id)}: " if self.id else ""
        return Finding(severity, self.file, line, subject + message, hint, self.id or None)


def files_in(folder: Path, suffix: str = ".cedar") -> list[Path]:
    """Hidden files are editors' locks and backups. A broken link is an error, and not an empty folder."""
    if not os.path.lexists(folder):
        return []
    return sorted(path for path in folder.iterdir() if path.suffix.lower() == suffix and path.name[0] != ".")


def read_files(folder: Path | None) -> dict[str, str]:
    """The shipped files, less those that `folder` overrides, and then the folder's own."""
    if folder and folder.resolve() == POLICIES.resolve():
        folder = None
    try:
        paths = {SHIPPED + path.name: path for path in files_in(POLICIES)}
        names = [path.name for path in paths.values()]
        for path in files_in(folder / OVERRIDES) if folder else []:
            if paths.pop(SHIPPED + path.name, None) is None:
                hint = f"{nearest(path.name, names)} Rules of your own go in the folder above"
                raise _unusable(OVERRIDES + path.name, "this override replaces no shipped file", hint)
            paths[OVERRIDES + path.name] = path
        paths |= {path.name: path for path in (files_in(folder) if folder else [])}
        for path in files_in(folder, ".toml") if folder else []:
            if (name := path.name.lower()) in (TALLIES, PATTERNS) and paths.setdefault(name, path) != path:
                raise _unusable(path.name, f"there is also {quoted(paths[name].name)}", "keep one of them")
        return {name: read_text(path, name) for name, path in paths.items()}
    except OSError as error:
        raise _unusable(str(error.filename), f"cannot be read: {error.strerror}", None) from None


def read_text(path: Path, name: str) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise _unusable(name, f"the file is over {MAX_FILE_BYTES // 2**20} MiB", "split it")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise _unusable(name, "the file is not UTF-8", "save it as UTF-8") from None


def _unusable(name: str, message: str, hint: str | None) -> InvalidPolicy:
    return InvalidPolicy([Finding("error", name, 1, message, hint)])


def parse_files(files: Files) -> tuple[list[SourceRule], list[Finding]]:
    """Every rule that parses, and an error for each that does not. Cedar itself gives no positions."""
    rules, findings = [], []
    for name, text in files.items():
        for line, source in () if name in (TALLIES, PATTERNS) else _statements(text):
            parsed = _parse(name, line, source)
            if isinstance(parsed, Finding):
                findings.append(parsed)
            else:
                rules.append(parsed)
    return rules, findings


def _statements(text: str) -> Iterator[tuple[int, str]]:
    start, line, counted = None, 1, 0
    for token in _TOKEN.finditer(text):
        if start is None and not token[0].startswith("//"):
            start = token.start()
            line, counted = line + text.count("\n", counted, start), start
        if start is not None and token[0] == ";":
            yield line, text[start : token.end()]
            start = None
    if start is not None:
        yield line, text[start:].rstrip()


@lru_cache(maxsize=4096)
def _parse(file: str, line: int, source: str) -> SourceRule | Finding:
    too_deep = Finding(
        "error", file, line, "the rule is too long or nests too deeply", "split it, or use a set"
    )
    if _too_large(source):
        return too_deep
    try:
        parsed = msgspec.json.decode(cedarpy.policies_to_json_str(source))
        if not parsed["staticPolicies"]:
            return Finding(
                "error", file, line, "templates are not supported", "replace `?principal` or `?resource`"
            )
        (policy,) = parsed["staticPolicies"].values()
        condition = simplify(_condition(policy), lambda _: None)
    except RecursionError:
        return too_deep
    except ValueError as error:
        return _parse_error(file, line, source, str(error))
    if depth(condition) > MAX_DEPTH:
        return too_deep
    notes = policy.get("annotations", {})
    head = policy["action"]
    return SourceRule(
        id=notes.get("id") or "",
        file=file,
        line=line,
        source=source,
        effect=policy["effect"],
        message=notes.get("message"),
        hint=notes.get("hint"),
        approver=notes.get("approval"),
        shadow="shadow" in notes,
        annotations=notes,
        scope=None if head["op"] == "All" else frozenset(uid["id"] for uid in _named(head)),
        condition=condition,
    )


def _too_large(source: str) -> bool:
    level = operators = 0
    for token in _TOKEN.findall(source):
        level += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        operators += token in _NESTING
        if level > MAX_DEPTH or operators > MAX_OPERATORS:
            return True
    return False


def _named(head: dict[str, Any]) -> list[dict[str, str]]:
    return head["entities"] if "entities" in head else [head["entity"]]


def _condition(policy: dict[str, Any]) -> Expr:
    parts: list[Expr] = []
    for variable in ("principal", "action", "resource"):
        head, left = policy[variable], {"Var": variable}
        if head["op"] == "is":
            parts.append({"is": {"left": left, "entity_type": head["entity_type"]}})
            head = {"op": "in", **head["in"]} if "in" in head else {"op": "All"}
        if head["op"] != "All":
            named = [{"Value": {"__entity": uid}} for uid in _named(head)]
            parts.append(
                {head["op"]: {"left": left, "right": named[0] if "entity" in head else {"Set": named}}}
            )
    for clause in policy["conditions"]:
        parts.append(clause["body"] if clause["kind"] == "when" else {"!": {"arg": clause["body"]}})
    return joined("&&", parts)


def _parse_error(file: str, line: int, source: str, error: str) -> Finding:
    """The fault is on the first line at whose end the rule has any fault but being unfinished."""
    lines = source.split("\n")
    offset = len(lines) - 1
    for count in range(min(len(lines), 200)):
        try:
            cedarpy.PolicySet.from_str("\n".join(lines[: count + 1]))
        except ValueError as early:
            if "end of input" not in str(early):
                offset = count
                break
    named = re.search(r"`([^`]+)`", error)
    if named and "unexpected" not in error:
        # Cedar finds such faults only once it has the whole rule.
        offset = next((index for index, text in enumerate(lines) if named[1] in text), offset)
    code = re.sub(r'"(?:[^"\\]|\\.)*"|//.*', "", lines[offset])
    hint = next((hint for pattern, hint in _PARSE_HINTS if re.search(pattern, code)), None)
    if "end of input" in error:
        hint = "close every bracket, and end the rule with `;`"
    shape = "a rule reads: forbid (principal, action in …, resource) when { … };"
    return Finding("error", file, line + offset, " ".join(error.split())[:300], hint or shape)
