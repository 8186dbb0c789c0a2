"""Step 9 of verification: Cedar, given a receipt's facts and policy set, answers what the receipt says.

The rules are put to Cedar as they are written, so that a fault in the gate's rewriting is not repeated.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import msgspec

from broker.domain.errors import quoted
from broker.domain.facts import Facts, Verdict
from broker.domain.receipts import Receipt
from broker.policy.engine import Policy
from broker.policy.plain import Plain

_decode = msgspec.json.Decoder(Receipt).decode
_policy = lru_cache(8)(Policy.from_document)


def decide_again(document: str, bodies: list[str]) -> list[tuple[int, str]]:
    """What is wrong, by seq. A pure function, so that a worker process can run it."""
    policy = _policy(document, Plain)
    return [
        (receipt.seq, fault)
        for receipt in map(_decode, bodies)
        if receipt.facts
        for fault in _faults(receipt, receipt.facts, policy.decide(receipt.facts))
    ]


def _faults(receipt: Receipt, facts: Facts, verdict: Verdict) -> Iterator[str]:
    recorded = receipt.decision if facts.action == "call" else receipt.release
    if (recorded, sorted(receipt.rules)) != (verdict.decision, sorted(verdict.rule_ids)):
        yield (
            f"records {_answer(recorded, receipt.rules)} for the {facts.action}, "
            f"but its policy set gives {_answer(verdict.decision, verdict.rule_ids)}"
        )
    if sorted(receipt.shadow) != sorted(verdict.shadow):
        yield f"records the shadow rules {list(receipt.shadow)}, but {list(verdict.shadow)} apply"
    if facts.action == "call" and recorded != "allow" and receipt.charges:
        yield "charges for a call that was not allowed"
    released = facts.cost.transmission_bytes if facts.action == "release" and recorded == "allow" else 0
    if receipt.transmitted_bytes > released:
        yield f"releases {receipt.transmitted_bytes} bytes, but only {released} were allowed"


def _answer(decision: str | None, rules: Sequence[str]) -> str:
    return quoted(decision) + (" by " + ", ".join(map(quoted, rules)) if rules else "")
