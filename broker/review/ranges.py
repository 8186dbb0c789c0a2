"""The values that a tool's JSON Schema lets an argument have, as a test that logic.py can weigh.

The test holds for every value that Cedar can be given. Whatever is not understood is left open.
"""

from collections.abc import Iterator
from math import ceil, floor
from typing import Any, NamedTuple

import msgspec

from broker.arguments.cedar_types import MAX_NESTING, MAX_STEPS, Type, as_list, decimal_units, referenced
from broker.domain.errors import quoted
from broker.domain.tools import ToolSpec
from broker.policy.expressions import FALSE, TRUE, Expr, joined, reads, simplify
from broker.review.logic import satisfiable

_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
_LARGEST = 10**14
"""Near the ends of its range, a decimal stands for all numbers beyond."""


class Range(NamedTuple):
    steps: tuple[str, ...]
    test: Expr
    keywords: list[str]
    """What the schema says, for a message."""

    def __str__(self) -> str:
        return f"for {quoted('.'.join(self.steps))} " + ", ".join(quoted(each) for each in self.keywords[:4])


def ranges_in(condition: Expr, tool: ToolSpec, declared: Type) -> Iterator[Range]:
    """One for each number or string that `condition` reads from the arguments, and the schema narrows."""
    for path in dict.fromkeys(reads(condition)):
        steps = path[2:]
        # A path is resolved after it was validated.
        if path[:2] != ("context", "input") or not steps or steps[0] in tool.paths:
            continue
        kind, defaults = _kind_and_defaults(declared, steps)
        if kind not in ("String", "Long", "decimal"):
            continue
        reader = _Reader(tool.input_schema, path, kind)
        # A default is filled in, whether or not its own schema allows it.
        either = [reader.read(tool.input_schema, steps, 0), *map(reader.equals, defaults)]
        test = simplify(joined("||", either), lambda _: None)
        if test != TRUE and satisfiable(test):
            yield Range(steps, test, list(reader.keywords))


def _kind_and_defaults(declared: Type, steps: tuple[str, ...]) -> tuple[str | None, list[Any]]:
    defaults: list[Any] = []
    for step in steps:
        if step not in declared.fields:
            return None, []
        defaults = [record[step] for record in (*defaults, declared.defaults) if step in (record or ())]
        declared = declared.fields[step]
    return declared.kind, defaults


class _Reader:
    def __init__(self, root: dict[str, Any], path: tuple[str, ...], kind: str) -> None:
        self._root, self._kind = root, kind
        self._steps_left = MAX_STEPS
        self._subject: Expr = {"Var": path[0]}
        for step in path[1:]:
            self._subject = {".": {"left": self._subject, "attr": step}}
        self.keywords: dict[str, None] = {}

    def read(self, schema: Any, steps: tuple[str, ...], nesting: int) -> Expr:
        self._steps_left -= 1
        if not isinstance(schema, dict) or self._steps_left < 0 or nesting > MAX_NESTING:
            return TRUE
        if "$ref" in schema:  # Draft 7 ignores all that stands beside it.
            return self.read(referenced(self._root, schema["$ref"]), steps, nesting + 1)
        if schema.get("type") == "null":  # Null is absent, so no rule compares it.
            return FALSE
        parts = [self.read(part, steps, nesting + 1) for part in as_list(schema.get("allOf"))]
        for keyword in ("anyOf", "oneOf"):
            if options := as_list(schema.get(keyword)):
                parts.append(joined("||", [self.read(option, steps, nesting + 1) for option in options]))
        if not steps:
            parts += self._own_tests(schema)
        elif isinstance(properties := schema.get("properties"), dict):
            parts.append(self.read(properties.get(steps[0]), steps[1:], nesting + 1))
        return joined("&&", parts)

    def _own_tests(self, schema: dict[str, Any]) -> Iterator[Expr]:
        for keyword, value in schema.items():
            if keyword in ("const", "enum"):
                yield joined(
                    "||", [self.equals(each) for each in ([value] if keyword == "const" else as_list(value))]
                )
            elif keyword in _BOUNDS and self._kind != "String" and _is_modest(value):
                yield self._bound(_BOUNDS[keyword], value)
            else:
                continue
            self.keywords[f"{keyword}: {msgspec.json.encode(value).decode()}"] = None

    def equals(self, value: Any) -> Expr:
        if value is None:
            return FALSE
        if self._kind == "String":
            return self._test("==", value) if isinstance(value, str) else FALSE
        if not _is_modest(value):
            return TRUE
        return self._test("==", decimal_units(value) if self._kind == "decimal" else int(value))

    def _bound(self, operator: str, value: float) -> Expr:
        if self._kind == "Long":
            return self._test(operator, ceil(value) if operator in (">=", "<") else floor(value))
        # Rounding goes to odd units, so a number on the near side of an odd bound can land on it.
        units = decimal_units(value)
        return self._test(operator[0] + "=" if units % 2 else operator, units)

    def _test(self, operator: str, constant: object) -> Expr:
        return {operator: {"left": self._subject, "right": {"Value": constant}}}


def _is_modest(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST
