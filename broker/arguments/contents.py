"""Reads what a tool's arguments are declared to hold: URLs, addresses, SQL and shell lines.

Each kind has a module of its name, which is imported only for a tool that declares the kind.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from broker.domain.errors import nearest, quoted
from broker.domain.facts import Contents, NamedFile
from broker.domain.tools import CONTENT_KEYS, SQL_DIALECTS, ToolSpec

MAX_TEXTS = 100
"""Of one kind in one call. They are parsed while every other call waits."""

Fact = TypeVar("Fact")

_NOTHING = Contents()


class Unreadable(ValueError):
    """A text is past a limit, or the tool might not read it as we do."""


class Text(NamedTuple):
    """One string of an argument, and its place in the arguments."""

    argument: str
    value: str
    holder: Any
    key: str | int

    def rewrite(self, value: str) -> None:
        self.holder[self.key] = value


Files = Path | Sequence[NamedFile] | Callable[[Any], Iterable[tuple[str, bool, int | None]]] | None
"""Where a shell line's files come from: its working folder on this machine (None if that is not known), or
what `look_up` found on another, or a function that stands in for `find_files`."""


def read_contents(
    arguments: dict[str, Any], spec: ToolSpec, files: Files = None, complete: bool = True
) -> Contents:
    """Rewrites URLs in place. A kind with any unreadable text is listed as unreadable.

    `complete` is false where the look-up on another machine gave up before it had all the `files`.
    """
    if not (spec.urls or spec.emails or spec.sql or spec.commands):
        return _NOTHING
    unreadable: list[str] = []

    def read(kind: str, names: Iterable[str], reader: Callable[[list[Text]], list[Fact]]) -> tuple[Fact, ...]:
        try:
            texts = [text for name in names for text in _texts(arguments, name)]
            if len(texts) > MAX_TEXTS:
                raise Unreadable
            return tuple(dict.fromkeys(reader(texts))) if texts else ()
        except Unreadable:
            unreadable.append(kind)
            return ()

    lines = read(
        "command", spec.commands, lambda texts: [_module("commands").read_commands(texts, files, complete)]
    )
    shell = lines[0] if lines else _NOTHING
    return replace(
        shell,
        urls=read("url", spec.urls, lambda texts: _module("urls").read_urls(texts)),
        emails=read("email", spec.emails, lambda texts: _module("emails").read_emails(texts)),
        sql=read("sql", spec.sql, lambda texts: _module("sql").read_sql(texts, spec.sql)),
        unreadable=tuple(sorted((*unreadable, *shell.unreadable))),
    )


def load_readers(spec: ToolSpec) -> None:
    """Imports what the tool's calls will need, so that the first does not hold up the host."""
    for key in CONTENT_KEYS:
        if getattr(spec, key):
            _module(key)
    for dialect in spec.sql.values():
        _module("sql").parser_of(dialect)


def dialect_fault(sql: Mapping[str, str]) -> tuple[str, str] | None:
    """The end of a message, and a hint, if a dialect is unknown."""
    for name, dialect in sql.items():
        if dialect not in SQL_DIALECTS:
            message = f"gives {quoted(name)} the unknown dialect {quoted(dialect)}"
            return message, nearest(dialect, SQL_DIALECTS)
    return None


def _module(key: str) -> Any:
    return import_module(f"broker.arguments.{key}")


def _texts(arguments: dict[str, Any], name: str) -> Iterator[Text]:
    """A dot in `name` leads into an object, or is part of a key. Where both exist, both are read."""
    for holder, key in _places(arguments, name):
        value = holder[key]
        if isinstance(value, str):
            yield Text(name, value, holder, key)
        elif isinstance(value, list) and len(value) <= MAX_TEXTS and all(type(item) is str for item in value):
            yield from (Text(name, item, value, index) for index, item in enumerate(value))
        elif value is not None:
            raise Unreadable


def _places(holder: Any, name: str) -> Iterator[tuple[dict[str, Any], str]]:
    if not isinstance(holder, dict):
        raise Unreadable
    if name in holder:
        yield holder, name
    step, _, rest = name.partition(".")
    if rest and holder.get(step) is not None:
        yield from _places(holder[step], rest)
