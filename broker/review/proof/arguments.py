"""What a tool's JSON Schema ensures of an argument, and a value for one that no rule reads.

The bound holds for every value that Cedar can be given. Whatever is not understood is left open.
"""

from collections.abc import Iterator
from functools import cached_property
from math import ceil, floor
from typing import Any

from msgspec import json

from broker.arguments.cedar_types import (
    MAX_DEPTH,
    MAX_NESTING,
    MAX_STEPS,
    Type,
    as_list,
    decimal_units,
    referenced,
)
from broker.domain.tools import CONTENT_KEYS, ToolSpec
from broker.review.proof.patterns import AtLeast
from broker.review.proof.terms import FALSE, TRUE, Script, Term, all_of, any_of, negated, number, truth
from broker.review.proof.values import Members, Scalar, Unknowns, Value, equal, is_empty, subset

_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
_LARGEST = 10**14
"""Near the ends of its range, a decimal stands for all numbers beyond."""
_MAX_SAMPLE = 100


def value_of(script: Script, given: Any, declared: Type) -> Value | None:
    """A JSON value as Cedar sees it, if that is a scalar or a set of them."""
    match declared.kind:
        case "String" if isinstance(given, str):
            return Scalar("String", script.text(given))
        case "Bool" if isinstance(given, bool):
            return Scalar("Bool", truth(given))
        case "Long" | "decimal" if _is_modest(given):
            return Scalar(
                declared.kind, number(int(given) if declared.kind == "Long" else decimal_units(given))
            )
        case "Set" if declared.element and isinstance(given, list | tuple):
            members = [value_of(script, member, declared.element) for member in given]
            return Members([(TRUE, member) for member in members if member]) if all(members) else None
    return None


class ArgumentBounds:
    """Of one argument, where it is present."""

    def __init__(
        self,
        script: Script,
        tool: ToolSpec,
        whole: Type,
        steps: tuple[str, ...],
        value: Value,
        lengths: bool = True,
    ) -> None:
        self._script, self._root, self._value = script, tool.input_schema, value
        self._steps_left, self._lengths = MAX_STEPS, lengths
        self._enums = ("enum",) if "draft-04" in str(self._root.get("$schema")) else ("enum", "const")
        self.keywords: dict[str, None] = {}
        """What the schema says, for a message."""
        defaults: list[Any] = []
        self._type = whole
        for step in steps:
            defaults = [each[step] for each in (*defaults, self._type.defaults) if step in (each or ())]
            self._type = self._type.fields[step]
        # A path or a URL is rewritten once it is validated, and a default is filled in even if it is invalid.
        is_rewritten = steps[0] in tool.paths or ".".join(steps) in tool.urls
        self.term = (
            TRUE if is_rewritten else any_of(self._read(self._root, steps, 0), *map(self._is, defaults))
        )

    def _read(self, schema: Any, steps: tuple[str, ...], nesting: int) -> Term:
        self._steps_left -= 1
        if not isinstance(schema, dict) or self._steps_left < 0 or nesting > MAX_NESTING:
            return TRUE
        if "$ref" in schema:  # Draft 7 ignores all that stands beside it.
            target = None if self._is_bundle else referenced(self._root, schema["$ref"])
            return self._read(target, steps, nesting + 1)
        if schema.get("type") == "null":  # Null is absent.
            return FALSE
        parts = [self._read(part, steps, nesting + 1) for part in as_list(schema.get("allOf"))]
        for keyword in ("anyOf", "oneOf"):
            if options := as_list(schema.get(keyword)):
                parts.append(any_of(*(self._read(option, steps, nesting + 1) for option in options)))
        if not steps:
            parts += self._own(schema)
        elif isinstance(properties := schema.get("properties"), dict):
            parts.append(self._read(properties.get(steps[0]), steps[1:], nesting + 1))
        return all_of(*parts)

    @cached_property
    def _is_bundle(self) -> bool:
        """Under an inner `$id`, a pointer starts from there and not from the root."""
        return json.encode(self._root).count(b'"$id":') > ("$id" in self._root)

    def _own(self, schema: dict[str, Any]) -> Iterator[Term]:
        value, kind = self._value, self._type.kind
        for keyword, given in schema.items():
            if keyword in self._enums:
                yield any_of(*map(self._is, [given] if keyword == "const" else as_list(given)))
            elif isinstance(value, Unknowns) and (test := self._of_set(value, keyword, schema)):
                yield test
            elif not (isinstance(value, Scalar) and _is_modest(given)):
                continue
            elif keyword in _BOUNDS and kind == "Long":
                bound = ceil(given) if _BOUNDS[keyword] in (">=", "<") else floor(given)
                yield f"({_BOUNDS[keyword]} {value.term} {number(bound)})"
            elif keyword in _BOUNDS and kind == "decimal":
                # Rounding goes to odd units, so a number on the near side of an odd bound can land on it.
                operator, units = _BOUNDS[keyword], decimal_units(given)
                yield f"({operator[0] + '=' if units % 2 else operator} {value.term} {number(units)})"
            elif keyword == "minLength" and kind == "String" and self._lengths and given > 0:
                yield self._script.matches(value.term, AtLeast(int(given)))
            elif keyword == "maxLength" and kind == "String" and self._lengths and given >= 0:
                yield negated(self._script.matches(value.term, AtLeast(int(given) + 1)))
            else:
                continue
            self.keywords[f"{keyword}: {json.encode(given).decode()}"] = None

    def _of_set(self, value: Unknowns, keyword: str, schema: dict[str, Any]) -> Term | None:
        given = schema[keyword]
        if keyword == "minItems" and _is_modest(given) and given > 0 and not value.element.nullable:
            return negated(is_empty(value))
        if keyword == "items" and isinstance(given, dict) and not {"$ref", "prefixItems"} & {*given, *schema}:
            allowed = value_of(self._script, given.get("enum"), self._type)
            return subset(value, allowed) if isinstance(allowed, Members) else None
        return None

    def _is(self, given: Any) -> Term:
        known = value_of(self._script, given, self._type)
        return equal(self._value, known) if known else truth(given is not None)


