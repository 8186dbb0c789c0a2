"""What tallies cost a call, however full their windows are, and what starting one does to other calls."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import msgspec
import psutil
from msgspec.structs import replace

from benchmarks.call import Reads, drained
from benchmarks.report import Figure, main
from broker.client import Client
from broker.domain.times import to_text
from broker.gate.tool import define
from broker.workspace import Workspace
from tests.harness import HostProcess, LocalHost, local_host

_TARGET = 1.25
_PEOPLE = 100
_FILLED_PER_COMMIT = 20_000
_HISTORY_MS = 12 * 3600 * 1000

_THREE = """
[rate]
tools = ["experiments.read"]
window = "24h"

[monthly]
tools = ["experiments.read"]
per = ["user"]
window = "month"

[disclosed]
tools = ["experiments.read"]
sum = "cost.transmission_bytes"
per = ["user"]
window = "24h"
"""
_RULE = (
    '@id("{0}") forbid (principal, action == Action::"{1}", resource) when {{ context.tally.{0} > {2} }};\n'
)
_READ_BY = {"rate": "experiments.read", "monthly": "experiments.read", "disclosed": "release"}

_BY_KEY = '[keyed]\ntools = ["bench.use"]\nper = ["input.key"]\nwindow = "1h"\nreset_by = ["bench.reset"]\n'


class Keyed(msgspec.Struct):
    key: int


_TOOLS = [define(f"bench.{name}", "Echo.", Keyed, Keyed, begin=lambda _, a: a) for name in ("use", "reset")]


def write_three_tallies(workspace: Workspace) -> None:
    (workspace.policies / "tallies.toml").write_text(_THREE)
    rules = (_RULE.format(name, action, 10**15) for name, action in _READ_BY.items())
    (workspace.policies / "local.cedar").write_text("".join(rules))


async def _fill(folder: Path, calls: int) -> tuple[str, str]:
    """History as copies of one real call's receipt, spread over 12 hours. Gives its credential and grant."""
    async with local_host(folder) as host:
        for number in range(_PEOPLE):
            await host.add_person(f"person{number}")
        credential, store = host.new_file(), host.store
        client_id = (await host.act("enroll", name="reader", credential_file=credential))["client_id"]
        ample = {"calls": 10**9, "size": 10**13, "duration_seconds": 7200}
        agent = await host.agent(client_id=client_id, on_behalf_of=f"person{_PEOPLE - 1}", **ample)
        read = await agent.call("experiments.read", {"revision": (await agent.prepared())["revision"]})
        row, call = store.operations[client_id, read.operation_id], host.receipts[-2]
        first_ms, decided = host.clock.now_ms() - _HISTORY_MS, {"decision": "allow"}
        decided["policy_digest"] = call.policy_digest
        for start in range(0, calls, _FILLED_PER_COMMIT):
            with store.database:
                for number in range(start, min(calls, start + _FILLED_PER_COMMIT)):
                    row.operation_id = str(uuid4())
                    facts = replace(call.facts, now=to_text(first_ms + number * _HISTORY_MS // calls))
                    host.recorder.record(row, "call", facts=facts, **decided)
            await store.database.durable()
            host.receipts.clear()
            await host.host.mover.move()
        return credential, agent.grant_id


def _reads(host: HostProcess, credential: str, grant_id: str) -> Reads:
    agent = Client(credential, grant_id, root=host.root)
    agent.credential = Path(credential)
    return Reads(host, agent)


def _starting(host: HostProcess, receipts: int, seconds: float) -> list[Figure]:
    """Another client calls, one call at a time, before the reload that adds the tallies and during it."""
    other = Reads(host)
    other.load(1, seconds / 2)
    before, during = other.load(1, seconds * 3).latencies_s, []
    write_three_tallies(host.workspace)

    def reload() -> float:
        begun = time.perf_counter()
        host.act("reload_policy")
        return time.perf_counter() - begun

    with ThreadPoolExecutor(1) as pool:
        reloading, deadline = pool.submit(reload), time.monotonic() + 900
        while not during or (not reloading.done() and time.monotonic() < deadline):
            during += other.load(1, 0.5).latencies_s
    return [
        Figure(f"Starting three tallies from {receipts:,} receipts", reloading.result(), "s"),
        *(
            Figure(f"Another client's {name} meanwhile", of(during) * 1000, "ms", of(before) * 1000, "before")
            for name, of in (("median", statistics.median), ("slowest call", max))
        ),
    ]


def _costs(host: HostProcess, reads: Reads, seconds: float) -> tuple[float, float, float]:
    """For one call, in ms: the host's CPU and the time at 32 connections, and the median at one."""
    process = psutil.Process(host.process.pid)
    cpu_s = -sum(process.cpu_times()[:2])
    load = reads.load(32, seconds)
    drained(host)  # Archiving the receipts is part of their cost.
    cpu_s += sum(process.cpu_times()[:2])
    lone_ms = reads.load(1, seconds / 2).median_ms
    drained(host)
    return cpu_s / len(load.latencies_s) * 1000, 1000 / load.rate, lone_ms


def _calls(many: int, seconds: float, rounds: int) -> list[Figure]:
    with TemporaryDirectory() as top:
        folders = [Path(top, name) for name in ("none", "few", "many")]
        callers = [asyncio.run(_fill(*each)) for each in zip(folders, (1000, 1000, many), strict=True)]
        hosts = [HostProcess(folder) for folder in folders]
        write_three_tallies(hosts[1].workspace)
        with hosts[0], hosts[1], hosts[2]:
            figures = _starting(hosts[2], many, seconds)
            loads = [(host, _reads(host, *caller)) for host, caller in zip(hosts, callers, strict=True)]
            costs = [[_costs(host, reads, seconds) for host, reads in loads] for _ in range(rounds)]
    none, few, full = ([*map(statistics.median, zip(*own, strict=True))] for own in zip(*costs, strict=True))
    names = ("the host's CPU for a call", "time for a call at 32 connections", "median at 1 connection")
    pairs = [("Three tallies", few, none, "none"), (f"{many:,} calls in the window", full, few, "1,000")]
    return [
        Figure(f"{what}: {name}", values[index], "ms", baseline[index], baseline_name, at_most=_TARGET)
        for what, values, baseline, baseline_name in pairs
        for index, name in enumerate(names)
    ] + figures


async def _keyed_agent(host: LocalHost):
    (host.workspace.policies / "tallies.toml").write_text(_BY_KEY)
    await host.act("reload_policy")
    return await host.agent(["bench.*"], calls=10**9, duration_seconds=86_400)


async def _sweep(host: LocalHost) -> float:
    """Removes all that has ended, and gives the longest step in ms."""
    steps_ms, pause_s = [], 0.0
    while pause_s < 1:
        begun = time.perf_counter()
        pause_s = await host.host.housekeeping.sweep()
        steps_ms.append((time.perf_counter() - begun) * 1000)
    return max(steps_ms)


async def _storage(folder: Path, keys: int) -> list[Figure]:
    async with local_host(folder, tools=_TOOLS) as host:
        agent, execute = await _keyed_agent(host), host.store.database.execute

        def stored() -> tuple[int, float]:
            tables = ("tally_totals", "tally_charges", "tally_claims")
            rows = sum(execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)
            (size,) = execute("SELECT sum(pgsize) FROM dbstat WHERE name GLOB 'tally_*'").fetchone()
            return rows, size / 1000

        empty_kb = stored()[1]
        for start in range(0, keys, 200):
            await asyncio.gather(*(agent.result("bench.use", {"key": start + n}) for n in range(200)))
        live_rows, live_kb = stored()
        host.time.advance(3601)
        await _sweep(host)
        rows, kb = stored()
    return [
        Figure(f"Rows for {keys:,} live keys", live_rows, ""),
        Figure("Their size", live_kb, "kB"),
        Figure("Rows once the window has passed", rows, "", at_most=0),
        Figure("Their size", kb, "kB", empty_kb, "never used", at_most=1),
    ]


async def _endings(folder: Path, charges: int) -> list[Figure]:
    """One key holds `charges` charges, put there directly, which end within the hour or are reset."""
    async with local_host(folder, tools=_TOOLS) as host:
        agent, store = await _keyed_agent(host), host.store
        await agent.result("bench.use", {"key": 0})
        (counter,) = store.tallies.in_force().values()
        ((slot, _, seq),) = counter.values(host.clock.now())

        async def fill() -> None:
            now_ms = host.clock.now_ms()
            with store.database:
                for number in range(1, charges + 1):
                    counter.add(slot, 1, to_text(now_ms + number * 3_600_000 // charges), seq)
            await store.database.durable()

        async def call_ms(tool: str, after_s: int) -> float:
            host.time.advance(after_s)
            await agent.presence()
            begun = time.perf_counter()
            await agent.result(tool, {"key": 0})
            return (time.perf_counter() - begun) * 1000

        await fill()
        times = {"half have ended": await call_ms("bench.use", 1800)}
        times["all have ended"] = await call_ms("bench.use", 3601)
        step_ms = await _sweep(host)
        await fill()
        times["it resets them"] = await call_ms("bench.reset", 0)
    return [
        *(Figure(f"A call on a key with {charges:,} charges: {how}", ms, "ms") for how, ms in times.items()),
        Figure("The longest step of sweeping them away", step_ms, "ms"),
    ]


def measure(quick: bool) -> list[Figure]:
    many = 10_000 if quick else 1_000_000
    figures = _calls(many, *((0.5, 1) if quick else (2, 5)))
    with TemporaryDirectory() as first, TemporaryDirectory() as second:
        figures += asyncio.run(_storage(Path(first), 1000 if quick else 20_000))
        return figures + asyncio.run(_endings(Path(second), many))


if __name__ == "__main__":
    main(measure)
