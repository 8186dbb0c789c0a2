"""What `policy check` says of tallies, labels, parsed arguments and the annotations that go with them.

A finding that a rule written for release 0.1.0 can have is a note, so that it fails nobody's check.
"""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

from msgspec.structs import replace

from broker.domain.errors import quoted
from broker.domain.tools import Catalog
from broker.policy.annotations import ANNOTATIONS, LATER_ANNOTATIONS
from broker.policy.engine import Policy
from broker.policy.expressions import path_of, reads, walk
from broker.policy.rules import OVERRIDES, PATTERNS, TALLIES, Finding, SourceRule, files_in
from broker.policy.schema import RELEASE
from broker.policy.tables import Mistake
from broker.policy.tallies import KEYABLE, SUMMABLE, Tally, covers, field_type
from broker.policy.validation import Vocabulary
from broker.review.proof.files import GUARANTEES
from broker.review.recorded import DECLARED_BY
from broker.review.testing import TESTS

_LOOKS = (
    (
        re.compile(r"://|^(https?|www\.)"),
        "a URL",
        'declare `urls = ["{}"]` for the tool, and test `context.url.host`',
    ),
    (
        re.compile(r"@[\w*-]+\.[\w.*-]+$"),
        "a mail address",
        'declare `emails = ["{}"]` for the tool, and test `context.email.domain`',
    ),
    (
        re.compile(
            r"\b(SELECT|INSERT|UPDATE|DELETE|DROP|ALTER|TRUNCATE)\b"
            r"|(?i:^select\b|\b(insert into|delete from|(drop|alter|create) table)\b)"
        ),
        "SQL",
        'declare `sql = {{ {} = "postgres" }}` for the tool, and test `context.sql.kinds` and `.tables`',
    ),
)


