"""Step 6: settle an operation, and decide each delivery of what it has to tell.

A result, a tool's own words about a failure and a person's reason for a denial are all disclosure.
`Releases.decide` is the one place where Cedar is asked whether any of them may go to the agent.
"""

from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import DecodeError, json
from msgspec.structs import replace

from broker.domain.bounds import SMALL_BYTES
from broker.domain.errors import BrokerError, Failure, Notice, OutcomeUnknown
from broker.domain.facts import WORKSPACE, Facts, Verdict
from broker.domain.grants import NOTHING, Usage
from broker.domain.operations import Operation, Problem, Status
from broker.domain.receipts import Detail
from broker.gate.call import Call
from broker.gate.masking import Disclosure, decide_masking, for_the_record
from broker.gate.recorder import Recorder
from broker.gate.registry import Registry
from broker.gate.replies import describe, forbidden, with_stored
from broker.gate.tool import ONE_CALL, Marker, WithResult

_NO_DETAIL = Detail()


class Release(NamedTuple):
    told: Disclosure
    """What may go, once masked."""
    withheld: Problem | None = None
    """Why nothing may."""
    receipt: dict[str, Any] = {}
    """The fields that record the decision."""
    charges: dict[str, Usage] = {}


class Unloaded(NamedTuple):
    """Stands for a result that is neither decided nor read, until there is room for it. It is never sent."""

    size: int


class Releases:
    def __init__(self, registry: Registry, recorder: Recorder) -> None:
        self._registry = registry
        self._recorder = recorder

    def decide(self, call: Call, told: Disclosure, *, paid: bool = False) -> Release:
        """The caller records the answer, with `call.detail`, which says what was masked."""
        policy, row = self._registry.policy, call.row
        told, facts, verdict = decide_masking(policy, told, partial(self._ask, call, paid), call.detail)
        receipt: dict[str, Any] = {
            "facts": facts,
            "release": verdict.decision,
            "rules": verdict.rule_ids,
            "shadow": verdict.shadow,
            "policy_digest": policy.digest,
        }
        if verdict.decision != "allow":
            retry_at = self._registry.counting.retry_at(facts, verdict, row.name)
            return Release(Disclosure(), forbidden("withheld", verdict, retry_at), receipt)
        if row.labels and row.discloses and row.status not in ("pending_approval", "denied"):
            call.store.seen.add(call.chain, row.labels)
        receipt["transmitted_bytes"] = facts.cost.transmission_bytes
        return Release(told, None, receipt, {grant.grant_id: facts.cost for grant in call.chain})

    def _ask(self, call: Call, paid: bool, told: Disclosure) -> tuple[Facts, Verdict]:
        store, row, policy = call.store, call.row, self._registry.policy
        facts = Facts(
            action="release",
            tool=row.tool,
            now=call.now,
            chain=store.grants.links(call.chain),
            resources=row.resources or (WORKSPACE,),
            present=call.facts.present if call.facts else call.is_present,
            cost=NOTHING if paid else Usage(transmission_bytes=told.size_bytes),
            seen=store.seen.of(call.chain),
            user=call.user,
            labels=row.labels,
        )
        facts = self._registry.counting.read(policy.scanned(facts, told.value), row.name)
        return facts, policy.decide(facts)

    def settle(self, call: Call, outcome: object, *, cancelled: bool = False) -> bytes | None:
        """Ends an admitted operation with a result or an error. Returns the result, if it may be sent."""
        store, row = call.store, call.row
        status: Status = "cancelled" if cancelled else "succeeded"
        value, words = outcome, None
        if isinstance(outcome, BrokerError):
            status = (
                "unknown" if isinstance(outcome, OutcomeUnknown) else "cancelled" if cancelled else "failed"
            )
            row.error = Problem.of(outcome)
            value = outcome.result if isinstance(outcome, WithResult) else None
            words = None if isinstance(outcome, Notice) else row.error
        told = Disclosure(None if value is None or value is Marker.TOO_LARGE else json.encode(value), words)
        if value is Marker.TOO_LARGE or len(told.result or b"") > call.bounds.result_bytes:
            told, row.error = Disclosure(), _too_large(call.bounds.result_bytes)
        if call.named:
            row.resources = tuple({**{r.id: r for r in row.resources}, **call.named}.values())

        release = self.decide(call, told) if row.discloses and any(told) else Release(told)
        result, words = release.told
        row.error = release.withheld or words or row.error
        row.has_result, row.has_reason = result is not None, row.discloses and words is not None
        if result is not None:
            _note_result(call, result)

        charges = _returns(call, outcome)
        for grant_id, cost in release.charges.items():
            charges[grant_id] = charges.get(grant_id, NOTHING) + cost
        row.become(status, call.now)
        self._recorder.record(
            row,
            "outcome",
            charges=charges or None,
            error=for_the_record(row.error),
            detail=None if call.detail == _NO_DETAIL else call.detail,
            **release.receipt,
        )
        for kind, content in call.attachments:
            self._recorder.attach(row.receipt, kind, content)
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
        stored = store.operations.result(row.key) if row.has_result else None
        release = self.decide(
            call, Disclosure(stored, row.error if row.has_reason or failed else None), paid=True
        )
        if not release.withheld:
            return with_stored(store, row, *release.told)
        # Reading is free, so only the first refusal is recorded: polling must not fill the disk.
        if not row.withholding_recorded:
            row.withholding_recorded = True
            call.detail.event = "delivery_withheld"
            self._recorder.record(
                row, "system", error=release.withheld, detail=call.detail, **release.receipt
            )
            store.operations.save(row)
        return describe(store, row, error=release.withheld)


def _note_result(call: Call, result: bytes) -> None:
    detail, submission, salt = call.detail, call.row.submission, b""
    if submission and submission.salt_results:
        salt, detail.result_salted = call.store.result_salt(*call.row.key).encode(), True
    if submission and submission.record_results:
        try:  # Decoded, since a large one keeps its server's line breaks and escapes.
            detail.result = json.decode(result)
        except (ValueError, DecodeError):
            detail.result = result.decode(errors="replace")
    detail.result_sha256, detail.records = sha256(salt + result).hexdigest(), tuple(call.named)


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
