"""From a job's collated runs to its evidence. This runs in a worker, and needs no MuJoCo."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from broker.simulation import tables
from broker.simulation.collating import Collated
from broker.simulation.experiment import Job
from broker.simulation.folder import Folder, replacing
from broker.simulation.intervals import wilson
from broker.simulation.results import (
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
    [
        ("run_index", "<i4"),
        ("cell", "<i2"),
        ("gravity", "i1"),
        *((m, "<f8") for m in (*_MEASURES, "tracking_error_rad")),
    ]
)
"""All that is held in memory for a run: 55 bytes. Null is NaN."""

Figures = NDArray[np.void]


def figures_of(runs: Iterable[Run]) -> Figures:
    rows = (
        (
            run.run_index,
            run.cell,
            _GRAVITY.index(run.failure),
            *(getattr(run, name) for name in _MEASURES),
            max(run.tracking_error_rad or [np.nan]),
        )
        for run in runs
    )
    return np.fromiter(rows, FIGURES)


def worst_of(figures: Figures) -> Figures:
    """The order is total, so the worst of a job are among the worst of its chunks."""
    if len(figures) > WORST_RUNS:
        # Sorting a million runs would hold up a stop, so first a rough order rules out nearly all.
        rough = 2 * figures["gravity"] + np.minimum(np.nan_to_num(figures["final_error_m"]), 1)
        figures = figures[rough >= np.partition(rough, -WORST_RUNS)[-WORST_RUNS]]
    order = np.lexsort((figures["run_index"], -np.nan_to_num(figures["final_error_m"]), -figures["gravity"]))
    return figures[order[:WORST_RUNS]]


def summarise(
    _checkpoint: Callable[[], None],
    path: Path,
    job: Job,
    joints: int,
    environment: Environment,
    runs: Collated,
) -> Evidence:
    folder, figures = Folder(path), np.fromfile(runs.figures, FIGURES)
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
        tracking_error_rad=_percentiles(figures["tracking_error_rad"]),
        cells=_cells(job, figures),
        worst=[
            WorstRun(
                run_index=index, failure=_GRAVITY[gravity], final_error_m=None if np.isnan(error) else error
            )
            for index, gravity, error in worst[["run_index", "gravity", "final_error_m"]].tolist()
        ],
        trajectory_runs=traced,
        digest=runs.digest,
        seed=job.seed,
        model_digest=job.model_digest,
        controller_digest=job.controller_digest,
        versions=environment.versions,
        platform=environment.platform,
        files=[runs.table, _write_trajectories(folder, runs.spans, traced, joints)],
    )
    if evidence.runs == job.runs:
        folder.complete(evidence)
    return evidence


def _write_trajectories(folder: Folder, spans: list[range], indexes: list[int], joints: int) -> File:
    table, columns = tables.trajectory_header(joints), len(tables.trajectory_columns(joints))
    for index in indexes:
        chunk = folder.read(next(span for span in spans if index in span))
        table += tables.trajectory_rows(index, np.frombuffer(chunk.trajectories[index]).reshape(-1, columns))
    with replacing(folder.path / TRAJECTORIES_CSV) as file:
        file.write(table)
    return File(TRAJECTORIES_CSV, hashlib.sha256(table).hexdigest(), len(table))


def _cells(job: Job, figures: Figures) -> list[Cell]:
    if not job.axes:
        return []
    cells = job.cells()
    ends = np.bincount(figures["cell"], minlength=len(cells)).cumsum()
    members = np.split(np.argsort(figures["cell"], kind="stable"), ends[:-1])
    return [_cell(index, swept, figures.take(members[index])) for index, swept in enumerate(cells)]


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
    counts = np.bincount(figures["gravity"], minlength=len(_GRAVITY)).tolist()
    return Failures(**dict(zip(get_args(Failure), counts[1:], strict=True)))


def _percentiles(values: NDArray[np.float64]) -> Percentiles | None:
    known = values[~np.isnan(values)]
    return Percentiles(*np.percentile(known, [50, 90, 99, 100]).round(6).tolist()) if known.size else None
