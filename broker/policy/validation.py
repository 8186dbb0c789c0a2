"""What stops rules from loading: Cedar's strict validation, and the mistakes that it lets through."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import cedarpy

from broker.arguments.cedar_types import Type
from broker.domain.errors import nearest, quoted
from broker.policy import messages
from broker.policy.annotations import annotation_errors
from broker.policy.expressions import (
    Situation,
    entity_of,
    path_of,
    reads,
    simplify,
    split,
    strings_of,
    walk,
)
from broker.policy.patterns import BUILT_IN_KINDS
from broker.policy.request import ATTRIBUTES
from broker.policy.rules import TALLIES, Files, Finding, SourceRule
from broker.policy.schema import (
    PLACEHOLDER,
    RELEASE,
    RESOURCE_TYPES,
    Actions,
    groups_of,
    literal,
    partial_schema,
    with_placeholder,
)
from broker.policy.tallies import BYTES, Tally, mismatches

_TYPE_HINTS = (
    ("applicable action", "a group is tested with `action in`, not `action ==`"),
    ("optional attribute", "test it first, as in `context has user && …` or `context.input has name && …`"),
    ("saw decimal", 'a `number` is a decimal: compare it as in `.greaterThan(decimal("100.0"))`'),
    ("Long and decimal", 'a `number` is a decimal: compare it with `decimal("100.0")`'),
    (
        "expected decimal but saw Long",
        'compare an integer with `<` or `>`, and a decimal with `decimal("1.0")`',
    ),
    ("saw Set", "test a set with `.contains`; for a list of paths, declare `paths` and test `context.path`"),
    ('Action::"release"', 'a release has no `input`: scope the rule, as in `action == Action::"TOOL"`'),
    ("in context for", "not every tool in the rule's scope has it: narrow `action`, or test it with `has`"),
    ("on entity type", "not every resource has it: write `resource is Record`, or test it with `has`"),
    ("decimal", 'a decimal has a point and one to four places, as in `decimal("100.0")`'),
)


class Vocabulary:
    """What rules can name: actions with the tools that each stands for, tallies, and kinds of text."""

    def __init__(self, actions: Actions, tallies: Mapping[str, Tally], patterns: Iterable[str]) -> None:
        self.actions = with_placeholder(actions)
        self.tallies = tallies
        self.tally_types = {name: tally.kind(actions) for name, tally in tallies.items()}
        self.kinds = (*BUILT_IN_KINDS, *patterns)
        self.members: dict[str, list[str]] = {RELEASE: []}
        for name, action in self.actions.items():
            for member_of in (name, *action.groups):
                self.members.setdefault(member_of, []).append(name)

    def knows_scope(self, rule: SourceRule) -> bool:
        return rule.scope is None or rule.scope <= self.members.keys()

    def covered(self, rule: SourceRule) -> list[str]:
        """The tools that the rule's head covers."""
        if rule.scope is None:
            return list(self.actions)
        return sorted({tool for name in rule.scope for tool in self.members.get(name, ())})

    def distinct(self, rule: SourceRule) -> tuple[str, ...]:
        """One of each kind of covered tool. Rules tell them apart by the actions named, and by `input`."""
        reads_input = any(path[:2] == ("context", "input") for path in reads(rule.condition))
        kinds: dict[object, str] = {}
        for tool in self.covered(rule):
            kind = tool if reads_input else rule.actions.intersection((tool, *self.actions[tool].groups))
            kinds.setdefault(kind, tool)
        return tuple(kinds.values())


def validate(rules: Sequence[SourceRule], vocabulary: Vocabulary, files: Files) -> list[Finding]:
    """Every error, in the order of the files."""
    errors: dict[SourceRule, list[Finding]] = {}
    first_with: dict[str, SourceRule] = {}
    for rule in rules:
        errors[rule] = [*_names(rule, vocabulary), *_attributes(rule, vocabulary), *_kinds(rule, vocabulary)]
    for rule, error in _typecheck([rule for rule in rules if not errors[rule]], vocabulary):
        errors[rule] = errors[rule] or [error]
    for rule in rules:
        errors[rule] += [
            *annotation_errors(rule, first_with.setdefault(rule.id, rule), vocabulary.kinds),
            *_placeholders(rule, vocabulary),
        ]
    labels = {rule.label for rule in rules if rule.label}
    in_tallies = [
        mistake.finding(files, TALLIES, "tally", name)
        for name, tally in vocabulary.tallies.items()
        for mistake in mismatches(tally, vocabulary.actions, labels)
    ]
    return [error for found in (*errors.values(), in_tallies) for error in dict.fromkeys(found)]


