"""An operation's folder. Every file appears whole and on disk, or not at all.

job.json                    what is being run, and where
chunks/FIRST-END.msgpack    the finished chunks, until the operation has ended
runs.jsonl, *.csv           the runs, and the artifacts
*.partial                   files that are being written, which mean nothing after a restart
evidence.json               written last, once all runs are done
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from broker.simulation.experiment import Job, SimulationError
from broker.simulation.results import Environment, Evidence

PARTIAL = ".partial"


class Chunk(msgspec.Struct):
    """Consecutive runs, already in every form that the summary needs, so that a stop is quick."""

    jsonl: bytes
    csv: bytes
    figures: bytes
    """An array of `summary.FIGURES`."""
    trajectories: dict[int, bytes]
    """Samples as float64, for the runs that could be among the first or the worst of the whole job."""


class _Origin(msgspec.Struct):
    job: Job
    environment: Environment


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._chunks, self._evidence = path / "chunks", path / "evidence.json"
        self._origin_file = path / "job.json"

    def open(self, job: Job, environment: Environment) -> Evidence | list[range]:
        """The evidence, if the job is complete; or else the runs that are finished so far."""
        make_private(self.path)
        earlier = self._origin() if self._origin_file.exists() else None
        if earlier and earlier.job.scoring != job.scoring:  # The host was upgraded while it ran.
            self._evidence.unlink(missing_ok=True)
            earlier = None
        if earlier and earlier.job != job:
            raise SimulationError("simulation_failed", "the operation's folder holds the runs of another job")
        if self._evidence.exists():
            self.drop_chunks()
            return msgspec.json.decode(self._evidence.read_bytes(), type=Evidence)
        if earlier is None or earlier.environment != environment:
            # Chunks from two versions of MuJoCo would make a digest that neither can replay.
            self.drop_chunks()
            _write(self._origin_file, msgspec.json.encode(_Origin(job, environment)))
        make_private(self._chunks)
        for leftover in self.path.glob(f"*{PARTIAL}"):
            leftover.unlink(missing_ok=True)
        return self.finished()

    def job(self) -> Job:
        return self._origin().job

    def experiment_name(self) -> str:
        return self.job().experiment.name if self._origin_file.is_file() else ""

    def drop_experiment_name(self) -> None:
        if self.experiment_name():
            origin = self._origin()
            origin.job.experiment.name = ""
            _write(self._origin_file, msgspec.json.encode(origin))

    def finished(self) -> list[range]:
        names = (path.stem.partition("-") for path in self._chunks.glob("*.msgpack"))
        return sorted((range(int(first), int(end)) for first, _, end in names), key=lambda span: span.start)

    def keep(self, span: range, chunk: bytes) -> None:
        with replacing(self._chunk_file(span), staging=self.path) as file:
            file.write(chunk)

    def read(self, span: range) -> Chunk:
        return msgspec.msgpack.decode(self._chunk_file(span).read_bytes(), type=Chunk)

    def complete(self, evidence: Evidence) -> None:
        _write(self._evidence, msgspec.json.encode(evidence))
        self.drop_chunks()

    def drop_chunks(self) -> None:
        if self._chunks.exists():
            shutil.rmtree(self._chunks)

    def _origin(self) -> _Origin:
        return msgspec.json.decode(self._origin_file.read_bytes(), type=_Origin)

    def _chunk_file(self, span: range) -> Path:
        return self._chunks / f"{span.start:07}-{span.stop:07}.msgpack"


@contextmanager
def replacing(path: Path, staging: Path | None = None) -> Iterator[BinaryIO]:
    """A private file that takes the path's place once it is whole and on disk."""
    descriptor, partial = tempfile.mkstemp(PARTIAL, dir=staging or path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    sync(path.parent)


def _write(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def make_private(directory: Path) -> None:
    if not directory.is_dir():
        make_private(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        sync(directory.parent)


def sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
