"""A cache of rows, for the look-ups that every call makes."""

from collections.abc import Callable, Hashable
from typing import TypeVar

from broker.state.database import Database

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Memo(dict[K, V]):
    """Loads what it lacks, and empties itself when it is full or anything is rolled back.

    Whoever writes the rows updates or clears it. That a row is missing is never remembered.
    """

    def __init__(self, database: Database, load: Callable[[K], V], size: int = 4096) -> None:
        self._load = load
        self._size = size
        database.on_rollback.append(self.clear)

    def __missing__(self, key: K) -> V:
        value = self._load(key)
        if value is not None:
            if len(self) >= self._size:
                self.clear()
            self[key] = value
        return value
