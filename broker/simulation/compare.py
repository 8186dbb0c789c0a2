"""Two results, paired run for run. With one seed, run i meets the same draws in both, so luck cancels."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from broker.simulation import intervals
from broker.simulation.experiment import SimulationError
from broker.simulation.folder import Folder
from broker.simulation.results import RUNS_JSONL, Comparison, Difference, Run
from broker.simulation.summary import figures_of

_LINES_BYTES = 1 << 18


def compare(checkpoint: Callable[[], None], folder_a: Path, folder_b: Path) -> Comparison:
    try:
        job_a, job_b = Folder(folder_a).job(), Folder(folder_b).job()
        if job_a.experiment.task != job_b.experiment.task:
            tasks = f"`{job_a.experiment.task}` and `{job_b.experiment.task}`"
            raise _unpaired(f"the results are of different tasks, {tasks}", "compare results of one task")
        if job_a.seed != job_b.seed:
            seeds = f"{job_a.seed} and {job_b.seed}"
            raise _unpaired(f"the results have different seeds, {seeds}", "start both with the same `seed`")
        a, b = figures_of(_runs(checkpoint, folder_a)), figures_of(_runs(checkpoint, folder_b))
    except FileNotFoundError:
        raise _unpaired("the runs of one result are no longer in the workspace", "start it again") from None
    a = a[np.isin(a["run_index"], b["run_index"])]
    b = b[np.isin(b["run_index"], a["run_index"])]
    if not (pairs := len(a)):
        raise _unpaired("no run finished in both results", "start the cancelled one again")

    won_a, won_b = a["gravity"] == 0, b["gravity"] == 0
    both, only_a, only_b = (int(mask.sum()) for mask in (won_a & won_b, won_a & ~won_b, won_b & ~won_a))
    p_value = intervals.mcnemar(only_a, only_b)
    return Comparison(
        seed=job_a.seed,
        pairs=pairs,
        both_succeeded=both,
        only_a_succeeded=only_a,
        only_b_succeeded=only_b,
        both_failed=pairs - both - only_a - only_b,
        success_rate_a=(both + only_a) / pairs,
        success_rate_b=(both + only_b) / pairs,
        success_difference=(only_b - only_a) / pairs,
        success_interval=intervals.bonett_price(only_a, only_b, pairs),
        p_value=p_value,
        better=None if p_value >= 0.05 else "a" if only_a > only_b else "b",
        final_error_m=_difference(a["final_error_m"], b["final_error_m"]),
        time_to_reach_s=_difference(a["time_to_reach_s"][won_a & won_b], b["time_to_reach_s"][won_a & won_b]),
        peak_torque_nm=_difference(a["peak_torque_nm"], b["peak_torque_nm"]),
    )


def some_runs(
    checkpoint: Callable[[], None], folder: Path, first: int, count: int, failed: bool
) -> list[Run]:
    """From the index `first` on; with `failed`, only those."""
    wanted = (
        run for run in _runs(checkpoint, folder) if run.run_index >= first and not (failed and run.success)
    )
    return list(islice(wanted, count))


def _runs(checkpoint: Callable[[], None], folder: Path) -> Iterator[Run]:
    decoder = msgspec.json.Decoder(Run)
    with (folder / RUNS_JSONL).open("rb") as file:
        while lines := file.readlines(_LINES_BYTES):
            checkpoint()
            yield from map(decoder.decode, lines)


def _difference(a: NDArray[np.float64], b: NDArray[np.float64]) -> Difference | None:
    known = ~np.isnan(b - a)
    a, b, pairs = a[known], b[known], int(known.sum())
    if not pairs:
        return None
    mean = float((b - a).mean())
    return Difference(
        pairs=pairs,
        mean_a=round(float(a.mean()), 6),
        mean_b=round(float(b.mean()), 6),
        difference=round(mean, 6),
        interval=intervals.mean_interval(mean, float((b - a).std(ddof=1)), pairs) if pairs > 1 else None,
    )


def _unpaired(message: str, hint: str) -> SimulationError:
    return SimulationError("not_comparable", message, hint)
