"""A short way through /mcp for a well-formed `tools/call`.

The SDK's transport costs more than the gate's whole work on a call. So a call that passes the SDK's own
checks is answered here, by the same handler. Nothing is refused here: all else goes to the SDK.
"""

from dataclasses import dataclass
from typing import Any

from mcp.server.runner import modern_error_data
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER, InboundModernRoute, classify_inbound_request
from mcp_types import DEFAULT_NEGOTIATED_VERSION, PROTOCOL_VERSION_META_KEY, SERVER_INFO_META_KEY, methods
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ValidationError

from broker.mcp.agent import Agent
from broker.mcp.server import USER_CONTEXT_HEADER, USER_CONTEXT_KEY, answer_call

Json = dict[str, Any]


@dataclass(frozen=True)
class PlainCall:
    id: int | str
    name: str
    arguments: Json | None
    user_context: object
    version: str

    async def answer(self, agent: Agent, server_info: Json) -> Json:
        try:
            result = await answer_call(agent, self.name, self.arguments, self.user_context, self.version)
        except Exception as error:
            return {"jsonrpc": "2.0", "id": self.id, "error": modern_error_data(error).model_dump()}
        if self.version in HANDSHAKE_PROTOCOL_VERSIONS:
            result.pop("resultType", None)
        else:
            result.setdefault("_meta", {})[SERVER_INFO_META_KEY] = server_info
        return {"jsonrpc": "2.0", "id": self.id, "result": result}


def plain_call(raw_headers: list[tuple[bytes, bytes]], message: Json) -> PlainCall | None:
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
        if PROTOCOL_VERSION_META_KEY in meta:
            return None
    elif not isinstance(classify_inbound_request(message, headers=headers), InboundModernRoute):
        return None
    try:
        methods.validate_client_request("tools/call", version, params)
    except ValidationError:
        return None
    user_context = headers.get(USER_CONTEXT_HEADER) or meta.get(USER_CONTEXT_KEY)
    return PlainCall(message["id"], params["name"], params.get("arguments"), user_context, version)
