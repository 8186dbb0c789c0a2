"""A connection to PostgreSQL that the state can use as it uses SQLite's.

It runs on the event loop, where each round trip stalls every call. So a transaction's writes wait here, and
go in one pipeline with its next read or its commit. A write's error shows only then, which changes nothing,
since any error fails the whole transaction. psycopg's cursors would wait for a frozen server for ever, so
this uses its layer over libpq.
"""

import itertools
import re
import select
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from broker.state.database import StateError

_CONNECT_S = 3
_MOST_PREPARED = 1000
_MOST_QUEUED_BYTES = 4 << 20
_PLACEHOLDER = re.compile(r"'[^']*'|::|(\?)|:(\w+)")
_READ = re.compile(r"\s*(SELECT|WITH|FETCH)\b")
_STRAY_AT = re.compile(r"\w+://([^@/]*@)?+[^?]*@")
"""libpq would take part of such a password for a host's name or a port, look that up, and quote it."""
_NOT_A_URL = (
    "`state.url` is not of the form postgresql://USER:PASSWORD@HOST/NAME, with any `@` or `/` in those"
    " written as %40 or %2F"
)
_OF_UNITS = ("SAVEPOINT unit", "RELEASE unit", "ROLLBACK TO unit")


class Disconnected(StateError):
    """The text goes to agents, so it names no address. `cause` is for the owner."""

    def __init__(self, cause: object = "the connection is closed") -> None:
        super().__init__("the database does not answer")
        self.cause = " ".join(str(cause).split())


# PostgreSQL's text cannot hold a NUL, and an agent's can. This escape keeps the order, and leaves JSON alone.
def _dump_text(text: str) -> bytes:
    return text.encode().replace(b"\1", b"\1\2").replace(b"\0", b"\1\1")


def _load_text(data: bytes) -> str:
    return data.replace(b"\1\1", b"\0").replace(b"\1\2", b"\1").decode()


def _load_integer(data: bytes) -> int:
    return int.from_bytes(data, signed=True)


_BOOL, _BYTEA, _NAME, _INT8, _INT4, _TEXT, _FLOAT8 = 16, 17, 19, 20, 23, 25, 701
_BYTES = (_BYTEA, bytes)
_DUMP: dict[type, tuple[int, Callable[[Any], bytes | None]]] = {
    str: (_TEXT, _dump_text),
    int: (_INT8, lambda number: number.to_bytes(8, signed=True)),
    bool: (_BOOL, int.to_bytes),
    float: (_FLOAT8, struct.Struct("!d").pack),
    type(None): (0, lambda _: None),
}
_LOAD: dict[int, Callable[[bytes], object]] = {
    _BOOL: any,
    _BYTEA: bytes,
    _INT4: _load_integer,
    _INT8: _load_integer,
    _NAME: _load_text,
    _TEXT: _load_text,
}


@lru_cache(_MOST_PREPARED)
def _translated(query: str) -> tuple[bytes, list[str], bool]:
    """The query with numbered parameters, the names that they had, and whether it reads."""
    names: list[str] = []

    def numbered(found: re.Match[str]) -> str:
        if not (found[1] or found[2]):
            return found[0]
        names.append(found[2])
        return f"${len(names)}"

    return _PLACEHOLDER.sub(numbered, query).encode(), names, bool(_READ.match(query))


class Statement:
    """One that has been queued, and then its answer."""

    __slots__ = ("_connection", "_rows", "answer", "query", "types", "values")

    def __init__(self, connection: "Connection", query: str, parameters: Iterable[Any]) -> None:
        self._connection, self.query = connection, query
        types, self.values = [], []
        for parameter in parameters:
            oid, dump = _DUMP.get(type(parameter), _BYTES)
            types.append(oid)
            self.values.append(dump(parameter))
        self.types = tuple(types)
        self.answer: Any = None
        self._rows: Iterator[Any] | None = None

    @property
    def rowcount(self) -> int:
        if self.answer is None:
            self._connection.send()
        return int(self.answer.command_tuples)

    def __iter__(self) -> Iterator[Any]:
        self._rows = self._rows or self._read()
        return self._rows

    def _read(self) -> Iterator[Any]:
        answer = self.answer
        columns = [(n, _LOAD[answer.ftype(n)]) for n in range(answer.nfields)]
        for row in range(answer.ntuples):
            yield tuple([None if (v := answer.get_value(row, n)) is None else load(v) for n, load in columns])

    def fetchone(self) -> Any:
        return next(iter(self), None) if self.answer.ntuples else None

    def fetchall(self) -> list[Any]:
        return list(self)


