"""The owner's guide and the agent's, followed in order against one real host."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from broker.domain.errors import HTTP_STATUS
from broker.domain.operations import Status
from broker.shipped import DOCS
from tests.forking import forking_command
from tests.harness import HostProcess

OWNER, AGENTS, SIMULATION = (
    (DOCS / f"{name}.md").read_text("utf-8") for name in ("owner", "agents", "simulation")
)


def follow(host, page, commands):
    """Runs each block of shell or Python, agreeing to what it asks. Returns all that they printed."""
    path = os.pathsep.join([commands, str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"BROKER_ROOT": str(host.root), "PATH": path, "no_proxy": "127.0.0.1"}
    printed = ""
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        command = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        done = subprocess.run(
            command, input="y\n", capture_output=True, text=True, cwd=host.folder, env=environment
        )
        assert done.returncode == 0, (code, done.stdout, done.stderr)
        printed += done.stdout
    return printed


@pytest.mark.skipif(not shutil.which("curl") and os.environ.get("CI") != "true", reason="curl is missing")
def test_a_reader_can_follow_both_guides(tmp_path):
    with HostProcess(tmp_path, config="simulation.workers = 1") as host, forking_command() as commands:
        owned, called = follow(host, OWNER, commands), follow(host, AGENTS, commands)
        assert follow(host, SIMULATION.partition("\n## ")[0], commands).startswith("1.0 {'low'")
    assert '"mcpServers"' in owned
    assert "limit-tool-calls" in owned.partition("exit code 3")[2], "`tail` shows the denial"
    assert "coder revoked" in owned
    assert "planner live 50" in owned
    assert "denied ('limit-simulation-runs',)" in called
    assert "of 8 runs reached the goal" in called
    assert '"name":"my-agent"' in called
    assert (tmp_path / "runs.csv").read_text().count("\n") == 1 + 8


def test_the_agents_guide_names_every_status_and_error():
    assert [name for name in get_args(Status) if f"`{name}`" not in AGENTS] == []
    for code, status in HTTP_STATUS.items():
        assert re.search(rf"`{code}`[^|\n]*\| {status} ", AGENTS), code