def _is_modest(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _LARGEST


def declared_arguments(tool: ToolSpec) -> dict[str, tuple[str, ...]]:
    """By the name of the fact that is read from them: `path`, `url` and so on."""
    return {key.removesuffix("s"): tuple(getattr(tool, key)) for key in ("paths", *CONTENT_KEYS)}


def completed(root: dict[str, Any], schema: Any, value: Any = None, depth: int = 0) -> Any:
    """`value` with all that the schema requires, or with no value, a plain one."""
    schema = _flattened(root, schema, 0)
    kind = next((name for name in as_list(schema.get("type")) if name != "null"), schema.get("type"))
    if value is None:
        named = [schema.get("const"), *as_list(schema.get("enum")), *as_list(schema.get("examples"))]
        if named := [each for each in named if each is not None]:
            return named[0]
        if kind in ("integer", "number"):
            low = [floor(schema[key]) + 1 for key in ("exclusiveMinimum",) if _is_modest(schema.get(key))]
            least = schema["minimum"] if _is_modest(schema.get("minimum")) else max([1, *low])
            return min(least, schema["maximum"]) if _is_modest(schema.get("maximum")) else least
        plain = {"boolean": False, "array": [], "object": {}}.get(
            str(kind), {} if "properties" in schema else None
        )
        value = "x" * max(1, _count(schema, "minLength")) if plain is None else plain
    if isinstance(value, list) and depth < MAX_DEPTH:
        padded = value + (value[:1] or [None]) * (_count(schema, "minItems") - len(value))
        return [completed(root, schema.get("items"), item, depth + 1) for item in padded]
    if isinstance(value, dict) and depth < MAX_DEPTH:
        fields = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        names = dict.fromkeys([*map(str, as_list(schema.get("required"))), *value])
        return {name: completed(root, fields.get(name), value.get(name), depth + 1) for name in names}
    return value


def _count(schema: dict[str, Any], keyword: str) -> int:
    return min(int(schema[keyword]), _MAX_SAMPLE) if _is_modest(schema.get(keyword)) else 0


def _flattened(root: dict[str, Any], schema: Any, nesting: int) -> dict[str, Any]:
    """With the keywords of what it refers to, or of its first variant."""
    if not isinstance(schema, dict) or nesting > MAX_DEPTH:
        return {}
    variants = [each for key in ("allOf", "anyOf", "oneOf") for each in as_list(schema.get(key))]
    first = next((each for each in variants if each != {"type": "null"}), None)
    return _flattened(root, referenced(root, schema.get("$ref")) or first, nesting + 1) | schema
