import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import duckdb
import msgspec
import pytest

from broker.audit import archive, columns, reading
from broker.audit.archive import ArchiveBusy, Archiver
from broker.audit.database import KeptEngine, mend, open_archive
from broker.audit.verify import VerificationFailed, verify
from broker.domain.errors import SetupError
from broker.simulation.results import Run
from broker.state import outbox
from broker.workspace import Workspace
from tests.audit.scribe import alter, query

BODIES = "SELECT body FROM receipts ORDER BY seq"


def bodies(source):
    return [body for (body,) in query(source, BODIES)]


def change_state(workspace, statement):
    with closing(sqlite3.connect(workspace.state)) as connection:
        connection.executescript(statement)


def test_creation_is_private_and_finishes_what_a_crash_left(tmp_path):
    workspace = Workspace(tmp_path)
    archive.create(workspace)
    key = workspace.verifier_key.read_text()
    workspace.archive.unlink()
    workspace.verifier_key.unlink()
    (tmp_path / ".new-audit.duckdb").mkdir()
    (tmp_path / ".new-audit.duckdb" / "audit.duckdb").write_bytes(b"half")
    archive.create(workspace)
    workspace.verifier_key.unlink()
    archive.create(workspace)
    archive.create(workspace)
    assert workspace.verifier_key.read_text() == key
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == {"audit.duckdb": 0o600, "audit.key": 0o600, "audit.vkey": 0o600}


def test_creation_refuses_a_workspace_that_has_lost_its_state(copy):
    copy.state.unlink()
    with pytest.raises(SetupError, match=r"holds 26 receipts, but state\.sqlite is missing"):
        archive.create(copy)
    copy.archive.unlink()
    with pytest.raises(SetupError, match=r"audit\.duckdb` is missing"):
        archive.create(copy)


def test_a_stock_client_finds_every_column_explained_and_the_fields_of_a_run(story):
    with duckdb.connect(story.workspace.archive, read_only=True) as connection:
        unexplained = """
            SELECT table_name, column_name FROM duckdb_columns()
            SEMI JOIN duckdb_tables() USING (table_oid) WHERE comment IS NULL
            UNION ALL SELECT view_name, '' FROM duckdb_views() WHERE NOT internal AND comment IS NULL
        """
        assert connection.execute(unexplained).fetchall() == []
        (tags,) = connection.execute("SELECT tags FROM duckdb_databases() WHERE path IS NOT NULL").fetchone()
        assert tags["storage_version"].startswith("v1.4")
        names = [column[0] for column in connection.execute("FROM simulation_runs").description]
        assert set(names) == {"seq", "client_id", "operation_id", *Run.__struct_fields__, "body"}
        for row in connection.fetchall():
            found = dict(zip(names[3:], row[3:], strict=True))
            assert msgspec.json.decode(found.pop("body")) == found
        # A column that is not derived would not be verified.
        names = {column[0] for column in connection.execute("FROM receipts").description}
        assert names == {*columns.RECEIPT_COLUMNS, "body", "leaf_hash"}


def test_agents_text_arrives_byte_for_byte(scribe, monkeypatch):
    monkeypatch.setattr(outbox, "BATCH_BYTES", 2000)
    name = "\0 \n\r\u2028\x85 '; DROP TABLE receipts; -- \\u0000 😀\ufeff\U0010ffff"
    grant = scribe.delegate(scribe.enroll(name))
    nested = {"text": name, "numbers": [2**63, 9007199254740993, -(10**40), 1e308], "": {"seq": [[[None]]]}}
    scribe.read(grant, arguments=nested)
    scribe.read(grant, arguments={"text": "é" * 1_500_000})
    scribe.simulate(grant)
    scribe.commit()
    assert bodies(scribe.workspace) == scribe.bodies
    scribe.archive()
    assert bodies(scribe.workspace.archive) == scribe.bodies
    assert query(scribe.workspace, "SELECT name FROM clients") == [(name,)]
    assert verify(scribe.workspace, deep=True).root == scribe.tree.root()


def test_bodies_too_long_for_the_memory_limit_are_archived_and_then_left_alone(scribe, monkeypatch):
    monkeypatch.setattr(archive, "MEMORY_STEPS_MB", (8,))
    monkeypatch.setattr(archive, "_LONG_TAIL_BYTES", 2**20)
    scribe.read(scribe.delegate(scribe.enroll("agent")), arguments={"text": "x" * 2_000_000})
    for _ in range(2):
        scribe.start()
        scribe.archive()
    assert bodies(scribe.workspace.archive) == scribe.bodies
    groups = "SELECT count(DISTINCT row_group_id) FROM pragma_storage_info('receipts')"
    assert query(scribe.workspace.archive, groups) == [(2,)]


