import lzma
from pathlib import Path

import pytest
from msgspec.structs import replace

from broker.audit import deep, reading, tables
from broker.audit.archive import workspace_key
from broker.audit.checkpoints import SigningKey, read_verifier_key
from broker.audit.findings import Step
from broker.audit.proofs import check_proof, read_proof
from broker.audit.verify import VerificationFailed, last_verification, verify
from broker.domain.errors import SetupError
from broker.domain.facts import ChainedGrant
from broker.domain.grants import Limits, Usage
from broker.domain.merkle import Frontier
from broker.domain.times import from_text
from broker.policy import slices
from tests.audit.scribe import FORBIDDEN, alter, query

REHASH = r"UPDATE receipts SET leaf_hash = sha256('\x00'::BLOB || encode(body));"


def findings(*where, **options):
    """Each finding as its step and the first and last receipt that it points to."""
    with pytest.raises(VerificationFailed) as failed:
        verify(*where, **options)
    return [(f.step, f.seqs[0], f.seqs[-1]) if f.seqs else (f.step,) for f in failed.value.findings]


def reword(*seqs):
    """Changes an argument, which no column repeats."""
    return f"UPDATE receipts SET body = replace(body, 'hello', 'jello') WHERE seq IN {seqs};"


def test_an_untouched_record_verifies_whatever_the_order_of_its_rows(copy, story, monkeypatch):
    monkeypatch.setattr(reading, "BATCH_BYTES", 5000)
    monkeypatch.setattr(tables, "_RUNS_AT_ONCE", 3)
    shuffle = """
        CREATE OR REPLACE TEMP TABLE t AS FROM {0}; DELETE FROM {0}; INSERT INTO {0} FROM t ORDER BY hash(t);
    """
    alter(copy.archive, "".join(map(shuffle.format, ("receipts", "checkpoints", "simulation_runs"))))
    report = verify(copy, deep=True)
    assert (report.size, report.signed_size, report.root) == (26, 26, story.tree.root())
    assert (report.checkpoints, report.policy_sets, report.simulation_runs, report.decisions) == (
        3,
        1,
        12,
        14,
    )
    assert (last_verification(copy).verdict, last_verification(copy).size) == ("verified", 26)