class Connection:
    def __init__(self, url: str, settings: Mapping[str, object], answer_s: float) -> None:
        """A server that is silent for `answer_s` loses the connection."""
        self.answer_s = answer_s
        self.total_changes = 0
        """Of statements, since their rows are not known until they are sent."""
        self.in_transaction = False
        self._queued: list[Statement] = []
        self._queued_bytes = 0
        self._names = itertools.count()
        self._prepared: dict[tuple[str, tuple[int, ...]], bytes] = {}
        if _STRAY_AT.match(url):
            raise StateError(_NOT_A_URL)
        try:
            options: dict[str, Any] = {"connect_timeout": _CONNECT_S, "application_name": "broker"}
            options |= conninfo_to_dict(url)
        except psycopg.Error:  # Its text may quote the password.
            raise StateError(_NOT_A_URL) from None
        # A replica would grant the lock too.
        options |= {"target_session_attrs": "read-write", "client_encoding": "UTF8"}
        try:
            self._owner = psycopg.connect(**options)
        except psycopg.Error as error:
            raise Disconnected(error) from None
        self._link = self._owner.pgconn
        self._link.enter_pipeline_mode()
        self.configure(settings)

    def configure(self, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            self._queued.append(Statement(self, "SELECT set_config(?, ?, false)", (name, str(value))))
        self.send()

    @property
    def is_open(self) -> bool:
        return not self._owner.closed

    def execute(self, query: str, parameters: Any = (), /) -> Statement:
        if self._owner.closed:
            raise Disconnected
        _, names, reads = _translated(query)
        if isinstance(parameters, dict):
            parameters = [parameters[name] for name in names]
        self._queued.append(statement := Statement(self, query, parameters))
        if query in ("BEGIN", "COMMIT", "ROLLBACK"):
            self.in_transaction = query == "BEGIN"
        elif not reads and query not in _OF_UNITS:
            self.total_changes += 1
            self._queued_bytes += sum(map(len, filter(None, statement.values))) + len(query)
        if reads or not self.in_transaction or self._queued_bytes > _MOST_QUEUED_BYTES:
            self.send()
        return statement

    def executemany(self, query: str, rows: Iterable[Any], /) -> None:
        for row in rows:
            self.execute(query, row)

    def rollback(self) -> None:
        self._queued = []
        self.execute("ROLLBACK")

    def close(self) -> None:
        self.in_transaction = False
        self._owner.close()

    def send(self) -> None:
        """One round trip for all that is queued."""
        queued, self._queued, self._queued_bytes = self._queued, [], 0
        try:
            self._exchange(queued)
        except (psycopg.Error, TimeoutError) as error:
            self.close()
            raise Disconnected(error) from None
        except StateError:
            self.in_transaction = False  # The server refuses all else until `rollback`.
            raise

    def _exchange(self, queued: list[Statement]) -> None:
        link, new = self._link, {}
        asked: list[Statement | None] = []
        for statement in queued:
            key = statement.query, statement.types
            if (name := self._prepared.get(key)) is None:
                name = b"%d" % next(self._names) if len(self._prepared) < _MOST_PREPARED else b""
                link.send_prepare(name, _translated(statement.query)[0], statement.types)
                asked.append(None)
                if name:
                    self._prepared[key] = new[key] = name
            link.send_query_prepared(name, statement.values, [1] * len(statement.values), 1)
            asked.append(statement)
        link.pipeline_sync()
        while link.flush():
            self._wait(select.POLLIN | select.POLLOUT)
        failure = None
        for waiting in asked:
            answer = self._answer()
            if answer.status == pq.ExecStatus.FATAL_ERROR:
                # The message's detail would quote the row.
                failure = failure or answer.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or b"it failed"
            elif waiting:
                waiting.answer = answer
        if self._answer().status != pq.ExecStatus.PIPELINE_SYNC:
            raise psycopg.OperationalError("the connection has ended")
        if failure:
            for key in new:
                del self._prepared[key]
            raise StateError(failure.decode(errors="replace"))

    def _answer(self) -> Any:
        for _ in range(2):  # None stands between one statement's answer and the next.
            while self._link.is_busy():
                self._wait(select.POLLIN)
            if (answer := self._link.get_result()) is not None:
                return answer
        raise psycopg.OperationalError("the connection has ended")

    def _wait(self, events: int) -> None:
        poll = select.poll()
        poll.register(self._link.socket, events)
        # Asked twice, since it may be this process that was paused.
        if not (poll.poll(self.answer_s * 1000) or poll.poll(0)):
            raise TimeoutError(f"it was silent for {self.answer_s:g} s")
        self._link.consume_input()
