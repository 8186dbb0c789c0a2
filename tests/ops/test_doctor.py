import json
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner

from broker.admin import identity
from broker.audit.database import open_archive
from broker.cli.main import main
from broker.client import Owner
from broker.gate.clock import Clock
from broker.upstream.pins import Pins, pins_file
from broker.workspace import Workspace, write_private
from tests.compatibility.stored import RELEASES, Stored
from tests.harness import eventually
from tests.ops.support import host_table, make_certificate, served

RULE = '@id("no-tasks")\nforbid (principal, action == Action::"tasks.discover", resource);\n'


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    workspace = Workspace.locate(tmp_path_factory.mktemp("doctor"))
    with served(workspace):
        pass
    return workspace


@pytest.fixture
def workspace(original, tmp_path, monkeypatch):
    monkeypatch.setattr("broker.ops.doctor._LOW_DISK_BYTES", 0)
    return Workspace.locate(shutil.copytree(original.root, tmp_path / "the owner's"))


def doctor(workspace, *flags):
    done = CliRunner().invoke(main, ["doctor", "--root", str(workspace.root), *flags], catch_exceptions=False)
    return done.exit_code, done.stdout


def faults(workspace):
    """The warnings and failures, having checked what holds for every report."""
    code, output = doctor(workspace, "--json")
    report = json.loads(output)
    found = [check for check in report["checks"] if check["status"] in ("warning", "failed")]
    assert all(check["fix"] for check in found)
    assert code == (not report["healthy"]) == any(check["status"] == "failed" for check in found)
    return [(check["check"], check["status"], f"{check['message']}; {check['fix']}") for check in found]


def write(path, text):
    write_private(path, text.encode())


def contents(workspace):
    files = [path for path in workspace.root.rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files if not path.name.endswith(("-wal", "-shm"))}


def test_a_sound_workspace_passes_every_check_and_is_left_as_it_was(workspace):
    before = contents(workspace)
    code, output = doctor(workspace, "--strict")
    assert code == 0, output
    checked = {line.split()[1] for line in output.splitlines() if line.startswith("ok")}
    assert checked >= {"permissions", "certificate", "state", "archive", "policies", "upstreams", "clock"}
    assert contents(workspace) == before


def test_no_workspace_is_a_failure_and_makes_none(tmp_path):
    [(check, status, text)] = faults(Workspace(tmp_path / "none"))
    assert (check, status) == ("workspace", "failed")
    assert "broker serve" in text
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["broker.toml"], "no host has run"),
        (["broker.toml", "audit.duckdb"], "state.sqlite is missing"),
        (["audit.duckdb", "state.backup"], "is a backup"),
    ],
)
def test_a_folder_with_no_state_is_named_for_what_it_is(tmp_path, files, said):
    for name in files:
        (tmp_path / name).touch()
    [(_, status, text)] = faults(Workspace(tmp_path))
    assert (status, said in text) == ("failed", True)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('[upstreams.a]\ncommand = "server --flag"', "as one list"),
        ('[upstreams.a]\ncommand = ["server"]\nargs = ["--flag"]', "as one list"),
        ('[front_ends.portal]\nkey = "hunter2"', '{ env = "VARIABLE" }'),
    ],
)
def test_a_setting_in_another_programs_form_is_shown_the_right_one(workspace, text, said):
    write(workspace.config, text)
    [(check, _, told)] = faults(workspace)
    assert (check, said in told, "hunter2" in told) == ("configuration", True, False)


def test_a_port_that_is_given_twice_is_pointed_out(workspace):
    write(workspace.config, "[host]\nport = 8443\n[workbench]\nport = 8443\n")
    [(check, status, text)] = faults(workspace)
    assert (check, status, "8443 is given twice" in text) == ("listening", "warning", True)


def test_the_fixes_for_permissions_can_be_pasted_into_a_shell(workspace):
    write(workspace.policies / "it's $(mine).cedar", RULE)
    for path in (workspace.root, workspace.signing_key, workspace.policies / "it's $(mine).cedar"):
        path.chmod(0o777)
    checks = json.loads(doctor(workspace, "--json")[1])["checks"]
    found = [check for check in checks if check["check"] == "permissions"]
    assert [check["status"] for check in found] == ["failed", "warning"]
    for check in found:
        subprocess.run(check["fix"], shell=True, check=True)
    assert faults(workspace) == []


def damage_the_state(workspace):
    with workspace.state.open("r+b") as file:
        file.seek(3 * 4096)
        file.write(b"\xff" * 8192)


def nearly_expired(workspace):
    made = identity.create(workspace, datetime.now(UTC) - identity.LIFETIME + timedelta(days=10))
    with closing(sqlite3.connect(workspace.state)) as state, state:
        state.execute(
            "UPDATE settings SET value = ? WHERE name = ?", (identity.fingerprint(made), identity.PIN)
        )


def run_an_hour_ahead(workspace):
    with served(workspace, clock=Clock(lambda: time.time() + 3630)):
        pass


def configured(text, **files):
    def prepare(workspace):
        write(workspace.config, text)
        make_certificate(workspace.root, "broker.test", days=5)
        for name, content in files.items():
            write(workspace.root / name, content)

    return prepare


def accepted(table):
    def prepare(workspace):
        write(workspace.config, f"[upstreams.files]\n{table}")
        workspace.upstreams.mkdir(mode=0o700)
        write_private(pins_file(workspace, "files"), Pins().encode())

    return prepare


def failed_verification(workspace):
    note = {"time": "2026-01-01T00:00:00.000Z", "size": 2, "verdict": "failed", "message": "receipt 1"}
    write(workspace.root / "last-verification.json", json.dumps(note))


