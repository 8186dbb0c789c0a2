"""One turn of each real client, under the settings that `connect --hooks` writes and the starter set."""

import json
import re
import threading
from contextlib import contextmanager

from broker.audit.verify import verify
from broker.client import Client
from broker.hooks.settings import FILES
from tests.harness import eventually
from tests.hooks.clients import ClaudeCode, Codex, converse
from tests.hooks.conftest import CARD, TOKEN, starter_host


def connect(host, client):
    flags = ["--client", client.name, "--hooks", "--merge", host.project / FILES[client.name], "--yes"]
    done = host.cli("connect", "my-coder", "--allow", "coding_agent.*,tasks.discover", *flags)
    assert done.returncode == 0, done.stderr
    name, entry = re.search(r"Put this in the project's (\S+):\n(.*)\nThe hooks", done.stderr, re.S).groups()
    (host.project / name).write_text(entry)


@contextmanager
def approving(host, ran):
    """Approves the first call that waits, and notes whether it had run by then."""
    early = []

    def approve():
        (item,) = eventually(lambda: host.owner.inbox().items, 120)
        early.append(ran.exists())
        host.act("resolve", client_id=item.client_id, operation_id=item.operation_id, decision="approve")

    threading.Thread(target=approve, daemon=True).start()
    yield
    assert (early, ran.exists()) == ([False], True)


def run(tmp_path, client, script):
    """Returns what the model saw, and each call's tool and outcome in the record."""
    (home := tmp_path / "home").mkdir()
    client.program()
    with starter_host(tmp_path.resolve()) as host:
        (host.project / "deploy.sh").write_text("#!/bin/sh\ntouch deployed\n")
        (host.project / "deploy.sh").chmod(0o700)
        connect(host, client)
        common = [
            client.shell(line)
            for line in ("echo hello", "cat .env", "./deploy.sh", "cat key.txt", "cat card.txt")
        ]
        with approving(host, host.project / "deployed"):
            seen = converse(
                client, [*common, *script(host), host.stop, client.shell("touch late")], home, host.project
            )
        assert not (host.project / "late").exists()
        calls = host.sql(
            "SELECT tool, arg_max(status, seq) AS status FROM receipts WHERE tool LIKE 'coding_agent.%'"
            " OR tool LIKE 'tasks.%' GROUP BY operation_id, tool ORDER BY min(seq)"
        )
    verify(host.workspace, deep=True)
    allowed, denied, _, masked, withheld, *rest, down = seen
    assert "hello" in allowed
    assert "holds credentials [no-credentials]" in denied
    assert "key [masked secret]" in masked
    assert "withheld: it holds a card number" in withheld
    assert "no host is running" in down
    assert not [secret for secret in (TOKEN, CARD, "swordfish") if secret in json.dumps(seen)]
    return rest, [f"{call['tool'].partition('.')[2]} {call['status']}" for call in calls]


def test_claude_code(tmp_path):
    def script(host):
        (host.project / f"{CARD}.pdf").touch()
        return [
            ("Write", {"file_path": f"{host.project}/new.txt", "content": "new"}),
            ("Read", {"file_path": f"{host.project}/key.txt"}),
            ("Read", {"file_path": f"{host.project}/card.txt"}),
            ("Grep", {"pattern": "card", "output_mode": "content"}),
            ("Glob", {"pattern": "*.pdf"}),
            ClaudeCode.shell("exit 3"),
            ("mcp__my-coder__tasks_discover", {}),
        ]

    (_, masked, *withheld, _, own), record = run(tmp_path, ClaudeCode, script)
    assert "[masked secret]" in masked
    assert ["is withheld" in text for text in withheld] == [True] * 3
    assert "so101-reach" in own
    assert record == [
        *("shell succeeded", "shell denied", *["shell succeeded"] * 3),
        *("write succeeded", *["read succeeded"] * 4, "shell failed", "discover succeeded"),
    ]


def test_a_failure_that_cannot_be_masked_ends_the_turn_and_its_unreported_calls(host, tmp_path):
    (home := tmp_path / "home").mkdir()
    connect(host, ClaudeCode)
    refused = ("Write", {"file_path": f"{host.project}/refused-by-the-client.txt", "content": "new"})
    script = [refused, ClaudeCode.shell("cat key.txt; exit 1"), ClaudeCode.shell("touch later")]
    assert len(converse(ClaudeCode, script, home, host.project)) == 1
    assert not (host.project / "later").exists()
    assert [
        op.status
        for op in Client(host.workspace.credentials / "my-coder.json", root=host.root).ledger().operations
    ] == ["failed", "unknown"]


def test_codex(tmp_path):
    def script(_):
        patches = [
            f"*** Begin Patch\n*** Add File: {name}\n+new\n*** End Patch" for name in ("new.txt", ".env")
        ]
        return [*(("apply_patch", patch) for patch in patches), ("mcp__my_coder/tasks_discover", {})]

    (_, denied, own), record = run(tmp_path, Codex, script)
    assert ("no-credentials" in denied, "so101-reach" in own) == (True, True)
    assert record == [
        *("shell unknown", "shell denied", *["shell unknown"] * 3),
        *("write succeeded", "write denied", "discover succeeded"),
    ]
