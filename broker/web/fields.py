"""A task's JSON Schema as the fields of a form, and what was entered as its data.

The schema is an agent's. It only chooses among our own controls, and the `answer` action judges the data.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from broker.arguments.validator import Mismatch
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
_FAULTS_SHOWN = 5
_PLAIN_WORDS = {
    r"is greater than the maximum of (\S+)": r"must be at most \1",
    r"is less than the minimum of (\S+)": r"must be at least \1",
    r"is greater than or equal to the maximum of (\S+)": r"must be less than \1",
    r"is less than or equal to the minimum of (\S+)": r"must be more than \1",
    r"is not a multiple of (\S+)": r"must be a multiple of \1",
    r"is longer than (\d+ characters?)": r"may have at most \1",
    r"is shorter than (\d+ characters?)": r"needs at least \1",
    r"has more than (\d+ items?)": r"may have at most \1",
    r"has less than (\d+ items?)": r"needs at least \1",
    r'is not of type "integer"': "must be a whole number",
    r'is not a "email"': "must be a mail address",
    r'is not a "uri"': "must be a whole web address, such as https://example.com",
    r'is not a "date"': "must be a date, such as 2030-01-31",
    r'is not a "date-time"': "must be a date and a time, such as 2030-01-31T12:00:00Z",
    r"does not match '(.*)'": r"must fit the pattern `\1`",
    r"true was expected": "must be ticked",
}
"""By how the validator's message ends."""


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
        return tuple((option["const"], as_text(option.get("title", option["const"]))) for option in options)
    return tuple((value, as_text(value)) for value in _listed(schema.get("enum")))


def as_text(value: Any) -> str:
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
    return (json.dumps(default, ensure_ascii=False) if control == "json" else as_text(default),)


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


def faults_in_words(fields: list[Field], data: dict[str, Any], faults: list[Mismatch]) -> list[str]:
    """Sentences that name each field as the form does."""
    if not faults:
        return []
    # The validator stops at the first field that is missing.
    said = [
        f"“{field.label}” must be filled in." for field in fields if field.required and _lacks(data, field)
    ]
    for steps, message in faults:
        if missing := re.fullmatch(r'"(.*)" is a required property', message):
            steps, message = (*steps, missing[1]), "must be filled in"
        field = next((each for each in fields if each.path == steps[: len(each.path)]), None)
        if field and field.path == steps:
            said.append(f"“{field.label}” {message if missing else _plainly(message)}.")
        elif not (missing and said):
            where = ".".join(map(str, steps))
            said.append(f"{f'“{field.label}”' if field else 'The form'}: {where} {message[-200:]}.")
    return list(dict.fromkeys(said))[:_FAULTS_SHOWN]


def _lacks(data: Any, field: Field) -> bool:
    for step in field.path:
        if step not in data:
            return True
        data = data[step]
    return False


def _plainly(message: str) -> str:
    for ending, words in _PLAIN_WORDS.items():
        if found := re.search(f"{ending}$", message[-200:]):
            return found.expand(words)
    return f"does not fit: {message[-200:]}"
