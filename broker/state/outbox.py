"""The committed receipts that wait for the archive, as they were at one moment."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec import json

from broker.domain.browsing import Filter, Line
from broker.domain.errors import SetupError, advice, quoted
from broker.domain.receipts import Attachment, Receipt
from broker.state import sqlite
from broker.state.journal import read_tree

BATCH_BYTES = 2 * 2**20

T = TypeVar("T")


class Outbox:
    """`size` and `frontier` are the committed Merkle tree. Receipts from `first` up to `size` are here.

    Most answers are one row: beside a busy event loop, a thread waits for the GIL once for every row.
    """

    def __init__(self, connection: sqlite.Connection) -> None:
        self._connection = connection
        self.size, self.frontier, _ = read_tree(connection.execute)
        (first,) = connection.execute("SELECT min(seq) FROM outbox").fetchone()
        self.first: int = self.size if first is None else first

    def batches(self, start: int) -> Iterator[bytes]:
        """Bodies from `start` to the first that is missing, joined by newlines, a few megabytes at a time."""
        while start < self.size:
            bounds = {"start": start, "bytes": BATCH_BYTES}
            count, lines = self._connection.execute(sqlite.BATCH, bounds).fetchone()
            if not count:
                return
            yield lines
            start += count

    def attachments(self, start: int) -> Iterator[Attachment]:
        query = "SELECT seq, kind, content FROM attachments WHERE seq >= ? AND seq < ? ORDER BY seq"
        for row in self._connection.execute(query, (start, self.size)):
            yield Attachment(*row)

    def lines(self, wanted: Filter, before: int, limit: int) -> list[Line]:
        """The newest first."""
        query = sqlite.lines_query(wanted.given)
        lines = self._decoded(list[Line], query, before=before, most=limit, **wanted.given)
        return sorted(lines, key=lambda line: -line.seq)

    def count(self, wanted: Filter) -> int:
        query = sqlite.count_query(wanted.given)
        return int(self._connection.execute(query, {"before": self.size, **wanted.given}).fetchone()[0])

    def calls_by_hour(self, before: int) -> list[tuple[str, int, int]]:
        """An hour, whether they were denied, and how many."""
        return self._decoded(list[tuple[str, int, int]], sqlite.CALLS_BY_HOUR, before=before)

    def receipts(self, seqs: list[int]) -> list[Receipt]:
        return self._decoded(list[Receipt], sqlite.RECEIPTS, seqs=str(seqs))

    def policy_documents(self) -> list[str]:
        return self._decoded(list[str], sqlite.POLICY_DOCUMENTS)

    def rule_hits(self, start: int) -> Counter[str]:
        return Counter(self._decoded(dict[str, int], sqlite.RULE_HITS, start=start))

    def _decoded(self, kind: type[T], query: str, /, **parameters: object) -> T:
        return json.decode(self._connection.execute(query, parameters).fetchone()[0], type=kind)


@contextmanager
def read_outbox(state: Path) -> Iterator[Outbox]:
    """One read transaction, on a connection of its own. It never makes the host wait."""
    try:
        with closing(sqlite.connect(state, read_only=True)) as connection:
            connection.execute("BEGIN")
            yield Outbox(connection)
    except sqlite.Error as error:
        raise SetupError(
            "state_unreadable",
            f"cannot read {quoted(state, 400)}: {error}",
            advice(error, "if it is damaged, use `broker restore`"),
        ) from error
