"""Credentials, clients, people and presence."""

from typing import Literal, NamedTuple
from uuid import uuid4

from msgspec import json

from broker.domain.grants import Client, Person
from broker.domain.tokens import token_digest
from broker.state.database import Database
from broker.state.memo import Memo

Role = Literal["owner", "client", "person"]


class Principal(NamedTuple):
    role: Role
    subject: str

    def __str__(self) -> str:
        return "owner" if self.role == "owner" else f"{self.role}:{self.subject}"


OWNER = Principal("owner", "owner")


class Credentials:
    """Only digests are stored."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._holders = Memo(database, self._load)

    def issue(self, principal: Principal, token: str) -> None:
        self.withdraw(principal)
        self._execute("INSERT INTO credentials VALUES (?, ?, ?)", (token_digest(token), *principal))

    def withdraw(self, principal: Principal) -> None:
        self._execute("DELETE FROM credentials WHERE role = ? AND subject = ?", principal)
        self._holders.clear()

    def holder(self, token: str) -> Principal | None:
        return self._holders[token_digest(token)]

    def _load(self, digest: bytes) -> Principal | None:
        query = "SELECT role, subject FROM credentials WHERE token_sha256 = ?"
        row = self._execute(query, (digest,)).fetchone()
        return Principal(*row) if row else None

    def fingerprint(self, principal: Principal) -> bytes | None:
        """Changes when the credential does, so that whatever rests on the old one can end."""
        query = "SELECT token_sha256 FROM credentials WHERE role = ? AND subject = ?"
        row = self._execute(query, principal).fetchone()
        return row[0] if row else None


class Clients:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._clients = Memo(database, self._load)

    def save(self, client: Client) -> None:
        self._execute(
            "INSERT INTO clients VALUES (?, ?) ON CONFLICT (client_id) DO UPDATE SET data = excluded.data",
            (client.client_id, json.encode(client)),
        )
        self._clients.pop(client.client_id, None)

    def get(self, client_id: str) -> Client | None:
        return self._clients[client_id]

    def _load(self, client_id: str) -> Client | None:
        row = self._execute("SELECT data FROM clients WHERE client_id = ?", (client_id,)).fetchone()
        return json.decode(row[0], type=Client) if row else None

    def __getitem__(self, client_id: str) -> Client:
        if (client := self.get(client_id)) is None:
            raise KeyError(client_id)
        return client

    def all(self) -> list[Client]:
        rows = self._execute("SELECT data FROM clients ORDER BY rowid")
        return [json.decode(data, type=Client) for (data,) in rows]


class People:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def save(self, person: Person) -> None:
        self._execute("REPLACE INTO people VALUES (?, ?)", (person.name, json.encode(person)))

    def remove(self, name: str) -> None:
        self._execute("DELETE FROM people WHERE name = ?", (name,))

    def get(self, name: str) -> Person | None:
        row = self._execute("SELECT data FROM people WHERE name = ?", (name,)).fetchone()
        return json.decode(row[0], type=Person) if row else None

    def find(self, name_or_email: str) -> Person | None:
        wanted = name_or_email.strip().casefold()
        matches = (p for p in self.all() if wanted in (p.name.casefold(), (p.email or p.name).casefold()))
        return next(matches, None)

    def all(self) -> list[Person]:
        return [json.decode(data, type=Person) for (data,) in self._execute("SELECT data FROM people")]

    def groups(self) -> tuple[str, ...]:
        return tuple(sorted({group for person in self.all() for group in person.groups}))


class Presences:
    """Stored, so that a restart of the host does not deny the next write of a client that never left."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._latest = Memo(database, self._load)

    def spell(self, client_id: str, now: str) -> str | None:
        """An id of the client's unbroken presence up to now, or None if it is absent."""
        spell, lapses_at = self._latest[client_id]
        return spell if now < lapses_at else None

    def _load(self, client_id: str) -> tuple[str, str]:
        query = "SELECT spell, lapses_at FROM presence WHERE client_id = ? ORDER BY lapses_at DESC LIMIT 1"
        return self._execute(query, (client_id,)).fetchone() or ("", "")

    def beat(self, client_id: str, connection: str, now: str, lapses_at: str, keep: int) -> None:
        spell = self.spell(client_id, now) or uuid4().hex
        self._execute("REPLACE INTO presence VALUES (?, ?, ?, ?)", (client_id, connection, spell, lapses_at))
        self._execute(
            "DELETE FROM presence WHERE client_id = :client AND connection NOT IN (SELECT connection"
            " FROM presence WHERE client_id = :client AND lapses_at > :now ORDER BY lapses_at DESC LIMIT :n)",
            {"client": client_id, "now": now, "n": keep},
        )
        self._latest.pop(client_id, None)

    def end(self, client_id: str, connection: str) -> None:
        self._execute("DELETE FROM presence WHERE client_id = ? AND connection = ?", (client_id, connection))
        self._latest.pop(client_id, None)