def _names(rule: SourceRule, vocabulary: Vocabulary) -> Iterator[Finding]:
    types = ("Client", "Action", *RESOURCE_TYPES)
    for node in walk(rule.condition):
        kind, name = entity_of(node) or (node.get("is", {}).get("entity_type"), None)
        if kind is not None and kind not in types:
            yield rule.finding("error", f"there is no entity type {quoted(kind)}", nearest(kind, types), kind)
        elif kind == "Action" and name is not None and name not in vocabulary.members:
            domain = f"domain:{name.removesuffix('.*')}"  # A grant writes this group as `NAME.*`.
            known = vocabulary.members.keys() - {PLACEHOLDER}
            hint = nearest(domain if domain in known else name, known)
            yield rule.finding("error", f"there is no tool or group {quoted(name)}", hint, name)
        elif "has" in node and not path_of(node["has"]["left"]):
            hint = "put `has` straight after a name such as `context.input`"
            yield rule.finding("error", "this use of `has` cannot be checked", hint, "has")


def _attributes(rule: SourceRule, vocabulary: Vocabulary) -> Iterator[Finding]:
    """Cedar accepts any name after `has`, and the rule then silently never applies."""
    if not vocabulary.knows_scope(rule):
        return
    for path in dict.fromkeys(reads(rule.condition)):
        problem = None
        if path == ("context",):
            problem = "`context` cannot be used as a whole", "name one of its attributes"
        elif path[:2] == ("context", "input"):
            problem = _unknown_argument(path[2:], rule, vocabulary) or _hidden_argument(
                path, rule, vocabulary
            )
        elif path[:2] == ("context", "tally"):
            problem = (
                _unknown_tally(path[2], vocabulary) or _tally_at_release(path[2], rule, vocabulary)
                if path[2:]
                else _tallies_as_a_whole(rule)
            )
        else:
            shape = ATTRIBUTES
            for index, step in enumerate(path):
                if step not in (shape or ()):
                    problem = f"`{'.'.join(path[:index])}` has no {quoted(step)}", nearest(step, shape or ())
                    break
                shape = shape[step]
        if problem:
            yield rule.finding("error", *problem, near=path[-1])


def _kinds(rule: SourceRule, vocabulary: Vocabulary) -> Iterator[Finding]:
    """A pattern that is renamed or removed must not leave its rule in force, and idle."""
    for operator, body in map(split, walk(rule.condition)) if rule.scans else ():
        if operator.startswith("contains") and path_of(body["left"]) == ("context", "found"):
            for kind in sorted({*(strings_of(body["right"]) or ())} - {*vocabulary.kinds}):
                message = f"there is no kind of text {quoted(kind)}, built in or in patterns.toml"
                yield rule.finding("error", message, nearest(kind, vocabulary.kinds), kind)


def _unknown_tally(name: str, vocabulary: Vocabulary) -> tuple[str, str] | None:
    if name in vocabulary.tallies:
        return None
    hint = nearest(name, vocabulary.tallies) if vocabulary.tallies else f"define it in policies/{TALLIES}"
    return f"there is no tally {quoted(name)}", hint


def _tally_at_release(name: str, rule: SourceRule, vocabulary: Vocabulary) -> tuple[str, str] | None:
    tally, release = vocabulary.tallies[name], Situation(RELEASE, ())
    read = reads(simplify(rule.condition, release.oracle))
    if tally.reads_input_key and tally.sum != BYTES and ("context", "tally", name) in read:
        hint = 'scope the rule to calls, as in `action == Action::"TOOL"`'
        return f"the tally {quoted(name)} is kept by an argument, and a release has no `input`", hint
    return None


def _tallies_as_a_whole(rule: SourceRule) -> tuple[str, str] | None:
    """Only the tallies that a rule names are looked up for it."""
    whole = ("context", "tally")
    tests = sum(path_of({".": node["has"]}) == whole for node in walk(rule.condition) if "has" in node)
    if list(reads(rule.condition)).count(whole) == tests:
        return None
    return "`context.tally` cannot be used as a whole", "name one tally"


