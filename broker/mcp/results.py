"""Operations and refusals, as MCP tool results.

A model may be shown the text alone, so the text holds all that it needs. Programs get the same in
`structuredContent`, except on an error. Clients hold it to the tool's output schema.
"""

import re
from typing import Any

import msgspec
from mcp_types import SERVER_INFO_META_KEY, methods
from pydantic import ValidationError

from broker.domain.errors import BrokerError, Refusal
from broker.domain.operations import Operation
from broker.domain.tools import BUILTIN_DOMAINS
from broker.domain.transport import TRANSPORT
from broker.mcp.agent import ANSWER_WITHIN_S
from broker.mcp.backend import Portable
from broker.upstream.schema_checks import fits

Json = dict[str, Any]

OPERATION_KEY = "broker/operation"

_COMPLETE = {"resultType": "complete"}
_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]*+={0,2}\s*", re.ASCII)
_DATE = {"type": "string", "format": "date-time"}
_FOLLOW = "follow it with broker_inspect, giving this operation_id and wait_seconds {wait_s:g}"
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
    return _result([_text({"error": counted(error)})], isError=True)


def counted(error: BrokerError) -> Json:
    """MCP answers a refusal inside a reply that HTTP takes for a success, so it is counted here."""
    if isinstance(error, Refusal):
        TRANSPORT.get().refused(error)
    return problem(error)


def problem(error: BrokerError) -> Json:
    return {"code": error.code, "message": error.message, "hint": error.hint or "correct it and call again"}


def outcome(
    operation: Operation, protocol_version: str, schema: Json | None = None, wait_s: float = ANSWER_WITHIN_S
) -> Json:
    """The answer to a call: the tool's own result if it succeeded, and else the operation."""
    whole = _as_mcp(operation, protocol_version)
    if operation.status == "succeeded" and operation.error is None:
        value = operation.result
        result = whole or answer(value if isinstance(value, dict) else {"result": value})
    elif not operation.finished:
        result = answer(described(operation, wait_s, whole))
    else:
        result = whole or _result([])
        result |= {
            "content": [*result["content"], _text(described(operation, wait_s, whole))],
            "isError": True,
        }
    if schema and ("structuredContent" in result or not result.get("isError")):
        structured = result.get("structuredContent")
        # Clients throw away a reply that misses the listed schema, and with it the operation's id.
        if not fits(schema, plain_json(structured) if isinstance(operation.result, Portable) else structured):
            content = result["content"] or [_text(structured)]
            result |= {"content": content, "structuredContent": described(operation, wait_s)}
    return stamped(result, operation)


def report(operation: Operation, protocol_version: str, wait_s: float, *, to_cancel: bool = False) -> Json:
    """The answer to broker_inspect and broker_cancel: the operation, and then an upstream's content."""
    whole = _as_mcp(operation, protocol_version)
    told = described(operation, wait_s, whole)
    content = [_text(told)]
    if whole:
        content += whole["content"] or [_text(whole.get("structuredContent"))]
    failed = operation.error is not None and not (to_cancel and operation.status == "cancelled")
    structured = told | {"result": operation.result}
    return stamped(_result(content, structuredContent=structured, isError=failed), operation)


def described(operation: Operation, wait_s: float, shown_apart: Json | None = None) -> Json:
    """`wait_s` is how long this client's broker_inspect can wait."""
    told: Json = msgspec.to_builtins(msgspec.structs.replace(operation, result=None))
    if shown_apart:
        del told["result"]
    else:
        told["result"] = operation.result
    if operation.error and not operation.error.hint:
        told["error"]["hint"] = _NEXT_STEPS[operation.status]
    if not operation.finished:
        told["next_step"] = _NEXT_STEPS[operation.status].format(wait_s=wait_s)
    return told


def plain_json(value: Any) -> Any:
    """The SDK cannot encode `Portable`."""
    return msgspec.json.decode(msgspec.json.encode(value))


def carried(block: Json, protocol_version: str) -> Json:
    """A block of content, or its JSON as text if a strict client of this revision would refuse it."""
    encoded = block.get("resource", {}).get("blob") or block.get("data", "")
    if protocol_version < _SINCE.get(block["type"], "") or not _BASE64.fullmatch(encoded):
        return _text(block)
    return without_bad_dates(block)


def without_bad_dates(entry: Json) -> Json:
    """Python servers write `lastModified` with no time zone, which TypeScript clients refuse."""
    hints = entry.get("annotations") or {}
    if "lastModified" not in hints or fits(_DATE, hints["lastModified"]):
        return entry
    return entry | {"annotations": {key: hints[key] for key in hints if key != "lastModified"}}


def _as_mcp(operation: Operation, protocol_version: str) -> Json | None:
    """An upstream's result, if this client's revision of the protocol can carry it."""
    value = operation.result
    if isinstance(value, Portable):
        return value | _COMPLETE
    if operation.tool.partition(".")[0] in BUILTIN_DOMAINS or not isinstance(value, dict):
        return None
    if not isinstance(value.get("content"), list):
        return None
    try:
        whole = methods.serialize_server_result("tools/call", protocol_version, value | _COMPLETE)
    except ValidationError:
        return None
    if "content" not in whole:  # It passed only as another kind of result.
        return None
    return whole | {"content": [carried(block, protocol_version) for block in whole["content"]]}


def stamped(result: Json, operation: Operation) -> Json:
    meta = dict(result.get("_meta") or {})
    meta.pop(SERVER_INFO_META_KEY, None)  # An upstream's would stand in for ours.
    meta[OPERATION_KEY] = msgspec.to_builtins(msgspec.structs.replace(operation, result=None))
    del meta[OPERATION_KEY]["result"]
    return {**result, "_meta": meta}


def _result(content: list[Json], **members: object) -> Json:
    return {**_COMPLETE, "content": content, "isError": False, **members}


def _text(value: object) -> Json:
    return {"type": "text", "text": msgspec.json.encode(value).decode()}
