"""Reading the record: the archive, and after it whatever still waits in the outbox."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Connection

from broker.audit import appending, database, erasures
from broker.audit.database import limit_memory, one_row
from broker.config.state import state_of
from broker.domain.bounds import SHORTEST_ID
from broker.domain.errors import Refusal, SetupError, invalid, quoted
from broker.domain.facts import Facts
from broker.domain.receipts import Receipt
from broker.state.outbox import Outbox, read_outbox
from broker.workspace import Workspace

WAIT_S = 10.0
MEMORY_MB = 192
BATCH_BYTES = 8 * 2**20
BACKLOG_IN_MEMORY = 40_000
_PLANNED_ROWS = 131_072


@dataclass(frozen=True)
class Record:
    connection: Connection
    path: Path
    outbox: Outbox | None
    """For a workspace: the tree that the host had committed when the record was opened."""


@contextmanager
def open_record(
    workspace: Workspace | None = None,
    file: Path | None = None,
    *,
    wait_s: float = WAIT_S,
    memory_mb: int | None = MEMORY_MB,
) -> Iterator[Connection]:
    """A read-only connection to `file` if given, else to every receipt that the workspace has committed.

    The archiver waits while it is open. Use the connection itself: a `cursor()` would not see the outbox.
    """
    with read_record(workspace, file, wait_s=wait_s, memory_mb=memory_mb) as record:
        yield record.connection


@contextmanager
def read_record(
    workspace: Workspace | None,
    file: Path | None,
    *,
    wait_s: float = WAIT_S,
    memory_mb: int | None = MEMORY_MB,
) -> Iterator[Record]:
    """As `open_record`, with what verifying and signing need besides."""
    if file is None:
        workspace = (workspace or Workspace.locate()).require()
        path = workspace.archive
    else:
        workspace, path = None, Path(file).absolute()
        if not path.is_file():
            hint = "--file takes an audit.duckdb, or a snapshot from `broker audit export`"
            raise SetupError("archive_missing", f"there is no file {quoted(file, 400)}", hint)
    # The archive first: while we hold it nothing is moved, so the outbox starts where it ends.
    with database.open_archive(path, wait_s=wait_s) as connection:
        try:
            outbox = _add_outbox(connection, workspace) if workspace else None
            if memory_mb is not None:
                limit_memory(connection, memory_mb)
            _confine(connection)
        except duckdb.Error as error:
            raise database.explain(path, error) from error
        try:
            yield Record(connection, path, outbox)
        except (duckdb.IOException, duckdb.SerializationException, duckdb.FatalException) as error:
            raise database.explain(path, error) from error


def _add_outbox(connection: Connection, workspace: Workspace) -> Outbox:
    with read_outbox(state_of(workspace)) as outbox:
        archived = database.archived_size(connection)
        appending.check_no_gap(archived, outbox)
        prefix = ""
        if outbox.size - archived > BACKLOG_IN_MEMORY:
            with TemporaryDirectory(prefix="broker-outbox-") as folder:
                scratch = database.literal(Path(folder, "outbox.duckdb"))
                connection.execute(f"ATTACH {scratch} AS backlog ({database.WRITE_OPTIONS})")
                _load_outbox(connection, outbox, archived, workspace, prefix := "backlog.main.outbox_")
                # The open handle outlives the folder, so nothing is left behind however we end.
                connection.execute(f"DETACH backlog; ATTACH {scratch} AS backlog (READ_ONLY)")
        elif outbox.size > archived:
            _load_outbox(connection, outbox, archived, workspace, prefix := "temp.main.outbox_")
    waiting = f" UNION ALL FROM {prefix}receipts" if prefix else ""
    erasures.hide_pending(connection, f"FROM audit.main.receipts{waiting}")
    return outbox


def _load_outbox(
    connection: Connection, outbox: Outbox, start: int, workspace: Workspace, prefix: str
) -> None:
    """Temporary views hide the tables of the same name, from the archive's own views too."""
    table_kind = "TEMP TABLE" if prefix.startswith("temp.") else "TABLE"
    for table in database.growing_tables(connection):
        connection.execute(
            f"CREATE {table_kind} {prefix}{table} AS FROM audit.main.{table} LIMIT 0;"
            f"CREATE TEMP VIEW {table} AS FROM audit.main.{table} UNION ALL FROM {prefix}{table}"
        )
    connection.begin()
    appending.insert_outbox(connection, outbox, start, workspace.root, prefix)
    connection.commit()


def _confine(connection: Connection) -> None:
    # Without external access, DuckDB still lets a statement write over the attached file itself.
    # The open handle outlives the disabled file system.
    connection.execute(
        "DETACH memory; SET TimeZone = 'UTC'; SET enable_external_access = false;"
        "SET disabled_filesystems = 'LocalFileSystem'; SET lock_configuration = true"
    )


def record_size(connection: Connection) -> int:
    return int(one_row(connection, "SELECT coalesce(max(seq), -1) FROM receipts")[0]) + 1


