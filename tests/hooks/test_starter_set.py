"""examples/coding-agent."""

from pathlib import Path

from broker.hooks.events import Event
from broker.hooks.host import HostConnection
from broker.hooks.steps import after_tool, before_tool
from tests.harness import run_cli
from tests.hooks.conftest import STARTER

ARGUMENT = {"Bash": "command", "Glob": "pattern", "Grep": "pattern", "WebFetch": "url"}
ARGUMENT |= dict.fromkeys(("Read", "Edit", "Write"), "file_path")


def test_its_own_tests_pass_and_trigger_every_rule():
    tested = run_cli("policy", "test", root=STARTER)
    assert (tested.returncode, "no test triggers" in tested.stdout + tested.stderr) == (0, False), tested


def test_an_ordinary_hour_asks_for_no_approval_and_meets_no_denial(session):
    for name in ("README.md", ".env.example", "package.json", "src/orders.py", "tests/a.py", "web/src/a.ts"):
        (session.host.project / name).parent.mkdir(parents=True, exist_ok=True)
        (session.host.project / name).touch()
    host = HostConnection(session.agent.credential, root=session.host.root)
    _, *lines = Path(__file__).with_name("ordinary_hour.txt").read_text("utf-8").splitlines()
    for number, line in enumerate(lines):
        tool, _, text = line.replace("⏎", "\n").partition(" ")
        use = {
            "tool_name": tool,
            "tool_input": {ARGUMENT.get(tool, "prompt"): text},
            "tool_use_id": str(number),
        }
        use |= session.fields | {"tool_response": {"stdout": ""}}
        before_tool(Event(use | {"hook_event_name": "PreToolUse"}, None), host, wait_s=0)
        assert after_tool(Event(use | {"hook_event_name": "PostToolUse"}, None), host) is None
    assert [entry.status for entry in session.agent.ledger(limit=100).operations] == ["succeeded"] * 65
