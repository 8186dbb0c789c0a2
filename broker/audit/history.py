"""Steps 2 to 5 of verification: one pass that rebuilds the Merkle tree from the bodies alone.

After a fault, the pass takes up again from the next checkpoint's signed frontier. So each fault is located
on its own, and the receipts between faults are still checked.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter, itemgetter

from broker.audit.checkpoints import BadCheckpoint, Checkpoint, VerifierKey
from broker.audit.database import archived_size, line_column, one_row
from broker.audit.findings import Findings, OnProgress, Step, receipts_named
from broker.audit.reading import Record, record_size, seq_ranges
from broker.domain.merkle import Frontier
from broker.domain.receipts import leaf_of

_CHECKPOINTS_AT_ONCE = 20_000


@dataclass(frozen=True)
class _Head:
    """Someone's word for the root of the first `size` receipts."""

    size: int
    root: bytes
    source: str
    step: Step = Step.CHECKPOINTS
    frontier: Frontier | None = None


class History:
    def __init__(
        self, record: Record, key: VerifierKey, kept: Sequence[Checkpoint], findings: Findings
    ) -> None:
        self._record = record
        self._key = key
        self._findings = findings
        self.tree = Frontier()
        self.checkpoints = 0
        self.signed_size = 0
        self._next_seq = 0
        self._agreed_size = 0
        """Whatever is wrong below this has been reported."""
        self._kept_size = 0
        others = [_Head(one.size, one.root, "the kept checkpoint", Step.KEPT_CHECKPOINTS) for one in kept]
        if outbox := record.outbox:
            committed = Frontier(outbox.size, outbox.frontier)
            others.append(_Head(outbox.size, committed.root(), "state.sqlite", frontier=committed))
        by_size = attrgetter("size")
        self._heads = heapq.merge(sorted(others, key=by_size), self._signed_heads(), key=by_size)
        self._head = next(self._heads, None)

    def check(self, progress: OnProgress) -> None:
        connection = self._record.connection
        size = record_size(connection)
        (strays,) = one_row(connection, "SELECT count(*) FROM receipts WHERE seq IS NULL OR seq < 0")
        if strays:
            self._findings.add(Step.SEQUENCE, f"{strays} receipts have a seq that is null or negative")
        line = f"coalesce(encode({line_column(connection)}), ''::BLOB)"
        query = f"SELECT seq, {line}, leaf_hash FROM receipts WHERE seq >= ? AND seq < ?"
        for start, stop in seq_ranges(connection):
            if rows := connection.execute(query, (start, stop)).fetchall():
                self._add_batch(rows, start)
            progress("Hashing receipts", stop, size)
        self._add_leaves(self._next_seq, [])
        self._check_end(size)

    def _add_batch(self, rows: list[tuple[int, bytes, str | None]], start: int) -> None:
        rows.sort(key=itemgetter(0))
        leaves = [leaf_of(line) for _, line, _ in rows]
        seqs = [seq for seq, _, _ in rows]
        # 3. Each body has the hash that is stored beside it.
        for (seq, _, stored), leaf in zip(rows, leaves, strict=True):
            if leaf.hex() != stored:
                self._findings.add(
                    Step.LEAVES, f"the body of receipt {seq} does not match its leaf_hash", seq
                )
        # 2. Each seq from 0 is there once.
        if seqs == list(range(start, start + len(seqs))):
            self._add_leaves(start, leaves)
            return
        for seq, same in groupby(zip(seqs, leaves, strict=True), itemgetter(0)):
            (_, leaf), *others = same
            if others:
                self._findings.add(Step.SEQUENCE, f"receipt {seq} is there {len(others) + 1} times", seq)
            self._add_leaves(seq, [leaf])

    def _add_leaves(self, start: int, leaves: list[bytes]) -> None:
        if start > self._next_seq:
            missing = range(self._next_seq, start)
            self._findings.add(Step.SEQUENCE, f"the record lacks {receipts_named(missing)}", missing)
        self._next_seq = stop = start + len(leaves)
        while True:
            head = self._head if self._head and self._head.size <= stop else None
            # After a gap the tree stands still, until a frontier carries it over.
            if self.tree.size >= start:
                self.tree.extend(leaves[self.tree.size - start : (head.size if head else stop) - start])
            if head is None:
                return
            self._compare(head)
            self._head = next(self._heads, None)

    def _compare(self, head: _Head) -> None:
        """4 and 5. The tree has the root that was signed, or kept, for each size."""
        if self.tree.size == head.size and self.tree.root() == head.root:
            self._agreed_size = head.size
            if head.step == Step.KEPT_CHECKPOINTS:
                self._kept_size = head.size
            return
        if self.tree.size == head.size:
            self._findings.add(head.step, *self._locate(head))
        if head.frontier:
            self.tree, self._agreed_size = head.frontier, head.size

    def _locate(self, head: _Head) -> tuple[str, range]:
        if head.frontier is None:
            # A kept checkpoint is there to doubt the others, so their agreement narrows nothing.
            seqs = range(self._agreed_size if head.step == Step.CHECKPOINTS else self._kept_size, head.size)
        else:
            signed = head.frontier.subtrees()
            differing = [leaves for leaves, root in self.tree.subtrees().items() if signed[leaves] != root]
            seqs = range(max(differing[0].start, self._agreed_size), differing[-1].stop)
        if seqs.start >= seqs.stop:
            seqs = range(head.size)
        claim = f"{head.source} has another root for size {head.size}"
        return f"history was rewritten within {receipts_named(seqs)}: {claim}", seqs

    def _check_end(self, size: int) -> None:
        """Every head lies within the record, and the last one covers it all."""
        beyond = {head.step: head for head in (self._head, *self._heads) if head}
        for step, head in beyond.items():
            lost = range(size, head.size)
            message = f"the record is truncated: {head.source} covers {receipts_named(lost)} too"
            self._findings.add(step, message, lost)
        archived = archived_size(self._record.connection)
        if archived > self.signed_size:
            unsigned = range(self.signed_size, archived)
            self._findings.add(Step.CHECKPOINTS, f"no checkpoint covers {receipts_named(unsigned)}", unsigned)
        if (outbox := self._record.outbox) and outbox.size < size:
            message = f"state.sqlite is older than the archive: it knows {outbox.size} of {size} receipts"
            self._findings.add(Step.CHECKPOINTS, message, range(outbox.size, size))

    def _signed_heads(self) -> Iterator[_Head]:
        for size, note, packed in self._checkpoint_rows():
            try:
                signed = self._key.open(note or "")
            except BadCheckpoint as error:
                self._findings.add(Step.CHECKPOINTS, f"checkpoint {size} {error}")
                continue
            if signed.size != size:
                self._findings.add(Step.CHECKPOINTS, f"checkpoint {size} was signed for size {signed.size}")
                continue
            if (frontier := _frontier_of(signed, packed or b"")) is None:
                self._findings.add(
                    Step.CHECKPOINTS, f"the frontier of checkpoint {size} does not give its root"
                )
            self.checkpoints += 1
            self.signed_size = size
            yield _Head(size, signed.root, "a signed checkpoint", frontier=frontier)

    def _checkpoint_rows(self) -> Iterator[tuple[int | None, str | None, bytes | None]]:
        connection = self._record.connection
        query = """
            SELECT size, note, frontier FROM checkpoints
            WHERE rowid IN (SELECT rowid FROM checkpoints ORDER BY size, rowid LIMIT ? OFFSET ?) ORDER BY size
        """
        for offset in range(
            0, one_row(connection, "SELECT count(*) FROM checkpoints")[0], _CHECKPOINTS_AT_ONCE
        ):
            yield from connection.execute(query, (_CHECKPOINTS_AT_ONCE, offset)).fetchall()


def _frontier_of(signed: Checkpoint, packed: bytes) -> Frontier | None:
    try:
        frontier = Frontier(signed.size, packed)
    except ValueError:
        return None
    return frontier if frontier.root() == signed.root else None
