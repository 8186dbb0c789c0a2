"""Ten minutes of mixed load on one host, looking for a leak of memory, descriptors, threads or state."""

import statistics
import time
from tempfile import TemporaryDirectory
from uuid import uuid4

import psutil

from benchmarks.call import Reads
from benchmarks.report import Figure, main
from broker.client import result_of
from tests.harness import HostProcess, prepared

_RULE = """
@id("big-batch") @approval("owner")
forbid (principal, action == Action::"simulation.start", resource)
when { context.input.runs > 4 } unless { context.approvals.contains("big-batch") };
"""


def _round(host: HostProcess, reads: Reads) -> int:
    """A burst of reads on new connections, and one new agent's whole life. Returns the calls made."""
    count = len(reads.load(8, 1).latencies_s)
    agent = host.agent(runs=10**6)
    start = {"preparation": prepared(agent)["preparation"], "seed": 1}
    request_id = uuid4()
    gated = agent.call("simulation.start", start | {"runs": 8}, request_id=request_id)
    host.act("resolve", client_id=agent.client_id, operation_id=gated.operation_id, decision="approve")
    result_of(agent.call("evidence.read", result_of(agent.wait(gated))))
    result_of(agent.call("simulation.start", start | {"runs": 8}, request_id=request_id))
    agent.wait(agent.cancel(agent.call("simulation.start", start | {"runs": 4}).operation_id))
    if agent.call("simulation.start", start | {"runs": 10**6}).status != "denied":
        raise RuntimeError("a call past its budget was not denied")
    agent.discover()
    host.act("revoke", grant_id=host.act("renew", grant_id=agent.grant_id)["grant_id"])
    agent.close()
    return count + 7


def measure(quick: bool) -> list[Figure]:
    minutes, calls, samples = 0.5 if quick else 10, 0, []
    with TemporaryDirectory() as folder, HostProcess(folder, rules=_RULE) as host:
        reads, process = Reads(host), psutil.Process(host.process.pid)
        end = time.monotonic() + minutes * 60
        while time.monotonic() < end:
            calls += _round(host, reads)
            backlog = host.act("status")["archive"]["backlog"]
            samples.append(
                (process.memory_info().rss / 1e6, process.num_fds(), process.num_threads(), backlog)
            )
    # The first quarter is left out: that is when caches fill.
    quarter = max(1, len(samples) // 4)
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter] or samples, samples[-quarter:])
    )
    name, before = f"Last quarter of {minutes:g} minutes, {calls:,} calls", "second quarter"
    return [
        Figure(f"{name}: memory", late[0], "MB", early[0], before, at_most=1.1),
        Figure(f"{name}: open files", late[1], "", early[1], before, at_most=1.1),
        Figure(f"{name}: threads", late[2], "", early[2], before, at_most=1.1),
        Figure(f"{name}: archive backlog", late[3], "receipts", early[3], before),
    ]


if __name__ == "__main__":
    main(measure)
