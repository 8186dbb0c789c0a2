"""A diff for people: on a terminal, in a pull request, and as policy tests."""

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import tomlkit
from msgspec import json

from broker.cli.common import counted, printable
from broker.cli.policy_options import say

if TYPE_CHECKING:
    from broker.review.proof.diff import Change, Diff

MAX_NAMED = 20
"""Of the tools that share a finding."""


def inline(example: dict[str, Any]) -> str:
    rest = {name: value for name, value in example.items() if name not in ("tool", "action", "lenient")}
    return json.format(json.encode(rest), indent=0).decode()


def as_tests(tests: Iterable[tuple[str, dict[str, Any], str]]) -> str:
    """From the name, the example and the decision of each."""
    return "\n".join(
        "[[test]]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in fields.items())
        for fields in ({"name": name, **example, "expect": decision} for name, example, decision in tests)
    )


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{tomlkit.key(key).as_string()} = {_toml(member)}" for key, member in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):
        return (
            '"'
            + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in value)
            + '"'
        )
    return str(tomlkit.item(value).as_string())


def _grouped(found: "Diff") -> Iterator[tuple["Change", list[str]]]:
    """Changes that differ only in the tool and its example, with those tools."""
    groups: dict[tuple[str, ...], list[Change]] = {}
    for change in sorted(found.changes, key=lambda change: change.kind):
        groups.setdefault((change.kind, change.action, *_sides(change)), []).append(change)
    return ((alike[0], [change.tool for change in alike]) for alike in groups.values())


def _doubts(found: "Diff") -> dict[str, list[str]]:
    tools: dict[str, list[str]] = {}
    for each in found.unproved:
        tools.setdefault(each.reason, []).append(each.tool)
    return tools


def _sides(change: "Change") -> list[str]:
    sides = (
        (change.before, change.rules_before, change.terms_before),
        (change.after, change.rules_after, change.terms_after),
    )
    return [
        decision + (f" by {', '.join(rules)}" if rules else "") + (f" ({'; '.join(terms)})" if terms else "")
        for decision, rules, terms in sides
    ]


def _heading(change: "Change") -> str:
    if change.before == change.after:
        return "gated differently" if change.kind == "gated" else "results masked differently"
    return f"{'results' if change.action == 'release' else 'calls'} newly {change.kind}"


def _named(tools: list[str]) -> str:
    return ", ".join(tools[:MAX_NAMED]) + (f" and {len(tools) - MAX_NAMED} more" if tools[MAX_NAMED:] else "")


def _summary(found: "Diff") -> str:
    changed = {change.tool for change in found.changes}
    parts = [f"{counted(len(changed), 'tool')} changed"] if changed else []
    parts += [f"{len({each.tool for each in found.unproved})} unproved"] if found.unproved else []
    same = counted(len(found.unchanged), "other tool" if parts else "tool")
    return ", ".join([*parts, f"nothing changes for any call of {same}"] if found.unchanged else parts)


def print_diff(found: "Diff") -> None:
    for change, tools in _grouped(found):
        before, after = _sides(change)
        say(f"{_heading(change)}: {_named(tools)}", bold=True)
        say(f"example  {change.tool} {inline(change.example)}\nbefore   {before}\nafter    {after}", indent=2)
        if change.caveat:
            say(change.caveat, indent=2)
    for each in found.definitions:
        say(f"{each.kind} {each.change}: {each.name}")
    for reason, tools in _doubts(found).items():
        say(f"unproved: {_named(tools)}\n  {reason}", fg="yellow")
    say(_summary(found))


def as_markdown(found: "Diff") -> str:
    parts = ["## What this change of rules does", f"{_summary(found).capitalize()}."]
    for change, tools in _grouped(found):
        before, after = map(_code, _sides(change))
        test = as_tests([(_heading(change), change.example, change.after)])
        fence = "```" + _longest_ticks(test)
        parts += [f"### {_heading(change).capitalize()}: {_code(_named(tools))}"]
        parts += [f"- Before: {before}\n- After: {after}", f"{fence}toml\n{test}{fence}"]
        parts += [_code(change.caveat)] if change.caveat else []
    if found.definitions:
        lines = (f"- The {each.kind} {_code(each.name)} is {each.change}." for each in found.definitions)
        parts += ["### Definitions", "\n".join(lines)]
    if found.unproved:
        lines = (f"- {_code(_named(tools))}: {_code(reason)}" for reason, tools in _doubts(found).items())
        parts += ["### Unproved", "\n".join(lines)]
    return "\n\n".join(parts)


def _longest_ticks(text: str) -> str:
    return str(max(re.findall("`+", text), key=len, default=""))


def _code(text: str) -> str:
    """Anyone's text, where Markdown gives it no meaning."""
    ticks, space = "`" + _longest_ticks(text), " " * ("`" in text)
    return f"{ticks}{space}{printable(text)}{space}{ticks}"
