"""The archive's migrations, with one that adds a column and a view, as a later release would."""

from contextlib import closing

import duckdb
import pytest

from broker.audit import columns, database
from broker.audit.archive import ArchiveBusy, Archiver
from broker.audit.findings import VerificationFailed
from broker.audit.snapshot import as_archive, export
from broker.audit.verify import verify
from broker.domain.errors import SetupError
from tests.harness import local_host
from tests.migrating import add_migration, die, die_at_rename, is_killed

SCRIPT = """
ALTER TABLE receipts ADD COLUMN shout VARCHAR;
UPDATE receipts SET shout = upper(kind);
CREATE VIEW shouts AS SELECT shout, count(*) AS receipts FROM receipts GROUP BY shout;
"""
OLD = database.latest_version()


@pytest.fixture
def upgrade(monkeypatch, tmp_path):
    def install(script=SCRIPT):
        add_migration(monkeypatch, tmp_path, "audit", script)
        monkeypatch.setitem(columns.RECEIPT_COLUMNS, "shout", "upper(parsed.kind)")

    return install


def version(workspace):
    with database.open_archive(workspace.archive) as connection:
        return database.format_version(connection, workspace.archive)


def test_older_snapshots_verify_as_they_are_and_the_migrated_archive_has_the_same_root(
    copy, tmp_path, upgrade
):
    root = verify(copy).root
    export(copy, tmp_path / "old.duckdb")
    export(copy, tmp_path / "old", "parquet")
    upgrade()
    Archiver(copy).prepare()
    assert (version(copy), verify(copy).root) == (OLD + 1, root)
    assert copy.archive.stat().st_mode & 0o777 == 0o600
    for name in ("old.duckdb", "old"):
        with as_archive(tmp_path / name) as file:
            assert verify(file=file).root == root


def test_claiming_an_older_format_hides_no_column_from_verification(copy, upgrade):
    upgrade()
    Archiver(copy).prepare()
    with closing(duckdb.connect(copy.archive)) as archive:
        archive.execute(f"UPDATE archive_info SET format_version = {OLD}; DROP VIEW shouts")
    with pytest.raises(VerificationFailed, match="`receipts` was redefined"):
        verify(copy)


def test_an_auditor_only_puts_the_migration_off_until_the_next_move(scribe, upgrade, tmp_path):
    scribe.archive()
    scribe.start()
    scribe.commit()
    upgrade()
    workspace, archiver = scribe.workspace, Archiver(scribe.workspace)
    with database.open_archive(workspace.archive):
        archiver.prepare()
        with pytest.raises(ArchiveBusy):
            archiver.move()
    report = verify(workspace)
    assert report.signed_size < report.size == export(workspace, tmp_path / "copy.duckdb").size
    assert version(workspace) == OLD
    assert archiver.move() == verify(workspace).signed_size == report.size
    assert version(workspace) == OLD + 1


@pytest.mark.anyio
async def test_a_host_migrates_as_it_starts_or_refuses_and_changes_nothing(tmp_path, upgrade):
    async with local_host(tmp_path) as local:
        workspace = local.workspace
    before = workspace.archive.read_bytes()
    upgrade(SCRIPT + "DROP TABLE nothing_such;")
    with pytest.raises(SetupError, match="nothing_such") as refused:
        async with local_host(tmp_path):
            pass
    assert (refused.value.code, workspace.archive.read_bytes()) == ("migration_failed", before)
    assert not list(workspace.root.glob(".new-*"))
    upgrade()
    async with local_host(tmp_path):
        assert version(workspace) == OLD + 1


def migrate_until(workspace, point):
    migrate = database.migrate
    if point == "copied":
        database.migrate = die
    elif point == "altered":
        database.migrate = lambda *arguments: die(migrate(*arguments))
    else:
        die_at_rename(0, after=point == "renamed")
    Archiver(workspace).prepare()


def test_a_kill_at_any_point_leaves_the_old_archive_or_the_new(copy, upgrade):
    root, before = verify(copy).root, copy.archive.read_bytes()
    upgrade()
    for point in ("copied", "altered", "checkpointed"):
        assert is_killed(migrate_until, copy, point)
        assert copy.archive.read_bytes() == before
    assert is_killed(migrate_until, copy, "renamed")
    assert (version(copy), verify(copy).root) == (OLD + 1, root)
