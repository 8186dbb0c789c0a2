"""Follows the record in order, to work out the labels and tallies that other rules would have had.

A call that those rules deny counts no further. One that they newly allow counts as admitted, with an
outcome that is unknown. One that they newly put to a person counts as it ran.
"""

from collections import defaultdict

from msgspec.structs import replace

from broker.domain.facts import Decision, Facts
from broker.domain.receipts import Receipt
from broker.policy.counting import Counting
from broker.review.counters import MemoryCounter, Roster
from broker.review.recorded import Judge, added_labels


class Follower:
    """For each receipt in order: have its facts `completed` if it has any, and then `follow` it."""

    def __init__(self, judge: Judge) -> None:
        self._policy = judge.policy
        self._roster = Roster()
        counters = {name: MemoryCounter() for name in judge.policy.tallies}
        self._counting = Counting(judge.policy, counters, self._roster.matching)
        self._by_rules = added_labels(judge.policy).union(*(s.added_labels for s in judge.sets.values()))
        """The labels in `seen` that are worked out. All others stay as recorded."""
        self._seen: dict[tuple[str, str | None], set[str]] = defaultdict(set)
        self._labels: dict[str, tuple[str, ...]] = {}
        self._denied: set[str] = set()

    @property
    def is_needed(self) -> bool:
        return bool(self._policy.tallies or self._by_rules)

    def completed(self, receipt: Receipt, facts: Facts) -> Facts:
        operation = _operation(receipt)
        if self._by_rules:
            seen = {*facts.seen} - self._by_rules
            seen.update(*(self._seen.get(subject, ()) for subject in _subjects(facts)))
            facts = replace(facts, seen=tuple(sorted(seen)))
        if facts.action == "call":
            facts = self._policy.labelled(facts)
        elif operation in self._labels:
            facts = replace(facts, labels=self._labels[operation])
        chain = tuple(replace(link, tally={}) if link.tally else link for link in facts.chain)
        return self._counting.read(replace(facts, chain=chain), operation)

    def follow(self, receipt: Receipt, facts: Facts | None, decision: Decision | None) -> None:
        """`decision` is that of the other rules. None leaves the receipt as it was recorded."""
        operation = _operation(receipt)
        self._roster.follow(receipt)
        if receipt.kind == "owner" and receipt.tool == "clear_seen" and receipt.status == "succeeded":
            for subject in [subject for subject in self._seen if subject[0] == receipt.client_id]:
                del self._seen[subject]
        if facts and facts.action == "call":
            self._follow_call(replace(receipt, facts=facts), facts, decision or receipt.decision)
        elif operation not in self._denied:
            size = receipt.transmitted_bytes
            if facts and decision:
                size = facts.cost.transmission_bytes if decision == "allow" else 0
            self._counting.follow(replace(receipt, facts=facts, transmitted_bytes=size))
        elif receipt.kind == "outcome":
            self._denied.remove(operation)

    def _follow_call(self, receipt: Receipt, facts: Facts, decision: Decision | None) -> None:
        ran = receipt.decision == "allow"
        if ran and decision == "deny":
            self._denied.add(_operation(receipt))
        elif ran or (receipt.decision, decision) == ("deny", "allow"):
            self._counting.follow(replace(receipt, decision="allow"))
            if not ran:
                self._counting.follow(replace(receipt, kind="outcome", facts=None, status="unknown"))
            if labels := self._by_rules.intersection(facts.labels):
                self._labels[_operation(receipt)] = facts.labels
                for subject in _subjects(facts):
                    self._seen[subject] |= labels


def _operation(receipt: Receipt) -> str:
    return f"{receipt.client_id}/{receipt.operation_id}"


def _subjects(facts: Facts) -> list[tuple[str, str | None]]:
    """As in the state, labels stick to each client of the chain, and to the root of the tree of grants."""
    clients: list[tuple[str, str | None]] = [(link.grant.client_id, None) for link in facts.chain]
    return clients + [(root.grant.client_id, root.grant.grant_id) for root in facts.chain[-1:]]
