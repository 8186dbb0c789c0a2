"""The stored counter and the one in memory, held against a list of charges that is summed at each reading."""

from collections import Counter
from contextlib import closing, suppress
from fractions import Fraction
from random import Random

import pytest

from broker.domain.times import to_text
from broker.review.counters import MemoryCounter
from broker.state.store import Store, create_state
from tests.postgres import location

KEYS = [("a",), ("b",)]
WINDOWS = {
    "sliding": lambda now: to_text(now + 12),
    "calendar": lambda now: to_text(now - now % 15 + 15),
    "for good": lambda now: None,
}


class Trial:
    def __init__(self, store, ends_at):
        self.store, self.ends_at, self.random = store, ends_at, Random(0)
        self.stored = store.tallies.new()
        self.counters = [self.stored, MemoryCounter()]
        self.now, self.charges, self.returnable = 10_000, [], []

    def each(self, method, key, *arguments):
        return [getattr(counter, method)(counter.slot(key), *arguments) for counter in self.counters]

    def live(self):
        return [(key, amount, end) for key, amount, end in self.charges if (end or "~") > to_text(self.now)]

    def add(self, key):
        amount = self.random.choice([1, 7, Fraction(1, 10), 10**30])
        # A release may be timed from before the latest charge.
        self.charges.append(
            charge := (key, amount, self.ends_at(self.now - self.random.choice([0, 0, 0, 2])))
        )
        self.returnable.append(charge)
        self.each("add", *charge, 0)

    def take_back(self, _):
        if self.returnable:
            charge = self.returnable.pop(self.random.choice([0, -1]))
            self.charges.remove(charge)
            self.each("take_back", *charge)

    def clear(self, key):
        self.charges = [charge for charge in self.charges if charge[0] != key]
        self.returnable = [charge for charge in self.returnable if charge[0] != key]
        self.each("clear", key)

    def wait(self, _):
        self.now += self.random.choice([1, 1, 2, 5, 13])

    def sweep(self, _):
        self.store.tallies.sweep(to_text(self.now), self.random.choice([1, 2, 100]))
        self.counters[1].sweep(to_text(self.now))

    def forget(self, _):
        self.store.tallies.totals.clear()

    def roll_back(self, key):
        with suppress(LookupError), self.store.database:
            self.stored.add(self.stored.slot(key), 5, self.ends_at(self.now), 0)
            self.store.tallies.sweep(to_text(self.now), 100)
            raise LookupError

    def set_the_clock_back(self, _):
        before = self.now - self.random.choice([3, 40])
        if latest := self.ends_at(before):
            for counter in self.counters:
                counter.rewind(to_text(self.now), latest)
            self.charges = [(key, amount, min(end, latest)) for key, amount, end in self.live()]
            self.now, self.returnable = before, []

    def read(self, key):
        mine = [(amount, end) for own, amount, end in self.live() if own == key]
        total, now = sum(amount for amount, _ in mine), to_text(self.now)
        assert self.each("value", key, now) == [total] * 2
        for leaving in self.each("leaving", key, now, 100):
            assert leaving == sorted(leaving, key=lambda charge: charge[0])
            assert by_end(leaving) == by_end((end, amount) for amount, end in mine if end)
        return "charged" if total else "at zero"


def by_end(charges):
    return sum((Counter({end: amount}) for end, amount in charges), Counter())


@pytest.mark.anyio
@pytest.mark.parametrize("window", WINDOWS)
async def test_both_counters_agree_with_a_plain_sum(tmp_path, window):
    create_state(location(tmp_path))
    with closing(Store(location(tmp_path))) as store:
        with store.database:
            trial = Trial(store, WINDOWS[window])
            store.tallies.put_in_force(trial.stored, "definition")
            weights = {"add": 10, "read": 8, "wait": 5, "take_back": 3, "sweep": 3, "forget": 2}
            steps = [*Counter(weights, clear=1, roll_back=1, set_the_clock_back=1).elements()]
            found = Counter(
                getattr(trial, step)(trial.random.choice(KEYS))
                for step in trial.random.choices(steps, k=5000)
            )
            assert min(found["charged"], found["at zero"]) > 50

            store.tallies.sweep(to_text(trial.now + 100), 10**6)
            left = store.database.execute(
                "SELECT slot FROM tally_totals UNION SELECT slot FROM tally_charges"
            )
            assert window == "for good" or left.fetchall() == []
        await store.database.durable()
