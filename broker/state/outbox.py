"""The committed receipts that wait for the archive, as they were at one moment."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from msgspec import json

from broker.domain.browsing import Filter, Line
from broker.domain.errors import SetupError, advice, quoted
from broker.domain.receipts import Attachment, Receipt
from broker.state.database import Connection, StateError
from broker.state.hosts import archived_by, fetch_evidence
from broker.state.journal import read_tree
from broker.state.location import Location, Server, driver

BATCH_BYTES = 2 * 2**20

T = TypeVar("T")


class Outbox:
    """`size` and `frontier` are the committed Merkle tree. Receipts from `first` up to `size` are here.

    Most answers are one row: beside a busy event loop, a thread waits for the GIL once for every row.
    """

    def __init__(self, connection: Connection, state: Location) -> None:
        self._connection, self._sql = connection, driver(state)
        self._server = state if isinstance(state, Server) else None
        self.size, self.frontier, _ = read_tree(connection.execute)
        self.on_server = bool(self._server)
        archived = archived_by(connection, self._server) if self._server else 0
        (first,) = connection.execute("SELECT min(seq) FROM outbox WHERE seq >= ?", (archived,)).fetchone()
        self.first: int = self.size if first is None else first

    def batches(self, start: int) -> Iterator[bytes]:
        """Bodies from `start` to the first that is missing, joined by newlines, a few megabytes at a time."""
        while self.first <= start < self.size:
            bounds = {"start": start, "bytes": BATCH_BYTES}
            count, lines = self._connection.execute(self._sql.BATCH, bounds).fetchone()
            if not count:
                return
            yield lines
            start += count

    def fetch_evidence(self, start: int) -> None:
        if self._server:
            fetch_evidence(self._connection, self._server, start)

    def attachments(self, start: int) -> Iterator[Attachment]:
        """With the files that they name in place."""
        self.fetch_evidence(start)
        query = "SELECT seq, kind, content FROM attachments WHERE seq >= ? AND seq < ? ORDER BY seq"
        for row in self._connection.execute(query, (start, self.size)):
            yield Attachment(*row)

    def lines(self, wanted: Filter, before: int, limit: int) -> list[Line]:
        """The newest first."""
        query = self._sql.lines_query(wanted.given)
        lines = self._decoded(list[Line], query, before=before, most=limit, **wanted.given)
        return sorted(lines, key=lambda line: -line.seq)

    def count(self, wanted: Filter) -> int:
        query = self._sql.count_query(wanted.given)
        bounds = {"first": self.first, "before": self.size}
        return int(self._connection.execute(query, bounds | wanted.given).fetchone()[0])

    def calls_by_hour(self, before: int) -> list[tuple[str, int, int]]:
        """An hour, whether they were denied, and how many."""
        return self._decoded(list[tuple[str, int, int]], self._sql.CALLS_BY_HOUR, before=before)

    def receipts(self, seqs: list[int]) -> list[Receipt]:
        return self._decoded(list[Receipt], self._sql.RECEIPTS, seqs=str(seqs))

    def policy_documents(self) -> list[str]:
        return self._decoded(list[str], self._sql.POLICY_DOCUMENTS)

    def rule_hits(self, start: int) -> Counter[str]:
        return Counter(self._decoded(dict[str, int], self._sql.RULE_HITS, start=start))

    def _decoded(self, kind: type[T], query: str, /, **parameters: object) -> T:
        parameters["first"] = self.first
        return json.decode(self._connection.execute(query, parameters).fetchone()[0], type=kind)


@contextmanager
def read_outbox(state: Location) -> Iterator[Outbox]:
    """One read transaction, on a connection of its own. It never makes the host wait."""
    try:
        with closing(driver(state).connect(state, read_only=True)) as connection:
            driver(state).begin_reading(connection)
            yield Outbox(connection, state)
    except StateError as error:
        raise SetupError(
            "state_unreadable",
            f"cannot read {quoted(state, 400)}: {error}",
            advice(error, "if it is damaged, use `broker restore`"),
        ) from error
