"""What OAuth to upstreams keeps. Values arrive sealed, and the key to them is not in the state."""

from collections import Counter
from collections.abc import Callable

from broker.state.database import Database

Slot = tuple[str, str, str]
"""An upstream, a person or "" for a shared login, and the name of one value."""

LINKED = "linked"
"""The name of a value that an account has once its person has linked it."""

_ONE = "upstream = ? AND person = ? AND name = ?"


class UpstreamTokens:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._execute = database.execute
        self._removals: Counter[tuple[str, str]] = Counter()
        self.on_person_gone: list[Callable[[str], None]] = []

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

    def count_linked(self, upstream: str) -> int:
        query = "SELECT count(*) FROM upstream_tokens WHERE upstream = ? AND name = ?"
        return int(self._execute(query, (upstream, LINKED)).fetchone()[0])

    def forget(self, upstream: str, person: str) -> None:
        self._execute("DELETE FROM upstream_tokens WHERE upstream = ? AND person = ?", (upstream, person))

    def forget_upstream(self, upstream: str) -> None:
        self._execute("DELETE FROM upstream_tokens WHERE upstream = ?", (upstream,))
        self._count_removal("upstream", upstream)

    def forget_person(self, person: str) -> None:
        self._execute("DELETE FROM upstream_tokens WHERE person = ?", (person,))
        self._count_removal("person", person)
        for listener in self.on_person_gone:
            listener(person)

    def removals(self, upstream: str, person: str) -> int:
        """It grows when either is removed, so that a login still under way leaves nothing to a namesake."""
        return self._removals["upstream", upstream] + self._removals["person", person]

    def _count_removal(self, kind: str, name: str) -> None:
        self._removals[kind, name] += 1
        self.database.on_failure(lambda: self._removals.subtract([(kind, name)]))
