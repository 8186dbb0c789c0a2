"""The agent's commands, `connect` and the owner's everyday commands, against one real host."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from uuid import uuid4

import pytest
from click.testing import CliRunner

from broker.cli.endpoint import exit_code
from broker.cli.main import main
from broker.cli.values import DURATION, SIZE
from broker.client import Client, Operation, result_of
from broker.connection import read_token
from broker.domain.operations import ReceiptRef
from broker.shipped import DOCS
from tests.harness import GOAL, HostProcess, terms

RULE = """@id("hold") @approval("owner")
forbid (principal, action == Action::"experiments.save", resource)
when { context.input.name == "hold" } unless { context.approvals.contains("hold") };"""


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with HostProcess(tmp_path_factory.mktemp("cli"), rules=RULE) as started:
        yield started


@pytest.fixture
def run(host, tmp_path, monkeypatch):
    """In this process, because starting a hundred would take half a minute."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BROKER_ROOT", str(host.root))

    def invoke(*arguments, input=None, code=0):
        text = json.dumps(input) if isinstance(input, dict) else input
        done = CliRunner().invoke(main, list(map(str, arguments)), input=text, catch_exceptions=False)
        assert done.exit_code == code, done.output
        assert "brk_" not in done.output.replace("brk_…", "")
        return done

    return invoke


def printed(done):
    return json.loads(done.stdout)


def grants_of(run, name, *flags):
    return [grant for grant in printed(run("grants", "--json", *flags)) if grant["client_name"] == name]


def test_a_request_file_as_windows_saves_it_enrolls_once_beside_the_caller(run, tmp_path):
    request_id = uuid4()
    arguments = {"name": "café", "credential_file": "agent.json"}
    body = {"request_id": request_id.hex.upper(), "action": "enroll", "arguments": arguments}
    text = json.dumps(body, indent=2, ensure_ascii=False)
    (tmp_path / "request.json").write_text(text, "utf-8-sig", newline="\r\n")
    first = run("owner", "--request", "request.json", "--request-id", request_id)
    assert (printed(first)["operation_id"], first.stderr) == (str(request_id), "")
    assert printed(run("owner", "--request", "-", input=body)) == printed(first)
    assert read_token(tmp_path / "agent.json").startswith("brk_")
    assert "differs" in run("owner", "--request", "request.json", "--request-id", uuid4(), code=1).stderr


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is empty"),
        ("[]", "must be a JSON object"),
        ('{"action": "list", "action": "status"}', "`action` is given 2 times"),
        ('{"action": "list", "request_id": ""}', "`$.request_id`"),
        ('{"action": "LIST"}', "did you mean `list`"),
    ],
)
def test_a_faulty_request_is_told_to_people_and_to_programs(run, content, said):
    done = run("owner", "--request", "-", input=content, code=1)
    assert said in done.stderr
    assert printed(done)["error"]["code"] == "invalid_request"


def test_execute_needs_presence_and_call_keeps_it(run, host):
    agent = host.agent()
    flags = ("--credential", agent.credential, "--request", "-")
    body = {"grant_id": agent.grant_id, "tool": "experiments.save", "arguments": GOAL}
    denied = run("execute", *flags, input=body, code=3)
    assert printed(denied)["error"]["rules"] == ["presence"]
    assert denied.stderr == f"request id: {printed(denied)['operation_id']}\n"
    run("presence", *flags, input={"active": True})
    saved = printed(run("execute", *flags, input=body))["result"]
    run("presence", *flags, input={"active": False})

    update = ("call", "experiments.save", *flags[:2], "--expected-revision", saved["revision"], "--arguments")
    run(*update, json.dumps(GOAL | {"experiment": saved["experiment"]}))
    stale = run(*update, json.dumps(GOAL | {"experiment": saved["experiment"]}), code=1)
    assert printed(stale)["error"]["code"] == "stale_revision"
    found = printed(run("discover", *flags, input={"grant_id": agent.grant_id, "domain": "tasks"}))
    assert ([tool["id"] for tool in found["tools"]], found["next_cursor"]) == (["tasks.discover"], None)


