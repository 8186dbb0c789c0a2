"""The SDK's client, `broker mcp`, the host and the reference servers, under the coding example's rules."""

import json
import subprocess

import pytest
from mcp import Client, StdioServerParameters

from tests import forking, harness
from tests.harness import HostProcess
from tests.upstream.support import REPOSITORY, real_server, upstream_cli

pytestmark = pytest.mark.anyio


def make_project(folder):
    folder.mkdir()
    (folder / "main.py").write_text("print('hello')\n")
    (folder / ".env").write_text("PASSWORD=swordfish\n")
    (folder / "out").symlink_to(folder.parent)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "main.py", ".env"], [*author, "commit", "-m", "First steps"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def said(result):
    return "\n".join(block.text for block in result.content)


async def test_two_commands_put_real_servers_behind_the_gate(tmp_path, monkeypatch):
    # One host goes through its own imports, those that it puts off too, and through the interpreter's exit.
    monkeypatch.setattr(harness, "start_broker", forking.fresh)
    project = make_project(tmp_path / "project")
    servers = {
        "files": {"command": real_server("files"), "args": [str(tmp_path)]},
        "git": {"command": real_server("git")},
        "time": {"command": real_server("time"), "args": ["--local-timezone", "UTC"]},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    rules = (REPOSITORY / "tests/upstream/project.cedar").read_text()
    with HostProcess(tmp_path, rules=rules.replace("/srv/project", str(project))) as host:
        imported = upstream_cli(host.root, "import", tmp_path / "mcp.json", input="y")
        assert imported.exit_code == 0, imported.output
        connected = host.cli("connect", "coder", "--allow", "files.*,git.*,time.*", "--yes")
        entry = json.loads(connected.stdout)["mcpServers"]["coder"]

        async with Client(StdioServerParameters(**entry)) as client:
            call = client.call_tool
            assert "hello" in said(
                await call("files_read_text_file", {"path": f"{project}/main.py", "head": None})
            )
            assert "First steps" in said(await call("git_git_log", {"repo_path": str(project)}))
            assert "Etc/UTC" in said(await call("time_get_current_time", {"timezone": "Etc/UTC"}))
            missing = await call("files_read_text_file", {"path": f"{project}/absent"})
            assert (missing.is_error, "ENOENT" in said(missing)) == (True, True)

            for name, arguments, reason in [
                ("files_read_text_file", {"path": f"{project}/out/mcp.json"}, "project-only"),
                ("files_read_text_file", {"path": f"{project}/.env "}, "ends in a space"),
                ("files_read_text_file", {"path": f"{project}/.git/config"}, "no-git-folder"),
                (
                    "files_read_multiple_files",
                    {"paths": [f"{project}/main.py", f"{project}/.env"]},
                    "no-dotenv",
                ),
                (
                    "files_move_file",
                    {"source": f"{project}/.env", "destination": f"{project}/a"},
                    "no-dotenv",
                ),
                ("git_git_status", {"repo_path": f"{project}/.."}, "project-only"),
                ("git_git_status", {"repo_path": f"{project}/$HOME"}, "environment variable"),
            ]:
                refused = await call(name, arguments)
                assert (refused.is_error, reason in said(refused)) == (True, True), said(refused)

            # What the example warns of: once its band is lowered, this prints files that no call names.
            assert "swordfish" in said(
                await call("git_git_show", {"repo_path": str(project), "revision": "HEAD"})
            )
        assert host.stop() == 0
    assert "Traceback" not in host.log.read_text()
