"""Writes receipts into the open transaction, and keeps the Merkle tree in step with it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import json

from broker.audit.merkle import Frontier, leaf_hash
from broker.domain.operations import ReceiptRef
from broker.domain.receipts import RECEIPT_VERSION, Kind, Receipt
from broker.gate.clock import Clock
from broker.state.store import Store

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._frontier: Frontier | None = None
        self.committed, _, clock_ms = store.journal.tree()
        """How many receipts are on disk."""
        first = store.journal.first_seq()
        self.archived = self.committed if first is None else first
        self.listeners: list[Callable[[Receipt], None]] = []
        """Told of each receipt once it is on disk."""
        clock.never_before(clock_ms)
        store.database.before_commit.append(self._save_tree)
        store.database.on_rollback.append(self._forget)

    @property
    def backlog(self) -> int:
        return self.committed - self.archived

    def append(self, kind: Kind, now: str, **fields: Any) -> ReceiptRef:
        """Usage changes only here, so a grant's counters are always the sum of its receipts."""
        frontier = self._current()
        receipt = Receipt(version=RECEIPT_VERSION, seq=frontier.size, recorded_at=now, kind=kind, **fields)
        body = json.encode(receipt)
        self._store.journal.append(receipt.seq, body)
        leaf = leaf_hash(body)
        frontier.append(leaf)
        if receipt.charges:
            self._store.grants.charge(receipt.charges)
        self._store.database.after_commit(partial(self._announce, receipt))
        return ReceiptRef(receipt.seq, leaf.hex())

    def _announce(self, receipt: Receipt) -> None:
        self.committed = receipt.seq + 1
        for listener in self.listeners:
            try:
                listener(receipt)
            except Exception:
                log.exception("a listener failed on receipt %d", receipt.seq)

    def _current(self) -> Frontier:
        if self._frontier is None:
            size, packed, _ = self._store.journal.tree()
            frontier = Frontier(size, packed)
            for body in self._store.journal.bodies_from(size):
                frontier.append(leaf_hash(body))
            self._frontier = frontier
        return self._frontier

    def _save_tree(self) -> None:
        frontier = self._current()
        self._store.journal.save_tree(frontier.size, frontier.pack(), self._clock.now_ms())

    def _forget(self) -> None:
        self._frontier = None
