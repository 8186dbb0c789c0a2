"""An upstream for the tests: `python upstream.py NAME`. It uses no SDK, so it starts at once.

The names `test` and `json` give the conformance suite the tools that it asks for, such as `test_simple_text`.
"""

import json
import sys
import time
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
    "input_required_result_elicitation": {"content": [text("nothing is asked")]},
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
HINTS = {"readOnlyHint": True, "destructiveHint": False, "idempotentHint": True}
OUTPUT_SCHEMAS = {
    name: {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    for name, schema in {
        "dated": {"type": "string", "format": "date-time"},
        "dangling": {"$ref": "#/$defs/missing"},
        "remote": {"$ref": "other.json"},
        "loose_pattern": {"type": "string", "pattern": r"^[\w-.]+$"},
        "draft4": {"type": "number", "minimum": 0, "exclusiveMinimum": True},
        "untyped_null": {"nullable": True},
        "old_id": {"id": "a", "type": "string"},
        "tuple": {"type": "array", "prefixItems": [{"type": "string"}], "items": False},
    }.items()
} | {name: {"$id": "urn:same", "type": "object", "required": [name]} for name in ("twin_a", "twin_b")}
TOOLS = {
    "test": {
        **{
            name: takes()
            for name in [
                *RESULTS,
                "search",
                "a.b",
                "a_b",
                "tool_with_progress",
                "streaming_elicitation",
                "logging_tool",
            ]
        },
        "echo": takes(number={"type": "integer"}, path={"type": "string"}),
        "count": takes(key={"type": "string"}) | {"outputSchema": COUNTED},
        "mirror": takes(region={"type": "string", "x-mcp-header": "Region"}),
    },
    "json": {"schema_2020_12_tool": {"inputSchema": CONTACT}, "search": takes(), "die": takes()},
    "odd": {
        # Each of these answers with the JSON in its argument `result`.
        **{name: takes(result={}) | {"outputSchema": schema} for name, schema in OUTPUT_SCHEMAS.items()},
        "free": takes(result={}) | {"title": "Anything", "annotations": HINTS},
        "a_name_that_passes_the_bound_once_a_client_has_prefixed_it": takes(),
    },
}
PROMPTS = {
    "simple_prompt": text("a prompt"),
    "prompt_with_arguments": None,
    "prompt_with_embedded_resource": RESOURCE,
    "prompt_with_image": IMAGE,
    "with a space": text("spaced"),
}
PROMPT_ARGUMENTS = {
    "prompt_with_arguments": ["arg1", "arg2"],
    "prompt_with_embedded_resource": ["resourceUri"],
}
RESOURCES = {
    "test": {"test://static-text": {"text": "some text"}, "test://static-binary": {"blob": IMAGE["data"]}},
    "json": {"json://own": {"text": "{}"}},
    "odd": {},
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


def offered(server, method, params):
    """The result of a method other than those for tools, if there is one."""
    resources = RESOURCES[server] | {"both://same": {"text": server}}
    match method, params:
        case "resources/list", _:
            at = int(params.get("cursor", 0))
            page = {
                "resources": [
                    {"uri": uri, "name": uri, "description": uri} for uri in [*resources][at : at + 1]
                ]
            }
            return page | ({"nextCursor": str(at + 1)} if at + 1 < len(resources) else {})
        case "resources/templates/list", _:
            return {"resourceTemplates": [{"uriTemplate": server + "://template/{id}/data", "name": "data"}]}
        case "resources/read", {"uri": uri} if (
            uri in resources or "://template/" in uri or uri[:5].lower() == "file:"
        ):
            return {
                "contents": [
                    {"uri": uri, "mimeType": "text/plain", **resources.get(uri, {"text": f"{server} {uri}"})}
                ]
            }
        case "prompts/list", _:
            takes = {name: [{"name": a} for a in PROMPT_ARGUMENTS.get(name, ())] for name in PROMPTS}
            return {
                "prompts": [{"name": name, "description": name, "arguments": takes[name]} for name in PROMPTS]
            }
        case "prompts/get", {"name": name}:
            return {
                "messages": [
                    {"role": "user", "content": PROMPTS[name] or text(json.dumps(params["arguments"]))}
                ]
            }
        case "completion/complete", {"argument": {"value": value}} if server == "test":
            return {"completion": {"values": [f"{value}is"]}}
    return None


def answer(server, method, params):
    if method == "initialize":
        about, offers = {"name": server, "version": "1"}, {"tools": {}, "prompts": {}, "resources": {}}
        return {"result": {"protocolVersion": "2025-11-25", "capabilities": offers, "serverInfo": about}}
    if method == "tools/list":
        tools = [{"name": name, "description": f"The {name} tool.", **t} for name, t in TOOLS[server].items()]
        return {"result": {"tools": tools}}
    if method == "tools/call":
        if params["name"] == "tool_with_progress":
            for done in (0, 50, 100):
                told = {"progressToken": params["_meta"]["progressToken"], "progress": done, "total": 100}
                send({"method": "notifications/progress", "params": told | {"message": "the server's words"}})
                time.sleep(0.25 if done < 100 else 0)
        if params["name"] == "logging_tool":
            send({"method": "notifications/message", "params": {"level": "info", "data": "not passed on"}})
        if raw := params.get("arguments", {}).get("result"):
            return {"result": json.loads(raw)}
        return {"result": call(server, params["name"], params.get("arguments", {}))}
    if (result := {} if method == "ping" else offered(server, method, params)) is not None:
        return {"result": result}
    return {"error": {"code": -32002 if method == "resources/read" else -32601, "message": "there is none"}}


def send(message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            send({"id": request["id"], **answer(sys.argv[1], request["method"], request.get("params", {}))})
