"""Joins a job's chunks into its files as they land, so that a stop has little left to write."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from broker.simulation import tables
from broker.simulation.folder import PARTIAL, Folder, sync
from broker.simulation.results import RUNS_CSV, RUNS_JSONL, File

_UNSYNCED_BYTES = 2 << 20
"""The most of a file that a stop has to wait for the disk to take."""


class Collated(NamedTuple):
    spans: list[range]
    digest: str
    table: File
    figures: Path
    """An array of `summary.FIGURES`, in the order of the runs."""


class _Growing:
    """A private file with its digest. It is open only while it is written, since many jobs run at once."""

    def __init__(self, path: Path, start: bytes = b"") -> None:
        self._path, self.partial = path, path.with_name(path.name + PARTIAL)
        self._hash, self._size, self._synced = hashlib.sha256(), 0, 0
        self._start = start

    def append(self, data: bytes, *, last: bool = False) -> None:
        data, self._start = self._start + data, b""
        descriptor = os.open(self.partial, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "wb") as file:
            self._size += file.write(data)
            if last or self._size - self._synced > _UNSYNCED_BYTES:
                file.flush()
                os.fsync(descriptor)
                self._synced = self._size
        self._hash.update(data)

    def publish(self) -> File:
        self.append(b"", last=True)
        self.partial.replace(self._path)
        return File(self._path.name, self._hash.hexdigest(), self._size)


class Collation:
    """The chunks stay what counts: after any fault, a new collation starts over from them."""

    def __init__(self, folder: Folder, joints: int, axes: Iterable[str]) -> None:
        self._folder = folder
        self._lines = _Growing(folder.path / RUNS_JSONL)
        self._table = _Growing(folder.path / RUNS_CSV, tables.runs_header(joints, axes))
        self._figures = _Growing(folder.path / "figures")
        self._joined: list[range] = []
        self._early: dict[int, range] = {}

    def expect(self, span: range) -> None:
        self._early[span.start] = span

    def due(self, *, skipping: bool = False) -> range | None:
        """The chunk that comes next, if it has landed. `skipping` is for when the gaps will stay."""
        end = self._joined[-1].stop if self._joined else 0
        return self._early.pop(min(self._early, default=end) if skipping else end, None)

    def join(self, span: range) -> None:
        chunk = self._folder.read(span)
        self._lines.append(chunk.jsonl)
        self._table.append(chunk.csv)
        self._figures.append(chunk.figures)
        self._joined.append(span)

    def publish(self) -> Collated:
        lines, table = self._lines.publish(), self._table.publish()
        self._figures.append(b"")
        sync(self._folder.path)
        return Collated(self._joined, lines.sha256, table, self._figures.partial)

    def discard(self) -> None:
        for file in (self._lines, self._table, self._figures):
            file.partial.unlink(missing_ok=True)
