"""Steps 1 and 6 to 8 of verification: all else in the file follows from the bodies."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from hashlib import sha256
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from duckdb import DuckDBPyConnection as Connection

from broker.audit import columns, database
from broker.audit.database import one_row
from broker.audit.findings import MAX_FINDINGS_PER_STEP, Findings, OnProgress, Step
from broker.domain.errors import quoted

_LIMIT = f"LIMIT {MAX_FINDINGS_PER_STEP + 1}"
_RECEIPTS_AT_ONCE = 131_072
_RUNS_AT_ONCE = 16_384

# A macro in the file would hide the built-in function of its name, so these name the system's own.
_OBJECTS = """
SELECT 'table', schema_name, table_name, sql FROM system.main.duckdb_tables() WHERE database_name = 'audit'
UNION ALL SELECT 'view', schema_name, view_name, sql FROM system.main.duckdb_views()
    WHERE database_name = 'audit' AND NOT internal
UNION ALL SELECT 'index', schema_name, index_name, '' FROM system.main.duckdb_indexes()
    WHERE database_name = 'audit'
UNION ALL SELECT 'macro', schema_name, function_name, '' FROM system.main.duckdb_functions()
    WHERE database_name = 'audit'
UNION ALL SELECT 'type', schema_name, type_name, '' FROM system.main.duckdb_types()
    WHERE database_name = 'audit' AND NOT internal
"""


def check_layout(connection: Connection, path: Path, findings: Findings) -> bool:
    """1. The file defines its format's tables and views, and no more. Returns whether to go on."""
    version = database.format_version(connection, path)
    expected = _reference_objects(version)
    found = _objects(connection)
    usable = True
    for kind, name in sorted(expected.keys() | found.keys()):
        if expected.get((kind, name)) != found.get((kind, name)):
            fault = (
                "is missing"
                if (kind, name) not in found
                else "was redefined"
                if (kind, name) in expected
                else "is no part of an archive"
            )
            findings.add(Step.LAYOUT, f"the {kind} {quoted(name)} {fault}")
            usable &= kind not in ("macro", "type") and name not in database.tables(version)
    return usable


@cache
def _reference_objects(version: int) -> dict[tuple[str, str], str]:
    """Through a file, because DuckDB spells a definition differently once it has stored it."""
    with TemporaryDirectory(prefix="broker-reference-") as folder:
        path = Path(folder, "audit.duckdb")
        with database.new_archive(path, version, key=""):
            pass
        with database.open_archive(path) as connection:
            return _objects(connection)


def _objects(connection: Connection) -> dict[tuple[str, str], str]:
    return {
        (kind, name if schema == "main" else f"{schema}.{name}"): definition
        for kind, schema, name, definition in connection.execute(_OBJECTS).fetchall()
    }


def _disagreements(
    connection: Connection, table: str, keys: str, parse: str, derived: Mapping[str, str], where: str
) -> str:
    """A query for the rows whose columns are not what their body gives, each with those columns' names."""
    derived = database.columns_in(connection, table, derived)
    line = database.line_column(connection) if table == "receipts" else "body"
    differs = {name: f'"{name}" IS DISTINCT FROM {expression}' for name, expression in derived.items()}
    names = ", ".join(f"CASE WHEN {test} THEN '{name}' END" for name, test in differs.items())
    # An aggregate's filter, because DuckDB would push a WHERE down and parse the body once for each column.
    return f"""
        SELECT unnest(min(({keys}, names), {MAX_FINDINGS_PER_STEP + 1}) FILTER (names <> '')) FROM (
            SELECT {keys}, concat_ws(', ', {names}) AS names
            FROM (SELECT *, {parse} AS parsed FROM (SELECT *, {line} AS line FROM {table} WHERE {where}))
        )
    """


@contextmanager
def checking_columns(connection: Connection, findings: Findings, progress: OnProgress) -> Iterator[None]:
    """6. Each column of `receipts` is what its body gives. DuckDB does this while the caller's block runs.

    A cursor sees the archive alone, which is enough: the outbox's columns were derived as it was read.
    """
    query = _disagreements(
        connection, "receipts", "seq", columns.PARSE_RECEIPT, columns.RECEIPT_COLUMNS, "seq BETWEEN ? AND ?"
    )
    ends = f"SELECT min(seq), max(seq) FROM receipts WHERE seq >= 0 GROUP BY seq // {_RECEIPTS_AT_ONCE}"
    with connection.cursor() as cursor:
        parts = sorted(cursor.execute(f"USE audit; {ends}").fetchall())
        thread = ThreadPoolExecutor(1)
        try:
            results = thread.map(lambda part: cursor.execute(query, part).fetchall(), parts)
            yield
            for (_, last), rows in zip(parts, results, strict=True):
                for ((seq, names),) in rows:
                    findings.add(Step.COLUMNS, f"receipt {seq} disagrees with its body in {names}", seq)
                progress("Checking columns", last + 1, parts[-1][1] + 1)
        finally:
            thread.shutdown(cancel_futures=True)


