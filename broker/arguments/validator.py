"""JSON Schema validation whose time an agent cannot stretch. It runs while every other call waits."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from time import thread_time
from typing import Any
from weakref import proxy

import attrs
from jsonschema import Draft202012Validator, ValidationError
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from referencing import Registry

from broker.arguments.regexes import UnusablePattern, compiled
from broker.domain.errors import invalid, quoted

MAX_VALUES = 20_000
CHECK_S = 1.0
"""The CPU time for a call's whole check. A recursive `anyOf` can double the work at each level."""
PATTERNS_S = 0.05
"""The part of that for all patterns, beyond what a plain match takes."""
_PLAIN_MATCH_S = 20e-6
_COMPARISON_S = 20e-9

Errors = Iterator[ValidationError]


@dataclass
class _Allowance:
    deadline: float
    patterns_s: float


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextmanager
def one_allowance() -> Iterator[None]:
    """Validation goes in here. Once the time is spent, it raises a Refusal."""
    token = _allowance.set(_Allowance(thread_time() + CHECK_S, PATTERNS_S))
    try:
        yield
    finally:
        _allowance.reset(token)


def _require_time(needed_s: float = 0) -> None:
    if thread_time() + needed_s > _allowance.get().deadline:
        message = "checking the arguments against the tool's schema takes too long"
        raise invalid(message, "send fewer values, or nest them less deeply")


def matches(source: str, text: str) -> bool:
    _require_time()
    left, pattern = _allowance.get(), compiled(source)
    began = thread_time()
    try:
        if left.patterns_s <= 0:
            raise TimeoutError
        return pattern.search(text, left.patterns_s)
    except TimeoutError:
        message = f"matching {quoted(text)} against the tool's pattern {quoted(source)} takes too long"
        raise invalid(message, "send a shorter text, in the form that the pattern describes") from None
    except UnusablePattern:
        message = f"the tool's schema has a pattern that cannot be used: {quoted(source)}"
        raise invalid(message, "leave out the argument that it is for, or tell the owner") from None
    finally:
        left.patterns_s -= thread_time() - began - _PLAIN_MATCH_S


def require_few_values(arguments: dict[str, Any]) -> None:
    found = list(arguments.values())
    for value in found:
        found += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(found) > MAX_VALUES:
            raise invalid(
                f"the arguments may hold at most {MAX_VALUES} values", "split the call into several"
            )


def bounded_validator(schema: dict[str, Any]) -> Validator:
    # With an empty registry, a `$ref` to elsewhere is never fetched.
    return _bounded(validator_for(schema, Draft202012Validator))(schema, registry=Registry())


@cache
def _bounded(dialect: Any) -> type[Validator]:
    """Replaces each keyword that the library matches with `re`, or whose time grows as a square."""
    keywords: dict[str, Callable[..., Errors]] = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "uniqueItems": _unique_items,
    }
    for name in {"unevaluatedProperties", "unevaluatedItems"} & dialect.VALIDATORS.keys():
        keywords[name] = partial(_unevaluated, dialect.VALIDATORS[name])
    for name in {"anyOf", "oneOf"} & dialect.VALIDATORS.keys():
        keywords[name] = partial(_without_cycles, dialect.VALIDATORS[name])
    bounded: Any = extend(dialect, keywords)  # type: ignore[no-untyped-call]
    stock_evolve = bounded.evolve

    def evolve(self: Validator, **changes: Any) -> Any:
        """Every part of a schema is reached through here. One with a `$schema` gets the library's class."""
        _require_time()
        found = stock_evolve(self, **changes)
        named: Any = type(found)
        if named is bounded:
            return found
        state = {field.alias: getattr(found, field.name) for field in attrs.fields(named) if field.init}
        return _bounded(named)(**state)

    bounded.evolve = evolve
    return bounded  # type: ignore[no-any-return]


def _pattern(_validator: Validator, pattern: str, value: Any, _schema: Any) -> Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, _schema: Any) -> Errors:
    for name, member in value.items() if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if matches(pattern, name):
                yield from validator.descend(member, schema, path=name, schema_path=pattern)


def _additional_properties(validator: Any, allowed: Any, value: Any, schema: dict[str, Any]) -> Errors:
    declared, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for name, member in value.items() if isinstance(value, dict) else ():
        if name in declared or any(matches(pattern, name) for pattern in patterns):
            continue
        if allowed is False:
            yield ValidationError(f"Additional properties are not allowed ({name!r} was unexpected)")
        else:
            yield from validator.descend(member, allowed, path=name)


def _unevaluated(
    stock: Callable[..., Errors], validator: Any, allowed: Any, value: Any, schema: Any
) -> Errors:
    """The library looks each member up in a list. Beside `patternProperties`, see `schema_fault`."""
    if isinstance(value, dict | list):
        _require_time(len(value) ** 2 * _COMPARISON_S)
    return stock(validator, allowed, value, schema)


def _without_cycles(stock: Callable[..., Errors], *arguments: Any) -> Errors:
    """An error and those of its branches name each other, which would leave the value to the collector."""
    for error in stock(*arguments):
        for branch in error.context:
            branch.parent = proxy(error)
        yield error


def _unique_items(_validator: Validator, wanted: bool, value: Any, _schema: Any) -> Errors:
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
