"""Step 6: settle an operation, and decide each delivery of what it has to tell.

A result, a tool's own words about a failure and a person's reason for a denial are all disclosure.
`Releases.decide` is the one place where Cedar is asked whether any of them may go to the agent.
"""

from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import json
from msgspec.structs import replace

from broker.domain.bounds import SMALL_BYTES
from broker.domain.errors import BrokerError, Failure, Notice, OutcomeUnknown
from broker.domain.facts import WORKSPACE, Facts
from broker.domain.grants import NOTHING, Usage
from broker.domain.operations import Operation, Problem, Status
from broker.domain.receipts import Detail
from broker.gate.call import Call
from broker.gate.recorder import Recorder
from broker.gate.registry import Registry
from broker.gate.replies import describe, forbidden, with_result
from broker.gate.tool import ONE_CALL, Marker, ToolError

_NO_DETAIL = Detail()


class Release(NamedTuple):
    withheld: Problem | None
    """Why not, if it may not go."""
    receipt: dict[str, Any]
    """The fields that record the decision."""
    charges: dict[str, Usage]


_NOTHING_TO_RELEASE = Release(None, {}, {})


class Unloaded(NamedTuple):
    """Stands for a result that is neither decided nor read, until there is room for it. It is never sent."""

    size: int


class Releases:
    def __init__(self, registry: Registry, recorder: Recorder) -> None:
        self._registry = registry
        self._recorder = recorder

    def decide(self, call: Call, size_bytes: int) -> Release:
        """`size_bytes` is 0 for what was paid for before. The caller records the answer."""
        store, row, policy = call.store, call.row, self._registry.policy
        facts = Facts(
            action="release",
            tool=row.tool,
            now=call.now,
            chain=store.grants.links(call.chain),
            resources=row.resources or (WORKSPACE,),
            present=call.facts.present if call.facts else call.is_present,
            cost=Usage(transmission_bytes=size_bytes),
            seen=store.seen.of(call.chain),
            user=call.user,
        )
        verdict = policy.decide(facts)
        receipt: dict[str, Any] = {
            "facts": facts,
            "release": verdict.decision,
            "rules": verdict.rule_ids,
            "shadow": verdict.shadow,
            "policy_digest": policy.digest,
        }
        if verdict.decision != "allow":
            return Release(forbidden("withheld", verdict), receipt, {})
        if row.labels and row.discloses:
            store.seen.add(call.chain, row.labels)
        receipt["transmitted_bytes"] = size_bytes
        return Release(None, receipt, {grant.grant_id: facts.cost for grant in call.chain})

    def settle(self, call: Call, outcome: object, *, cancelled: bool = False) -> bytes | None:
        """Ends an admitted operation with a result or an error. Returns the result, if it may be sent."""
        store, row = call.store, call.row
        status: Status = "cancelled" if cancelled else "succeeded"
        value, text = outcome, ""
        if isinstance(outcome, BrokerError):
            status = (
                "unknown" if isinstance(outcome, OutcomeUnknown) else "cancelled" if cancelled else "failed"
            )
            row.error = Problem.of(outcome)
            value = outcome.result if isinstance(outcome, ToolError) else None
            text = "" if isinstance(outcome, Notice) else outcome.message + (outcome.hint or "")
        result = None if value is None or value is Marker.TOO_LARGE else json.encode(value)
        if value is Marker.TOO_LARGE or (result is not None and len(result) > call.bounds.result_bytes):
            result, text, row.error = None, "", _too_large(call.bounds.result_bytes)
        if call.named:
            row.resources = tuple({**{r.id: r for r in row.resources}, **call.named}.values())

        size = len(result or b"") + len(text.encode())
        release = self.decide(call, size) if row.discloses and size else _NOTHING_TO_RELEASE
        if release.withheld:
            result, row.error = None, release.withheld
        row.has_result = result is not None
        row.has_reason = bool(text and row.discloses and not release.withheld)
        if result is not None:
            call.detail.result_sha256 = sha256(result).hexdigest()
            call.detail.records = tuple(call.named)

        charges = _returns(call, outcome)
        for grant_id, cost in release.charges.items():
            charges[grant_id] = charges.get(grant_id, NOTHING) + cost
        row.become(status, call.now)
        self._recorder.record(
            row,
            "outcome",
            charges=charges or None,
            error=_for_the_record(row.error),
            detail=None if call.detail == _NO_DETAIL else call.detail,
            **release.receipt,
        )
        if call.runs_file:
            self._recorder.attach(row.receipt, "simulation_runs", call.runs_file)
        if row.discloses and row.key in store.signals:
            # Whoever waits is answered on this decision. Any later delivery has one of its own.
            store.database.notify(row.key, describe(store, row, result))
        store.operations.save(row, result)
        return result

    def deliver(self, call: Call, room_bytes: int = SMALL_BYTES) -> Operation:
        """The operation for its client, on any occasion but the one on which it was settled."""
        store, row = call.store, call.row
        # A failure stored by 0.1.0 quotes its tool without `has_reason`.
        failed = row.discloses and row.status == "failed" and row.error and row.error.code != "withheld"
        if not (row.has_result or row.has_reason or failed):
            return describe(store, row)
        if row.has_result and (size := store.operations.result_size(row.key)) > room_bytes:
            return replace(describe(store, row), result=Unloaded(size), error=None)
        release = self.decide(call, 0)
        if not release.withheld:
            return with_result(store, row)
        # Reading is free, so only the first refusal is recorded: polling must not fill the disk.
        if not row.withholding_recorded:
            row.withholding_recorded = True
            detail = Detail(event="delivery_withheld")
            self._recorder.record(row, "system", error=release.withheld, detail=detail, **release.receipt)
            store.operations.save(row)
        return describe(store, row, error=release.withheld)


def _too_large(bound_bytes: int) -> Problem:
    message = f"the result is larger than {bound_bytes} bytes"
    return Problem(code="withheld", message=message, hint="the call was carried out; ask for less at a time")


def _returns(call: Call, outcome: object) -> dict[str, Usage]:
    """An admitted call always costs one call. A known failure spent nothing more."""
    submission = call.row.submission
    if submission is None or not submission.reserved_from:
        return {}
    returned = submission.reserved + -ONE_CALL if isinstance(outcome, Failure) else call.returned
    return {} if returned == NOTHING else dict.fromkeys(submission.reserved_from, -returned)


def _for_the_record(error: Problem | None) -> Problem | None:
    """A tool's own error text may quote the data that it guards, which the record must not hold."""
    if error and error.code == "tool_error":
        return Problem(code="tool_error", message="the tool reported an error")
    return error
