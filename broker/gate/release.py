"""Step 6: settle an operation, and decide each delivery of its result."""

from functools import partial
from hashlib import sha256

from msgspec import Raw, json

from broker.domain.errors import BrokerError, Failure, OutcomeUnknown
from broker.domain.facts import WORKSPACE, Facts, Verdict
from broker.domain.grants import NOTHING, Usage
from broker.domain.operations import Operation, Problem, Status, Waiting
from broker.domain.receipts import Attachment, Detail
from broker.gate.call import Call
from broker.gate.core import Core
from broker.gate.tool import ONE_CALL, Marker, ToolError
from broker.state.operations import OperationRow

_NO_DETAIL = Detail()


def problem(error: BrokerError) -> Problem:
    return Problem(code=error.code, message=error.message, hint=error.hint)


def forbidden(code: str, verdict: Verdict) -> Problem:
    """Names every rule that applied."""
    messages = [rule.message for rule in verdict.rules]
    hints = [rule.hint for rule in verdict.rules if rule.hint]
    if verdict.errors:
        code = "policy_error" if code == "denied" else code
        messages += [f"a rule could not be evaluated: {error}" for error in verdict.errors]
        hints.append("ask the owner to run `broker policy explain` on this operation")
    return Problem(
        code=code,
        rules=verdict.rule_ids,
        message="; ".join(messages) or "no rule permits this",
        hint="; ".join(dict.fromkeys(hints)) or "do not send the same call again; tell your user",
    )


def settle(call: Call, outcome: object, *, cancelled: bool = False) -> bytes | None:
    """Ends an admitted operation with a result or an error. Returns the result, if it may be delivered."""
    core, row = call.core, call.row
    status: Status = "cancelled" if cancelled else "succeeded"
    value = outcome
    if isinstance(outcome, BrokerError):
        status = "unknown" if isinstance(outcome, OutcomeUnknown) else "cancelled" if cancelled else "failed"
        row.error = problem(outcome)
        value = outcome.result if isinstance(outcome, ToolError) else None
    result = None if value is None or value is Marker.TOO_LARGE else json.encode(value)
    if value is Marker.TOO_LARGE or (result is not None and len(result) > core.bounds.result_bytes):
        result = None
        row.error = Problem(
            code="withheld",
            message=f"the result is larger than {core.bounds.result_bytes} bytes",
            hint="the call was carried out; ask for less at a time",
        )

    charges = _returns(call, outcome)
    if call.named:
        row.resources = tuple({**{r.id: r for r in row.resources}, **call.named}.values())
    size = len(result or b"") + (_text_bytes(row.error) if status == "failed" else 0)
    facts = verdict = None
    if row.discloses and size:
        facts = release_facts(call, Usage(transmission_bytes=size))
        verdict = core.policy.decide(facts)
        if verdict.decision == "allow":
            for grant in call.chain:
                charges[grant.grant_id] = charges.get(grant.grant_id, NOTHING) + facts.cost
            if row.labels:
                core.store.seen.add(call.chain, row.labels)
        else:
            result, row.error = None, forbidden("withheld", verdict)
    if result is not None:
        call.detail.result_sha256 = sha256(result).hexdigest()
        call.detail.records = tuple(call.named)

    row.has_result = result is not None
    row.become(status, call.now)
    core.record(
        row,
        "outcome",
        call.now,
        charges=charges or None,
        error=_for_the_record(row),
        detail=None if call.detail == _NO_DETAIL else call.detail,
        transmitted_bytes=size if verdict and verdict.decision == "allow" else 0,
        **(judgement(core, facts, verdict) if facts and verdict else {}),
    )
    if call.runs_file:
        core.store.journal.attach(Attachment(row.receipt.seq, "simulation_runs", call.runs_file))
    if row.discloses and row.key in core.signals:
        # Whoever waits is answered on this decision. Any later delivery has one of its own.
        core.database.after_commit(partial(core.signals.send, row.key, describe(core, row, result)))
    core.save(row, result)
    if row.key in core.progress:
        core.database.after_commit(partial(core.progress.pop, row.key, None))
    return result


