"""Writes receipts into the open transaction, and keeps the Merkle tree in step with it."""

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import json

from broker.domain.merkle import Frontier, leaf_hash
from broker.domain.operations import ReceiptRef
from broker.domain.receipts import RECEIPT_VERSION, Attachment, AttachmentKind, Kind, Receipt
from broker.gate.clock import Clock
from broker.state.database import Staged, unavailable
from broker.state.operations import OperationRow
from broker.state.store import Store

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._database = store.database
        self._clock = clock
        self._frontier: Frontier | None = None
        self.committed, _, clock_ms = store.journal.tree()
        """How many receipts are on disk."""
        first = store.journal.first_seq()
        self.archived = self.committed if first is None else first
        self.follow: Callable[[Receipt], None] | None = None
        """Keeps the tallies in step with each receipt, inside its transaction."""
        self.listeners: list[Callable[[Receipt], None]] = []
        """Told of each receipt once it is on disk."""
        clock.never_before(clock_ms)
        store.database.before_commit.append(self._write)
        store.database.on_rollback.append(self._forget)

    @property
    def backlog(self) -> int:
        return self.committed - self.archived

    def require_room(self, most_waiting: int) -> None:
        if self.backlog >= most_waiting:
            raise unavailable(f"{self.backlog} receipts are waiting for audit.duckdb")

    def record(self, row: OperationRow, kind: Kind, **fields: Any) -> None:
        """Writes a receipt of the operation as it now stands."""
        row.receipt = self.append(
            kind,
            client_id=row.client_id,
            grant_id=row.grant_id,
            operation_id=row.operation_id,
            tool=row.tool,
            status=row.status,
            **fields,
        )

    def append(self, kind: Kind, **fields: Any) -> ReceiptRef:
        """Usage and tallies change only here, so they can always be added up again from the record.

        The time is read here too, so that it follows the order of the receipts.
        """
        staged = self._database.staged
        seq, now = self._tree().size + len(staged), self._clock.now()
        receipt = Receipt(version=RECEIPT_VERSION, seq=seq, recorded_at=now, kind=kind, **fields)
        receipt.salt = os.urandom(16).hex()
        body = json.encode(receipt)
        leaf = leaf_hash(body)
        staged.append(Staged(receipt, body, leaf))
        if receipt.charges:
            self._store.grants.charge(receipt.charges)
        if self.follow:
            self.follow(receipt)
        return ReceiptRef(seq, leaf.hex())

    def attach(self, receipt: ReceiptRef, kind: AttachmentKind, content: str) -> None:
        self._store.journal.attach(Attachment(receipt.seq, kind, content))

    def _tree(self) -> Frontier:
        """Without the staged receipts."""
        if self._frontier is None:
            size, packed, _ = self._store.journal.tree()
            self._frontier = Frontier(size, packed)
        return self._frontier

    def _write(self) -> None:
        store, tree = self._store, self._tree()
        if staged := self._database.staged:
            store.journal.append(staged)
            tree.extend([entry.leaf_hash for entry in staged])
            self._database.after_commit(partial(self._announce, staged))
        store.journal.save_tree(tree.size, tree.pack(), self._clock.now_ms())

    def _announce(self, staged: list[Staged]) -> None:
        self.committed = staged[-1].receipt.seq + 1
        for entry in staged:
            for listener in self.listeners:
                try:
                    listener(entry.receipt)
                except Exception:
                    log.exception("a listener failed on receipt %d", entry.receipt.seq)

    def _forget(self) -> None:
        self._frontier = None
