"""Secrets that stand in for a credential for a time. Only their digests are stored."""

from typing import Literal

from msgspec import Struct, json

from broker.domain.actors import Actor
from broker.domain.times import later
from broker.domain.tokens import Audience
from broker.state.database import Database
from broker.state.memo import Memo

_KNOWN_S = 7 * 86400
"""For this long, whoever shows a pass that has expired can be told so."""


class Pass(Struct, frozen=True, omit_defaults=True):
    kind: Literal["link", "session", "consent", Audience]
    """An access token's kind is its audience."""
    holder: Actor
    ends_at: str
    parent: bytes = b""
    terms: dict[str, str] = {}


class Passes:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._passes = Memo(database, self._load)

    def get(self, digest: bytes) -> Pass | None:
        """It may have expired."""
        held = self._passes[digest]
        return held if held and self.stands(held.holder) else None

    def stands(self, holder: Actor) -> bool:
        return not holder.rests_on or self._passes[holder.rests_on] is not None

    def at_latest(self, holder: Actor, wanted: str) -> str:
        """When a new pass of theirs ends."""
        token = self._passes[holder.rests_on] if holder.rests_on else None
        return min(wanted, token.ends_at) if token else wanted

    def _load(self, digest: bytes) -> Pass | None:
        row = self._execute("SELECT data FROM passes WHERE digest = ?", (digest,)).fetchone()
        return json.decode(row[0], type=Pass) if row else None

    def keep(self, digest: bytes, new: Pass, now: str, most: int = 64) -> None:
        """A holder's pass that ends first makes way, so nobody can fill the disk or crowd out another."""
        alike = (new.kind, new.holder.role, new.holder.id, new.parent)
        self._execute("DELETE FROM passes WHERE ends_at <= ? OR digest = ?", (later(now, -_KNOWN_S), digest))
        query = "SELECT digest FROM passes WHERE kind = ? AND role = ? AND subject = ? AND parent = ?"
        for (old,) in self._execute(f"{query} ORDER BY ends_at DESC", alike).fetchall()[most - 1 :]:
            self.end(old)
        self._execute(
            "INSERT INTO passes (digest, kind, role, subject, parent, ends_at, data)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (digest, *alike, new.ends_at, json.encode(new)),
        )
        self._passes.clear()

    def end(self, digest: bytes) -> None:
        self._delete("digest = ? OR parent = ?", digest, digest)

    def end_those_of(self, holder: Actor) -> None:
        self._delete("role = ? AND subject = ?", holder.role, holder.id)

    def end_all(self) -> None:
        self._delete("TRUE")

    def _delete(self, condition: str, *parameters: object) -> None:
        self._execute(f"DELETE FROM passes WHERE {condition}", parameters)
        self._passes.clear()
