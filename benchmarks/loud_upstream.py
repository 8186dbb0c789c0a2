"""An MCP server on stdio, with no SDK, whose tools make as much work for the host as they can."""

import json
import sys
import time

SCHEMA = {"type": "object", "properties": {"amount": {"type": "number"}}}
NOTICE = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "x"}}


def call(name: str, amount: float) -> str:
    """The result's JSON, made by repeating text, so that this process leaves the cores to the host."""
    if name == "text":
        return json.dumps({"content": [{"type": "text", "text": "x" * int(amount)}]})
    if name == "rows":
        return '{"content":[],"structuredContent":{"rows":[' + ",".join(['{"n":1}'] * int(amount)) + "]}}"
    until = time.monotonic() + amount
    while time.monotonic() < until:
        sys.stdout.write(f"{json.dumps(NOTICE)}\na stray line\n" * 1000)
    return '{"content":[]}'


def answer(method: str, params: dict) -> str | None:
    if method == "initialize":
        about = {"name": "loud", "version": "1"}
        return json.dumps(
            {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
        )
    if method == "tools/list":
        return json.dumps({"tools": [{"name": n, "inputSchema": SCHEMA} for n in ("text", "rows", "flood")]})
    return call(params["name"], params["arguments"]["amount"]) if method == "tools/call" else None


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = answer(request["method"], request.get("params", {}))
            member = f'"result":{result}' if result else '"error":{"code":-32601,"message":"unknown"}'
            print(f'{{"jsonrpc":"2.0","id":{json.dumps(request["id"])},{member}}}', flush=True)
