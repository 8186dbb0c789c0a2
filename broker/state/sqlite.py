"""All that is particular to SQLite. postgres.py is its twin, and the rest writes SQL that both take."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from sqlite3 import Connection, Error

from broker.domain.errors import SetupError, advice, quoted
from broker.shipped import migrations
from broker.workspace import sync_folder

__all__ = ["Connection", "Error"]

APPLICATION_ID = 0x42524B52
_WRITER_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",
    "secure_delete = FAST",  # Some builds would otherwise rewrite every page that the outbox frees.
    "cache_size = -8000",
    "wal_autocheckpoint = 3000",
    f"journal_size_limit = {16 << 20}",
)


def create(path: Path, settings: Mapping[str, str]) -> None:
    with creating(path) as connection:
        connection.executemany("INSERT INTO settings (name, value) VALUES (?, ?)", settings.items())


@contextmanager
def creating(path: Path) -> Iterator[Connection]:
    """Built under another name, so that a crash leaves no half-made database."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
        with migrating(connection, path):
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            yield connection
        connection.execute("PRAGMA journal_mode = WAL")
    draft.rename(path)
    sync_folder(path.parent)


def connect(path: Path, *, read_only: bool = False) -> Connection:
    """To the file as it is, which may be of an older format."""
    uri = f"{path.resolve().as_uri()}?mode={'ro' if read_only else 'rw'}"
    try:
        # The writer runs on the event loop, and must not wait long for a stranger's lock.
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=5 if read_only else 0.1)
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        found, known = version(connection), len(migrations("state"))
    except Error as error:
        hint = advice(error, "see `broker restore`") if path.is_file() else "see `broker restore`"
        raise SetupError("damaged_state", f"cannot open {path}: {error}", hint) from None
    if application != APPLICATION_ID or found < 1:
        connection.close()
        raise SetupError("damaged_state", f"{path} is not a broker's state", "see `broker restore`")
    if found > known:
        connection.close()
        message = f"{path} has format version {found}, newer than this release's {known}"
        raise SetupError("newer_format", message, "upgrade broker")
    for pragma in ("temp_store = MEMORY", *(() if read_only else _WRITER_PRAGMAS)):
        connection.execute(f"PRAGMA {pragma}")
    return connection


def connect_as_migrated(path: Path) -> Connection:
    """For reading. An older state is left as it is, and read through a copy that ends with the connection."""
    connection = connect(path, read_only=True)
    if version(connection) == len(migrations("state")):
        return connection
    scratch = sqlite3.connect("", isolation_level=None)
    with closing(connection):
        connection.backup(scratch)
    with migrating(scratch, path):
        pass
    scratch.execute("PRAGMA query_only = ON")
    return scratch


@contextmanager
def migrating(connection: Connection, path: Path) -> Iterator[None]:
    """The block sees the latest format. The migrations are one transaction, which commits only after it."""
    found = version(connection)
    pending = migrations("state")[found:]
    if not pending:
        yield
        return
    # One script, because `executescript` commits whatever came before it.
    script = "\n".join(file.read_text("utf-8") for file in pending)
    try:
        with connection:
            connection.executescript(f"BEGIN; {script}\nPRAGMA user_version = {found + len(pending)};")
            yield
    except Error as error:
        raise SetupError(
            "migration_failed",
            f"cannot bring {quoted(path, 400)} to format {found + len(pending)}: {error}",
            "it is unchanged; a migration needs free space of twice its size, and no other program writing",
        ) from error


def version(connection: Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def definitions(connection: Connection) -> str:
    """A script that makes the tables and their indexes."""
    query = "SELECT sql FROM sqlite_schema WHERE sql IS NOT NULL ORDER BY type = 'index'"
    return ";\n".join(sql for (sql,) in connection.execute(query))


def begin_reading(connection: Connection) -> None:
    connection.execute("BEGIN")


def copy(path: Path, target: Path) -> None:
    """A consistent copy in one file, taken while the host goes on writing."""
    target.touch(mode=0o600)
    try:
        with closing(connect(path, read_only=True)) as source, closing(sqlite3.connect(target)) as copied:
            source.backup(copied)
            copied.execute("PRAGMA journal_mode = DELETE")
    except Error as error:
        raise SetupError("cannot_copy", f"cannot copy {path} to {target}: {error}") from None


def compact(connection: Connection) -> None:
    """Writes every page anew. `secure_delete` misses the copies of rows that splitting a page leaves."""
    connection.execute("PRAGMA temp_store = FILE")
    try:
        connection.execute("VACUUM")
    finally:
        connection.execute("PRAGMA temp_store = MEMORY")


def empty_log(connection: Connection) -> bool:
    """False while a reader still needs the WAL."""
    return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]


