"""Opening an archive file, and what can be wrong with one."""

import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection as Connection

from broker.audit import undo
from broker.audit.checkpoints import BadCheckpoint, VerifierKey
from broker.domain.errors import BrokerError, SetupError, advice, quoted
from broker.domain.merkle import Frontier
from broker.shipped import migrations
from broker.workspace import sync_folder

RESTORE_HINT = (
    "put this workspace's latest audit.duckdb back, with its .wal if there is one; else keep the folder "
    "as evidence, and go on from a backup with `broker restore` or in a new workspace with --root"
)

# Closing rewrites the last row group, so a small one keeps an append's cost the same whatever the history.
ROW_GROUP_SIZE = 8192
WRITE_OPTIONS = f"ROW_GROUP_SIZE {ROW_GROUP_SIZE}"
SKIP_WAL = "SET checkpoint_threshold = '1B'; SET auto_checkpoint_skip_wal_threshold = 1"
"""Each commit is then a checkpoint, which is as safe, and makes no second copy of the rows."""
_OLDEST_CLIENT = "STORAGE_VERSION 'v1.4.0'"
_QUIET = "SET enable_progress_bar = false; SET python_enable_replacements = false"
_RETRY_S = 0.02


class ArchiveBusy(BrokerError):
    """Someone else holds the file. Nothing is lost: receipts wait in the outbox."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            "archive_busy",
            f"another program holds {quoted(path, 400)}",
            "close it there; for long audits, open a snapshot from `broker audit export`",
        )


class OutOfMemory(SetupError):
    """DuckDB reached its limit. Nothing is wrong with the file."""


def damaged(path: Path, why: object) -> SetupError:
    return SetupError("archive_damaged", f"the archive {quoted(path, 400)} is damaged: {why}", RESTORE_HINT)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def literal(path: Path) -> str:
    """A path as SQL text, for the statements that take no parameter."""
    return "'" + str(path).replace("'", "''") + "'"


def one_row(connection: Connection, query: str, *parameters: object) -> tuple[Any, ...]:
    """The answer to a query that always has exactly one row."""
    (row,) = connection.execute(query, parameters).fetchall()
    return row


def new_engine(threads: int | None = None) -> Connection:
    """A DuckDB of its own that loads no extension and leaves no spill files."""
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "temp_directory": "",
        # A long append goes to the file as it proceeds, and not all at its commit.
        "write_buffer_row_group_count": 1,
    }
    connection = duckdb.connect(":memory:", config=config | ({"threads": threads} if threads else {}))
    connection.execute(_QUIET)
    # Bodies get zstd, and short texts nothing: FSST takes far longer, for a larger file.
    # DuckDB would ignore this in `config`.
    connection.execute(
        "SET disabled_compression_methods = 'dict_fsst,fsst'; SET zstd_min_string_length = 256"
    )
    return connection


class KeptEngine:
    """A DuckDB that one thread uses again and again, since starting one costs as much as 1,000 receipts.

    It holds no file between uses, but some memory until it is closed.
    """

    def __init__(self) -> None:
        self._engine: Connection | None = None

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        engine, self._engine = self._engine or new_engine(threads=1), None
        try:
            with engine.cursor() as connection:
                yield connection.execute(_QUIET)
            # The last fails if it has spilled. Closing then removes that folder.
            with suppress(duckdb.Error):
                engine.execute("DETACH audit; RESET memory_limit; RESET max_vacuum_tasks")
                self._engine = engine.execute("SET temp_directory = ''")
        finally:
            if self._engine is None:
                engine.close()

    def close(self) -> None:
        if self._engine:
            self._engine.close()
        self._engine = None


def latest_version() -> int:
    return len(migrations("audit"))


def tables(version: int) -> list[str]:
    """Those that a file of this format has."""
    scripts = "".join(script.read_text(encoding="utf-8") for script in migrations("audit")[:version])
    return re.findall(r"^CREATE TABLE (\w+)", scripts, re.MULTILINE)


def growing_tables(connection: Connection) -> list[str]:
    """The file's tables whose rows each belong to the receipt `seq`."""
    (version,) = one_row(connection, "SELECT format_version FROM archive_info")
    return [name for name in tables(version) if name not in ("archive_info", "checkpoints")]


