"""Carrying out `erased` receipts in an archive, and step 13 of verification, which holds it to them.

Such a receipt says all that is to be blanked, so whoever appends to an archive calls `apply` afterwards and
needs to know nothing more. DuckDB keeps deleted bytes, so `apply` writes the file anew. Until it has,
readers of a workspace are shown the rows as they will be.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256
from itertools import accumulate, chain, islice
from pathlib import Path

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Connection

from broker.audit import columns, database
from broker.audit.database import literal, one_row
from broker.audit.findings import MAX_FINDINGS_PER_STEP, Findings, Step
from broker.domain.receipts import ERASED, Erasure, Receipt, Spans

_RECEIPTS_AT_ONCE = 8192
_WAIT_S = 10
_MEMORY_MB = 128
_MOST_MEMORY_MB = 2048
_WRITERS = 2


def _among(connection: Connection, spans: Iterable[tuple[int, int]], name: str = "listed") -> str:
    """A test of `seq`, which holds until `name` is used again. A join would lose the rows' order."""
    spans = list(spans)
    bits = bytearray(b"0" * (max((stop for _, stop in spans), default=0) + 2))
    for start, stop in spans:
        bits[start + 1 : stop + 1] = b"1" * (stop - start)
    connection.execute(f"SET VARIABLE {name} = ?::BIT", (bits.decode(),))
    return f"get_bit(getvariable('{name}'), (least(greatest(seq, -1), {len(bits) - 2}) + 1)::INTEGER) = 1"


def digest(connection: Connection, spans: Spans) -> str:
    """Of these receipts' remnants, whether they have been blanked yet or not."""
    query = f"""
        SELECT encode(string_agg(coalesce(remnant, {columns.REMNANT}) || chr(10), '' ORDER BY seq))
        FROM receipts WHERE seq >= ? AND seq < ? AND {_among(connection, spans)}
    """
    total = sha256()
    seqs = chain.from_iterable(range(*span) for span in spans)
    while batch := list(islice(seqs, _RECEIPTS_AT_ONCE)):
        total.update(one_row(connection, query, batch[0], batch[-1] + 1)[0] or b"")
    return total.hexdigest()


def _erasures(connection: Connection, start: int) -> Iterator[tuple[int, Erasure | None]]:
    """None for one that does not list earlier receipts in order."""
    query = f"SELECT seq FROM receipts WHERE event = '{ERASED}' AND seq >= ? ORDER BY seq"
    for (seq,) in connection.execute(query, (start,)).fetchall():
        end = min(seq, one_row(connection, "SELECT count(*) FROM receipts")[0])
        query = "SELECT any_value(coalesce(body, remnant, '')) FROM receipts WHERE seq = ?"
        try:
            detail = msgspec.json.decode(one_row(connection, query, seq)[0], type=Receipt).detail
        except msgspec.DecodeError:
            detail = None
        erasure = detail.erasure if detail else None
        ends = [0, *chain(*erasure.seqs), end] if erasure else []
        yield seq, erasure if ends and ends == sorted(ends) else None


def _pending(connection: Connection) -> dict[int, Erasure]:
    if not database.has_remnants(connection):
        return {}
    (start,) = one_row(connection, "SELECT coalesce(max(erasures_from), 0) FROM archive_info")
    return {seq: erasure for seq, erasure in _erasures(connection, start) if erasure}


def _spans(erasures: dict[int, Erasure]) -> Iterator[tuple[int, int]]:
    return (span for erasure in erasures.values() for span in erasure.seqs)


def _blanked(connection: Connection, rows: str, erasures: dict[int, Erasure]) -> str:
    """A query for `rows`, with these erasures applied."""
    listed = _among(connection, _spans(erasures), "pending")
    derived = database.columns_in(connection, "receipts", columns.RECEIPT_COLUMNS)
    del derived["seq"]
    replaced = ", ".join(
        f'CASE WHEN line IS NULL THEN "{name}" ELSE {expression} END AS "{name}"'
        for name, expression in derived.items()
    )
    return f"""
        SELECT * EXCLUDE (line, parsed) REPLACE ({replaced}) FROM (
            SELECT *, {columns.PARSE_RECEIPT} AS parsed
            FROM (SELECT *, CASE WHEN {listed} THEN {columns.REMNANT} END AS line FROM ({rows}))
        )
    """


def hide_pending(connection: Connection, rows: str) -> None:
    """Makes `receipts`, which is `rows`, read as it will once every erasure in it has been applied."""
    if pending := _pending(connection):
        connection.execute(f"CREATE OR REPLACE TEMP VIEW receipts AS {_blanked(connection, rows, pending)}")


def is_due(connection: Connection) -> bool:
    """Whether `apply` has anything to do."""
    return bool(_pending(connection))


