"""Opens and closes what waits for people, and tells those who watch."""

from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from broker.domain.bounds import Bounds
from broker.domain.errors import Refusal
from broker.domain.grants import Person
from broker.domain.inbox import Item
from broker.gate.clock import Clock
from broker.gate.signals import Signals
from broker.state.operations import Key
from broker.state.store import Store

Ending = Literal["approved", "denied", "answered", "handled", "lapsed", "cancelled"]
INBOX = "inbox"
DEADLINES = "deadlines"


class Inbox:
    def __init__(self, store: Store, signals: Signals, bounds: Bounds, clock: Clock) -> None:
        self._store = store
        self._signals = signals
        self._bounds = bounds
        self.position = clock.now_ms()
        """Grows with every change. It starts from the time, so that it differs after a restart."""
        self.on_opened: list[Callable[[Item], None]] = []
        self.on_closed: list[Callable[[Item, Ending, str | None], None]] = []
        """Listeners run inside the transaction, so what they write commits with the change."""

    def open(self, item: Item) -> None:
        if self._store.items.count(item.client_id) >= self._bounds.waiting_per_client:
            raise Refusal(
                "rate_limited",
                f"{self._bounds.waiting_per_client} operations of this client already wait for a person",
                "wait until some are settled, or cancel them",
            )
        self.update(item)
        for listener in self.on_opened:
            listener(item)

    def update(self, item: Item) -> None:
        self._store.items.save(item)
        self.tell_watchers()

    def tell_watchers(self) -> None:
        self._store.database.after_commit(self._changed)

    def close(self, key: Key, ending: Ending, by: str | None = None) -> Item | None:
        item = self._store.items.get(key)
        if item is not None:
            self._store.items.remove(key)
            self.tell_watchers()
            for listener in self.on_closed:
                listener(item, ending, by)
        return item

    def items_for(self, person: Person | None) -> list[Item]:
        return [
            replace(item, remaining=self._store.grants.remaining(item.grant_id))
            for item in self._store.items.all()
            if item.is_for(person)
        ]

    def _changed(self) -> None:
        self.position += 1
        self._signals.send(INBOX)
        self._signals.send(DEADLINES)
