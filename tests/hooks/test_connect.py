"""`broker connect --hooks`, and the files that it merges into."""

import json
import subprocess

import pytest

from broker.domain.errors import Refusal
from broker.hooks.settings import SettingsFile, hook_settings
from tests.harness import HostProcess

CONNECT = ["connect", "coder", "--client", "claude-code", "--hooks", "--allow", "coding_agent.*"]
LINT = {"type": "command", "command": "make lint # für alle"}
THEIRS = {"model": "opus", "hooks": {"PreToolUse": [{"matcher": "Edit", "hooks": [LINT]}], "Setup": []}}


def ours(credential="c.json"):
    return hook_settings("codex", ["python", "-m", "broker", "hook", "--credential", credential])


def test_it_turns_the_tools_on_with_consent_and_grants_a_working_day(tmp_path):
    settings = tmp_path / ".claude/settings.local.json"
    with HostProcess(tmp_path, config="# Mine.\n") as host:
        assert host.cli(*CONNECT, input="n\n").returncode == 1
        assert host.workspace.config.read_text() == "# Mine.\n"
        printed = host.cli(*CONNECT, input="y\ny\n")
        assert ("For 8h" in printed.stderr, "16,000 calls" in printed.stderr) == (True, True)
        assert "For 1h" in host.cli(*CONNECT, "--for", "1h", "--merge", settings, "--yes").stderr
        assert json.loads(settings.read_text()) == json.loads(printed.stdout)
    (handler,) = json.loads(printed.stdout)["hooks"]["PreToolUse"][0]["hooks"]
    assert (handler["onFailure"], "--server" in handler["command"]) == ("block", False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--allow", "coding_agent.*", "--client", "cursor", "--hooks"],
            "needs --client claude-code or codex",
        ),
        (["--allow", "tasks.*", "--client", "codex", "--hooks"], "every tool is blocked"),
        (["--allow", "tasks.*", "--merge", "a.json"], "needs --hooks"),
    ],
)
def test_flags_that_do_not_go_together_are_named(host, flags, message):
    assert message in host.cli("connect", "coder", *flags, "--yes").stderr


@pytest.mark.parametrize("command", [["/no such/python"], ["sh", "-c", "kill -9 $$"], ["false"]])
def test_the_settings_block_with_a_reason_when_the_hook_cannot_run(command):
    (handler,) = hook_settings("codex", command)["hooks"]["PreToolUse"][0]["hooks"]
    done = subprocess.run(handler["command"], shell=True, capture_output=True, text=True)
    assert (done.returncode, "the hook could not run" in done.stderr) == (2, True)


def test_a_broken_hook_never_orders_the_agent_to_go_on():
    (handler,) = hook_settings("codex", ["sh", "-c", "exit 2"])["hooks"]["Stop"][0]["hooks"]
    assert subprocess.run(handler["command"], shell=True).returncode == 1


@pytest.mark.parametrize(("mark", "indent", "newline"), [("", 2, "\n"), ("\ufeff", "\t", "\r\n")])
def test_merging_keeps_what_is_there_and_replaces_only_its_own(tmp_path, mark, indent, newline):
    (link := tmp_path / "settings.json").symlink_to(target := tmp_path / "dotfile")
    target.write_text(mark + json.dumps(THEIRS, indent=indent), newline=newline)
    target.chmod(0o640)
    SettingsFile(link).merge(ours("old.json"))
    SettingsFile(link).merge(ours())
    merged = ours()["hooks"] | {"PreToolUse": THEIRS["hooks"]["PreToolUse"] + ours()["hooks"]["PreToolUse"]}
    expected = THEIRS | {"hooks": THEIRS["hooks"] | merged}
    text = json.dumps(expected, indent=indent, ensure_ascii=False) + "\n"
    assert target.read_bytes() == text.replace("\n", newline).encode()
    before = target.stat()
    SettingsFile(link).merge(ours())
    assert (link.is_symlink(), before.st_mode & 0o777, target.stat().st_ino) == (True, 0o640, before.st_ino)


def test_a_hook_that_shares_a_group_with_ours_stays(tmp_path):
    settings = ours("old.json")
    settings["hooks"]["Stop"][0]["hooks"].append(LINT)
    (path := tmp_path / "hooks.json").write_text(json.dumps(settings))
    SettingsFile(path).merge(ours())
    assert json.loads(path.read_text())["hooks"]["Stop"] == [{"hooks": [LINT]}, *ours()["hooks"]["Stop"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n// Mine\n"a": 1}', "line 2"),
        (b'{"hooks": {}, "hooks": {}}', "`hooks` is given twice"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b'{"hooks": {"Stop": {"command": "x"}}}', "list of groups"),
        (b"[]", "not an object"),
    ],
)
def test_a_file_that_would_lose_something_is_refused(tmp_path, content, message):
    (path := tmp_path / "settings.json").write_bytes(content)
    with pytest.raises(Refusal, match=message):
        SettingsFile(path)