TAMPERING = {
    "changed body": (reword(10), [(Step.LEAVES, 10, 10), (Step.CHECKPOINTS, 9, 15)]),
    "changed bodies and hashes": (
        reword(5, 25) + REHASH,
        [(Step.CHECKPOINTS, 0, 7), (Step.CHECKPOINTS, 24, 25)],
    ),
    "body that is not JSON": (
        "UPDATE receipts SET body = '{' WHERE seq = 8; UPDATE receipts SET body = NULL WHERE seq = 16",
        [
            *(
                (Step.LEAVES, 8, 8),
                (Step.LEAVES, 16, 16),
                (Step.CHECKPOINTS, 8, 8),
                (Step.CHECKPOINTS, 16, 17),
            ),
            *((Step.COLUMNS, 8, 8), (Step.COLUMNS, 16, 16)),
        ],
    ),
    "removed, and a later one changed": (
        "DELETE FROM receipts WHERE seq IN (6, 7);" + reword(25) + REHASH,
        [(Step.SEQUENCE, 6, 7), (Step.CHECKPOINTS, 24, 25)],
    ),
    "last removed": ("DELETE FROM receipts WHERE seq = 25", [(Step.CHECKPOINTS, 25, 25)]),
    "inserted twice": ("INSERT INTO receipts FROM receipts WHERE seq = 9", [(Step.SEQUENCE, 9, 9)]),
    "inserted with no seq": (
        "INSERT INTO receipts SELECT * REPLACE (NULL AS seq) FROM receipts WHERE seq = 9",
        [(Step.SEQUENCE,)],
    ),
    "inserted far beyond the end": (
        f"INSERT INTO receipts SELECT * REPLACE ({2**63 - 1} AS seq) FROM receipts WHERE seq = 9",
        [
            (Step.SEQUENCE, 26, 2**63 - 2),
            (Step.CHECKPOINTS, 26, 2**63 - 1),
            (Step.COLUMNS, 2**63 - 1, 2**63 - 1),
        ],
    ),
    "reordered": (
        "UPDATE receipts SET seq = 19 - seq WHERE seq IN (9, 10)",
        [(Step.CHECKPOINTS, 9, 15), (Step.COLUMNS, 9, 9), (Step.COLUMNS, 10, 10)],
    ),
    "last checkpoint removed": ("DELETE FROM checkpoints WHERE size = 26", [(Step.CHECKPOINTS, 18, 25)]),
    "checkpoints changed": (
        "UPDATE checkpoints SET note = replace(note, e'\\n9\\n', e'\\n8\\n');"
        "UPDATE checkpoints SET frontier = NULL WHERE size = 18;"
        "INSERT INTO checkpoints SELECT * REPLACE (20 AS size) FROM checkpoints WHERE size = 26",
        [(Step.CHECKPOINTS,)] * 3,
    ),
    "columns changed": (
        "UPDATE receipts SET transmitted_bytes = 0 WHERE seq = 6;"
        "UPDATE receipts SET decision = 'allow' WHERE seq = 9;"
        "UPDATE receipts SET rules = [] WHERE seq = 10;"
        "UPDATE receipts SET charges = NULL WHERE seq = 11;"
        "UPDATE receipts SET actor = 'owner' WHERE seq = 14;"
        "UPDATE receipts SET recorded_at = recorded_at + INTERVAL 1 MICROSECOND WHERE seq = 15;"
        "UPDATE receipts SET client_terms = struct_update(client_terms, name := 'other') WHERE seq = 1",
        [(Step.COLUMNS, seq, seq) for seq in (1, 6, 9, 10, 11, 14, 15)],
    ),
    "policy text changed": (
        "UPDATE policy_sets SET document = replace(document, 'forbid', 'permit')",
        [(Step.POLICY_SETS, 0, 0)],
    ),
    "policy set swapped": (
        "UPDATE policy_sets SET document = 'x', digest = sha256('x')",
        [(Step.POLICY_SETS, 0, 0), (Step.POLICY_SETS,)],
    ),
    "run's column changed, and a run removed": (
        "UPDATE simulation_runs SET success = true WHERE seq = 12;"
        "DELETE FROM simulation_runs WHERE seq = 23 AND run_index = 7",
        [(Step.SIMULATION_RUNS, 12, 12), (Step.SIMULATION_RUNS, 23, 23)],
    ),
    "run changed with its body": (
        "UPDATE simulation_runs SET success = true, body = replace(body, 'false', 'true') WHERE seq = 12",
        [(Step.SIMULATION_RUNS, 12, 12)],
    ),
    "runs given to another client": (
        "UPDATE simulation_runs SET client_id = NULL WHERE seq = 23",
        [(Step.SIMULATION_RUNS, 23, 23)],
    ),
    "views redefined, dropped and added": (
        "CREATE OR REPLACE VIEW unknown_outcomes AS FROM receipts LIMIT 0; DROP VIEW approvals;"
        "CREATE VIEW denials AS SELECT 0",
        [(Step.LAYOUT,)] * 3,
    ),
    "a macro hides a function": ("CREATE MACRO sha256(text) AS 'x'", [(Step.LAYOUT,)]),
    "an index could answer in place of the rows": ("CREATE INDEX i ON receipts (seq)", [(Step.LAYOUT,)]),
    "a column added": ("ALTER TABLE receipts ADD COLUMN note VARCHAR", [(Step.LAYOUT,)]),
}


@pytest.mark.parametrize(("statements", "expected"), TAMPERING.values(), ids=TAMPERING)
def test_tampering_is_detected_and_located(copy, statements, expected):
    alter(copy.archive, statements)
    assert findings(file=copy.archive) == expected


def test_another_key_fails(story):
    assert findings(file=story.workspace.archive, key=SigningKey.generate().verifier) == [(Step.LAYOUT,)]


def test_only_a_kept_checkpoint_shows_truncation_and_what_the_host_itself_rewrote(copy, story, tmp_path):
    kept = tmp_path / "kept.txt"
    kept.write_text("".join(note for (note,) in query(copy, "SELECT note FROM checkpoints ORDER BY size")))
    assert verify(copy, against=[kept]).kept_checkpoints == 3

    rewritten = Frontier()
    alter(copy.archive, "DELETE FROM receipts WHERE seq = 25; DELETE FROM checkpoints;" + reword(10) + REHASH)
    hashes = query(copy.archive, "SELECT unhex(leaf_hash) FROM receipts ORDER BY seq")
    rewritten.extend([leaf for (leaf,) in hashes])
    note, frontier = workspace_key(copy).sign(rewritten), rewritten.pack().hex()
    values = f"(25, '{note}', unhex('{frontier}'))"
    alter(copy.archive, f"INSERT INTO checkpoints (size, note, frontier) VALUES {values}")
    assert verify(file=copy.archive).size == 25
    assert findings(file=copy.archive, against=[kept]) == [
        (Step.KEPT_CHECKPOINTS, 9, 17),
        (Step.KEPT_CHECKPOINTS, 25, 25),
    ]


