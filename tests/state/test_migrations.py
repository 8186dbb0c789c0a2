import re
import shutil
import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path

import msgspec
import pytest

from broker import state
from broker.admin.maintenance import renew_certificate
from broker.config.state import read_state
from broker.domain.errors import SetupError
from broker.shipped import SCHEMAS, migrations
from broker.state.store import Store, create_state
from broker.workspace import Workspace
from tests.compatibility.stored import RELEASES, Stored
from tests.harness import local_host
from tests.migrating import add_migration, die, is_killed
from tests.promise.hosts import command

pytestmark = pytest.mark.anyio

LATEST = len(migrations("state"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return Stored(RELEASES / "0.1.0", tmp_path_factory.mktemp("old")).take_over()


@pytest.fixture
def old(original, tmp_path):
    return Workspace(shutil.copytree(original.workspace.root, tmp_path / "workspace"))


def query(path, text):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(text).fetchall()


def version(path):
    return query(path, "PRAGMA user_version")[0][0]


def contents(path):
    with closing(sqlite3.connect(path)) as connection:
        return version(path), list(connection.iterdump())


def migrate(path):
    with closing(Store(path)) as store, store.opening():
        pass


@pytest.mark.parametrize("store", ["state", "audit"])
def test_the_migrations_are_numbered_without_a_gap_or_a_double(store):
    numbers = [int(path.name[:3]) for path in sorted((SCHEMAS / store).iterdir())]
    assert numbers == list(range(1, len(migrations(store)) + 1))


def test_a_migrated_state_has_the_layout_of_a_new_one(old, tmp_path):
    migrate(old.state)
    create_state(tmp_path / "new.sqlite")
    layout = "SELECT name, sql FROM sqlite_schema ORDER BY name"
    assert query(old.state, layout) == query(tmp_path / "new.sqlite", layout)
    assert version(old.state) == version(tmp_path / "new.sqlite") == LATEST


def test_every_row_and_its_order_come_through(old):
    query(old.state, "INSERT INTO webhook_queue VALUES ('b', 'e', x'01', 2, NULL), ('a', 'e', x'02', 0, 't')")
    tables = ("clients", "grants", "operations", "inbox", "webhook_queue")
    before = [query(old.state, f"SELECT rowid, * FROM {table} ORDER BY rowid") for table in tables]
    migrate(old.state)
    assert all(before)
    assert [query(old.state, f"SELECT * FROM {table} ORDER BY position") for table in tables] == before


def test_a_claim_on_a_conversation_comes_through(old):
    ((data,),) = query(old.state, "SELECT data FROM sessions")
    held = msgspec.json.encode(msgspec.json.decode(data) | {"spell": "123"})
    query(old.state, f"UPDATE sessions SET holder = 'c', spell = '123', data = x'{held.hex()}'")
    with read_state(old) as store:
        assert [session.presence_id for session in store.sessions.held("c", "123")] == ["123"]


def migrate_until(path, statements):
    with closing(Store(path)) as store:
        seen = count()
        store.database.execute("PRAGMA cache_size = 1")  # So that unfinished work reaches the disk.
        store._connection.set_trace_callback(lambda _: next(seen) == statements and die())
        with store.opening():
            pass
        die()


def test_a_kill_at_any_point_leaves_the_old_state_or_the_new(old, tmp_path):
    before, whole = contents(old.state), shutil.copy(old.state, tmp_path / "whole")
    migrate(whole)
    for statements in range(3, 1000, 6):
        assert is_killed(migrate_until, old.state, statements)
        if contents(old.state) != before:
            break
    assert statements > 30
    assert contents(old.state) == contents(whole)


async def test_a_migration_that_fails_takes_the_earlier_ones_back(old, tmp_path, monkeypatch):
    add_migration(monkeypatch, tmp_path, "state", "DELETE FROM grants; DROP TABLE nothing_such;")
    before = contents(old.state)
    with pytest.raises(SetupError, match="no such table: nothing_such") as refused:
        async with local_host(tmp_path):
            pass
    assert (refused.value.code, contents(old.state)) == ("migration_failed", before)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("broker.toml", "[bounds]\npage_itms = 3"),
        ("policies/bad.cedar", "permit ("),
        ("audit.size", "100000\n"),
        ("audit.duckdb", "damaged"),
        ("external-tls/server.pem", "damaged"),
    ],
)
async def test_a_refused_start_leaves_the_state_for_the_older_release(old, tmp_path, name, text):
    (old.root / name).write_text(text)
    before = contents(old.state)
    with pytest.raises(SetupError):
        async with local_host(tmp_path):
            pass
    assert contents(old.state) == before


def test_commands_that_read_leave_an_older_workspace_as_it_is(old, original, tmp_path):
    old.root.chmod(0o700)
    before = old.state.read_bytes(), old.archive.read_bytes()
    for arguments in [
        ("audit", "verify", "--deep"),
        ("audit", "sql", "FROM grants"),
        ("policy", "check"),
        ("policy", "replay"),
        ("policy", "explain", "--tool", "experiments.list", "--grant", original.story["grants"]["planner"]),
        ("certificate", "show"),
        ("doctor",),
        ("backup", tmp_path / "backup"),
    ]:
        done = command(*arguments, "--root", old.root)
        assert done.exit_code == 0, done.output
    assert (old.state.read_bytes(), old.archive.read_bytes()) == before

    backup, restored = Workspace(tmp_path / "backup"), Workspace(tmp_path / "restored")
    assert command("restore", backup.root, "--root", restored.root).exit_code == 0
    assert (version(backup.state_backup), version(restored.state)) == (1, LATEST)
    assert command("audit", "verify", "--deep", "--root", restored.root).exit_code == 0


async def test_a_change_with_no_host_migrates_first(old):
    await renew_certificate(old)
    assert version(old.state) == LATEST


def test_only_the_drivers_write_sql_that_is_particular_to_a_database():
    particular = re.compile(
        r"rowid|REPLACE INTO|INSERT OR|INDEXED BY|PRAGMA|json_\w+\(|group_concat"
        r"|\?\d|INTO \w+ (VALUES|SELECT)"
    )
    files = Path(state.__file__).parent.glob("*.py")
    assert {path.name for path in files if particular.search(path.read_text())} == {
        "sqlite.py",
        "postgres.py",
    }
