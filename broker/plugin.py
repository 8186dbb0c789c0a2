"""For authors of plug-ins: a function with typed arguments becomes a tool behind the gate."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, get_type_hints

import msgspec

from broker.arguments.contents import dialect_fault, load_readers, read_contents
from broker.arguments.paths import resolve_arguments
from broker.domain.decoding import convert
from broker.domain.errors import Failure, OutcomeUnknown
from broker.domain.tools import BANDS, Band
from broker.gate.call import Work
from broker.gate.tool import Parsed, Tool, ToolError, define

__all__ = ["Failure", "Fields", "OutcomeUnknown", "Tool", "ToolError", "tool"]


class Fields(msgspec.Struct, forbid_unknown_fields=True):
    """The base class of a tool's arguments and of its result."""


def tool(
    tool_id: str,
    *,
    band: Band = "elevated",
    writes: bool = True,
    labels: tuple[str, ...] = (),
    paths: tuple[str, ...] = (),
    redact: tuple[str, ...] = (),
    urls: tuple[str, ...] = (),
    emails: tuple[str, ...] = (),
    sql: Mapping[str, str] | None = None,
    commands: tuple[str, ...] = (),
) -> Callable[[Callable[[Any], Any]], Tool]:
    """Decorates `def name(arguments: Fields) -> Fields`, whose docstring is the tool's description.

    The function runs at most once for a request: on the host's event loop if it is async, else in a thread.
    It raises `Failure` if it did nothing. Any other exception leaves the outcome unknown.
    """
    dialects = dict(sql or {})
    parsed = {*urls, *emails, *dialects, *commands}

    def make(function: Callable[[Any], Any]) -> Tool:
        kinds = list(get_type_hints(function).values())
        if len(kinds) != 2 or not all(isinstance(kind, type) and issubclass(kind, Fields) for kind in kinds):
            raise TypeError(f"`{tool_id}` must take one subclass of Fields, and return one")
        arguments, result = kinds
        if band not in BANDS:
            raise TypeError(f"`{tool_id}`: the band is one of {', '.join(BANDS)}")
        for name in {*paths, *redact, *parsed} - set(arguments.__struct_encode_fields__):
            raise TypeError(f"`{tool_id}` has no argument `{name}`")
        for name in parsed & set(redact):
            raise TypeError(f"`{tool_id}` cannot redact `{name}`: what it holds is decided and recorded")
        if fault := dialect_fault(dialects):
            raise TypeError(f"`{tool_id}` {fault[0]} ({fault[1]})")

        async def work(_: Work, value: Any) -> object:
            if inspect.iscoroutinefunction(function):
                return msgspec.to_builtins(await function(value))
            return msgspec.to_builtins(await asyncio.to_thread(function, value))

        traits: dict[str, Any] = {"band": band, "writes": writes, "discloses": True, "labels": labels}
        plain = define(tool_id, function.__doc__ or "", arguments, result, work=work, **traits)

        def parse(sent: dict[str, Any]) -> Parsed:
            as_json = plain.parse(sent).input
            resolved = resolve_arguments(as_json, paths, None)
            contents = read_contents(as_json, spec)
            return Parsed(convert(as_json, arguments, "arguments"), as_json, resolved, contents)

        spec = msgspec.structs.replace(
            plain.spec, paths=paths, redact=redact, urls=urls, emails=emails, sql=dialects, commands=commands
        )
        load_readers(spec)
        return replace(plain, spec=spec, parse=parse if paths or parsed else plain.parse)

    return make
