"""A tool's arguments as Cedar values: their types from its JSON Schema, and the conversion to them.

Raw JSON is never handed to Cedar. A float or a null would make the request fail, and an object with
the key `__entity` would become a real entity.
"""

from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from broker.domain.errors import quoted

MAX_DEPTH = 8
"""Levels of records and sets. What lies deeper is left out."""
MAX_STEPS = 5_000
"""Subschemas read for one tool. References can make a small schema unfold into a huge one."""
MAX_NESTING = 64

_LONG = range(-(2**63), 2**63)
_ESCAPES = ("__entity", "__extn", "__expr", "$serde_json::")
"""Keys that Cedar's JSON reader gives a meaning of its own."""

Kind = Literal["String", "Long", "Bool", "decimal", "Set", "Record", "null"]
_SCALARS: dict[str, Kind] = {
    "string": "String",
    "integer": "Long",
    "boolean": "Bool",
    "number": "decimal",
    "null": "null",
}
_LITERALS: dict[type, Kind] = {str: "String", int: "Long", bool: "Bool", float: "decimal", type(None): "null"}
_EXPECTED = {
    "String": "a string",
    "Long": "an integer of at most 64 bits",
    "Bool": "true or false",
    "decimal": "a number",
    "Set": "an array",
    "Record": "an object",
}


