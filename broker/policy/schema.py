"""The Cedar schema: the shipped file, and an action for each tool."""

import re
from collections.abc import Iterable, Mapping
from functools import cache

from msgspec import Struct

from broker.arguments.cedar_types import Type, input_type
from broker.domain.tools import BANDS, BUILTIN_DOMAINS, CONTENT_KEYS, Catalog, ToolSpec
from broker.shipped import SCHEMAS

RELEASE = "release"
PLACEHOLDER = "(no tool)"
"""An action that cannot be called. It fills the groups with no tool, on which no rule would validate."""

RESOURCE_TYPES = ("Workspace", "Task", "Record", "Session")
COMMON_LABELS = ("private", "outbound", "untrusted")
_COMMON_GROUPS = (
    "call",
    "writes",
    "discloses",
    *(f"band:{band}" for band in BANDS),
    *(f"domain:{domain}" for domain in sorted(BUILTIN_DOMAINS)),
    *(f"label:{label}" for label in COMMON_LABELS),
)


class Action(Struct, frozen=True, omit_defaults=True):
    """All that a decision needs to know of a tool."""

    groups: tuple[str, ...]
    input: Type
    parsed: dict[str, tuple[str, ...]] = {}
    """The arguments that are declared in each of `urls`, `emails`, `sql` and `commands`."""


Actions = Mapping[str, Action]
TallyTypes = Mapping[str, str]
"""`Long` or `decimal`, by name."""


def actions_of(catalog: Catalog) -> dict[str, Action]:
    return {tool.id: _action(tool) for tool in sorted(catalog.tools, key=lambda tool: tool.id)}


def _action(tool: ToolSpec) -> Action:
    groups = ["call", f"domain:{tool.domain}", f"band:{tool.band}"]
    groups += ["writes"] * tool.writes + ["discloses"] * tool.discloses + ["external"] * tool.external
    groups += [f"label:{label}" for label in sorted(set(tool.labels))]
    parsed = {key: tuple(sorted(names)) for key in CONTENT_KEYS if (names := getattr(tool, key))}
    return Action(tuple(groups), input_type(tool.input_schema, tool.redact), parsed)


def with_placeholder(actions: Actions) -> dict[str, Action]:
    filled = {group for action in actions.values() for group in action.groups}
    empty = tuple(group for group in _COMMON_GROUPS if group not in filled)
    return {**actions, PLACEHOLDER: Action(empty, Type("Record"))}


def groups_of(actions: Actions) -> list[str]:
    return sorted({group for action in actions.values() for group in action.groups})


def schema_text(actions: Actions, tallies: TallyTypes) -> str:
    everything = with_placeholder(actions)
    return partial_schema(everything, groups_of(everything), tallies)


def partial_schema(actions: Actions, bare: Iterable[str], tallies: TallyTypes) -> str:
    """A schema in which only `actions` and `release` can be requested, and `bare` are only declared."""
    base, context = _shipped()
    members = ", ".join(f"{literal(name)}: {kind}" for name, kind in tallies.items())
    base = base.replace("type Tallies = {};", f"type Tallies = {{{members}}};")
    parts = [base, *(f"action {literal(name)};" for name in bare)]
    for name, action in actions.items():
        groups = ", ".join(map(literal, action.groups or ["call"]))
        parts.append(
            f"\naction {literal(name)} in [{groups}] appliesTo {{\n"
            f"  principal: Client,\n  resource: [{', '.join(RESOURCE_TYPES)}],\n"
            f"  context: {{\n    input: {type_text(action.input)},\n    {context}\n  }}\n}};"
        )
    return "\n".join(parts) + "\n"


@cache
def _shipped() -> tuple[str, str]:
    """The shipped schema, and its context's attributes on one line: Cedar cannot extend a record type."""
    base = (SCHEMAS / "broker.cedarschema").read_text("utf-8")
    attributes = base.partition("type Context = {")[2].partition("\n};")[0]
    return base, " ".join(re.sub(r"//.*", "", attributes).split())


def type_text(declared: Type) -> str:
    if declared.element:
        return f"Set<{type_text(declared.element)}>"
    if declared.kind != "Record":
        return declared.kind
    fields = (
        f"{literal(name)}{'' if name in declared.required else '?'}: {type_text(field)}"
        for name, field in declared.fields.items()
    )
    return "{" + ", ".join(fields) + "}"


def literal(text: str) -> str:
    """Anyone's text as a Cedar string."""
    return '"' + re.sub(r'[^ -~]|["\\]', lambda match: f"\\u{{{ord(match[0]):x}}}", text) + '"'
