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
        for rest in (
            "WHERE updated_at >= ?",
            "INDEXED BY sessions_by_holder WHERE holder IS NOT NULL AND updated_at < ?",
        ):
            for (data,) in self._execute(
                f"SELECT data FROM sessions {rest} ORDER BY updated_at DESC", (since,)
            ):
                yield _session(data)

    def held(self, client_id: str, spell: str | None) -> list[Session]:
        rows = self._execute("SELECT data FROM sessions WHERE holder = ? AND spell = ?", (client_id, spell))
        return [_session(data) for (data,) in rows]

    def only_one_held(self, client_id: str, spell: str | None, user: User | None) -> Session | None:
        query = "SELECT data FROM sessions WHERE holder = ? AND spell = ? AND user = ? LIMIT 2"
        rows = self._execute(query, (client_id, spell, json.encode(user).decode())).fetchall()
        return _session(rows[0][0]) if len(rows) == 1 else None

    def holders(self) -> list[tuple[str, str, str]]:
        """Each client and spell that holds sessions, and when its presence lapses with no new heartbeat."""
        return self._execute(
            "SELECT holder, spell, (SELECT max(lapses_at) FROM presence WHERE client_id = holder)"
            " FROM sessions WHERE holder IS NOT NULL GROUP BY holder, spell"
        ).fetchall()

    def append(self, session: Session, event: Event) -> Session:
        session = session.after(event)
        if event.sets_holder:
            self._execute(
                "UPDATE session_events INDEXED BY session_events_by_age SET kept_from = ?"
                " WHERE kept_from IS NULL AND session_id = ?",
                (event.at, session.session_id),
            )
        kept_from = None if event.kind == "claimed" else event.at
        self._execute(
            "INSERT INTO session_events VALUES (?, ?, ?, ?, ?)",
            (session.session_id, event.seq, event.message_seq, kept_from, json.encode(event)),
        )
        holder = session.holder.client_id if session.holder else None
        user = json.encode(session.user).decode()
        self._execute(
            "REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?)",
            (session.session_id, user, holder, session.spell, session.updated_at, json.encode(session)),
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
            "DELETE FROM session_events WHERE rowid IN (SELECT rowid FROM session_events"
            " WHERE kept_from < ? ORDER BY kept_from, session_id, seq LIMIT ?)",
            (before, limit),
        ).rowcount

    def reports(self, session_id: str, message_seq: int) -> list[Report]:
        query = "SELECT data FROM session_events WHERE session_id = ? AND message_seq = ? ORDER BY rowid"
        events = [_event(data) for (data,) in self._execute(query, (session_id, message_seq))]
        return [event.state for event in events if event.state]