class Type(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    nullable: bool = False
    element: "Type | None" = None
    fields: "dict[str, Type]" = {}
    required: tuple[str, ...] = ()
    """The fields that a rule can read without `has`."""
    defaults: dict[str, Any] = {}
    hidden: tuple[str, ...] = ()
    """The declared fields that Cedar does not see."""


class InvalidFact(ValueError):
    """A fact that cannot be given to Cedar as its declared type."""


def input_type(schema: dict[str, Any], redact: tuple[str, ...] = ()) -> Type:
    """The record that rules see as `context.input`."""
    found = _Reader(schema).read(schema, depth=0, trail=())
    if found is None or found.kind != "Record":
        return Type("Record")
    fields = {name: None if name in redact else field for name, field in found.fields.items()}
    return _record(dict.fromkeys(found.hidden) | fields, set(found.required), found.defaults)


def to_cedar(value: Any, declared: Type, where: str = "input") -> Any:
    """`value` in Cedar's JSON form. Raises InvalidFact rather than drop anything that has a type."""
    kind, given = declared.kind, type(value)
    if (kind == "String" and given is str) or (kind == "Bool" and given is bool):
        return value
    if kind == "Record" and given is dict:
        record = {}
        for name, field in declared.fields.items():
            item = value[name] if name in value else declared.defaults.get(name)
            if item is not None:
                record[name] = to_cedar(item, field, f"{where}.{name}")
            elif name in declared.required:
                raise InvalidFact(f"{quoted(f'{where}.{name}')} is missing")
        return record
    if kind == "Long" and (given is int or (given is float and value.is_integer())) and int(value) in _LONG:
        return int(value)
    if kind == "decimal" and (given is int or (given is float and value == value)):
        return {"__extn": {"fn": "decimal", "arg": decimal_text(value)}}
    if (element := declared.element) and given in (list, tuple):
        return [
            to_cedar(item, element, f"{where}[]") for item in value if not (item is None and element.nullable)
        ]
    raise InvalidFact(f"{quoted(where)} is not {_EXPECTED[kind]}")


def decimal_units(number: float | Fraction) -> int:
    """In ten-thousandths, rounded to odd: it never equals a shorter literal unless the number does."""
    number = max(-(10**15), min(10**15, number))
    above, below = (Decimal(repr(number)) if isinstance(number, float) else number).as_integer_ratio()
    floor, rest = divmod(above * 10_000, below)
    return max(_LONG[0], min(_LONG[-1], floor | 1 if rest else floor))


def decimal_text(number: float | Fraction) -> str:
    units = decimal_units(number)
    whole, places = divmod(abs(units), 10_000)
    return f"{'-' if units < 0 else ''}{whole}.{places:04}"


class _Reader:
    """Reads one untrusted JSON Schema. None stands for a value that Cedar cannot type."""

    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._steps_left = MAX_STEPS

    def read(self, schema: Any, depth: int, trail: tuple[int, ...]) -> Type | None:
        self._steps_left -= 1
        if (
            depth > MAX_DEPTH
            or len(trail) > MAX_NESTING
            or not isinstance(schema, dict)
            or id(schema) in trail
        ):
            return None
        if self._steps_left < 0:
            # One huge argument should not cost the plain ones after it their types.
            name = schema.get("type")
            return Type(_SCALARS[name]) if isinstance(name, str) and name in _SCALARS else None
        trail = (*trail, id(schema))
        parts = [self._declared(schema, depth, trail)]
        if "$ref" in schema:
            parts.append(self.read(referenced(self._root, schema["$ref"]), depth, trail))
        parts += [self.read(part, depth, trail) for part in as_list(schema.get("allOf"))]
        for keyword in ("anyOf", "oneOf"):
            parts.append(_either([self.read(part, depth, trail) for part in as_list(schema.get(keyword))]))
        found = _all(parts)
        return replace(found, nullable=True) if found and schema.get("nullable") is True else found

    def _declared(self, schema: dict[str, Any], depth: int, trail: tuple[int, ...]) -> Type | None:
        names = schema.get("type", "object" if "properties" in schema else None)
        if names is None:
            values = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
            kinds = {_LITERALS.get(type(value)) for value in values}
            return _either([Type(kind) if kind else None for kind in kinds])
        options: list[Type | None] = []
        for name in dict.fromkeys(map(str, names if isinstance(names, list) else [names])):
            if name == "object":
                options.append(self._object(schema, depth, trail))
            elif name == "array":
                options.append(self._array(schema, depth, trail))
            else:
                options.append(Type(_SCALARS[name]) if name in _SCALARS else None)
        return _either(options)

    def _object(self, schema: dict[str, Any], depth: int, trail: tuple[int, ...]) -> Type | None:
        properties = schema.get("properties")
        if not isinstance(properties, dict):
            return None
        fields = {name: self.read(field, depth + 1, trail) for name, field in properties.items()}
        defaults = {
            name: field["default"]
            for name, field in properties.items()
            if isinstance(field, dict) and _fits(field.get("default"), fields[name])
        }
        return _record(fields, {*map(str, as_list(schema.get("required"))), *defaults}, defaults)

    def _array(self, schema: dict[str, Any], depth: int, trail: tuple[int, ...]) -> Type | None:
        items = schema.get("items")
        members = [*as_list(schema.get("prefixItems")), *as_list(items)]
        if isinstance(items, dict):
            members.append(items)
        element = _either([self.read(member, depth + 1, trail) for member in members])
        return Type("Set", element=element) if element and element.kind != "null" else None


def referenced(root: dict[str, Any], reference: Any) -> Any:
    """What a JSON Pointer within the schema names. Nothing is ever fetched."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def _fits(value: Any, declared: Type | None) -> bool:
    if declared is None or declared.kind == "null":
        return False
    try:
        to_cedar(value, declared)
    except InvalidFact:
        return False
    return True


def _record(fields: dict[str, Type | None], present: set[str], defaults: dict[str, Any]) -> Type:
    typed = {
        name: field
        for name, field in fields.items()
        if field and field.kind != "null" and not name.startswith(_ESCAPES)
    }
    return Type(
        "Record",
        fields=typed,
        required=tuple(name for name, field in typed.items() if name in present and not field.nullable),
        defaults={name: value for name, value in defaults.items() if name in typed},
        hidden=tuple(name for name in fields if name not in typed),
    )


def _variants(records: list[Type]) -> dict[str, list[Type | None]]:
    """Each field's type in every record that declares it."""
    found: dict[str, list[Type | None]] = {}
    for record in records:
        for name in (*record.fields, *record.hidden):
            found.setdefault(name, []).append(record.fields.get(name))
    return found


def _either(options: list[Type | None]) -> Type | None:
    """The one type that holds a value of any of `options`."""
    typed = [option for option in options if option]
    if not typed or len(typed) < len(options):
        return None
    real = [option for option in typed if option.kind != "null"]
    kinds = {option.kind for option in real}
    if not real:
        return Type("null", nullable=True)
    if len(real) == 1:
        merged = real[0]
    elif kinds == {"Long", "decimal"}:
        merged = Type("decimal")
    elif len(kinds) > 1:
        return None
    elif kinds == {"Record"}:
        merged = _either_record(real)
    elif kinds == {"Set"}:
        if not (element := _either([option.element for option in real])):
            return None
        merged = Type("Set", element=element)
    else:
        merged = real[0]
    return replace(merged, nullable=len(real) < len(typed) or any(option.nullable for option in real))


def _either_record(records: list[Type]) -> Type:
    first = records[0]
    defaults = {
        name: value
        for name, value in first.defaults.items()
        if all(record.defaults.get(name) == value for record in records)
    }
    # A default that only some variants have cannot be filled in, so its field may be absent.
    always = {
        name
        for name in first.required
        if all(
            name in record.required and (name in defaults or name not in record.defaults)
            for record in records
        )
    }
    return _record({name: _either(types) for name, types in _variants(records).items()}, always, defaults)


def _all(parts: list[Type | None]) -> Type | None:
    """The type of a value that fits all of `parts`. Any one of them would do; records add up."""
    typed = [part for part in parts if part]
    if len(typed) < 2 or any(part.kind != "Record" for part in typed):
        return typed[0] if typed else None
    merged = _record(
        {name: _all(types) for name, types in _variants(typed).items()},
        {name for part in typed for name in part.required},
        {name: value for part in reversed(typed) for name, value in part.defaults.items()},
    )
    return replace(merged, nullable=all(part.nullable for part in typed))
