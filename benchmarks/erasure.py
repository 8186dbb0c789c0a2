"""Erasing 1,000 receipts that are scattered through a record, beside verifying that record.

`python -m benchmarks.erasure --receipts N` takes another size. The state has a row for each operation, as a
host would leave it. Each measurement runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import asyncio
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import json

from benchmarks.audit import Traffic, alone, verify_plainly
from benchmarks.report import Figure, show
from broker.admin.erasure import Erase, eraser_of
from broker.audit.verify import verify
from broker.domain.actors import OWNER
from broker.state.operations import OperationRow
from broker.workspace import Workspace

ADDRESS = "zoe.quill@example.org"
ERASED_CALLS = 500
_STORE = "INSERT INTO operations (client_id, operation_id, finished_at, data, result) VALUES (?, ?, ?, ?, ?)"


def fill(root: Path, size: int) -> Workspace:
    traffic = Traffic(root)
    scribe, call = traffic.scribe, traffic.scribe.call

    def stored_call(*arguments, **options):
        operation = call(*arguments, **options)
        row = OperationRow(**operation, fingerprint="0" * 32, created_at=scribe.now, status="succeeded")
        values = (*row.key, scribe.now, json.encode(row), json.encode({"text": "a result " * 30}))
        scribe.state.execute(f"{_STORE} ON CONFLICT DO NOTHING", values)
        return operation

    scribe.call = stored_call
    grant = scribe.delegate(scribe.enroll("mailer"), tool_calls=ERASED_CALLS)
    for done in range(1, ERASED_CALLS + 1):
        scribe.read(grant, arguments={"text": f"write to {ADDRESS}"})
        traffic.write_until(size * done // ERASED_CALLS)
        if done % 20 == 0:
            scribe.archive()
    scribe.close()
    return scribe.workspace


def erase(workspace: Workspace) -> tuple[int, float]:
    """How many receipts, and the longest that the event loop, and so any call, had to wait."""
    longest_s = 0.0

    async def tick() -> None:
        nonlocal longest_s
        while True:
            started = time.perf_counter()
            await asyncio.sleep(0.01)
            longest_s = max(longest_s, time.perf_counter() - started)

    async def work() -> int:
        async with eraser_of(workspace) as eraser:
            ticking = asyncio.create_task(tick())
            done = await eraser.erase(Erase(match=ADDRESS, reason="asked"), OWNER)
            await asyncio.sleep(0.02)
            ticking.cancel()
        return done["receipts"]

    return asyncio.run(work()), longest_s


def measure(quick: bool, size: int | None = None) -> list[Figure]:
    size = size or (5_000 if quick else 1_000_000)
    with TemporaryDirectory() as folder:
        workspace = fill(Path(folder), size)
        baseline, _, _ = alone(verify_plainly, workspace)
        seconds, peak, (erased, pause_s) = alone(erase, workspace)
        if not erased == verify(workspace).erased == 2 * ERASED_CALLS:
            raise AssertionError(f"it erased {erased} receipts")
    name = f"erase {erased:,} of {size:,} receipts"
    return [
        Figure(name, seconds, "s", baseline, "verify", at_most=None if quick else 2),
        Figure(f"{name}, peak memory", peak, "MB", at_most=500),
        Figure(f"{name}, longest pause for calls", pause_s, "s"),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--quick", action="store_true", help="a small size, to check that it runs")
    parser.add_argument("--receipts", type=int, help="the size of the record")
    options = parser.parse_args()
    show(measure(options.quick, options.receipts))
