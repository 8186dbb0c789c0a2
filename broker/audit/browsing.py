"""Small, quick look-ups for pages. Everything here blocks.

`open_record` copies the whole outbox into DuckDB, which takes too long for a page. So the outbox is asked
first, where it lies, and says where it starts; all before that is in the archive, whatever moves meanwhile.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Connection

from broker.audit import database, reading
from broker.config.state import state_of
from broker.domain.browsing import Filter, Line
from broker.domain.errors import Failure
from broker.domain.receipts import Receipt
from broker.state.outbox import Outbox, read_outbox
from broker.workspace import Workspace

__all__ = ["Archived", "Filter", "Line", "Outbox", "Timeline", "archived", "read_outbox", "timeline"]

# What a page's query has used goes back to the system at once, so that an idle host stays small.
_FRUGAL = """SET memory_limit = '96MiB'; SET allocator_flush_threshold = '1MiB';
    SET allocator_bulk_deallocation_flush_threshold = '1MiB'"""
_FIRST_WINDOW = 2 * database.ROW_GROUP_SIZE
_ARCHIVE_LINE = """seq, strftime(recorded_at, '%Y-%m-%dT%H:%M:%S.%gZ'), kind, client_id, operation_id,
    tool, decision, coalesce(rules, []), status, error_code, event, actor, grant_id, coalesce(shadow, []),
    remnant[12:75]"""
_ARCHIVE_TESTS = {
    "rule": "(list_contains(rules, $rule) OR list_contains(shadow, $rule))",
    "since": "recorded_at >= $since::TIMESTAMP",
    "until": "recorded_at < $until::TIMESTAMP",
    "refused": """($refused <> ''
        AND (status = 'denied' OR error_code = 'withheld' OR event IN ('refused', 'reason_withheld')))""",
    **{name: f"starts_with({name}, ${name})" for name in ("client_id", "grant_id", "operation_id")},
}


def _matching(wanted: Filter) -> str:
    tests = [_ARCHIVE_TESTS.get(name, f"{name} = ${name}") for name in wanted.given]
    return "FROM receipts WHERE " + " AND ".join(["seq >= $start AND seq < $before", *tests])


class Archived:
    """The questions that the outbox answers, put to the archive."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def lines(self, wanted: Filter, before: int, limit: int) -> list[Line]:
        """Looks back in growing windows, since most pages are filled by the first."""
        query = f"SELECT seq {_matching(wanted)} ORDER BY seq DESC LIMIT $most"
        seqs: list[int] = []
        window = _FIRST_WINDOW
        while before > 0 and len(seqs) < limit:
            bounds = {"start": before - window, "before": before, "most": limit - len(seqs)}
            seqs += [seq for (seq,) in self._connection.execute(query, bounds | wanted.given).fetchall()]
            before, window = before - window, window * 16
        return msgspec.convert(self._rows(_ARCHIVE_LINE, seqs), list[Line])

    def count(self, wanted: Filter, before: int) -> int:
        parameters = {"start": 0, "before": before} | wanted.given
        return int(
            self._connection.execute(f"SELECT count(*) {_matching(wanted)}", parameters).fetchall()[0][0]
        )

    def calls_by_hour(self, since: str, before: int) -> list[tuple[str, int, int]]:
        query = """
            SELECT strftime(hour, '%Y-%m-%dT%H'), denied, calls FROM (
                SELECT date_trunc('hour', recorded_at) AS hour, status = 'denied' AS denied, count(*) AS calls
                FROM receipts WHERE recorded_at >= $1::TIMESTAMP AND seq < $2 AND kind IN ('call', 'approval')
                    AND (status = 'denied' OR decision = 'allow')
                GROUP BY ALL
            )
        """
        return self._connection.execute(query, (since, before)).fetchall()

    def receipts(self, seqs: list[int]) -> list[Receipt]:
        rows = self._rows(database.line_column(self._connection), seqs)
        with suppress(msgspec.DecodeError, TypeError):
            if len(rows) == len(seqs):
                return [msgspec.json.decode(line, type=Receipt) for (line,) in rows]
        raise Failure("archive_damaged", "a receipt is missing or unreadable", "run `broker audit verify`")

    def _rows(self, columns: str, seqs: list[int]) -> list[tuple[Any, ...]]:
        if not seqs:
            return []
        listed = ", ".join(f"{seq:d}" for seq in seqs)
        query = f"SELECT {columns} FROM receipts WHERE seq IN ({listed}) ORDER BY seq DESC"
        return self._connection.execute(query).fetchall()

    def policy_document(self, digest: str) -> str:
        return reading.policy_document(self._connection, digest)

    def rule_hits(self, start: int, stop: int) -> Counter[str]:
        """An approval's receipt names the rule again, and is no new hit."""
        query = """
            SELECT rule, count(*) FROM (
                SELECT unnest(rules) AS rule FROM receipts WHERE seq >= $1 AND seq < $2 AND kind <> 'approval'
                UNION ALL SELECT unnest(shadow) FROM receipts WHERE seq >= $1 AND seq < $2
            ) GROUP BY rule
        """
        return Counter(dict(self._connection.execute(query, (start, stop)).fetchall()))


@contextmanager
def archived(path: Path) -> Iterator[Archived]:
    """Raises ArchiveBusy at once while another program holds the file for writing."""
    with database.open_archive(path, threads=1) as connection:
        try:
            connection.execute(_FRUGAL)
            yield Archived(connection)
        except duckdb.Error as error:
            raise database.explain(path, error) from error


class Timeline(NamedTuple):
    receipts: list[Receipt]
    policy_documents: dict[str, str]
    """By digest: the rules that decided them."""


def timeline(workspace: Workspace, seq: int, limit: int) -> Timeline:
    """Receipt `seq` and the others of its operation, in order. It opens the archive only once."""
    with read_outbox(state_of(workspace)) as outbox, archived(workspace.archive) as archive:

        def read(seqs: list[int]) -> list[Receipt]:
            return outbox.receipts(seqs) + archive.receipts([each for each in seqs if each < outbox.first])

        (own,) = receipts = read([seq])
        if own.operation_id is not None:
            wanted = Filter(operation_id=own.operation_id)
            lines = outbox.lines(wanted, outbox.size, limit) + archive.lines(wanted, outbox.first, limit)
            # Anyone may use a UUID that someone else has, so an operation is known by its sender too.
            sender = own.client_id, own.detail.by if own.detail and own.kind == "owner" else None
            receipts += read([line.seq for line in lines if line.sender == sender and line.seq != seq])
        recent = {sha256(document.encode()).hexdigest(): document for document in outbox.policy_documents()}
        digests = {receipt.policy_digest for receipt in receipts if receipt.policy_digest and receipt.facts}
        documents = {digest: recent.get(digest) or archive.policy_document(digest) for digest in digests}
    return Timeline(sorted(receipts, key=lambda receipt: receipt.seq), documents)
