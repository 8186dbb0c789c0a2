"""A first mirror and a later one, from a real host over TLS, against verifying the same record.

Each runs in a process of its own, so that its peak memory is its own.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import psutil

from benchmarks.audit import alone, verify_plainly
from benchmarks.pages import call_ms, write_record
from benchmarks.report import Figure, show
from broker.audit.mirror import mirror
from broker.audit.verify import verify
from broker.client import Owner, result_of
from broker.workspace import Workspace
from tests.harness import HostProcess

ROUNDS = 3
NEW_CALLS = 250
SMALL = 10_000


def copy_of(workspace: Workspace) -> Path:
    return workspace.root.parent / "copy.duckdb"


def extend_copy(workspace: Workspace) -> int:
    with Owner(root=workspace.root) as owner:
        return mirror(copy_of(workspace), owner).added


def make_copy(workspace: Workspace) -> int:
    copy_of(workspace).unlink(missing_ok=True)
    return extend_copy(workspace)


def first_mirror(host: HostProcess, size: int) -> list[Figure]:
    pairs = [(alone(make_copy, host.workspace), alone(verify_plainly, host.workspace)) for _ in range(ROUNDS)]
    seconds, baseline = (median(run[0] for run in runs) for runs in zip(*pairs, strict=True))
    name, host_mb = (
        f"first mirror, {size:,} receipts",
        psutil.Process(host.process.pid).memory_info().rss / 1e6,
    )
    return [
        Figure(name, seconds, "s", baseline, "verify", at_most=2),
        Figure(f"{name}, peak memory", max(ours[1] for ours, _ in pairs), "MB", at_most=500),
        Figure(f"{name}, the host's memory afterwards", host_mb, "MB", at_most=500),
    ]


def calls_beside(host: HostProcess) -> Figure:
    agent, beside = host.agent(calls=10**6, size=10**10), []
    quiet = call_ms(agent, 2)
    with ThreadPoolExecutor(1) as thread:
        mirroring = thread.submit(alone, make_copy, host.workspace)
        while not mirroring.done():
            beside += call_ms(agent, 0.5)
        mirroring.result()
    slow, usual = (quantiles(took, n=100)[-1] for took in (beside, quiet))
    return Figure("a call beside a first mirror, 99th percentile", slow, "ms", usual, "no mirror")


def later_mirror_s(host: HostProcess) -> float:
    agent, seconds = host.agent(calls=ROUNDS * NEW_CALLS), []
    extend_copy(host.workspace)
    for _ in range(ROUNDS):
        for _ in range(NEW_CALLS):
            result_of(agent.call("tasks.discover"))
        took, _, added = alone(extend_copy, host.workspace)
        if added != 2 * NEW_CALLS:
            raise AssertionError(f"the mirror added {added} receipts")
        seconds.append(took)
    verify(file=copy_of(host.workspace))
    return median(seconds)


def measure(quick: bool, size: int = 1_000_000) -> list[Figure]:
    size = 2 * SMALL if quick else size
    figures, later = [], []
    for receipts in (SMALL, size):
        with TemporaryDirectory() as folder:
            write_record(Path(folder, "workspace"), receipts)
            with HostProcess(folder) as host:
                figures += [*first_mirror(host, size), calls_beside(host)] if receipts == size else []
                later.append(later_mirror_s(host))
    name = f"later mirror of {2 * NEW_CALLS} receipts, onto {size:,}"
    return [*figures, Figure(name, later[1], "s", later[0], f"onto {SMALL:,}", at_most=2)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", type=int, default=1_000_000, help="how many receipts")
    parser.add_argument("--quick", action="store_true", help="a small size, to check that it runs")
    show(measure(**vars(parser.parse_args())))
