"""The archiver, which moves receipts from the outbox to audit.duckdb.

A DuckDB writer locks every other process out, so the file is open only during a move. A move starts from
the archive's own last checkpoint, and the outbox is cleared only after it has returned. Killed at any
point, the next move therefore neither loses a receipt nor adds one twice.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection as Connection

from broker.audit import appending, database, erasures
from broker.audit.checkpoints import SigningKey, VerifierKey, read_signing_key, read_verifier_key
from broker.audit.database import ArchiveBusy, KeptEngine
from broker.config.state import state_of
from broker.domain.errors import SetupError, quoted
from broker.state.outbox import read_outbox
from broker.workspace import Workspace, write_private

__all__ = ["ArchiveBusy", "Archiver", "create", "create_file", "migrate_file", "workspace_key"]

MEMORY_STEPS_MB = (96, 160)
_LONG_TAIL_BYTES = 8 * 2**20
MOVES_PER_MERGE = 64


def create(workspace: Workspace) -> None:
    """Makes the keys and an empty archive, or whichever of them a crash left unmade.

    audit.vkey comes last. Once it is there, a missing archive or key was lost, and is not made again.
    """
    if not workspace.verifier_key.exists() and not workspace.archive.exists():
        if not workspace.signing_key.exists():
            write_private(workspace.signing_key, SigningKey.generate().serialize().encode(), replace=False)
        create_file(workspace.archive, read_signing_key(workspace.signing_key).verifier)
    with database.open_archive(workspace.archive, threads=1) as connection:
        if size := database.archived_size(connection):
            raise SetupError(
                "state_missing",
                f"{quoted(workspace.archive, 400)} holds {size:,} receipts, but state.sqlite is missing",
                "put state.sqlite back; else keep the folder as evidence, and go on from a backup with "
                "`broker restore` or in a new workspace with --root",
            )
        verifier = read_signing_key(workspace.signing_key).verifier
        database.signed_head(connection, workspace.archive, verifier)
    write_private(workspace.verifier_key, f"{verifier}\n".encode())


def create_file(path: Path, key: VerifierKey) -> None:
    try:
        with (
            database.replacing(path) as draft,
            database.new_archive(draft, database.latest_version(), str(key)),
        ):
            pass
    except duckdb.Error as error:
        raise database.explain(path, error) from error


def migrate_file(path: Path) -> None:
    """Brings an archive to the latest format, wholly or not at all."""
    latest = database.latest_version()
    with _open(path, write=True) as connection:
        if (version := database.format_version(connection, path)) < latest:
            connection.execute("CHECKPOINT audit")  # No WAL may outlive the file that it belongs to.
            try:
                # Closing this gives up DuckDB's lock too, so it stays open until after the rename.
                with path.open("rb") as original, database.replacing(path) as draft:
                    draft.touch(mode=0o600)
                    with draft.open("wb") as copy:
                        shutil.copyfileobj(original, copy)
                    with database.open_archive(draft, write=True, threads=1) as migrated:
                        database.migrate(migrated, version, latest)
                        migrated.execute("CHECKPOINT audit")
            except (duckdb.Error, OSError) as error:
                raise SetupError(
                    "migration_failed",
                    f"cannot bring {quoted(path, 400)} to format {latest}: {database.first_line(error)}",
                    "it is unchanged; a migration needs free space of twice its size",
                ) from error


def workspace_key(workspace: Workspace) -> SigningKey:
    key = read_signing_key(workspace.signing_key)
    if read_verifier_key(workspace.verifier_key) != key.verifier:
        raise SetupError(
            "bad_audit_key",
            f"audit.key and audit.vkey in {quoted(workspace.root, 400)} are not a pair",
            "put back from a backup whichever was replaced",
        )
    return key


class Archiver:
    """Blocking, for one thread. Raises ArchiveBusy at once while someone else holds the file."""

    def __init__(self, workspace: Workspace, kept: KeptEngine | None = None) -> None:
        self._workspace = workspace
        self._kept = kept
        self._up_to_date = False

    def check(self) -> None:
        """Raises SetupError unless archive and outbox together are the history that the state knows."""
        key = workspace_key(self._workspace)
        path = self._workspace.archive
        with _open(path, write=False) as connection, read_outbox(state_of(self._workspace)) as outbox:
            _check_length(connection, path)
            tree, _ = database.signed_head(connection, path, key.verifier)
            (count,) = database.one_row(connection, "SELECT count(*) FROM receipts")
            if count != tree.size:
                raise database.damaged(path, f"it holds {count:,} receipts, and {tree.size:,} were signed")
            appending.follow_outbox(connection, tree, outbox)
            self._up_to_date = database.format_version(connection, path) == database.latest_version()

    def prepare(self) -> None:
        """Checks and migrates the archive before the state is written. An auditor's lock must not stop that.

        The state's high-water mark then stands in for the check, and the first move migrates.
        """
        database.mend(self._workspace.archive)
        with suppress(ArchiveBusy):
            self.check()
            self._migrate()

    def _migrate(self) -> None:
        if not self._up_to_date:
            migrate_file(self._workspace.archive)
        self._up_to_date = True

    def move(self) -> int:
        """Appends what the archive lacks, and returns its size. The outbox may be cleared below that."""
        self._migrate()
        # Many bodies of megabytes in a row need more memory, and must not stop the archive.
        for memory_mb in MEMORY_STEPS_MB:
            with suppress(database.OutOfMemory):
                return self._move(f"SET memory_limit = '{memory_mb}MiB'")
        return self._move("RESET memory_limit")

    def _move(self, set_memory_limit: str) -> int:
        key = workspace_key(self._workspace)
        spill = self._workspace.archive.with_name(".archiving")
        with _open(self._workspace.archive, write=True, kept=self._kept) as connection:
            # DuckDB spills here at its limit, and cleans up. What a kill left must not outlive an erasure.
            shutil.rmtree(spill, ignore_errors=True)
            connection.execute(f"SET temp_directory = {database.literal(spill)}")
            connection.execute(f"{set_memory_limit}; {database.SKIP_WAL}")
            tree, _ = database.signed_head(connection, self._workspace.archive, key.verifier)
            _spare_long_bodies(connection, tree.size)
            with read_outbox(state_of(self._workspace)) as outbox:
                appending.append(connection, tree, outbox, self._workspace.root, key)
            # Closing would hide a failure of this step, which makes the file whole without its WAL.
            connection.execute("CHECKPOINT audit")
            must_erase = erasures.is_due(connection)
        if must_erase:
            erasures.apply(self._workspace.archive)
        return tree.size


@contextmanager
def _open(path: Path, *, write: bool, kept: KeptEngine | None = None) -> Iterator[Connection]:
    try:
        with database.open_archive(path, write=write, threads=1, kept=kept) as connection:
            yield connection
    except duckdb.Error as error:
        raise database.explain(path, error) from error


def _spare_long_bodies(connection: Connection, size: int) -> None:
    """DuckDB merges new rows with the last ones. While those are very long, it should seldom do so."""
    query = """
        SELECT coalesce(sum(body_bytes), 0), (SELECT count(*) FROM checkpoints)
        FROM receipts WHERE seq >= ? AND body_bytes > 65536
    """
    long_bytes, moves = database.one_row(connection, query, size - database.ROW_GROUP_SIZE)
    if long_bytes > _LONG_TAIL_BYTES and moves % MOVES_PER_MERGE:
        connection.execute("SET max_vacuum_tasks = 0")


def _check_length(connection: Connection, path: Path) -> None:
    """DuckDB notices a file that was cut short only when it reads a block that is gone."""
    query = "SELECT used_blocks * block_size FROM pragma_database_size() WHERE database_name = 'audit'"
    if path.stat().st_size < database.one_row(connection, query)[0]:
        raise database.damaged(path, "it has been cut short")
