"""Conversation sessions and their events."""

from collections.abc import Iterator

from msgspec import json

from broker.domain.conversation import Event, Report, Session
from broker.domain.grants import User
from broker.state.database import Database

_session = json.Decoder(Session).decode
_event = json.Decoder(Event).decode


class Sessions:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def get(self, session_id: str) -> Session | None:
        row = self._execute("SELECT data FROM sessions WHERE session_id = ?", (session_id,)).fetchone()
        return _session(row[0]) if row else None

    def newest(self, since: str) -> Iterator[Session]:
        """Those with an event since then, and after them the older ones that are still held."""
        for condition in ("updated_at >= ?", "holder IS NOT NULL AND updated_at < ?"):
            query = f"SELECT data FROM sessions WHERE {condition} ORDER BY updated_at DESC"
            for (data,) in self._execute(query, (since,)):
                yield _session(data)

    def held(self, client_id: str, presence_id: str | None) -> list[Session]:
        rows = self._execute(
            "SELECT data FROM sessions WHERE holder = ? AND presence_id = ?", (client_id, presence_id)
        )
        return [_session(data) for (data,) in rows]

    def only_one_held(self, client_id: str, presence_id: str | None, user: User | None) -> Session | None:
        query = "SELECT data FROM sessions WHERE holder = ? AND presence_id = ? AND user_key = ? LIMIT 2"
        rows = self._execute(query, (client_id, presence_id, json.encode(user).decode())).fetchall()
        return _session(rows[0][0]) if len(rows) == 1 else None

    def holders(self) -> list[tuple[str, str, str]]:
        """Each client and presence that holds sessions, and when that lapses with no new heartbeat."""
        return self._execute(
            "SELECT holder, presence_id, (SELECT max(lapses_at) FROM presence WHERE client_id = holder)"
            " FROM sessions WHERE holder IS NOT NULL GROUP BY holder, presence_id"
        ).fetchall()

    def append(self, session: Session, event: Event) -> Session:
        session = session.after(event)
        if event.sets_holder:
            self._execute(
                "UPDATE session_events SET kept_from = ? WHERE kept_from IS NULL AND session_id = ?",
                (event.at, session.session_id),
            )
        kept_from = None if event.kind == "claimed" else event.at
        self._execute(
            "INSERT INTO session_events (session_id, seq, message_seq, kept_from, data)"
            " VALUES (?, ?, ?, ?, ?)",
            (session.session_id, event.seq, event.message_seq, kept_from, json.encode(event)),
        )
        holder = session.holder.client_id if session.holder else None
        user = json.encode(session.user).decode()
        self._execute(
            "INSERT INTO sessions (session_id, user_key, holder, presence_id, updated_at, data)"
            " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (session_id) DO UPDATE"
            " SET user_key = excluded.user_key, holder = excluded.holder, presence_id = excluded.presence_id,"
            " updated_at = excluded.updated_at, data = excluded.data",
            (session.session_id, user, holder, session.presence_id, session.updated_at, json.encode(session)),
        )
        return session

    def events(self, session_id: str, after: int, limit: int) -> list[Event]:
        query = "SELECT data FROM session_events WHERE session_id = ? AND seq > ? ORDER BY seq LIMIT ?"
        return [_event(data) for (data,) in self._execute(query, (session_id, after, limit))]

    def page_before(self, session_id: str, seq: int, limit: int) -> int | None:
        """The `after` that reads the last events before `seq`, if any are kept."""
        query = "SELECT seq FROM session_events WHERE session_id = ? AND seq < ? ORDER BY seq DESC LIMIT ?"
        seqs: list[tuple[int]] = self._execute(query, (session_id, seq, limit)).fetchall()
        return seqs[-1][0] - 1 if seqs else None

    def drop_events(self, before: str, limit: int) -> int:
        """In order, so that a claim never outlives the event that ended it."""
        return self._execute(
            "DELETE FROM session_events WHERE (session_id, seq) IN (SELECT session_id, seq"
            " FROM session_events WHERE kept_from < ? ORDER BY kept_from, session_id, seq LIMIT ?)",
            (before, limit),
        ).rowcount

    def reports(self, session_id: str, message_seq: int) -> list[Report]:
        query = "SELECT data FROM session_events WHERE session_id = ? AND message_seq = ? ORDER BY seq"
        events = [_event(data) for (data,) in self._execute(query, (session_id, message_seq))]
        return [event.state for event in events if event.state]
