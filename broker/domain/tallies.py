"""What a tally is kept in. The host keeps it in the state; verifying and reviewing keep it in memory."""

from fractions import Fraction
from typing import Literal, Protocol

from msgspec import Struct

Amount = int | Fraction
"""Exact, so that a thousand times 0.1 is 100."""
Key = tuple[str, ...]
"""One part for each item of a tally's `per`."""


class Claim(Struct, frozen=True):
    """What an unfinished operation has to do with one key of a tally."""

    role: Literal["returnable", "awaited", "resetting", "unreleased"]
    """`returnable` is charged, and given back on failure. `awaited` is charged on success. `resetting` keeps
    calls that overlap it from being awaited. `unreleased` keeps the key's `input` parts for the release."""
    slot: str
    amount: str = "0"
    ends_at: str | None = None


class KeyReset(Struct, frozen=True):
    """In the receipt of an owner's reset."""

    tally: str
    per: tuple[str, ...]
    key: Key


class Counter(Protocol):
    """One tally's sums. A charge counts until its `ends_at`, or for good if that is None."""

    def slot(self, key: Key) -> str:
        """The name under which the key is kept."""

    def value(self, slot: str, now: str) -> Amount: ...

    def leaving(self, slot: str, now: str, limit: int) -> list[tuple[str, Amount]]:
        """The charges that end next, in order."""

    def add(self, slot: str, amount: Amount, ends_at: str | None, seq: int) -> None: ...

    def take_back(self, slot: str, amount: Amount, ends_at: str | None) -> None:
        """Does nothing if that charge has already left."""

    def clear(self, slot: str) -> None:
        """Drops its charges, and its `returnable` and `awaited` claims."""

    def claim(self, operation: str, claim: Claim) -> None: ...

    def claims(self, operation: str) -> list[Claim]: ...

    def drop_claims(self, operation: str) -> None: ...

    def is_being_reset(self, slot: str) -> bool: ...

    def rewind(self, ended: str, latest_end: str) -> None:
        """Drops the charges that end by `ended` and all `returnable` claims. The rest end by `latest_end`."""


def parse_amount(text: str) -> Amount:
    return Fraction(text) if "/" in text else int(text)
