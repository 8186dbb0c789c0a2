"""How each column follows from a row's body. Archiving fills them by these, and verifying checks them."""

import json

_TEXT, _TEXTS, _COUNT, _FLAG = "VARCHAR", "VARCHAR[]", "BIGINT", "BOOLEAN"
_NUMBER, _NUMBERS = "DOUBLE", "DOUBLE[]"

_LIMITS = dict.fromkeys(("tool_calls", "transmission_bytes", "simulation_runs"), _COUNT)
_USAGE = ", ".join(f"{name} {_COUNT}" for name in (*_LIMITS, "simulated_seconds"))

_RECEIPT_SHAPE = {
    "seq": _COUNT,
    "recorded_at": "TIMESTAMP",
    **dict.fromkeys(("kind", "client_id", "grant_id", "operation_id", "tool", "decision"), _TEXT),
    **dict.fromkeys(("status", "policy_digest", "release"), _TEXT),
    "rules": _TEXTS,
    "shadow": _TEXTS,
    "transmitted_bytes": _COUNT,
    "charges": f"MAP(VARCHAR, STRUCT({_USAGE}))",
    "error": {"code": _TEXT},
    "detail": {
        **dict.fromkeys(("event", "by", "reason", "result_sha256"), _TEXT),
        "extended": _FLAG,
        "records": _TEXTS,
        "revoked_grants": _TEXTS,
        "client": {"client_id": _TEXT, "name": _TEXT, "read_only": _FLAG, "revoked": _FLAG},
        "grant": {
            **dict.fromkeys(("grant_id", "client_id", "parent_id"), _TEXT),
            **dict.fromkeys(("capabilities", "tasks", "resources"), _TEXTS),
            "transmission": _FLAG,
            "limits": _LIMITS,
            "delegates": _TEXTS,
            "on_behalf_of": _TEXT,
            "require_user": _FLAG,
            "created_at": _TEXT,
            "expires_at": _TEXT,
        },
        "evidence": {
            **dict.fromkeys(("record_id", "experiment_id", "revision_id", "digest"), _TEXT),
            "runs": _COUNT,
            "job": {"experiment": {"task": _TEXT, "name": _TEXT}},
        },
    },
}

RECEIPT_COLUMNS = {
    **{
        name: f"parsed.{name}"
        for name in (
            *("seq", "recorded_at", "kind", "client_id", "grant_id", "operation_id", "tool"),
            *("decision", "status", "policy_digest", "release", "charges"),
        )
    },
    "rules": "coalesce(parsed.rules, [])",
    "shadow": "coalesce(parsed.shadow, [])",
    "transmitted_bytes": "coalesce(parsed.transmitted_bytes, 0)",
    "body_bytes": "strlen(body)",
    "error_code": "parsed.error.code",
    "event": "parsed.detail.event",
    "actor": "parsed.detail['by']",
    "reason": "parsed.detail.reason",
    "extended": "coalesce(parsed.detail.extended, false)",
    "records": "coalesce(parsed.detail.records, [])",
    "result_sha256": "parsed.detail.result_sha256",
    "client_terms": "parsed.detail.client",
    "grant_terms": "parsed.detail['grant']",
    "revoked_grants": "coalesce(parsed.detail.revoked_grants, [])",
    "evidence": "parsed.detail.evidence",
}
"""Expressions over `body` and `parsed`, which is `PARSE_RECEIPT`."""

_RUN_SHAPE = {
    "run_index": _COUNT,
    "cell": _COUNT,
    "success": _FLAG,
    "failure": _TEXT,
    **dict.fromkeys(("final_error_m", "time_to_reach_s", "first_contact_s"), _NUMBER),
    **dict.fromkeys(("peak_torque_nm", "hold_torque_nm", "saturation_fraction"), _NUMBER),
    **dict.fromkeys(("final_qpos", "final_tip", "final_object", "goal", "start_qpos"), _NUMBERS),
    **dict.fromkeys(("mass_scale", "friction_scale", "damping_scale"), _NUMBER),
    "encoder_offset_rad": _NUMBERS,
    "payload_kg": _NUMBER,
    "command_delay_s": _NUMBER,
    "object_start": _NUMBERS,
    "swept": "MAP(VARCHAR, DOUBLE)",
}

RUN_COLUMNS = {name: f"parsed.{name}" for name in _RUN_SHAPE}

# A body that is not JSON gives nulls, so that it can be located and not only stumbled over.
PARSE_RECEIPT = f"try(json_transform(body, '{json.dumps(_RECEIPT_SHAPE)}'))"
PARSE_RUN = f"try(json_transform(body, '{json.dumps(_RUN_SHAPE)}'))"
LEAF_HASH = r"sha256('\x00'::BLOB || encode(body))"
