"""Small, quick look-ups for pages. Everything here blocks.

`open_record` copies the whole outbox into DuckDB, which takes too long for a page. So the outbox is asked
first, where it lies, and says where it starts; all before that is in the archive, whatever moves meanwhile.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Connection
from msgspec import Struct

from broker.audit import database, reading
from broker.domain.receipts import Receipt
from broker.domain.requests import ReceiptLine
from broker.state.database import connect
from broker.workspace import Workspace

# What a page's query has used goes back to the system at once, so that an idle host stays small.
_FRUGAL = """SET memory_limit = '96MiB'; SET allocator_flush_threshold = '1MiB';
    SET allocator_bulk_deallocation_flush_threshold = '1MiB'"""
_FIRST_WINDOW = 2 * database.ROW_GROUP_SIZE


class Filter(Struct, frozen=True, kw_only=True):
    """What is left empty matches everything."""

    kind: str = ""
    client_id: str = ""
    grant_id: str = ""
    operation_id: str = ""
    tool: str = ""
    decision: str = ""
    status: str = ""
    rule: str = ""
    day: str = ""
    """YYYY-MM-DD, in UTC."""

    @property
    def given(self) -> dict[str, str]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value}


class Line(ReceiptLine, frozen=True, array_like=True):
    event: str | None
    actor: str | None

    @property
    def sender(self) -> tuple[str | None, str | None]:
        return self.client_id, self.actor if self.kind == "owner" else None


_OUTBOX_LINE = """json_extract(json_insert(body, '$.rules', json_array()), '$.seq', '$.recorded_at', '$.kind',
    '$.client_id', '$.operation_id', '$.tool', '$.decision', '$.rules', '$.status',
    '$.detail.event', '$.detail.by')"""
_ARCHIVE_LINE = """seq, strftime(recorded_at, '%Y-%m-%dT%H:%M:%S.%gZ'), kind, client_id, operation_id,
    tool, decision, coalesce(rules, []), status, event, actor"""
_OUTBOX_TESTS = {
    "rule": """EXISTS (SELECT 1 FROM json_each(body, '$.rules') WHERE value = :rule
        UNION ALL SELECT 1 FROM json_each(body, '$.shadow') WHERE value = :rule)""",
    "day": "substr(json_extract(body, '$.recorded_at'), 1, 10) = :day",
}
_ARCHIVE_TESTS = {
    "rule": "(list_contains(rules, $rule) OR list_contains(shadow, $rule))",
    "day": "recorded_at >= $day::DATE AND recorded_at < $day::DATE + 1",
}


class Waiting:
    """The receipts from `first` up to `size`, which wait in the outbox.

    Each answer is one row: beside a busy event loop, a thread waits for the GIL once for every row.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.size: int = self._one("SELECT size FROM tree")
        self.first: int = self._one("SELECT coalesce(min(seq), :size) FROM outbox", size=self.size)

    def _one(self, query: str, **parameters: object) -> Any:
        return self._connection.execute(query, parameters).fetchone()[0]

    def lines(self, wanted: Filter, before: int, limit: int) -> list[Line]:
        """The newest first."""
        tests = [_OUTBOX_TESTS.get(n, f"json_extract(body, '$.{n}') = :{n}") for n in wanted.given]
        query = f"""
            SELECT json_group_array({_OUTBOX_LINE}) FROM (
                SELECT body FROM outbox WHERE {" AND ".join(["seq < :before", *tests])}
                ORDER BY seq DESC LIMIT :most
            )
        """
        found = self._one(query, before=before, most=limit, **wanted.given)
        return sorted(msgspec.json.decode(found, type=list[Line]), key=lambda line: -line.seq)

    def receipts(self, seqs: list[int]) -> list[Receipt]:
        query = """SELECT '[' || coalesce(group_concat(body), '') || ']' FROM outbox
            WHERE seq IN (SELECT value FROM json_each(:seqs))"""
        return msgspec.json.decode(self._one(query, seqs=str(seqs)), type=list[Receipt])

    def policy_documents(self) -> list[str]:
        query = "SELECT json_group_array(DISTINCT content) FROM attachments WHERE kind = 'policy_set'"
        return msgspec.json.decode(self._one(query), type=list[str])

    def rule_hits(self, start: int) -> Counter[str]:
        query = """
            SELECT json_group_object(rule, hits) FROM (SELECT value AS rule, count(*) AS hits FROM (
                SELECT value FROM outbox, json_each(body, '$.rules')
                WHERE seq >= :start AND json_extract(body, '$.kind') <> 'approval'
                UNION ALL SELECT value FROM outbox, json_each(body, '$.shadow') WHERE seq >= :start
            ) GROUP BY value)
        """
        return Counter(msgspec.json.decode(self._one(query, start=start), type=dict[str, int]))


@contextmanager
def waiting(state: Path) -> Iterator[Waiting]:
    with closing(connect(state, read_only=True)) as connection:
        connection.execute("BEGIN")
        yield Waiting(connection)


class Archived:
    """The same questions, put to the archive."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def lines(self, wanted: Filter, before: int, limit: int) -> list[Line]:
        """Looks back in growing windows, since most pages are filled by the first."""
        tests = [_ARCHIVE_TESTS.get(name, f"{name} = ${name}") for name in wanted.given]
        where = " AND ".join(["seq >= $start AND seq < $before", *tests])
        query = f"SELECT seq FROM receipts WHERE {where} ORDER BY seq DESC LIMIT $most"
        seqs: list[int] = []
        window = _FIRST_WINDOW
        while before > 0 and len(seqs) < limit:
            bounds = {"start": before - window, "before": before, "most": limit - len(seqs)}
            seqs += [seq for (seq,) in self._connection.execute(query, bounds | wanted.given).fetchall()]
            before, window = before - window, window * 16
        return msgspec.convert(self._rows(_ARCHIVE_LINE, seqs), list[Line])

    def receipts(self, seqs: list[int]) -> list[Receipt]:
        return [msgspec.json.decode(body, type=Receipt) for (body,) in self._rows("body", seqs)]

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
    with waiting(workspace.state) as outbox, archived(workspace.archive) as archive:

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
