"""Counts receipts as they are committed, and reads the host's health at each export.

Every attribute comes from a set that the owner or the reviewer fixed, so no agent can add a series.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from broker.domain.operations import TRANSITIONS
from broker.domain.receipts import Receipt
from broker.domain.times import from_text
from broker.host.host import Host
from broker.ops.health import problems

Health = dict[str, Any]

_REQUEST_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OPERATION_BUCKETS_S = (*_REQUEST_BUCKETS_S, 300, 1800, 3600)
_HEALTH_WAIT_S = 2
_LEVELS: dict[str, tuple[str, str, Callable[[Health], int]]] = {
    "broker.archive.backlog": ("{receipt}", "Receipts not yet archived", lambda h: h["archive"]["backlog"]),
    "broker.waiting": ("{operation}", "Approvals, questions and tasks that wait", lambda h: h["waiting"]),
    "broker.running": ("{operation}", "Operations at work", lambda h: h["running"]),
    "broker.problems": ("{problem}", "Problems that `broker status` shows", lambda h: len(problems(h))),
}


class Metrics:
    def __init__(self, host: Host, meter: Meter) -> None:
        self._host = host
        self._loop = asyncio.get_running_loop()
        self._closed = False
        self._admitted_at: dict[tuple[str | None, str | None], str] = {}
        self._decisions = meter.create_counter("broker.decisions", "{decision}", "Calls decided")
        self._rules = meter.create_counter("broker.rule.matches", "{match}", "Times that a rule applied")
        self._outcomes = meter.create_counter("broker.operations", "{operation}", "Calls that have ended")
        self._approvals = meter.create_counter("broker.approvals", "{decision}", "Ends of waits for people")
        self._bytes = meter.create_counter("broker.transmitted", "By", "Bytes disclosed to agents")
        self._runs = meter.create_counter("broker.simulation.runs", "{run}", "Runs filed as evidence")
        self._operation_s = meter.create_histogram(
            "broker.operation.duration",
            "s",
            "Time from a call's admission to its outcome",
            explicit_bucket_boundaries_advisory=_OPERATION_BUCKETS_S,
        )
        self._request_s = meter.create_histogram(
            "http.server.request.duration",
            "s",
            "Time to answer a request",
            explicit_bucket_boundaries_advisory=_REQUEST_BUCKETS_S,
        )
        for name, (unit, description, read) in _LEVELS.items():
            meter.create_observable_gauge(name, [self._observer(read)], unit, description)
        host.recorder.listeners.append(self._count)

    def close(self) -> None:
        self._closed = True
        self._host.recorder.listeners.remove(self._count)

    def answered(self, duration_s: float, attributes: Mapping[str, str | int]) -> None:
        self._request_s.record(duration_s, attributes)

    def _count(self, receipt: Receipt) -> None:
        if receipt.kind == "owner" or receipt.tool is None:
            return
        tool, key = {"broker.tool": receipt.tool}, (receipt.client_id, receipt.operation_id)
        if receipt.decision:
            self._decisions.add(1, {**tool, "broker.decision": receipt.decision})
            self._matched(receipt.rules, receipt.decision, tool)
        if receipt.release == "deny":
            self._matched(receipt.rules, "withhold", tool)
        self._matched(receipt.shadow, "shadow", tool)
        if receipt.transmitted_bytes:
            self._bytes.add(receipt.transmitted_bytes, tool)
        if receipt.detail and receipt.detail.evidence:
            self._runs.add(receipt.detail.evidence.runs)
        if receipt.kind == "approval" and receipt.detail and receipt.detail.event:
            self._approvals.add(1, {**tool, "broker.event": receipt.detail.event})

        if receipt.decision == "allow":
            self._admitted_at[key] = receipt.recorded_at
        elif receipt.kind != "system" and receipt.status and receipt.status not in TRANSITIONS:
            ended = {**tool, "broker.status": receipt.status}
            self._outcomes.add(1, ended)
            if admitted_at := self._admitted_at.pop(key, None):
                elapsed_ms = from_text(receipt.recorded_at) - from_text(admitted_at)
                self._operation_s.record(elapsed_ms / 1000, ended)

    def _matched(self, rules: Iterable[str], effect: str, tool: dict[str, str]) -> None:
        for rule in rules:
            self._rules.add(1, {**tool, "broker.rule": rule, "broker.effect": effect})

    def _observer(self, read: Callable[[Health], int]) -> Callable[[CallbackOptions], list[Observation]]:
        """The exporter's thread calls the observer, and only the loop's thread may touch SQLite."""

        async def measure() -> list[Observation]:
            return [] if self._closed else [Observation(read(self._host.health()))]

        def observe(_: CallbackOptions) -> list[Observation]:
            if not self._closed:
                with suppress(TimeoutError, CancelledError):
                    return asyncio.run_coroutine_threadsafe(measure(), self._loop).result(_HEALTH_WAIT_S)
            return []

        return observe