def _returns(call: Call, outcome: object) -> dict[str, Usage]:
    """An admitted call always costs one call. A known failure spent nothing more."""
    submission = call.row.submission
    if submission is None or not submission.reserved_from:
        return {}
    returned = submission.reserved + -ONE_CALL if isinstance(outcome, Failure) else call.returned
    return {} if returned == NOTHING else dict.fromkeys(submission.reserved_from, -returned)


def _text_bytes(error: Problem | None) -> int:
    return (
        0 if error is None or error.code == "withheld" else len((error.message + (error.hint or "")).encode())
    )


def _for_the_record(row: OperationRow) -> Problem | None:
    """A tool's own error text may quote the data that it guards, which the record must not hold."""
    if row.error and row.error.code == "tool_error":
        return Problem(code="tool_error", message="the tool reported an error")
    return row.error


def release_facts(call: Call, cost: Usage) -> Facts:
    store = call.store
    return Facts(
        action="release",
        tool=call.row.tool,
        now=call.now,
        chain=store.grants.links(call.chain),
        resources=call.row.resources or (WORKSPACE,),
        present=call.facts.present
        if call.facts
        else bool(store.presence.spell(call.row.client_id, call.now)),
        cost=cost,
        seen=store.seen.of(call.chain),
        user=call.row.user,
    )


def judgement(core: Core, facts: Facts, verdict: Verdict) -> dict[str, object]:
    return {
        "facts": facts,
        "release": verdict.decision,
        "rules": verdict.rule_ids,
        "shadow": verdict.shadow,
        "policy_digest": core.policy.digest,
    }


def deliver(core: Core, row: OperationRow) -> Operation:
    """The operation for its client, on any occasion but the one on which it was settled."""
    has_error_text = row.discloses and row.status == "failed" and _text_bytes(row.error)
    if not (row.has_result or has_error_text or row.has_reason):
        return describe(core, row)
    call = Call(core, row, core.clock.now())
    facts = release_facts(call, NOTHING)
    verdict = core.policy.decide(facts)
    if verdict.decision == "allow":
        if row.discloses:
            core.store.seen.add(call.chain, row.labels)
        return with_result(core, row)
    withheld = forbidden("withheld", verdict)
    # Reading is free, so only the first refusal is recorded: polling must not fill the disk.
    if not row.withholding_recorded:
        row.withholding_recorded = True
        detail = Detail(event="delivery_withheld")
        core.record(row, "system", call.now, error=withheld, detail=detail, **judgement(core, facts, verdict))
        core.save(row)
    return describe(core, row, error=withheld)


def with_result(core: Core, row: OperationRow) -> Operation:
    """The operation with its stored result, for a caller that has the right to it."""
    result = core.store.operations.result(row.key) if row.has_result else None
    if row.has_result and result is None:
        expired = Problem(
            code="result_expired",
            message=f"the result was kept for {core.bounds.result_retention_s} seconds, and is gone",
            hint="the status is true, and this request UUID will never run again",
        )
        return describe(core, row, error=row.error or expired)
    return describe(core, row, result)


def describe(
    core: Core, row: OperationRow, result: bytes | None = None, error: Problem | None = None
) -> Operation:
    assert row.status is not None
    return Operation(
        operation_id=row.operation_id,
        tool=row.tool,
        status=row.status,
        result=None if result is None else Raw(result),
        error=error or row.error,
        remaining=core.store.grants.remaining(row.grant_id) if row.grant_id else None,
        receipt=row.receipt,
        progress=None if row.finished else core.progress.get(row.key),
        waiting=None if row.finished else _waiting(core, row),
    )


def _waiting(core: Core, row: OperationRow) -> Waiting | None:
    if (item := core.store.items.get(row.key)) is None:
        return None
    return Waiting(
        rules=tuple(rule.id for rule in item.rules),
        message="; ".join(rule.message for rule in item.rules) or f"the {item.kind} is with a person",
        hint="do not send it again; tell your user, and inspect this operation to learn the outcome",
        expires_at=item.expires_at,
    )
