"""A task's JSON Schema as the fields of a form, and what was entered as its data.

The schema is an agent's. It only chooses among our own controls, and the `answer` action judges the data.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from broker.domain.decoding import parse_json
from broker.domain.errors import Refusal, invalid, quoted

_DEPTH = 16
_NESTED_LEVELS = 3
_MOST_FIELDS = 200
_MOST_CHARACTERS = 100_000
"""Of all the fields. By `$ref`, a small schema can repeat a long list or text in each of them."""
_MARKUP_OF_A_CHOICE = 40
_LONG_TEXT = 200
_INPUT_TYPES = {"date": "date", "email": "email", "uri": "url"}


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]
    label: str
    control: str
    """text, date, email, url, prose, integer, number, boolean, one, many or json."""
    required: bool = False
    description: str = ""
    choices: tuple[tuple[Any, str], ...] = ()
    initial: tuple[str, ...] = ()
    """What the control holds at first. A choice goes by its position, so that any value survives."""


def fields_of(form: dict[str, Any] | None) -> list[Field]:
    if form is None:
        return []
    fields, characters = [], 0
    for field in _fields(form, form, (), (), True):
        fields.append(field)
        characters += _characters(field)
        if len(fields) > _MOST_FIELDS or characters > _MOST_CHARACTERS:
            fields.clear()
            break
    return fields or [Field((), "Data", "json", description=f"It must fit this schema: {json.dumps(form)}")]


def _characters(field: Field) -> int:
    texts = (field.label, field.description, *field.initial, *(label for _, label in field.choices))
    return sum(map(len, texts)) + _MARKUP_OF_A_CHOICE * len(field.choices)


def _resolved(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Follows one reference into the form's definitions, and looks through `anyOf` with null."""
    if not isinstance(schema, dict):
        return {}
    options = [option for option in _listed(schema.get("anyOf")) if option != {"type": "null"}]
    if len(options) == 1 and isinstance(options[0], dict):
        schema = options[0] | schema
    target: Any = root if "$ref" in schema else None
    for step in str(schema.get("$ref", "")).split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return dict(target | schema if isinstance(target, dict) else schema)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _fields(
    schema: dict[str, Any], root: dict[str, Any], path: tuple[str, ...], labels: tuple[str, ...], needed: bool
) -> Iterator[Field]:
    properties = _resolved(schema, root).get("properties")
    for name, declared in properties.items() if isinstance(properties, dict) else ():
        child = _resolved(declared, root)
        label = (*labels, str(child.get("title") or name))
        required = needed and name in _listed(_resolved(schema, root).get("required"))
        if isinstance(child.get("properties"), dict) and child["properties"] and len(path) < _NESTED_LEVELS:
            yield from _fields(child, root, (*path, name), label, required)
            continue
        control, choices = _control(child, root)
        initial = _initial(control, choices, child["default"]) if child.get("default") is not None else ()
        description = str(child.get("description", ""))
        yield Field((*path, name), ": ".join(label), control, required, description, choices, initial)


def _choices(schema: dict[str, Any]) -> tuple[tuple[Any, str], ...]:
    options = _listed(schema.get("oneOf") or schema.get("anyOf"))
    if options and all(isinstance(option, dict) and "const" in option for option in options):
        return tuple((option["const"], _text(option.get("title", option["const"]))) for option in options)
    return tuple((value, _text(value)) for value in _listed(schema.get("enum")))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _control(schema: dict[str, Any], root: dict[str, Any]) -> tuple[str, tuple[tuple[Any, str], ...]]:
    if choices := _choices(schema):
        return "one", choices
    match [kind for kind in _listed(schema.get("type")) or [schema.get("type")] if kind != "null"]:
        case ["array"] if choices := _choices(_resolved(schema.get("items"), root)):
            return "many", choices
        case ["string"] if isinstance(longest := schema.get("maxLength"), int) and longest > _LONG_TEXT:
            return "prose", ()
        case ["string"]:
            return _INPUT_TYPES.get(str(schema.get("format")), "text"), ()
        case ["integer" | "number" | "boolean" as kind]:
            return kind, ()
    return "json", ()


def _initial(control: str, choices: tuple[tuple[Any, str], ...], default: Any) -> tuple[str, ...]:
    if choices:
        chosen = _listed(default) if control == "many" else [default]
        return tuple(str(n) for n, (value, _) in enumerate(choices) if value in chosen)
    if control == "boolean":
        return ("on",) if default is True else ()
    return (json.dumps(default, ensure_ascii=False) if control == "json" else _text(default),)


def data_of(fields: list[Field], entered: Callable[[int], list[str]]) -> dict[str, Any]:
    """`entered` gives what the control at a position holds. A field left empty is left out."""
    data: dict[str, Any] = {}
    for position, field in enumerate(fields):
        texts = [text.replace("\r\n", "\n").strip() for text in entered(position) if text.strip()]
        unticked = field.control == "boolean" and (len(field.path) == 1 or bool(field.initial))
        if not (texts or unticked or (field.required and field.control in ("boolean", "many"))):
            continue
        value = _value(field, texts)
        if not field.path:
            if not isinstance(value, dict):
                raise invalid('the data is a JSON object, such as {"name": "value"}')
            return value
        parent = data
        for step in field.path[:-1]:
            parent = parent.setdefault(step, {})
        parent[field.path[-1]] = value
    return data


def _value(field: Field, texts: list[str]) -> Any:
    if field.control == "boolean":
        return bool(texts)
    if field.choices:
        chosen = [value for n, (value, _) in enumerate(field.choices) if str(n) in texts]
        if len(chosen) != len(texts):
            raise invalid(f"{quoted(field.label)} has no such choice")
        return chosen if field.control == "many" else chosen[0]
    if field.control in ("integer", "number"):
        return _number(field, texts[0])
    if field.control != "json":
        return texts[0]
    try:
        return parse_json(texts[0].encode(), _DEPTH)
    except Refusal as refusal:
        raise invalid(f"{quoted(field.label)} takes JSON: {refusal.message}") from None


def _number(field: Field, text: str) -> int | float:
    try:
        number = int(text) if text.lstrip("+-").isdigit() else float(text)
        if math.isfinite(number):
            return number
    except (ValueError, OverflowError):
        pass
    raise invalid(f"{quoted(field.label)} takes a number, not {quoted(text)}")