def test_bodies_are_compressed_with_zstd(scribe):
    grant = scribe.delegate(scribe.enroll("agent"))
    for _ in range(20):
        scribe.read(grant)
    scribe.archive()
    methods = "SELECT compression FROM pragma_storage_info('receipts') WHERE column_name = 'body'"
    assert ("ZSTD",) in query(scribe.workspace.archive, methods)


def test_a_move_drops_what_a_killed_one_had_spilled(scribe):
    (spill := scribe.workspace.root / ".archiving").mkdir()
    (spill / "duckdb_temp_block-1.block").write_text("a body")
    scribe.archive()
    assert not spill.exists()


def test_moving_again_before_the_outbox_is_cleared_adds_nothing_twice(scribe):
    grant = scribe.delegate(scribe.enroll("agent"))
    scribe.simulate(grant)
    scribe.commit()
    assert [scribe.archiver.move(), scribe.archiver.move()] == [5, 5]
    scribe.start()
    scribe.commit()
    scribe.archiver.check()
    assert scribe.archiver.move() == 6
    report = verify(file=scribe.workspace.archive)
    assert (report.size, report.checkpoints, report.policy_sets, report.simulation_runs) == (6, 2, 1, 4)


@contextmanager
def auditor(path, read_only):
    script = "import duckdb, sys; held = duckdb.connect(sys.argv[1], sys.argv[2] == 'True'); print(); input()"
    command = [sys.executable, "-u", "-c", script, path, str(read_only)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        try:
            yield
        finally:
            process.communicate(b"\n")


def test_the_outbox_waits_for_an_auditor_and_then_drains(scribe, monkeypatch):
    monkeypatch.setattr(reading, "BACKLOG_IN_MEMORY", 10)
    grant = scribe.delegate(scribe.enroll("agent"))
    scribe.archive()
    with auditor(scribe.workspace.archive, read_only=True):
        for _ in range(10):
            scribe.simulate(grant)
        scribe.commit()
        with pytest.raises(ArchiveBusy):
            scribe.archiver.move()
        assert verify(scribe.workspace).simulation_runs == 40
    with auditor(scribe.workspace.archive, read_only=False):
        with pytest.raises(ArchiveBusy):
            scribe.archiver.check()
        with (
            pytest.raises(ArchiveBusy, match="another program"),
            reading.open_record(scribe.workspace, wait_s=0),
        ):
            pass
    with reading.open_record(scribe.workspace), pytest.raises(ArchiveBusy):
        scribe.archiver.move()
    scribe.archive()
    assert bodies(scribe.workspace.archive) == scribe.bodies


def test_a_kept_engine_holds_no_file_between_moves_and_outlasts_a_refusal(scribe):
    with closing(KeptEngine()) as kept:
        scribe.archiver = archive.Archiver(scribe.workspace, kept)
        for _ in range(2):
            scribe.start()
            scribe.archive()
        with auditor(scribe.workspace.archive, False), pytest.raises(ArchiveBusy):
            scribe.archiver.move()
        scribe.start()
        scribe.archive()
        assert bodies(scribe.workspace.archive) == scribe.bodies


def test_a_log_with_a_page_missing_is_dropped(scribe, tmp_path):
    """The archiver logs no rows, but a mirror does."""
    scribe.archive()
    with open_archive(scribe.workspace.archive, write=True) as connection:
        connection.execute("INSERT INTO checkpoints (note) SELECT repeat('x', 1000) || range FROM range(20)")
        cut = shutil.copytree(scribe.workspace.root, tmp_path / "cut") / "audit.duckdb"
    with cut.with_name("audit.duckdb.wal").open("r+b") as log:
        log.seek(4096)
        log.write(bytes(4096))
    with pytest.raises(SetupError, match="replaying WAL"):
        verify(file=cut)
    mend(cut)
    assert verify(file=cut).root == scribe.tree.root()


KILLED_MOVE = """
import os, signal, sys
from pathlib import Path
from broker.audit import archive, database
from broker.workspace import Workspace

class Doomed:
    def __init__(self, connection):
        self.connection = connection
    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.connection, name)(*arguments)
            if " ".join([name, *map(str, arguments[:1])]).startswith(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGKILL)
            return result
        return call

engine = database.new_engine
database.new_engine = lambda threads: Doomed(engine(threads))
archive.Archiver(Workspace(Path(sys.argv[1]))).move()
"""
STEPS = [
    "execute ATTACH",
    "executemany INSERT INTO receipts",
    "execute INSERT INTO simulation_runs",
    "execute INSERT INTO checkpoints",
    "commit",
    "execute CHECKPOINT",
    "close",
]


def test_a_kill_after_any_step_of_a_move_loses_and_repeats_nothing(scribe):
    grant = scribe.delegate(scribe.enroll("agent"))
    for step in STEPS:
        scribe.simulate(grant)
        scribe.commit()
        killed = subprocess.run([sys.executable, "-c", KILLED_MOVE, scribe.workspace.root, step], check=False)
        assert killed.returncode == -signal.SIGKILL, step
        assert bodies(scribe.workspace) == scribe.bodies, step
    scribe.archiver.check()
    scribe.archive()
    report = verify(file=scribe.workspace.archive)
    assert (report.root, report.simulation_runs) == (scribe.tree.root(), 4 * len(STEPS))
    assert not list(scribe.workspace.root.glob("audit.duckdb.*"))


def test_a_full_disk_stops_a_move_and_the_next_one_succeeds(scribe):
    scribe.read(scribe.delegate(scribe.enroll("agent")), arguments={"text": os.urandom(1_000_000).hex()})
    scribe.commit()
    script = """
import resource, sys
from pathlib import Path
from broker.audit.archive import Archiver, SetupError, Workspace
workspace = Workspace(Path(sys.argv[1]))
_, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
for limit in (100_000, 2_100_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    try:
        Archiver(workspace).move()
    except SetupError as error:
        print(error.code)
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
print(Archiver(workspace).move())
"""
    printed = subprocess.check_output([sys.executable, "-c", script, scribe.workspace.root], text=True)
    assert printed.split() == ["archive_unavailable", "archive_unavailable", "5"]
    assert verify(file=scribe.workspace.archive).root == scribe.tree.root()


def replace_archive(workspace):
    other = Workspace(workspace.root / "other")
    other.root.mkdir()
    archive.create(other)
    other.archive.replace(workspace.archive)


def replace_by_another_database(workspace):
    workspace.archive.unlink()
    alter(workspace.archive, "CREATE TABLE notes (text VARCHAR)")


FAULTS = {
    "missing": (lambda w: w.archive.unlink(), "archive_missing"),
    "empty": (lambda w: w.archive.write_bytes(b""), "archive_damaged"),
    "an SQLite file": (lambda w: shutil.copyfile(w.state, w.archive), "archive_damaged"),
    "cut short": (lambda w: os.truncate(w.archive, w.archive.stat().st_size // 3), "archive_damaged"),
    "another workspace's": (replace_archive, "archive_foreign"),
    "another database": (replace_by_another_database, "archive_foreign"),
    "newer": (lambda w: alter(w.archive, "UPDATE archive_info SET format_version = 999"), "newer_format"),
    "last receipt gone": (
        lambda w: alter(w.archive, "DELETE FROM receipts WHERE seq = 25"),
        "archive_damaged",
    ),
    "an earlier copy": (
        lambda w: alter(
            w.archive, "DELETE FROM receipts WHERE seq >= 18; DELETE FROM checkpoints WHERE size > 18"
        ),
        "archive_gap",
    ),
    "older state": (lambda w: change_state(w, "UPDATE tree SET size = 25"), "state_older_than_archive"),
    "diverged": (lambda w: change_state(w, "UPDATE tree SET frontier = zeroblob(96)"), "history_diverged"),
    "outbox changed": (
        lambda w: change_state(
            w,
            """UPDATE tree SET size = 28; INSERT INTO outbox VALUES (26, '{"seq":26}'), (27, '{"seq":27}')""",
        ),
        "history_diverged",
    ),
    "signing key missing": (lambda w: w.signing_key.unlink(), "bad_audit_key"),
    "verifier key damaged": (lambda w: w.verifier_key.write_text("x"), "bad_audit_key"),
}


@pytest.mark.parametrize(("damage", "code"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_reported_and_nothing_starts_afresh(copy, damage, code):
    damage(copy)
    before = copy.archive.exists() and copy.archive.read_bytes()
    for step in (Archiver(copy).check, Archiver(copy).move):
        with pytest.raises(SetupError) as refused:
            step()
        assert (refused.value.code, bool(refused.value.hint)) == (code, True)
    assert before == (copy.archive.exists() and copy.archive.read_bytes())


def test_a_lost_runs_file_holds_back_no_receipt_and_fails_verification(scribe, caplog):
    operation_id = scribe.simulate(scribe.delegate(scribe.enroll("agent")))
    shutil.rmtree(scribe.workspace.evidence)
    scribe.archive()
    assert "is missing" in caplog.text
    assert bodies(scribe.workspace.archive) == scribe.bodies
    with pytest.raises(VerificationFailed, match=f"{operation_id}` has 0 runs, not the 4"):
        verify(scribe.workspace)
