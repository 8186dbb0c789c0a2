"""The long form of the crash test: 200 kills of a real host, and what became of its promises."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.report import Figure, main
from tests.promise.crashing import crash_trial


def measure(quick: bool) -> list[Figure]:
    with TemporaryDirectory() as folder:
        report = crash_trial(
            Path(folder), kills=8 if quick else 200, seed=1, simulate_every=5 if quick else 25
        )
    return [
        *(Figure(name.capitalize(), count, "") for name, count in report.seen.items()),
        *(Figure(name.capitalize(), len(cases), "", at_most=0) for name, cases in report.broken.items()),
    ]


if __name__ == "__main__":
    main(measure)