def test_an_agent_discovers_inspects_and_cancels_without_writing_a_body(run, host):
    flags = ("--credential", host.agent().credential)
    assert [tool["id"] for tool in printed(run("discover", *flags, "--domain", "tasks"))["tools"]] == [
        "tasks.discover"
    ]
    hold = ("call", "experiments.save", *flags, "--arguments", json.dumps(GOAL | {"name": "hold"}))
    held = printed(run(*hold))["operation_id"]
    assert f"Z {held[:8]}  pending " in run("tail", "--no-follow").stdout
    assert printed(run("inspect", held, *flags))["status"] == "pending_approval"
    assert printed(run("cancel", held, *flags, code=1))["status"] == "cancelled"
    assert printed(run("inspect", held, *flags, "--wait", code=1))["status"] == "cancelled"
    assert "an operation's id" in run("cancel", *flags, code=2).stderr
    assert "whole body" in run("inspect", held, *flags, "--request", "-", input={}, code=2).stderr


@pytest.mark.parametrize(("during", "said"), [("call", "may take effect"), ("wait", "goes on")])
def test_ctrl_c_does_not_pass_for_the_end_of_the_call(run, host, monkeypatch, during, said):
    agent, request_id, step = host.agent(), uuid4(), Client.call

    def interrupted(*arguments, **options):
        if during == "call":
            step(*arguments, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(Client, during, interrupted)
    flags = ("--credential", agent.credential, "--request-id", request_id, "--wait")
    done = run("call", "experiments.save", *flags, "--arguments", json.dumps(GOAL | {"name": "hold"}), code=4)
    assert said in done.stderr
    assert str(request_id) in done.stderr
    assert agent.inspect(request_id).status == "pending_approval"
    run("stop", request_id)
    assert "may have ended" in run("stop", request_id, code=1).stderr


def test_ctrl_c_ends_the_manuals_server():
    command = [sys.executable, "-m", "broker", "docs-mcp"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as server:
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        server.stdout.readline()
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == -signal.SIGINT


@pytest.mark.parametrize(
    "command",
    [
        "people add bo -o -",
        "fetch art --credential c -o -",
        "audit export -",
        "backup -",
        "policy test --junit -",
    ],
)
def test_a_dash_never_becomes_a_files_name(run, tmp_path, command):
    assert "cannot go to standard output" in run(*command.split(), code=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_a_mistyped_command_gets_a_suggestion(run):
    assert "did you mean `status`?" in run("statsu", code=2).stderr


def test_the_exit_code_tells_what_became_of_the_call(run, host):
    agent = host.agent(size=5)
    flags = ("--credential", agent.credential)
    held = printed(
        run("call", "experiments.save", *flags, "--arguments", json.dumps(GOAL | {"name": "hold"}))
    )
    target = {"grant_id": agent.grant_id, "operation_id": held["operation_id"]}
    assert printed(run("inspect", *flags, "--request", "-", input=target))["status"] == "pending_approval"
    assert printed(run("cancel", *flags, "--request", "-", input=target, code=1))["status"] == "cancelled"
    assert printed(run("call", "experiments.list", *flags, code=3))["error"]["code"] == "withheld"
    run("call", "tasks.discover", code=2)
    run("call", "tasks.discover", *flags, "--url", host.url, "--port", host.url.rpartition(":")[2], code=2)
    nothing = {"result": None, "error": None, "remaining": None, "receipt": ReceiptRef(0, "")}
    assert exit_code(Operation(operation_id="", tool="", status="unknown", **nothing)) == 4


def test_a_wrong_credential_or_workspace_is_named_and_no_host_is_started(run, host, tmp_path):
    for credential in (read_token(host.workspace.owner_credential), "~no-such-user/a.json"):
        assert "cannot read the credential" in run("call", "a.b", "--credential", credential, code=1).stderr
    assert "not a credential file" in run("status", "--credential", host.workspace.host_file, code=1).stderr
    assert "broker serve" in run("--root", tmp_path / "none", "status", code=1).stderr
    assert list(tmp_path.iterdir()) == []


def test_client_commands_import_nothing_heavy(host):
    script = """
import sys
from broker.cli.main import main
for name in "owner discover presence execute inspect cancel fetch connect status grants tail".split():
    main.get_command(None, name)
try:
    main(["call", "tasks.discover", "--root", sys.argv[1], "--credential", sys.argv[2]])
finally:
    print(sorted({"litestar", "duckdb", "mujoco", "mcp", "numpy", "httpx2"} & set(sys.modules)))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", script, host.root, host.agent().credential], text=True
    )
    assert output.splitlines()[-1] == "['httpx2']"


@pytest.mark.parametrize(
    ("flags", "answer", "code", "said"),
    [
        ([], "n\n", 1, "no consent"),
        ([], "", 1, "no consent"),
        (["--allow", "experiment.*"], "y\n", 1, "did you mean `experiments.*`"),
        (["--task", "reach"], "y\n", 1, "did you mean `so101-reach`"),
        (["--on-behalf-of", "nobody"], "y\n", 1, "no person `nobody`"),
        (["--resource", "grant:1"], "y\n", 1, "no record or grant"),
        (["--for", "8"], "y\n", 2, "such as 90s"),
        (["--for", "400d"], "y\n", 2, "366d"),
        (["--bytes", "1,5MB"], "y\n", 2, "such as 4096"),
    ],
)
def test_connect_changes_nothing_without_consent_or_with_a_mistake(run, host, flags, answer, code, said):
    done = run("connect", "unwanted", "--allow", "tasks", *flags, input=answer, code=code)
    assert (said in done.stderr, done.stdout) == (True, "")
    assert "unwanted" not in run("clients").stdout


def test_connect_gives_what_it_showed_and_again_keeps_the_credential_and_records(run, host):
    done = run("connect", "../coder", "--allow", "tasks,experiments.*", "--for", "8h", input="y\n")
    assert "2,000 calls" in done.stderr
    assert "model provider" in done.stderr
    entry = json.loads(done.stdout[done.stdout.index("{") :])["mcpServers"]["../coder"]
    (credential,) = host.workspace.credentials.glob("*coder.json")
    assert (entry["command"], entry["args"][-1]) == (sys.executable, str(credential))
    (grant,) = grants_of(run, "../coder")
    assert grant["limits"] == {"tool_calls": 2000, "transmission_bytes": 32_768_000, "simulation_runs": 0}
    with Client(credential) as client:
        saved = result_of(client.call("experiments.save", GOAL))

    for _ in range(2):
        again = run("connect", "../coder", "--allow", "experiments.read", "--bytes", "2kB", "--yes")
    assert printed(again)["mcpServers"]["../coder"] == entry
    assert [new["resources"] for new in grants_of(run, "../coder")] == [[f"grant:{grant['grant_id']}"]]
    with Client(credential) as client:
        assert client.call("experiments.read", {"revision": saved["revision"]}).status == "succeeded"
        assert client.call("experiments.save", GOAL).error.rules == ("capability",)


@pytest.mark.parametrize(
    ("client", "file", "key", "more"),
    [
        ("claude-code", ".mcp.json", "mcpServers", {"type": "stdio"}),
        ("codex", ".codex/config.toml", "mcp_servers", {"required": True, "startup_timeout_sec": 60}),
        ("cursor", ".cursor/mcp.json", "mcpServers", {"type": "stdio"}),
        ("vscode", ".vscode/mcp.json", "servers", {"type": "stdio"}),
        ("gemini", ".gemini/settings.json", "mcpServers", {"timeout": 600_000}),
    ],
)
def test_connect_prints_each_clients_dialect_and_names_no_grant(run, client, file, key, more):
    plain = printed(run("connect", "my.agent", "--allow", "tasks", "-y"))["mcpServers"]["my.agent"]
    done = run("connect", "my.agent", "--allow", "tasks", "-y", "--client", client)
    settings = (tomllib if client == "codex" else json).loads(done.stdout)
    assert (settings, file in done.stderr) == ({key: {"my-agent": plain | more}}, True)


def test_connect_discloses_nothing_unasked_and_enrolls_a_revoked_name_anew(run):
    assert "No records" in run("connect", "twice", "--allow", "tasks", "-y").stderr
    run("revoke", "twice", "--client")
    run("connect", "twice", "--allow", "tasks", "-y")
    new, old = grants_of(run, "twice", "--all")
    assert (new["state"], old["state"], new["transmission"]) == ("live", "revoked", False)
    assert new["client_id"] != old["client_id"]
    assert "cannot be a client's name" in run("connect", " ", "--allow", "tasks", "-y", code=1).stderr


def test_connect_does_not_take_over_the_client_of_another_name(run, host):
    run("connect", "first", "--allow", "tasks", "-y")
    shutil.copy(host.workspace.credentials / "first.json", host.workspace.credentials / "second.json")
    assert "credential of `first`" in run("connect", "second", "--allow", "*", "-y", code=1).stderr
    assert [grant["capabilities"] for grant in grants_of(run, "first")] == [["tasks.discover"]]


def test_a_grant_is_named_by_its_client_or_its_ids_start_and_never_guessed(run, host):
    agent = host.agent(name="worker")
    renewed = printed(run("renew", "worker", "--for", "2h", "--json"))["grant_id"]
    assert "already renewed" in run("renew", agent.grant_id[:8], code=1).stderr
    other = host.act("delegate", client_id=agent.client_id, policy=terms())["grant_id"]
    assert "fits 2 grants" in run("revoke", "worker", code=1).stderr
    assert "did you mean `worker`" in run("revoke", "wroker", code=1).stderr
    host.agent(name=other[:6])
    assert "fits 2 grants" in run("revoke", other[:6], code=1).stderr
    assert other in run("revoke", other[:8].upper()).stdout
    assert [grant["grant_id"] for grant in grants_of(run, "worker")] == [renewed]


def test_a_request_that_goes_by_a_name_is_safe_to_send_again(run, host):
    for name in ("again", "bystander"):
        host.agent(name=name)
    for action, *flags in (["renew", "--for", "2h"], ["revoke"], ["revoke", "--client"]):
        flags += ["--json", "--request-id", uuid4()]
        assert printed(run(action, "again", *flags)) == printed(run(action, "again", *flags))
        assert "a different request" in run(action, "bystander", *flags, code=1).stderr
    assert (len(grants_of(run, "again", "--all")), len(grants_of(run, "bystander"))) == (2, 1)


def test_the_owner_sees_and_stops_work_and_a_name_stays_text(run, host):
    agent = host.agent(["experiments.*"], name="[red]x\x1b[2J")
    agent.call("tasks.discover")
    held = agent.call("experiments.save", GOAL | {"name": "hold"})
    for command in (["status"], ["clients"], ["grants"], ["tail", "--no-follow"]):
        assert r"[red]x\x1b[2J" in run(*command).stdout
    assert printed(run("status", "--json"))["waiting"] == 1
    assert "is cancelled" in run("stop", held.operation_id[:8]).stdout
    for _ in range(25):
        host.act("status")
    lines = [json.loads(line) for line in run("tail", "--no-follow", "--json").stdout.splitlines()[-3:]]
    assert [(line["status"], line["rules"]) for line in lines] == [
        ("denied", ["capability"]),
        ("pending_approval", ["hold"]),
        ("cancelled", []),
    ]


def test_a_sub_grant_shows_what_its_parent_leaves_it(run, host):
    helper_id, _ = host.enroll("bounded")
    agent = host.agent(["tasks.discover", "grants.delegate"], name="bounding", calls=4, delegates=[helper_id])
    narrower = terms(["tasks.discover"], calls=3, size=0, runs=0, duration_seconds=900)
    agent.call("grants.delegate", {"client_id": helper_id, "policy": narrower})
    assert "only" not in run("grants").stdout
    agent.call("tasks.discover")
    (line,) = [line for line in run("grants").stdout.splitlines() if "only" in line]
    assert ("bounded" in line, "0/3 (only 2 left)" in line) == (True, True)


def test_tail_calls_a_result_withheld_whether_a_rule_or_its_size_held_it_back(tmp_path):
    with HostProcess(tmp_path, config="[bounds]\nresult_bytes = 100\n") as host:
        calls = [host.agent(size=1).call("experiments.list"), host.agent().call("tasks.discover")]
        lines = CliRunner().invoke(main, ["tail", "--no-follow", "--root", str(host.root)]).stdout
    assert [bool(call.error.rules) for call in calls] == [True, False]
    assert [f"{call.operation_id[:8]}  withheld " in lines for call in calls] == [True, True]


def test_an_operation_can_be_stopped_though_another_client_uses_its_id(run, host):
    shared, agents = uuid4(), [host.agent(name=name) for name in ("one twin", "other twin")]
    for agent in agents:
        agent.call("experiments.save", GOAL | {"name": "hold"}, request_id=shared)
    assert f"--client {agents[0].client_id}" in run("stop", shared, code=1).stderr
    run("stop", shared, "--client", "one twin")
    assert [agent.inspect(shared).status for agent in agents] == ["cancelled", "pending_approval"]
    run("stop", shared)


def test_the_inbox_takes_a_clients_name_and_says_whose_items_it_looked_for(run, host):
    shared, agents = uuid4(), [host.agent(name=name) for name in ("left", "right")]
    for agent in agents:
        agent.call("experiments.save", GOAL | {"name": "hold"}, request_id=shared)
    assert [item["client_name"] for item in printed(run("inbox", "--client", "left", "--json"))] == ["left"]
    assert run("inbox", "--client", "lfet").stdout == "Nothing waits for you from `lfet`.\n"
    assert "from `lfet`" in run("deny", shared, "--client", "lfet", code=1).stderr
    run("deny", shared, "--client", "right")
    assert [agent.inspect(shared).status for agent in agents] == ["pending_approval", "denied"]
    run("stop", shared)


def test_commas_separate_groups(run):
    added = run("people", "add", "cy", "--group", "finance, legal", "-o", "cy.json", "--json")
    assert printed(added)["groups"] == ["finance", "legal"]
    assert run("people", "groups", "cy", "a,b", "c").stdout == "Groups of cy: a, b, c\n"


def test_a_fields_type_is_found_wherever_the_form_states_it(run, host):
    properties = {
        "optional": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "items": {"anyOf": [{"type": "array"}, {"type": "null"}]},
        "shared": {"$ref": "#/$defs/flag"},
        "level": {"enum": [1, 2]},
        "code": {"enum": ["1", "2"]},
        "free": {},
    }
    form = {"properties": properties, "$defs": {"flag": {"type": "boolean"}}}
    agent = host.agent(["people.*"])
    task = {"title": "Count", "actions": ["done"], "assign_to": {"users": ["owner"]}, "form": form}
    waiting = agent.call("people.create_task", task)
    data = {"optional": 3, "items": [1], "shared": True, "level": 2, "code": "2", "free": "10"}
    fields = (f"--field={name}={json.dumps(value).strip(chr(34))}" for name, value in data.items())
    run("answer", waiting.operation_id, "done", *fields)
    assert result_of(agent.wait(waiting))["data"] == data


def test_a_client_whose_grants_are_revoked_is_not_taken_for_a_typo(run, host):
    host.agent(name="retired")
    run("revoke", "retired")
    for command in (["renew"], ["revoke"], ["policy", "explain", "--grant"]):
        assert "every grant of `retired` is revoked" in run(*command, "retired", code=1).stderr


def test_an_import_that_partly_fails_still_says_what_to_do_with_the_rest(run, tmp_path):
    server = "from mcp.server import MCPServer; s = MCPServer('s'); s.add_tool(lambda: 1, 'one'); s.run()"
    servers = {"good": {"command": sys.executable, "args": ["-c", server]}, "bad": {"command": "no-such"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    said = run("upstream", "import", "mcp.json", "--yes", code=1).stderr
    assert "upstream accept bad" in run("connect", "early", "--allow", "bad.*", "-y", code=1).stderr
    for name in servers:
        run("upstream", "remove", name)
    assert "--allow 'good.*' " in said
    assert "bypasses the gate" in said
    assert said.splitlines()[-1].startswith("error: the upstream `bad`")


def test_tail_follows_decisions_as_they_are_made(host):
    agent = host.agent(name="followed")
    agent.call("tasks.discover")
    command = [sys.executable, "-m", "broker", "tail", "--root", host.root]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tail:
        try:
            next(line for line in tail.stdout if "followed" in line)
            agent.call("experiments.save", GOAL | {"task": "so101-push"})
            assert tail.stdout.readline().split()[2:] == [
                "deny",
                "followed",
                "experiments.save",
                "task-scope",
            ]
        finally:
            tail.kill()


def test_durations_and_sizes_are_read_as_typed():
    assert [*map(DURATION, ("90s", "1.5H", "1d 12h"))] == [90, 5400, 129_600]
    assert [*map(SIZE, ("4096", "500 kB", "10MiB"))] == [4096, 500_000, 10 << 20]


@pytest.mark.skipif(not shutil.which("curl") and os.environ.get("CI") != "true", reason="curl is missing")
def test_the_guides_curl_example_calls_a_tool_and_shows_a_denial(run, host):
    run("connect", "curl", "--allow", "experiments.list", "--calls", 1, "--yes")
    shutil.copy(host.root / "credentials" / "curl.json", "agent.json")
    code = (DOCS / "agents.md").read_text("utf-8").split("## HTTP")[1].split("```")[1].removeprefix("sh")
    for status in ("succeeded", "denied"):
        reply = subprocess.check_output(["sh", "-ec", code], env=os.environ | {"no_proxy": "127.0.0.1"})
        assert f'"tool":"experiments.list","status":"{status}"' in reply.decode()
