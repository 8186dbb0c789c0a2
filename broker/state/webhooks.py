"""The durable queue of one webhook."""

from collections.abc import Collection
from typing import NamedTuple
from uuid import uuid4

from broker.state.database import Database


class Message(NamedTuple):
    message_id: str
    body: bytes
    attempts: int
    due_at: str


class Backlog(NamedTuple):
    queued: int
    retrying: int
    given_up: int
    dropped: int
    last_error: str | None


def keep_only(database: Database, endpoints: Collection[str]) -> None:
    """Forgets the webhooks that are no longer configured."""
    for (endpoint,) in database.execute("SELECT endpoint FROM webhook_endpoints").fetchall():
        if endpoint not in endpoints:
            database.execute("DELETE FROM webhook_queue WHERE endpoint = ?", (endpoint,))
            database.execute("DELETE FROM webhook_endpoints WHERE endpoint = ?", (endpoint,))
    query = "INSERT INTO webhook_endpoints (endpoint) VALUES (?) ON CONFLICT DO NOTHING"
    for endpoint in endpoints:
        database.execute(query, (endpoint,))


class Queue:
    def __init__(self, database: Database, endpoint: str) -> None:
        self._execute = database.execute
        self.endpoint = endpoint

    def add(self, body: bytes, now: str, limit: int) -> None:
        """In a full queue the oldest message makes way, so a dead receiver never blocks a call."""
        values = (f"msg_{uuid4().hex}", self.endpoint, body, now)
        self._execute(
            "INSERT INTO webhook_queue (message_id, endpoint, body, attempts, due_at) VALUES (?, ?, ?, 0, ?)",
            values,
        )
        if self._count(queued=1) > limit:
            self._execute(
                "DELETE FROM webhook_queue WHERE position ="
                " (SELECT min(position) FROM webhook_queue WHERE endpoint = ?)",
                (self.endpoint,),
            )
            self._count(queued=-1, dropped=1)

    def first(self) -> Message | None:
        row = self._execute(
            "SELECT message_id, body, attempts, due_at FROM webhook_queue"
            " WHERE endpoint = ? AND due_at IS NOT NULL ORDER BY due_at, position LIMIT 1",
            (self.endpoint,),
        ).fetchone()
        return Message(*row) if row else None

    def delivered(self, message: Message) -> None:
        query = "DELETE FROM webhook_queue WHERE message_id = ?"
        self._count(queued=-self._execute(query, (message.message_id,)).rowcount)

    def failed(self, message: Message, error: str, due_at: str | None) -> None:
        query = "UPDATE webhook_queue SET attempts = attempts + 1, due_at = ? WHERE message_id = ?"
        self._execute(query, (due_at, message.message_id))
        self._execute(
            "UPDATE webhook_endpoints SET last_error = ? WHERE endpoint = ?", (error, self.endpoint)
        )

    def start_over(self, now: str | None) -> int:
        """Makes every message that has failed due at `now`, or with None discards them. Says how many."""
        failed = "endpoint = :endpoint AND attempts > 0"
        names = {"endpoint": self.endpoint, "now": now}
        if now is None:
            count = self._execute(f"DELETE FROM webhook_queue WHERE {failed}", names).rowcount
            self._count(queued=-count)
        else:
            query = f"UPDATE webhook_queue SET attempts = 0, due_at = :now WHERE {failed}"
            count = self._execute(query, names).rowcount
        query = "UPDATE webhook_endpoints SET dropped = 0, last_error = NULL WHERE endpoint = :endpoint"
        self._execute(query, names)
        return count

    def last_error(self) -> str | None:
        query = "SELECT last_error FROM webhook_endpoints WHERE endpoint = ?"
        error: str | None = self._execute(query, (self.endpoint,)).fetchone()[0]
        return error

    def backlog(self) -> Backlog:
        return Backlog(
            *self._execute(
                "SELECT count(due_at), count(due_at) FILTER (WHERE attempts > 0),"
                " count(message_id) - count(due_at), dropped, last_error"
                " FROM webhook_endpoints LEFT JOIN webhook_queue USING (endpoint) WHERE endpoint = ?"
                " GROUP BY webhook_endpoints.endpoint",
                (self.endpoint,),
            ).fetchone()
        )

    def _count(self, queued: int, dropped: int = 0) -> int:
        query = "UPDATE webhook_endpoints SET queued = queued + ?, dropped = dropped + ? WHERE endpoint = ?"
        self._execute(query, (queued, dropped, self.endpoint))
        query = "SELECT queued FROM webhook_endpoints WHERE endpoint = ?"
        return int(self._execute(query, (self.endpoint,)).fetchone()[0])
