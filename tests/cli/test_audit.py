import csv
import io
import json
import subprocess
import sys
from hashlib import sha256

import pytest
from click.testing import CliRunner

from broker.cli.main import main
from tests.audit.scribe import Scribe, alter, query
from tests.harness import HostProcess, prepared

NAMES = ["=1+1", "+1", "-1", "@SUM(A1)", " \t=1", "\uff1d1", 'a,"b"\nc', "\x1b[2J\x9b\0\u202e", "[red]é😀[/]"]


@pytest.fixture(scope="module")
def scribe(tmp_path_factory):
    """Its last two receipts wait in the outbox."""
    scribe = Scribe(tmp_path_factory.mktemp("workspace"))
    clients = [scribe.enroll(name) for name in NAMES]
    grant = scribe.delegate(clients[0])
    scribe.archive()
    scribe.operation_id = scribe.read(grant)
    scribe.commit()
    scribe.close()
    return scribe


@pytest.fixture
def audit(scribe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, root=scribe.workspace.root, exit_code=0, **options):
        command = ["audit", *map(str, arguments), "--root", str(root)]
        result = CliRunner().invoke(main, command, catch_exceptions=False, **options)
        assert result.exit_code == exit_code, result.output
        return result

    return run


def test_agents_text_is_exact_in_json_and_harmless_in_a_spreadsheet_or_terminal(audit):
    query = 'SELECT name AS "=name", -1 AS n FROM clients ORDER BY enrolled_at'
    printed = {style: audit("sql", query, "--format", style).stdout for style in ("json", "csv", "table")}
    assert json.loads(printed["json"]) == [{"=name": name, "n": -1} for name in NAMES]
    expected = [*(f"'{name}" for name in NAMES[:6]), NAMES[6], r"\x1b[2J\x9b\x00\u202e", NAMES[8]]
    assert list(csv.reader(io.StringIO(printed["csv"]))) == [["'=name", "n"], *([n, "-1"] for n in expected)]
    assert NAMES[8] in printed["table"]
    assert not set("".join(printed.values())) & set(NAMES[7].replace("[2J", ""))


def test_a_table_too_wide_for_the_terminal_loses_no_column(audit):
    query = "SELECT " + ", ".join(f"'value {n}' AS column_{n}" for n in range(30))
    terminal = {"TTY_COMPATIBLE": "1", "TERM": "dumb", "COLUMNS": "80"}
    lines = audit("sql", query, env=terminal).stdout.strip().splitlines()
    assert [line.split() for line in lines] == [[f"column_{n}", "value", str(n)] for n in range(30)]


def test_text_that_the_locale_lacks_is_spelt_out(scribe):
    command = ["audit", "sql", "SELECT 'é😀' AS text", "--root", str(scribe.workspace.root)]
    printed = CliRunner(charset="latin-1").invoke(main, command, catch_exceptions=False).stdout
    assert r"é\U0001f600" in printed


def test_a_proof_can_be_piped(audit, scribe):
    command = [sys.executable, "-m", "broker", "audit", "verify-proof", "-", "--root", scribe.workspace.root]
    printed = subprocess.check_output(command, input=audit("prove", 1).stdout, text=True)
    assert printed.startswith("verified: receipt 1 ")


