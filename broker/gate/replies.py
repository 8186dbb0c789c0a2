"""An operation in the shape in which it is answered. Whether it may be is for release.py to say."""

from msgspec import Raw

from broker.domain.facts import Rule, Verdict
from broker.domain.operations import Operation, Problem, Waiting
from broker.state.operations import OperationRow
from broker.state.store import Store

_RESULT_EXPIRED = Problem(
    code="result_expired",
    message="the result is gone: it was kept for the host's `result_retention_s`",
    hint="the status is true, and this request UUID will never run again",
)


def forbidden(code: str, verdict: Verdict, retry_at: str | None) -> Problem:
    """Names every rule that applied."""
    messages = [rule.message for rule in verdict.rules]
    # An approval rule's hint is about a wait, and nothing waits.
    hints = [rule.hint for rule in verdict.rules if rule.hint and not rule.approver]
    if verdict.errors:
        code = "policy_error" if code == "denied" else code
        messages += [f"a rule could not be evaluated: {error}" for error in verdict.errors]
        hints.append("ask the owner to run `broker policy explain` on this operation")
    if retry_at:
        hints.append(f"try again at {retry_at}, as a new request")
    return Problem(
        code=code,
        retry_at=retry_at,
        rules=verdict.rule_ids,
        message="; ".join(messages) or "no rule permits this",
        hint="; ".join(dict.fromkeys(hints)) or "do not send the same call again; tell your user",
    )


def describe(
    store: Store, row: OperationRow, result: bytes | None = None, error: Problem | None = None
) -> Operation:
    assert row.status is not None
    return Operation(
        operation_id=row.operation_id,
        tool=row.tool,
        status=row.status,
        result=None if result is None else Raw(result),
        error=error or row.error,
        remaining=store.grants.remaining(row.grant_id) if row.grant_id else None,
        receipt=row.receipt,
        progress=None if row.finished else store.operations.progress.get(row.key),
        waiting=None if row.finished else _waiting(store, row),
    )


def with_stored(store: Store, row: OperationRow, result: bytes | None, error: Problem | None) -> Operation:
    expired = _RESULT_EXPIRED if row.has_result and result is None else None
    return describe(store, row, result, error or row.error or expired)


def _awaited(rule: Rule) -> str:
    return (
        f"{rule.message} ({len(rule.approved_by)} of {rule.quorum} approvals)"
        if rule.quorum
        else rule.message
    )


def _waiting(store: Store, row: OperationRow) -> Waiting | None:
    if (item := store.inbox.get(row.key)) is None:
        return None
    return Waiting(
        rules=tuple(rule.id for rule in item.rules),
        message="; ".join(map(_awaited, item.rules)) or f"the {item.kind} is with a person",
        hint="do not send it again; tell your user, and inspect this operation to learn the outcome",
        expires_at=item.expires_at,
    )
