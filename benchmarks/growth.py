"""What ten times the rules, tools, grants and history do to a call, to start-up and to memory."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import msgspec
import psutil

from benchmarks.call import Reads, drained
from benchmarks.report import Figure, main
from broker.gate.tool import define
from tests.harness import EXPERIMENT_TOOLS, HostProcess, local_host, terms

_FLAT = 1.25
"""Ten times the size may cost this much more, which leaves room for the machine's noise."""
_IDLE_S = 10
_FILLED_PER_COMMIT = 20_000


class Amount(msgspec.Struct):
    amount: int


def _tools(count: int) -> list:
    return [define(f"bench.tool{n}", "Echo.", Amount, Amount, begin=lambda _, a: a) for n in range(count)]


def _rules(count: int) -> str:
    rule = '@id("r{0}") forbid (principal, action == Action::"bench.tool{1}", resource)'
    return "".join(f"{rule.format(n, n % 30)} when {{ context.input.amount > {n} }};\n" for n in range(count))


async def _reader(stack: AsyncExitStack, rules: int = 100, tools: int = 50, grants: int = 1):
    """Gives a function that times one read through the gate. Grants take turns, and hold every tool."""
    folder = Path(stack.enter_context(TemporaryDirectory()))
    host = await stack.enter_async_context(local_host(folder, rules=_rules(rules), tools=_tools(tools)))
    capabilities = [*EXPERIMENT_TOOLS, "bench.*"]
    first = await host.agent(capabilities, calls=10**9, size=10**13)
    arguments = {"revision": (await first.prepared())["revision"]}
    policy = {"client_id": first.client_id, "present": False, "resources": [f"grant:{first.grant_id}"]}
    agents = [first]
    while len(agents) < grants:
        batch = range(min(200, grants - len(agents)))
        agents += await asyncio.gather(*(host.agent(capabilities, **policy) for _ in batch))
    for start in range(0, grants, 200):
        await asyncio.gather(*(agent.result("experiments.read", arguments) for agent in agents[start:][:200]))
    await host.host.mover.move()

    async def read_ms(turn: int) -> float:
        host.receipts.clear()
        start = time.perf_counter()
        await agents[turn * 7919 % grants].result("experiments.read", arguments)
        return (time.perf_counter() - start) * 1000

    return read_ms


async def _tenfold(dimension: str, usual: int, calls: int) -> Figure:
    async with AsyncExitStack() as stack:
        readers = [await _reader(stack, **{dimension: size}) for size in (usual, usual * 10)]
        times = [[await read_ms(turn) for read_ms in readers] for turn in range(calls)]
    small, large = map(statistics.median, zip(*times, strict=True))
    name = f"Read through the gate with {usual * 10:,} {dimension}"
    return Figure(name, large, "ms", small, f"{usual:,} {dimension}", at_most=_FLAT)


async def _fill(folder: Path, operations: int) -> None:
    """History as copies of one real read, each with a UUID and an outcome receipt of its own."""
    async with local_host(folder) as host:
        agent, store = await host.agent(), host.store
        read = await agent.call("experiments.read", {"revision": (await agent.prepared())["revision"]})
        row, outcome = store.operations[agent.client_id, read.operation_id], host.receipts[-1]
        result = store.operations.result(row.key)
        for _ in range(0, operations, _FILLED_PER_COMMIT):
            with store.database:
                for _ in range(min(operations, _FILLED_PER_COMMIT)):
                    row.operation_id = str(uuid4())
                    host.recorder.record(row, "outcome", facts=outcome.facts, detail=outcome.detail)
                    store.operations.save(row, result)
            await store.database.durable()
            host.receipts.clear()
            await host.host.mover.move()


def _history(usual: int, seconds: float) -> list[Figure]:
    with TemporaryDirectory() as small, TemporaryDirectory() as large:
        asyncio.run(_fill(Path(small), usual))
        asyncio.run(_fill(Path(large), usual * 10))
        hosts, starts = [HostProcess(small), HostProcess(large)], [[], []]
        for _ in range(3):
            for host, times in zip(hosts, starts, strict=True):
                begun = time.perf_counter()
                host.start()
                times.append(time.perf_counter() - begun)
                host.stop()
        with hosts[0], hosts[1]:
            reads = [Reads(host) for host in hosts]
            medians = [[read.load(1, seconds).median_ms for read in reads] for _ in range(5)]
            time.sleep(_IDLE_S)
            processes = [psutil.Process(host.process.pid) for host in hosts]
            cpu_percent = processes[1].cpu_percent(_IDLE_S)
            memory = [process.memory_info().rss / 1e6 for process in processes]
    latency = [statistics.median(column) for column in zip(*medians, strict=True)]
    start_up = [statistics.median(times) for times in starts]
    after, before = f"after {usual * 10:,} operations", f"{usual:,} operations"
    return [
        Figure(f"Start-up {after}", start_up[1], "s", start_up[0], before, at_most=_FLAT),
        Figure(f"Read over TLS {after}", latency[1], "ms", latency[0], before, at_most=_FLAT),
        Figure(f"Idle memory {after}", memory[1], "MB", memory[0], before, at_most=_FLAT),
        Figure("Idle host's memory, once it has served calls", max(memory), "MB", at_most=200),
        Figure("Idle host's CPU", cpu_percent, "% of a core", at_most=1),
    ]


def _memory_with_grants(count: int) -> Figure:
    with TemporaryDirectory() as folder, HostProcess(folder) as host, ThreadPoolExecutor(4) as pool:
        reads = Reads(host)
        policy = terms(resources=[f"grant:{reads.agent.grant_id}"])
        made = pool.map(
            lambda _: host.act("delegate", client_id=reads.agent.client_id, policy=policy), range(count)
        )
        reads.spread_over([grant["grant_id"] for grant in made])
        calls = 0
        while calls < count:
            calls += len(reads.load(32, 2).latencies_s)
        drained(host)
        memory = psutil.Process(host.process.pid).memory_info().rss / 1e6
    return Figure(f"Idle host's memory, after calls under {count:,} grants", memory, "MB", at_most=200)


def measure(quick: bool) -> list[Figure]:
    sizes = {"rules": 100, "tools": 50, "grants": 100 if quick else 1000}
    figures = [asyncio.run(_tenfold(name, usual, 200 if quick else 2000)) for name, usual in sizes.items()]
    figures.append(_memory_with_grants(sizes["grants"] * 10))
    return figures + _history(1000 if quick else 100_000, 0.3 if quick else 1.5)


if __name__ == "__main__":
    main(measure)