def test_the_outbox_is_checked_against_the_state(scribe):
    grant = scribe.delegate(scribe.enroll("agent"))
    scribe.archive()
    scribe.read(grant)
    scribe.commit()
    report = verify(scribe.workspace)
    assert (report.size, report.signed_size) == (5, 3)
    scribe.state.execute("UPDATE outbox SET body = replace(body, 'hello', 'jello')")
    assert findings(scribe.workspace) == [(Step.CHECKPOINTS, 3, 3)]
    assert last_verification(scribe.workspace).verdict == "failed"


def test_damaged_blocks_are_reported(copy):
    content = copy.archive.read_bytes()
    copy.archive.write_bytes(content.replace(b"planner", b"plonker"))
    with pytest.raises(SetupError, match=r"is damaged.*checksum"):
        verify(copy)
    assert last_verification(copy).verdict == "failed"


def test_deep_verification_catches_a_host_that_signed_wrong_decisions_and_sums(scribe, monkeypatch):
    monkeypatch.setattr(deep, "WORKERS_FROM_RECEIPTS", 0)
    client = scribe.enroll("agent")
    expected = []

    def expect(*steps, after=0):
        expected.extend((step, scribe.tree.size + after, scribe.tree.size + after) for step in steps)

    def told(change):
        return lambda fields: {"facts": replace(fields["facts"], chain=change(fields["facts"].chain))}

    grant = scribe.delegate(client)
    one_call = {grant.grant_id: Usage(tool_calls=1)}
    expect(Step.DECISIONS)
    scribe.call(grant, FORBIDDEN, lie=lambda _: {"decision": "allow", "rules": (), "charges": one_call})
    expect(Step.DECISIONS)
    scribe.call(grant, FORBIDDEN, lie=lambda _: {"rules": ("expired",)})
    expect(Step.DECISIONS)
    scribe.call(grant, lie=lambda _: {"facts": None})
    expect(Step.BUDGETS)
    scribe.call(grant, lie=lambda _: {"charges": None})
    expect(Step.BUDGETS, after=1)
    scribe.read(grant, lie=lambda _: {"charges": None})
    expect(Step.DECISIONS, after=1)
    scribe.read(grant, size=10**10, lie=lambda _: {"release": "allow", "rules": ()})
    scribe.used[grant.grant_id] = Usage()
    expect(Step.BUDGETS)
    scribe.read(grant)

    small = scribe.delegate(client, grant, tool_calls=0)
    charges = one_call | {small.grant_id: Usage(tool_calls=1)}
    allowed = {"decision": "allow", "rules": (), "charges": charges}
    widened = told(
        lambda chain: (ChainedGrant(replace(chain[0].grant, limits=Limits(9, 9, 9)), Usage()), chain[1])
    )
    expect(Step.BUDGETS, Step.BUDGETS)
    scribe.call(small, lie=lambda fields: widened(fields) | allowed)
    expect(Step.BUDGETS)
    scribe.call(small, lie=told(lambda chain: chain[:1]))
    scribe.archive()

    assert verify(scribe.workspace).decisions is None
    assert findings(scribe.workspace, deep=True) == sorted(expected)


def test_deep_verification_does_not_repeat_a_fault_of_the_fast_evaluator(scribe, monkeypatch):
    grant = scribe.delegate(scribe.enroll("agent"))
    # The fault, which stays for the verification: the rules see a clock that stands at 1970.
    monkeypatch.setattr(slices, "from_text", lambda time: int(time == grant.expires_at))
    scribe.call(grant)
    monkeypatch.setattr("tests.audit.scribe.START_MS", from_text(grant.expires_at))
    late = scribe.tree.size
    scribe.call(grant)
    scribe.archive()

    assert query(scribe.workspace, f"SELECT decision FROM receipts WHERE seq = {late}") == [("allow",)]
    with pytest.raises(VerificationFailed) as failed:
        verify(scribe.workspace, deep=True)
    assert [finding.message for finding in failed.value.findings] == [
        f"receipt {late} records `allow` for the call, but its policy set gives `deny` by `expired`"
    ]


def test_what_the_first_release_wrote_still_verifies(tmp_path):
    """If this fails, the format has changed: give it a new version, and keep reading this one."""
    released = Path(__file__).with_name("format-1")
    snapshot = tmp_path / "snapshot.duckdb"
    snapshot.write_bytes(lzma.decompress((released / "snapshot.duckdb.xz").read_bytes()))
    key = read_verifier_key(released / "audit.vkey")
    assert verify(file=snapshot, key=key, against=[released / "checkpoint.txt"]).size == 26
    assert check_proof(read_proof(released / "proof.json"), key).size == 26
