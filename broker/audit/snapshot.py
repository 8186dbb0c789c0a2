"""Snapshots: the whole record with a final checkpoint, in files that need no workspace."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import duckdb
from duckdb import DuckDBPyConnection as Connection

from broker.audit import appending, database, erasures
from broker.audit.archive import workspace_key
from broker.audit.checkpoints import VerifierKey
from broker.audit.database import limit_memory, literal
from broker.audit.findings import Findings, OnProgress, Step, silently
from broker.audit.reading import MEMORY_MB, WAIT_S
from broker.config.state import state_of
from broker.domain.errors import invalid, quoted
from broker.domain.receipts import ERASED
from broker.state.location import Location
from broker.state.outbox import read_outbox
from broker.workspace import Workspace, sync_folder, write_private

Format = Literal["duckdb", "parquet"]

PARQUET_VIEWS = ("clients", "grants")
_TEXT_COPIES = {
    "audit.vkey": ("archive_info", "any_value(verifier_key)"),
    "checkpoint.txt": ("checkpoints", "arg_max(note, size)"),
}


@dataclass(frozen=True)
class Snapshot:
    size: int
    key: VerifierKey
    checkpoint: str | None
    """None for a record with no receipts."""


def export(
    workspace: Workspace, target: Path, format: Format = "duckdb", progress: OnProgress = silently
) -> Snapshot:
    """Writes a DuckDB file, or a folder of Parquet files. Never writes over anything."""
    with _drafting(target) as draft:
        state = state_of(workspace.require())
        with _copy(workspace, state, draft / "audit.duckdb", progress) as (connection, snapshot):
            if format == "parquet":
                _write_parquet(connection, snapshot, draft / "parquet", progress)
        _publish(draft / ("parquet" if format == "parquet" else "audit.duckdb"), target)
    return snapshot


def export_for_backup(workspace: Workspace, state_copy: Path, target: Path) -> Snapshot:
    """Writes the archive that belongs with a copy of the state: exactly its receipts, all signed."""
    with _drafting(target) as draft:
        with _copy(workspace, state_copy, draft / "audit.duckdb", silently) as (_, snapshot):
            pass
        _publish(draft / "audit.duckdb", target)
    return snapshot


@contextmanager
def _drafting(target: Path) -> Iterator[Path]:
    if os.path.lexists(target):
        raise invalid(f"{quoted(target, 400)} already exists", "a snapshot never replaces anything")
    if not target.parent.is_dir():
        raise invalid(f"there is no folder {quoted(target.parent, 400)}")
    with TemporaryDirectory(dir=target.absolute().parent, prefix=".exporting-") as folder:
        yield Path(folder).absolute()


def _publish(draft: Path, target: Path) -> None:
    draft.rename(target)
    sync_folder(target.parent)


@contextmanager
def _copy(
    workspace: Workspace, state: Location, copy: Path, progress: OnProgress
) -> Iterator[tuple[Connection, Snapshot]]:
    """Copies the file, which is the shortest wait for the archiver, and makes the copy end with `state`."""
    key = workspace_key(workspace)
    try:
        with ExitStack() as stack:
            progress("Copying the archive", 0, 3)
            with database.open_archive(workspace.archive, wait_s=WAIT_S) as original:
                with read_outbox(state_of(workspace)) as current:
                    appending.check_continuity(database.archived_size(original), current)
                outbox = stack.enter_context(read_outbox(state))
                # The archive last, because closing it by other means than DuckDB's gives up the lock.
                for suffix in (".wal", ""):
                    if (source := Path(f"{workspace.archive}{suffix}")).exists():
                        shutil.copyfile(source, f"{copy}{suffix}")
            copy.chmod(0o600)
            progress("Adding the outbox", 1, 3)
            with database.open_archive(copy, write=True) as connection:
                _cut(connection, outbox.size)
                tree, _ = database.signed_head(connection, workspace.archive, key.verifier)
                appending.append(connection, tree, outbox, workspace.root, key)
                connection.execute("CHECKPOINT audit")
            erasures.apply(copy)
            connection = stack.enter_context(database.open_archive(copy))
            limit_memory(connection, MEMORY_MB)
            progress("Reading the copy back", 2, 3)
            _read_every_block(connection)
            tree, note = database.signed_head(connection, workspace.archive, key.verifier)
            yield connection, Snapshot(tree.size, key.verifier, note)
    except duckdb.Error as error:
        raise database.explain(workspace.archive, error) from error
    _sync_file(copy)


def _sync_file(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _cut(connection: Connection, size: int) -> None:
    """Goes back to the last checkpoint within `size`, if the archive has moved past it."""
    if database.archived_size(connection) <= size:
        return
    (kept,) = database.one_row(
        connection, "SELECT coalesce(max(size), 0) FROM checkpoints WHERE size <= ?", size
    )
    query = "SELECT count(*) FROM receipts WHERE seq >= ? AND event = ?"
    if database.one_row(connection, query, size, ERASED)[0]:
        raise invalid("receipts were erased while the copy was being made", "make it again")
    connection.execute("DELETE FROM checkpoints WHERE size > ?", (kept,))
    for table in database.growing_tables(connection):
        connection.execute(f"DELETE FROM {table} WHERE seq >= ?", (kept,))


def _tables(connection: Connection) -> list[str]:
    return database.tables(database.one_row(connection, "SELECT format_version FROM archive_info")[0])


def _read_every_block(connection: Connection) -> None:
    """DuckDB checks a block's checksum on reading it, so damage shows now and not when the copy is needed."""
    for table in _tables(connection):
        connection.execute(f"SELECT max(hash(COLUMNS(*))) FROM {table}").fetchall()


