"""Whether a server's schema can be used, by the gate or by a strict client, and whether a result fits it."""

import sys
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

import jsonschema_rs as native
from msgspec import json

from broker.arguments.validator import IN_PLACE, Schema, Validator, one_allowance, require_valid
from broker.domain.errors import Refusal, quoted

_JAVASCRIPT = native.Draft202012Validator({"format": "regex"}, validate_formats=True)


def schema_fault(schema: Any) -> str | None:
    """Why an input schema cannot be used, if so."""
    if not isinstance(schema, dict):
        return "it has no input schema"
    if schema.get("type", "object") != "object":
        return "its input schema does not describe an object"
    fault = _fault(schema, strict=False)
    return fault and f"its input schema {fault}"


def usable_by_strict_clients(schema: Schema) -> bool:
    """Whether it is valid, every `$ref` resolves within it, and its patterns compile with the `u` flag."""
    return _fault(schema, strict=True) is None


def fits(schema: Schema, value: Any) -> bool:
    """Whether a strict client takes `value`, formats included. False if a second is too short to tell."""
    try:
        with one_allowance(value, most_values=sys.maxsize):
            kept, validator = _compiled(json.encode(schema))
            return validator.fits(kept, value)
    except (Refusal, native.ReferencingError):
        return False


@lru_cache(maxsize=256)
def _compiled(encoded: bytes) -> tuple[Schema, Validator]:
    """Compiling takes longer than the whole of a call's way through the gate."""
    require_valid(schema := json.decode(encoded))
    return schema, Validator(schema, strict=True)


def _fault(schema: Schema, strict: bool) -> str | None:
    try:
        require_valid(schema)
    except ValueError as error:
        return f"is invalid: {quoted(error, 300)}"
    try:
        validator = Validator(schema)
    except (native.ReferencingError, ValueError) as error:
        return f"refers to something which is not within it: {quoted(error, 300)}"
    nodes = validator.nodes.values()
    if all(any(key in node for node in nodes) for key in ("patternProperties", "unevaluatedProperties")):
        return "has both `patternProperties` and `unevaluatedProperties`"
    for node in nodes:
        for source in [*node.get("patternProperties", ()), node.get("pattern")]:
            if source and not (
                validator.pattern(source).usable and (not strict or _JAVASCRIPT.is_valid(source))
            ):
                return f"has a pattern that cannot be used: {quoted(source)}"
        if strict and _trips_ajv(node):
            return "has a keyword that TypeScript clients refuse or misread"
    try:
        TopologicalSorter({id(node): map(id, _in_place(validator, node)) for node in nodes}).prepare()
    except CycleError:
        return "refers to itself without end"
    return None


def _trips_ajv(node: Schema) -> bool:
    """Those clients read every schema as draft 7, and some of the other drafts' forms make them throw."""
    return (
        ("nullable" in node and "type" not in node)
        or "id" in node
        or node.get("enum") == []
        or ("prefixItems" in node and "items" in node)
        or any(isinstance(node.get(key), bool) for key in ("exclusiveMinimum", "exclusiveMaximum"))
    )


def _in_place(validator: Validator, node: Schema) -> list[Any]:
    """The subschemas that apply to the very value that `node` applies to."""
    found = list(validator.targets(node))
    for key in node.keys() & IN_PLACE:
        held = node[key]
        found += held.values() if key.startswith("depend") else held if isinstance(held, list) else [held]
    return found
