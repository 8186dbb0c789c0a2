from hashlib import sha256

import duckdb
import pytest

from broker.audit import reading
from broker.audit.reading import open_record
from broker.domain.errors import Refusal
from tests.audit.scribe import Scribe, tell_story

VIEWS = {
    "SELECT name, revoked_at FROM clients ORDER BY enrolled_at": [("planner", None), ("=helper", None)],
    "SELECT client, parent_id IS NOT NULL, revoked_at IS NOT NULL, tasks FROM grants ORDER BY seq": [
        ("planner", False, False, ["so101-reach"]),
        ("=helper", True, True, ["so101-reach"]),
    ],
    "SELECT tool_calls, tool_calls_limit, transmission_bytes, simulation_runs FROM grant_usage ORDER BY 1": [
        (1, 1, 50, 0),
        (6, 100, 350, 12),
    ],
    "SELECT rule, denials, withheld, not_approved, clients FROM denials_by_rule": [
        ("capability", 2, 0, 0, 2),
        ("limit-tool-calls", 2, 0, 0, 1),
        ("revoked", 1, 0, 0, 1),
        ("band-elevated", 0, 0, 1, 1),
        ("limit-transmission-bytes", 0, 1, 0, 1),
    ],
    "SELECT client, transmitted_bytes, records FROM disclosures ORDER BY seq": [
        ("planner", 300, ["experiment-1"]),
        ("=helper", 50, ["experiment-1"]),
    ],
    "SELECT actor, event, rules, tool FROM approvals ORDER BY seq": [
        ("person:alice", "approved", ["band-elevated"], "mail.send"),
        ("person:alice", "denied", ["band-elevated"], "mail.send"),
    ],
    "SELECT seq, kind, decision FROM operation_timeline SEMI JOIN unknown_outcomes USING (operation_id) "
    "ORDER BY seq": [
        (13, "call", "pending"),
        (14, "approval", None),
        (15, "call", "allow"),
        (16, "outcome", None),
    ],
    "SELECT name, batches, runs, successes, success_rate FROM simulation_success": [
        ("reach", 2, 12, 9, 0.75)
    ],
    "SELECT count(*) FROM policy_sets": [(1,)],
}


@pytest.fixture(scope="module")
def unarchived(tmp_path_factory):
    scribe = Scribe(tmp_path_factory.mktemp("unarchived"))
    scribe.archive = scribe.commit
    tell_story(scribe)
    scribe.close()
    return scribe


@pytest.fixture(scope="module", params=["story", "unarchived"])
def record(request):
    scribe = request.getfixturevalue(request.param)
    with open_record(scribe.workspace) as connection:
        yield scribe, connection


def test_the_views_answer_the_usual_questions(record):
    _, connection = record
    assert {question: connection.execute(question).fetchall() for question in VIEWS} == VIEWS


def test_bodies_come_in_order_in_bounded_batches(record, monkeypatch):
    scribe, connection = record
    monkeypatch.setattr(reading, "BATCH_BYTES", 5000)
    batches = list(reading.receipt_bodies(connection))
    assert len(batches) > 2
    assert [body for batch in batches for body in batch] == scribe.bodies
    approvals = reading.receipt_bodies(connection, 15, 1000, kind="approval")
    assert list(approvals) == [[scribe.bodies[19]]]


def test_evidence_runs_and_policy_sets_are_found(record):
    scribe, connection = record
    ((operation_id,),) = connection.execute("SELECT operation_id FROM receipts WHERE seq = 22").fetchall()
    receipts = reading.operation_receipts(connection, operation_id.upper())
    assert [receipt.seq for receipt in receipts] == [22, 23]
    receipt = reading.find_evidence(connection, operation_id)
    lines = "".join(f"{line}\n" for line in reading.run_bodies(connection, receipt.client_id, operation_id))
    assert sha256(lines.encode()).hexdigest() == receipt.detail.evidence.digest
    assert reading.policy_document(connection, receipts[0].policy_digest) == scribe.policy.document
    with pytest.raises(Refusal, match="has no operation `nothing`"):
        reading.find_evidence(connection, "nothing")


def test_the_start_of_an_id_names_an_operation_if_only_one_fits(scribe):
    grant = scribe.delegate(scribe.enroll("one"))
    first, second = (f"abcd{digit}000-0000-4000-8000-000000000000" for digit in "12")
    for operation_id in (first, second):
        scribe.read(grant, operation_id=operation_id)
    scribe.commit()
    with open_record(scribe.workspace) as connection:
        assert {r.operation_id for r in reading.operation_receipts(connection, "ABCD2")} == {second}
        with pytest.raises(Refusal, match=f"fits 2 operations.*{first}, {second}"):
            reading.operation_receipts(connection, "abcd")
        with pytest.raises(Refusal, match="has no operation"):
            reading.operation_receipts(connection, "abc")


def test_an_operation_id_of_two_clients_needs_the_client(scribe):
    grants = [scribe.delegate(scribe.enroll(name)) for name in ("one", "two")]
    operation_id = scribe.uuid()
    for grant in grants:
        scribe.read(grant, operation_id=operation_id)
    scribe.commit()
    with open_record(scribe.workspace) as connection:
        with pytest.raises(Refusal, match=f"used by 2 clients.*{grants[1].client_id}"):
            reading.operation_receipts(connection, operation_id)
        found = reading.operation_receipts(connection, operation_id, grants[1].client_id.upper())
        assert [receipt.seq for receipt in found] == [7, 8]
        with pytest.raises(Refusal, match="has no evidence"):
            reading.find_evidence(connection, operation_id, grants[0].client_id)


def test_the_connection_writes_nothing_and_reads_no_other_file(copy):
    before = {path: path.read_bytes() for path in (copy.archive, copy.signing_key)}
    statements = [
        "DELETE FROM receipts",
        "CREATE TABLE notes (text VARCHAR)",
        f"FROM read_text('{copy.signing_key}')",
        f"FROM glob('{copy.root}/*')",
        f"COPY receipts TO '{copy.root}/out.csv'",
        f"COPY receipts TO '{copy.archive}' (FORMAT csv, USE_TMP_FILE false)",
        f"COPY receipts TO '{copy.archive}.wal' (FORMAT csv)",
        f"ATTACH '{copy.root}/new.duckdb'",
        "SET enable_external_access = true",
        "RESET disabled_filesystems",
    ]
    with open_record(copy) as connection:
        for statement in statements:
            with pytest.raises(duckdb.Error):
                connection.execute(statement).fetchall()
    assert before == {path: path.read_bytes() for path in before}
    assert not [*copy.root.glob("*.csv"), *copy.root.glob("*.wal"), *copy.root.glob("new.*")]
