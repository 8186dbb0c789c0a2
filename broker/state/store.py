"""Every table of the state, over one connection."""

import hmac
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import json

from broker.state.conversations import Sessions
from broker.state.database import Database, StateError
from broker.state.grants import Grants, Seen
from broker.state.high_water import HighWater, check_not_rewound
from broker.state.hosts import Hosts
from broker.state.inbox import Holds, Inbox, SettledItems, StandingApprovals
from broker.state.journal import Journal, Settings, damaged
from broker.state.location import Location, Server, driver
from broker.state.operations import OperationRow, Operations
from broker.state.parties import Clients, Credentials, People, Presences
from broker.state.passes import Passes
from broker.state.records import Records
from broker.state.rules import Proposals, RuleSets
from broker.state.tallies import Tallies
from broker.state.teams import Identities, TakenGrants
from broker.state.upstream_tokens import UpstreamTokens
from broker.workspace import Workspace

if TYPE_CHECKING:
    from broker.state.writer import Writer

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
    def __init__(self, state: Location, *, read_only: bool = False) -> None:
        """Whoever writes goes through `opening` first."""
        self.location, self._driver = state, driver(state)
        root = state.root if isinstance(state, Server) else state.parent
        self.high_water = HighWater(Workspace(root).high_water)
        self._connection = (self._driver.connect_as_migrated if read_only else self._driver.connect)(state)
        self.database = database = Database(self._connection, self.high_water, self._driver)
        self.hosts = Hosts(database, state) if isinstance(state, Server) else None
        self.writer: Writer | None = self._connection if self.hosts and not read_only else None
        self.signals = database.signals
        self.settings = Settings(database)
        self.journal = Journal(database, self.hosts)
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
        with self._driver.migrating(self._connection, self.location):
            yield

    def check(self) -> None:
        """Raises unless the state can be gone on from. It reads only what every format has."""
        recorded = self.high_water.read()  # First, since a running host may commit meanwhile.
        try:
            check_not_rewound(self.journal.tree()[0], recorded, on_server=bool(self.hosts))
            _ = self._digest_key
        except StateError as error:
            if self.hosts:
                raise
            raise damaged(error) from error

    def check_membership(self) -> None:
        self._driver.check(self._connection, self.location)

    def is_held(self) -> bool:
        """Whether some host has the lock of this state in PostgreSQL."""
        return bool(self._driver.is_held(self._connection, self.location))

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


def create_state(state: Location) -> None:
    driver(state).create(state, {"digest_key": secrets.token_hex(32)})
