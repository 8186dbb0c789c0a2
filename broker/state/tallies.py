"""Tallies' sums. A call reads one total and writes one charge, however many the window holds.

Charges that have ended stay in a key's total until housekeeping removes them, a few at a time. Reading takes
them away in memory, each once, so no call waits for rows to be deleted.
"""

import secrets
from collections.abc import Callable, Collection
from functools import lru_cache

from msgspec import Struct, json

from broker.domain.tallies import Amount, Claim, Key, parse_amount
from broker.state.database import Database
from broker.state.memo import Memo

_CACHED_KEYS = 8192
_NEVER = "~"
"""Sorts after every time."""
_claim = json.Decoder(Claim).decode


class _Total(Struct):
    amount: Amount
    """As stored: the sum of the key's charges, ended or not."""
    seq: int
    live: Amount
    """Without the charges that end by `read_at`."""
    next_end: str
    """No charge ends after `read_at` and before this."""
    last_end: str
    last_amount: Amount
    """No charge ends after `last_end`. The next charge may share that one's row."""
    read_at: str = ""


class StoredCounter:
    """The `Counter` of domain/tallies.py. Keys are kept as keyed digests, so they name nobody."""

    def __init__(self, tallies: "Tallies", tally_id: str) -> None:
        self.tally_id = tally_id
        self._tallies = tallies
        self._execute = tallies.database.execute
        self._totals, self._claiming = tallies.totals, tallies.claiming

    def slot(self, key: Key) -> str:
        return self._tallies.slot(self.tally_id, key)

    def value(self, slot: str, now: str) -> Amount:
        total = self._totals[slot]
        if total.next_end <= now:
            self._tallies.read_up_to(slot, total, now)
        return total.live

    def values(self, now: str) -> list[tuple[str, Amount, int]]:
        """Each slot that is not at zero, with its value and the `seq` of the receipt that last charged it."""
        rows = self._execute(
            "SELECT slot, seq FROM tally_totals WHERE slot > ? AND slot < ?", _span(self.tally_id)
        )
        return [(slot, value, seq) for slot, seq in rows.fetchall() if (value := self.value(slot, now))]

    def leaving(self, slot: str, now: str, limit: int) -> list[tuple[str, Amount]]:
        query = (
            "SELECT ends_at, amount FROM tally_charges WHERE slot = ? AND ends_at > ?"
            " ORDER BY ends_at LIMIT ?"
        )
        return [(end, parse_amount(amount)) for end, amount in self._execute(query, (slot, now, limit))]

    def add(self, slot: str, amount: Amount, ends_at: str | None, seq: int) -> None:
        total = self._totals[slot]
        total.seq = seq
        self._change(slot, total, amount, ends_at)

    def take_back(self, slot: str, amount: Amount, ends_at: str | None) -> None:
        total = self._totals[slot]
        if ends_at is None or self._charge(slot, total, ends_at):
            self._change(slot, total, -amount, ends_at)

    def _charge(self, slot: str, total: _Total, ends_at: str) -> Amount:
        if ends_at >= total.last_end:
            return total.last_amount if ends_at == total.last_end else 0
        query = "SELECT amount FROM tally_charges WHERE slot = ? AND ends_at = ?"
        row = self._execute(query, (slot, ends_at)).fetchone()
        return parse_amount(row[0]) if row else 0

    def _change(self, slot: str, total: _Total, change: Amount, ends_at: str | None) -> None:
        """Charges that end together share a row, so a calendar's window has one for each key."""
        if ends_at:
            charge = self._charge(slot, total, ends_at) + change
            self._tallies.database.defer(
                "INSERT INTO tally_charges (slot, ends_at, amount) VALUES (?, ?, ?)"
                " ON CONFLICT (slot, ends_at) DO UPDATE SET amount = excluded.amount",
                (slot, ends_at),
                (slot, ends_at, str(charge)),
            )
            if ends_at >= total.last_end:
                total.last_end, total.last_amount = ends_at, charge
        if (end := ends_at or _NEVER) > total.read_at:
            total.live += change
            total.next_end = min(total.next_end, end)
        total.amount += change
        self._tallies.save(slot, total)

    def clear(self, slot: str) -> None:
        self._execute(
            "DELETE FROM tally_claims WHERE slot = ? AND role IN ('returnable', 'awaited')", (slot,)
        )
        if self._totals[slot].amount:
            self._tallies.drop(slot)

    def claim(self, operation: str, claim: Claim) -> None:
        self._claiming[self.tally_id].add(self.tally_id + operation)
        self._execute(
            "INSERT INTO tally_claims (operation, slot, role, data) VALUES (?, ?, ?, ?)",
            (self.tally_id + operation, claim.slot, claim.role, json.encode(claim)),
        )

    def claims(self, operation: str) -> list[Claim]:
        name, claiming = self.tally_id + operation, self._claiming[self.tally_id]
        if name not in claiming:
            return []
        rows = self._execute("SELECT data FROM tally_claims WHERE operation = ?", (name,)).fetchall()
        if not rows:
            claiming.remove(name)
        return [_claim(data) for (data,) in rows]

    def drop_claims(self, operation: str) -> None:
        self._claiming[self.tally_id].discard(self.tally_id + operation)
        self._execute("DELETE FROM tally_claims WHERE operation = ?", (self.tally_id + operation,))

    def is_being_reset(self, slot: str) -> bool:
        query = "SELECT 1 FROM tally_claims WHERE slot = ? AND role = 'resetting' LIMIT 1"
        return self._execute(query, (slot,)).fetchone() is not None

    def rewind(self, ended: str, latest_end: str) -> None:
        span = _span(self.tally_id)
        self._execute("DELETE FROM tally_claims WHERE slot > ? AND slot < ? AND role = 'returnable'", span)
        query = "SELECT slot, seq FROM tally_totals WHERE slot > ? AND slot < ?"
        for slot, seq in self._execute(query, span).fetchall():
            self._tallies.expire(slot, ended)
            late = sum(part for _, part in self.leaving(slot, latest_end, 2**62))
            self._execute("DELETE FROM tally_charges WHERE slot = ? AND ends_at > ?", (slot, latest_end))
            self._totals.pop(slot, None)  # It was read at a time that is no longer past.
            if late:
                total = self._totals[slot]
                total.amount -= late
                total.live -= late
                self.add(slot, late, latest_end, seq)


