"""Tallies in memory, for whoever follows a record or an imagined history away from the host.

It shares nothing with the sums in the state, so `verify --deep` checks those.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice

from broker.domain.grants import Person, User
from broker.domain.inbox import is_user
from broker.domain.receipts import Receipt
from broker.domain.tallies import Amount, Claim, Key

_CHANGES_OF_PEOPLE = ("add_person", "set_groups", "set_email", "remove_person")


def is_erased_change_of_people(receipt: Receipt) -> bool:
    return bool(receipt.erased) and receipt.kind == "owner" and receipt.tool in _CHANGES_OF_PEOPLE


class MemoryCounter:
    """The `Counter` of domain/tallies.py."""

    def __init__(self) -> None:
        self._totals: dict[str, Amount] = defaultdict(int)
        self._charges: dict[str, deque[tuple[str, Amount]]] = defaultdict(deque)
        self._claims: dict[str, list[Claim]] = {}

    def slot(self, key: Key) -> str:
        return repr(key)

    def value(self, slot: str, now: str) -> Amount:
        charges = self._charges.get(slot)
        while charges and charges[0][0] <= now:
            self._totals[slot] -= charges.popleft()[1]
        return self._totals.get(slot, 0)

    def sweep(self, now: str) -> None:
        """Forgets the keys whose charges have all ended."""
        for slot in [slot for slot in self._totals if not self.value(slot, now)]:
            del self._totals[slot]
            self._charges.pop(slot, None)

    def leaving(self, slot: str, now: str, limit: int) -> list[tuple[str, Amount]]:
        self.value(slot, now)
        return list(islice(self._charges.get(slot, ()), limit))

    def add(self, slot: str, amount: Amount, ends_at: str | None, seq: int) -> None:
        self._totals[slot] += amount
        if ends_at:
            charges = self._charges[slot]
            if not self._adjust(slot, amount, ends_at):
                charges.append((ends_at, amount))
            if len(charges) > 1 and charges[-2][0] > charges[-1][0]:
                self._charges[slot] = deque(sorted(charges))

    def take_back(self, slot: str, amount: Amount, ends_at: str | None) -> None:
        if ends_at is None or self._adjust(slot, -amount, ends_at):
            self._totals[slot] -= amount

    def _adjust(self, slot: str, change: Amount, ends_at: str) -> bool:
        charges = self._charges[slot]
        for back, (end, amount) in enumerate(reversed(charges), 1):
            if end == ends_at:
                charges[-back] = (end, amount + change)
            if end <= ends_at:
                return end == ends_at
        return False

    def clear(self, slot: str) -> None:
        self._totals.pop(slot, None)
        self._charges.pop(slot, None)
        for claims in self._claims.values():
            claims[:] = [c for c in claims if c.slot != slot or c.role not in ("returnable", "awaited")]

    def claim(self, operation: str, claim: Claim) -> None:
        self._claims.setdefault(operation, []).append(claim)

    def claims(self, operation: str) -> list[Claim]:
        return self._claims.get(operation, [])

    def drop_claims(self, operation: str) -> None:
        self._claims.pop(operation, None)

    def is_being_reset(self, slot: str) -> bool:
        return any(Claim("resetting", slot) in claims for claims in self._claims.values())

    def rewind(self, ended: str, latest_end: str) -> None:
        for claims in self._claims.values():
            claims[:] = [claim for claim in claims if claim.role != "returnable"]
        for slot, charges in self._charges.items():
            self.value(slot, ended)
            self._charges[slot] = deque((min(end, latest_end), amount) for end, amount in charges)


class Roster:
    """The workspace's people, as they were at each point of the record."""

    def __init__(self, present: Iterable[Person] = ()) -> None:
        """The `present` people stand in for those whose receipts were erased."""
        self._people: dict[str, Person] = {}
        self._present = {person.name: person for person in present}
        self.is_whole = True

    def follow(self, receipt: Receipt) -> None:
        if is_erased_change_of_people(receipt):
            self._people, self.is_whole = self._present | self._people, False
        if receipt.kind != "owner" or receipt.status != "succeeded" or not (detail := receipt.detail):
            return
        if receipt.tool == "remove_person":
            named = str((detail.arguments or {}).get("name")).strip().casefold()
            self._people = {
                name: person
                for name, person in self._people.items()
                if named not in (name.casefold(), (person.email or name).casefold())
            }
        elif detail.person:
            self._people[detail.person.name] = detail.person

    def get(self, name: str) -> Person | None:
        return self._people.get(name)

    def matching(self, user: User) -> Person | None:
        return next((person for person in self._people.values() if is_user(person, user)), None)
