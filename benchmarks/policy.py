"""Deciding, as rules, tools and grants grow; and replaying a long record."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import cedarpy
import msgspec
from msgspec.structs import replace

from benchmarks.report import Figure, main
from broker.domain.facts import Facts, Link
from broker.domain.grants import Usage
from broker.domain.receipts import RECEIPT_VERSION, Receipt
from broker.domain.tools import Catalog, ToolSpec
from broker.policy.engine import Policy
from broker.policy.explain import imagined_facts
from broker.policy.replay import replay, usable_cores
from broker.policy.request import client_entity, resource_entity, uid, whole_context
from broker.policy.rules import read_files
from broker.policy.schema import actions_of, schema_text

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
    call = replace(call, chain=(Link(grant, link.used),))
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
    entities = cedarpy.Entities.from_json_str(json.dumps([principal, target]), schema_text(policy.actions))
    requests = [
        {
            "principal": principal["uid"],
            "action": uid("Action", READ if facts.action == "call" else "release"),
            "resource": target["uid"],
            "context": json.dumps(whole_context(facts, link, None, policy.arguments(facts))),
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


def write_record(path: Path, receipts: int) -> None:
    """A hundred grants that read in turn. Every receipt holds a decision."""
    from broker.audit import appending, database

    reads, digest = [governed_read(number) for number in range(100)], policy_of(0, 1).digest

    def body(seq: int) -> str:
        facts = reads[seq // 2 % 100][seq % 2]
        facts = replace(facts, chain=(Link(facts.chain[0].grant, Usage(seq // 200, seq * 3)),))
        receipt = Receipt(
            version=RECEIPT_VERSION,
            seq=seq,
            recorded_at=facts.now,
            kind="outcome" if seq % 2 else "call",
            operation_id=f"{seq // 2:036}",
            tool=READ,
            decision=None if seq % 2 else "allow",
            release="allow" if seq % 2 else None,
            policy_digest=digest,
            facts=facts,
        )
        return msgspec.json.encode(receipt).decode()

    with database.new_archive(path) as connection:
        connection.execute("INSERT INTO archive_info VALUES (?, '')", (database.FORMAT_VERSION,))
        for start in range(0, receipts, 10_000):
            lines = "\n".join(map(body, range(start, min(receipts, start + 10_000))))
            connection.execute(f"INSERT INTO receipts BY NAME {appending._RECEIPTS}", (lines.encode(),))


def replay_record(path: Path, receipts: int) -> tuple[float, float]:
    """Seconds, and the peak megabytes of this process and its workers together."""
    from broker.audit.reading import open_record, receipt_bodies

    policy = policy_of(0, 50)
    started = time.perf_counter()
    with open_record(file=path) as record:
        report = replay(policy, receipt_bodies(record))
    seconds = time.perf_counter() - started
    assert report.calls + report.releases == receipts
    assert not report.groups
    own, worker = (
        resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return seconds, (own + worker * usable_cores()) / (2**20 if sys.platform == "darwin" else 2**10)


def replays(quick: bool) -> Iterator[Figure]:
    bare, previous = bare_cedarpy(policy_of(0, 50), governed_read()), None
    for receipts in [10_000] if quick else [100_000, 1_000_000]:
        # A process for each step, so that the peak memory is the replay's alone.
        with (
            TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            path = Path(folder) / "audit.duckdb"
            pool.submit(write_record, path, receipts).result()
            seconds, megabytes = pool.submit(replay_record, path, receipts).result()
        baseline = 2e6 / microseconds({"bare": bare}, 20)["bare"]
        name, per_core = f"Replay {receipts:,} receipts", receipts / seconds / usable_cores()
        yield Figure(f"{name}, per core", per_core, "decisions/s", baseline, "bare cedarpy", at_least=0.7)
        yield Figure(f"{name}, memory", megabytes, "MB", at_most=500)
        if previous:
            yield Figure(f"{name}, time", seconds, "s", previous, "a tenth as many", at_most=11)
        previous = seconds


def measure(quick: bool) -> list[Figure]:
    return [*replays(quick), *decisions(quick)]


if __name__ == "__main__":
    main(measure)
