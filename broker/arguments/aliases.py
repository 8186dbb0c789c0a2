"""Finds the workspace behind another spelling, by comparing files rather than names.

Resolving links does not undo a bind mount, a hard link, or macOS's `/System/Volumes/Data`.
"""

import os
import stat
from collections.abc import Iterator
from functools import cache, cached_property

from msgspec.structs import replace

from broker.domain.facts import NamedFile


def with_workspace_aliases(paths: tuple[str, ...], workspace: str) -> tuple[str, ...]:
    """`paths`, and the workspace's own name for each that leads into it or holds it. Rules decide all."""
    search = _Search(workspace)
    return tuple(dict.fromkeys([*paths, *(alias for path in paths for alias in search.aliases(path))]))


def files_with_aliases(files: tuple[NamedFile, ...], workspace: str) -> tuple[NamedFile, ...]:
    search = _Search(workspace)
    aliases = (replace(file, path=alias) for file in files for alias in search.aliases(file.path))
    return tuple(dict.fromkeys([*files, *aliases]))


class _Search:
    """For one call. It asks the disk each thing once, since every other call waits."""

    def __init__(self, workspace: str) -> None:
        self._workspace = workspace
        self._status = cache(_status)

    def aliases(self, path: str) -> Iterator[str]:
        for folder, rest in _splits(path):
            if self._is_workspace(folder):
                yield self._workspace + rest
                return
        if (found := self._status(path)) is None:
            return
        if stat.S_ISDIR(found.st_mode):
            splits = _splits(self._workspace)
            yield from (above or "/" for above, rest in splits if self._is_workspace(path + rest))
        elif found.st_nlink > 1:
            yield from self._names.get((found.st_dev, found.st_ino), ())

    def _is_workspace(self, path: str) -> bool:
        first, second = self._status(path), self._status(self._workspace)
        return bool(first and second and os.path.samestat(first, second))

    @cached_property
    def _names(self) -> dict[tuple[int, int], list[str]]:
        """The workspace's files, by device and inode."""
        names: dict[tuple[int, int], list[str]] = {}
        for file in _files(self._workspace):
            if found := _status(file):
                names.setdefault((found.st_dev, found.st_ino), []).append(file)
        return names


def _splits(path: str) -> Iterator[tuple[str, str]]:
    """`/a/b` as `/a/b` and nothing, as `/a` and `/b`, and as nothing and `/a/b`."""
    end = len(path)
    while end >= 0:
        yield path[:end], path[end:]
        end = path.rfind("/", 0, end)


def _files(workspace: str) -> Iterator[str]:
    """Evidence can run to many thousands of files, and holds no key, rule or receipt."""
    for folder, folders, names in os.walk(workspace):
        folders[:] = [name for name in folders if name != "evidence"]
        yield from (f"{folder}/{name}" for name in names)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116
    except OSError:
        return None
