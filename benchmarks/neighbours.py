"""What one client's worst does to another's calls, and to the host's memory."""

import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from uuid import uuid4

import psutil

from benchmarks.report import Figure, main
from tests.harness import HostProcess
from tests.wire import Wire, reply

UPSTREAM = [sys.executable, "-S", str(Path(__file__).with_name("loud_upstream.py"))]
CONFIG = f'[upstreams.loud]\ncommand = {json.dumps(UPSTREAM)}\nband = "standard"\n'
FLOATS = [0.5] * 180_000
THINK_S = 0.005

Going = Callable[[], bool]


def _repeat(wire: Wire, request: Callable[[], bytes], statuses: set[int], going: Going) -> None:
    connection = wire.connect()
    while going():
        connection.sendall(request())
        status, body = reply(connection)
        assert status in statuses, body[:500]


def _hold(going: Going) -> None:
    while going():
        time.sleep(0.05)


def unknown_argument(wire: Wire, going: Going) -> None:
    assert reply(wire.send(wire.execute("tasks.discover", {})))[0] == 200  # Its grant's only call.
    request = wire.execute("tasks.discover", {"stray": FLOATS})
    _repeat(wire, lambda: request, {400, 429}, going)


def unread_results(wire: Wire, going: Going) -> None:
    operation_id = uuid4()
    assert len(reply(wire.send(wire.execute("loud.text", {"amount": 7e6}, operation_id)))[1]) > 7e6
    for connection in [wire.connect() for _ in range(100)]:
        connection.sendall(wire.inspect(operation_id))
    _hold(going)


def malformed_bodies(wire: Wire, going: Going) -> None:
    start = json.dumps({"arguments": [0.5] * 200_000}).encode().removesuffix(b"]}")
    requests = [wire.post("/v1/execute", start + end) for end in (b",]}", b",NaN]}") * 2]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda request: _repeat(wire, lambda: request, {400, 429}, going), requests))


def waiting_inspects(wire: Wire, going: Going) -> None:
    operation_id, question = uuid4(), {"prompt": "Well?", "allow_freeform": True}
    assert reply(wire.send(wire.execute("people.ask_question", question, operation_id)))[0] == 202
    for _ in range(300):
        with suppress(OSError):  # A host with few files closes some.
            wire.send(wire.inspect(operation_id, 60))
    _hold(going)


def flooding_upstream(wire: Wire, going: Going) -> None:
    _repeat(wire, partial(wire.execute, "loud.flood", {"amount": 2}), {200, 202}, going)


def many_rows(wire: Wire, going: Going) -> None:
    _repeat(wire, partial(wire.execute, "loud.rows", {"amount": 700_000}), {200, 202}, going)


NUISANCES = {
    "0.9 MB of floats under an unknown argument": unknown_argument,
    "a 7 MB result unread on 100 connections": unread_results,
    "1 MB of malformed JSON on four connections": malformed_bodies,
    "300 waiting inspects, 256 open files": waiting_inspects,
    "an upstream that floods its output": flooding_upstream,
    "results of 700,000 rows": many_rows,
}


def _disturb(nuisance: Callable[[Wire, Going], None], wire: Wire, began, seconds: float) -> None:
    until = None

    def going() -> bool:
        nonlocal until
        until = until or time.monotonic() + seconds
        began.set()
        return time.monotonic() < until

    with wire:
        nuisance(wire, going)


def _calls_ms(wire: Wire, host: psutil.Process, seconds: float) -> tuple[list[float], float]:
    """The time of each call, and the most memory that the host held after any, in MB."""
    connection, times, peak, until = wire.connect(), [], 0, time.monotonic() + seconds
    while time.monotonic() < until or len(times) < 2:
        request, start = wire.execute("tasks.discover", {}), time.perf_counter()
        connection.sendall(request)
        status, body = reply(connection)
        times.append((time.perf_counter() - start) * 1000)
        assert status == 200, body
        peak = max(peak, host.memory_info().rss)
        time.sleep(THINK_S)
    return times, peak / 1e6


def _few_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def beside(name: str, seconds: float) -> list[Figure]:
    nuisance, spawn = NUISANCES[name], multiprocessing.get_context("spawn")
    with TemporaryDirectory() as folder:
        host = HostProcess(folder, config=CONFIG)
        try:
            assert host.cli("upstream", "accept", "loud", "--yes").returncode == 0
            host.start(preexec_fn=_few_files)
            calls = 1 if nuisance is unknown_argument else 10**6
            noisy = host.agent(["loud.*", "tasks.*", "people.*"], calls=calls, size=10**11)
            noisy.presence()
            process, began = psutil.Process(host.process.pid), spawn.Event()
            with Wire.of(host, host.agent(["tasks.*"], calls=10**6, size=10**11)) as other:
                quiet, _ = _calls_ms(other, process, seconds / 4)
                disturber = spawn.Process(
                    target=_disturb, args=(nuisance, Wire.of(host, noisy), began, seconds), daemon=True
                )
                disturber.start()
                assert began.wait(120), "the noisy client did not begin"
                disturbed, peak_mb = _calls_ms(other, process, seconds)
            disturber.join(120)
            assert disturber.exitcode == 0, "the noisy client failed"
        finally:
            host.__exit__()
    slowest = quantiles(disturbed, n=100, method="inclusive")[-1]
    return [
        Figure(f"Beside {name}: median", median(disturbed), "ms", median(quiet), "quiet", at_most=3),
        Figure("… 99th percentile", slowest, "ms"),
        Figure("… host's peak memory", peak_mb, "MB", at_most=400),
    ]


def measure(quick: bool) -> list[Figure]:
    return [figure for name in NUISANCES for figure in beside(name, 1 if quick else 8)]


if __name__ == "__main__":
    main(measure)
