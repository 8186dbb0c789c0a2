"""Turning the outbox into rows: of the archive, of a snapshot, or of a reader's temporary tables.

The host does this beside its event loop, so bodies pass through Python as a few large strings, and
DuckDB splits, parses and hashes them. A line may be the remnant of an erased receipt. After appending,
and closing the file, call `erasures.apply`.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from hashlib import file_digest, sha256
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Connection

from broker.audit import columns, models
from broker.audit.checkpoints import SigningKey
from broker.audit.database import RESTORE_HINT, columns_in, one_row
from broker.domain.errors import SetupError, quoted
from broker.domain.merkle import HASH_BYTES, Frontier
from broker.domain.receipts import Attachment, AttachmentKind, leaf_of
from broker.state.high_water import check_not_rewound
from broker.state.outbox import BATCH_BYTES, Outbox

log = logging.getLogger(__name__)

_HASHES_AT_ONCE = 32_768
_BATCHES_AT_ONCE = 4
_LINES = "SELECT unnest(string_split(decode($1), chr(10))) AS line"
_STATE_HINT = (
    "the state and audit.duckdb must come from the same moment: put the matching one back, or go on "
    "from a whole backup with `broker restore`"
)


class Attached(NamedTuple):
    """How a kind of attachment is read back from an archive, for a mirror to insert it again."""

    pieces: str
    """A query for `seq`, `piece` and `text`. The texts, in the order of `piece`, are what was attached."""
    in_file: bool = False
    """The attachment's `content` is the path of that text, and not the text."""


ATTACHED: dict[AttachmentKind, Attached] = {
    "policy_set": Attached("SELECT seq, 0 AS piece, document AS text FROM policy_sets"),
    "simulation_runs": Attached(
        "SELECT seq, run_index AS piece, body || chr(10) AS text FROM simulation_runs", in_file=True
    ),
    "simulation_models": Attached(
        'SELECT seq, (document LIKE \'{"type":"controller"%\')::INT AS piece, document || chr(10) AS text'
        " FROM simulation_models",
        in_file=True,
    ),
}


def check_continuity(archived: int, outbox: Outbox) -> None:
    check_not_rewound(outbox.size, archived, on_server=outbox.on_server)
    check_no_gap(archived, outbox)


def check_no_gap(archived: int, outbox: Outbox) -> None:
    if outbox.first > archived:
        raise SetupError(
            "archive_gap",
            f"the archive lacks receipts {archived:,} to {outbox.first - 1:,}, which have left the outbox",
            RESTORE_HINT,
        )


def check_same_history(tree: Frontier, outbox: Outbox) -> None:
    """`tree` is the archive's, with the outbox added."""
    if (tree.size, tree.pack()) != (outbox.size, outbox.frontier):
        raise SetupError(
            "history_diverged",
            f"the archive and the state tell different histories of the first {outbox.size:,} receipts",
            _STATE_HINT,
        )


def _split_hashes(joined_hex: str) -> list[bytes]:
    packed = bytes.fromhex(joined_hex)
    return [packed[start : start + HASH_BYTES] for start in range(0, len(packed), HASH_BYTES)]


def follow_outbox(connection: Connection, tree: Frontier, outbox: Outbox) -> None:
    """Extends `tree` by the outbox and checks where that leads, writing nothing."""
    check_continuity(tree.size, outbox)
    query = f"SELECT string_agg({columns.LEAF_HASH}, '') FROM ({_LINES})"
    for lines in outbox.batches(tree.size):
        tree.extend(_split_hashes(one_row(connection, query, lines)[0]))
    check_same_history(tree, outbox)


def _insert_lines(
    connection: Connection, table: str, parse: str, derived: Mapping[str, str], rows: str = _LINES
) -> str:
    """A statement that makes a row of each line of `$1`."""
    filled = columns_in(connection, table, derived)
    names = ", ".join(f'"{name}"' for name in filled)
    lines = f"SELECT *, {parse} AS parsed FROM ({rows})"
    return f"INSERT INTO {table} ({names}) SELECT {', '.join(filled.values())} FROM ({lines})"


def insert_outbox(connection: Connection, outbox: Outbox, start: int, root: Path, prefix: str = "") -> None:
    """Inserts the receipts from `start`, and their attachments, into the tables named with `prefix`."""
    derived = {"leaf_hash": columns.LEAF_HASH, **columns.RECEIPT_COLUMNS}
    insert = _insert_lines(connection, f"{prefix}receipts", columns.PARSE_RECEIPT, derived)
    batches = iter(outbox.batches(start))
    # Planning the statement costs as much as 500 receipts, so several batches share a plan.
    while some := [(lines,) for lines in islice(batches, _BATCHES_AT_ONCE)]:
        connection.executemany(insert, some)
    for attachment in outbox.attachments(start):
        insert_attachment(connection, attachment, root, prefix)


