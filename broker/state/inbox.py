"""What waits for people, and what they have already said."""

import time
from collections.abc import Callable

from msgspec import json
from msgspec.structs import replace

from broker.domain.actors import Actor
from broker.domain.grants import User
from broker.domain.inbox import Ending, Item, Settled
from broker.state.database import Database
from broker.state.memo import Memo
from broker.state.operations import Key
from broker.state.signals import DEADLINES, INBOX

SETTLED_KEPT = 10_000


class Inbox:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute
        self._may_have: Memo[str, bool] = Memo(database, lambda client_id: self.count(client_id) > 0)
        """Spares the running calls of most clients a look-up."""
        self.position = time.time_ns() // 10**6
        """Grows with every change. It starts from the time, so that it differs after a restart."""
        self.on_opened: list[Callable[[Item], None]] = []
        self.on_closed: list[Callable[[Item, Ending, Actor], None]] = []
        """Listeners run inside the transaction, so what they write commits with the change."""

    def open(self, item: Item) -> None:
        self.save(item)
        for listener in self.on_opened:
            listener(item)

    def save(self, item: Item) -> None:
        self._may_have.pop(item.client_id, None)
        self._execute(
            "INSERT INTO inbox (client_id, operation_id, expires_at, data) VALUES (?, ?, ?, ?)"
            " ON CONFLICT (client_id, operation_id)"
            " DO UPDATE SET expires_at = excluded.expires_at, data = excluded.data",
            (item.client_id, item.operation_id, item.expires_at, json.encode(item)),
        )
        self.tell_watchers()

    def close(self, key: Key, ending: Ending, by: Actor) -> Item | None:
        if item := self.get(key):
            self._execute("DELETE FROM inbox WHERE client_id = ? AND operation_id = ?", key)
            self.tell_watchers()
            for listener in self.on_closed:
                listener(item, ending, by)
        return item

    def tell_watchers(self) -> None:
        self._database.after_commit(self._changed)

    def _changed(self) -> None:
        self.position += 1
        self._database.signals.send(INBOX)
        self._database.signals.send(DEADLINES)

    def get(self, key: Key) -> Item | None:
        if not self._may_have[key[0]]:
            return None
        return next(iter(self._select("client_id = ? AND operation_id = ?", *key)), None)

    def all(self) -> list[Item]:
        return self._select("TRUE ORDER BY position")

    def keys_of(self, client_id: str) -> list[Key]:
        """The newest first."""
        query = "SELECT client_id, operation_id FROM inbox WHERE client_id = ? ORDER BY position DESC"
        return self._execute(query, (client_id,)).fetchall()

    def due(self, now: str, limit: int) -> list[Item]:
        return self._select("expires_at <= ? ORDER BY expires_at LIMIT ?", now, limit)

    def count(self, client_id: str | None = None) -> int:
        query = "SELECT count(*) FROM inbox"
        rows = (
            self._execute(query + " WHERE client_id = ?", (client_id,)) if client_id else self._execute(query)
        )
        return int(rows.fetchone()[0])

    def next_expiry(self) -> str | None:
        expiry: str | None = self._execute("SELECT min(expires_at) FROM inbox").fetchone()[0]
        return expiry

    def _select(self, condition: str, *parameters: object) -> list[Item]:
        rows = self._execute(f"SELECT data FROM inbox WHERE {condition}", parameters)
        return [json.decode(data, type=Item) for (data,) in rows]


