"""JSON Schema validation whose time an agent cannot stretch. It runs while every other call waits."""

import re
from collections.abc import Callable, Hashable, Iterator
from functools import cache, lru_cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry

from broker.domain.errors import invalid

MAX_VALUES = 20_000


def require_few_values(arguments: dict[str, Any]) -> None:
    found = list(arguments.values())
    for value in found:
        found += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(found) > MAX_VALUES:
            raise invalid(
                f"the arguments may hold at most {MAX_VALUES} values", "split the call into several"
            )


def bounded_validator(schema: dict[str, Any]) -> Validator:
    dialect = _bounded(validator_for(schema, Draft202012Validator))
    # A `$ref` to a root that names its dialect would bring back that dialect's own keywords.
    unnamed = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    # With an empty registry, a `$ref` to elsewhere is never fetched.
    return dialect(unnamed, registry=Registry())


@cache
def _bounded(dialect: type[Validator]) -> type[Validator]:
    keywords = {"pattern": _pattern, "uniqueItems": _unique_items}
    extended: type[Validator] = extend(dialect, keywords)  # type: ignore[no-untyped-call]
    return extended


@lru_cache(1024)
def searcher(pattern: str) -> Callable[[str], object]:
    """Pydantic's engine never backtracks. Only look-arounds and back-references need Python's."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:
        return re.compile(pattern).search


def _pattern(_validator: Validator, pattern: str, value: Any, _schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not searcher(pattern)(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _unique_items(_validator: Validator, wanted: bool, value: Any, _schema: Any) -> Iterator[ValidationError]:
    """The library compares each item with every other, unless they can be sorted."""
    if wanted and isinstance(value, list) and len(set(map(_identity, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _identity(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _identity(member)) for name, member in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    # As text, since `true` is not 1, and numbers can be chosen so that their hashes collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
