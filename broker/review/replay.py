"""Recorded decisions, made again under other rules, on every core.

Each is judged on the facts in its receipt, so a call that is newly denied still counts in the `used` of the
calls after it. Tallies and added labels do rest on earlier decisions: where there are any, one process
follows the record in order.
"""

import os
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from multiprocessing import get_context
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct, field

from broker.domain.facts import Decision, Facts, Verdict
from broker.domain.receipts import RECEIPT_VERSION, Receipt
from broker.policy.engine import Policy
from broker.review.following import Follower
from broker.review.recorded import Decided, DeclaredPaths, Judge, RecordedSet, recorded_sets

CHUNK = 2_000
EXAMPLES = 3
RECORD_MEMORY_MB = 96
"""For DuckDB. A replay reads each receipt once, so a larger cache would only take memory."""

Change = Literal["denied", "allowed", "gated"]
CHANGES: dict[Decision, Change] = {"deny": "denied", "allow": "allowed", "pending": "gated"}


class Example(Struct, frozen=True):
    seq: int
    operation_id: str | None
    recorded_at: str
    was: Decision
    input: dict[str, Any] | None


class Group(Struct):
    """The decisions that changed in one way, for one tool, by one rule. A decision can be in several."""

    change: Change
    rule: str
    tool: str
    action: str
    count: int = 0
    examples: list[Example] = field(default_factory=list)


class Replay(Struct):
    calls: int = 0
    releases: int = 0
    """With `calls`, the decisions that were judged."""
    changed: dict[str, int] = field(default_factory=lambda: dict.fromkeys(CHANGES.values(), 0))
    groups: list[Group] = field(default_factory=list)
    shadow: dict[str, int] = field(default_factory=dict)
    """How often each `@shadow` rule applied."""
    unjudged: dict[str, int] = field(default_factory=dict)
    """The decisions that cannot be judged, by reason."""

    def add(self, later: "Replay") -> None:
        self.calls += later.calls
        self.releases += later.releases
        for mine, theirs in (
            (self.changed, later.changed),
            (self.shadow, later.shadow),
            (self.unjudged, later.unjudged),
        ):
            mine.update({key: mine.get(key, 0) + count for key, count in theirs.items()})
        known = {(group.change, group.rule, group.tool, group.action): group for group in self.groups}
        for group in later.groups:
            if same := known.get((group.change, group.rule, group.tool, group.action)):
                same.count += group.count
                same.examples = (same.examples + group.examples)[:EXAMPLES]
            else:
                self.groups.append(group)


_decode = msgspec.json.Decoder(Decided).decode
_decode_whole = msgspec.json.Decoder(Receipt).decode


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def replay(
    policy: Policy,
    batches: Iterable[list[str]],
    *,
    paths: DeclaredPaths | None = None,
    documents: Mapping[str, str] | None = None,
    workers: int | None = None,
    progress: Callable[[int], None] = lambda receipts: None,
) -> Replay:
    """`batches` are receipts' bodies, in order, and `documents` the record's sets of rules, by digest.

    `progress` is told how many more receipts were read.
    """
    chunks = (batch[start : start + CHUNK] for batch in batches for start in range(0, len(batch), CHUNK))
    total = Replay()
    judge = Judge(policy, paths or {}, recorded_sets(documents or {}))
    for size, part in _judged(judge, chunks, workers or usable_cores()):
        total.add(part)
        progress(size)
    total.groups.sort(key=lambda group: (group.change, group.rule, -group.count, group.tool, group.action))
    return total


