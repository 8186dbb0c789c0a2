"""`erased` receipts in an archive: applying them, copying them, and what verification makes of them."""

import shutil
from contextlib import closing

import duckdb
import pytest

from broker.audit import appending, columns, database, erasures, proofs
from broker.audit.findings import Step, VerificationFailed
from broker.audit.reading import open_record, read_record, receipt_bodies
from broker.audit.snapshot import as_archive, export
from broker.audit.verify import verify
from broker.domain.errors import Refusal, SetupError
from broker.domain.receipts import ERASED, Detail, Erasure
from broker.workspace import Workspace
from tests.audit.scribe import Scribe, alter, query, tell_story

SEQS = ((1, 9), (11, 17), (24, 25))
BLANK = [seq for span in SEQS for seq in range(*span)]
VIEWS = "FROM (SELECT list(c ORDER BY c) FROM clients c), (SELECT list(u ORDER BY u) FROM grant_usage u)"


def erase(scribe, seqs, digest=None):
    scribe.commit()
    with open_record(scribe.workspace) as connection:
        erasure = Erasure(seqs, digest or erasures.digest(connection, seqs))
    scribe.write("system", detail=Detail(event=ERASED, by="owner", reason="asked", erasure=erasure))
    scribe.commit()


@pytest.fixture(scope="module")
def erased(tmp_path_factory):
    """The story, with copies of it from `before` an erasure and from while that was `pending`."""
    folder = tmp_path_factory.mktemp("erased")
    with closing(Scribe(folder / "after")) as scribe:
        tell_story(scribe)
        scribe.before = Workspace(shutil.copytree(scribe.workspace.root, folder / "before"))
        erase(scribe, SEQS)
        scribe.pending = Workspace(shutil.copytree(scribe.workspace.root, folder / "pending"))
        scribe.archive()
        yield scribe


def test_an_erased_record_verifies_and_keeps_its_hashes_proofs_and_views(erased):
    before, after = erased.before, erased.workspace
    assert query(after, "SELECT list(seq ORDER BY seq) FROM receipts WHERE body IS NULL") == [(BLANK,)]
    for same in (VIEWS, "SELECT seq, leaf_hash, charges FROM receipts WHERE seq < 26"):
        assert query(after, same) == query(before, same)
    assert query(after, "SELECT actor, reason FROM approvals WHERE seq = 14") == [(None, None)]
    report = verify(after, deep=True)
    assert report.erased == len(BLANK)
    with read_record(after, None) as record:
        note = proofs.latest_checkpoint(record, report.key, after)
        assert proofs.prove(record, 9, note, report.key).body == erased.bodies[9]
        with pytest.raises(Refusal, match="receipt 5 was erased"):
            proofs.prove(record, 5, note, report.key)


def test_an_erasure_is_whole_for_readers_and_exports_before_the_archiver_has_applied_it(erased, tmp_path):
    rows = query(erased.workspace, "FROM receipts ORDER BY seq")
    assert query(erased.pending, "FROM receipts ORDER BY seq") == rows
    assert verify(erased.pending).erased == len(BLANK)
    export(erased.pending, tmp_path / "out", "parquet")
    with as_archive(tmp_path / "out") as file:
        assert (verify(file=file).erased, query(file, "FROM receipts ORDER BY seq")) == (len(BLANK), rows)


def test_receipts_that_arrive_blanked_make_the_same_rows(erased, tmp_path):
    class Lines:
        def batches(self, _):
            with open_record(erased.workspace) as connection:
                return ["\n".join(lines).encode() for lines in receipt_bodies(connection)]

        def attachments(self, _):
            return []

    with database.new_archive(path := tmp_path / "copy.duckdb", database.latest_version(), "") as connection:
        appending.insert_outbox(connection, Lines(), 0, tmp_path)
    inode = path.stat().st_ino
    erasures.apply(path)
    assert (query(path, "FROM receipts"), path.stat().st_ino) == (
        query(erased.workspace, "FROM receipts"),
        inode,
    )


@pytest.mark.long
def test_a_long_record_keeps_its_order_and_gets_the_memory_that_it_needs(scribe, monkeypatch):
    monkeypatch.setattr(erasures, "_MEMORY_MB", 16)
    for _ in range(4 * database.ROW_GROUP_SIZE):
        scribe.write("system")
    scribe.archive()
    erase(scribe, ((5, 6), (30_000, 30_002)))
    scribe.archive()
    rows = "SELECT count(*), count(*) FILTER (seq <> rowid), count(remnant) FROM receipts"
    assert query(scribe.workspace.archive, rows) == [(scribe.tree.size, 0, 3)]


def test_a_remnant_never_changes_its_form():
    body = (
        '{"version":1,"seq":7,"kind":"call","rules":["é\\"/"],"facts":{},"error":{"code":"x","message":"m"},'
        '"detail":{"event":"e","by":"person:a","reason":"r"},"salt":"00"}'
    )
    found = duckdb.execute(f"SELECT {columns.REMNANT} FROM (SELECT ? AS body, 'ab' AS leaf_hash)", [body])
    assert found.fetchone()[0] == (
        '{"erased":"ab","version":1,"seq":7,"kind":"call","rules":["é\\"/"],'
        '"error":{"code":"x","message":""},"detail":{"event":"e"}}'
    )


@pytest.mark.parametrize(
    ("change", "step"),
    [
        ("body = NULL WHERE seq = 9", Step.LEAVES),
        (
            f"body = NULL, remnant = {columns.REMNANT}, body_bytes = strlen({columns.REMNANT}) WHERE seq = 9",
            13,
        ),
        (f"body = {columns.REMNANT}, body_bytes = strlen({columns.REMNANT}) WHERE seq = 9", Step.COLUMNS),
        ("tool = 'x' WHERE seq = 5", Step.COLUMNS),
        ("reason = 'x' WHERE seq = 14", Step.COLUMNS),
        ("status = 'failing', remnant = replace(remnant, 'running', 'failing') WHERE seq = 5", Step.ERASURES),
    ],
    ids=range(6),
)
def test_a_silent_blanking_or_a_change_to_what_stays_fails(erased, tmp_path, change, step):
    alter(path := shutil.copy(erased.workspace.archive, tmp_path), f"UPDATE receipts SET {change}")
    with pytest.raises(VerificationFailed) as failed:
        verify(file=path)
    assert failed.value.findings[0].step == step


def test_an_erasure_can_be_erased_and_one_that_misstates_what_stays_is_not_applied(scribe):
    erase(scribe, ((0, 1),))
    erase(scribe, ((1, 2),))
    scribe.archive()
    assert verify(scribe.workspace).erased == 2
    erase(scribe, ((2, 3),), digest="0" * 64)
    with pytest.raises(SetupError, match="that receipt 3 erases are not as it says"):
        scribe.archive()
    assert query(scribe.workspace.archive, "SELECT count(body) FROM receipts") == [(2,)]
