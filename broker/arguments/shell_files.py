"""Looks on this machine's disk for the files that a shell line names."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from broker.arguments.file_names import Listings, as_stored
from broker.arguments.shell import Candidate, read_line
from broker.arguments.shell_words import FOLDER, HOME, UnreadableLine, escaped, is_relative

MAX_FILES = 1_000
MAX_LOOKS = 30_000
"""Steps of paths, and entries of folders. The host looks while every other call waits."""
MAX_PATH_CHARACTERS = 4_096

_STREAMS = frozenset({"/dev/null", "/dev/stdout", "/dev/stderr", "/dev/tty"})
_OF_THE_PROCESS = re.compile(r"/+(dev/+(fd/|stdin$)|proc/+(thread-)?self/+(cwd|fd|root|task)\b)")
_GLOB = re.compile(r"[*?[]")
_ESCAPE = re.compile(r"\[([*?[])\]")
_BEFORE_A_FILE = re.compile(r"[\w.-]+=[@<]?|@|-[A-Za-z]@?")
"""As in `--config=FILE`, `if=FILE`, curl's `@FILE`, and `-fFILE`."""


class FoundFile(NamedTuple):
    path: str
    written: bool
    command: int | None
    """The index of its command in the line. None if it is not any one command's."""


def look_up(text: str, folder: str, home: str) -> tuple[list[FoundFile], bool]:
    """For a host on another machine: a line's files, and whether those are all of them."""
    found = []
    try:
        for file in find_files(read_line(text).candidates, folder, home):
            found.append(file)
    except UnreadableLine:
        return found, False
    return found, True


def find_files(candidates: Iterable[Candidate], folder: str | None, home: str) -> Iterator[FoundFile]:
    """Absolute, with links resolved. A word counts only if its file exists.

    Raises UnreadableLine, but only after giving all that could be found. `folder` is None if it is not known.
    """
    return Disk(folder, home).find(candidates)


class Disk:
    def __init__(self, folder: str | None, home: str) -> None:
        self._home, self._looks = home, 0
        self._listings: Listings = {}
        self._folders: dict[tuple[str, ...], list[str]] = {(): [folder] if folder else []}

    def exists(self, path: str) -> bool:
        return os.path.lexists(path)

    def real(self, path: str) -> str:
        return as_stored(os.path.realpath(path), self._listings) or "/"

    def entries(self, folder: str) -> Iterator[str]:
        with suppress(OSError, UnicodeError), os.scandir(folder) as entries:
            yield from (entry.name for entry in entries)

    def find(self, candidates: Iterable[Candidate]) -> Iterator[FoundFile]:
        found: set[FoundFile] = set()
        doubt = None
        # Globs go last, so that a wide one cannot use up the bounds before a plain name is seen.
        for candidate in sorted(candidates, key=lambda one: (_is_glob(one.pattern), not one.redirected)):
            try:
                for path in self._paths(candidate):
                    if (file := FoundFile(path, candidate.written, candidate.command)) not in found:
                        if len(found) == MAX_FILES:
                            raise UnreadableLine(f"it names over {MAX_FILES:,} files")
                        found.add(file)
                        yield file
            except UnreadableLine as error:
                doubt = doubt or error
        if doubt:
            raise doubt

    def _paths(self, candidate: Candidate) -> Iterator[str]:
        patterns = [candidate.pattern]
        if not candidate.redirected and (prefix := _BEFORE_A_FILE.match(candidate.pattern)):
            patterns.append(re.sub(r"^~(?=/|$)", HOME, candidate.pattern[prefix.end() :]))
        for pattern in filter(None, patterns):
            for steps in (
                sorted({steps or () for steps in candidate.folders}) if is_relative(pattern) else [()]
            ):
                folders = self._starts(pattern, steps)
                if candidate.redirected and not folders:
                    raise UnreadableLine("a redirection's folder is not known")
                for path in (path for folder in folders for path in self._matches(pattern, folder)):
                    # A word for a file that is not there yet still names the folders on its way.
                    steps_up = 0 if candidate.redirected else pattern.strip("/").count("/")
                    if resolved := self._resolved(path, candidate.redirected, steps_up):
                        yield resolved

    def _starts(self, pattern: str, steps: tuple[str, ...]) -> list[str]:
        return self._reached(steps) if is_relative(pattern) else ["/"]

    def _resolved(self, path: str, redirected: bool, steps_up: int) -> str | None:
        if path in _STREAMS or (path == "/dev/stdin" and not redirected):
            return None
        if _OF_THE_PROCESS.match(os.path.normpath(path)):
            raise UnreadableLine("it names a file through the shell's own process")
        if len(path) > MAX_PATH_CHARACTERS:
            if redirected:
                raise UnreadableLine("a redirection's path is too long")
            return None
        for _ in range(steps_up + 1):
            if redirected or self._exists(path):
                return self._real(path)
            path = path.rstrip("/").rpartition("/")[0]
        return None

    def _exists(self, path: str) -> bool:
        """`new/../.env` counts, since the line may make `new` first."""
        self._look(1)
        return self.exists(path) or ("/../" in path and self.exists(self._real(path)))

    def _real(self, path: str) -> str:
        self._look(path.count("/"))
        try:
            return self.real(path).encode().decode()
        except (OSError, UnicodeError, RecursionError):
            raise UnreadableLine("a path cannot be resolved, or is not UTF-8") from None

    def _reached(self, steps: tuple[str, ...]) -> list[str]:
        """`cd link/..` leads to the link's folder, and with `-P` or if that fails, to its target's."""
        if steps not in self._folders:
            paths = [
                path
                for start in self._starts(steps[-1], steps[:-1])
                for path in self._matches(steps[-1], start)
            ]
            either = (way(path) for path in paths for way in (os.path.normpath, self._real))
            self._folders[steps] = sorted(set(either))
        return self._folders[steps]

    def _matches(self, pattern: str, folder: str) -> list[str]:
        """As bash expands a glob: one that matches nothing stands for itself."""
        self._look(1)
        pattern = pattern.replace(HOME, escaped(self._home)).replace(FOLDER, escaped(folder))
        itself = _ESCAPE.sub(r"\1", pattern)
        itself = itself if itself.startswith("/") else f"{folder.rstrip('/')}/{itself}"
        if len(pattern) > MAX_PATH_CHARACTERS or not _is_glob(pattern):
            return [itself]
        paths = ["/" if pattern.startswith("/") else folder]
        for step in filter(None, pattern.split("/")):
            paths = [f"{path.rstrip('/')}/{name}" for path in paths for name in self._names(path, step)]
        return [path for path in paths if self._exists(path)] or [itself]

    def _names(self, folder: str, step: str) -> list[str]:
        self._look(1)
        if not _is_glob(step):
            return [_ESCAPE.sub(r"\1", step)]
        if "[" in _ESCAPE.sub("", step):
            # Shells and locales disagree on what a bracket matches, so it is taken to match anything.
            step = step[: step.index("[")] + "*" + step[max(step.rfind("]"), step.index("[")) + 1 :]
        self._look(len(step))
        names = []
        for name in self.entries(self._real(folder) if "/.." in folder else folder):
            self._look(1)
            if fnmatchcase(name, step) and (step[0] == "." or name[0] != "."):
                names.append(name)
        return sorted(names)

    def _look(self, count: int) -> None:
        self._looks += count
        if self._looks > MAX_LOOKS:
            raise UnreadableLine("its globs and paths reach too many files")


def _is_glob(pattern: str) -> bool:
    return bool(_GLOB.search(_ESCAPE.sub("", pattern)))