def migrate(connection: Connection, version: int, target: int) -> None:
    """Only for a draft: DuckDB may fail to replay a change of tables from its WAL, after a kill."""
    for script in migrations("audit")[version:target]:
        connection.execute(script.read_text(encoding="utf-8"))
    connection.execute("UPDATE archive_info SET format_version = ?", (target,))


@contextmanager
def new_archive(path: Path, version: int, key: str | None = None) -> Iterator[Connection]:
    """Makes a file with empty tables, and with `key` the row of `archive_info`. Name it only afterwards."""
    with closing(new_engine()) as connection:
        connection.execute(f"ATTACH {literal(path)} AS audit ({_OLDEST_CLIENT}, {WRITE_OPTIONS}); USE audit")
        path.chmod(0o600)
        migrate(connection, 0, version)
        if key is not None:
            query = "INSERT INTO archive_info (format_version, verifier_key) VALUES (?, ?)"
            connection.execute(query, (version, key))
        yield connection
        connection.execute("CHECKPOINT audit")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path whose file becomes `path` if the block ends well. What a kill left there is dropped."""
    scratch = path.with_name(f".new-{path.name}")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(mode=0o700)
    try:
        yield scratch / path.name
        (scratch / path.name).rename(path)
        sync_folder(path.parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def has_remnants(connection: Connection) -> bool:
    """Whether the format is one in which receipts can be erased."""
    return bool(columns_in(connection, "receipts", {"remnant": ""}))


def line_column(connection: Connection) -> str:
    """An expression for a receipt's body or, if that was erased, its remnant."""
    return "coalesce(body, remnant)" if has_remnants(connection) else "body"


def limit_memory(connection: Connection, memory_mb: int) -> None:
    """DuckDB keeps all that it has read, up to its limit. Long bodies need room on top of that."""
    query = """
        SELECT
            (SELECT sum(memory_usage_bytes) FROM system.main.duckdb_memory()),
            (SELECT coalesce(max(bytes), 0) FROM (
                SELECT sum(body_bytes) AS bytes FROM receipts WHERE body_bytes > 2048 GROUP BY seq // 2048
            )),
            least(current_setting('threads'), 4)
    """
    held, long_bodies, threads = one_row(connection, query)
    # A thread reads 2,048 rows at once, however long, and parsing them takes several times their size.
    limit = memory_mb * 2**20 + held + 12 * threads * long_bodies
    connection.execute(f"SET threads = {threads:d}; SET memory_limit = '{limit:d}B'")


def columns_in(connection: Connection, table: str, known: Mapping[str, str]) -> dict[str, str]:
    """Those of the `known` columns that the table has, since a file may be of an older format."""
    present = {name for name, *_ in connection.execute(f"FROM {table} LIMIT 0").description}
    return {name: expression for name, expression in known.items() if name in present}


@contextmanager
def open_archive(
    path: Path,
    *,
    write: bool = False,
    wait_s: float = 0,
    threads: int | None = None,
    kept: KeptEngine | None = None,
) -> Iterator[Connection]:
    """An existing archive of a format that we know, as the default database `audit`."""
    if not path.is_file():
        raise SetupError("archive_missing", f"the archive {quoted(path, 400)} is missing", RESTORE_HINT)
    with ExitStack() as afterwards, ExitStack() as stack:
        with _explained(path):
            connection = stack.enter_context(kept.connect() if kept else closing(new_engine(threads)))
        if write:
            mend(path)
        attach(connection, path, write=write, wait_s=wait_s)
        format_version(connection, path)
        if write:
            with _explained(path):
                undo.save(connection, path, afterwards.enter_context(path.open("rb")).fileno())
        try:
            yield connection
        except RuntimeError as error:
            # This is how DuckDB passes on a Ctrl-C.
            if str(error) == "Query interrupted":
                raise KeyboardInterrupt from None
            raise
        if write:
            connection.execute("CHECKPOINT audit")  # Else closing would, with nothing to undo it.
            undo.path_of(path).unlink(missing_ok=True)


