"""The state's part of an erasure: finding what it holds of someone, and blanking that."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from broker.domain.operations import Problem
from broker.state.database import placeholders
from broker.state.location import Location, driver
from broker.state.operations import Key, OperationRow
from broker.state.store import Store

_UNFINISHED = "erasing"
_OPERATIONS_AT_ONCE = 200
_ERASED = Problem(
    code="erased",
    message="the owner has erased this operation's arguments and result",
    hint="the status is true, and this request UUID will never run again",
)
_CLEARED = (
    *("outbox", "attachments", "operations", "inbox", "standing_approvals"),
    *("sessions", "session_events", "records", "webhook_queue"),
)
_ONLY_NUMBERS = (
    "tree",
    "host_files",
    "usage",
    "aliases",
    "holds",
    "handles",
    "tally_totals",
    "tally_charges",
    "tally_claims",
)

Holds = Callable[[bytes], object]
Rows = list[tuple[Any, ...]]


class Traces(Struct, kw_only=True):
    """Rows by their keys. Of these, only an operation has receipts."""

    operations: list[Key] = []
    sessions: Rows = []
    events: Rows = []
    webhook_messages: Rows = []
    standing_approvals: Rows = []
    revisions: Rows = []


class Unfinished(Struct, frozen=True):
    """What is left to do of the erasures up to receipt `seq`. The files are compacted after all else."""

    seq: int
    operations: tuple[tuple[int, int], ...] = ()
    """Ranges of positions."""
    names: bool = False
    """Whether an experiment lost its name, which its jobs in the evidence then hold."""


def plain_words(text: str) -> list[str]:
    """Parts that are spelled alike in every form of the text."""
    return re.findall("[A-Za-z0-9]+", unicodedata.normalize("NFC", text))[:8]


class Search:
    """It blocks, on a connection of its own, and never makes the host wait."""

    def __init__(self, state: Location) -> None:
        self._sql = driver(state)
        self._connection = self._sql.connect(state, read_only=True)

    def close(self) -> None:
        self._connection.close()

    def _rows(self, table: str, keys: str, columns: str, holds: Holds, texts: Iterable[str]) -> Rows:
        """The database passes over the rows that lack the plain words of every one of `texts`."""
        words = list(map(plain_words, texts))
        query, parameters = self._sql.candidates(table, keys, columns.split(", "), words)
        return [tuple(key) for *key, text in self._connection.execute(query, parameters) if holds(text)]

    def holding(self, holds: Holds, texts: list[str]) -> Traces:
        def rows(table: str, keys: str, columns: str = "data") -> Rows:
            return self._rows(table, keys, columns, holds, texts)

        standing = "(SELECT *, 'user:' || user_key AS data FROM standing_approvals)"
        revisions = self._connection.execute("SELECT record_id, data FROM records WHERE kind = 'revision'")
        return Traces(
            operations=[(c, o) for c, o in rows("operations", "client_id, operation_id", "data, result")],
            sessions=rows("sessions", "session_id"),
            events=rows("session_events", "session_id, seq"),
            webhook_messages=rows("webhook_queue", "message_id", "body"),
            standing_approvals=rows(standing, "user_key"),
            revisions=[
                (key,) for key, data in revisions if holds(json.decode(data)["body"]["name"].encode())
            ],
        )

    def older_than(self, instant: str) -> Traces:
        def rows(query: str) -> Rows:
            return list(self._connection.execute(query, {"instant": instant}))

        messages = self._connection.execute("SELECT message_id, body FROM webhook_queue")
        return Traces(
            sessions=rows("SELECT session_id FROM sessions WHERE updated_at < :instant AND holder IS NULL"),
            events=rows("SELECT session_id, seq FROM session_events WHERE kept_from < :instant"),
            webhook_messages=[(key,) for key, body in messages if json.decode(body)["timestamp"] < instant],
            standing_approvals=rows(
                "SELECT user_key FROM standing_approvals JOIN grants USING (grant_id)"
                " GROUP BY user_key HAVING max(expires_at) < :instant"
            ),
        )

    def stays_in(self, holds: Holds, texts: list[str]) -> list[str]:
        """The tables that hold the text, and that no erasure touches."""
        places = {
            f"the state's {table}": (table, columns)
            for table, columns in self._connection.execute(self._sql.COLUMNS).fetchall()
            if table not in (*_CLEARED, *_ONLY_NUMBERS)
        }
        places["the keys of people's requests"] = ("(SELECT DISTINCT client_id FROM operations)", "client_id")
        return [
            name for name, (rows, columns) in places.items() if self._rows(rows, "1", columns, holds, texts)
        ]

    def positions(self, batches: Iterable[str]) -> tuple[tuple[int, int], ...]:
        """As ranges, of the operations in these JSON arrays of keys."""
        spans: list[tuple[int, int]] = []
        for keys in batches:
            (found,) = self._connection.execute(self._sql.POSITIONS, {"keys": keys}).fetchone()
            for position in sorted(json.decode(found)):
                start = spans.pop()[0] if spans and spans[-1][1] == position else position
                spans.append((start, position + 1))
        return tuple(spans)


def searching(state: Location) -> closing[Search]:
    return closing(Search(state))


def unfinished(store: Store) -> Unfinished | None:
    text = store.settings.get(_UNFINISHED)
    return json.decode(text, type=Unfinished) if text else None


def set_unfinished(store: Store, left: Unfinished | None) -> None:
    store.settings.set(_UNFINISHED, json.encode(left).decode() if left else "")


def erase(store: Store, traces: Traces, left: Unfinished) -> None:
    """In the unit of the `erased` receipt. Operations can be too many for one, so they follow from `left`."""
    each = store.database.execute_many
    each("DELETE FROM session_events WHERE session_id = ? AND seq = ?", traces.events)
    each("DELETE FROM session_events WHERE session_id = ?", traces.sessions)
    each("DELETE FROM sessions WHERE session_id = ?", traces.sessions)
    each("DELETE FROM standing_approvals WHERE user_key = ?", traces.standing_approvals)
    each(
        "UPDATE webhook_endpoints SET queued = queued - 1"
        " WHERE endpoint = (SELECT endpoint FROM webhook_queue WHERE message_id = ?)",
        traces.webhook_messages,
    )
    each("DELETE FROM webhook_queue WHERE message_id = ?", traces.webhook_messages)
    for (record_id,) in traces.revisions:
        store.records.drop_name(record_id)
    earlier = unfinished(store) or Unfinished(0)
    names = earlier.names or bool(traces.revisions)
    set_unfinished(store, Unfinished(left.seq, earlier.operations + left.operations, names))


def experiment_names(store: Store) -> set[str]:
    revisions = store.database.execute("SELECT data FROM records WHERE kind = 'revision'")
    return {json.decode(data)["body"]["name"] for (data,) in revisions}


def batches(left: Unfinished) -> Iterator[list[int]]:
    positions = (position for span in left.operations for position in range(*span))
    while batch := list(islice(positions, _OPERATIONS_AT_ONCE)):
        yield batch


def blank_operations(store: Store, positions: list[int]) -> None:
    """A row stays, so that its UUID is never run again. Doing this twice changes nothing."""
    execute = store.database.execute
    query = f"SELECT position, data FROM operations WHERE position IN ({placeholders(positions)})"
    for position, data in execute(query, positions).fetchall():
        if (row := json.decode(data, type=OperationRow)).erased:
            continue
        blank = replace(
            row,
            erased=True,
            fingerprint=store.keyed_digest(row.fingerprint),
            error=_ERASED,
            user=None,
            resources=(),
            discloses=False,
            has_result=False,
            has_reason=False,
        )
        execute(
            "UPDATE operations SET data = ?, result = NULL WHERE position = ?", (json.encode(blank), position)
        )
        execute("DELETE FROM settled_items WHERE client_id = ? AND operation_id = ?", row.key)
        if row.status == "denied":
            execute(
                "DELETE FROM holds WHERE grant_id = ? AND operation_id = ?", (row.grant_id, row.operation_id)
            )
        execute(
            "UPDATE aliases SET fingerprint = ? WHERE client_id = ? AND operation_id = ?",
            (blank.fingerprint, *row.key),
        )
