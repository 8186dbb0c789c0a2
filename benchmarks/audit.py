"""The archiver, verification and the views, on records of 100,000 and 1,000,000 receipts.

The receipts are those of governed reads by 20 clients, with denials, approvals and simulations among them.
Each measurement runs in a process of its own, so that its peak memory is its own.
"""

import random
import resource
import sys
import time
from base64 import b64encode
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from hashlib import sha256
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import duckdb

from benchmarks.report import Figure, main
from broker.audit import proofs, snapshot
from broker.audit.archive import MOVES_PER_MERGE, Archiver
from broker.audit.checkpoints import read_verifier_key
from broker.audit.reading import open_record, read_record
from broker.audit.verify import verify
from broker.workspace import Workspace
from tests.audit.scribe import FORBIDDEN, Scribe, query

MOVE_RECEIPTS = 4000
BACKLOG_RECEIPTS = 200_000
DEEP_UP_TO = 100_000
LONG_RECEIPTS = 120
VIEWS = (
    *("clients", "grants", "grant_usage", "denials_by_rule", "disclosures", "approvals"),
    *("operation_timeline", "unknown_outcomes", "simulation_success"),
)


def peak_mb() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, getrusage would count the parent's memory at the time of the fork.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _timed(work: Callable[[Workspace], Any], workspace: Workspace) -> tuple[float, float, Any]:
    started = time.perf_counter()
    result = work(workspace)
    return time.perf_counter() - started, peak_mb(), result


def alone(work: Callable[[Workspace], Any], workspace: Workspace) -> tuple[float, float, Any]:
    """Seconds, peak megabytes and the result."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_timed, work, workspace).result()


def fetch_and_hash(workspace: Workspace) -> None:
    """The baseline: a stock client, all cores, no order asked for, and the bodies as bytes."""
    with duckdb.connect(workspace.archive, read_only=True) as connection:
        connection.execute("SET enable_progress_bar = false; SELECT encode(body) FROM receipts")
        while rows := connection.fetchmany(8192):
            for (body,) in rows:
                sha256(b"\x00" + body).digest()


def verify_plainly(workspace: Workspace) -> int:
    return verify(file=workspace.archive, key=read_verifier_key(workspace.verifier_key)).size


def verify_deeply(workspace: Workspace) -> int | None:
    return verify(workspace, deep=True).decisions


def move(workspace: Workspace) -> int:
    return Archiver(workspace).move()


def export(workspace: Workspace) -> None:
    with TemporaryDirectory() as folder:
        snapshot.export(workspace, Path(folder, "snapshot.duckdb"))


def prove(workspace: Workspace) -> None:
    key = read_verifier_key(workspace.verifier_key)
    with read_record(workspace, None) as record:
        proofs.prove(record, 41, proofs.latest_checkpoint(record, key, workspace), key)


def time_views(workspace: Workspace) -> dict[str, float]:
    """From opening the record to having computed every cell of the view, or of one operation's timeline."""
    with open_record(workspace) as connection:
        ((operation_id,),) = connection.execute("SELECT max(operation_id) FROM receipts").fetchall()
    seconds = {}
    for view in VIEWS:
        where = f"WHERE operation_id = '{operation_id}'" if view == "operation_timeline" else ""
        started = time.perf_counter()
        with open_record(workspace, memory_mb=None) as connection:
            cells = f"SELECT count(*), bit_xor(hash(COLUMNS(*))) FROM {view} {where}"
            if not connection.execute(cells).fetchall()[0][0]:
                raise AssertionError(f"{view} is empty")
        seconds[view] = time.perf_counter() - started
    return seconds