def apply(path: Path, *, always_rewrite: bool = False) -> None:
    """Carries out the erasures that the archive has received, all or none. Nobody may append meanwhile.

    Raises SetupError, and changes nothing, if an erasure misstates what stays of the receipts.
    """
    memory_mb = _MEMORY_MB
    while True:
        try:
            return _apply(path, always_rewrite, memory_mb)
        except database.OutOfMemory:
            if (memory_mb := 2 * memory_mb) > _MOST_MEMORY_MB:
                raise


def _apply(path: Path, always_rewrite: bool, memory_mb: int) -> None:
    try:
        with database.open_archive(path) as connection:
            if not (pending := _pending(connection)):
                return
            database.limit_memory(connection, memory_mb)
            for seq, erasure in pending.items():
                if digest(connection, erasure.seqs) != erasure.digest:
                    raise database.damaged(path, f"the receipts that receipt {seq} erases are not as it says")
            listed = _among(connection, _spans(pending))
            query = f"SELECT count(*) FROM receipts WHERE {listed} AND remnant IS NULL"
            (to_blank,) = one_row(connection, query)
            version = database.format_version(connection, path)
        done = f"UPDATE archive_info SET erasures_from = {max(pending) + 1:d}"
        if not (to_blank or always_rewrite):  # They came blanked, as they do to a new copy.
            with database.open_archive(path, write=True, wait_s=_WAIT_S) as connection:
                connection.execute(f"{done}; CHECKPOINT audit")
            return
        # Parsing every row of a batch takes more room than parsing a few.
        _rewrite(path, version, pending, done, memory_mb * (2 if to_blank > _RECEIPTS_AT_ONCE // 4 else 1))
    except duckdb.Error as error:
        raise database.explain(path, error) from error


def _rewrite(path: Path, version: int, pending: dict[int, Erasure], done: str, memory_mb: int) -> None:
    with closing(database.new_engine()) as lock, database.replacing(path) as draft:
        with database.new_archive(draft, version):
            pass
        with database.open_archive(path, wait_s=_WAIT_S) as connection:
            database.limit_memory(connection, memory_mb)
            connection.execute(f"ATTACH {literal(draft)} AS draft ({database.WRITE_OPTIONS})")
            for table in database.tables(version):
                if table != "receipts":
                    connection.execute(f"INSERT INTO draft.{table} FROM {table}")
            _copy_receipts(connection, pending)
            connection.execute(f"USE draft; {done}; CHECKPOINT draft")
        # Others could read until now. None may hold the old file past the rename, nor may its WAL stay.
        database.attach(lock, path, write=True, wait_s=_WAIT_S)
        lock.execute("CHECKPOINT audit")


def _copy_receipts(connection: Connection, pending: dict[int, Erasure]) -> None:
    """DuckDB keeps order only on one thread, so parts are written side by side, and committed in order."""

    def write(start: int, stop: int) -> Connection:
        cursor = connection.cursor().execute("USE audit; BEGIN")
        part = f"FROM receipts WHERE rowid >= {start} AND rowid < {stop}"
        return cursor.execute(f"INSERT INTO draft.receipts {_blanked(cursor, part, pending)}")

    # Parts of whole row groups, or the checkpoint would write them again to merge the pieces.
    query = """
        SELECT sum(count) FROM pragma_storage_info('audit.main.receipts') WHERE column_path = '[0]'
        GROUP BY row_group_id // 3 ORDER BY row_group_id // 3
    """
    starts = [0, *accumulate(rows for (rows,) in connection.execute(query).fetchall()[:-1])]
    with ThreadPoolExecutor(_WRITERS) as writers:
        for cursor in writers.map(write, starts, [*starts[1:], 2**62]):
            cursor.commit().close()


def check(connection: Connection, findings: Findings, start: int = 0) -> int:
    """13. Each blanked receipt is listed by a later one, with what stays of it. Returns their number.

    That one may have been erased too. The last of such a chain has a body, and so is signed.
    The receipts below `start` are taken as checked.
    """
    if not database.has_remnants(connection):
        return 0
    erasures = {}
    for seq, erasure in _erasures(connection, start):
        if erasure is None:
            findings.add(Step.ERASURES, f"receipt {seq} does not say which earlier receipts it erases", seq)
            continue
        erasures[seq] = erasure
        if digest(connection, erasure.seqs) != erasure.digest:
            message = f"what stays of the receipts that receipt {seq} erased was changed"
            findings.add(Step.ERASURES, message, seq)
    listed = _among(connection, _spans(erasures))
    blanked = "FROM receipts WHERE seq >= ? AND remnant IS NOT NULL"
    query = f"SELECT seq {blanked} AND NOT {listed} ORDER BY seq LIMIT ?"
    for (seq,) in connection.execute(query, (start, MAX_FINDINGS_PER_STEP + 1)).fetchall():
        findings.add(Step.ERASURES, f"receipt {seq} is blank, and no `erased` receipt lists it", seq)
    return int(one_row(connection, f"SELECT count(*) {blanked}", start)[0])
