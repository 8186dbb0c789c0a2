"""Turns what was sent into typed values, or into an error that names the field."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from broker.domain.errors import Refusal, invalid, nearest, quoted
from broker.domain.tokens import TOKEN

T = TypeVar("T")

_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*?)`(?: - at `\$(.*)`)?$", re.DOTALL)
_FLOAT_FOR_INT = re.compile(r"Expected `int(?: \| null)?`, got `float`")
_BYTE_OFFSET = re.compile(r" ?\(byte (\d+)\)")
_LAST_KEY = re.compile(rb'"([^"\\]{1,64})"\s*:[^:]*$')
_NOT_FINITE = re.compile(rb"NaN|Infinity")
_SEARCHED_BYTES = 1 << 14
"""The search is slow, so in a longer body a line and a field stand for the path."""
_LARGEST_EXACT_FLOAT = 2**53


def parse_json(body: bytes, max_depth: int) -> Any:
    """JSON with a bounded depth. A byte-order mark is ignored, as RFC 8259 allows."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        value = msgspec.json.decode(body)
    except RecursionError:
        raise _too_deep(max_depth, "") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _not_json(body, str(error)) from None
    # Counting brackets spares ordinary requests the walk.
    if body.count(b"{") + body.count(b"[") > max_depth:
        check_depth(value, max_depth)
    return value


def check_depth(value: Any, max_depth: int) -> None:
    level = [("", value)]
    for depth in range(max_depth + 1):
        level = [(path, node) for path, node in level if isinstance(node, dict | list)]
        if not level:
            return
        if depth == max_depth:
            raise _too_deep(max_depth, level[0][0])
        level = [
            (f"{path}.{key[:64]}" if depth < 3 and isinstance(key, str) else path, child)
            for path, node in level
            for key, child in _members(node)
            if isinstance(child, dict | list)
        ]


def check_finite(value: Any, within: str = "$") -> None:
    """JSON has no NaN or infinity, and an encoder would write them as null."""
    if (path := _path_of_non_finite(value)) is not None:
        raise invalid(f"the number at {quoted(within + path)} is NaN, infinite or too large")


def _path_of_non_finite(value: Any) -> str | None:
    if isinstance(value, float):
        return None if math.isfinite(value) else ""
    for key, child in _members(value):
        if (path := _path_of_non_finite(child)) is not None:
            return f".{key}{path}" if isinstance(value, dict) else f"[{key}]{path}"
    return None


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value if isinstance(value, list | tuple) else ())


def _too_deep(max_depth: int, path: str) -> Refusal:
    where = f" at {quoted('$' + path)}" if path else ""
    return invalid(f"the JSON is nested more than {max_depth} levels deep{where}")


def _not_json(body: bytes, reason: str) -> Refusal:
    """Says where the fault is. Malformed text is not echoed, as it may hold a secret."""
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return invalid("the JSON is not UTF-8", "save it as UTF-8")
    if not text.strip():
        return invalid("the JSON is empty", "send an object")
    # The standard library reads the numbers that msgspec refuses, and so can tell where they are.
    if len(body) <= _SEARCHED_BYTES:
        with suppress(ValueError, RecursionError):
            check_finite(json.loads(text, parse_int=float))
    offset = _BYTE_OFFSET.search(reason)
    if offset and _NOT_FINITE.search(body, max(0, int(offset[1]) - 1), int(offset[1]) + 9):
        reason = "a number is NaN or infinite"
    before = body[: int(offset[1])] if offset else body.rstrip()
    line, key = before.count(b"\n") + 1, _LAST_KEY.search(before[-300:])
    after = f", after the field {quoted(key[1].decode(errors='replace'))}" if key else ""
    reason = _BYTE_OFFSET.sub("", reason).replace(
        "Input data was truncated", "JSON is malformed: it ends early"
    )
    hint = "JSON has straight double quotes, and no comments or trailing commas"
    return invalid(f"{reason} on line {line}{after}", hint if offset else "is a bracket or quote missing?")


def whole(value: Any) -> Any:
    """`10.0` as `10`, at any depth. JSON Schema counts both as integers, and some agents send only floats."""
    if isinstance(value, dict):
        return {key: whole(child) for key, child in value.items()}
    if isinstance(value, list):
        return [whole(child) for child in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_EXACT_FLOAT
    return int(value) if is_whole else value


def convert(value: Any, kind: type[T], within: str = "") -> T:
    """`value` as a `kind`. `within` names the part of the request that it is."""
    try:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            if not _FLOAT_FOR_INT.match(str(error)):
                raise
            return msgspec.convert(whole(value), kind)
    except (msgspec.ValidationError, OverflowError) as error:
        message = TOKEN.sub("brk_…", str(error))
    if unknown := _UNKNOWN_FIELD.match(message):
        path = unknown[2] or ""
        hint = nearest(unknown[1], _fields_at(inspect.type_info(kind), re.findall(r"\.(\w+)", path)))
        where = f"${'.' + within if within else ''}{path}"
        raise invalid(f"unknown field {quoted(unknown[1])} at {quoted(where)}", hint)
    if within:
        located = message.replace("- at `$", f"- at `$.{within}")
        message = located if located != message else f"{message} - at `$.{within}`"
    raise invalid(message if len(message) < 400 else f"{message[:200]}…{message[-150:]}")


def _fields_at(kind: inspect.Type, path: list[str]) -> Iterator[str]:
    if isinstance(kind, inspect.Metadata):
        yield from _fields_at(kind.type, path)
    elif isinstance(kind, inspect.CollectionType):
        yield from _fields_at(kind.item_type, path)
    elif isinstance(kind, inspect.UnionType):
        for member in kind.types:
            yield from _fields_at(member, path)
    elif isinstance(kind, inspect.StructType):
        for field in kind.fields:
            if not path:
                yield field.encode_name
            elif field.encode_name == path[0]:
                yield from _fields_at(field.type, path[1:])
