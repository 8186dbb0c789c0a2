"""The name under which a file is stored, where a disk takes several."""

import os
from contextlib import suppress
from unicodedata import normalize

Listings = dict[tuple[str, bool], tuple[set[str], dict[str, str]]]
"""The folders that one call has listed: their entries, and those by folded name."""


def as_stored(path: str, listings: Listings) -> str:
    """Where another spelling reaches a file, as `.ENV` does on macOS, rules get the one on disk."""
    folder = ""
    for name in path.split("/")[1:]:
        ignores_case = name != name.swapcase() and all(
            os.path.lexists(f"{folder}/{spelling}") for spelling in (name.swapcase(), name)
        )
        if ignores_case or not name.isascii():
            if (folder, ignores_case) not in listings:
                listings[folder, ignores_case] = _listing(folder, ignores_case)
            entries, by_folded = listings[folder, ignores_case]
            if name not in entries:
                name = by_folded.get(_folded(name, ignores_case), name)
        folder = f"{folder}/{name}"
    return folder


def _listing(folder: str, ignores_case: bool) -> tuple[set[str], dict[str, str]]:
    entries: list[str] = []
    with suppress(OSError), os.scandir(folder or "/") as found:
        entries = [entry.name for entry in found]
    return set(entries), {_folded(entry, ignores_case): entry for entry in reversed(entries)}


def _folded(name: str, ignores_case: bool) -> str:
    return normalize("NFC", name.casefold() if ignores_case else name)
