"""Recorded decisions, made again under other rules, on every core.

Each is judged alone, on the facts in its receipt. Nothing follows from a change: a call that is newly
denied still counts in the `used` and `seen` of the calls after it.
"""

import os
import signal
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import chain, islice
from multiprocessing import get_context
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from broker.arguments.cedar_types import InvalidFact
from broker.domain.facts import Decision, Facts, Verdict
from broker.domain.receipts import RECEIPT_VERSION
from broker.policy.engine import Policy

CHUNK = 2_000
EXAMPLES = 3
RECORD_MEMORY_MB = 96
"""For DuckDB. A replay reads each receipt once, so a larger cache would only take memory."""

Change = Literal["denied", "allowed", "gated"]
CHANGES: dict[Decision, Change] = {"deny": "denied", "allow": "allowed", "pending": "gated"}
DeclaredPaths = Mapping[str, tuple[str, ...]]
"""Each tool's path arguments, as they are declared now."""


class _Detail(Struct):
    redacted: dict[str, str] | None = None


class _Receipt(Struct):
    """The part of a receipt that a replay reads."""

    version: int
    seq: int
    recorded_at: str
    operation_id: str | None = None
    decision: Decision | None = None
    release: Decision | None = None
    rules: tuple[str, ...] = ()
    facts: Facts | None = None
    detail: _Detail | None = None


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


_decode = msgspec.json.Decoder(_Receipt).decode


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def replay(
    policy: Policy,
    batches: Iterable[list[str]],
    *,
    paths: DeclaredPaths | None = None,
    workers: int | None = None,
    progress: Callable[[int], None] = lambda receipts: None,
) -> Replay:
    """`batches` are receipts' bodies, in order. `progress` is told how many more were read."""
    chunks = (batch[start : start + CHUNK] for batch in batches for start in range(0, len(batch), CHUNK))
    total = Replay()
    for size, part in _judged(policy, chunks, paths or {}, workers or usable_cores()):
        total.add(part)
        progress(size)
    total.groups.sort(key=lambda group: (group.change, group.rule, -group.count, group.tool, group.action))
    return total


def _judged(
    policy: Policy, chunks: Iterator[list[str]], paths: DeclaredPaths, workers: int
) -> Iterator[tuple[int, Replay]]:
    first = list(islice(chunks, 3))
    # A short history is done before a worker would have started.
    if workers == 1 or len(first) < 3:
        yield from ((len(chunk), judge(policy, paths, chunk)) for chunk in chain(first, chunks))
        return
    waiting: deque[tuple[int, Future[Replay]]] = deque()
    with ProcessPoolExecutor(workers, get_context("spawn"), _start_worker, (policy.document, paths)) as pool:
        for chunk in chain(first, chunks):
            waiting.append((len(chunk), pool.submit(_judge_in_worker, chunk)))
            if len(waiting) > 4 * workers:
                size, oldest = waiting.popleft()
                yield size, oldest.result()
        yield from ((size, future.result()) for size, future in waiting)


_worker: tuple[Policy, DeclaredPaths]


def _start_worker(document: str, paths: DeclaredPaths) -> None:
    global _worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    _worker = Policy.from_document(document), paths


def _judge_in_worker(bodies: list[str]) -> Replay:
    return judge(*_worker, bodies)


def judge(policy: Policy, paths: DeclaredPaths, bodies: list[str]) -> Replay:
    result = Replay()
    groups: dict[tuple[Change, str, str, str], Group] = {}
    shadow: Counter[str] = Counter()
    unjudged: Counter[str] = Counter()
    for body in bodies:
        try:
            receipt = _decode(body)
        except msgspec.DecodeError:
            unjudged["the receipt cannot be read"] += 1
            continue
        facts = receipt.facts
        was = receipt.release if facts and facts.action == "release" else receipt.decision
        if was is None:
            continue
        if facts is None or receipt.version > RECEIPT_VERSION:
            unjudged["the receipt holds no facts that this release reads"] += 1
            continue
        verdict = policy.decide(facts)
        if obstacle := _obstacle(policy, paths, receipt, facts, verdict):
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


def _obstacle(
    policy: Policy, paths: DeclaredPaths, receipt: _Receipt, facts: Facts, verdict: Verdict
) -> str | None:
    """Why the recorded facts are not those that the rules would be given today."""
    action = policy.actions.get(facts.tool)
    if action is None:
        return f"the catalog has no tool `{facts.tool}`"
    if facts.action == "release":
        return None
    if receipt.detail and not action.input.fields.keys().isdisjoint(receipt.detail.redacted or ()):
        return f"an argument of `{facts.tool}` that rules now see was redacted"
    if not facts.paths and facts.input and any(map(facts.input.get, paths.get(facts.tool, ()))):
        return f"the paths of `{facts.tool}` were not yet declared"
    if verdict.errors:
        try:
            policy.arguments(facts)
        except InvalidFact:
            return f"the arguments of `{facts.tool}` no longer fit its schema"
    return None


def _causes(receipt: _Receipt, verdict: Verdict) -> tuple[str, ...]:
    """The rules that newly apply, else those that no longer do, else those whose `@approval` changed."""
    if verdict.errors:
        return ("policy_error",)
    # An `@approval` rule may apply to a denied call, but is not why it is denied.
    decisive = [rule for rule in verdict.rules if not rule.approver] or verdict.rules
    added = tuple(rule.id for rule in decisive if rule.id not in receipt.rules)
    lifted = tuple(name for name in receipt.rules if name not in verdict.rule_ids)
    return added or lifted or verdict.rule_ids or ("policy_error",)