def _write_parquet(connection: Connection, snapshot: Snapshot, folder: Path, progress: OnProgress) -> None:
    folder.mkdir(mode=0o700)
    names = [*_tables(connection), *PARQUET_VIEWS]
    for done, name in enumerate(names):
        progress(f"Writing {name}.parquet", done, len(names))
        path = folder / f"{name}.parquet"
        connection.execute(
            f"COPY (FROM {name}) TO {literal(path)} (FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE 8192)"
        )
        path.chmod(0o600)
        _sync_file(path)
    write_private(folder / "audit.vkey", f"{snapshot.key}\n".encode())
    if snapshot.checkpoint:
        write_private(folder / "checkpoint.txt", snapshot.checkpoint.encode())


@contextmanager
def as_archive(snapshot: Path) -> Iterator[Path]:
    """A DuckDB snapshot as it is, and a Parquet one loaded into an archive that lasts while this does."""
    if not snapshot.is_dir():
        yield snapshot
        return
    for name in (*database.tables(1), *PARQUET_VIEWS):
        if not (snapshot / f"{name}.parquet").is_file():
            message = f"{quoted(snapshot, 400)} is not a Parquet snapshot: it has no {name}.parquet"
            raise invalid(message, "name a workspace with --root")
    with TemporaryDirectory(prefix="broker-snapshot-") as folder:
        archive = Path(folder, "audit.duckdb")
        try:
            # The version first: another format may well have other columns.
            with closing(database.new_engine()) as engine:
                engine.execute(f"CREATE VIEW archive_info AS {_rows(snapshot, 'archive_info')}")
                version = database.format_version(engine, snapshot)
            with database.new_archive(archive, version) as connection:
                _load_parquet(connection, snapshot, database.tables(version))
        except duckdb.Error as error:
            raise invalid(f"cannot read {quoted(snapshot, 400)}: {database.first_line(error)}") from error
        yield archive


def _rows(folder: Path, name: str) -> str:
    # DuckDB takes a file's name as a pattern, and a folder's name with `=` as a column.
    pattern = Path(glob.escape(str(folder.absolute())), f"{name}.parquet")
    return f"SELECT * FROM read_parquet({literal(pattern)}, hive_partitioning = false)"


def _load_parquet(connection: Connection, folder: Path, tables: list[str]) -> None:
    rows = partial(_rows, folder)

    def columns(query: str) -> list[tuple[str, str]]:
        return [(name, type) for name, type, *_ in connection.execute(f"DESCRIBE {query}").fetchall()]

    connection.execute("SET threads = 1")
    # Loading casts values, so it would hide what another reader is shown.
    findings = Findings()
    for name in (*tables, *PARQUET_VIEWS):
        if columns(rows(name)) != columns(f"FROM {name}"):
            findings.add(Step.LAYOUT, f"{name}.parquet has other columns or types than an export")
    findings.raise_if_any()

    for name in tables:
        connection.execute(f"INSERT INTO {name} BY NAME {rows(name)}")
    for name in PARQUET_VIEWS:
        differing = f"({rows(name)} EXCEPT ALL FROM {name}) UNION ALL (FROM {name} EXCEPT ALL {rows(name)})"
        if connection.execute(f"{differing} LIMIT 1").fetchall():
            findings.add(Step.LAYOUT, f"{name}.parquet is not what receipts.parquet gives")
    for name, (table, value) in _TEXT_COPIES.items():
        if (copy := folder / name).is_file():
            (text,) = database.one_row(connection, f"SELECT coalesce({value}, '') FROM {table}")
            if copy.read_bytes().split() != text.encode().split():
                findings.add(Step.LAYOUT, f"{name} is not what {table}.parquet gives")
    findings.raise_if_any()
