"""Step 11 of verification: the tallies, added up again from the receipts, against what Cedar was told."""

from collections.abc import Callable, Iterable

import msgspec
from duckdb import DuckDBPyConnection as Connection
from msgspec.structs import replace

from broker.audit.decisions import is_masked_call, policy_of
from broker.audit.findings import Findings, Step
from broker.audit.recount import blind_until, counted_bodies
from broker.domain.errors import quoted
from broker.domain.facts import ChainedGrant, Facts
from broker.domain.receipts import Receipt
from broker.policy.counting import Counting, is_tally_fault
from broker.policy.engine import Policy
from broker.policy.rules import TALLIES
from broker.policy.tallies import Tally
from broker.review.counters import MemoryCounter, Roster

_SWEEP_RECEIPTS = 50_000

_decode = msgspec.json.Decoder(Receipt).decode


class Tallies:
    """Give it every receipt, in order, each before `roster` follows it."""

    def __init__(
        self, connection: Connection, document: Callable[[str], str], roster: Roster, findings: Findings
    ) -> None:
        self._connection = connection
        self._document = document
        self._roster = roster
        self._findings = findings
        self._digest: str | None = None
        self._counting: Counting | None = None
        self._counters: dict[str, MemoryCounter] = {}
        """By the digest of their definition."""
        self._policy: Policy | None = None
        self._blind_until: dict[str, str] = {}
        """By the same digest: until when its values rest on erased receipts."""
        self.unchecked = 0

    def adopt(self, digest: str, seq: int) -> None:
        """As in the host, a tally goes on if its definition stays, and else starts from the record."""
        self._digest, document = digest, self._document(digest)
        if TALLIES not in document:  # Then its rules need not be parsed.
            self._counting, self._counters = None, {}
            return
        policy = self._policy = policy_of(document)
        new = [tally for tally in policy.tallies.values() if tally.definition not in self._counters]
        known = self._counters | self._count_from_start(policy, new, seq)
        self._counters = {tally.definition: known[tally.definition] for tally in policy.tallies.values()}
        by_name = {name: known[tally.definition] for name, tally in policy.tallies.items()}
        self._counting = Counting(policy, by_name, self._roster.matching)

    def _count_from_start(self, policy: Policy, tallies: list[Tally], stop: int) -> dict[str, MemoryCounter]:
        counters, roster = {tally.name: MemoryCounter() for tally in tallies}, Roster()
        counting = Counting(policy, counters, roster.matching)
        for bodies, _ in counted_bodies(self._connection, policy, tallies, 0, stop if tallies else 0):
            for body in bodies:
                try:
                    receipt = _decode(body)
                except msgspec.DecodeError:
                    continue  # Step 9 has reported it.
                roster.follow(receipt)
                counting.follow(receipt)
                self._note_erased(policy, tallies, receipt)
        return {tally.definition: counters[tally.name] for tally in tallies}

    def _note_erased(self, policy: Policy, tallies: Iterable[Tally], receipt: Receipt) -> None:
        for tally in tallies if receipt.erased else ():
            known = self._blind_until.get(tally.definition, "")
            self._blind_until[tally.definition] = max(known, blind_until(policy, tally, receipt))

    def add(self, receipt: Receipt) -> None:
        if self._counting is None or self._policy is None:
            return
        self._note_erased(self._policy, self._policy.tallies.values(), receipt)
        if receipt.facts and receipt.policy_digest != self._digest:
            self._fault(receipt, "was not decided under the policy set in force")
        elif receipt.facts and not is_masked_call(receipt):
            self._check(receipt, receipt.facts, self._policy, self._counting)
        self._counting.follow(receipt)
        if receipt.seq % _SWEEP_RECEIPTS == 0 and receipt.facts:
            for counter in self._counters.values():
                counter.sweep(receipt.facts.now)

    def _check(self, receipt: Receipt, facts: Facts, policy: Policy, counting: Counting) -> None:
        blank = replace(facts, chain=tuple(ChainedGrant(g.grant, g.used) for g in facts.chain), faults=())
        true = counting.read(blank, f"{receipt.client_id}/{receipt.operation_id}")
        blind = {
            name
            for name in (true.chain[0].tally if true.chain else ())
            if facts.now < self._blind_until.get(policy.tallies[name].definition, "")
        }
        self.unchecked += bool(blind)
        for told, link in zip(facts.chain, true.chain, strict=True):
            for name in sorted({*told.tally, *link.tally} - blind) if told.tally != link.tally else ():
                if (recorded := told.tally.get(name, "absent")) != (value := link.tally.get(name, "absent")):
                    self._fault(
                        receipt,
                        f"was decided as if the tally {quoted(name)} were {quoted(recorded)} for grant "
                        f"{quoted(link.grant.grant_id)}, but the receipts make it {quoted(value)}",
                    )
        if (faults := tuple(filter(is_tally_fault, facts.faults))) != true.faults:
            self._fault(
                receipt, f"records the faults {list(faults)}, but the tallies give {list(true.faults)}"
            )

    def _fault(self, receipt: Receipt, message: str) -> None:
        self._findings.add(Step.TALLIES, f"receipt {receipt.seq} {message}", receipt.seq)
