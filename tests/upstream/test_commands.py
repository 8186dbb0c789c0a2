import tomllib

import pytest

from tests.upstream.support import Scripted, governed, tool, upstream_cli

TEXT = {"type": "string"}
RUN = tool("run", {"command": TEXT}, description="Runs a line in the shell.")
RULES = """
@id("forced") @message("`{command.line}` is forced") forbid (principal, action == Action::"s.run", resource)
when { context has command && context.command.program == "git" && context.command.arguments.contains("-f") };
@id("written") forbid (principal, action == Action::"s.run", resource)
when { context has path && context.path_written && context.path like "*.py" };
@id("removed") forbid (principal, action == Action::"s.run", resource)
when { context has path && context.path like "*.py" }
when { context has command && context.command.program == "rm" };
"""


@pytest.mark.anyio
async def test_a_line_is_decided_for_each_command_with_its_files(tmp_path):
    server, project, root = Scripted(tmp_path / "s", RUN), tmp_path / "project", tmp_path / "w"
    project.mkdir()
    names = [f"{number}.py" for number in range(200)]
    for name in names:
        (project / name).touch()
    table = server.table(more='band = "standard"\ntools.run.commands = ["command"]')
    expected = {
        f"ls / {tmp_path} $HOME; cat 1.py > copy; rm copy": (),
        f'git status && git add {" ".join(names)} && git commit -m "$M" && git push $R; git log': (),
        "ls; sudo git push -f": ("forced",),
        "echo > 1.py": ("written",),
        "ls 1.py | xargs rm": ("removed",),
        "cat ../link/broker.toml": ("workspace-paths",),
        "tee ../link/policies/new.cedar": ("workspace-paths",),
        "eval a; git push -f": ("unreadable-command", "forced"),
    }
    async with governed(root, table, RULES) as (host, agent):
        (tmp_path / "link").symlink_to(host.workspace.policies.parent)
        replies = [
            await agent.call("s.run", {"command": f"cd {project} && {{ {line}; }}"}) for line in expected
        ]
        waiting = await agent.call("s.run", {"command": "$PROGRAM push"}, wait_s=0)
    assert [reply.error.rules if reply.error else () for reply in replies] == list(expected.values())
    assert "`git push -f` is forced" in replies[2].error.message
    assert (waiting.status, len(server.calls)) == ("pending_approval", 2)


@pytest.mark.parametrize("flags", [[], ["--yes"]])
def test_commands_are_proposed_only_to_an_owner_who_confirms(tmp_path, flags):
    spawn = tool("spawn", {"command": TEXT, "args": TEXT}, description="Starts a program without a shell.")
    server, root = Scripted(tmp_path / "s", RUN, spawn, tool("redis", {"command": TEXT})), tmp_path / "w"
    upstream_cli(root, "add", "s", *flags, "--", *server.command, input="y")
    written = tomllib.loads((root / "broker.toml").read_text())["upstreams"]["s"].get("tools")
    assert written == (None if flags else {"run": {"commands": ["command"]}})
