"""Adds the types that an owner declares for fields of a free-form object to the tool's input schema.

From there they are enforced, shown to agents and typed for rules like any other argument.
"""

from collections.abc import Mapping
from typing import Any

from broker.arguments.schemas import Arguments, Shape
from broker.arguments.validator import Schema
from broker.domain.errors import nearest, quoted


class InvalidField(ValueError):
    """Its arguments are the end of a message, and a hint."""


def with_fields(schema: Schema, fields: Mapping[str, str]) -> Schema:
    """`fields` maps dotted names to a type such as `integer` or `strings`. Raises InvalidField."""
    if not fields:
        return schema
    if "$ref" in schema:
        raise InvalidField("cannot be added to a schema that is a `$ref` as a whole", None)
    root = Arguments(schema).shape
    added: Schema = {"properties": {}}
    for name, kind in fields.items():
        _add(added, root, name, kind)
    properties = dict(schema.get("properties", {}))
    for name, addition in added["properties"].items():
        properties[name] = _both(properties.get(name, True), addition)
    return {**schema, "properties": properties}


def _add(node: Schema, root: Shape, name: str, kind: str) -> None:
    shape: Shape | None = root
    for step in name.split("."):
        if shape and shape.types and "object" not in shape.types:
            raise InvalidField(f"names {quoted(name)}, which is not within an object", None)
        if shape and step not in shape.fields and not shape.takes(step):
            message = (
                f"names {quoted(name)}, but {quoted(step)} is no argument or field of a free-form object"
            )
            raise InvalidField(message, nearest(step, shape.fields))
        node["type"] = "object"
        if not shape or shape.free_form:  # An object that names its fields is otherwise taken as closed.
            node["additionalProperties"] = True
        node = node.setdefault("properties", {}).setdefault(step, {})
        shape = shape and shape.fields.get(step)
    item = kind.removesuffix("s")
    node |= {"type": item} if item == kind else {"type": "array", "items": {"type": item}}
    if shape and shape.types and node["type"] not in shape.types:
        message = f"gives {quoted(name)} a type that the tool's schema rules out"
        raise InvalidField(message, f"the schema has {', '.join(map(quoted, sorted(shape.types)))}")


def _both(own: Any, addition: Schema) -> Any:
    """The server's schema stays in its place, since a `$ref` may point into it."""
    if not isinstance(own, dict):
        return own and addition
    # Older drafts ignore whatever stands beside a `$ref`.
    referred = [{"$ref": own["$ref"]}] if "$ref" in own else []
    rest = {keyword: value for keyword, value in own.items() if keyword != "$ref"}
    return rest | {"allOf": [*referred, *own.get("allOf", ()), addition]}
