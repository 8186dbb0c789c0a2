"""The one connection that may write a workspace's state in PostgreSQL.

It holds the workspace's advisory lock. Losing the connection is losing the lock, so a host that wakes from a
pause can write nothing. Each commit also leaves a new mark in the table `writer`. Whoever has the lock again
learns from that whether its last commit arrived, and whether the state is still the one that it has cached.
A dump that is loaded under an open connection shows in the same way, to the next commit or heartbeat.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from hashlib import sha256
from time import monotonic
from typing import Any

from broker.state.database import Database, StateError, Unanswered
from broker.state.location import Server
from broker.state.wire import Connection, Disconnected, Statement

log = logging.getLogger(__name__)

ANSWER_S = 3
_BEAT_S = 0.25
_STARTING_S = 60
_LOCK_WAIT = {"lock_timeout": "1s"}
"""The event loop must not wait long for a stranger's lock."""
_MARK = "SELECT max(mark) FROM writer"
_NEXT_MARK = "UPDATE writer SET mark = CASE WHEN mark = ? THEN ? END"
"""After any other mark, the null fails the transaction."""
_HOLDERS = """
FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND granted
AND datname = current_database() AND objsubid = 1 AND (classid::bigint << 32 | objid::bigint) = ?
"""
# No idle time-out runs while the server waits for the rest of a message, or for room to answer.
_END_STUCK_HOLDER = f"""
SELECT pg_terminate_backend(pid) {_HOLDERS} AND state = 'active' AND wait_event_type = 'Client'
AND state_change < now() - ? * interval '1 second'
"""


def session(server: Server, answer_s: float) -> Connection:
    settings = {
        "search_path": f'"{server.schema}"',
        "default_transaction_isolation": "read committed",
        # As in SQLite, a statement's plan must not depend on how small a table once was.
        "plan_cache_mode": "force_generic_plan",
        "enable_seqscan": "off",
        "jit": "off",
        "standard_conforming_strings": "on",
        "client_min_messages": "error",
    }
    return Connection(server.url, settings, answer_s)


def _lock_key(server: Server) -> int:
    return int.from_bytes(sha256(f"broker {server.schema}".encode()).digest()[:8]) >> 1


def is_held(connection: "Connection | Writer", server: Server) -> bool:
    connection.execute(_END_STUCK_HOLDER, (_lock_key(server), server.takeover_s))
    return connection.execute(f"SELECT 1 {_HOLDERS}", (_lock_key(server),)).fetchone() is not None


def try_lock(connection: Connection, server: Server) -> bool:
    if not connection.execute("SELECT pg_try_advisory_lock(?)", (_lock_key(server),)).fetchone()[0]:
        return False
    if connection.execute("SELECT current_setting('synchronous_commit')").fetchone()[0] in ("off", "local"):
        connection.configure({"synchronous_commit": "on"})
    return True


def _idle_limit(seconds: int) -> dict[str, object]:
    return dict.fromkeys(("idle_session_timeout", "idle_in_transaction_session_timeout"), f"{seconds}s")


class Writer:
    def __init__(self, server: Server, locked: Connection) -> None:
        self._server, self.connection = server, locked
        self._limit_s = 0
        self._wrote_up_to = 0
        self._mark, self._unanswered = secrets.token_hex(8), ""
        self._heard_at = monotonic()
        locked.configure(_LOCK_WAIT)
        locked.execute("UPDATE writer SET mark = ?", (self._mark,))

    @property
    def total_changes(self) -> int:
        return self.connection.total_changes

    @property
    def in_transaction(self) -> bool:
        return self.connection.in_transaction

    def execute(self, query: str, parameters: Any = (), /) -> Statement:
        connection = self.connection
        if query == "BEGIN":
            self._wrote_up_to = connection.total_changes
        if query != "COMMIT" or connection.total_changes == self._wrote_up_to:
            return connection.execute(query, parameters)
        mark = secrets.token_hex(8)
        connection.execute(_NEXT_MARK, (self._mark, mark))
        try:
            done = connection.execute(query)
        except Disconnected as error:
            self._unanswered = mark
            log.warning("a commit was not answered: %s", error.cause)
            raise Unanswered(*error.args) from error
        self._mark = mark
        return done

    def executemany(self, query: str, rows: Iterable[Any], /) -> None:
        self.connection.executemany(query, rows)

    def rollback(self) -> None:
        self.connection.rollback()

    def close(self) -> None:
        self.connection.close()

    def limit_silence(self, *, starting: bool = False) -> None:
        """From now on, the server takes the lock from a host that says nothing for too long."""
        self._limit_s = max(self._server.takeover_s, _STARTING_S * starting)
        with suppress(Disconnected):
            self.connection.configure(_idle_limit(self._limit_s))

    def confirm(self, database: Database) -> bool:
        """Whether the lock and the state were still ours a moment ago."""
        try:
            if monotonic() - self._heard_at >= _BEAT_S or not self.connection.is_open:
                if self.connection.execute(_MARK).fetchone()[0] != self._mark:
                    raise StateError("the state was replaced")
                self._heard_at = monotonic()
        except StateError as error:
            self.close()
            database.fail(error)
        return self.connection.is_open

    async def keep(self, database: Database) -> None:
        """Keeps the lock, or gets it back. Returns once the state is no longer as this host left it."""
        cause = None
        while True:
            await asyncio.sleep(_BEAT_S)
            if self.confirm(database):
                continue
            try:
                connection, mark = await asyncio.to_thread(self._reconnect)
            except StateError as error:
                if cause != (cause := getattr(error, "cause", str(error))):
                    log.warning("cannot reach the database: %s", cause)
                continue
            if mark not in (self._mark, self._unanswered):
                return
            if connection:
                self.connection, cause = connection, None
                committed, self._mark, self._unanswered = mark == self._unanswered, mark, ""
                database.resume(committed)

    def _reconnect(self) -> tuple[Connection | None, str]:
        """Once the lock is free, the former session has ended, and so has its transaction."""
        with ExitStack() as stack:
            connection = stack.enter_context(closing(session(self._server, ANSWER_S)))
            connection.configure(_idle_limit(self._limit_s) | _LOCK_WAIT)
            locked = not is_held(connection, self._server) and try_lock(connection, self._server)
            (mark,) = connection.execute(_MARK).fetchone()
            if not locked or mark not in (self._mark, self._unanswered):
                return None, mark
            connection.execute("UPDATE writer SET mark = mark")  # Waits until replicas have that mark.
            stack.pop_all()
            return connection, mark