def unread_files(folder: Path) -> Iterator[Finding]:
    """Files that look like part of the set, and are not."""
    loaded = {*files_in(folder), *files_in(folder / OVERRIDES), *files_in(folder / GUARANTEES)}
    own_sets = {path for path in folder.glob("[!.]*") if _is_own_set(path)}
    for path in sorted({*folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")} - loaded):
        name, in_own_set = path.relative_to(folder).as_posix(), path.parent in own_sets
        if path in own_sets:
            hint = "it is a set of its own: name it with --policies, or move its files up"
            yield Finding("note", name, 1, "this folder is not loaded", hint)
        elif not in_own_set and ".cedar" in map(str.lower, path.suffixes):
            hint = "rules are read from `*.cedar` and `overrides/*.cedar` alone"
            yield Finding("warning", name, 1, "this file is not loaded", hint)
        elif not (in_own_set or name.startswith(TESTS)) and (table := _table_meant(name)):
            yield Finding("note", name, 1, "this file is not loaded", f"only `{table}`, beside the rules, is")


def _is_own_set(path: Path) -> bool:
    has_parts = any((path / part).exists() for part in (TESTS, OVERRIDES, TALLIES, PATTERNS))
    return has_parts and f"{path.name}/" not in (TESTS, OVERRIDES, GUARANTEES) and bool(files_in(path))


def _table_meant(name: str) -> str | None:
    if name.lower() in (TALLIES, PATTERNS) or ".toml" not in name.lower():
        return None
    stem = name.lower().rpartition("/")[2].partition(".")[0]
    meant = get_close_matches(stem, ("tallies", "tally", "patterns"), 1, 0.8)
    return (PATTERNS if meant == ["patterns"] else TALLIES) if meant else None


def advice_on(
    rule: SourceRule, rules: Sequence[SourceRule], catalog: Catalog, vocabulary: Vocabulary
) -> Iterator[Finding]:
    for name in rule.annotations:
        close = get_close_matches(name.lower(), LATER_ANNOTATIONS, 1, 0.75)
        if close and name not in (*ANNOTATIONS, *LATER_ANNOTATIONS):
            yield rule.finding("note", f"`@{name}` has no effect", f"did you mean `@{close[0]}`?", name)
    if rule.quorum > (size := catalog.group_sizes.get(rule.approver or "", rule.quorum)):
        message = f"it needs {rule.quorum} approvers, and the group {quoted(rule.approver)} has {size}"
        yield rule.finding("fault", message, "add people to it; the owner does not count", "quorum")
    for label in sorted({r.label for r in rules if r.label and f"label:{r.label}" in rule.actions}):
        message = f"the group `label:{label}` holds no call to which a rule adds that label"
        yield rule.finding("note", message, f'test `context.labels.contains("{label}")`', f"label:{label}")
    yield from _undeclared(rule, vocabulary)
    yield from _loose_patterns(rule)


def _undeclared(rule: SourceRule, vocabulary: Vocabulary) -> Iterator[Finding]:
    read, actions = {path[:2] for path in reads(rule.condition)}, vocabulary.actions
    for fact, key in DECLARED_BY.items():
        if ("context", fact) in read and not any(key in actions[t].parsed for t in vocabulary.covered(rule)):
            message = f"it reads `context.{fact}`, and no tool in its scope declares `{key}`"
            hint = "the owner declares them in broker.toml"
            if rule.scope == frozenset({RELEASE}):
                hint = "a release has no arguments: put the rule on the call"
            # A rule on a group may be waiting for its tools; one that names its tools has missed them.
            names_tools = rule.scope and rule.scope <= {RELEASE, *actions}
            yield rule.finding("fault" if names_tools else "warning", message, hint, fact)


def _loose_patterns(rule: SourceRule) -> Iterator[Finding]:
    for like in (node["like"] for node in walk(rule.condition) if "like" in node):
        path = path_of(like["left"]) or ()
        text = "".join("*" if part == "Wildcard" else part["Literal"] for part in like["pattern"])
        for look, what, better in _LOOKS if path[:2] == ("context", "input") else ():
            if look.search(text):
                message = f"`like {quoted(text)[1:-1]}` tests {what} as text, which other spellings get past"
                yield rule.finding("note", message, better.format(".".join(path[2:])), "like")
                break


def advice_on_tallies(policy: Policy) -> Iterator[Finding]:
    read = {name for rule in policy.rules for name in rule.tallies}
    for name, tally in policy.tallies.items():
        mistakes = list(_lacking(policy, tally))
        if name not in read:
            mistakes.append(Mistake(None, "no rule reads it", "a tally limits nothing until a `forbid` does"))
        for mistake in mistakes:
            yield replace(mistake.finding(policy.files, TALLIES, "tally", name), severity="warning")


def _lacking(policy: Policy, tally: Tally) -> Iterator[Mistake]:
    def has(tool: str, field: str | None, kinds: tuple[str, ...]) -> bool:
        return (found := field_type(policy.actions, tool, field)) is not None and found.kind in kinds

    lacking: dict[str, list[str]] = {"sum": [], "per": []}
    sums_input = (tally.sum or "").startswith("input.")
    for tool, action in policy.actions.items() if sums_input or tally.reads_input_key else ():
        situation = policy.situation("call", tool)
        labels = [rule.label for rule in policy.rules if rule.label and rule.covers(situation)]
        counts = covers(tally.tools, tool, action.groups, labels)
        if counts and sums_input and not has(tool, tally.sum, SUMMABLE):
            lacking["sum"].append(tool)
        resets = covers(tally.reset_by, tool, action.groups, labels)
        needs_key = counts or resets or tally.name in policy.needs("call", tool).tallies
        if needs_key and not all(has(tool, field, KEYABLE) for field in tally.key_fields(tool)):
            lacking["per"].append(tool)
    for key, tools in lacking.items():
        if tools:
            named = ", ".join(map(quoted, tools[:3])) + (f" and {len(tools) - 3} more" if tools[3:] else "")
            message = f"calls of {named} will be denied, for lack of the argument in `{key}`"
            yield Mistake(key, message, "narrow the tally's tools, and the scope of the rules that read it")