def check_policy_sets(connection: Connection, findings: Findings, start: int | None = None) -> int:
    """7. The policy sets are those that the receipts name, and each has its digest. Returns their number.

    What lies below `start` is taken as checked.
    """
    new = "true" if start is None else f"seq >= {start:d}"
    query = f"""
        WITH named AS (
            SELECT policy_digest AS digest, min(seq) AS first FROM receipts
            WHERE policy_digest IS NOT NULL AND {new} GROUP BY 1
            HAVING digest NOT IN (SELECT old.digest FROM policy_sets old WHERE NOT {new})
        ), held AS (
            SELECT digest, min(seq) AS seq, count(*) AS copies,
                bool_and(sha256(document) IS NOT DISTINCT FROM digest) AS intact
            FROM policy_sets WHERE {new} GROUP BY digest
        )
        SELECT digest, first, CASE
            WHEN copies IS NULL THEN 'is missing'
            WHEN NOT intact THEN 'was changed: its text has another digest'
            WHEN copies > 1 THEN 'is there more than once'
            WHEN first IS NULL THEN 'is named by no receipt'
            WHEN seq IS DISTINCT FROM first THEN 'has the wrong seq'
        END AS fault
        FROM named FULL JOIN held USING (digest) WHERE fault IS NOT NULL ORDER BY first {_LIMIT}
    """
    for digest, first, fault in connection.execute(query).fetchall():
        since = "" if first is None else f", first named by receipt {first},"
        findings.add(Step.POLICY_SETS, f"policy set {quoted(digest)}{since} {fault}", first)
    return int(one_row(connection, "SELECT count(*) FROM policy_sets")[0])


def check_runs(connection: Connection, findings: Findings, progress: OnProgress) -> int:
    """8. The runs are those that each receipt's evidence counts and digests. Returns their number."""
    evidence = """
        SELECT seq, client_id, operation_id, evidence.runs AS runs, evidence.digest AS digest
        FROM receipts WHERE evidence.digest IS NOT NULL AND seq IS NOT NULL
    """
    unclaimed = f"""
        SELECT seq, operation_id, count(*) FROM simulation_runs
        ANTI JOIN ({evidence}) USING (seq, client_id, operation_id) GROUP BY ALL ORDER BY ALL {_LIMIT}
    """
    for seq, operation_id, count in connection.execute(unclaimed).fetchall():
        message = f"no receipt's evidence covers {count} of the runs of operation {quoted(operation_id)}"
        findings.add(Step.SIMULATION_RUNS, message, seq)

    query = _disagreements(
        connection, "simulation_runs", "seq, run_index", columns.PARSE_RUN, columns.RUN_COLUMNS, "true"
    )
    for ((seq, index, names),) in connection.execute(query).fetchall():
        message = f"run {index} of receipt {seq} disagrees with its body in {names}"
        findings.add(Step.SIMULATION_RUNS, message, seq)

    (total,) = one_row(connection, "SELECT count(*) FROM simulation_runs")
    found, done = {}, 0
    for seq, rows in groupby(_runs_in_order(connection), itemgetter(0)):
        digest, count = sha256(), 0
        for _, line in rows:
            digest.update(line)
            count += 1
        found[seq] = count, digest.hexdigest()
        progress("Checking runs", done := done + count, total)
    for seq, _, operation_id, runs, claimed in connection.execute(f"{evidence} ORDER BY seq").fetchall():
        count, actual = found.get(seq, (0, sha256().hexdigest()))
        if (count, actual) != (runs, claimed):
            fault = f"has {count} runs, not the {runs}" if count != runs else "has other runs than those"
            message = f"operation {quoted(operation_id)} {fault} of receipt {seq}"
            findings.add(Step.SIMULATION_RUNS, message, seq)
    return int(total)


def _runs_in_order(connection: Connection) -> Iterator[tuple[int, bytes]]:
    """Many small batches share a query, and a large one takes several."""
    part = f"coalesce(run_index // {_RUNS_AT_ONCE}, 0)"
    pages = f"""
        SELECT min([seq, part]), max([seq, part]) FROM (
            SELECT seq, part, sum(runs) OVER (ORDER BY seq, part) // {_RUNS_AT_ONCE} AS page FROM (
                SELECT seq, {part} AS part, count(*) AS runs
                FROM simulation_runs WHERE seq IS NOT NULL GROUP BY ALL
            )
        ) GROUP BY page ORDER BY page
    """
    query = f"""
        SELECT seq, encode(concat(body, chr(10))) FROM simulation_runs
        WHERE seq BETWEEN $1 AND $3 AND (seq > $1 OR {part} >= $2) AND (seq < $3 OR {part} <= $4)
        ORDER BY seq, run_index
    """
    for first, last in connection.execute(pages).fetchall():
        yield from connection.execute(query, (*first, *last)).fetchall()