HOOK = '[[webhooks]]\nurl = "http://127.0.0.1:9"\nsecret = '
FRONT_END = '[front_ends.portal]\nkey = { file = "key" }'
WORKBENCH = '[workbench]\ncertificate = "own.pem"\nkey = "own.key"\npublic_url = "https://broker.test'
FAULTS = {
    "typo": (configured("[bounds]\npage_itms = 3"), "configuration", "failed", "`page_items`"),
    "no such tool": (configured('[tools."task.discover"]'), "configuration", "failed", "tasks.discover"),
    "damaged state": (damage_the_state, "state", "failed", "broker restore"),
    "not a database": (lambda w: write(w.state, "text" * 100), "state", "failed", "broker restore"),
    "lost archive": (lambda w: w.archive.unlink(), "archive", "failed", "audit.duckdb back"),
    "lost key": (lambda w: w.signing_key.unlink(), "archive", "failed", "from a backup"),
    "unverified": (failed_verification, "archive", "failed", "broker audit verify"),
    "clock": (run_an_hour_ahead, "clock", "warning", "is 1:00:"),
    "other certificate": (identity.create, "certificate", "failed", "broker certificate renew"),
    "old certificate": (nearly_expired, "certificate", "warning", "broker certificate renew"),
    "open port": (configured('[host]\nlisten = "0.0.0.0"'), "listening", "failed", "needs `certificate`"),
    "own certificate": (configured(host_table()), "listening", "warning", "`host.certificate` expires"),
    "half a workbench": (configured('[workbench]\nkey = "own.key"'), "listening", "failed", "all three"),
    "workbench's path": (configured(WORKBENCH + '/broker"'), "listening", "failed", "with no path"),
    "no token": (lambda w: write(w.owner_credential, "text"), "credential", "failed", "remove"),
    "token": (lambda w: write(w.owner_credential, '{"token": "x"}'), "credential", "failed", "remove"),
    "rule": (lambda w: write(w.policies / "a.cedar", RULE[:-3]), "policies", "failed", "a.cedar:"),
    "unaccepted": (configured('[upstreams.files]\ncommand = ["sh"]'), "upstreams", "warning", "accept files"),
    "program": (accepted('command = ["no-such-server"]'), "upstreams", "failed", "`no-such-server`"),
    "folder": (accepted('command = ["sh"]\ncwd = "gone"'), "upstreams", "failed", "gone does not exist"),
    "upstream's secret": (accepted('url = { file = "gone" }'), "upstreams", "failed", "write the secret"),
    "variable": (configured(HOOK + '{ env = "BROKER_UNSET" }'), "secrets", "warning", "BROKER_UNSET is set"),
    "weak secret": (configured(HOOK + '{ file = "key" }', key="short"), "secrets", "failed", "openssl rand"),
    "not a key": (configured(FRONT_END, key="text"), "secrets", "failed", "does not suit EdDSA"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_reported_once_with_its_fix(workspace, fault):
    cause, check, status, words = FAULTS[fault]
    cause(workspace)
    [found] = faults(workspace)
    assert found[:2] == (check, status)
    assert words in found[2]


def test_a_warning_fails_only_with_strict(workspace, monkeypatch):
    monkeypatch.setattr("broker.ops.doctor._LOW_DISK_BYTES", 2**70)
    assert (doctor(workspace)[0], doctor(workspace, "--strict")[0]) == (0, 1)


def test_an_archive_that_someone_holds_is_a_warning(workspace, monkeypatch):
    monkeypatch.setattr("broker.ops.doctor._ARCHIVE_WAIT_S", 0)
    with open_archive(workspace.archive, write=True):
        assert [found[:2] for found in faults(workspace)] == [("archive", "warning")]


def test_the_address_that_a_killed_host_left_is_not_asked(workspace, monkeypatch):
    write(workspace.host_file, '{"url": "https://127.0.0.1:9"}')
    monkeypatch.setattr("httpx2.get", lambda *_, **__: pytest.fail("it was asked"))
    assert "it is not running" in doctor(workspace)[1]


def test_a_running_host_adds_its_own_account(workspace):
    accepted('command = ["false"]')(workspace)
    with served(workspace) as host, Owner(root=workspace.root) as owner:
        eventually(lambda: owner.act("status").result["upstreams"]["files"]["state"] == "down")
        write(workspace.policies / "a.cedar", RULE)
        host.webhooks.health = lambda: {"problem": "3 given up on"}
        webhooks, rules, upstream = (text for *_, text in faults(workspace))
        assert "3 given up on" in webhooks
        assert "retry_webhooks" in webhooks
        assert "broker policy reload" in rules
        assert "files is down" in upstream
        owner.act("reload_policy")
        assert "and in force" in doctor(workspace)[1]


def test_a_guarantee_that_would_stop_the_host_is_found(workspace):
    (workspace.policies / "guarantees").mkdir(mode=0o700)
    write(workspace.policies / "guarantees" / "a.cedar", '@id("all") forbid (principal, action, resource);')
    ((*_, text),) = faults(workspace)
    assert "the guarantee `all` is broken" in text


@pytest.mark.parametrize("lost", ["evidence", "evidence/*", "evidence/*/runs.jsonl"])
def test_lost_evidence_is_found(tmp_path, lost):
    workspace = Stored(RELEASES / "0.1.0", tmp_path).take_over().workspace
    assert "evidence" not in [check for check, _, _ in faults(workspace)]
    next(workspace.root.glob(lost)).rename(tmp_path / "elsewhere")
    ((status, said),) = [(status, said) for check, status, said in faults(workspace) if check == "evidence"]
    assert (status, "missing from 1 of 1 folders, such as evidence/" in said) == ("failed", True)
