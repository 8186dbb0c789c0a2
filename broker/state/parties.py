"""Credentials, clients, people and presence."""

from collections.abc import Iterable
from uuid import uuid4

from msgspec import json
from msgspec.structs import replace

from broker.domain.actors import Actor
from broker.domain.grants import Client, Person, User
from broker.domain.inbox import is_user
from broker.domain.tokens import token_digest
from broker.state.database import Database
from broker.state.memo import Memo
from broker.state.passes import Passes
from broker.state.signals import PRESENCE


class Credentials:
    """Only digests are stored."""

    def __init__(self, database: Database, people: "People", passes: Passes) -> None:
        self._execute = database.execute
        self._people = people
        self._passes = passes
        self._holders = Memo(database, self._load)

    def issue(self, actor: Actor, token: str) -> None:
        self.register(actor, token_digest(token))

    def is_taken(self, digest: bytes) -> bool:
        return self._load(digest) is not None

    def register(self, actor: Actor, digest: bytes) -> None:
        self.withdraw(actor)
        query = "INSERT INTO credentials (token_sha256, role, subject) VALUES (?, ?, ?)"
        self._execute(query, (digest, actor.role, actor.id))

    def withdraw(self, actor: Actor) -> None:
        """Their links, sessions and OAuth tokens go too."""
        self._passes.end_those_of(actor)
        self._execute("DELETE FROM credentials WHERE role = ? AND subject = ?", (actor.role, actor.id))
        self._holders.clear()

    def holder(self, token: str) -> Actor | None:
        actor = self._holders[token_digest(token)]
        return actor and self._people.current(actor)

    def _load(self, digest: bytes) -> Actor | None:
        query = "SELECT role, subject FROM credentials WHERE token_sha256 = ?"
        row = self._execute(query, (digest,)).fetchone()
        return Actor(*row) if row else None

    def any_of(self, actor: Actor, now: str) -> bool:
        query = "SELECT 1 FROM passes WHERE role = ? AND subject = ? AND ends_at > ?"
        return bool(self.fingerprint(actor) or self._execute(query, (actor.role, actor.id, now)).fetchone())

    def fingerprint(self, actor: Actor) -> bytes | None:
        """Changes when the credential does, so that whatever rests on the old one can end."""
        query = "SELECT token_sha256 FROM credentials WHERE role = ? AND subject = ?"
        row = self._execute(query, (actor.role, actor.id)).fetchone()
        return row[0] if row else None


class Clients:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._clients = Memo(database, self._load)

    def save(self, client: Client) -> None:
        self._execute(
            "INSERT INTO clients (client_id, data) VALUES (?, ?)"
            " ON CONFLICT (client_id) DO UPDATE SET data = excluded.data",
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
        rows = self._execute("SELECT data FROM clients ORDER BY position")
        return [json.decode(data, type=Client) for (data,) in rows]


class People:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._matches = Memo(database, self._load_matches)

    def save(self, person: Person) -> None:
        self._matches.clear()
        self._execute(
            "INSERT INTO people (name, data) VALUES (?, ?)"
            " ON CONFLICT (name) DO UPDATE SET data = excluded.data",
            (person.name, json.encode(person)),
        )

    def remove(self, name: str) -> None:
        self._matches.clear()
        self._execute("DELETE FROM people WHERE name = ?", (name,))
        self.set_roles(name, ())

    def set_roles(self, name: str, roles: Iterable[str]) -> None:
        self._execute("DELETE FROM roles WHERE person = ?", (name,))
        for role in set(roles):
            self._execute("INSERT INTO roles (person, role) VALUES (?, ?)", (name, role))

    def roles(self, name: str) -> set[str]:
        return {role for (role,) in self._execute("SELECT role FROM roles WHERE person = ?", (name,))}

    def any_has_role(self) -> bool:
        return self._execute("SELECT 1 FROM roles LIMIT 1").fetchone() is not None

    def get(self, name: str) -> Person | None:
        row = self._execute("SELECT data FROM people WHERE name = ?", (name,)).fetchone()
        return json.decode(row[0], type=Person) if row else None

    def current(self, actor: Actor) -> Actor | None:
        """A person with the groups that they have now, or None once removed. Any other actor as it is."""
        if actor.role != "person":
            return actor
        return replace(actor, person=person) if (person := self.get(actor.id)) else None

    def as_user(self, name: str) -> User:
        """A removed person's grants are revoked, and the denial should still say whom the call was for."""
        person = self.get(name) or Person(name=name)
        return User(id=name, tenant=person.tenant, groups=person.groups)

    def matching(self, user: User | None) -> Person | None:
        return next(iter(self._matches[user]), None) if user else None

    def _load_matches(self, user: User) -> list[Person]:
        return [person for person in self.all() if is_user(person, user)]

    def find(self, name_or_email: str) -> Person | None:
        wanted = name_or_email.strip().casefold()
        matches = (p for p in self.all() if wanted in (p.name.casefold(), (p.email or p.name).casefold()))
        return next(matches, None)

    def all(self) -> list[Person]:
        rows = self._execute("SELECT data FROM people ORDER BY name")
        return [json.decode(data, type=Person) for (data,) in rows]

    def groups(self) -> tuple[str, ...]:
        return tuple(sorted({group for person in self.all() for group in person.groups}))


class Presences:
    """Stored, so that a restart of the host does not deny the next write of a client that never left."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._latest = Memo(database, self._load)
        self._notify = database.notify
        self.forget = self._latest.clear

    def current_id(self, client_id: str, now: str) -> str | None:
        """An id of the client's unbroken presence up to now, or None if it is absent."""
        presence_id, lapses_at = self._latest[client_id]
        return presence_id if now < lapses_at else None

    def _load(self, client_id: str) -> tuple[str, str]:
        query = (
            "SELECT presence_id, lapses_at FROM presence WHERE client_id = ? ORDER BY lapses_at DESC LIMIT 1"
        )
        return self._execute(query, (client_id,)).fetchone() or ("", "")

    def beat(self, client_id: str, connection: str, now: str, lapses_at: str, keep: int) -> None:
        presence_id = self.current_id(client_id, now) or uuid4().hex
        self._execute(
            "INSERT INTO presence (client_id, connection, presence_id, lapses_at) VALUES (?, ?, ?, ?)"
            " ON CONFLICT (client_id, connection)"
            " DO UPDATE SET presence_id = excluded.presence_id, lapses_at = excluded.lapses_at",
            (client_id, connection, presence_id, lapses_at),
        )
        self._execute(
            "DELETE FROM presence WHERE client_id = :client AND connection NOT IN (SELECT connection"
            " FROM presence WHERE client_id = :client AND lapses_at > :now ORDER BY lapses_at DESC LIMIT :n)",
            {"client": client_id, "now": now, "n": keep},
        )
        self._latest.pop(client_id, None)

    def end(self, client_id: str, connection: str) -> None:
        self._execute("DELETE FROM presence WHERE client_id = ? AND connection = ?", (client_id, connection))
        self._latest.pop(client_id, None)
        self._notify(PRESENCE)
