"""A tool's description, as MCP lists it."""

from typing import Any

from broker.domain.operations import TRANSITIONS
from broker.domain.requests import ToolDescription
from broker.domain.tools import BUILTIN_DOMAINS
from broker.mcp.names import mcp_name

Json = dict[str, Any]

REQUEST_ID = "broker_request_id"

_REQUEST_ID_SCHEMA = {
    "type": "string",
    "description": "Optional. A new UUID or other unique text; a call repeated with it never runs twice.",
}
_UNFINISHED = {
    "description": "An operation that has not ended yet. broker_inspect gives its result.",
    "properties": {"operation_id": {"type": "string"}, "status": {"enum": [s for s in TRANSITIONS if s]}},
    "required": ["operation_id", "status"],
}
_KEPT_AT_ROOT = ("$schema", "$defs", "definitions")


def listed(tool: ToolDescription) -> Json:
    entry = {
        "name": mcp_name(tool.id),
        "title": tool.id,
        "description": tool.description,
        "inputSchema": with_request_id(tool.input_schema),
        "annotations": {"readOnlyHint": not tool.writes},
        "_meta": {"broker/tool": {"id": tool.id, "domain": tool.domain, "band": tool.band}},
    }
    schema = _structured_schema(tool)
    if isinstance(schema, dict) and schema.get("type") == "object":
        entry["outputSchema"] = _or_unfinished(schema)
    return entry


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


def _or_unfinished(schema: Json) -> Json:
    """Clients hold every reply but an error to this schema, and a rule can make any call wait."""
    if "$id" in schema:
        return {"type": "object", "anyOf": [schema, _UNFINISHED]}
    own = _rebased(schema)
    root = {key: own.pop(key) for key in _KEPT_AT_ROOT if key in own}
    return {**root, "type": "object", "anyOf": [own, _UNFINISHED]}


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
