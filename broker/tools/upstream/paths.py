"""Resolves the arguments that hold paths, so that Cedar and the tool are told of the same file."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize

from broker.domain.errors import invalid, quoted

MAX_PATHS = 1000
MAX_PATH_CHARACTERS = 4096
_ROUNDS = 8


def resolve_arguments(arguments: dict[str, Any], names: Iterable[str], base: Path | None) -> tuple[str, ...]:
    """Rewrites the named arguments in place, and returns each path once."""
    found: list[str] = []
    for name in names:
        if (value := arguments.get(name)) is None:
            continue
        given = value if isinstance(value, list) else [value]
        if len(found) + len(given) > MAX_PATHS:
            raise invalid(f"a call may name at most {MAX_PATHS} paths", "split it into several")
        resolved = [resolve(path, name, base) for path in given]
        arguments[name] = resolved if isinstance(value, list) else resolved[0]
        found += resolved
    return tuple(dict.fromkeys(found))


def resolve(given: object, argument: str, base: Path | None) -> str:
    if not isinstance(given, str) or not 0 < len(given) <= MAX_PATH_CHARACTERS or "\0" in given:
        raise invalid(f"{quoted(argument)} holds {quoted(given)}, which is not a path")
    path = Path.home() / given[2:] if given == "~" or given.startswith("~/") else Path(given)
    if not path.is_absolute() and base is None:
        raise invalid(f"{quoted(argument)} holds the relative path {quoted(given)}", "give an absolute path")
    text = str((base or Path()) / path)
    # One pass is not enough: at a loop of links `realpath` gives up, and leaves the rest unresolved.
    for _ in range(_ROUNDS):
        try:
            previous, text = text, _as_stored(os.path.realpath(text))
        except (OSError, RecursionError):
            break
        if text == previous:
            if text[-1].isspace() or text[-1] in "'\"\ufeff" or "\\" in text:
                message = f"{quoted(given)} ends in a space or a quote, or holds a backslash"
                raise invalid(message, "servers tidy such a path into another, so it cannot be decided")
            return text
    raise invalid(f"{quoted(given)} cannot be resolved")


def _as_stored(path: str) -> str:
    """Where another spelling reaches a file, as `.ENV` does on macOS, rules get the one on disk."""
    folder = ""
    for name in path.split("/")[1:]:
        ignores_case = name != name.swapcase() and all(
            os.path.lexists(f"{folder}/{spelling}") for spelling in (name.swapcase(), name)
        )
        if ignores_case or not name.isascii():
            with suppress(OSError):
                entries = [entry.name for entry in Path(folder or "/").iterdir()]
                if name not in entries:
                    wanted = _folded(name, ignores_case)
                    name = next((entry for entry in entries if _folded(entry, ignores_case) == wanted), name)
        folder = f"{folder}/{name}"
    return folder


def _folded(name: str, ignores_case: bool) -> str:
    return normalize("NFC", name.casefold() if ignores_case else name)
