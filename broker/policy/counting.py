"""How tallies follow from receipts.

A tally changes only in `follow`, by one receipt at a time, so its value is a function of the record. The host
follows each receipt in the transaction that writes it. A new tally, `verify --deep`, a replay and a policy
test follow receipts that already exist, with the same code, and so arrive at the same values.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from math import ceil
from typing import Any, NamedTuple

from msgspec import json
from msgspec.structs import replace

from broker.arguments.cedar_types import InvalidFact, decimal_text
from broker.domain.digests import digest
from broker.domain.errors import quoted
from broker.domain.facts import ChainedGrant, Facts, Verdict
from broker.domain.grants import Person, User
from broker.domain.receipts import Receipt
from broker.domain.tallies import Amount, Claim, Counter, Key, parse_amount
from broker.policy.engine import Policy
from broker.policy.tallies import BYTES, Tally, covers

CLOCK_RESET = "clock_reset"
LOOK_AHEAD = 1_000
"""The most charges of one key that are read to learn when a call could pass."""

PersonOf = Callable[[User], Person | None]

_LONGEST = 2**63 - 1
_FAULT = "the tally "
_UNDONE = ("failed", "cancelled")


class _Part(NamedTuple):
    """What calls of one tool, with the same labels, have to do with one tally."""

    tally: Tally
    counter: Counter
    counts: bool
    resets: bool
    returnable: bool
    """A failure gives the call back. An external tool's failure is only its client's word."""


class Counting:
    def __init__(self, policy: Policy, counters: Mapping[str, Counter], person_of: PersonOf) -> None:
        """It knows only the tallies that `counters` names."""
        self._policy = policy
        self._person_of = person_of
        self._tallies = [(policy.tallies[name], counter) for name, counter in counters.items()]
        self._with_claims = [
            (tally, counter)
            for tally, counter in self._tallies
            if tally.counts != "admitted" or (tally.sum == BYTES and tally.reads_input_key)
        ]
        self._parts = lru_cache(8192)(self._parts_of)

    def _parts_of(self, action: str, tool: str, labels: tuple[str, ...]) -> list[_Part]:
        groups = found.groups if (found := self._policy.actions.get(tool)) else ()
        read, parts = self._policy.needs(action, tool).tallies, []
        for tally, counter in self._tallies:
            counts = covers(tally.tools, tool, groups, labels) and (action == "call" or tally.sum == BYTES)
            resets = action == "call" and covers(tally.reset_by, tool, groups, labels)
            returnable = tally.counts == "unless_failed" and "external" not in groups
            if counts or resets or tally.name in read:
                parts.append(_Part(tally, counter, counts, resets, returnable))
        return parts

    def read(self, facts: Facts, operation: str = "") -> Facts:
        """`facts` with each grant's values. A key or a summand that is missing is a fault, and so denies."""
        if not (self._tallies and (parts := self._parts(facts.action, facts.tool, facts.labels))):
            return facts
        values: list[dict[str, int | str]] = [{} for _ in facts.chain]
        faults = facts.faults
        for part in parts:
            try:
                exact = self._exact(part, facts, operation)
            except InvalidFact as fault:
                faults, exact = (*faults, f"{_FAULT}`{part.tally.name}` {fault}"), [(None, 0)] * len(values)
            for own, (_, amount) in zip(values, exact, strict=True):
                own[part.tally.name] = self.rounded(part.tally, amount)
        chain = [
            ChainedGrant(link.grant, link.used, own) for link, own in zip(facts.chain, values, strict=True)
        ]
        return replace(facts, chain=tuple(chain), faults=faults)

    def rounded(self, tally: Tally, amount: Amount) -> int | str:
        is_decimal = self._policy.tally_types[tally.name] == "decimal"
        return decimal_text(amount) if is_decimal else min(ceil(amount), _LONGEST)

    def _exact(self, part: _Part, facts: Facts, operation: str) -> list[tuple[str | None, Amount]]:
        """For each grant of the chain: the slot that its value rests on, if any, and the value."""
        tally, counter, counts, resets, _ = part
        own = _summand(tally, facts) if counts else 0
        own = 0 if tally.counts == "succeeded" else own
        slots = self._slots(part, facts, operation)
        if resets or not slots:
            return [(None, own)] * len(facts.chain)
        return [(slot, counter.value(slot, facts.now) + own) for slot in slots]

    def _slots(self, part: _Part, facts: Facts, operation: str) -> list[str]:
        """One for each grant of the chain. None for a key of arguments, once the call has ended."""
        tally, counter = part.tally, part.counter
        inputs: list[str] = []
        if tally.reads_input_key and facts.action == "call":
            inputs = _input_parts(tally, facts)
        elif tally.reads_input_key:
            if not (kept := [claim for claim in counter.claims(operation) if claim.role == "unreleased"]):
                return []
            inputs = kept[0].slot.split()
        return [counter.slot(self.key(tally, link, facts.user, inputs)) for link in facts.chain]

    def key(self, tally: Tally, link: ChainedGrant, user: User | None, inputs: list[str]) -> Key:
        remaining, parts = iter(inputs), []
        for name in tally.per_names:
            match name:
                case "client":
                    parts.append(link.grant.client_id)
                case "grant":
                    parts.append(link.grant.grant_id)
                case "user":
                    parts.append(user_part(user and (self._person_of(user) or user)))
                case "tenant":
                    parts.append(tenant_part(user.tenant if user else None))
                case _:
                    parts.append(next(remaining))
        return tuple(parts)

    def follow(self, receipt: Receipt) -> None:
        """Give it every receipt, in order."""
        facts, operation = receipt.facts, f"{receipt.client_id}/{receipt.operation_id}"
        if facts and (receipt.decision == "allow" or receipt.transmitted_bytes):
            step = self._admit if facts.action == "call" else self._release
            for part in self._parts(facts.action, facts.tool, facts.labels):
                if part.counts or part.resets:
                    with suppress(InvalidFact):  # Only a call from before the tally was defined can lack one.
                        step(part, facts, operation, receipt)
        if receipt.kind == "outcome":
            for tally, counter in self._with_claims:
                _end(tally, counter, operation, receipt)
        elif receipt.kind == "owner" and receipt.detail:
            self._follow_owner(receipt)

    def _admit(self, part: _Part, facts: Facts, operation: str, receipt: Receipt) -> None:
        tally, counter, counts, resets, _ = part
        if counts and tally.sum == BYTES and tally.reads_input_key:
            counter.claim(operation, Claim("unreleased", " ".join(_input_parts(tally, facts))))
        for slot in self._slots(part, facts, operation) if resets else ():
            counter.clear(slot)
        if not ((amount := _summand(tally, facts) if counts else 0) or resets):
            return
        slots, ends_at = dict.fromkeys(self._slots(part, facts, operation)), tally.ends_at(facts.now)
        for slot in slots:
            if tally.counts == "succeeded":
                if amount and not (tally.reset_by and counter.is_being_reset(slot)):
                    counter.claim(operation, Claim("awaited", slot, str(amount)))
                if resets:
                    counter.claim(operation, Claim("resetting", slot))
            elif amount:
                counter.add(slot, amount, ends_at, receipt.seq)
                if part.returnable:
                    counter.claim(operation, Claim("returnable", slot, str(amount), ends_at))

    def _release(self, part: _Part, facts: Facts, operation: str, receipt: Receipt) -> None:
        tally, status = part.tally, receipt.status
        undone = part.returnable and status in _UNDONE
        if not undone and (tally.counts != "succeeded" or status == "succeeded"):
            for slot in dict.fromkeys(self._slots(part, facts, operation)):
                part.counter.add(slot, receipt.transmitted_bytes, tally.ends_at(facts.now), receipt.seq)

    def _follow_owner(self, receipt: Receipt) -> None:
        assert receipt.detail is not None
        reset, times = receipt.detail.key_reset, receipt.detail.arguments or {}
        for tally, counter in self._tallies:
            if reset and (reset.tally, reset.per) == (tally.name, tally.per_names):
                counter.clear(counter.slot(reset.key))
            if receipt.detail.event == CLOCK_RESET and (latest_end := tally.ends_at(times["to"])):
                counter.rewind(times["from"], latest_end)

    def retry_at(self, facts: Facts, verdict: Verdict, operation: str = "") -> str | None:
        """When enough will have left the windows for these rules to let the same call through, if known.

        Cedar is asked, with the values as they will then be if nothing more is charged.
        """
        rules = [self._policy.rule(rule.id) for rule in verdict.rules if not rule.approver]
        if verdict.errors or not (rules and all(rule and rule.tallies for rule in rules)):
            return None
        series = list(self._series(facts, operation))
        times = sorted({end for *_, leaving in series for end, _ in leaving})

        def passes(time: str) -> bool:
            values = [dict(link.tally) for link in facts.chain]
            for level, tally, amount, leaving in series:
                left = amount - sum(part for end, part in leaving if end <= time)
                values[level][tally.name] = self.rounded(tally, left)
            chain = tuple(replace(link, tally=own) for link, own in zip(facts.chain, values, strict=True))
            return self._policy.decide(replace(facts, chain=chain)).decision != "deny"

        if not (times and passes(times[-1])):
            return None
        return times[bisect_left(times, True, hi=len(times) - 1, key=passes)]

    def _series(
        self, facts: Facts, operation: str
    ) -> Iterator[tuple[int, Tally, Amount, list[tuple[str, Amount]]]]:
        for part in self._parts(facts.action, facts.tool, facts.labels):
            for level, (slot, amount) in enumerate(self._exact(part, facts, operation)):
                if slot and part.tally.window:
                    yield level, part.tally, amount, part.counter.leaving(slot, facts.now, LOOK_AHEAD)


