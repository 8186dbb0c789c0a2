"""Shell lines as facts: their simple commands, and the files that those name."""

from collections.abc import Iterable
from pathlib import Path

from broker.arguments.contents import Files, Text, Unreadable
from broker.arguments.shell import MAX_CHARACTERS, Line, read_line
from broker.arguments.shell_files import find_files
from broker.arguments.shell_words import UnreadableLine
from broker.domain.facts import Command, Contents, NamedFile


def read_commands(texts: list[Text], files: Files, complete: bool) -> Contents:
    """An unreadable line keeps what was found in it, so that approving the doubt lifts no other rule."""
    # A list is as likely one command's words, or lines that share a shell, as lines that stand apart.
    if len(texts) > 1 or isinstance(texts[0].holder, list) or len(texts[0].value) > MAX_CHARACTERS:
        raise Unreadable
    line = read_line(texts[0].value)
    commands = tuple(
        Command(program, tuple(sorted({*arguments})), " ".join((program, *arguments)), literal, alone)
        for program, arguments, literal, alone in line.commands
    )
    named: list[NamedFile] = []
    unreadable = line.unreadable is not None or not complete
    try:
        for path, written, index in _files(line, files):
            named.append(NamedFile(path, written, index if index in range(len(commands)) else None))
    except UnreadableLine:
        unreadable = True
    return Contents(commands=commands, files=tuple(named), unreadable=("command",) * unreadable)


def _files(line: Line, files: Files) -> Iterable[tuple[str, bool, int | None]]:
    if files is None or isinstance(files, Path):
        return find_files(line.candidates, str(files) if files else None, str(Path.home()))
    if callable(files):
        return files(line.candidates)
    return [(file.path, file.written, file.command) for file in files]
