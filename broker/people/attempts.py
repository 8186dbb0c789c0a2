"""A bound on what needs no credential: registering, signing in and asking for tokens."""

from collections import Counter
from collections.abc import Hashable

from broker.domain.errors import Refusal
from broker.gate.clock import Clock

_MOST_PARTIES = 10_000


class Attempts:
    def __init__(self, clock: Clock, per_minute: int) -> None:
        self._clock = clock
        self._per_minute = per_minute
        self._minute = 0.0
        self._made: Counter[Hashable] = Counter()

    def count(self, what: str, party: Hashable) -> None:
        if (minute := self._clock.elapsed_s() // 60) != self._minute:
            self._minute = minute
            self._made.clear()
        made = self._made[what, party]
        if made >= self._per_minute or (not made and len(self._made) >= _MOST_PARTIES):
            raise Refusal("rate_limited", f"there were too many {what}", "try again in a minute")
        self._made[what, party] += 1
