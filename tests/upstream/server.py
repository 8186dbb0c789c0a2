"""A scripted MCP server on stdio, with no SDK, so that it starts at once and can break the protocol.

`python server.py FOLDER` reads FOLDER/script.json for each request, and logs calls to FOLDER/calls.jsonl.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
OFFERS = {"tools": {}, "prompts": {}}


def script():
    return json.loads((FOLDER / "script.json").read_text())


def send(message):
    print(json.dumps(message), flush=True)


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def list_tools(params):
    if pages := script().get("pages"):
        return pages[params.get("cursor", "first")]
    tools, size = script()["tools"], script().get("page", 1000)
    start = int(params.get("cursor", 0))
    following = script().get("cursor") or (str(start + size) if start + size < len(tools) else None)
    return {"tools": tools[start : start + size]} | ({"nextCursor": following} if following else {})


def call(request_id, params):
    with (FOLDER / "calls.jsonl").open("a") as calls:
        print(json.dumps(params), file=calls)
    arguments = params.get("arguments", {})
    match arguments.get("do"):
        case "die":
            os._exit(3)
        case "hang":
            time.sleep(60)
        case "sleep":
            time.sleep(arguments["seconds"])
        case "chatter":
            stream = getattr(sys, arguments["on"])
            for _ in range(arguments["lines"] // 1000):
                stream.write((arguments["line"] + "\n") * 1000)
            stream.flush()
        case "rows":
            rows = ",".join(['{"n":1}'] * arguments["rows"] + [json.dumps(os.environ.get("TOKEN"))])
            result = f'{{"content":[],"structuredContent":{{"rows":[{rows}]}}}}'
            return print(f'{{"jsonrpc":"2.0","id":{request_id},"result":{result}}}', flush=True)
        case "return":
            return arguments["result"]
        case "refuse":
            return send(
                {"jsonrpc": "2.0", "id": request_id, "error": {"code": -32602, "message": "no such order"}}
            )
        case "garble":
            return print(f'{{"jsonrpc":"2.0","id":{request_id},"result":{{"content":[NaN]}}}}', flush=True)
        case "flood":
            return text("x" * arguments["bytes"])
        case "announce":
            send({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
        case "tell":
            print("a stray line", json.dumps({"log": "a stray record", "id": request_id}), sep="\n")
            print(f"my token is {os.environ.get('TOKEN')}", file=sys.stderr, flush=True)
            facts = {"env": dict(os.environ), "umask": os.umask(0o022), "pid": os.getpid()}
            return text(json.dumps(facts)) | {"structuredContent": facts, "isError": "fail" in arguments}
    return text(json.dumps(arguments)) | {"structuredContent": arguments}


def main():
    if script().get("stubborn"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        helper = subprocess.Popen(["sleep", "60"])
        (FOLDER / "pids").write_text(f"{os.getpid()} {helper.pid}")
    if script().get("broken"):
        sys.exit(f"cannot log in with {os.environ.get('TOKEN')}")
    while script().get("asleep"):
        time.sleep(0.01)
    for line in sys.stdin:
        request = json.loads(line)
        if "id" not in request or "method" not in request:
            continue
        method, params = request["method"], request.get("params", {})
        if method == "server/discover" and script().get("strict"):
            sys.exit("expected initialize")
        if method == "initialize":
            about = {"name": "scripted", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": OFFERS, "serverInfo": about}
        elif method == "tools/list":
            result = list_tools(params)
        elif method.startswith("prompts/"):
            result = {"prompts": script()["prompts"]} if method == "prompts/list" else {"messages": []}
        elif method == "tools/call":
            result = call(request["id"], params)
        else:
            result = send(
                {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "unknown"}}
            )
        if result is not None:
            send({"result": result, "jsonrpc": "2.0", "id": request["id"]})
    if script().get("stubborn"):
        time.sleep(60)


main()
