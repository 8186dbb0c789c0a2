"""Deciding, as rules, tools and grants grow; and replaying a long record."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from multiprocessing import active_children
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cedarpy
from msgspec.structs import replace

from benchmarks.audit import Traffic, alone
from benchmarks.report import Figure, main
from broker.audit.reading import open_record, receipt_bodies
from broker.domain.facts import ChainedGrant, Facts
from broker.domain.grants import Usage
from broker.domain.tools import Catalog, ToolSpec
from broker.policy.engine import Policy
from broker.policy.plain import Plain
from broker.policy.request import CedarRequest, client_entity, resource_entity, uid, whole_context
from broker.policy.rules import read_files
from broker.policy.schema import actions_of, schema_text
from broker.review.explain import imagined_facts
from broker.review.replay import RECORD_MEMORY_MB, replay, usable_cores
from broker.workspace import Workspace
from tests.audit.scribe import CATALOG

READ = "experiments.read"
ARGUMENTS = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def catalog_of(tools: int) -> Catalog:
    ids = [READ, *(f"server{number % 20}.tool{number}" for number in range(1, tools))]
    return Catalog(
        tools=tuple(ToolSpec(id=name, description="", input_schema=ARGUMENTS, discloses=True) for name in ids)
    )


def policy_of(rules: int, tools: int) -> Policy:
    """The shipped rules, and `rules` more on the calls and the results of every tool but the one measured."""
    catalog = catalog_of(tools)
    texts = []
    for number, tool in zip(range(rules), cycle(catalog.tools[1:])):
        action, test = tool.id, f"context.input.n > {number}"
        if number % 5 == 0:
            action, test = (
                "release",
                f'context.tool == "{tool.id}" && context.cost.transmission_bytes > {number}',
            )
        head = f'forbid (principal, action == Action::"{action}", resource)'
        texts.append(f'@id("rule-{number}") {head} when {{ {test} }};')
    return Policy.validated(read_files(None) | {"many.cedar": "\n".join(texts)}, actions_of(catalog))


def governed_read(number: int = 0) -> tuple[Facts, Facts]:
    """The two decisions of one read, under grant `number`."""
    table = {
        "tool": READ,
        "record": {},
        "task": "so101-reach",
        "used": {"tool_calls": 7, "transmission_bytes": 4_000},
    }
    call = imagined_facts(table, catalog_of(1))
    (link,) = call.chain
    grant = replace(link.grant, grant_id=f"{number:036}", client_id=f"{number:036}")
    call = replace(call, chain=(ChainedGrant(grant, link.used),))
    return call, replace(call, action="release", input=None, cost=Usage(transmission_bytes=600))


def deciding(policy: Policy, reads: list[tuple[Facts, Facts]]) -> Callable[[], None]:
    turns = cycle(reads)

    def decide() -> None:
        for facts in next(turns):
            assert policy.decide(facts).decision == "allow"

    for _ in reads:
        decide()
    return decide


def bare_cedarpy(policy: Policy, read: tuple[Facts, Facts]) -> Callable[[], None]:
    """The same two decisions at their cheapest: parsed rules and entities, ready requests, no schema."""
    rules = cedarpy.PolicySet.from_str("\n".join(rule.source for rule in policy.rules))
    link, record = read[0].chain[0], read[0].resources[0]
    principal, target = client_entity(link.grant), resource_entity(record)
    entities = cedarpy.Entities.from_json_str(
        json.dumps([principal, target]), schema_text(policy.actions, {})
    )
    requests = [
        {
            "principal": principal["uid"],
            "action": uid("Action", READ if facts.action == "call" else "release"),
            "resource": target["uid"],
            "context": json.dumps(whole_context(CedarRequest(facts, policy.arguments(facts), link))),
        }
        for facts in read
    ]

    def decide() -> None:
        assert all(answer.allowed for answer in cedarpy.is_authorized_batch(requests, rules, entities))

    return decide


def microseconds(work: dict[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    """Median CPU time of each. They take turns, so that a busy machine slows them alike."""
    samples: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, once in work.items():
            started = time.thread_time()
            for _ in range(50):
                once()
            samples[name].append((time.thread_time() - started) / 50 * 1e6)
    return {name: median(values) for name, values in samples.items()}


def decisions(quick: bool) -> Iterator[Figure]:
    shipped, read = policy_of(0, 50), governed_read()
    work = {"shipped": deciding(shipped, [read]), "bare": bare_cedarpy(shipped, read)}
    for rules, tools in [(100, 50)] if quick else [(100, 50), (1_000, 50), (100, 500), (1_000, 500)]:
        started = time.process_time()
        policy = policy_of(rules, tools)
        yield Figure(f"Load {rules:,} rules for {tools} tools", time.process_time() - started, "s")
        work[f"{rules:,} rules on other tools, {tools} tools"] = deciding(policy, [read])
    work["as written, for deep verification"] = deciding(
        Policy(shipped.files, shipped.actions, Plain), [read]
    )
    for grants in [1_000] if quick else [1_000, 10_000]:
        work[f"{grants:,} grants in turn"] = deciding(
            shipped, [governed_read(number) for number in range(grants)]
        )
    times = microseconds(work, 10 if quick else 60)
    base = times.pop("shipped")
    yield Figure("A read's two decisions", base, "µs", times.pop("bare"), "bare cedarpy", at_most=1)
    for name, value in times.items():
        bound = 1.1 if "rules" in name else None
        yield Figure(
            f"A read's two decisions, {name}", value, "µs", base, "shipped rules, one grant", at_most=bound
        )


def replay_record(workspace: Workspace) -> tuple[int, float]:
    """How many decisions were judged under one more rule, and the peak megabytes of the workers."""
    rule = '@id("large") forbid (principal, action == Action::"release", resource)'
    rule += " when { context.cost.transmission_bytes > 100000 };"
    policy = Policy.validated(read_files(None) | {"candidate.cedar": rule}, actions_of(CATALOG))
    peaks: dict[int | None, int] = {}

    def note_peaks(_: int) -> None:
        # On Linux, getrusage would count this process's memory at the time of the fork.
        for worker in active_children() if sys.platform == "linux" else []:
            status = Path(f"/proc/{worker.pid}/status").read_text()
            peaks[worker.pid] = int(status.partition("VmHWM:")[2].split()[0]) * 1024

    with open_record(file=workspace.archive, memory_mb=RECORD_MEMORY_MB) as record:
        report = replay(policy, receipt_bodies(record), progress=note_peaks)
    assert not report.unjudged
    workers = sum(peaks.values()) or resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * usable_cores()
    return report.calls + report.releases, workers / 1e6


def replays(sizes: list[int]) -> Iterator[Figure]:
    bare, rates = bare_cedarpy(policy_of(0, 50), governed_read()), []
    with TemporaryDirectory() as folder:
        traffic = Traffic(Path(folder))
        for receipts in sizes:
            traffic.write_until(receipts)
            traffic.scribe.archive()
            seconds, own_mb, (judged, workers_mb) = alone(replay_record, traffic.scribe.workspace)
            baseline = 2e6 / microseconds({"bare": bare}, 20)["bare"]
            name = f"Replay {receipts:,} receipts"
            rates.append(judged / seconds / usable_cores())
            yield Figure(
                f"{name}, per core", rates[-1], "decisions/s", baseline, "bare cedarpy", at_least=0.7
            )
            yield Figure(f"{name}, peak memory with workers", own_mb + workers_mb, "MB", at_most=500)
        traffic.scribe.close()
    if len(rates) == 2:
        yield Figure(
            "Replay is linear: 1,000,000", rates[1], "decisions/s", rates[0], "at 100,000", at_least=0.8
        )


def measure(quick: bool) -> list[Figure]:
    return [*replays([10_000] if quick else [100_000, 1_000_000]), *decisions(quick)]


if __name__ == "__main__":
    main(measure)
