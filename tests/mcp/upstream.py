"""An upstream for the tests: `python upstream.py NAME`. It uses no SDK, so it starts at once.

The names `test` and `json` give the conformance suite the tools that it asks for, such as `test_simple_text`.
"""

import json
import sys
from collections import Counter

IMAGE = {"type": "image", "data": "iVBORw0KGgo=", "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}
RESOURCE = {
    "type": "resource",
    "resource": {"uri": "test://note", "mimeType": "text/plain", "text": "a note"},
}


def text(words):
    return {"type": "text", "text": words}


def takes(**properties):
    return {"inputSchema": {"type": "object", "properties": properties}}


RESULTS = {
    "simple_text": {"content": [text("some text")]},
    "image_content": {"content": [IMAGE]},
    "audio_content": {"content": [AUDIO]},
    "embedded_resource": {"content": [RESOURCE]},
    "multiple_content_types": {"content": [text("three kinds"), IMAGE, RESOURCE]},
    "error_handling": {"content": [text("no such row: `7`\nsecond line"), IMAGE], "isError": True},
    "only_structured": {"content": [], "structuredContent": {"rows": [1, None], "next": None}},
}
COUNTED = {
    "type": "object",
    "properties": {"count": {"$ref": "#/$defs/count"}, "again": {"$ref": "#/properties/count"}},
    "required": ["count", "again"],
    "additionalProperties": False,
    "$defs": {"count": {"type": "integer"}},
}
CONTACT = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "place", "type": "object", "properties": {"city": {"type": "string"}}}},
    "properties": {"address": {"$ref": "#/$defs/address"}, "phone": {"type": "string"}, "email": {}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
    "if": {"required": ["address"]},
    "then": {"required": ["phone"]},
    "else": {"required": ["email"]},
    "additionalProperties": False,
}
TOOLS = {
    "test": {
        **{name: takes() for name in [*RESULTS, "search", "a.b", "a_b"]},
        "echo": takes(number={"type": "integer"}, path={"type": "string"}),
        "count": takes(key={"type": "string"}) | {"outputSchema": COUNTED},
        "mirror": takes(region={"type": "string", "x-mcp-header": "Region"}),
    },
    "json": {"schema_2020_12_tool": {"inputSchema": CONTACT}, "search": takes(), "die": takes()},
}

counts = Counter()


def call(server, name, arguments):
    if name == "die":
        sys.exit(1)
    if name == "echo":
        return {"content": [text(json.dumps(arguments))], "structuredContent": arguments}
    if name == "count":
        counts[key := arguments["key"]] += 1
        return {"content": [], "structuredContent": {"count": counts[key], "again": counts[key]}}
    return RESULTS.get(name) or {"content": [text(f"{server} {name}")]}


def answer(server, method, params):
    if method == "initialize":
        about = {"name": server, "version": "1"}
        return {
            "result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about}
        }
    if method == "tools/list":
        tools = [{"name": name, "description": f"The {name} tool.", **t} for name, t in TOOLS[server].items()]
        return {"result": {"tools": tools}}
    if method == "tools/call":
        return {"result": call(server, params["name"], params.get("arguments", {}))}
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "no such method"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(sys.argv[1], request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