def mend(path: Path) -> None:
    """Undoes a torn write. What an unfinished one added is still in the outbox, or at a mirror's host."""
    with _explained(path):
        if not undo.restore(path):
            return
        try:
            with closing(new_engine(1)) as connection, suppress(ArchiveBusy):
                attach(connection, path, write=False, wait_s=0)
        except SetupError as error:
            if error.code != "archive_damaged" or "replaying WAL" not in error.message:
                raise
            path.with_name(f"{path.name}.wal").unlink()
            sync_folder(path.parent)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, duckdb.Error) as error:
        raise explain(path, error) from error


def attach(connection: Connection, path: Path, *, write: bool, wait_s: float) -> None:
    options, deadline = WRITE_OPTIONS if write else "READ_ONLY", time.monotonic() + wait_s
    while True:
        try:
            connection.execute(f"ATTACH {literal(path)} AS audit (TYPE duckdb, {options}); USE audit")
            return
        except duckdb.Error as error:
            # The first is another process; the second, another connection of this one.
            if not any(sign in str(error) for sign in ("Could not set lock", "file handle conflict")):
                raise explain(path, error) from error
            if time.monotonic() >= deadline:
                raise ArchiveBusy(path) from error
            time.sleep(_RETRY_S)


def explain(path: Path, error: duckdb.Error | OSError) -> SetupError:
    """Tells a file that is damaged from one that the system will not let us use for now."""
    why = first_line(error)
    # A commit or a checkpoint wraps the cause in an error of its own, so only the text tells.
    if re.search("Out of Memory|(failed to|could not) (allocate|pin)", why):
        message = f"there is too little memory to use {quoted(path, 400)}: {why}"
        return OutOfMemory("archive_unavailable", message, "free some memory, and try again")
    if hint := advice(error, ""):
        hint += "; receipts wait in state.sqlite meanwhile"
        return SetupError("archive_unavailable", f"cannot use the archive {quoted(path, 400)}: {why}", hint)
    return damaged(path, why)


def format_version(connection: Connection, path: Path) -> int:
    """Raises unless it is one that this release knows."""
    try:
        versions = connection.execute("SELECT format_version FROM archive_info LIMIT 2").fetchall()
    except (duckdb.CatalogException, duckdb.BinderException) as error:
        message = f"{quoted(path, 400)} is a DuckDB file, but not a broker's archive"
        raise SetupError("archive_foreign", message, RESTORE_HINT) from error
    except duckdb.Error as error:
        raise explain(path, error) from error
    match versions:
        case [(int(version),)] if version > (known := latest_version()):
            message = f"{quoted(path, 400)} has format {version}, and this broker knows format {known}"
            raise SetupError("newer_format", message, "upgrade broker")
        case [(int(version),)] if version > 0:
            return version
    raise damaged(path, "archive_info does not give one format version")


def stored_key(connection: Connection, path: Path) -> VerifierKey:
    try:
        return VerifierKey.parse(str(one_row(connection, "SELECT verifier_key FROM archive_info")[0]))
    except ValueError as error:
        raise damaged(path, f"its verifier key cannot be used: {error}") from error


def signed_head(connection: Connection, path: Path, key: VerifierKey) -> tuple[Frontier, str | None]:
    """The tree at the last checkpoint, and its note, having checked that the receipts end there."""
    if (own := stored_key(connection, path)) != key:
        message = f"{quoted(path, 400)} belongs to the key {quoted(own)}, not to {quoted(key)}"
        raise SetupError("archive_foreign", message, RESTORE_HINT)
    last = connection.execute("SELECT size, note, frontier FROM checkpoints ORDER BY size DESC LIMIT 1")
    tree, note = Frontier(), None
    for size, note, frontier in last.fetchall():
        try:
            signed = key.open(note or "")
            tree = Frontier(signed.size, frontier or b"")
        except BadCheckpoint as error:
            raise damaged(path, f"its last checkpoint {error}") from error
        except ValueError as error:
            raise damaged(path, error) from error
        if (size, tree.root()) != (signed.size, signed.root):
            raise damaged(path, "its last checkpoint is not what was signed")
    if (end := archived_size(connection)) != tree.size:
        raise damaged(path, f"its receipts end at {end:,}, and its last checkpoint at {tree.size:,}")
    return tree, note


def archived_size(connection: Connection) -> int:
    return int(one_row(connection, "SELECT coalesce(max(seq), -1) FROM audit.main.receipts")[0]) + 1
