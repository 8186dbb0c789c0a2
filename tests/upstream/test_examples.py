import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.forking import forking_command
from tests.harness import run_cli
from tests.upstream.support import REPOSITORY, real_server


def follow_readme(example, tmp_path, *servers):
    """Runs every command of an example's README, and returns what they printed."""
    text = (REPOSITORY / "examples" / example / "README.md").read_text()
    script = "\n".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    folders = [Path(program).parent for program in (sys.executable, *map(real_server, servers))]
    with forking_command() as first, (tmp_path / "output").open("w") as output:
        path = os.pathsep.join([first, *map(str, folders), os.environ["PATH"]])
        env = os.environ | {"PATH": path, "TMPDIR": str(tmp_path)}
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=REPOSITORY, env=env, stdout=output, stderr=output, process_group=0
        )
        try:
            status = shell.wait(170)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "output").read_text()
    assert status == 0, printed
    return printed


def statuses(printed):
    return re.findall(r'^  "status": "(\w+)"', printed, re.MULTILINE)


def test_refunds_over_100_wait_for_finance(tmp_path):
    printed = follow_readme("refunds", tmp_path)
    assert statuses(printed) == ["succeeded", "pending_approval", "succeeded"]
    assert "order B-2: 250.00 refunded in all" in printed
    assert re.search(r"approval .*large-refund", printed)
    (config,) = tmp_path.glob("*/broker.toml")
    tested = run_cli("policy", "test", root=config.parent)
    assert tested.returncode == 0, tested.stdout + tested.stderr


def test_a_frameworks_function_is_guarded_and_the_model_hears_of_a_denial(tmp_path):
    printed = follow_readme("pydantic-ai", tmp_path)
    assert re.findall("paying .*", printed) == ["paying 300 back for A-1"]
    assert "600 of refunds in 24 hours (tell the customer that a person will follow up;" in printed
    assert re.search(r"outcome .*succeeded.*\n.*deny .*daily-refunds", printed)


def test_a_companys_rules_remember_and_read_arguments(tmp_path):
    printed = follow_readme("company", tmp_path)
    assert statuses(printed) == ["succeeded"] * 3 + ["denied"] * 2 + ["succeeded"]
    assert "that would make 500.5 of refunds" in printed
    assert "GITHUB_TOKEN=[masked secret]" in printed
    assert re.search(r"refunded .* 499", printed)


def test_a_coding_agents_rules_start_as_shadows_and_then_block(tmp_path):
    printed = follow_readme("coding-agent", tmp_path)
    answers = re.findall("^(?:allowed|blocked): .*", printed, re.MULTILINE)
    assert answers == ["allowed: cat .env", "blocked: cat .env", "allowed: git status"]
    assert re.search(r"no-credentials +coding_agent.shell", printed)
