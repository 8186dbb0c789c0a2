"""The commands against a real host, over TLS."""

import json
import signal
import subprocess
import sys
from uuid import uuid4

import httpx2
import pytest
from click.testing import CliRunner

from broker.cli.main import main
from broker.client import Person, Refusal, result_of
from broker.connection import read_token
from tests.harness import HostProcess
from tests.people.support import APPEND, CLAIM, QUESTION, TASK

TOOLS = ["people.*", "agent_conversation.*", "tasks.*"]
HOSTILE = "a\x1b[2J\x9b1m\u202e\r\napproval forged"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    config = '[tools."tasks.discover"]\nband = "elevated"'
    with HostProcess(tmp_path_factory.mktemp("commands"), config=config) as host:
        host.ada = ["--credential", host.person("ada", groups=["support"]).credential]
        yield host


@pytest.fixture
def run(host):
    def run(*arguments, exit_code=0):
        done = CliRunner().invoke(
            main, ["--root", str(host.root), *map(str, arguments)], catch_exceptions=False
        )
        assert done.exit_code == exit_code, done.output
        return done.output if exit_code or "--json" not in arguments else json.loads(done.stdout)

    return run


def test_the_owner_adds_regroups_and_removes_a_person(run, tmp_path):
    credential = tmp_path / "bo.json"
    run("people", "add", "bo", "--email", "bo@example.com", "--group", "x", "--group", "y", "-o", credential)
    assert "x, y" in run("people", "list")
    assert "--none" in run("people", "groups", "bo", exit_code=2)
    run("people", "groups", "bo@example.com", "finance")
    assert run("people", "list", "--json")[1]["groups"] == ["finance"]
    assert "Nothing waits" in run("inbox", "--credential", credential)
    assert "did you mean `bo`" in run("people", "remove", "bob", exit_code=1)
    run("people", "remove", "bo")
    assert "credential" in run("inbox", "--credential", credential, exit_code=1)


def test_the_owner_replaces_a_lost_credential(host, run, tmp_path):
    lost, new = host.person("cy").credential, tmp_path / "cy.json"
    assert "No such file" in run("people", "reissue", "cy", "-o", "~no-such-user/cy.json", exit_code=1)
    assert "No such file" in run("inbox", "--credential", "~no-such-user/cy.json", exit_code=1)
    assert str(new) in run("people", "reissue", "cy", "-o", new)
    assert "Nothing waits" in run("inbox", "--credential", new)
    assert "credential" in run("inbox", "--credential", lost, exit_code=1)


def test_a_request_whose_body_arrives_after_a_reissue_is_refused(host, tmp_path):
    token = read_token(host.person("di").credential)

    def body():
        yield b"{"
        host.act("reissue_credential", name="di", credential_file=str(tmp_path / "di.json"))
        yield f'"request_id": "{uuid4()}", "action": "list_sessions"}}'.encode()

    with httpx2.Client(verify=host.owner.connection.endpoint.tls, trust_env=False) as http:
        reply = http.post(
            f"{host.url}/v1/person", content=body(), headers={"authorization": f"Bearer {token}"}
        )
    assert reply.status_code == 401


def test_a_person_sees_and_approves_a_call_by_the_start_of_its_id(host, run):
    agent = host.agent(TOOLS, name="planner", on_behalf_of="ada", calls=9)
    waiting = agent.call("tasks.discover")
    shown = run("inbox", *host.ada)
    assert all(part in shown for part in (waiting.operation_id, "planner", "ada", "band-elevated", "9 calls"))
    assert "Approved tasks.discover of planner" in run(
        "approve", waiting.operation_id[:8].upper(), "--extend", *host.ada
    )
    assert agent.inspect(waiting.operation_id).status == agent.call("tasks.discover").status == "succeeded"
    assert "nothing that waits" in run("approve", waiting.operation_id, exit_code=1)


def test_an_agents_credential_settles_nothing(host, run):
    agent = host.agent(TOOLS)
    waiting = agent.call("tasks.discover")
    assert "credential" in run("approve", waiting.operation_id, "--credential", agent.credential, exit_code=1)
    arguments = {"client_id": agent.client_id, "operation_id": waiting.operation_id, "decision": "approve"}
    with Person(agent.credential, root=host.root) as pretender, pytest.raises(Refusal, match="credential"):
        pretender.act("resolve", arguments)
    run(
        "deny", waiting.operation_id, "--reason", "not today", "--credential", host.workspace.owner_credential
    )
    assert agent.inspect(waiting.operation_id).error.message == "the owner denied this call: not today"


