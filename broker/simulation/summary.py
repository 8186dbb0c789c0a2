"""From a folder's chunks to its files and its evidence. This runs in a worker, and needs no MuJoCo."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, get_args

import numpy as np
from numpy.typing import NDArray

from broker.simulation import tables
from broker.simulation.experiment import Job
from broker.simulation.folder import Folder, replacing
from broker.simulation.intervals import wilson
from broker.simulation.results import (
    RUNS_CSV,
    RUNS_JSONL,
    TRAJECTORIES_CSV,
    Cell,
    Environment,
    Evidence,
    Failure,
    Failures,
    File,
    Percentiles,
    Run,
    WorstRun,
)

FIRST_RUNS, WORST_RUNS = 3, 5
"""trajectories.csv holds this many of the first runs and of the worst."""

_GRAVITY: tuple[Failure | None, ...] = (None, *get_args(Failure))
_MEASURES = ("final_error_m", "time_to_reach_s", "peak_torque_nm", "hold_torque_nm", "saturation_fraction")
FIGURES = np.dtype(
    [("run_index", "<i4"), ("cell", "<i2"), ("gravity", "i1"), *((m, "<f8") for m in _MEASURES)]
)
"""All that is held in memory for a run: 47 bytes. Null is NaN."""

Figures = NDArray[np.void]


def figures_of(runs: Iterable[Run]) -> Figures:
    rows = (
        (run.run_index, run.cell, _GRAVITY.index(run.failure), *(getattr(run, name) for name in _MEASURES))
        for run in runs
    )
    return np.fromiter(rows, FIGURES)


def worst_of(figures: Figures) -> Figures:
    """The order is total, so the worst of a job are among the worst of its chunks."""
    order = np.lexsort((figures["run_index"], -np.nan_to_num(figures["final_error_m"]), -figures["gravity"]))
    return figures[order[:WORST_RUNS]]


class _Hashed:
    """Writes a file, and keeps its digest."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self._name, self._file, self._hash = name, file, hashlib.sha256()

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)

    def described(self) -> File:
        return File(self._name, self._hash.hexdigest(), self._file.tell())


def summarise(
    checkpoint: Callable[[], None], path: Path, job: Job, joints: int, environment: Environment
) -> Evidence:
    folder = Folder(path)
    spans = folder.finished()
    figures, filled = np.empty(sum(map(len, spans)), FIGURES), 0
    with replacing(path / RUNS_JSONL) as lines_file, replacing(path / RUNS_CSV) as table_file:
        lines, table = _Hashed(RUNS_JSONL, lines_file), _Hashed(RUNS_CSV, table_file)
        table.write(tables.runs_header(joints, job.axes))
        for span in spans:
            checkpoint()
            chunk = folder.read(span)
            lines.write(chunk.jsonl)
            table.write(chunk.csv)
            figures[filled : filled + len(span)] = np.frombuffer(chunk.figures, FIGURES)
            filled += len(span)
        digest, runs_file = lines.described().sha256, table.described()

    worst = worst_of(figures)
    first = [index for index in figures["run_index"][:FIRST_RUNS].tolist() if index < FIRST_RUNS]
    traced = sorted({*first, *worst["run_index"].tolist()})
    succeeded = figures["gravity"] == 0
    successes = int(succeeded.sum())
    evidence = Evidence(
        task=job.experiment.task,
        runs=len(figures),
        requested_runs=job.runs,
        successes=successes,
        success_rate=successes / len(figures) if len(figures) else None,
        success_interval=wilson(successes, len(figures)),
        failures=_failures(figures),
        final_error_m=_percentiles(figures["final_error_m"]),
        time_to_reach_s=_percentiles(figures["time_to_reach_s"][succeeded]),
        peak_torque_nm=_percentiles(figures["peak_torque_nm"]),
        hold_torque_nm=_percentiles(figures["hold_torque_nm"]),
        saturation_fraction=_percentiles(figures["saturation_fraction"]),
        cells=[
            _cell(i, swept, figures[figures["cell"] == i]) for i, swept in enumerate(job.cells()) if swept
        ],
        worst=[
            WorstRun(
                run_index=index, failure=_GRAVITY[gravity], final_error_m=None if np.isnan(error) else error
            )
            for index, gravity, error in worst[["run_index", "gravity", "final_error_m"]].tolist()
        ],
        trajectory_runs=traced,
        digest=digest,
        seed=job.seed,
        model_digest=job.model_digest,
        versions=environment.versions,
        platform=environment.platform,
        files=[runs_file, _write_trajectories(folder, spans, traced, joints)],
    )
    if evidence.runs == job.runs:
        folder.complete(evidence)
    return evidence


def _write_trajectories(folder: Folder, spans: list[range], indexes: list[int], joints: int) -> File:
    with replacing(folder.path / TRAJECTORIES_CSV) as file:
        table = _Hashed(TRAJECTORIES_CSV, file)
        table.write(tables.trajectory_header(joints))
        for index in indexes:
            chunk = folder.read(next(span for span in spans if index in span))
            samples = np.frombuffer(chunk.trajectories[index]).reshape(
                -1, len(tables.trajectory_columns(joints))
            )
            table.write(tables.trajectory_rows(index, samples))
        return table.described()


def _cell(index: int, swept: dict[str, float], figures: Figures) -> Cell:
    runs, successes = len(figures), int((figures["gravity"] == 0).sum())
    errors = _percentiles(figures["final_error_m"])
    return Cell(
        cell=index,
        swept=swept,
        runs=runs,
        successes=successes,
        success_rate=successes / runs if runs else None,
        success_interval=wilson(successes, runs),
        median_error_m=errors.p50 if errors else None,
        failures=_failures(figures),
    )


def _failures(figures: Figures) -> Failures:
    _, missed, contact, unstable = np.bincount(figures["gravity"], minlength=len(_GRAVITY)).tolist()
    return Failures(missed, contact, unstable)


def _percentiles(values: NDArray[np.float64]) -> Percentiles | None:
    known = values[~np.isnan(values)]
    return Percentiles(*np.percentile(known, [50, 90, 99, 100]).round(6).tolist()) if known.size else None
