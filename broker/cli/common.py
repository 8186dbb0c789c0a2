"""What every command shares: the workspace option, and output that keeps others' text as text."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from broker.domain.errors import invalid
from broker.workspace import Workspace

Command = TypeVar("Command", bound=Callable[..., Any])

ROOT_KEY = "broker.root"
_NARROWEST_COLUMN = 8
_COLUMN_GAP = 3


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

    names = [Text(printable(name)) for name in columns]
    cells = [[Text("" if cell is None else printable(cell)) for cell in row] for row in rows]
    console = Console()
    if not console.is_terminal:  # Piped output is read by programs, so ids must not be folded.
        console = Console(width=10_000)
    widths = (max(cell.cell_len for cell in column) for column in zip(names, *cells, strict=True))
    needed = sum(min(width, _NARROWEST_COLUMN) + _COLUMN_GAP for width in widths) - _COLUMN_GAP
    if cells and needed > console.width:
        # Squeezed further, columns become unreadable and then vanish, so each row becomes a list.
        table = Table.grid(Column(style="bold", overflow="fold"), Column(overflow="fold"), padding=(0, 2))
        for row in cells:
            for line in (*zip(names, row, strict=True), ()):
                table.add_row(*line)
    else:
        headers = [Column(name, overflow="fold") for name in names]
        table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in cells:
            table.add_row(*row)
    console.print(table)


def require_consent(question: str, refusal: str) -> None:
    try:
        agreed = click.confirm(question, err=True)
    except click.Abort:
        agreed = False
        note("")  # Nobody ended the prompt's line.
    if not agreed:
        raise invalid(refusal, "answer `y`, or pass --yes")


def note(text: str) -> None:
    """A diagnostic, on standard error."""
    click.echo(printable(text, keep="\n"), err=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
