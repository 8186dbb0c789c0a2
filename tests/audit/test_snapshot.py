import shutil
import sqlite3
from contextlib import closing

import duckdb
import pytest

from broker.audit import snapshot
from broker.audit.archive import Archiver
from broker.audit.database import literal
from broker.audit.verify import VerificationFailed, verify
from broker.domain.errors import BrokerError, SetupError
from broker.state import sqlite
from broker.workspace import Workspace


def test_a_snapshot_signs_what_waits_in_the_outbox_and_leaves_the_archive_alone(scribe, tmp_path):
    grant = scribe.delegate(scribe.enroll("agent"))
    scribe.archive()
    scribe.simulate(grant)
    scribe.commit()
    before = scribe.workspace.archive.read_bytes()
    target = tmp_path / "snapshot.duckdb"
    written = snapshot.export(scribe.workspace, target, "duckdb")
    report = verify(file=target, key=written.key)
    assert (report.signed_size, report.root, report.simulation_runs) == (5, scribe.tree.root(), 4)
    assert target.stat().st_mode & 0o777 == 0o600
    assert scribe.workspace.archive.read_bytes() == before
    with pytest.raises(BrokerError, match="already exists"):
        snapshot.export(scribe.workspace, target, "duckdb")


def test_a_parquet_snapshot_stands_alone_and_can_be_verified(story, tmp_path):
    folder = tmp_path / "it's [1] day=1"
    written = snapshot.export(story.workspace, folder, "parquet")
    assert (folder / "audit.vkey").read_text() == story.workspace.verifier_key.read_text()
    assert written.key.open((folder / "checkpoint.txt").read_text()).root == story.tree.root()
    with snapshot.as_archive(folder) as archive:
        assert verify(file=archive, key=written.key).root == story.tree.root()

    clients = shutil.copy(folder / "clients.parquet", tmp_path / "clients.parquet")
    with duckdb.connect() as connection:
        names = connection.execute(f"SELECT name FROM {literal(clients)} ORDER BY name").fetchall()
        assert names == [("=helper",), ("planner",)]
        renamed = f"SELECT * REPLACE ('other' AS name) FROM {literal(clients)}"
        connection.execute(f"COPY ({renamed}) TO {literal(folder / 'clients.parquet')}")
    with pytest.raises(VerificationFailed, match=r"clients\.parquet"), snapshot.as_archive(folder):
        pass


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("grants", "* RENAME (created_at AS expires_at, expires_at AS created_at)"),
        ("receipts", "* REPLACE (transmitted_bytes + 0.4 AS transmitted_bytes)"),
        ("simulation_runs", "* EXCLUDE (final_object)"),
    ],
)
def test_a_parquet_file_with_other_columns_does_not_verify(story, tmp_path, name, columns):
    snapshot.export(story.workspace, folder := tmp_path / "snapshot", "parquet")
    rewrite(folder / f"{name}.parquet", columns)
    with pytest.raises(VerificationFailed, match=f"{name}.parquet has other"), snapshot.as_archive(folder):
        pass


def test_the_key_and_checkpoint_beside_parquet_files_must_be_their_own(story, tmp_path):
    snapshot.export(story.workspace, folder := tmp_path / "snapshot", "parquet")
    for name in ("audit.vkey", "checkpoint.txt"):
        (folder / name).write_text("another")
    with pytest.raises(VerificationFailed) as failure, snapshot.as_archive(folder):
        pass
    assert [found.message.split()[0] for found in failure.value.findings] == ["audit.vkey", "checkpoint.txt"]


def test_a_later_parquet_snapshot_is_refused_by_its_format(story, tmp_path):
    snapshot.export(story.workspace, folder := tmp_path / "snapshot", "parquet")
    rewrite(folder / "archive_info.parquet", "* REPLACE (999 AS format_version), 1 AS added")
    with pytest.raises(SetupError, match="has format 999"), snapshot.as_archive(folder):
        pass


def rewrite(path, columns):
    original = path.rename(path.with_suffix(".original"))
    with duckdb.connect() as connection:
        connection.execute(
            f"COPY (SELECT {columns} FROM read_parquet({literal(original)})) TO {literal(path)}"
        )


def test_a_backup_holds_exactly_the_receipts_of_its_state_though_the_archive_has_moved_on(scribe, tmp_path):
    grant = scribe.delegate(scribe.enroll("agent"))
    scribe.archive()
    scribe.simulate(grant)
    scribe.commit()
    backup, root = Workspace(tmp_path / "backup"), scribe.tree.root()
    backup.root.mkdir()
    sqlite.copy(scribe.workspace.state, backup.state)
    scribe.simulate(grant)
    scribe.archive()

    snapshot.export_for_backup(scribe.workspace, backup.state, backup.archive)
    report = verify(file=backup.archive)
    assert (report.signed_size, report.root, report.simulation_runs) == (5, root, 4)
    for key in (scribe.workspace.signing_key, scribe.workspace.verifier_key):
        shutil.copy(key, backup.root)
    Archiver(backup).check()
    assert Archiver(backup).move() == 5


def test_no_snapshot_is_made_of_an_older_state_or_a_damaged_archive(copy, tmp_path):
    sound = copy.archive.read_bytes()
    copy.archive.write_bytes(sound.replace(b"planner", b"plonker"))
    with pytest.raises(BrokerError, match="is damaged"):
        snapshot.export(copy, tmp_path / "snapshot.duckdb")
    copy.archive.write_bytes(sound)
    with closing(sqlite3.connect(copy.state)) as state:
        state.executescript("UPDATE tree SET size = 25")
    with pytest.raises(BrokerError, match="older than the record"):
        snapshot.export(copy, tmp_path / "snapshot.duckdb")
    assert list(tmp_path.iterdir()) == [copy.root]
