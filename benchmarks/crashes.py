"""The long form of the crash test: 2,000 kills of a real host, and what became of its promises.

They are twenty trials, one on each core at a time, added up. In a single trial, each start would check and
count an ever longer record.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.report import Figure, main
from broker.simulation.runner import usable_cores
from tests.promise.crashing import Report, crash_trial


def figures(report: Report) -> list[Figure]:
    for promise, cases in report.broken.items():
        for case in cases[:3]:
            print(f"{promise}: {case}", file=sys.stderr)
    return [
        *(Figure(name.capitalize(), count, "") for name, count in report.seen.items()),
        *(Figure(name.capitalize(), len(cases), "", at_most=0) for name, cases in report.broken.items()),
    ]


def _trial(seed: int, kills: int) -> Report:
    """Simulations are slow, so only every fourth trial has some."""
    with TemporaryDirectory() as folder:
        report = crash_trial(
            Path(folder), kills=kills, seed=seed, simulate_every=kills // 2 * (seed % 4 == 1)
        )
    return Report(report.seen, {promise: list(map(repr, cases)) for promise, cases in report.broken.items()})


def measure(quick: bool) -> list[Figure]:
    trials, kills = (1, 8) if quick else (20, 100)
    total = Report()
    with ProcessPoolExecutor(min(usable_cores(), 4), get_context("spawn")) as pool:
        for done, report in enumerate(pool.map(_trial, range(1, trials + 1), [kills] * trials), 1):
            total.add(report)
            print(f"{done * kills:,} kills, {sum(map(len, total.broken.values()))} faults", file=sys.stderr)
    return figures(total)


if __name__ == "__main__":
    main(measure)
