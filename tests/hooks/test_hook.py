"""`broker hook` against a real host."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from broker.hooks.events import Event
from broker.hooks.process import MAX_EVENT_BYTES
from tests.harness import eventually, run_cli
from tests.hooks.conftest import CARD, TOKEN, Session

RAN = {"stdout": "", "stderr": "", "interrupted": False}


def passed(done):
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def blocked(done, *reasons):
    assert (done.returncode, done.stdout) == (2, ""), done.stderr
    assert [reason for reason in reasons if reason not in done.stderr] == [], done.stderr


def replacement(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["hookSpecificOutput"]["updatedToolOutput"]


def waiting_item(session):
    def mine():
        return [
            item for item in session.host.owner.inbox().items if item.client_id == session.agent.client_id
        ]

    return eventually(mine)[0]


def resolve(session, decision):
    item = waiting_item(session)
    session.host.act("resolve", client_id=item.client_id, operation_id=item.operation_id, decision=decision)


def test_paths_are_resolved_on_the_agents_machine(session):
    project = session.host.project
    (project / "deep/er").mkdir(parents=True)
    (project / "settings").symlink_to(".env")
    (project / "short").symlink_to("deep/er")
    (project / ".env.prod").symlink_to("key.txt")
    for path in ("settings", "short/../../settings", "short/../settings", ".env.prod"):
        blocked(session.before("Read", {"file_path": path}), "[no-credentials]", "hint: ask your user")
    blocked(session.shell("cat ../settings", cwd=str(project / "deep")), "no-credentials")
    blocked(session.before("Grep", {"pattern": "PASS", "glob": "**/.env"}), "no-credentials")
    blocked(session.before("Grep", {"pattern": "PASS", "path": " .env"}), "no-credentials")


def test_a_look_up_that_gives_up_is_not_taken_for_no_files(session):
    blocked(session.shell("cat /proc/self/cwd/.env", "--wait", "0"), "unreadable-command")


@pytest.mark.parametrize(
    ("tool", "given", "expected"),
    [
        ("Edit", {"file_path": "a", "new_string": ""}, ("write", {"paths": ["/p/a"], "content": ""})),
        ("NotebookEdit", {"notebook_path": "/b"}, ("write", {"paths": ["/b"], "content": None})),
        ("Glob", {"pattern": "/keys/*"}, ("read", {"paths": ["/p", "/keys/*"]})),
        ("view_image", {"path": "a.png"}, ("read", {"paths": ["/p/a.png"]})),
        ("WebFetch", {"url": "https://a.test/"}, ("fetch", {"url": "https://a.test/"})),
        ("Monitor", {"ws": {"url": "wss://a.test/"}}, ("fetch", {"url": "wss://a.test/"})),
        ("Monitor", {"command": "ls"}, ("shell", {"command": "ls", "cwd": "/p", "files": []})),
        (
            "PowerShell",
            {"command": "ls"},
            ("shell", {"command": "ls", "cwd": "/p", "files": [], "files_complete": False}),
        ),
        ("Agent", {"prompt": "Go"}, ("other", {"name": "Agent", "arguments": {"prompt": "Go"}})),
    ],
)
def test_each_tool_stands_for_a_call(tool, given, expected):
    assert event("PreToolUse", tool_name=tool, tool_input=given).call() == expected


def event(name, client="claude-code", **fields):
    return Event({"hook_event_name": name, "session_id": "s", "cwd": "/p", **fields}, client)


def test_a_patch_names_every_file_that_it_touches():
    lines = [
        "*** Update File: a b\r",
        "*** Move to: ../c",
        "+*** Add File: text",
        "\u00a0 *** Delete File: d ",
    ]
    _, arguments = event(
        "PreToolUse", tool_name="apply_patch", tool_input={"command": "\n".join(lines)}
    ).call()
    assert arguments["paths"] == ["/p/a b", "/c", "/p/d"]


@pytest.mark.parametrize(
    ("response", "outcome"),
    [
        (RAN, "succeeded"),
        (RAN | {"backgroundTaskId": "b1"}, "unknown"),
        (RAN | {"interrupted": True}, "unknown"),
        (RAN | {"returnCodeInterpretation": "No matches found"}, "failed"),
        ("3 passed", "unknown"),
    ],
)
def test_only_a_known_exit_code_of_zero_is_a_success(response, outcome):
    assert event("PostToolUse", tool_name="Bash", tool_response=response).outcome() == outcome


@pytest.mark.parametrize(
    ("client", "tool", "named", "is_own"),
    [
        ("claude-code", "mcp__my-coder__files_read", "my-coder", True),
        ("claude-code", "mcp__my-coder__x__run", "my-coder__x", False),
        ("claude-code", "mcp__my-coder__run", "my-coder ", False),
        ("claude-code", "mcp__my_coder__run", None, False),
        ("codex", "mcp__my_coder__files_read", None, True),
        ("codex", "mcp__my_coder__x__run", None, False),
        ("codex", "mcp__my_coder___run", None, False),
        ("codex", "mcp__my_coder2__run", None, False),
    ],
)
def test_only_the_brokers_own_server_is_passed_over(client, tool, named, is_own):
    fields = {"mcp_server": {"name": named}} if named else {}
    assert event("PreToolUse", client, tool_name=tool, **fields).is_of_server("my-coder") == is_own


def test_an_approval_that_comes_late_serves_the_same_call_once(session):
    gave_up = session.shell("npm publish", "--wait", "0")
    blocked(gave_up, f"broker approve {waiting_item(session).operation_id}", "same call again")
    resolve(session, "approve")
    passed(session.send("Stop"))
    passed(session.shell("npm publish"))
    passed(session.after(RAN))
    blocked(session.shell("npm publish", "--wait", "0"), "waits for approval")
    assert session.statuses() == ["succeeded", "pending_approval"]


def test_a_persons_denial_reaches_the_hook_that_waits(session):
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(session.shell, "npm publish")
        resolve(session, "deny")
        blocked(waiting.result(), "the owner denied this call")


def test_a_signal_blocks_and_the_hook_imports_nothing_heavy(session):
    use = {"tool_name": "Bash", "tool_input": {"command": "npm publish"}, "tool_use_id": "1"}
    flags = ["--root", session.host.root, "--credential", session.agent.credential]
    command = [sys.executable, "-X", "importtime", "-m", "broker", "hook", *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdin.write(json.dumps(session.fields | use | {"hook_event_name": "PreToolUse"}))
        process.stdin.close()
        waiting_item(session)
        process.send_signal(signal.SIGTERM)
        said = process.stderr.read()
    assert (process.returncode, said.splitlines()[-1]) == (2, "broker: the hook was stopped by SIGTERM")
    assert {"click", "msgspec", "httpx2", "dataclasses", "ssl"} & set(said.split()) == {"ssl"}


def test_the_end_of_a_turn_ends_its_own_unreported_calls(session):
    other = Session(session.host, session.agent)
    passed(session.shell("ls"))
    passed(session.shell("ls", agent_id="helper"))
    passed(other.shell("ls"))
    passed(session.send("Stop"))
    assert session.statuses() == ["unknown", "running", "running"]
    passed(session.send("SessionEnd"))
    assert session.statuses() == ["unknown", "unknown", "running"]


def test_a_result_is_replaced_only_where_it_must_be(session):
    session.shell("ls")
    passed(session.after(RAN | {"stdout": "half a character: \ud83d"}))
    session.shell("ls")
    assert replacement(session.after(RAN | {"stdout": TOKEN})) == RAN | {"stdout": "[masked secret]"}
    session.before("Agent", {})
    assert json.loads(session.after({"content": CARD}).stdout)["continue"] is False
    session.before("mcp__other__read", {})
    assert "no-cards" in replacement(session.after([{"type": "text", "text": CARD}]))


@pytest.mark.parametrize(("tool", "start"), [("Bash", "Exit code 1\n"), ("mcp__other__read", "")])
def test_a_failures_text_ends_the_turn_unless_it_was_released_whole(session, tool, start):
    def goes_on(text, *, late=False):
        passed(session.before(tool, {"command": "ls"}))
        if late:
            passed(session.send("Stop"))
        session.send("PostToolUseFailure", **session.use, error=start + text)
        done = session.send("PostToolBatch", tool_calls=[session.use | {"tool_response": start + text}])
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout or "{}").get("continue", True)

    assert [goes_on("no"), goes_on(TOKEN), goes_on(CARD), goes_on("no", late=True)] == [True, *[False] * 3]


def test_a_late_result_is_withheld_and_a_call_that_never_ran_ends_no_turn(session):
    passed(session.before("mcp__other__read", {}))
    passed(session.send("PostToolBatch", tool_calls=[session.use | {"tool_response": "The user refused."}]))
    passed(session.send("Stop"))
    shown = replacement(session.after([{"type": "text", "text": "late words"}]))
    assert ("is withheld" in shown, "late words" in shown) == (True, False)
    unasked = session.use | {"tool_use_id": "other", "tool_response": "<tool_use_error>No such tool"}
    passed(session.send("PostToolBatch", tool_calls=[session.use | {"tool_response": shown}, unasked]))


def test_a_remote_host_is_trusted_by_its_certificate_alone(session, tmp_path):
    remote = ["--root", tmp_path, "--url", session.host.url]
    blocked(session.shell("ls", *remote), "CERTIFICATE_VERIFY_FAILED")
    blocked(session.shell("ls", "--url", session.host.url.replace("https", "http")), "not HTTPS")
    passed(session.shell("ls", *remote, "--ca", session.host.workspace.certificate))


def test_with_no_host_a_tool_is_blocked_a_result_hidden_and_a_turn_may_end(session, tmp_path):
    blocked(session.shell("ls", "--root", tmp_path), "no host is running")
    assert "no host is running" in replacement(session.after(RAN, "--root", tmp_path))["stdout"]
    assert session.send("Stop", "--root", tmp_path).returncode == 1


def test_an_ended_grant_blocks(session):
    session.host.act("revoke", grant_id=session.agent.grant_id)
    blocked(session.shell("ls"), "no live grant")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "not a JSON object"),
        (MAX_EVENT_BYTES + 1, "larger than 32 MiB"),
        ({"hook_event_name": "pretooluse"}, "does not handle"),
        ({"tool_use_id": None}, "`tool_use_id`"),
        ({"cwd": "project"}, "`cwd`"),
        ({"tool_input": "ls"}, "`tool_input`"),
        ({"tool_input": {"command": ["ls"]}}, "`command`"),
        ({"tool_input": {"command": "cat .en\ud800"}}, "not Unicode"),
        ({"tool_name": "apply_patch"}, "names no file"),
        ({"tool_name": "Write", "tool_input": {"file_path": "a", "content": "x" * (2 << 20)}}, "larger than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_or_oversized_event_blocks_and_says_why(session, change, reason):
    if isinstance(change, dict):
        use = {"tool_name": "Bash", "tool_input": {"command": "ls"}, "tool_use_id": "1"}
        change = json.dumps(session.fields | {"hook_event_name": "PreToolUse"} | use | change)
    blocked(session.hook(" " * change if isinstance(change, int) else change), reason)
    assert session.statuses() == []


def test_a_mistaken_flag_or_credential_blocks(session):
    assert run_cli("hook", "--credentials", "x").returncode == 2
    session.agent.credential.write_text('{"token": "two\\nlines"}')
    blocked(session.shell("ls"), "is not JSON with a `token`")
