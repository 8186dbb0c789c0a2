"""The long form of the power-loss test: hosts start on 300 disks as power cuts would leave them."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.crashes import figures
from benchmarks.report import Figure, main
from tests.promise.crashing import Report
from tests.promise.power import Recording


def power_trial(folder: Path, *, cuts: int, seed: int) -> Report:
    """A kill leaves unsynced writes for the next host to build on, so there are some in the run."""
    recording = Recording(folder)
    with recording.running(seed) as trial:
        trial.run(kills=3, simulate_every=3)
    total = Report()
    for number, (cut, kept) in enumerate(recording.spread(cuts, seed)):
        total.add(recording.judge(cut, kept, number))
    total.seen["syncs recorded"] = len(recording.cuts)
    return total


def measure(quick: bool) -> list[Figure]:
    total = Report()
    for seed in range(1, 2 if quick else 6):
        with TemporaryDirectory() as folder:
            total.add(power_trial(Path(folder), cuts=6 if quick else 60, seed=seed))
    return figures(total)


if __name__ == "__main__":
    main(measure)
