"""A tool's description, as MCP lists it."""

from functools import lru_cache
from typing import Any, get_args

from msgspec import json

from broker.domain.operations import Status
from broker.domain.requests import ToolDescription
from broker.domain.tools import BUILTIN_DOMAINS
from broker.mcp.names import mcp_name
from broker.upstream.schema_checks import usable_by_strict_clients

Json = dict[str, Any]

REQUEST_ID = "broker_request_id"

_REQUEST_ID_SCHEMA = {
    "type": "string",
    "description": "Optional. A new UUID or other unique text; a call repeated with it never runs twice.",
}
_OPERATION = {
    "description": "An operation that has not ended yet, or whose `result` is not of the tool's own shape.",
    "properties": {"operation_id": {"type": "string"}, "status": {"enum": list(get_args(Status))}},
    "required": ["operation_id", "status"],
}
_KEPT_AT_ROOT = ("$schema", "$defs", "definitions")


def listed(tool: ToolDescription) -> Json:
    entry = {
        "name": mcp_name(tool.id),
        "title": tool.title or tool.id,
        "description": tool.description,
        "inputSchema": with_request_id(tool.input_schema),
        # Whether it writes is the owner's word, and not the server's.
        "annotations": {**(tool.hints or {}), "readOnlyHint": not tool.writes},
        "execution": {"taskSupport": "optional"},
        "_meta": {"broker/tool": {"id": tool.id, "domain": tool.domain, "band": tool.band}},
    }
    return entry | {"outputSchema": schema} if (schema := output_schema(tool)) else entry


def output_schema(tool: ToolDescription) -> Json | None:
    schema = _structured_schema(tool)
    if not isinstance(schema, dict) or schema.get("type") != "object":
        return None
    return _or_operation(schema) if tool.domain in BUILTIN_DOMAINS else _if_usable(json.encode(schema))


@lru_cache(maxsize=2048)
def _if_usable(encoded: bytes) -> Json | None:
    """One schema that a TypeScript client cannot compile costs it every tool."""
    schema = _or_operation(own := json.decode(encoded))
    return schema if usable_by_strict_clients(own) and usable_by_strict_clients(schema) else None


def with_request_id(schema: Json) -> Json:
    # Clients want an object for each property, and drop every tool when one has `true` or `false`.
    properties = {
        name: value if isinstance(value, dict) else {} if value else {"not": {}}
        for name, value in schema.get("properties", {}).items()
    }
    return {**schema, "type": "object", "properties": {**properties, REQUEST_ID: _REQUEST_ID_SCHEMA}}


def _structured_schema(tool: ToolDescription) -> object:
    """An upstream's tool describes a whole MCP result, of which MCP's output schema covers one member."""
    properties = (tool.output_schema or {}).get("properties", {})
    if tool.domain not in BUILTIN_DOMAINS and properties.get("content", {}).get("type") == "array":
        return properties.get("structuredContent")
    return tool.output_schema


def _or_operation(schema: Json) -> Json:
    """Clients hold every reply to this schema, and a rule can make any call wait."""
    if "$id" in schema:
        return {"type": "object", "anyOf": [schema, _OPERATION]}
    own = _rebased(schema)
    root = {key: own.pop(key) for key in _KEPT_AT_ROOT if key in own}
    return {**root, "type": "object", "anyOf": [own, _OPERATION]}


def _rebased(node: Any) -> Any:
    """With each pointer into the schema following it to its new place."""
    if isinstance(node, list):
        return [_rebased(child) for child in node]
    if not isinstance(node, dict) or isinstance(node.get("$id"), str):
        return node
    moved = {key: _rebased(child) for key, child in node.items()}
    if isinstance(reference := node.get("$ref"), str):
        origin, _, path = reference.partition("/")
        if origin == "#" and path.partition("/")[0] not in _KEPT_AT_ROOT:
            moved["$ref"] = f"#/anyOf/0{reference[1:]}"
    return moved
