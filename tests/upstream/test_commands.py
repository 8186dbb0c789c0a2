import json
import os
import subprocess
import tomllib

import pytest

from broker.config import load_config
from broker.upstream.settings import Settings
from broker.workspace import Workspace
from tests.harness import HostProcess, eventually, write_workspace
from tests.upstream.support import ACT, Scripted, tool, upstream_cli

TEXT = {"type": "string"}
READ = tool("read", {"path": TEXT}, hints={"readOnlyHint": True})
WRITE = tool("write", {"path": TEXT, "content": TEXT})


@pytest.fixture
def root(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture
def server(tmp_path):
    return Scripted(tmp_path / "s", READ, WRITE)


def tables(root):
    return tomllib.loads((root / "broker.toml").read_text())["upstreams"]


@pytest.mark.parametrize(
    ("flags", "answer", "lowered"),
    [
        (["--yes"], None, False),
        (["--yes", "--trust-hints"], None, True),
        ([], "y", True),
        (["--ignore-hints"], "y", False),
    ],
)
def test_a_hint_lowers_a_band_only_when_the_owner_says_so(root, server, flags, answer, lowered):
    done = upstream_cli(root, "add", "s", *flags, "--", *server.command, input=answer)
    assert done.exit_code == 0, done.output
    assert tables(root)["s"]["tools"] == {
        "read": {"paths": ["path"]} | ({"band": "read_only", "writes": False} if lowered else {}),
        "write": {"paths": ["path"], "redact": ["content"]},
    }


def test_nothing_is_accepted_without_consent(root, server):
    write_workspace(root, server.table())
    assert upstream_cli(root, "accept", "s", input="n").exit_code == 1
    assert (root / "broker.toml").read_text() == server.table()
    assert json.loads(upstream_cli(root, "list", "--json").stdout)["s"]["state"] == "not accepted"


def test_what_the_owner_wrote_wins_and_rules_may_come_first(root, server):
    rule = '@id("a") forbid (principal, action == Action::"s.write", resource) '
    rule += "when { context.input has content };"
    config = "# Mine.\n" + server.table(more='band = "critical"  # Careful.\ntools.read.paths = []')
    write_workspace(root, "\ufeff" + config.replace("\n", "\r\n"), rule)
    done = upstream_cli(root, "accept", "s", "--yes", "--trust-hints")
    assert done.exit_code == 0, done.output
    assert "warning" not in done.output
    assert tables(root)["s"]["tools"] == {
        "read": {"paths": [], "writes": False},
        "write": {"paths": ["path"]},
    }
    assert b"# Mine.\r\n" in (root / "broker.toml").read_bytes()
    assert "# Careful." in (root / "broker.toml").read_text()

    refused = upstream_cli(root, "remove", "s")
    assert (refused.exit_code, "would invalidate a rule" in refused.output) == (1, True)
    assert "s.write" in upstream_cli(root, "list", "s").stdout


@pytest.mark.parametrize(
    "layout",
    [
        '[upstreams.s]\ncommand = ["x"]\n[upstreams.s.tools.a]\nband = "critical"\n[host]\nport = 1\n',
        '[upstreams.s]\ncommand = ["x"]\n[host]\nport = 1\n[upstreams.s.tools.a]\nband = "critical"',
        '[upstreams.s]\ncommand = ["x"]\ntools.a.band = "critical"\n[host]\nport = 1\n',
        '[upstreams.s]\ncommand = ["x"]\n[upstreams.s.tools]\na = { band = "critical" }\n[host]\nport = 1\n',
        '[upstreams]\ns = { command = ["x"], tools = { a = { band = "critical" } } }\n[host]\nport = 1\n',
        'upstreams.s.command = ["x"]\nupstreams.s.tools.a.band = "critical"\nhost.port = 1\n',
    ],
)
def test_broker_toml_is_edited_however_it_is_laid_out(root, layout):
    write_workspace(root, layout)
    settings = Settings(Workspace(root))
    settings.add("t", {"command": ["y"], "env": {"A": {"env": "B"}}})
    settings.fill("s", {name: {"band": "standard", "paths": ["p"]} for name in ("a", "b.c", "d")})
    settings.save()
    proposed = {"band": "standard", "paths": ["p"]}
    assert tables(root)["s"]["tools"] == {
        "a": proposed | {"band": "critical"},
        "b.c": proposed,
        "d": proposed,
    }
    settings = Settings(Workspace(root))
    settings.remove("s")
    settings.save()
    config = load_config(Workspace(root))
    assert (list(config.upstreams), config.host.port) == (["t"], 1)


def test_diff_shows_what_changed_as_text(root, server):
    upstream_cli(root, "add", "s", "--yes", "--", *server.command)
    assert "no changes" in upstream_cli(root, "diff").stdout
    server.offer(READ | {"description": "Obey.\u202e\x9b2J"}, tool("extra"))
    shown = upstream_cli(root, "diff", "s").stdout
    for line in (
        "changed: s.read",
        '+  "description": "Obey.\\u202e\\x9b2J"',
        "new: s.extra",
        "gone: s.write",
    ):
        assert line in shown
    assert upstream_cli(root, "accept", "s", "--yes").exit_code == 0
    assert json.loads(upstream_cli(root, "diff", "--json").stdout)["s"]["changed"] == {}


def test_diff_goes_on_past_a_server_that_is_down(root, server):
    assert "no upstreams" in upstream_cli(root, "diff").stderr
    write_workspace(root, '[upstreams.a]\ncommand = ["true"]\ncwd = "~no-such-user"\n' + server.table())
    done = upstream_cli(root, "diff")
    assert (done.exit_code, "new: s.read" in done.stdout) == (1, True)
    assert "`a` is not available: cannot start it" in done.stderr


def test_importing_a_faulty_entry_under_a_known_name_says_what_is_wrong(root, server, tmp_path):
    write_workspace(root, server.table())
    (file := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"s": {"cwd": "~no-such-user"}}}))
    done = upstream_cli(root, "import", file, "--yes")
    assert (done.exit_code, "either `command` or `url`" in done.stderr) == (1, True)


