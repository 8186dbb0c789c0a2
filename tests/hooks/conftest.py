import json
import shutil
from pathlib import Path
from uuid import uuid4

import pytest

from tests.harness import HostProcess, run_cli

STARTER = Path(__file__).parents[2] / "examples/coding-agent"
TOKEN = "ghp_" + "a1B2" * 9
CARD = "4242 4242 4242 4242"
NO_CARDS = """@id("no-cards") @message("it holds a card number")
forbid (principal, action == Action::"release", resource) when { context.found.contains("card") };"""


def starter_host(folder):
    """With the starter set for `folder/project`, and a rule that withholds a result."""
    project = folder / "project"
    project.mkdir()
    for name, text in {
        ".env": "PASSWORD=swordfish",
        "key.txt": f"key {TOKEN}",
        "card.txt": f"card {CARD}",
    }.items():
        (project / name).write_text(text + "\n")
    shutil.copytree(STARTER, folder / "workspace")
    for path in (folder / "workspace/policies").glob("*.cedar"):
        path.write_text(path.read_text().replace("/srv/project", str(project)))
    host = HostProcess(folder, rules=NO_CARDS)
    host.project = project
    return host


@pytest.fixture(scope="package")
def host(tmp_path_factory):
    with starter_host(tmp_path_factory.mktemp("hooks").resolve()) as host:
        yield host


class Session:
    """Plays a client's part, with events as Claude Code 2.1 writes them."""

    def __init__(self, host, agent=None):
        self.host, self.agent = host, agent or host.agent(["coding_agent.*"])
        self.fields = {"session_id": str(uuid4()), "cwd": str(host.project)}

    def hook(self, text, *flags):
        return run_cli("hook", "--credential", self.agent.credential, *flags, root=self.host.root, input=text)

    def send(self, name, *flags, **fields):
        return self.hook(json.dumps(self.fields | {"hook_event_name": name} | fields), *flags)

    def before(self, tool, given, *flags, **fields):
        self.use = {"tool_name": tool, "tool_input": given, "tool_use_id": str(uuid4()), **fields}
        return self.send("PreToolUse", *flags, **self.use)

    def shell(self, line, *flags, **fields):
        return self.before("Bash", {"command": line}, *flags, **fields)

    def after(self, response, *flags):
        return self.send("PostToolUse", *flags, **self.use, tool_response=response)

    def statuses(self):
        return [entry.status for entry in reversed(self.agent.ledger().operations)]


@pytest.fixture
def session(host):
    return Session(host)
