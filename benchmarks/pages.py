"""The Workbench on a record of 1,000,000 receipts: how soon pages answer, and what they cost an agent."""

import threading
import time
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from uuid import uuid4

import psutil

from benchmarks.audit import Traffic
from benchmarks.report import Figure, main
from broker.admin import identity
from broker.client import Client, result_of
from tests.harness import HostProcess
from tests.web.scene import RULES, Visitor, fill, link

RECEIPTS_IN_A_MOVE = 20_000
ROUNDS = 5


def write_record(root: Path, size: int) -> None:
    traffic = Traffic(root)
    scribe = traffic.scribe
    while scribe.tree.size < size:
        traffic.write_until(min(size, scribe.tree.size + RECEIPTS_IN_A_MOVE))
        scribe.archive()
    # A host pins its certificate before its first receipt, and starts on no record without the pin.
    identity.create(scribe.workspace)
    pin = identity.fingerprint(identity.check(scribe.workspace, None))
    scribe.state.execute("INSERT INTO settings (name, value) VALUES (?, ?)", (identity.PIN, pin))
    scribe.close()


def page_paths(host: HostProcess) -> dict[str, str]:
    (experiment, *_) = host.act("list")["records"]
    return {
        "Overview": "/",
        "Connect": "/connect",
        "Inbox": "/inbox",
        "Conversation": "/conversation?session=tray+tuning",
        "Activity": "/activity",
        "Activity, an early page": "/activity?before=1000",
        "Activity, all refusals": "/activity?refused=1",
        "Activity, a rare rule": "/activity?rule=big-batch",
        "Activity, a filter that matches nothing": f"/activity?operation_id={uuid4()}",
        "An early operation, explained": "/activity/1001",
        "Policies": "/policies",
        "An experiment": f"/experiments/{experiment['id']}",
        "Help": "/help/policies",
        "Help, a search": "/help?q=How+do+I+back+up",
    }


def page_ms(visitor: Visitor, path: str) -> float:
    started = time.perf_counter()
    visitor.get(path).raise_for_status()
    return (time.perf_counter() - started) * 1000


def call_ms(agent: Client, seconds: float) -> list[float]:
    took, end = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < end:
        result_of(agent.call("tasks.discover"))
        took.append((time.perf_counter() - started) * 1000)
        time.sleep(0.005)
    return took


def call_ms_beside_pages(agent: Client, seconds: float, visitor: Visitor, paths: list[str]) -> list[float]:
    done = threading.Event()

    def browse() -> None:
        while not done.is_set():
            for path in paths:
                page_ms(visitor, path)

    browser = threading.Thread(target=browse)
    browser.start()
    try:
        return call_ms(agent, seconds)
    finally:
        done.set()
        browser.join()


def measure_host(host: HostProcess, seconds: float) -> list[Figure]:
    fill(host)
    visitor, paths = Visitor(link(host.owner)), page_paths(host)
    first_ms, slowest = max((page_ms(visitor, path), name) for name, path in paths.items())
    figures = [
        Figure(name, median(page_ms(visitor, path) for _ in range(ROUNDS)), "ms", at_most=300)
        for name, path in paths.items()
    ]
    figures.append(Figure(f"The slowest first opening ({slowest})", first_ms, "ms", at_most=300))
    memory_mb = psutil.Process(host.process.pid).memory_info().rss / 1e6
    figures.append(Figure("The host's memory after every page", memory_mb, "MB", at_most=200))
    agent = host.agent(calls=10**9, size=10**12)
    alone = call_ms(agent, seconds)
    beside = call_ms_beside_pages(agent, seconds, visitor, list(paths.values()))
    for name, figure in [
        ("median", median),
        ("p99", lambda ms: quantiles(ms, n=100, method="inclusive")[-1]),
        ("slowest", max),
    ]:
        label = f"A call beside ceaseless browsing, {name}"
        figures.append(Figure(label, figure(beside), "ms", figure(alone), "no page open"))
    return figures


def measure(quick: bool) -> list[Figure]:
    with TemporaryDirectory() as folder:
        write_record(Path(folder, "workspace"), 20_000 if quick else 1_000_000)
        with HostProcess(folder, rules=RULES) as host:
            return measure_host(host, 2 if quick else 10)


if __name__ == "__main__":
    main(measure)
