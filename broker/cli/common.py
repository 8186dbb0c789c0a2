"""What every command shares: the workspace option, and output that keeps others' text as text."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from broker.workspace import Workspace

Command = TypeVar("Command", bound=Callable[..., Any])

ROOT_KEY = "broker.root"


def root_option(command: Command) -> Command:
    """Adds `--root`, and passes the command a `workspace`."""

    def locate(context: click.Context, _: click.Parameter, root: Path | None) -> Workspace:
        return Workspace.locate(root or context.meta.get(ROOT_KEY))

    return click.option(
        "--root",
        "workspace",
        type=click.Path(file_okay=False, path_type=Path),
        callback=locate,
        help="The workspace. Default: BROKER_ROOT, else the platform's data folder.",
    )(command)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def printable(text: object, keep: str = "") -> str:
    """Spells out control and direction characters, so that no one's text can drive the terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in str(text))


def json_printable(text: str) -> str:
    """The same JSON, with escapes for the control characters that JSON itself lets through."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)


def print_json(value: object) -> None:
    """In UTF-8 whatever the locale, as JSON is."""
    click.echo(json_printable(msgspec.json.format(msgspec.json.encode(value), indent=2).decode()).encode())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headers = [Column(Text(printable(name)), overflow="fold") for name in columns]
    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("" if cell is None else printable(cell)) for cell in row))
    console = Console()
    # Piped output is read by programs, so ids must not be folded.
    (console if console.is_terminal else Console(width=10_000)).print(table)


def note(text: str) -> None:
    """A diagnostic, on standard error."""
    click.echo(printable(text, keep="\n"), err=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
