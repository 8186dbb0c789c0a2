"""The governed call: `experiments.read` over TLS, decided twice by Cedar and on disk before its reply."""

import itertools
import json
import random
import statistics
import time
from tempfile import TemporaryDirectory

from benchmarks.echo import echo_server
from benchmarks.load import Load, post_load
from benchmarks.report import Figure, main
from broker.connection import read_token
from tests.harness import HostProcess, eventually, prepared


class Reads:
    """A load of governed reads, each under a new random request UUID."""

    def __init__(self, host: HostProcess, agent=None) -> None:
        self.agent = agent or host.agent(calls=10**9, size=10**13)
        self.host = host
        self._arguments = {"revision": prepared(self.agent)["revision"]}
        self.spread_over([self.agent.grant_id])

    def spread_over(self, grant_ids: list[str]) -> None:
        call = {"request_id": "%032x", "tool": "experiments.read", "arguments": self._arguments}
        self._bodies = itertools.cycle([json.dumps(call | {"grant_id": g}).encode() for g in grant_ids])

    def body(self) -> bytes:
        return next(self._bodies) % random.getrandbits(128)

    def load(self, connections: int, seconds: float, echo_url: str | None = None) -> Load:
        return post_load(
            echo_url or f"{self.host.url}/v1/execute",
            self.body,
            b"experiments.read" if echo_url else b'"status":"succeeded","result":{',
            connections=connections,
            seconds=seconds,
            headers={"authorization": f"Bearer {read_token(self.agent.credential)}"},
            tls=self.agent.connection.endpoint.tls,
        )


def drained(host: HostProcess) -> None:
    """Lets the archiver catch up, so that it does not slow the baseline."""
    eventually(lambda: time.sleep(0.5) or host.act("status")["archive"]["backlog"] < 100, 300)


def measure(quick: bool) -> list[Figure]:
    seconds, rounds = (2, 1) if quick else (10, 3)
    with TemporaryDirectory() as folder, HostProcess(folder) as host, echo_server(host.workspace) as echo:
        reads = Reads(host)
        reads.load(32, 1, echo), reads.load(32, 1)
        loads = {(connections, url): [] for connections in (32, 1) for url in (echo, None)}
        for _ in range(rounds):
            for (connections, url), results in loads.items():
                drained(host)
                results.append(reads.load(connections, seconds if connections > 1 else seconds / 2, url))

    def middle(connections: int, url: str | None, figure: str) -> float:
        return statistics.median(getattr(load, figure) for load in loads[connections, url])

    baseline = "Litestar echo"
    return [
        Figure(
            "Governed read, 32 connections",
            middle(32, None, "rate"),
            "calls/s",
            middle(32, echo, "rate"),
            baseline,
            at_least=0.40,
        ),
        Figure(
            "Governed read, median at 1 connection",
            middle(1, None, "median_ms"),
            "ms",
            middle(1, echo, "median_ms"),
            baseline,
            at_most=5,
        ),
    ]


if __name__ == "__main__":
    main(measure)
