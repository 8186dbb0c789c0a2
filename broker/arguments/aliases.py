"""Finds the workspace behind another spelling, by comparing files rather than names.

Resolving links does not undo a bind mount, a hard link, or macOS's `/System/Volumes/Data`.
"""

import os
import stat
from collections.abc import Callable, Iterator
from functools import cache

from msgspec.structs import replace

from broker.domain.facts import NamedFile


def with_workspace_aliases(paths: tuple[str, ...], workspace: str) -> tuple[str, ...]:
    """`paths`, and the workspace's own name for each that leads into it or holds it. Rules decide all."""
    status = cache(_status)
    aliases = (alias for path in paths for alias in _aliases(path, workspace, status))
    return tuple(dict.fromkeys([*paths, *aliases]))


def files_with_aliases(files: tuple[NamedFile, ...], workspace: str) -> tuple[NamedFile, ...]:
    status = cache(_status)
    aliases = (
        replace(file, path=alias) for file in files for alias in _aliases(file.path, workspace, status)
    )
    return tuple(dict.fromkeys([*files, *aliases]))


def _aliases(path: str, workspace: str, status: Callable[[str], os.stat_result | None]) -> Iterator[str]:
    def same(one: str, other: str) -> bool:
        first, second = status(one), status(other)
        return bool(first and second and os.path.samestat(first, second))

    for folder, rest in _splits(path):
        if same(folder, workspace):
            yield workspace + rest
            return
    if (found := status(path)) is None:
        return
    if stat.S_ISDIR(found.st_mode):
        yield from (above or "/" for above, rest in _splits(workspace) if same(path + rest, workspace))
    elif found.st_nlink > 1:
        yield from (file for file in _files(workspace) if same(path, file))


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
