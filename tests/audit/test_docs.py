import re
import shlex
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

from click.testing import CliRunner

from broker.audit import proofs
from broker.audit.archive import workspace_key
from broker.audit.findings import Step
from broker.audit.reading import read_record
from broker.cli.main import main
from broker.domain.merkle import leaf_hash
from broker.shipped import DOCS
from tests.audit.scribe import alter, query

RECORD = (DOCS / "record.md").read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_guides_commands_work(copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BROKER_ROOT", str(copy.root))
    printed = ""
    for line in "".join(blocks((DOCS / "auditor.md").read_text(), "sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program != "broker":
            subprocess.run(["sh", "-c", line], check=True)
            continue
        # In this process, because starting a dozen would take a dozen seconds.
        redirected = arguments[-2:-1] in ([">"], [">>"])
        result = CliRunner().invoke(main, arguments[:-2] if redirected else arguments)
        assert result.exit_code == 0, (line, result.output)
        if redirected:
            Path(arguments[-1]).write_bytes(result.stdout_bytes)
        printed += result.stdout
    assert printed.count("verified 26 receipts") == 3
    assert "verified: receipt 5" in printed


def test_the_independent_verifier_accepts_the_record_and_refuses_a_changed_one(copy):
    command = [sys.executable, "-c", blocks(RECORD, "python")[0], copy.archive, copy.verifier_key]
    assert subprocess.check_output(command, text=True) == "verified 26 receipts, of which 0 are blank\n"
    alter(copy.archive, "UPDATE receipts SET body = body || ' ' WHERE seq = 3")
    assert b"AssertionError" in subprocess.run(command, capture_output=True, check=False).stderr


def test_the_documented_check_accepts_the_proof_of_every_receipt(story):
    documented = {}
    exec(blocks(RECORD, "python")[1], documented)
    key = workspace_key(story.workspace).verifier
    with read_record(story.workspace, None) as record:
        note = proofs.latest_checkpoint(record, key, story.workspace)
        for seq, body in enumerate(story.bodies):
            path = [b64decode(sibling) for sibling in proofs.prove(record, seq, note, key).path]
            assert documented["climb"](leaf_hash(body.encode()), seq, 26, path) == story.tree.root()


def test_the_reference_names_every_table_view_column_of_receipts_and_step(story):
    names = "SELECT name FROM (SHOW TABLES) UNION SELECT column_name FROM (DESCRIBE receipts)"
    assert [name for (name,) in query(story.workspace, names) if f"`{name}`" not in RECORD] == []
    for step in Step:
        assert f"\n{step:d}. **{step.name.replace('_', ' ').capitalize()}" in RECORD
