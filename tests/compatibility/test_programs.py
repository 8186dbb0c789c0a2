"""A released client and its commands, as they were, against today's host."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import HostProcess

COMMITS = {"0.1.0": "1eb384a"}
REPOSITORY = Path(__file__).parents[2]
APPROVAL = """
@id("ask") @approval("owner") forbid (principal, action == Action::"experiments.list", resource)
unless { context.approvals.contains("ask") };
"""
PROGRAM = """
import json, sys
from click.testing import CliRunner
import broker
from broker.cli.main import main
from broker.client import Client, Owner, result_of

assert broker.__file__.startswith(sys.argv[1])

def run(*arguments, status=0):
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.stdout

run("connect", "old", "--allow", "tasks.*,experiments.*", "--yes")
credential = sys.argv[2] + "/credentials/old.json"
with Client(credential) as agent, Owner() as owner:
    assert "tasks.discover" in [tool.id for tool in agent.discover()]
    experiment = {"task": "so101-reach", "goal": {"x": 0.28, "y": 0, "z": 0.15}}
    saved = result_of(agent.call("experiments.save", experiment))
    assert result_of(agent.call("experiments.read", {"revision": saved["revision"]}))
    waiting = agent.call("experiments.list")
    assert [item.operation_id for item in owner.inbox().items] == [waiting.operation_id]
    assert "experiments.list" in run("inbox")
    run("approve", waiting.operation_id)
    assert agent.wait(waiting).status == "succeeded"
    assert len(agent.ledger().operations) == 3 and owner.receipts().receipts
    old_grant = agent.grant_id
run("people", "add", "fiona", "--group", "finance", "--credential-file", sys.argv[2] + "/fiona.json")
assert "fiona" in run("people", "list")
assert all(run(command) for command in ("status", "clients", "grants"))
run("renew", old_grant)
run("policy", "reload")
print(run("call", "tasks.discover", "--credential", credential))
"""


@pytest.mark.parametrize("release", COMMITS)
def test_its_client_and_commands_work_against_this_host(release, tmp_path):
    source = subprocess.run(["git", "archive", COMMITS[release]], cwd=REPOSITORY, capture_output=True)
    if source.returncode:
        pytest.skip(f"this checkout's history lacks release {release}")
    (old := tmp_path / "old").mkdir()
    subprocess.run(["tar", "-x", "-C", old], input=source.stdout, check=True)
    with HostProcess(tmp_path, rules=APPROVAL) as host:
        environment = os.environ | {"PYTHONPATH": str(old), "BROKER_ROOT": str(host.root)}
        command = [sys.executable, "-c", PROGRAM, old, host.root]
        done = subprocess.run(command, cwd=old, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["status"] == "succeeded"