def seq_ranges(connection: Connection, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
    """Adjoining ranges from `start` to `stop`, each with a few megabytes of bodies."""
    size = record_size(connection)
    stop = size if stop is None else min(stop, size)
    query = """
        SELECT min(seq) FROM (
            SELECT seq, sum(body_bytes) OVER (ORDER BY seq) // ? AS batch
            FROM receipts WHERE seq >= ? AND seq < ?
        ) GROUP BY batch ORDER BY 1
    """
    while start < stop:
        end = min(start + _PLANNED_ROWS, stop)
        firsts = [seq for (seq,) in connection.execute(query, (BATCH_BYTES, start, end)).fetchall()]
        if not firsts:
            (following,) = one_row(connection, "SELECT min(seq) FROM receipts WHERE seq >= ?", end)
            end = min(following, stop)
        yield from pairwise([start, *firsts[1:], end])
        start = end


def receipt_bodies(
    connection: Connection, start: int = 0, stop: int | None = None, kind: str | None = None
) -> Iterator[list[str]]:
    """Bodies, and the remnants of erased ones, in order and a few megabytes at once. No batch is empty."""
    query = f"""
        SELECT {database.line_column(connection)} FROM receipts
        WHERE seq >= $1 AND seq < $2 AND ($3 IS NULL OR kind = $3) ORDER BY seq
    """
    for first, end in seq_ranges(connection, start, stop):
        if rows := connection.execute(query, (first, end, kind)).fetchall():
            yield [body for (body,) in rows]


def receipt_body(connection: Connection, seq: int) -> str:
    for (body,) in connection.execute("SELECT body FROM receipts WHERE seq = ?", (seq,)).fetchall():
        if body is None:
            hint = "its columns in `receipts` say what stays of it"
            raise Refusal("not_found", f"receipt {seq} was erased", hint)
        return str(body)
    size = record_size(connection)
    raise Refusal("not_found", f"there is no receipt {seq}", f"the record has {size:,}, numbered from 0")


def operation_receipts(
    connection: Connection, operation_id: str, client_id: str | None = None
) -> list[Receipt]:
    """One operation's receipts, in order, by its id or that id's start. Raises Refusal unless one fits."""
    wanted = operation_id.strip().lower()
    fits = "starts_with(operation_id, $1)" if len(wanted) >= SHORTEST_ID else "operation_id = $1"
    rows = connection.execute(
        f"SELECT seq, client_id, operation_id FROM receipts WHERE {fits} "
        "AND ($2 IS NULL OR client_id = lower($2)) ORDER BY seq",
        (wanted, client_id and client_id.strip()),
    ).fetchall()
    if not rows:
        whose = f" of client {quoted(client_id)}" if client_id else ""
        raise Refusal(
            "unknown_operation",
            f"the record has no operation {quoted(operation_id)}{whose}",
            "the view `operation_timeline` of `broker audit sql` lists them",
        )
    if len(operations := {operation for _, _, operation in rows}) > 1:
        raise invalid(
            f"{quoted(operation_id)} fits {len(operations)} operations",
            "name one by its whole id: " + ", ".join(sorted(operations)[:5]),
        )
    if len(clients := {client or "the owner" for _, client, _ in rows}) > 1:
        raise invalid(
            f"the operation id {quoted(operation_id)} was used by {len(clients)} clients",
            "name one with --client: " + ", ".join(sorted(clients)[:10]),
        )
    return [_decode(seq, receipt_body(connection, seq)) for seq, _, _ in rows]


def policy_document(connection: Connection, digest: str) -> str:
    query = "SELECT document FROM policy_sets WHERE digest = lower(?) AND sha256(document) = digest"
    for (document,) in connection.execute(query, (digest,)).fetchall():
        return str(document)
    raise Refusal("not_found", f"the record has no policy set {quoted(digest)}", "run `broker audit verify`")


def policy_documents(connection: Connection) -> dict[str, str]:
    query = "SELECT digest, document FROM policy_sets WHERE sha256(document) = digest"
    return dict(connection.execute(query).fetchall())


def last_policy_document(connection: Connection) -> str | None:
    query = "SELECT policy_digest FROM receipts WHERE policy_digest IS NOT NULL ORDER BY seq DESC LIMIT 1"
    row = connection.execute(query).fetchone()
    return policy_document(connection, row[0]) if row else None


def admitted_facts(connection: Connection, seqs: list[int]) -> list[Facts]:
    """The facts on which the operations of these receipts were admitted."""
    query = """
        SELECT seq FROM receipts SEMI JOIN (
            SELECT client_id, operation_id FROM receipts WHERE seq IN (SELECT unnest(?::BIGINT[]))
        ) USING (client_id, operation_id) WHERE decision = 'allow' AND body IS NOT NULL
    """
    admissions = [seq for (seq,) in connection.execute(query, (seqs,)).fetchall()]
    return [facts for seq in admissions if (facts := _decode(seq, receipt_body(connection, seq)).facts)]


def find_evidence(connection: Connection, operation_id: str, client_id: str | None = None) -> Receipt:
    """The receipt whose `detail.evidence` covers a simulation's runs."""
    receipts = operation_receipts(connection, operation_id, client_id)
    for receipt in reversed(receipts):
        if receipt.detail and receipt.detail.evidence:
            return receipt
    last = receipts[-1]
    raise Refusal(
        "not_found",
        f"operation {quoted(operation_id)} has no evidence: it is {quoted(last.tool)}, {quoted(last.status)}",
        "only a simulation that has ended has evidence",
    )


def run_bodies(connection: Connection, client_id: str, operation_id: str) -> Iterator[str]:
    """The lines of a simulation's runs.jsonl, in order and without their newlines."""
    where = "FROM simulation_runs WHERE client_id = lower($1) AND operation_id = lower($2)"
    seq, last = one_row(connection, f"SELECT max(seq), max(run_index) {where}", client_id, operation_id)
    query = "SELECT body FROM simulation_runs WHERE seq = ? AND run_index BETWEEN ? AND ? ORDER BY run_index"
    for start in range(0, 0 if last is None else last + 1, 8192):
        for (body,) in connection.execute(query, (seq, start, start + 8191)).fetchall():
            yield body


def _decode(seq: int, body: str) -> Receipt:
    try:
        return msgspec.json.decode(body, type=Receipt)
    except msgspec.DecodeError as error:
        message = f"receipt {seq} cannot be read: {error}"
        raise SetupError("archive_damaged", message, "run `broker audit verify`") from error
