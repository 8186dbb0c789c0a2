"""Every table of the state, over one connection."""

import hmac
import re
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

from msgspec import json

from broker.state import sqlite
from broker.state.conversations import Sessions
from broker.state.database import Database, StateError
from broker.state.grants import Grants, Seen
from broker.state.high_water import HighWater, check_not_rewound
from broker.state.inbox import Holds, Inbox, SettledItems, StandingApprovals
from broker.state.journal import Journal, Settings, damaged
from broker.state.operations import OperationRow, Operations
from broker.state.parties import Clients, Credentials, People, Presences
from broker.state.passes import Passes
from broker.state.records import Records
from broker.state.rules import Proposals, RuleSets
from broker.state.tallies import Tallies
from broker.state.teams import Identities, TakenGrants
from broker.state.upstream_tokens import UpstreamTokens
from broker.workspace import Workspace

_TIMERS = (
    ("presence", "lapses_at"),
    ("operations", "finished_at"),
    ("sessions", "updated_at"),
    ("session_events", "kept_from"),
    ("webhook_queue", "due_at"),
    ("identities", "confirmed_at"),
    ("taken_grants", "taken_at"),
)


class Store:
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        """Whoever writes goes through `opening` first."""
        self._path, self._high_water = path, HighWater(Workspace(path.parent).high_water)
        self._connection = sqlite.connect_as_migrated(path) if read_only else sqlite.connect(path)
        self.database = database = Database(self._connection, self._high_water)
        self.signals = database.signals
        self.settings = Settings(database)
        self.journal = Journal(database)
        self.clients = Clients(database)
        self.people = People(database)
        self.passes = Passes(database)
        self.credentials = Credentials(database, self.people, self.passes)
        self.identities = Identities(database)
        self.taken_grants = TakenGrants(database)
        self.presence = Presences(database)
        self.grants = Grants(database, self.clients)
        self.seen = Seen(database)
        self.operations = Operations(database)
        self.inbox = Inbox(database)
        self.settled = SettledItems(database)
        self.holds = Holds(database)
        self.standing = StandingApprovals(database)
        self.records = Records(database)
        self.sessions = Sessions(database)
        self.upstream_tokens = UpstreamTokens(database)
        self.rule_sets = RuleSets(self.settings)
        self.proposals = Proposals(database)
        self.tallies = Tallies(database, self.keyed_digest)

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Checks and migrates the state. If the block, with the caller's checks, raises, nothing changes."""
        self.check()
        with sqlite.migrating(self._connection, self._path):
            yield

    def check(self) -> None:
        """Raises unless the state can be gone on from. It reads only what every format has."""
        recorded = self._high_water.read()  # First, since a running host may commit meanwhile.
        try:
            check_not_rewound(self.journal.tree()[0], recorded)
            _ = self._digest_key
        except StateError as error:
            raise damaged(error) from error

    @cached_property
    def _digest_key(self) -> bytes:
        key = self.settings.get("digest_key")
        if not (isinstance(key, str) and re.fullmatch("[0-9a-f]{64}", key)):
            raise damaged(f"its setting `digest_key` is {'missing' if key is None else 'not a key'}")
        return bytes.fromhex(key)

    def result_salt(self, client_id: str, operation_id: str) -> str:
        """It opens one result's digest and no other. The message is not JSON, so no `keyed_digest` is it."""
        return hmac.digest(self._digest_key, f"result {client_id} {operation_id}".encode(), "sha256").hex()

    def keyed_digest(self, value: object) -> str:
        """Equal values can be matched, but not guessed, by whoever reads the record."""
        return hmac.digest(self._digest_key, json.encode(value, order="sorted"), "sha256").hex()

    def is_repeat(self, row: OperationRow, stored: str, sent: str) -> bool:
        """Whether a request with the fingerprint `sent` is the one that `row` answered."""
        return stored == (self.keyed_digest(sent) if row.erased else sent)

    def rewind(self, now: str) -> None:
        """Brings forward what waits for a time that a wrong clock had put far ahead."""
        for table, column in _TIMERS:
            self.database.execute(f"UPDATE {table} SET {column} = ? WHERE {column} > ?", (now, now))
        self.presence.forget()
        self.passes.end_all()

    def close(self) -> None:
        self.database.close()


def create_state(path: Path) -> None:
    sqlite.create(path, {"digest_key": secrets.token_hex(32)})


def read_state(workspace: Workspace) -> closing[Store]:
    """From outside the host, whether it runs or not."""
    return closing(Store(workspace.require().state, read_only=True))