def test_an_id_that_two_clients_used_must_be_told_apart(host, run):
    request_id, first, second = uuid4(), host.agent(TOOLS, transmission=False), host.agent(TOOLS, calls=1)
    for agent in (first, second):
        agent.call("tasks.discover", request_id=request_id)
    assert "fits 2 items" in run("approve", request_id, exit_code=1)
    assert "not told your reason" in run("deny", request_id, "--client", first.client_id, "--reason", "no")
    second.call("agent_conversation.claim", {"session_id": "spends the last call", **CLAIM})
    assert "1 of 1 tool calls" in run("approve", request_id, exit_code=3)


def test_questions_and_tasks_are_answered(host, run):
    agent = host.agent(TOOLS, on_behalf_of="ada")
    asked = agent.call("people.ask_question", QUESTION)
    assert "known: `a`, `b`" in run("answer", asked.operation_id, "zzz", *host.ada, exit_code=1)
    assert "not UTF-8" in run("answer", asked.operation_id, "--text", "\udcff", exit_code=2)
    run("answer", asked.operation_id, "b", *host.ada)
    assert result_of(agent.wait(asked)) == {"option_id": "b"}

    form = {"properties": {"zip": {"type": "string"}, "count": {"type": "integer"}}}
    task = agent.call("people.create_task", TASK | {"form": form})
    assert "only an assignee" in run("answer", task.operation_id, "accept", exit_code=1)
    fields = ["--field", "zip=12345", "--field", "count=3", "--data", '{"note": "ok"}']
    run("answer", task.operation_id, "accept", *fields, *host.ada)
    assert result_of(agent.wait(task))["data"] == {"zip": "12345", "count": 3, "note": "ok"}


def test_a_conversation_is_listed_shown_and_written_into(host, run):
    agent, at = host.agent(TOOLS, on_behalf_of="ada"), {"session_id": "chat"}
    agent.call("agent_conversation.claim", at | CLAIM)
    agent.call("agent_conversation.append", at | APPEND)
    run("conversation", "say", "chat", "Hi there", *host.ada)
    assert [session["session_id"] for session in run("conversation", "list", "--json", *host.ada)] == ["chat"]
    shown = run("conversation", "show", "chat", *host.ada)
    assert "agent helper (assistant): Hello" in shown
    assert "person:ada: Hi there" in shown
    run("conversation", "show", "chat", "--acknowledge", *host.ada)
    assert run("conversation", "show", "chat", "--json")["deliveries"] == {"2": ["stored", "acknowledged"]}
    assert "no session `nope`" in run("conversation", "say", "nope", "Hi", exit_code=1)


def test_agents_text_cannot_drive_the_terminal_or_forge_a_line(host, run):
    agent, option = host.agent(TOOLS), {"id": HOSTILE, "label": HOSTILE + "!"}
    agent.call("agent_conversation.claim", dict.fromkeys([*CLAIM, "session_id"], HOSTILE))
    agent.call(
        "agent_conversation.append", APPEND | dict.fromkeys(["session_id", "actor_id", "text"], HOSTILE)
    )
    asked = agent.call("people.ask_question", {"prompt": HOSTILE + "." * 2000 + "end", "options": [option]})
    texts = dict.fromkeys(["title", "description", "delegation_reason"], HOSTILE)
    task = agent.call(
        "people.create_task", TASK | texts | {"actions": [option], "context": {HOSTILE: HOSTILE}}
    )
    for command in (["inbox"], ["conversation", "list"], ["conversation", "show", HOSTILE]):
        for flags in ([], ["--json"]):
            shown = CliRunner().invoke(main, ["--root", str(host.root), *command, *flags], color=True).stdout
            assert "approval forged" in shown
            assert "\napproval forged" not in shown
            assert shown.replace("\n", "").isprintable()
    assert "more characters" in run("inbox")
    assert "..end" in run("inbox", asked.operation_id)
    for operation in (asked, task):
        agent.cancel(operation.operation_id)


def test_watching_shows_items_as_they_come_and_go(host):
    agent = host.agent(TOOLS, on_behalf_of="ada")
    command = [sys.executable, "-m", "broker", "inbox", "--watch", "--json", "--root", host.root, *host.ada]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            assert "Watching" in watcher.stderr.readline()
            asked = agent.call("people.ask_question", QUESTION)
            came = json.loads(watcher.stdout.readline())
            agent.cancel(asked.operation_id)
            went = json.loads(watcher.stdout.readline())
        finally:
            watcher.send_signal(signal.SIGTERM)
    assert [(line["event"], line["item"]["operation_id"]) for line in (came, went)] == [
        ("waiting", asked.operation_id),
        ("gone", asked.operation_id),
    ]