def _end(tally: Tally, counter: Counter, operation: str, receipt: Receipt) -> None:
    if not (claims := counter.claims(operation)):
        return
    counter.drop_claims(operation)
    for claim in claims:
        if claim.role == "awaited" and receipt.status == "succeeded":
            counter.add(
                claim.slot, parse_amount(claim.amount), tally.ends_at(receipt.recorded_at), receipt.seq
            )
        elif claim.role == "returnable" and receipt.status in _UNDONE:
            counter.take_back(claim.slot, parse_amount(claim.amount), claim.ends_at)


def is_tally_fault(fault: str) -> bool:
    return fault.startswith(_FAULT)


def user_part(user: Person | User | None) -> str:
    if isinstance(user, Person):
        return f"person:{user.name}"
    return f"user:{json.encode([user.tenant, user.id]).decode()}" if user else ""


def tenant_part(tenant: str | None) -> str:
    return "" if tenant is None else f"tenant:{tenant}"


def input_part(value: object) -> str:
    """To a tool, 7 and 7.0 are one number. "7" is something else."""
    return digest(int(value) if isinstance(value, float) and value.is_integer() else value)


def argument(facts: Facts, field: str | None) -> Any:
    """The value of `input.a.b`, or None."""
    value: Any = facts.input if field else None
    for step in (field or "").split(".")[1:]:
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _input_parts(tally: Tally, facts: Facts) -> list[str]:
    parts = []
    for field in tally.key_fields(facts.tool):
        if not isinstance(value := argument(facts, field), str | int | float):
            raise InvalidFact(f"is kept by {quoted(field or 'an argument')}, which the call does not give")
        parts.append(input_part(value))
    return parts


def _summand(tally: Tally, facts: Facts) -> Amount:
    if tally.sum is None:
        return 1
    if tally.sum.startswith("cost."):
        cost: int = getattr(facts.cost, tally.sum.removeprefix("cost."))
        return cost
    value = argument(facts, tally.sum)
    if type(value) not in (int, float) or value < 0:
        raise InvalidFact(
            f"sums `{tally.sum}`, which is {'missing' if value is None else 'negative or no number'}"
        )
    # By its shortest text, which is the number that was sent: 0.1 is a tenth, not the float nearest to that.
    return value if isinstance(value, int) else Fraction(repr(value))
