"""Governed reads with the state in PostgreSQL, on loopback and through a relay that delays it."""

import multiprocessing
import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.call import Reads, drained
from benchmarks.report import Figure, main
from tests import postgres
from tests.harness import HostProcess


def _relay(server: postgres.Postgres, urls: multiprocessing.SimpleQueue) -> None:
    """In a process of its own, so that it does not wait for the load generator's interpreter."""
    urls.put(postgres.Relay(server, delay_s=0.0005).url)
    time.sleep(3600)


def measure(quick: bool) -> list[Figure]:
    seconds, rounds = (2, 1) if quick else (5, 3)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        server = stack.enter_context(closing(postgres.Postgres()))
        context = multiprocessing.get_context("fork")
        relay = context.Process(target=_relay, args=(server, urls := context.SimpleQueue()), daemon=True)
        relay.start()
        stack.callback(relay.kill)
        loads = {}
        for name, url in {"SQLite": None, "on loopback": server.url(), "1 ms away": urls.get()}.items():
            config = postgres.state_table(folder / name / "workspace", url) if url else ""
            host = stack.enter_context(HostProcess(folder / name, config=config))
            loads[name] = host, Reads(host), []
        for warm in range(rounds + 1):
            for host, reads, rates in loads.values():
                rates.append(reads.load(32, seconds if warm else 1).rate)
                drained(host)
    rate = {name: statistics.median(rates[1:]) for name, (_, _, rates) in loads.items()}
    return [
        Figure(f"Governed read, PostgreSQL {name}", rate[name], "calls/s", rate["SQLite"], "SQLite", least)
        for name, least in (("on loopback", 0.5), ("1 ms away", None))
    ]


if __name__ == "__main__":
    main(measure)
