"""Who signs in through the provider, and the grants that people have taken from offers."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import json

from broker.state.database import Database
from broker.state.upstream_tokens import LINKED

PROVIDER_TOKENS = "sign_in"
"""The provider's place among upstreams' tokens. No upstream's name has an underscore."""


class Identity(NamedTuple):
    identity: str
    issuer: str
    name: str
    confirmed_at: str | None


class Identities:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def save(self, identity: Identity) -> None:
        self._execute(
            "INSERT INTO identities (identity, issuer, name, confirmed_at) VALUES (?, ?, ?, ?)"
            " ON CONFLICT (identity) DO UPDATE SET confirmed_at = excluded.confirmed_at",
            identity,
        )

    def unconfirm(self, name: str) -> None:
        self._execute("UPDATE identities SET confirmed_at = NULL WHERE name = ?", (name,))

    def get(self, identity: str) -> Identity | None:
        return next(iter(self._select("identity = ?", identity)), None)

    def named(self, name: str) -> Identity | None:
        return next(iter(self._select("name = ?", name)), None)

    def active(self, now: str, also: Collection[str]) -> list[Identity]:
        """Those on whom something rests now: a session, a credential, a live grant or a linked account."""
        query = (
            "SELECT subject FROM passes WHERE role = 'person' AND ends_at > ?"
            " UNION SELECT subject FROM credentials WHERE role = 'person'"
            " UNION SELECT on_behalf_of FROM grants WHERE NOT revoked AND expires_at > ?"
            " UNION SELECT person FROM upstream_tokens WHERE name = ?"
        )
        if not (confirmed := self._select("confirmed_at IS NOT NULL")):
            return []
        names = {*also, *(name for (name,) in self._execute(query, (now, now, LINKED)))}
        return [identity for identity in confirmed if identity.name in names]

    def _select(self, condition: str, *parameters: object) -> list[Identity]:
        query = f"SELECT identity, issuer, name, confirmed_at FROM identities WHERE {condition}"
        return [Identity(*row) for row in self._execute(query, parameters)]


class TakenGrants:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def add(self, grant_id: str, taker: str, offer: str, offered_to: Collection[str], now: str) -> None:
        self._execute(
            "INSERT INTO taken_grants (grant_id, taker, offer, offered_to, taken_at) VALUES (?, ?, ?, ?, ?)",
            (grant_id, taker, offer, json.encode(offered_to), now),
        )

    def any_of(self, taker: str) -> str | None:
        row = self._execute("SELECT grant_id FROM taken_grants WHERE taker = ? LIMIT 1", (taker,)).fetchone()
        return row[0] if row else None

    def offer_of(self, grant_id: str) -> str | None:
        row = self._execute("SELECT offer FROM taken_grants WHERE grant_id = ?", (grant_id,)).fetchone()
        return row[0] if row else None

    def latest(self, taker: str, offer: str, limit: int) -> list[tuple[str, str]]:
        """Each grant's id, and when it was taken. The newest is first."""
        query = "SELECT grant_id, taken_at FROM taken_grants WHERE taker = ? AND offer = ?"
        return self._execute(f"{query} ORDER BY taken_at DESC LIMIT ?", (taker, offer, limit)).fetchall()

    def not_offered_to(self, taker: str, groups: Collection[str]) -> list[str]:
        rows = self._execute("SELECT grant_id, offered_to FROM taken_grants WHERE taker = ?", (taker,))
        return [grant_id for grant_id, offered_to in rows if set(json.decode(offered_to)).isdisjoint(groups)]

    def move(self, grant_id: str, renewed_id: str) -> None:
        self._execute("UPDATE taken_grants SET grant_id = ? WHERE grant_id = ?", (renewed_id, grant_id))

    def forget(self, taker: str) -> None:
        self._execute("DELETE FROM taken_grants WHERE taker = ?", (taker,))
