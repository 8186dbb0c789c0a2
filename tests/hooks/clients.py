"""Real coding agents, with a scratch home and a made-up key, and a scripted model on loopback for them."""

import json
import os
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PACKAGES = REPOSITORY / ".tools/clients/node_modules"


def _program(pattern):
    found = next(PACKAGES.glob(pattern), None)
    if found is None and os.environ.get("CI") != "true":
        pytest.skip("the coding agents are missing: run tests/hooks/install-clients.sh")
    return found


class _Model(BaseHTTPRequestHandler):
    """Makes the script's calls one after another. A function in the script runs before the next call."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        client, call, number = self.server.client, None, 0
        if request.get("tools"):  # Other requests are the client's own, such as for a title.
            self.server.seen = client.results(request)
            number, script = len(self.server.seen), self.server.script
            while number < len(script) and callable(script[number]):
                script.pop(number)()
            call = script[number] if number < len(script) else None
        events = client.events(f"call_{number}", call)
        body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode()
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def _model(client, script):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as server:
        server.client, server.script, server.seen = client, list(script), []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


def converse(client, script, home, project):
    """Runs the client for one turn. Returns the text that the model was shown for each of its calls."""
    with _model(client, script) as model, (home / "client.log").open("w+") as log:
        command, settings = client.command(f"http://127.0.0.1:{model.server_port}", home, project)
        env = {"HOME": str(home), "TMPDIR": str(home), "PATH": "/usr/bin:/bin", **settings}
        env["PYTHONPATH"] = str(REPOSITORY)
        process = subprocess.Popen(
            command, cwd=project, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )
        try:
            status = process.wait(150)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        assert status == 0, log.read()
        return [each if isinstance(each, str) else json.dumps(each) for each in model.seen]


class ClaudeCode:
    name = "claude-code"
    program = partial(_program, "@anthropic-ai/claude-code-*/claude")

    @staticmethod
    def shell(line):
        return "Bash", {"command": line}

    @staticmethod
    def command(url, home, project):
        program = ClaudeCode.program()
        allowed = "Bash,Read,Edit(./new.txt),Grep,Glob,mcp__my-coder"
        return [program, "--print", "Begin.", "--permission-mode", "default", "--allowedTools", allowed], {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "made-up",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
        }

    @staticmethod
    def results(request):
        blocks = (b for m in request["messages"] if isinstance(m["content"], list) for b in m["content"])
        return [block["content"] for block in blocks if block["type"] == "tool_result"]

    @staticmethod
    def events(call_id, call):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."}
        if call:
            block = {"type": "tool_use", "id": call_id, "name": call[0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"m_{call_id}", "role": "assistant", "model": "scripted", "content": []}
        return [
            {"type": "message_start", "message": message | {"type": "message", "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {
                "type": "message_delta",
                "delta": {"stop_reason": "tool_use" if call else "end_turn"},
                "usage": usage,
            },
            {"type": "message_stop"},
        ]


class Codex:
    name = "codex"
    program = partial(_program, "@openai/codex-*/vendor/*/bin/codex")

    @staticmethod
    def shell(line):
        return "exec_command", {"cmd": line, "login": False}

    @staticmethod
    def command(url, home, project):
        program = Codex.program()
        (home / ".codex").mkdir(exist_ok=True)
        (home / ".codex/config.toml").write_text(f"""
            model = "gpt-5.5"
            model_provider = "scripted"
            check_for_update_on_startup = false
            analytics.enabled = false
            features = {{ plugins = false, apps = false }}
            model_providers.scripted = {{ name = "scripted", base_url = "{url}/v1", env_key = "KEY" }}
            projects."{project}".trust_level = "trusted"
        """)
        # The flag stands for the user's review in `/hooks`.
        flags = ["--dangerously-bypass-hook-trust", "--sandbox", "workspace-write", "--skip-git-repo-check"]
        return [program, "exec", *flags, "Begin."], {"KEY": "made-up"}

    @staticmethod
    def results(request):
        return [item["output"] for item in request["input"] if item.get("type", "").endswith("call_output")]

    @staticmethod
    def events(call_id, call):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
        if call and isinstance(call[1], str):
            item = {"type": "custom_tool_call", "call_id": call_id, "name": call[0], "input": call[1]}
        elif call:
            namespace, _, name = call[0].rpartition("/")
            item = {
                "type": "function_call",
                "call_id": call_id,
                "name": name,
                "arguments": json.dumps(call[1]),
            }
            item |= {"namespace": namespace} if namespace else {}
        return [
            {"type": "response.created", "response": {"id": f"r_{call_id}"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": f"r_{call_id}"}},
        ]