class SettledItems:
    """The latest endings. An operation has several if several people were asked. Lists are newest first."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def add(self, item: Item, ending: Ending, by: Actor, at: str) -> None:
        rules = tuple(replace(rule, message="", hint=None) for rule in item.rules)
        settled = Settled(replace(item, arguments={}, rules=rules), ending, str(by), at)
        self._execute(
            "INSERT INTO settled_items (client_id, operation_id, settled_at, data) VALUES (?, ?, ?, ?)",
            (item.client_id, item.operation_id, at, json.encode(settled)),
        )
        self._execute(
            "DELETE FROM settled_items WHERE position <= (SELECT max(position) FROM settled_items) - ?",
            (SETTLED_KEPT,),
        )

    def of(self, key: Key) -> list[Settled]:
        return self._select("client_id = ? AND operation_id = ? ORDER BY position DESC", *key)

    def since(self, instant: str, limit: int) -> list[Settled]:
        return self._select("settled_at >= ? ORDER BY settled_at DESC, position DESC LIMIT ?", instant, limit)

    def _select(self, condition: str, *parameters: object) -> list[Settled]:
        rows = self._execute(f"SELECT data FROM settled_items WHERE {condition}", parameters)
        return [json.decode(data, type=Settled) for (data,) in rows]


class Holds:
    """Calls that are answered with an earlier operation, so that a person is asked only once."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._ever_held = Memo(database, self._any)

    def may_exist(self, grant_id: str) -> bool:
        """Spares the calls of most grants the digest and the look-up."""
        return self._ever_held[grant_id]

    def _any(self, grant_id: str) -> bool:
        return self._execute("SELECT 1 FROM holds WHERE grant_id = ?", (grant_id,)).fetchone() is not None

    def place(self, grant_id: str, call_digest: str, operation_id: str, ends_at: str | None = None) -> None:
        self._execute(
            "INSERT INTO holds (grant_id, call_digest, operation_id, ends_at) VALUES (?, ?, ?, ?)"
            " ON CONFLICT (grant_id, call_digest)"
            " DO UPDATE SET operation_id = excluded.operation_id, ends_at = excluded.ends_at",
            (grant_id, call_digest, operation_id, ends_at),
        )
        self._ever_held.pop(grant_id, None)

    def lift(self, grant_id: str, call_digest: str) -> None:
        self._execute("DELETE FROM holds WHERE grant_id = ? AND call_digest = ?", (grant_id, call_digest))

    def operation_id(self, grant_id: str, call_digest: str, now: str) -> str | None:
        row = self._execute(
            "SELECT operation_id FROM holds"
            " WHERE grant_id = ? AND call_digest = ? AND (ends_at IS NULL OR ends_at > ?)",
            (grant_id, call_digest, now),
        ).fetchone()
        return row[0] if row else None

    def denials(self, grant_id: str) -> list[str]:
        """The operations that a person denied, and that still answer the same call."""
        query = "SELECT operation_id FROM holds WHERE grant_id = ? AND ends_at IS NOT NULL"
        return [operation_id for (operation_id,) in self._execute(query, (grant_id,))]

    def move(self, old_grant_id: str, new_grant_id: str) -> None:
        self._execute("UPDATE holds SET grant_id = ? WHERE grant_id = ?", (new_grant_id, old_grant_id))
        self._ever_held.pop(new_grant_id, None)

    def drop_ended(self, now: str) -> None:
        self._execute("DELETE FROM holds WHERE ends_at <= ?", (now,))


class StandingApprovals:
    """Each holds for one grant, one definition of a tool and one user."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def add(self, grant_id: str, tool: str, definition: str, user: User | None) -> None:
        values = (grant_id, tool, definition, _identity(user))
        self._execute(
            "INSERT INTO standing_approvals (grant_id, tool, definition, user_key) VALUES (?, ?, ?, ?)"
            " ON CONFLICT DO NOTHING",
            values,
        )

    def has(self, grant_id: str, tool: str, definition: str, user: User | None) -> bool:
        query = "SELECT 1 FROM standing_approvals WHERE (grant_id, tool, definition, user_key) = (?, ?, ?, ?)"
        return self._execute(query, (grant_id, tool, definition, _identity(user))).fetchone() is not None


def _identity(user: User | None) -> str:
    return json.encode(user and [user.tenant, user.id]).decode()
