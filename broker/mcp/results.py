"""Operations and refusals, as MCP tool results.

A model may be shown the text alone, so the text holds all that it needs. Programs get the same in
`structuredContent`, except on an error, where some clients would hold it to the tool's output schema.
"""

from typing import Any

import msgspec
from mcp_types import SERVER_INFO_META_KEY, methods
from pydantic import ValidationError

from broker.domain.errors import BrokerError
from broker.domain.operations import Operation
from broker.domain.tools import BUILTIN_DOMAINS
from broker.mcp.agent import ANSWER_WITHIN_S
from broker.mcp.backend import Bulky

Json = dict[str, Any]

OPERATION_KEY = "broker/operation"

_COMPLETE = {"resultType": "complete"}
_FOLLOW = f"follow it with broker_inspect, giving this operation_id and wait_seconds {ANSWER_WITHIN_S:g}"
_NEXT_STEPS = {
    "pending_approval": f"nothing has been done yet. Tell your user that it needs approval, and {_FOLLOW}."
    " Do not send it again",
    "running": f"it has not ended yet: {_FOLLOW}. Do not send it again",
    "cancelling": f"it has not stopped yet: {_FOLLOW}",
    "cancelled": "make a new call only if it is still wanted",
    "failed": "correct the cause, then make a new call",
    "unknown": "check its effect before you ask for it anew",
    "denied": "do not send the same call again; tell your user",
    "succeeded": "the call was carried out, so do not send it again",
}


def answer(value: object) -> Json:
    structured = msgspec.to_builtins(value)
    return _result([_text(structured)], structuredContent=structured)


def refused(error: BrokerError) -> Json:
    return _result([_text({"error": problem(error)})], isError=True)


def problem(error: BrokerError) -> Json:
    return {"code": error.code, "message": error.message, "hint": error.hint or "correct it and call again"}


def outcome(operation: Operation, protocol_version: str) -> Json:
    """The answer to a call: the tool's own result if it succeeded, and else the operation."""
    whole = _as_mcp(operation, protocol_version)
    if operation.status == "succeeded" and operation.error is None:
        value = operation.result
        result = whole or answer(value if isinstance(value, dict) else {"result": value})
    elif not operation.finished:
        result = answer(_described(operation, whole))
    else:
        result = whole or _result([])
        result |= {"content": [*result["content"], _text(_described(operation, whole))], "isError": True}
    return _stamped(result, operation)


def report(operation: Operation, protocol_version: str, *, to_cancel: bool = False) -> Json:
    """The answer to broker_inspect and broker_cancel: the operation, and then an upstream's content."""
    whole = _as_mcp(operation, protocol_version)
    described = _described(operation, whole)
    content = [_text(described)]
    if whole:
        content += whole["content"] or [_text(whole.get("structuredContent"))]
    failed = operation.error is not None and not (to_cancel and operation.status == "cancelled")
    structured = described | {"result": operation.result}
    return _stamped(_result(content, structuredContent=structured, isError=failed), operation)


def _described(operation: Operation, shown_apart: Json | None) -> Json:
    described: Json = msgspec.to_builtins(msgspec.structs.replace(operation, result=None))
    if shown_apart:
        del described["result"]
    else:
        described["result"] = operation.result
    if operation.error and not operation.error.hint:
        described["error"]["hint"] = _NEXT_STEPS[operation.status]
    if not operation.finished:
        described["next_step"] = _NEXT_STEPS[operation.status]
    return described


def _as_mcp(operation: Operation, protocol_version: str) -> Json | None:
    """An upstream's result, if this client's revision of the protocol can carry it as it is."""
    value = operation.result
    if isinstance(value, Bulky):
        return value | _COMPLETE
    if operation.tool.partition(".")[0] in BUILTIN_DOMAINS or not isinstance(value, dict):
        return None
    if not isinstance(value.get("content"), list):
        return None
    try:
        whole = methods.serialize_server_result("tools/call", protocol_version, value | _COMPLETE)
    except ValidationError:
        return None
    return whole if "content" in whole else None  # Else it passed only as another kind of result.


def _stamped(result: Json, operation: Operation) -> Json:
    meta = dict(result.get("_meta") or {})
    meta.pop(SERVER_INFO_META_KEY, None)  # An upstream's would stand in for ours.
    meta[OPERATION_KEY] = msgspec.to_builtins(msgspec.structs.replace(operation, result=None))
    del meta[OPERATION_KEY]["result"]
    return {**result, "_meta": meta}


def _result(content: list[Json], **members: object) -> Json:
    return {**_COMPLETE, "content": content, "isError": False, **members}


def _text(value: object) -> Json:
    return {"type": "text", "text": msgspec.json.encode(value).decode()}
