"""Snapshots: the whole record with a final checkpoint, in files that need no workspace."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import duckdb
from duckdb import DuckDBPyConnection as Connection

from broker.audit import appending, database
from broker.audit.archive import workspace_key
from broker.audit.checkpoints import VerifierKey
from broker.audit.database import TABLES, literal
from broker.audit.reading import WAIT_S
from broker.domain.errors import invalid, quoted
from broker.state.outbox import read_outbox
from broker.workspace import Workspace, sync_folder, write_private

Format = Literal["duckdb", "parquet"]

PARQUET_VIEWS = ("clients", "grants")


@dataclass(frozen=True)
class Snapshot:
    size: int
    key: VerifierKey
    checkpoint: str | None
    """None for a record with no receipts."""


def export(workspace: Workspace, target: Path, format: Format = "duckdb") -> Snapshot:
    """Writes a DuckDB file, or a folder of Parquet files. Never writes over anything."""
    with _drafting(target) as draft:
        with _copy(workspace, workspace.require().state, draft / "audit.duckdb") as (connection, snapshot):
            if format == "parquet":
                _write_parquet(connection, snapshot, draft / "parquet")
        _publish(draft / ("parquet" if format == "parquet" else "audit.duckdb"), target)
    return snapshot


def export_for_backup(workspace: Workspace, state_copy: Path, target: Path) -> Snapshot:
    """Writes the archive that belongs with a copy of the state: exactly its receipts, all signed."""
    with _drafting(target) as draft:
        with _copy(workspace, state_copy, draft / "audit.duckdb") as (_, snapshot):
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
def _copy(workspace: Workspace, state: Path, copy: Path) -> Iterator[tuple[Connection, Snapshot]]:
    """Copies the file, which holds the archiver up for the shortest time, then makes the copy end with `state`."""
    key = workspace_key(workspace)
    try:
        with ExitStack() as stack:
            with database.open_archive(workspace.archive, wait_s=WAIT_S) as original:
                with read_outbox(workspace.state) as current:
                    appending.check_continuity(database.archived_size(original), current)
                outbox = stack.enter_context(read_outbox(state))
                # The archive last, because closing it by other means than DuckDB's gives up the lock.
                for suffix in (".wal", ""):
                    if (source := Path(f"{workspace.archive}{suffix}")).exists():
                        shutil.copyfile(source, f"{copy}{suffix}")
            copy.chmod(0o600)
            connection = stack.enter_context(database.open_archive(copy, write=True))
            connection.execute("SET memory_limit = '192MiB'")
            _cut(connection, outbox.size)
            tree, _ = database.signed_head(connection, workspace.archive, key.verifier)
            appending.append(connection, tree, outbox, workspace.root, key)
            connection.execute("CHECKPOINT audit")
            _read_every_block(connection)
            tree, note = database.signed_head(connection, workspace.archive, key.verifier)
            yield connection, Snapshot(tree.size, key.verifier, note)
    except duckdb.Error as error:
        raise database.explain(workspace.archive, error) from error
    with copy.open("rb") as file:
        os.fsync(file.fileno())


def _cut(connection: Connection, size: int) -> None:
    """Goes back to the last checkpoint within `size`, if the archive has moved past it."""
    if database.archived_size(connection) <= size:
        return
    (kept,) = database.one_row(
        connection, "SELECT coalesce(max(size), 0) FROM checkpoints WHERE size <= ?", size
    )
    connection.execute("DELETE FROM checkpoints WHERE size > ?", (kept,))
    for table in ("receipts", "policy_sets", "simulation_runs"):
        connection.execute(f"DELETE FROM {table} WHERE seq >= ?", (kept,))


def _read_every_block(connection: Connection) -> None:
    """DuckDB checks a block's checksum on reading it, so damage shows now and not when the copy is needed."""
    for table in TABLES:
        connection.execute(f"SELECT max(hash(COLUMNS(*))) FROM {table}").fetchall()


def _write_parquet(connection: Connection, snapshot: Snapshot, folder: Path) -> None:
    folder.mkdir(mode=0o700)
    for name in (*TABLES, *PARQUET_VIEWS):
        path = folder / f"{name}.parquet"
        connection.execute(
            f"COPY (FROM {name}) TO {literal(path)} (FORMAT parquet, COMPRESSION zstd, ROW_GROUP_SIZE 8192)"
        )
        path.chmod(0o600)
    write_private(folder / "audit.vkey", f"{snapshot.key}\n".encode())
    if snapshot.checkpoint:
        write_private(folder / "checkpoint.txt", snapshot.checkpoint.encode())