def test_a_file_that_is_no_record_is_not_met_with_advice_to_restore(audit, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    for command in (["verify"], ["sql", "SELECT 1"]):
        assert "hint: --file takes" in audit(*command, "--file", "notes.txt", exit_code=1).stderr


def test_json_has_a_value_for_every_type_and_a_name_for_every_column(audit):
    query = """
        SELECT 9007199254740993 AS a, 1.50 AS a, 'nan'::DOUBLE AS nan, [{'x': NULL}] AS list,
            TIMESTAMPTZ '2026-03-01 10:00:00+01' AS at, MAP {2: 1} AS map, count(*) AS receipts
        FROM receipts;
    """
    printed = audit(
        "sql", "-", "--format", "json", input=query.replace("\n", "\r\n").encode("utf-8-sig")
    ).stdout
    assert json.loads(printed) == [
        {
            "a": 9007199254740993,
            "a_1": 1.5,
            "nan": None,
            "list": [{"x": None}],
            "at": "2026-03-01T09:00:00Z",
            "map": {"2": 1},
            "receipts": 13,
        }
    ]
    assert json.loads(audit("sql", "-- who? a = b\nFROM approvals", "--format", "json").stdout) == []


def test_a_table_is_cut_and_the_other_formats_are_whole(audit):
    assert "first 1,000 rows" in audit("sql", "FROM range(5000)").stderr
    assert len(json.loads(audit("sql", "FROM range(5000)", "--format", "json").stdout)) == 5000


def test_ctrl_c_stops_a_long_query(scribe):
    script = """
import os, signal, threading
from broker.audit import queries
from broker.cli.main import main

def interrupted(*arguments, run=queries.run_query):
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    return run(*arguments)

signal.signal(signal.SIGINT, signal.default_int_handler)
queries.run_query = interrupted
main()
"""
    query = "SELECT sum(hash(range)) FROM range(100_000_000_000)"
    command = [sys.executable, "-c", script, "audit", "sql", query, "--root", scribe.workspace.root]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    assert (done.returncode, done.stderr.strip()) == (1, "Aborted!")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sql", "DELETE FROM receipts"], "read-only"),
        (["sql", "COPY receipts TO 'out.csv'"], "read-only"),
        (["sql", "FROM read_text('notes.txt')"], "cannot touch any other file"),
        (["sql", "SELECT 1; SELECT 2"], "one SQL statement"),
        (["sql", "FROM reciepts"], "receipts"),
        (["sql", "SELEC 1"], "syntax error"),
        (["sql", "FROM receipts", "--file", "absent.duckdb"], "there is no file `absent.duckdb`"),
        (["verify", "--file", "notes.txt"], "not a valid DuckDB database"),
        (["verify", "--file", "."], "not a Parquet snapshot"),
        (["verify", "--key", "notes.txt"], "cannot use the verifier key"),
        (["verify", "--against", "notes.txt"], "is not a signed note"),
        (["prove", "13"], "there is no receipt 13"),
        (["prove", "--operation", "nothing"], "has no operation"),
        (["verify-proof", "notes.txt"], "is not a proof"),
        (["export", "notes.txt"], "already exists"),
        (["export", "record.CSV"], "not `.CSV`"),
        (["export", "absent/snapshot.duckdb"], "there is no folder"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing(audit, tmp_path, arguments, message):
    (tmp_path / "notes.txt").write_text("private notes")
    result = audit(*arguments, exit_code=1)
    assert (message in result.stderr, result.stdout) == (True, "")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("notes.txt", "private notes")]


def test_sql_takes_json_as_other_commands_do_and_names_a_mistyped_option(audit):
    assert json.loads(audit("sql", "--json", "--n=1\nSELECT 1 AS n").stdout) == [{"n": 1}]
    assert "--format" in audit("sql", "--fromat", "csv", "SELECT 1", exit_code=2).stderr
    assert "not both" in audit("sql", "--json", "--format", "csv", "SELECT 1", exit_code=2).stderr


def test_the_printed_key_is_a_key_file(audit, scribe, tmp_path):
    audit("export", "snapshot.duckdb")
    key = scribe.workspace.verifier_key.read_bytes()
    for printed in (audit("key"), audit("key", "--file", "snapshot.duckdb")):
        assert (printed.stdout_bytes, printed.stderr) == (key, f"key fingerprint {sha256(key).hexdigest()}\n")


@pytest.mark.parametrize("command", ["audit prove --operation", "policy explain", "simulation replay"])
def test_a_clients_name_is_not_answered_as_if_it_had_no_such_operation(scribe, command):
    words = [
        *command.split(),
        scribe.operation_id,
        "--client",
        NAMES[0],
        "--root",
        str(scribe.workspace.root),
    ]
    done = CliRunner().invoke(main, words, catch_exceptions=False)
    assert (done.exit_code, "client's whole id" in done.stderr) == (2, True)


def test_a_snapshot_needs_no_workspace_and_its_faults_are_listed(audit, scribe, tmp_path):
    key, nowhere = scribe.workspace.verifier_key, tmp_path / "nowhere"
    assert "no workspace" in audit("verify", root=nowhere, exit_code=1).stderr
    assert sha256(key.read_bytes()).hexdigest() in audit("export", "snapshot.duckdb").stdout
    unkeyed = audit("verify", "--file", "snapshot.duckdb", root=nowhere)
    assert "verified 13 receipts" in unkeyed.stdout
    assert "compare its fingerprint" in unkeyed.stderr
    assert audit("checkpoint", "--file", "snapshot.duckdb", root=nowhere).stdout == audit("checkpoint").stdout

    alter("snapshot.duckdb", "UPDATE receipts SET tool = 'other' WHERE seq = 11")
    options = ("--file", "snapshot.duckdb", "--key", key.read_text())
    assert json.loads(audit("verify", *options, "--json", root=nowhere, exit_code=1).stdout) == {
        "verified": False,
        "findings": [
            {
                "step": 6,
                "message": "receipt 11 disagrees with its body in tool",
                "first_seq": 11,
                "last_seq": 11,
            }
        ],
    }
    assert not nowhere.exists()


def test_a_proof_holds_offline_and_no_part_of_it_can_be_changed(audit, scribe, tmp_path):
    proof = json.loads(audit("prove", "--operation", scribe.operation_id.upper()).stdout)
    assert (proof["seq"], proof["body"]) == (12, scribe.bodies[12])
    client = json.loads(proof["body"])["client_id"].upper()
    assert json.loads(audit("prove", "--operation", scribe.operation_id, "--client", client).stdout) == proof

    def check(change, exit_code):
        text = json.dumps(proof | change, indent=2)
        (tmp_path / "proof.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
        key = scribe.workspace.verifier_key
        return audit("verify-proof", "proof.json", "--key", key, root="nowhere", exit_code=exit_code)

    assert "verified: receipt 12" in check({}, 0).stdout
    for change in (
        {"body": scribe.bodies[11]},
        {"seq": 11},
        {"seq": -1},
        {"path": proof["path"][::-1]},
        {"path": ["?"]},
        {"checkpoint": proof["checkpoint"].replace("\n13\n", "\n14\n")},
        {"version": 2},
    ):
        assert "does not hold" in check(change, 1).stderr


def test_a_real_hosts_record_verifies_while_it_runs_once_killed_and_after_a_restart(audit, tmp_path):
    rules = """
        @id("big-batch") @approval("owner")
        forbid (principal, action == Action::"simulation.start", resource)
        when { context.input.runs > 2 } unless { context.approvals.contains("big-batch") };
    """
    with HostProcess(tmp_path, rules=rules) as host:

        def ask(query):
            return json.loads(audit("sql", query, "--format", "json", root=host.root).stdout)

        agent = host.agent(name="planner", calls=4, delegates=[host.enroll("helper")[0]])
        handles = prepared(agent, name="\0 é")
        arguments = {"preparation": handles["preparation"], "runs": 4, "seed": 1}
        waiting = agent.call("simulation.start", arguments)
        host.act("resolve", client_id=agent.client_id, operation_id=waiting.operation_id, decision="approve")
        assert agent.wait(waiting).status == "succeeded"
        assert agent.call("experiments.list").status == "succeeded"
        denied = agent.call("experiments.list")
        (tmp_path / "kept.txt").write_bytes(audit("checkpoint", root=host.root).stdout_bytes)
        audit("verify", root=host.root)

        host.kill()
        last = ask(f"SELECT leaf_hash, rules FROM receipts WHERE seq = {denied.receipt.seq}")
        assert last == [{"leaf_hash": denied.receipt.hash, "rules": ["limit-tool-calls"]}]
        assert ask("SELECT client, tool_calls, simulation_runs FROM grant_usage") == [
            {"client": "planner", "tool_calls": 4, "simulation_runs": 4}
        ]
        assert ask("SELECT name, runs FROM simulation_success") == [{"name": "\0 é", "runs": 4}]
        assert ask("SELECT actor, rules FROM approvals") == [{"actor": "owner", "rules": ["big-batch"]}]
        host.start()

    options = (
        "--file",
        host.workspace.archive,
        "--key",
        host.workspace.verifier_key,
        "--against",
        "kept.txt",
    )
    report = json.loads(audit("verify", "--deep", "--json", *options).stdout)
    assert report["signed_size"] == report["size"] > denied.receipt.seq
    assert (report["simulation_runs"], report["decisions"]) == (4, 7)


def test_explain_says_that_a_person_denied_what_cedar_left_pending(tmp_path):
    scribe = Scribe(tmp_path)
    scribe.send(scribe.delegate(scribe.enroll("agent")), "denied")
    scribe.commit()
    scribe.close()
    ((operation, seq, actor),) = query(scribe.workspace, "SELECT operation_id, seq, actor FROM approvals")
    printed = (
        CliRunner()
        .invoke(main, ["policy", "explain", operation, "--root", str(scribe.workspace.root)])
        .stdout
    )
    assert "recorded as pending" in printed
    assert printed.endswith(f"status at receipt {seq} (by {actor}): denied\n")