class Traffic:
    def __init__(self, root: Path) -> None:
        self.scribe = scribe = Scribe(root, ask_cedar=False)
        self._grants = [scribe.delegate(scribe.enroll(f"agent {n}"), tool_calls=10**7) for n in range(20)]
        self._calls = 0

    def write_until(self, size: int) -> None:
        scribe = self.scribe
        while scribe.tree.size < size:
            grant = self._grants[self._calls % len(self._grants)]
            if self._calls % 2000 == 0:
                scribe.simulate(grant, runs=256)
            elif self._calls % 500 == 1:
                scribe.send(grant)
            elif self._calls % 50 == 2:
                scribe.call(grant, FORBIDDEN)
            else:
                scribe.read(grant)
            self._calls += 1
            scribe.bodies.clear()
        scribe.commit()

    def grow(self, size: int) -> list[Figure]:
        """In the host's usual small moves, but for one long backlog."""
        scribe, seconds = self.scribe, []
        backlog = min(BACKLOG_RECEIPTS, (size - scribe.tree.size) // 2)
        self.write_until(scribe.tree.size + backlog)
        _, peak, moved = alone(move, scribe.workspace)
        scribe.clear(moved)
        while scribe.tree.size < size:
            self.write_until(min(size, scribe.tree.size + MOVE_RECEIPTS))
            started = time.perf_counter()
            moved = scribe.archiver.move()
            seconds.append(time.perf_counter() - started)
            scribe.clear(moved)
        return [
            Figure(f"archive a backlog of {backlog:,}, peak memory", peak, "MB", at_most=500),
            Figure(f"archive {MOVE_RECEIPTS:,} receipts onto {size:,}", median(seconds[-10:]) * 1000, "ms"),
        ]


def long_receipts(count: int) -> list[Figure]:
    """Of 1 MB each, which hardly compress. Some later move merges them with the rows that follow."""
    with TemporaryDirectory() as folder, closing(Scribe(Path(folder), ask_cedar=False)) as scribe:
        grant = scribe.delegate(scribe.enroll("agent"), tool_calls=count)
        scribe.archive()
        for _ in range(count):
            scribe.call(grant, arguments={"text": b64encode(random.randbytes(750_000)).decode()})
        scribe.commit()
        _, first, _ = alone(move, scribe.workspace)
        for _ in range(MOVES_PER_MERGE - 2):
            scribe.start()
            scribe.archive()
        scribe.start()
        scribe.commit()
        _, merging, _ = alone(move, scribe.workspace)
        if query(
            scribe.workspace.archive, "SELECT max(row_group_id) FROM pragma_storage_info('receipts')"
        ) != [(0,)]:
            raise AssertionError("the last move merged nothing")
    name = f"archive {count} receipts of 1 MB"
    return [
        Figure(f"{name}, peak memory", first, "MB", at_most=400),
        Figure(f"{name}, peak memory of merging them later", merging, "MB", at_most=400),
    ]


def measure(quick: bool) -> list[Figure]:
    figures, rates = [], []
    # The quick sizes mostly measure starting up.
    target = None if quick else 1 / 3
    sizes = (5_000, 20_000) if quick else (100_000, 1_000_000)
    with TemporaryDirectory() as folder:
        traffic = Traffic(Path(folder))
        workspace = traffic.scribe.workspace
        for size in sizes:
            figures += traffic.grow(size)
            at = f"{size:,} receipts"
            pairs = [(alone(fetch_and_hash, workspace), alone(verify_plainly, workspace)) for _ in range(3)]
            baseline = size / median(bare[0] for bare, _ in pairs)
            rates.append(size / median(ours[0] for _, ours in pairs))
            figures += [
                Figure(f"verify, {at}", rates[-1], "receipts/s", baseline, "fetch and hash", at_least=target),
                Figure(f"verify, {at}, peak memory", max(ours[1] for _, ours in pairs), "MB", at_most=500),
                Figure(f"archive on disk, {at}", workspace.archive.stat().st_size / size, "bytes each"),
            ]
            if size <= DEEP_UP_TO:
                seconds, peak, decisions = alone(verify_deeply, workspace)
                figures.append(Figure(f"verify --deep, {at}", decisions / seconds, "decisions/s"))
                figures.append(
                    Figure(f"verify --deep, {at}, peak memory less workers", peak, "MB", at_most=500)
                )
            for work in (export, prove):
                seconds, peak, _ = alone(work, workspace)
                figures.append(Figure(f"{work.__name__}, {at}", seconds, "s"))
                figures.append(Figure(f"{work.__name__}, {at}, peak memory", peak, "MB", at_most=500))
            _, peak, views = alone(time_views, workspace)
            figures += [Figure(f"view {name}, {at}", took, "s", at_most=1) for name, took in views.items()]
            figures.append(Figure(f"views, {at}, peak memory", peak, "MB", at_most=500))
        traffic.scribe.close()
    linear = Figure(
        f"verify is linear: {sizes[1]:,}", rates[1], "receipts/s", rates[0], f"at {sizes[0]:,}", at_least=0.8
    )
    return [*figures, linear, *long_receipts(10 if quick else LONG_RECEIPTS)]


if __name__ == "__main__":
    main(measure)
