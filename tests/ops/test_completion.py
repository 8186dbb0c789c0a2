import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.shell_completion import ShellComplete

from broker.cli.main import COMMANDS, main


def completions(line):
    *words, incomplete = line.split(" ")
    shell = ShellComplete(main, {}, "broker", "_BROKER_COMPLETE")
    return [item.value for item in shell.get_completions(words, incomplete)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", list(COMMANDS)),
        ("do", ["doctor", "docs-mcp"]),
        ("--ro", ["--root"]),
        ("audit sq", ["sql"]),
        ("audit sql --format c", ["csv"]),
        ("--root elsewhere doctor --j", ["--json"]),
    ],
)
def test_commands_flags_and_choices_complete(line, expected):
    assert completions(line) == expected


def test_every_command_completes_without_a_workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("BROKER_ROOT", str(tmp_path / "none"))
    for name in COMMANDS:
        assert "--help" in completions(f"{name} --")
    assert list(tmp_path.iterdir()) == []


def test_bash_completes_a_command_without_loading_any():
    script = """
        eval "$(_BROKER_COMPLETE=bash_source broker 2>/dev/null)"
        COMP_WORDS=(broker ""); COMP_CWORD=1
        PYTHONVERBOSE=1 _broker_completion broker
        echo "${COMPREPLY[@]}"
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == list(COMMANDS)
    loaded = {line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import '")}
    assert {name for name in loaded if name.startswith("broker.cli.")} == {
        "broker.cli.main",
        "broker.cli.common",
    }
