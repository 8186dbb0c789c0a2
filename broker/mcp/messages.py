"""What both transports check before the SDK sees a message. It would let NaN and any depth through."""

import json
from contextlib import suppress
from typing import Any

from mcp_types import INVALID_REQUEST, PARSE_ERROR

from broker.domain.decoding import check_depth, parse_json
from broker.domain.errors import BrokerError, Refusal, invalid

_PARSER_DEPTH = 128


class Unreadable(Refusal):
    """Not JSON, as opposed to JSON that is no message."""


def parse_message(body: bytes, nesting_depth: int = _PARSER_DEPTH) -> dict[str, Any]:
    try:
        message = parse_json(body, _PARSER_DEPTH)
    except Refusal as refusal:
        raise Unreadable(refusal.code, refusal.message, refusal.hint) from None
    if isinstance(message, list):
        raise invalid("a JSON-RPC batch is refused, and none of it was run", "send one message at a time")
    if not isinstance(message, dict):
        raise invalid("a JSON-RPC message is an object")
    # `params` stands where the API's body does, so the same arguments pass on both.
    if body.count(b"{") + body.count(b"[") > nesting_depth:
        check_depth(message.get("params"), nesting_depth)
    return message


def error_message(error: BrokerError, body: bytes = b"") -> dict[str, Any]:
    code = PARSE_ERROR if isinstance(error, Unreadable) else INVALID_REQUEST
    details = {"code": code, "message": str(error), "data": {"code": error.code, "hint": error.hint}}
    return {"jsonrpc": "2.0", "id": _request_id(body), "error": details}


def _request_id(body: bytes) -> int | str | None:
    """Read leniently, because a client waits for ever unless the error carries its id."""
    with suppress(ValueError, RecursionError):
        match json.loads(body.decode("utf-8-sig", "replace")):
            case {"id": bool()}:
                pass
            case {"id": int(number), "method": _}:
                return number
            case {"id": str(text), "method": _} if text.isprintable():
                return text
    return None
