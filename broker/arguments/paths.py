"""Resolves the arguments that hold paths, so that Cedar and the tool are told of the same file."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from broker.arguments.file_names import Listings, as_stored
from broker.domain.errors import Refusal, invalid, quoted

MAX_PATHS = 1000
MAX_PATH_CHARACTERS = 4096
MAX_PARTS = 20_000
"""Of all a call's paths. The disk is asked about each, while every other call waits."""
_ROUNDS = 8
_VARIABLE = re.compile(r"\$(\{|[A-Z_][A-Z0-9_]*\b)", re.ASCII)
"""GitPython expands these. Only capitals count, since `$id.tsx` and `Outer$Inner.class` are common names."""


def resolve_arguments(
    arguments: dict[str, Any], names: Iterable[str], base: Path | None, *, elsewhere: bool = False
) -> tuple[str, ...]:
    """Rewrites the named arguments in place, and returns each path once."""
    found: list[str] = []
    listings: Listings = {}
    parts = 0
    for name in names:
        if (value := arguments.get(name)) is None:
            continue
        given = value if isinstance(value, list) else [value]
        parts += sum(path.count("/") for path in given if isinstance(path, str))
        if len(found) + len(given) > MAX_PATHS or parts > MAX_PARTS:
            message = f"a call may name at most {MAX_PATHS} paths, of {MAX_PARTS} parts in all"
            raise invalid(message, "split it into several")
        resolved = [
            tidied(path, name) if elsewhere else resolve(path, name, base, listings) for path in given
        ]
        arguments[name] = resolved if isinstance(value, list) else resolved[0]
        found += resolved
    return tuple(dict.fromkeys(found))


def _as_text(given: object, argument: str) -> str:
    if not isinstance(given, str) or not 0 < len(given) <= MAX_PATH_CHARACTERS or "\0" in given:
        raise invalid(f"{quoted(argument)} holds {quoted(given)}, which is not a path")
    return given


def _relative(given: str, argument: str) -> Refusal:
    return invalid(f"{quoted(argument)} holds the relative path {quoted(given)}", "give an absolute path")


def tidied(given: object, argument: str) -> str:
    """A path on the caller's machine, where only the caller can follow links."""
    if not (text := _as_text(given, argument)).startswith("/"):
        raise _relative(text, argument)
    return os.path.normpath("/" + text.lstrip("/"))


def resolve(given: object, argument: str, base: Path | None, listings: Listings | None = None) -> str:
    given = _as_text(given, argument)
    path = Path.home() / given[2:] if given == "~" or given.startswith("~/") else Path(given)
    if not path.is_absolute() and base is None:
        raise _relative(given, argument)
    text = str((base or Path()) / path)
    listings = {} if listings is None else listings
    # One pass is not enough: at a loop of links `realpath` gives up, and leaves the rest unresolved.
    for _ in range(_ROUNDS):
        try:
            previous, text = text, as_stored(os.path.realpath(text), listings)
        except (OSError, RecursionError):
            break
        if text == previous:
            if re.search("[\ud800-\udfff]", text):
                raise invalid(f"{quoted(given)} leads to a name that is not UTF-8, so it cannot be decided")
            if text[-1].isspace() or text[-1] in "'\"\ufeff" or "\\" in text:
                message = f"{quoted(given)} ends in a space or a quote, or holds a backslash"
                raise invalid(message, "servers tidy such a path into another, so it cannot be decided")
            if _VARIABLE.search(text):
                message = f"{quoted(given)} holds an environment variable, which a server may expand"
                raise invalid(message, "write the path out in full")
            return text
    raise invalid(f"{quoted(given)} cannot be resolved")