def _unknown_argument(
    steps: Sequence[str], rule: SourceRule, vocabulary: Vocabulary
) -> tuple[str, str] | None:
    tools = vocabulary.covered(rule)
    if not vocabulary.knows_scope(rule):
        return None  # The unknown action is the error.
    if not tools:
        return "a release has no `input`", "put the rule on the call, or test `context.tool`"
    if tools == [PLACEHOLDER]:
        return None  # The names are checked when the group gets its first tool.
    types: list[Type] = [vocabulary.actions[tool].input for tool in tools]
    for index, step in enumerate(steps):
        name = quoted(".".join(steps[: index + 1]))
        if found := [record.fields[step] for record in types if step in record.fields]:
            types = found
        elif any(step in record.hidden for record in types):
            return f"rules cannot see the argument {name}", "it is redacted, or has no single type in Cedar"
        else:
            subject = f"`{tools[0]}` has no" if len(tools) == 1 else "no tool in the rule's scope has the"
            return f"{subject} argument {name}", nearest(
                step, {key for record in types for key in record.fields}
            )
    return None


def _hidden_argument(
    path: tuple[str, ...], rule: SourceRule, vocabulary: Vocabulary
) -> tuple[str, str] | None:
    """An argument that some tools show to rules and one does not would slip past the rule on that one."""
    for tool in vocabulary.covered(rule):
        action = vocabulary.actions[tool]
        record, steps = action.input, list(path[2:])
        while steps and steps[0] in record.fields:
            record = record.fields[steps.pop(0)]
        if steps and steps[0] in record.hidden:
            situation = Situation(tool, action.groups, tool)
            if path in reads(simplify(rule.condition, situation.oracle, keep_errors=False)):
                hint = (
                    f"it is redacted or untyped there: add `unless {{ action == Action::{literal(tool)} }}`"
                )
                return f"rules cannot see the argument {quoted('.'.join(path[2:]))} of {quoted(tool)}", hint
    return None


def _placeholders(rule: SourceRule, vocabulary: Vocabulary) -> Iterator[Finding]:
    for annotation in ("message", "hint"):
        for name in messages.PLACEHOLDER.findall(rule.annotations.get(annotation) or ""):
            if name.startswith("input."):
                if problem := _unknown_argument(name.split(".")[1:], rule, vocabulary):
                    yield rule.finding("error", f"in `@{annotation}`, {problem[0]}", problem[1], annotation)
            elif name.startswith("tally."):
                tally = name.removeprefix("tally.")
                unread = (
                    f"the rule does not read the tally {quoted(tally)}",
                    "name one that its condition tests",
                )
                if problem := None if tally in rule.tallies else _unknown_tally(tally, vocabulary) or unread:
                    yield rule.finding("error", f"in `@{annotation}`, {problem[0]}", problem[1], annotation)
            elif name not in messages.NAMES:
                bare = name.removeprefix("context.").removeprefix("grant.")
                hint = (
                    f"did you mean `{bare}`?"
                    if bare.startswith(("input.", "tally."))
                    else nearest(bare, messages.NAMES)
                )
                yield rule.finding(
                    "error", f"`@{annotation}` has the unknown placeholder `{{{name}}}`", hint, annotation
                )


def _typecheck(rules: Sequence[SourceRule], vocabulary: Vocabulary) -> Iterator[tuple[SourceRule, Finding]]:
    """Cedar checks every rule against every action of a schema, so each gets only those that matter to it."""
    batches: dict[tuple[str, ...], list[SourceRule]] = {}
    for rule in rules:
        batches.setdefault(vocabulary.distinct(rule), []).append(rule)
    for tools, batch in batches.items():
        actions = {tool: vocabulary.actions[tool] for tool in tools}
        bare = {"call", *groups_of(actions)}.union(*(rule.actions for rule in batch))
        schema = partial_schema(actions, sorted(bare - {RELEASE, *actions}), vocabulary.tally_types)
        result = cedarpy.validate_policies("\n".join(rule.source for rule in batch), schema)
        for error in sorted(result.errors, key=str):
            rule = batch[int(error.policy_id.removeprefix("policy") or 0)]
            text = " ".join(re.sub(r"for policy `\w+`, ", "", error.error).split())[:300]
            hint = next(
                (hint for clue, hint in _TYPE_HINTS if clue in text),
                "`broker policy schema` prints the types",
            )
            attribute = re.search(r"attribute `(?:[^`]*\.)?([^`]+)`", text)
            near = attribute[1] if attribute else "when" if "when" in rule.source else "unless"
            yield rule, rule.finding("error", text, hint, near)
