"""What a thousand waiting operations cost, and how soon an agent learns of a decision."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import psutil

from benchmarks.report import Figure, main
from broker.client import Client, result_of
from tests.harness import HostProcess, eventually

CONFIG = '[tools."people.ask_question"]\nband = "critical"'
TOOLS = ["people.*", "tasks.*"]


def _ask(agent: Client, number: int) -> str:
    operation = agent.call("people.ask_question", {"prompt": f"Question {number}", "allow_freeform": True})
    assert operation.status == "pending_approval", operation
    return operation.operation_id


def _idle_cpu_percent(host: HostProcess, seconds: float) -> float:
    eventually(lambda: host.act("status")["archive"]["backlog"] <= 1 or time.sleep(6), 120)
    time.sleep(min(seconds, 6))  # The receipt of that `status` is archived too.
    process = psutil.Process(host.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds * 100


def _call_ms(agents: list[Client], calls: int) -> list[float]:
    """Each agent's median. They take turns, so that the machine's noise falls on all alike."""
    times: list[list[float]] = [[] for _ in agents]
    for _ in range(calls):
        for agent, own in zip(agents, times, strict=True):
            start = time.perf_counter()
            result_of(agent.call("tasks.discover"))
            own.append((time.perf_counter() - start) * 1000)
    return [median(own) for own in times]


def _decision_ms(host: HostProcess, agent: Client, operations: list[str]) -> dict[str, list[float]]:
    """From just before a person sends a decision until the agent's waiting `inspect` has its reply."""

    def learns(operation_id: str) -> float:
        assert agent.inspect(operation_id, 30).status != "pending_approval"
        return time.perf_counter()

    times: dict[str, list[float]] = {"denial": [], "approval": [], "answer": []}
    with ThreadPoolExecutor(1) as pool:

        def measure_one(kind: str, operation_id: str, action: str, **arguments: str) -> None:
            learnt = pool.submit(learns, operation_id)
            time.sleep(0.03)
            start = time.perf_counter()
            target = {"client_id": agent.client_id, "operation_id": operation_id}
            result_of(host.owner.act(action, target | arguments))
            times[kind].append((learnt.result() - start) * 1000)

        for denied, approved in zip(operations[::2], operations[1::2], strict=True):
            measure_one("denial", denied, "resolve", decision="deny", reason="no")
            measure_one("approval", approved, "resolve", decision="approve")
            measure_one("answer", approved, "answer", text="yes")
    return times


def measure(quick: bool) -> list[Figure]:
    waiting, calls, decisions, idle_s = (100, 50, 10, 1) if quick else (1000, 1000, 100, 10)
    with (
        TemporaryDirectory() as first,
        TemporaryDirectory() as second,
        HostProcess(first, config=CONFIG) as empty,
        HostProcess(second, config=CONFIG) as full,
    ):
        asker = full.agent(TOOLS)
        operations = [_ask(asker, number) for number in range(waiting)]
        cpu_percent = _idle_cpu_percent(full, idle_s)
        baseline_ms, call_ms = _call_ms([host.agent(TOOLS, calls=calls) for host in (empty, full)], calls)
        times = _decision_ms(full, asker, operations[:decisions])
    return [
        Figure(f"Host's CPU while {waiting:,} operations wait", cpu_percent, "% of a core", at_most=1),
        Figure(
            f"A call while {waiting:,} wait, median", call_ms, "ms", baseline_ms, "none waiting", at_most=1.1
        ),
        *(
            Figure(
                f"From {kind} to the waiting agent, p95",
                quantiles(ms, n=20, method="inclusive")[-1],
                "ms",
                at_most=100,
            )
            for kind, ms in times.items()
        ),
    ]


if __name__ == "__main__":
    main(measure)
