"""The committed receipts that wait for the archive, as they were at one moment."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from broker.domain.errors import SetupError, quoted
from broker.domain.receipts import Attachment
from broker.state.database import connect

BATCH_BYTES = 2 * 2**20

# One row for a whole batch: beside a busy event loop, a thread waits for the GIL once for each row.
_BATCH = """
WITH RECURSIVE batch(seq, body, total) AS (
    SELECT seq, body, length(CAST(body AS BLOB)) FROM outbox WHERE seq = :start
    UNION ALL
    SELECT outbox.seq, outbox.body, total + length(CAST(outbox.body AS BLOB))
    FROM batch JOIN outbox ON outbox.seq = batch.seq + 1
    WHERE total < :bytes
)
SELECT count(*), CAST(group_concat(body, char(10)) AS BLOB) FROM batch
"""


class Outbox:
    """`size` and `frontier` are the committed Merkle tree. Receipts from `first` up to `size` are here."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        size, frontier, first = connection.execute(
            "SELECT size, frontier, coalesce((SELECT min(seq) FROM outbox), size) FROM tree"
        ).fetchone()
        self.size: int = size
        self.frontier: bytes = frontier
        self.first: int = first

    def batches(self, start: int) -> Iterator[bytes]:
        """Bodies from `start` to the first that is missing, joined by newlines, a few megabytes at a time."""
        while start < self.size:
            count, lines = self._connection.execute(_BATCH, {"start": start, "bytes": BATCH_BYTES}).fetchone()
            if not count:
                return
            yield lines
            start += count

    def attachments(self, start: int) -> Iterator[Attachment]:
        query = "SELECT seq, kind, content FROM attachments WHERE seq >= ? AND seq < ? ORDER BY seq"
        for row in self._connection.execute(query, (start, self.size)):
            yield Attachment(*row)


@contextmanager
def read_outbox(state: Path) -> Iterator[Outbox]:
    """One read transaction, on a connection of its own. It never makes the host wait."""
    try:
        with closing(connect(state, read_only=True)) as connection:
            connection.execute("PRAGMA temp_store = MEMORY")
            connection.execute("BEGIN")
            yield Outbox(connection)
    except sqlite3.Error as error:
        raise SetupError(
            "state_unreadable",
            f"cannot read {quoted(state, 400)}: {error}",
            "check the disk and the file's permissions; if it is damaged, use `broker restore`",
        ) from error