def check_integrity(path: Path, hint: str) -> None:
    with closing(connect(path, read_only=True)) as connection:
        try:
            (finding,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
        except Error as error:
            finding = str(error)
    if finding != "ok":
        raise SetupError("damaged_state", f"{path} is damaged: {quoted(finding)}", advice(finding, hint))


def error_name(error: BaseException) -> str | None:
    return getattr(error, "sqlite_errorname", None) if isinstance(error, Error) else None


# The outbox's queries that look into JSON or join rows into one, for which each database has its own words.

BATCH = """
WITH RECURSIVE batch(seq, body, total) AS (
    SELECT seq, body, length(CAST(body AS BLOB)) FROM outbox WHERE seq = :start
    UNION ALL
    SELECT outbox.seq, outbox.body, total + length(CAST(outbox.body AS BLOB))
    FROM batch JOIN outbox ON outbox.seq = batch.seq + 1
    WHERE total < :bytes
)
SELECT count(*), CAST(group_concat(body, char(10)) AS BLOB) FROM batch
"""
RECEIPTS = """
SELECT '[' || coalesce(group_concat(body), '') || ']' FROM outbox
WHERE seq IN (SELECT value FROM json_each(:seqs))
"""
POLICY_DOCUMENTS = "SELECT json_group_array(DISTINCT content) FROM attachments WHERE kind = 'policy_set'"
RULE_HITS = """
SELECT json_group_object(rule, hits) FROM (SELECT value AS rule, count(*) AS hits FROM (
    SELECT value FROM outbox, json_each(body, '$.rules')
    WHERE seq >= :start AND json_extract(body, '$.kind') <> 'approval'
    UNION ALL SELECT value FROM outbox, json_each(body, '$.shadow') WHERE seq >= :start
) GROUP BY value)
"""
COLUMNS = """
SELECT t.name, group_concat('"' || c.name || '"', ', ')
FROM sqlite_schema AS t, pragma_table_info(t.name) AS c WHERE t.type = 'table' GROUP BY t.name
"""
CALLS_BY_HOUR = """
SELECT json_group_array(json_array(hour, denied, calls)) FROM (
    SELECT substr(json_extract(body, '$.recorded_at'), 1, 13) AS hour,
        json_extract(body, '$.status') = 'denied' AS denied, count(*) AS calls
    FROM outbox WHERE seq < :before AND json_extract(body, '$.kind') IN ('call', 'approval')
        AND (denied OR json_extract(body, '$.decision') = 'allow')
    GROUP BY 1, 2
)
"""
POSITIONS = """
SELECT json_group_array(position) FROM json_each(:keys) CROSS JOIN operations
ON client_id = json_extract(value, '$[0]') AND operation_id = json_extract(value, '$[1]')
"""
_LINE_TESTS = {
    "rule": """EXISTS (SELECT 1 FROM json_each(body, '$.rules') WHERE value = :rule
        UNION ALL SELECT 1 FROM json_each(body, '$.shadow') WHERE value = :rule)""",
    "since": "json_extract(body, '$.recorded_at') >= :since",
    "until": "json_extract(body, '$.recorded_at') < :until",
    "refused": """(json_extract(body, '$.status') = 'denied'
        OR json_extract(body, '$.error.code') = 'withheld'
        OR json_extract(body, '$.detail.event') IN ('refused', 'reason_withheld'))""",
    **{
        name: f"instr(json_extract(body, '$.{name}'), :{name}) = 1"
        for name in ("client_id", "grant_id", "operation_id")
    },
}


def candidates(table: str, keys: str, columns: list[str], words: list[list[str]]) -> tuple[str, list[str]]:
    """A query for the keys and text of each row with all the words of one list, or with an escaped letter."""
    text = " || ' ' || ".join(f"coalesce(CAST({column} AS TEXT), '')" for column in columns)
    tests = [" AND ".join(["TRUE", *["text LIKE ?"] * len(group)]) for group in words]
    where = " OR ".join([*tests, r"text GLOB '*\u00[3-7]*'"])
    query = f"SELECT {keys}, CAST(text AS BLOB) FROM (SELECT *, {text} AS text FROM {table}) WHERE {where}"
    return query, [f"%{word}%" for group in words for word in group]


def _matching(fields: Iterable[str]) -> str:
    tests = [_LINE_TESTS.get(name, f"json_extract(body, '$.{name}') = :{name}") for name in fields]
    return f"FROM outbox WHERE {' AND '.join(['seq < :before', *tests])}"


def count_query(fields: Iterable[str]) -> str:
    return f"SELECT count(*) {_matching(fields)}"


def lines_query(fields: Iterable[str]) -> str:
    return f"""
        SELECT json_group_array(json_extract(
            json_insert(body, '$.rules', json_array(), '$.shadow', json_array()),
            '$.seq', '$.recorded_at', '$.kind', '$.client_id', '$.operation_id', '$.tool', '$.decision',
            '$.rules', '$.status', '$.error.code', '$.detail.event', '$.detail.by', '$.grant_id', '$.shadow',
            '$.erased'
        )) FROM (SELECT body {_matching(fields)} ORDER BY seq DESC LIMIT :most)
    """
