"""A short way through /mcp for a well-formed `tools/call`.

The SDK's transport costs more than the gate's whole work on a call. So a call that passes the SDK's own
checks is answered here, by the same handler. Nothing is refused here: all else goes to the SDK.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mcp.server.runner import modern_error_data
from mcp.shared.inbound import (
    MCP_PROTOCOL_VERSION_HEADER,
    InboundModernRoute,
    classify_inbound_request,
    validate_mcp_param_headers,
)
from mcp_types import DEFAULT_NEGOTIATED_VERSION, PROTOCOL_VERSION_META_KEY, SERVER_INFO_META_KEY, methods
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from msgspec import json
from pydantic import ValidationError

from broker.api.exchange import Reply
from broker.mcp.agent import Agent
from broker.mcp.asking import USER_CONTEXT_HEADER, Asking
from broker.mcp.server import answer_call

Json = dict[str, Any]
Send = Callable[[Json], Awaitable[None]]


_EVENTS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class PlainCall:
    id: int | str
    params: Json
    headers: dict[str, str]
    version: str
    streaming: bool = False

    async def answer(self, agent: Agent, server_info: Json, send: Send) -> Reply | None:
        """The reply becomes a stream of events only once there is progress to tell."""
        meta = self.params.get("_meta", {})
        hears = "progressToken" in meta and "text/event-stream" in self.headers["accept"]
        notify = partial(self._progress, send, meta["progressToken"]) if hears else None
        asking = Asking(agent, self.version, meta, self.headers.get(USER_CONTEXT_HEADER), notify)
        try:
            result = await answer_call(asking, self.params["name"], self.params.get("arguments"))
        except Exception as error:
            reply = {"jsonrpc": "2.0", "id": self.id, "error": modern_error_data(error).model_dump()}
        else:
            if self.version in HANDSHAKE_PROTOCOL_VERSIONS:
                result.pop("resultType", None)
            else:
                result.setdefault("_meta", {})[SERVER_INFO_META_KEY] = server_info
            reply = {"jsonrpc": "2.0", "id": self.id, "result": result}
        if not self.streaming:
            return 200, json.encode(reply)
        await send(_event(reply))
        return None

    async def _progress(
        self, send: Send, token: object, progress: float, total: float | None, message: str | None
    ) -> None:
        if not self.streaming:
            self.streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
        given = {"progressToken": token, "progress": progress, "total": total, "message": message}
        params = {key: value for key, value in given.items() if value is not None}
        await send(
            _event({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})
            | {"more_body": True}
        )


def _event(message: Json) -> Json:
    # A large result keeps its server's own line breaks between values, which would end the event.
    data = json.encode(message).translate(None, b"\r\n")
    return {"type": "http.response.body", "body": b"event: message\ndata: %s\n\n" % data}


def plain_call(
    raw_headers: list[tuple[bytes, bytes]], message: Json, mirroring: Callable[[str], Json | None]
) -> PlainCall | None:
    """`mirroring` gives the schema of a tool whose arguments must agree with headers."""
    if message.get("method") != "tools/call" or message.get("jsonrpc") != "2.0":
        return None
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in raw_headers}
    params = message.get("params")
    if not (
        type(message.get("id")) in (int, str)
        and isinstance(params, dict)
        and isinstance(meta := params.get("_meta", {}), dict)
        and len(headers) == len(raw_headers)
        and headers.get("content-type") == "application/json"
        and "application/json" in headers.get("accept", "").replace(" ", "").split(",")
    ):
        return None
    version = headers.get(MCP_PROTOCOL_VERSION_HEADER, DEFAULT_NEGOTIATED_VERSION)
    if version in HANDSHAKE_PROTOCOL_VERSIONS:
        if PROTOCOL_VERSION_META_KEY in meta or "task" in params:
            return None
    elif not isinstance(classify_inbound_request(message, headers=headers), InboundModernRoute):
        return None
    try:
        methods.validate_client_request("tools/call", version, params)
    except ValidationError:
        return None
    schema = mirroring(params["name"]) if version not in HANDSHAKE_PROTOCOL_VERSIONS else None
    if schema and validate_mcp_param_headers(schema, params.get("arguments") or {}, headers):
        return None
    return PlainCall(message["id"], params, headers, version)
