"""The crash benchmark on two hosts and PostgreSQL: 250 failures under load, or TAKEOVERS of them."""

import os
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.report import Figure, main
from tests.promise.takeovers import takeover_trial


def measure(quick: bool) -> list[Figure]:
    takeovers = int(os.environ.get("TAKEOVERS", 5 if quick else 250))
    with TemporaryDirectory() as folder:
        report, waits_s = takeover_trial(
            Path(folder), takeovers=takeovers, seed=1, simulate_every=max(4, takeovers // 8)
        )
    return [
        *(Figure(name.capitalize(), count, "") for name, count in report.seen.items()),
        *(Figure(name.capitalize(), len(cases), "", at_most=0) for name, cases in report.broken.items()),
        *(Figure(f"Ready after {harm}, median", median(waits), "s") for harm, waits in waits_s.items()),
        *(
            Figure(f"Ready after {harm}, longest", max(waits), "s", at_most=5 if harm == "a kill" else 15)
            for harm, waits in waits_s.items()
        ),
    ]


if __name__ == "__main__":
    main(measure)
