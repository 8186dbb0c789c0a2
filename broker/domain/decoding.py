"""Turns what was sent into typed values, or into an error that names the field."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from broker.domain.errors import Refusal, invalid, nearest, quoted

T = TypeVar("T")

_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*?)`(?: - at `\$(.*)`)?$", re.DOTALL)
_BYTE_OFFSET = re.compile(r"\(byte (\d+)\)")
_LAST_KEY = re.compile(rb'"([^"\\]{1,64})"\s*:[^:]*$')


def parse_json(body: bytes, max_depth: int) -> Any:
    """JSON with a bounded depth. A byte-order mark is ignored, as RFC 8259 allows."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        value = msgspec.json.decode(body)
    except RecursionError:
        raise _too_deep(max_depth, "") from None
    except UnicodeDecodeError:
        raise invalid("the JSON is not UTF-8", "save it as UTF-8") from None
    except msgspec.DecodeError as error:
        raise invalid(f"{error}{_place(body, str(error))}", "send UTF-8 JSON with finite numbers") from None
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
            (f"{path}.{key}" if depth < 3 and isinstance(key, str) else path, child)
            for path, node in level
            for key, child in (node.items() if isinstance(node, dict) else enumerate(node))
            if isinstance(child, dict | list)
        ]


def _too_deep(max_depth: int, path: str) -> Refusal:
    where = f" at {quoted('$' + path)}" if path else ""
    return invalid(f"the JSON is nested more than {max_depth} levels deep{where}")


def _place(body: bytes, message: str) -> str:
    """The line and field of a syntax error. Malformed text is not echoed, as it may hold a secret."""
    if not (offset := _BYTE_OFFSET.search(message)):
        return ""
    before = body[: int(offset[1])]
    key = _LAST_KEY.search(before[-300:])
    line = before.count(b"\n") + 1
    return f" on line {line}" + (
        f", after the field {quoted(key[1].decode(errors='replace'))}" if key else ""
    )


def convert(value: Any, kind: type[T], within: str = "") -> T:
    """`value` as a `kind`. `within` names the part of the request that it is."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = str(error)
    except OverflowError as error:
        message = str(error)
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
