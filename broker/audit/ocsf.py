"""A receipt as an OCSF event: the class API Activity, with the profile Security Control."""

from typing import Any

import msgspec

from broker.domain import times
from broker.domain.receipts import Receipt, leaf_of

VERSION = "1.8.0"

_UNKNOWN, _OTHER = 0, 99
_API_ACTIVITY = 6003
_INFORMATIONAL, _LOW, _MEDIUM = 1, 2, 3
_SUCCESS, _FAILURE = 1, 2
_STATUSES = {
    None: {"status_id": _SUCCESS},
    "succeeded": {"status_id": _SUCCESS},
    "failed": {"status_id": _FAILURE},
    "cancelled": {"status_id": _FAILURE},
    "denied": {"status_id": _FAILURE, "severity_id": _LOW},
    "unknown": {"status_id": _UNKNOWN, "severity_id": _MEDIUM},
}
_CONTROLS: dict[str | None, dict[str, Any]] = {
    "allow": {"action_id": 1, "disposition_id": 1, "disposition": "Allowed"},
    "deny": {"action_id": 2, "disposition_id": 2, "disposition": "Blocked", "severity_id": _LOW},
    "pending": {"action_id": _OTHER, "action": "Held", "disposition_id": 14, "disposition": "Delayed"},
    "approved": {"action_id": 1, "disposition_id": 8, "disposition": "Approved"},
    "denied": {"action_id": 2, "disposition_id": 25, "disposition": "Rejected"},
}


def event(line: bytes, key_name: str) -> dict[str, Any]:
    """Of a body or a remnant, which goes along whole as `raw_data`."""
    receipt = msgspec.json.decode(line, type=Receipt)
    what, by = (receipt.detail.event, receipt.detail.by) if receipt.detail else (None, None)
    verdict = what if receipt.kind == "approval" else receipt.decision or receipt.release
    fields = {
        "category_uid": 6,
        "class_uid": _API_ACTIVITY,
        # A receipt does not say whether its tool creates, reads, updates or deletes.
        "activity_id": _OTHER,
        "activity_name": receipt.kind,
        "type_uid": _API_ACTIVITY * 100 + _OTHER,
        "time": times.from_text(receipt.recorded_at),
        "severity_id": _INFORMATIONAL,
        "metadata": _given(
            version=VERSION,
            profiles=["security_control"],
            product={"name": "broker"},
            log_name=key_name,
            uid=leaf_of(line).hex(),
            sequence=receipt.seq,
            correlation_uid=receipt.operation_id,
            event_code=what,
            labels=["erased"] if receipt.erased else None,
        ),
        "api": {"operation": receipt.tool or what or receipt.kind},
        "actor": _actor(receipt, by),
        "src_endpoint": {"uid": by or receipt.client_id or key_name},
        **_STATUSES.get(receipt.status, {"status_id": _OTHER, "status": receipt.status}),
        **_CONTROLS.get(verdict, {}),
    }
    rules = [_given(decision=verdict, policy={"name": rule}) for rule in receipt.rules]
    return fields | _given(
        status_code=receipt.error.code if receipt.error else receipt.status,
        status_detail=receipt.error.message if receipt.error else None,
        policy={"uid": receipt.policy_digest} if receipt.policy_digest else None,
        authorizations=rules or None,
        raw_data=line.decode(),
    )


def _actor(receipt: Receipt, by: str | None) -> dict[str, Any]:
    """The client is the application, and its grant the session. The user acted, or was acted for."""
    facts = receipt.facts
    user = {"uid": facts.user.id} if facts and facts.user else None
    actor = _given(
        app_uid=receipt.client_id,
        app_name=facts.chain[0].grant.client_name if facts and facts.chain else None,
        session={"uid": receipt.grant_id} if receipt.grant_id else None,
        user={"name": by.removeprefix("person:")} if by and by != "client" else user,
    )
    return actor or {"app_name": "broker"}


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