def _judged(judge: Judge, chunks: Iterator[list[str]], workers: int) -> Iterator[tuple[int, Replay]]:
    first, follower = list(islice(chunks, 3)), Follower(judge)
    # A short history is done before a worker would have started.
    if workers == 1 or len(first) < 3 or follower.is_needed:
        for chunk in chain(first, chunks):
            yield len(chunk), _report(judge, chunk, follower if follower.is_needed else None)
        return
    setup = judge.policy.document, judge.paths, judge.sets
    waiting: deque[tuple[int, Future[Replay]]] = deque()
    with ProcessPoolExecutor(workers, get_context("spawn"), _start_worker, setup) as pool:
        for chunk in chain(first, chunks):
            waiting.append((len(chunk), pool.submit(_judge_in_worker, chunk)))
            if len(waiting) > 4 * workers:
                size, oldest = waiting.popleft()
                yield size, oldest.result()
        yield from ((size, future.result()) for size, future in waiting)


_worker: Judge


def _start_worker(document: str, paths: DeclaredPaths, sets: Mapping[str, RecordedSet]) -> None:
    global _worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    _worker = Judge(Policy.from_document(document), paths, sets)


def _judge_in_worker(bodies: list[str]) -> Replay:
    return _report(_worker, bodies, None)


class Judged(NamedTuple):
    receipt: Decided | Receipt
    was: Decision
    facts: Facts
    verdict: Verdict
    obstacle: str | None


def judge_each(judge: Judge, bodies: Iterable[str], follower: Follower | None) -> Iterator[Judged | str]:
    """Each decision among the receipts or, where there are no facts to decide on, the reason."""
    for body in bodies:
        try:
            receipt = _decode_whole(body) if follower else _decode(body)
        except msgspec.DecodeError:
            yield "the receipt cannot be read"
            continue
        facts, decision = receipt.facts, None
        was = receipt.release if facts and facts.action == "release" else receipt.decision
        if was and receipt.erased:
            yield "the receipt was erased"
        elif was and (facts is None or receipt.version > RECEIPT_VERSION):
            yield "the receipt holds no facts that this release reads"
        elif was and facts:
            facts = judge.refitted(facts)
            if follower and isinstance(receipt, Receipt):
                facts = follower.completed(receipt, facts)
            verdict = judge.decide(receipt, facts)
            obstacle = judge.obstacle(receipt, facts, verdict)
            decision = None if obstacle else verdict.decision
            yield Judged(receipt, was, facts, verdict, obstacle)
        if follower and isinstance(receipt, Receipt):
            follower.follow(receipt, facts, decision)


def _report(judge: Judge, bodies: list[str], follower: Follower | None) -> Replay:
    result = Replay()
    groups: dict[tuple[Change, str, str, str], Group] = {}
    shadow: Counter[str] = Counter()
    unjudged: Counter[str] = Counter()
    for judged in judge_each(judge, bodies, follower):
        if isinstance(judged, str):
            unjudged[judged] += 1
            continue
        receipt, was, facts, verdict, obstacle = judged
        if obstacle:
            unjudged[obstacle] += 1
            continue
        result.calls += facts.action == "call"
        result.releases += facts.action == "release"
        if verdict.shadow:
            shadow.update(verdict.shadow)
        if verdict.decision != was:
            change = CHANGES[verdict.decision]
            result.changed[change] += 1
            for rule in _causes(receipt, verdict):
                key = change, rule, facts.tool, facts.action
                group = groups.setdefault(key, Group(*key))
                group.count += 1
                if len(group.examples) < EXAMPLES:
                    group.examples.append(
                        Example(receipt.seq, receipt.operation_id, receipt.recorded_at, was, facts.input)
                    )
    result.groups, result.shadow, result.unjudged = list(groups.values()), dict(shadow), dict(unjudged)
    return result


def _causes(receipt: Decided | Receipt, verdict: Verdict) -> tuple[str, ...]:
    """The rules that newly apply, else those that no longer do, else those whose `@approval` changed."""
    if verdict.errors:
        return ("policy_error",)
    # An `@approval` rule may apply to a denied call, but is not why it is denied.
    decisive = [rule for rule in verdict.rules if not rule.approver] or verdict.rules
    added = tuple(rule.id for rule in decisive if rule.id not in receipt.rules)
    lifted = tuple(name for name in receipt.rules if name not in verdict.rule_ids)
    return added or lifted or verdict.rule_ids or ("policy_error",)
