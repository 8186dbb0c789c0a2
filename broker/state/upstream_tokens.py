"""What OAuth to upstreams keeps. Values arrive sealed, and the key to them is not in the state."""

from broker.state.database import Database

Slot = tuple[str, str, str]
"""An upstream, a person or "" for a shared login, and the name of one value."""

_ONE = "upstream = ? AND person = ? AND name = ?"


class UpstreamTokens:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._execute = database.execute

    def get(self, slot: Slot, now_s: int) -> bytes | None:
        query = f"SELECT sealed FROM upstream_tokens WHERE {_ONE} AND (ends_s IS NULL OR ends_s > ?)"
        row = self._execute(query, (*slot, now_s)).fetchone()
        return row[0] if row else None

    def put(self, slot: Slot, sealed: bytes | None, now_s: int, for_s: int | None) -> None:
        self._execute(f"DELETE FROM upstream_tokens WHERE ({_ONE}) OR ends_s <= ?", (*slot, now_s))
        if sealed is not None:
            self._execute(
                "INSERT INTO upstream_tokens (upstream, person, name, sealed, ends_s) VALUES (?, ?, ?, ?, ?)",
                (*slot, sealed, None if for_s is None else now_s + for_s),
            )

    def forget(self, upstream: str, person: str | None = None) -> None:
        """Without `person`, everyone's."""
        query = "DELETE FROM upstream_tokens WHERE upstream = ? AND person = coalesce(?, person)"
        self._execute(query, (upstream, person))
