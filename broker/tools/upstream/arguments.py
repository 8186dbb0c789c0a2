"""Makes one value of a call's arguments, by the tool's JSON Schema, for Cedar, the receipt and the server.

Validation alone would leave room for the two sides to differ: over a default that only the server knows,
or an undeclared `Path` that it reads as `path`.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from broker.domain.errors import Refusal, invalid, nearest, quoted
from broker.tools.upstream.validating import bounded_validator, matches, one_allowance, require_few_values

Schema = dict[str, Any]

_ERRORS_WEIGHED = 20


class Arguments:
    def __init__(self, schema: Schema) -> None:
        self.validator = bounded_validator(schema)
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        self.shape = Shape(self, [schema])

    def target(self, reference: str) -> Any:
        return self._resolver.lookup(reference).contents

    def parse(self, sent: dict[str, Any]) -> dict[str, Any]:
        require_few_values(sent)
        try:
            with one_allowance():
                value: dict[str, Any] = self.shape.settle(sent, "$.arguments")
                error = best_match(islice(self.validator.iter_errors(value), _ERRORS_WEIGHED))
        except (RecursionError, OverflowError, ValueError, Unresolvable):
            raise invalid("the tool's schema cannot be applied to these arguments") from None
        if error is not None:
            text = (
                error.message if len(error.message) < 300 else f"{error.message[:100]}…{error.message[-150:]}"
            )
            raise invalid(f"{quoted(text, 300)[1:-1]} - at {quoted('$.arguments' + error.json_path[1:])}")
        return value


def schema_fault(schema: Schema) -> str | None:
    """Why a schema cannot be used, if so."""
    try:
        if not isinstance(schema.get("$schema", ""), str):
            raise SchemaError("$schema is not a string")
        validator_for(schema, Draft202012Validator).check_schema(schema)
        arguments, nodes = Arguments(schema), list(_nodes(schema))
        if all(any(key in node for node in nodes) for key in ("patternProperties", "unevaluatedProperties")):
            # The library would match the patterns itself, with no limit.
            return "its input schema has both `patternProperties` and `unevaluatedProperties`"
        for node in nodes:
            for keyword in ("$ref", "$dynamicRef"):
                if isinstance(node.get(keyword), str):
                    arguments.target(node[keyword])
        with one_allowance():
            arguments.validator.is_valid({})
    except Refusal as refusal:
        return refusal.message
    except SchemaError as error:
        return f"its input schema is invalid: {quoted(error.message)}"
    except Unresolvable as error:
        return f"its input schema refers to {quoted(error.ref)}, which is not within it"
    except RecursionError:
        return "its input schema refers to itself without end"
    except ValueError as error:
        return f"its input schema is invalid: {quoted(error)}"
    return None


def _nodes(node: Any) -> Iterator[Schema]:
    if isinstance(node, dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _nodes(child)


class Shape:
    """What the schemas that may apply at one place say of it. Read on demand, as schemas can be recursive."""

    def __init__(self, root: Arguments, schemas: list[Any]) -> None:
        self._root, self._schemas = root, schemas

    def _unfold(self, *, certain: bool) -> list[Schema]:
        """The schemas with those that they include. If `certain`, none that is only one of several."""
        found: dict[int, Schema] = {}
        queue = list(self._schemas)
        while queue:
            if not isinstance(schema := queue.pop(), dict) or id(schema) in found:
                continue
            found[id(schema)] = schema
            if "$ref" in schema:
                queue.append(self._root.target(schema["$ref"]))
            queue += schema.get("allOf", ())
            for keyword in ("anyOf", "oneOf"):
                options = [option for option in schema.get(keyword, ()) if option != {"type": "null"}]
                queue += options if len(options) == 1 or not certain else ()
            queue += () if certain else (schema.get("then"), schema.get("else"))
        return list(found.values())

    @cached_property
    def _parts(self) -> list[Schema]:
        return self._unfold(certain=False)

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
    def _defaults(self) -> dict[str, Any]:
        return {
            name: schema["default"]
            for part in self._unfold(certain=True)
            for name, schema in part.get("properties", {}).items()
            if isinstance(schema, dict)
            and schema.get("default") is not None
            and self.fields[name].allows(schema["default"])
        }

    def allows(self, value: Any) -> bool:
        return any(self._root.validator.evolve(schema=schema).is_valid(value) for schema in self._schemas)

    def settle(self, value: Any, where: str) -> Any:
        if isinstance(value, dict):
            return self._settle_object(value, where) if self._schemas else value
        if isinstance(value, list):
            return [self.items.settle(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if type(value) is float and value.is_integer() and "integer" in self.types:
            return int(value)
        return value

    def _settle_object(self, sent: dict[str, Any], where: str) -> dict[str, Any]:
        settled = {}
        for name, value in sent.items():
            field = self.fields.get(name) or self._undeclared(name, where)
            if value is None and name in self.fields and not field.allows(None):
                continue  # Models often send null for what they mean to leave out.
            settled[name] = field.settle(value, f"{where}.{name}")
        for name, default in self._defaults.items():
            settled.setdefault(name, default)
        return settled

    def _undeclared(self, name: str, where: str) -> "Shape":
        schemas = [*self._all("additionalProperties"), *self._all("unevaluatedProperties")]
        for patterns in self._all("patternProperties"):
            schemas += [schema for pattern, schema in patterns.items() if matches(pattern, name)]
        free_form = self is not self._root.shape and not any(self._all("properties"))
        if not (schemas or free_form) or _loosely(name) in map(_loosely, self.fields):
            raise invalid(f"unknown field {quoted(name)} at {quoted(where)}", nearest(name, self.fields))
        return Shape(self._root, schemas)


def _loosely(name: str) -> str:
    """Some JSON readers match a field whatever its case, hyphens and underscores."""
    return name.casefold().replace("_", "").replace("-", "")
