"""Every table of the state, over one connection."""

import hmac
from pathlib import Path

from msgspec import json

from broker.state.conversations import Sessions
from broker.state.database import Database, connect
from broker.state.grants import Grants, Seen
from broker.state.inbox import Holds, Inbox, StandingApprovals
from broker.state.journal import Journal, Settings
from broker.state.operations import Operations
from broker.state.parties import Clients, Credentials, People, Presences
from broker.state.records import Records

_TIMERS = (
    ("presence", "lapses_at"),
    ("operations", "finished_at"),
    ("sessions", "updated_at"),
    ("session_events", "kept_from"),
    ("webhook_queue", "due_at"),
)


class Store:
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.database = database = Database(connect(path, read_only=read_only))
        self.signals = database.signals
        self.settings = Settings(database)
        self.journal = Journal(database)
        self.clients = Clients(database)
        self.people = People(database)
        self.credentials = Credentials(database, self.people)
        self.presence = Presences(database)
        self.grants = Grants(database, self.clients)
        self.seen = Seen(database)
        self.operations = Operations(database)
        self.inbox = Inbox(database)
        self.holds = Holds(database)
        self.standing = StandingApprovals(database)
        self.records = Records(database)
        self.sessions = Sessions(database)
        self._digest_key = bytes.fromhex(self.settings.get("digest_key") or "")

    def keyed_digest(self, value: object) -> str:
        """Equal values can be matched, but not guessed, by whoever reads the record."""
        return hmac.digest(self._digest_key, json.encode(value, order="sorted"), "sha256").hex()

    def rewind(self, now: str) -> None:
        """Brings forward what waits for a time that a wrong clock had put far ahead."""
        for table, column in _TIMERS:
            self.database.execute(f"UPDATE {table} SET {column} = ? WHERE {column} > ?", (now, now))
        self.presence.forget()

    def close(self) -> None:
        self.database.close()