class Tallies:
    """Every slot and claim starts with the id of its tally. One that is defined anew gets a new id."""

    def __init__(self, database: Database, keyed_digest: Callable[[object], str]) -> None:
        self.database = database
        self._execute = database.execute
        self.totals = Memo(database, self._load, _CACHED_KEYS)
        self.claiming = Memo(database, self._load_claiming)
        """For each tally, the operations that may have claims. Every other outcome is spared a look-up."""
        self.slot: Callable[[str, Key], str] = lru_cache(_CACHED_KEYS)(
            lambda tally_id, key: tally_id + keyed_digest(key)[:32]
        )
        self.being_counted: set[str] = set()
        """The ids of tallies that are not in force yet, and must not be swept away."""

    def in_force(self) -> dict[str, StoredCounter]:
        """By the digest of their definition."""
        rows = self._execute("SELECT definition, tally_id FROM tallies WHERE definition IS NOT NULL")
        return {definition: StoredCounter(self, tally_id) for definition, tally_id in rows}

    def new(self) -> StoredCounter:
        tally_id = secrets.token_hex(6)
        self._execute("INSERT INTO tallies (tally_id) VALUES (?)", (tally_id,))
        return StoredCounter(self, tally_id)

    def put_in_force(self, counter: StoredCounter, definition: str) -> None:
        self._execute("UPDATE tallies SET definition = ? WHERE tally_id = ?", (definition, counter.tally_id))

    def retire_all_but(self, definitions: Collection[str]) -> None:
        for definition in self.in_force().keys() - set(definitions):
            self._execute("UPDATE tallies SET definition = NULL WHERE definition = ?", (definition,))

    def _load(self, slot: str) -> _Total:
        row = self._execute("SELECT amount, seq FROM tally_totals WHERE slot = ?", (slot,)).fetchone()
        if row is None:
            return _Total(0, -1, 0, _NEVER, "", 0)
        query = "SELECT ends_at, amount FROM tally_charges WHERE slot = ? ORDER BY ends_at DESC LIMIT 1"
        last_end, last_amount = self._execute(query, (slot,)).fetchone() or ("", "0")
        amount = parse_amount(row[0])
        return _Total(amount, row[1], amount, self._end_after(slot, ""), last_end, parse_amount(last_amount))

    def _load_claiming(self, tally_id: str) -> set[str]:
        query = "SELECT operation FROM tally_claims WHERE operation > ? AND operation < ?"
        return {operation for (operation,) in self._execute(query, (tally_id, tally_id + _NEVER))}

    def _end_after(self, slot: str, time: str) -> str:
        query = "SELECT min(ends_at) FROM tally_charges WHERE slot = ? AND ends_at > ?"
        return self._execute(query, (slot, time)).fetchone()[0] or _NEVER

    def _sum(self, slot: str, after: str, until: str) -> Amount:
        query = "SELECT amount FROM tally_charges WHERE slot = ? AND ends_at > ? AND ends_at <= ?"
        return sum(parse_amount(amount) for (amount,) in self._execute(query, (slot, after, until)))

    def read_up_to(self, slot: str, total: _Total, now: str) -> None:
        if total.last_end <= now:
            total.live, total.next_end = 0, _NEVER
        else:
            total.live -= self._sum(slot, total.read_at, now)
            total.next_end = self._end_after(slot, now)
        total.read_at = now

    def save(self, slot: str, total: _Total) -> None:
        if total.amount:
            self.database.defer(
                "INSERT INTO tally_totals (slot, amount, seq) VALUES (?, ?, ?)"
                " ON CONFLICT (slot) DO UPDATE SET amount = excluded.amount, seq = excluded.seq",
                slot,
                (slot, str(total.amount), total.seq),
            )
        else:
            self.drop(slot)

    def drop(self, slot: str) -> None:
        self._execute("DELETE FROM tally_totals WHERE slot = ?", (slot,))
        self._execute("DELETE FROM tally_charges WHERE slot = ?", (slot,))
        self.totals.pop(slot, None)

    def expire(self, slot: str, now: str) -> None:
        total = self.totals[slot]
        if total.next_end <= now:
            self.read_up_to(slot, total, now)
        total.amount -= self._sum(slot, "", now)
        self._execute("DELETE FROM tally_charges WHERE slot = ? AND ends_at <= ?", (slot, now))
        self.save(slot, total)

    def sweep(self, now: str, limit: int) -> int:
        """Removes up to `limit` rows that count no more, and says how many."""
        query = "SELECT slot, ends_at FROM tally_charges WHERE ends_at <= ? ORDER BY ends_at LIMIT ?"
        due = self._execute(query, (now, limit)).fetchall()
        for slot, ends_at in dict(due).items():
            self.expire(slot, ends_at)
        removed = len(due)
        for (tally_id,) in self._execute("SELECT tally_id FROM tallies WHERE definition IS NULL").fetchall():
            if tally_id not in self.being_counted:
                removed += self._remove(tally_id, limit - removed)
        return removed

    def _remove(self, tally_id: str, limit: int) -> int:
        removed = 0
        for table, first, key in _RETIRED_ROWS:
            removed += self._execute(
                f"DELETE FROM {table} WHERE ({key}) IN"
                f" (SELECT {key} FROM {table} WHERE {first} > ? AND {first} < ? LIMIT ?)",
                (*_span(tally_id), limit - removed),
            ).rowcount
        if removed < limit:
            self._execute("DELETE FROM tallies WHERE tally_id = ?", (tally_id,))
        return removed


_RETIRED_ROWS = (
    ("tally_charges", "slot", "slot, ends_at"),
    ("tally_totals", "slot", "slot"),
    ("tally_claims", "operation", "operation, slot, role"),
)


def _span(tally_id: str) -> tuple[str, str]:
    return tally_id, tally_id + "z"
