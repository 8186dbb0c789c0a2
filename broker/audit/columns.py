"""How each column follows from a row's line. Archiving fills them by these, and verifying checks them."""

import json
from typing import Any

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

_IS_REMNANT = """starts_with(line, '{"erased":"')"""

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
    "body_bytes": "strlen(line)",
    "body": f"CASE WHEN NOT {_IS_REMNANT} THEN line END",
    "remnant": f"CASE WHEN {_IS_REMNANT} THEN line END",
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
"""Expressions over `line` and `parsed`, which is `PARSE_RECEIPT`."""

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
    "tracking_error_rad": _NUMBERS,
}

RUN_COLUMNS = {name: f"parsed.{name}" for name in _RUN_SHAPE} | {"body": "line"}

# A body that is not JSON gives nulls, so that it can be located and not only stumbled over.
PARSE_RECEIPT = f"try(json_transform(line, '{json.dumps(_RECEIPT_SHAPE)}'))"
PARSE_RUN = f"try(json_transform(line, '{json.dumps(_RUN_SHAPE)}'))"
LEAF_HASH = rf"CASE WHEN {_IS_REMNANT} THEN line[12:75] ELSE sha256('\x00'::BLOB || encode(line)) END"

# Erasures are signed with a digest of their remnants, so this can never change for receipts that exist.
# None keeps a field as it is. Text stands in for a field that a `Receipt` cannot be without.
_STAYS: dict[str, Any] = {
    **dict.fromkeys(("version", "seq", "recorded_at", "kind", "client_id", "grant_id", "operation_id")),
    **dict.fromkeys(("tool", "decision", "rules", "status", "transmitted_bytes", "policy_digest")),
    **dict.fromkeys(("release", "shadow", "charges")),
    "error": {"code": None, "message": '""'},
    "detail": {
        **dict.fromkeys(("event", "extended", "client", "grant", "revoked_grants", "erasure")),
        **dict.fromkeys(("configuration", "models")),
        "evidence": {
            **dict.fromkeys(("record_id", "experiment_id", "revision_id", "digest", "runs")),
            **dict.fromkeys(("job", "summary"), "{}"),
        },
    },
}


def _members(stays: dict[str, Any], path: str, paths: list[str]) -> str:
    """An expression for an object's members, over `found`, which has the body's value at each of `paths`."""
    members = []
    for name, inner in stays.items():
        paths.append(f"{path}.{name}")
        value = f"found[{len(paths)}]::VARCHAR"
        if inner:
            kept = (
                f"'{inner}'"
                if isinstance(inner, str)
                else f"'{{' || {_members(inner, paths[-1], paths)} || '}}'"
            )
            value = f"CASE WHEN {value} IS NOT NULL THEN {kept} END"
        members.append(f"""'"{name}":' || {value}""")
    return f"concat_ws(',', {', '.join(members)})"


def _remnant() -> str:
    paths: list[str] = []
    whole = f"""'{{"erased":"' || leaf_hash || '",' || {_members(_STAYS, "$", paths)} || '}}'"""
    # The lambda names the values, so that the body is parsed once.
    parsed = f"list_transform([json_extract(body, {paths})], lambda found: {whole})[1]"
    return f"CASE WHEN json_valid(body) THEN {parsed} END"


REMNANT = _remnant()
"""Over the columns `body` and `leaf_hash`. Null where there is no body."""