def hashed(lines: Sequence[bytes]) -> tuple[bytes, str]:
    """The lines and their hashes, each joined. This is far faster than DuckDB, but holds the GIL."""
    return b"\n".join(lines), b"".join(map(leaf_of, lines)).hex(" ", HASH_BYTES)


def insert_receipts(connection: Connection, lines: bytes, leaves: str) -> int:
    """Takes what `hashed` gives, and returns how many rows that made."""
    derived = {"leaf_hash": "leaf", **columns.RECEIPT_COLUMNS}
    rows = f"SELECT unnest(string_split($2, ' ')) AS leaf, {_LINES.removeprefix('SELECT ')}"
    insert = _insert_lines(connection, "receipts", columns.PARSE_RECEIPT, derived, rows)
    return int(one_row(connection, insert, lines, leaves)[0])


def insert_attachment(connection: Connection, attachment: Attachment, root: Path, prefix: str = "") -> None:
    if attachment.kind == "policy_set":
        _insert_policy_set(connection, attachment, prefix)
    elif attachment.kind == "simulation_models":
        models.insert(connection, attachment.seq, root / attachment.content, prefix)
    else:
        _insert_runs(connection, attachment.seq, root / attachment.content, prefix)


def leaf_hashes(connection: Connection, start: int, stop: int) -> Iterator[list[bytes]]:
    """The stored hashes, in batches. Whoever uses them must check the root that they lead to."""
    query = """
        SELECT coalesce(string_agg(leaf_hash, '' ORDER BY seq), '') FROM receipts
        WHERE seq >= ? AND seq < ? AND regexp_full_match(leaf_hash, '[0-9a-f]{64}')
    """
    for first in range(start, stop, _HASHES_AT_ONCE):
        yield _split_hashes(one_row(connection, query, first, min(first + _HASHES_AT_ONCE, stop))[0])


def extend_by_rows(connection: Connection, tree: Frontier, stop: int) -> None:
    for hashes in leaf_hashes(connection, tree.size, stop):
        tree.extend(hashes)


def append(connection: Connection, tree: Frontier, outbox: Outbox, root: Path, key: SigningKey) -> None:
    """Brings an archive whose head is `tree` up to the outbox, all or nothing."""
    check_continuity(tree.size, outbox)
    if tree.size == outbox.size:
        check_same_history(tree, outbox)
        return
    connection.begin()
    insert_outbox(connection, outbox, tree.size, root)
    extend_by_rows(connection, tree, outbox.size)
    # What is signed is thus what the host committed, and also what the rows hash to.
    check_same_history(tree, outbox)
    query = "INSERT INTO checkpoints (size, note, frontier) VALUES (?, ?, ?)"
    connection.execute(query, (tree.size, key.sign(tree), tree.pack()))
    connection.commit()


def _insert_policy_set(connection: Connection, attachment: Attachment, prefix: str) -> None:
    connection.execute(
        f"INSERT INTO {prefix}policy_sets (digest, seq, document)"
        " SELECT $1, $2, $3 WHERE $1 NOT IN (SELECT digest FROM policy_sets)",
        (sha256(attachment.content.encode()).hexdigest(), attachment.seq, attachment.content),
    )


def _insert_runs(connection: Connection, seq: int, path: Path, prefix: str) -> None:
    query = f"SELECT client_id, operation_id, evidence.digest FROM {prefix}receipts WHERE seq = ?"
    for client_id, operation_id, digest in connection.execute(query, (seq,)).fetchall():
        # A lost file must not hold back every later receipt. Verification goes on reporting the loss.
        if not path.is_file():
            log.error("the runs of receipt %d are not in the record: %s is missing", seq, quoted(path, 400))
            return
        with path.open("rb") as file:
            if file_digest(file, "sha256").hexdigest() != digest:
                log.error(
                    "the runs of receipt %d are not in the record: %s was changed", seq, quoted(path, 400)
                )
                return
            file.seek(0)
            derived = {"seq": "$2", "client_id": "$3", "operation_id": "$4", **columns.RUN_COLUMNS}
            insert = _insert_lines(connection, f"{prefix}simulation_runs", columns.PARSE_RUN, derived)
            while lines := file.read(BATCH_BYTES) + file.readline():
                connection.execute(insert, (lines.removesuffix(b"\n"), seq, client_id, operation_id))