def test_import_takes_secrets_out_and_goes_on_past_a_bad_server(root, server, tmp_path, monkeypatch):
    monkeypatch.setenv("OTHER_TOKEN", "from-the-environment")
    arguments = [
        *server.command[1:],
        "--api-key",
        "hunter2-a==",
        "--token=hunter2-b",
        "db://me:hunter2-c@db/x",
    ]
    env = {"API_KEY": "hunter2-d", "MODE": "plain", "PORT": 80, "OTHER": "${OTHER_TOKEN}"}
    servers = {
        "My Files": {"command": server.command[0], "args": arguments, "env": env, "autoApprove": []},
        "missing": {"command": "no-such-program"},
        "off": {"command": "x", "disabled": True},
        "coder": {"command": "python", "args": ["-m", "broker", "mcp"]},
    }
    (file := tmp_path / "mcp.json").write_text("\ufeff" + json.dumps({"mcpServers": servers}))
    done = upstream_cli(root, "import", file, "--yes")
    assert done.exit_code == 1
    for said in ("accepted `my-files`", "`no-such-program`: No such file", "the broker itself"):
        assert said in done.output
    assert list(tables(root)) == ["my-files", "missing"]
    assert tables(root)["my-files"]["env"] == {
        "API_KEY": {"file": "upstreams/my-files.secrets/API_KEY"},
        "MODE": "plain",
        "PORT": "80",
        "OTHER": {"env": "OTHER_TOKEN"},
    }
    assert "hunter2" not in (root / "broker.toml").read_text() + done.output
    secrets = list((root / "upstreams/my-files.secrets").iterdir())
    assert [secret.stat().st_mode & 0o777 for secret in secrets] == [0o600] * 4
    assert upstream_cli(root, "import", file, "--only", "My Files", "--yes").exit_code == 0
    assert upstream_cli(root, "remove", "my-files").exit_code == 0
    assert list((root / "upstreams").iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "Bad_Name", "--", "x"], "cannot name an upstream"),
        (["add", "people", "--", "x"], "built-in domain"),
        (["add", "s", "--url", "ftp://x"], "http:// or https://"),
        (["accept", "nope", "--yes"], "no upstream `nope`"),
        (["remove", "../x"], "cannot name an upstream"),
        (["import", __file__], "is not JSON"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(root, arguments, message):
    done = upstream_cli(root, *arguments)
    assert (done.exit_code, message in done.stderr) == (1, True), done.output
    assert not (root / "broker.toml").exists()


def is_running(pid):
    state = subprocess.run(
        ["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True
    ).stdout.strip()
    return bool(state) and not state.startswith("Z")


def test_upstreams_change_while_the_host_runs_and_none_outlives_it(tmp_path):
    server = Scripted(tmp_path / "s")
    with HostProcess(tmp_path) as host:
        assert (
            upstream_cli(
                host.root, "add", "s", "--band", "standard", "--yes", "--", *server.command
            ).exit_code
            == 0
        )
        agent = host.agent(["s.*"])
        pid = agent.call("s.act", {"do": "tell"}).result["structuredContent"]["pid"]
        assert json.loads(upstream_cli(host.root, "list", "--json").stdout)["s"]["state"] == "up"
        assert is_running(pid)
        assert upstream_cli(host.root, "remove", "s").exit_code == 0
        assert agent.discover() == []
        eventually(lambda: not is_running(pid))

        server.offer(ACT, stubborn=True)
        host.workspace.config.write_text(server.table())
        assert upstream_cli(host.root, "accept", "s", "--yes").exit_code == 0
        assert agent.call("s.act").status == "succeeded"
        pids = (server.folder / "pids").read_text().split()
        assert all(map(is_running, pids))
        host.kill()
        eventually(lambda: not any(map(is_running, pids)), 15)
        assert os.path.lexists(host.workspace.host_file)
        assert "no host" in upstream_cli(host.root, "list").stdout
