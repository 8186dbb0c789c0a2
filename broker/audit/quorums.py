"""Step 12 of verification: a `@quorum` rule was lifted only by that many different people."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from broker.audit.decisions import policy_of
from broker.audit.findings import Findings, Step
from broker.domain.errors import quoted
from broker.domain.facts import Facts
from broker.domain.grants import Person
from broker.domain.inbox import is_user
from broker.domain.receipts import Receipt
from broker.policy.rules import SourceRule
from broker.review.counters import Roster


@dataclass
class _Votes:
    quorum: int = 0
    """As it was at the latest vote. A rule that has been lifted stays so when its quorum is raised."""
    members: dict[str, Person] = field(default_factory=dict)
    """Those who approved, and were still in the group then."""


class Quorums:
    """Give it every receipt, in order."""

    def __init__(self, document: Callable[[str], str], roster: Roster, findings: Findings) -> None:
        self._document = document
        self._roster = roster
        self._findings = findings
        self._digest: str | None = None
        self._votes: dict[tuple[str | None, str | None], dict[str, _Votes]] = {}
        """For each call that waits, by rule."""

    def adopt(self, digest: str) -> None:
        self._digest = digest

    def add(self, receipt: Receipt) -> None:
        if receipt.facts and receipt.facts.approvals:
            self._check(receipt, receipt.facts)
        if receipt.kind == "approval" and receipt.detail and receipt.detail.event == "approved":
            self._count(receipt, receipt.detail.by or "")
        elif self._votes and receipt.status != "pending_approval":
            self._votes.pop((receipt.client_id, receipt.operation_id), None)

    def _rule(self, digest: str | None, name: str) -> SourceRule | None:
        return policy_of(self._document(digest)).rule(name) if digest else None

    def _count(self, receipt: Receipt, actor: str) -> None:
        by_rule = self._votes.setdefault((receipt.client_id, receipt.operation_id), defaultdict(_Votes))
        role, _, name = actor.partition(":")
        voter = [name] if role == "person" else []
        for rule_id in receipt.rules:
            votes, rule = by_rule[rule_id], self._rule(self._digest, rule_id)
            votes.quorum = rule.quorum if rule else 0
            if not self._roster.is_whole:  # Then only their number can be checked.
                votes.members |= {name: Person(name=name) for name in voter}
                continue
            people = filter(None, map(self._roster.get, [*votes.members, *voter]))
            votes.members = {one.name: one for one in people if rule and rule.approver in one.groups}

    def _check(self, receipt: Receipt, facts: Facts) -> None:
        by_rule = self._votes.get((receipt.client_id, receipt.operation_id), {})
        for rule_id in facts.approvals:
            if not ((rule := self._rule(receipt.policy_digest, rule_id)) and rule.quorum):
                continue
            votes = by_rule.get(rule_id) or _Votes(rule.quorum)
            counted = sum(not (facts.user and is_user(one, facts.user)) for one in votes.members.values())
            if counted < votes.quorum:
                message = (
                    f"receipt {receipt.seq} lifts {quoted(rule_id)}, which needs {votes.quorum} different "
                    f"members of {quoted(rule.approver)}, but the record has the approval of {counted}"
                )
                self._findings.add(Step.QUORUMS, message, receipt.seq)
