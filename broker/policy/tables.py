"""Reads the TOML files of a rule set, and says in which line a mistake stands."""

import re
import tomllib
from collections.abc import Callable
from typing import Any, TypeVar

from broker.domain.errors import quoted
from broker.policy.rules import Files, Finding

Entry = TypeVar("Entry")


class Mistake(Exception):
    """In one entry of a file, at one of that entry's keys if `key` is given."""

    def __init__(self, key: str | None, message: str, hint: str) -> None:
        self.key, self.message, self.hint = key, message, hint

    def finding(self, files: Files, file: str, noun: str, name: str) -> Finding:
        text, position = files[file], 0
        for word in filter(None, (name, self.key)):
            start = re.compile(rf"^[ \t\[\"']*{re.escape(word)}[ \t\"']*[\]=.]", re.MULTILINE)
            if found := start.search(text, position):
                position = found.start()
        line = text.count("\n", 0, position) + 1
        return Finding("error", file, line, f"{noun} {quoted(name)}: {self.message}", self.hint)


def read_entries(
    files: Files, file: str, noun: str, read: Callable[[str, Any], Entry], most: int
) -> tuple[dict[str, Entry], list[Finding]]:
    """Each entry that `read` takes, and an error for each on which it raises Mistake."""
    try:
        given = tomllib.loads(files.get(file, ""))
    except (ValueError, RecursionError) as error:
        line = int(found[1]) if (found := re.search(r"at line (\d+)", str(error))) else 1
        hint = "text stands in straight quotes, and a regular expression in single ones: '\\d+'"
        if space := re.search(r"[^\S\x00-\x7f]", "".join(files[file].split("\n")[line - 1 : line])):
            hint = f"the line has the unusual space U+{ord(space[0]):04X}; type a plain one in its place"
        return {}, [Finding("error", file, line, f"not valid TOML: {quoted(error)[1:-1]}", hint)]
    if len(given) > most:
        return {}, [
            Finding("error", file, 1, f"it has {len(given)} entries, and may have {most}", "remove some")
        ]
    entries, findings = {}, []
    for name, value in given.items():
        try:
            entries[name] = read(name, value)
        except Mistake as mistake:
            findings.append(mistake.finding(files, file, noun, name))
    return entries, findings
