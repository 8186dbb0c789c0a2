"""Makes one value of a call's arguments, by the tool's JSON Schema, for Cedar, the receipt and the server.

Validation alone would leave room for the two sides to differ: over a default that only the server knows,
or an undeclared `Path` that it reads as `path`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from broker.arguments.validator import Schema, Validator, one_allowance
from broker.domain.errors import invalid, nearest, quoted

_UNIONS = ("anyOf", "oneOf")


class Arguments(Validator):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self._schema = schema
        self.shape = Shape(self, [schema])
        self._has_defaults = any(map(_has_default, self.nodes.values()))

    def settle(self, sent: dict[str, Any]) -> dict[str, Any]:
        """The value that `parse` would give, though it may not be valid."""
        with one_allowance(sent):
            return self._settle(sent)

    def _settle(self, sent: dict[str, Any]) -> dict[str, Any]:
        value: dict[str, Any] = self.shape.tidy(sent, "$.arguments")
        return self.shape.with_defaults(value) if self._has_defaults else value

    def parse(self, sent: dict[str, Any]) -> dict[str, Any]:
        with one_allowance(sent):
            value = self._settle(sent)
            found = self.mismatch(self._schema, value)
        if found is not None:
            text = found.message
            text = text if len(text) < 300 else f"{text[:100]}…{text[-150:]}"
            raise invalid(f"{quoted(text, 300)[1:-1]} - at {quoted('$.arguments' + found.place)}")
        return value


class Shape:
    """What the schemas that may apply at one place say of it. Read on demand, as schemas can be recursive."""

    def __init__(self, root: Arguments, schemas: list[Any]) -> None:
        self._root, self._schemas = root, schemas
        self._variants: dict[tuple[int, ...], Shape] = {}

    def _unfold(self, branches: Callable[[Schema], Iterable[Any]]) -> list[Schema]:
        """The schemas in order, each followed by those that it includes and by its `branches`."""
        found: dict[int, Schema] = {}
        stack = self._schemas[::-1]
        while stack:
            if not isinstance(schema := stack.pop(), dict) or id(schema) in found:
                continue
            found[id(schema)] = schema
            stack += reversed([*self._root.targets(schema), *schema.get("allOf", ()), *branches(schema)])
        return list(found.values())

    @cached_property
    def _parts(self) -> list[Schema]:
        return self._unfold(_every_branch)

    def _all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self._parts if part.get(keyword, False) is not False]

    @cached_property
    def types(self) -> set[str]:
        return {
            name for names in self._all("type") for name in ([names] if isinstance(names, str) else names)
        }

    @cached_property
    def fields(self) -> dict[str, "Shape"]:
        declared: dict[str, list[Any]] = {name: [] for name in self._required}
        for properties in self._all("properties"):
            for name, schema in properties.items():
                declared.setdefault(name, []).append(schema)
        return {name: Shape(self._root, schemas) for name, schemas in declared.items()}

    @cached_property
    def items(self) -> "Shape":
        schemas = [*self._all("items"), *self._all("prefixItems")]
        return Shape(
            self._root, [s for each in schemas for s in (each if isinstance(each, list) else [each])]
        )

    @cached_property
    def _required(self) -> list[str]:
        return [name for names in self._all("required") if isinstance(names, list) for name in names]

    @cached_property
    def _has_default(self) -> bool:
        return any(map(_has_default, self._parts))

    def allows(self, value: Any) -> bool:
        return any(self._root.fits(schema, value) for schema in self._schemas)

    def tidy(self, value: Any, where: str) -> Any:
        if isinstance(value, dict):
            return self._tidy_object(value, where) if self._schemas else value
        if isinstance(value, list):
            return [self.items.tidy(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if type(value) is float and value.is_integer() and "integer" in self.types:
            return int(value)
        return value

    def _tidy_object(self, sent: dict[str, Any], where: str) -> dict[str, Any]:
        tidied = {}
        for name, value in sent.items():
            field = self.fields.get(name) or self._undeclared(name, where)
            # Models often send null for what they mean to leave out. Left out, it would become the default.
            if value is None and name in self.fields and not (field._has_default or field.allows(None)):
                continue
            tidied[name] = field.tidy(value, f"{where}.{name}")
        return tidied

    def _undeclared(self, name: str, where: str) -> "Shape":
        if not self.takes(name):
            raise invalid(f"unknown field {quoted(name)} at {quoted(where)}", nearest(name, self.fields))
        return self._other(name)

    @property
    def free_form(self) -> bool:
        return self is not self._root.shape and not any(self._all("properties"))

    def takes(self, name: str) -> bool:
        """Whether a field that is not declared by name may be sent."""
        is_open = self.free_form or bool(self._other(name)._schemas)
        return is_open and _loosely(name) not in map(_loosely, self.fields)

    def _other(self, name: str) -> "Shape":
        """The shape of a field that is not declared by name."""
        schemas = [*self._all("additionalProperties"), *self._all("unevaluatedProperties")]
        for patterns in self._all("patternProperties"):
            schemas += [schema for source, schema in patterns.items() if self._root.matches(source, name)]
        return Shape(self._root, schemas)

    def with_defaults(self, value: Any) -> Any:
        """A default that is left to the server is one that no rule has seen."""
        if not (self._schemas and isinstance(value, dict | list)):
            return value
        shape = self._variant(value)
        if isinstance(value, list):
            return [shape.items.with_defaults(item) for item in value]
        filled = value | {name: default for name, default in shape._defaults.items() if name not in value}
        for name, member in filled.items():
            if isinstance(member, dict | list):
                filled[name] = (shape.fields.get(name) or shape._other(name)).with_defaults(member)
        return filled

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        found = {}
        for name, field in self.fields.items():
            # zod writes a required field as a `$ref` to another of its type, whose default is not its own.
            parts = field._schemas if name in self._required else field._parts
            default = next((p["default"] for p in parts if isinstance(p, dict) and "default" in p), None)
            if default is not None and field.allows(default):
                found[name] = default
        return found

    @cached_property
    def _has_variants(self) -> bool:
        return any(len(_every_branch(part)) > 1 or "if" in part for part in self._parts)

    def _variant(self, value: Any) -> "Shape":
        """This shape, with only the branches that `value` takes."""
        if not self._has_variants:
            return self
        parts = self._unfold(lambda schema: self._taken(schema, value))
        if (key := tuple(map(id, parts))) not in self._variants:
            self._variants[key] = Shape(self._root, self._schemas)
            self._variants[key]._parts = parts
        return self._variants[key]

    def _taken(self, schema: Schema, value: Any) -> Iterator[Any]:
        def known_fields(option: Any) -> int:
            return len(value.keys() & Shape(self._root, [option]).fields) if isinstance(value, dict) else 0

        for keyword in _UNIONS:
            options = _options(schema, keyword)
            if len(options) > 1:
                options = [option for option in options if self._root.fits(option, value)]
            # Of several that fit, pydantic takes the first that leaves fewest fields unread.
            yield from [max(options, key=known_fields)] if len(options) > 1 else options
        if "if" in schema:
            yield schema.get("then" if self._root.fits(schema["if"], value) else "else")


def _has_default(schema: Schema) -> bool:
    return schema.get("default") is not None


def _options(schema: Schema, keyword: str) -> list[Any]:
    return [option for option in schema.get(keyword, ()) if option != {"type": "null"}]


def _every_branch(schema: Schema) -> list[Any]:
    options = [option for keyword in _UNIONS for option in _options(schema, keyword)]
    return options + [schema[keyword] for keyword in ("then", "else") if keyword in schema]


def _loosely(name: str) -> str:
    """Some JSON readers match a field whatever its case, hyphens and underscores."""
    return name.casefold().replace("_", "").replace("-", "")
