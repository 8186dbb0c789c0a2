"""Step 9 of verification: Cedar, given a receipt's facts and policy set, answers what the receipt says.

The rules are put to Cedar as they are written, so that a fault in the gate's rewriting is not repeated.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from broker.domain.errors import quoted
from broker.domain.facts import Facts, Rule, Verdict
from broker.domain.receipts import Detail, Receipt
from broker.policy.counting import is_tally_fault
from broker.policy.engine import Policy
from broker.policy.plain import Plain

_UNADMITTED = ("deny", "pending")
_decode = msgspec.json.Decoder(Receipt).decode


@lru_cache(8)
def policy_of(document: str) -> Policy:
    return Policy.from_document(document, Plain)


def is_masked_call(receipt: Receipt) -> bool:
    """Its facts are not those that Cedar saw, so it cannot be decided again."""
    masked = receipt.decision in _UNADMITTED and receipt.detail and receipt.detail.masked
    return bool(masked and receipt.facts and receipt.facts.action == "call")


def decide_again(document: str, bodies: list[str]) -> list[tuple[int, str]]:
    """What is wrong, by seq. A pure function, so that a worker process can run it."""
    policy = policy_of(document)
    return [
        (receipt.seq, fault)
        for receipt in map(_decode, bodies)
        if receipt.facts
        for fault in _faults(policy, receipt, receipt.facts)
    ]


def _faults(policy: Policy, receipt: Receipt, facts: Facts) -> Iterator[str]:
    recorded = receipt.decision if facts.action == "call" else receipt.release
    if receipt.detail and receipt.detail.masked:
        yield from _masking_faults(policy, receipt, facts, receipt.detail)
    if not is_masked_call(receipt):
        yield from _verdict_faults(receipt, facts, recorded, policy.decide(facts))
        # Release 0.1.0 recorded no labels, and had neither tallies nor rules that add one.
        if facts.action == "call" and (
            facts.labels or policy.tallies or policy.needs("call", facts.tool).labels
        ):
            yield from _label_faults(policy, facts)
    if facts.action == "call" and recorded != "allow" and receipt.charges:
        yield "charges for a call that was not allowed"
    released = facts.cost.transmission_bytes if facts.action == "release" and recorded == "allow" else 0
    if receipt.transmitted_bytes > released:
        yield f"releases {receipt.transmitted_bytes} bytes, but only {released} were allowed"


def _verdict_faults(receipt: Receipt, facts: Facts, recorded: str | None, verdict: Verdict) -> Iterator[str]:
    if (recorded, sorted(receipt.rules)) != (verdict.decision, sorted(verdict.rule_ids)):
        yield (
            f"records {_answer(recorded, receipt.rules)} for the {facts.action}, "
            f"but its policy set gives {_answer(verdict.decision, verdict.rule_ids)}"
        )
    if sorted(receipt.shadow) != sorted(verdict.shadow):
        yield f"records the shadow rules {list(receipt.shadow)}, but {list(verdict.shadow)} apply"


def _label_faults(policy: Policy, facts: Facts) -> Iterator[str]:
    groups = action.groups if (action := policy.actions.get(facts.tool)) else ()
    own = tuple(group.removeprefix("label:") for group in groups if group.startswith("label:"))
    true = policy.labelled(replace(facts, labels=own, faults=()))
    if set(facts.labels) != set(true.labels):
        yield f"records the labels {list(facts.labels)}, but its policy set gives {list(true.labels)}"
    if true.faults and all(map(is_tally_fault, facts.faults)):
        yield f"records no fault of a rule that adds a label, but one fails: {true.faults[0]}"


def _masking_faults(policy: Policy, receipt: Receipt, facts: Facts, detail: Detail) -> Iterator[str]:
    if facts.action == "release":
        kinds = policy.masks(Verdict("deny", tuple(Rule(name, "") for name in detail.masked_by)))
    elif receipt.decision in _UNADMITTED:
        kinds = facts.found or ("text",) * ("text" in facts.unreadable)
        kinds = kinds if policy.needs("call", facts.tool).scan else ()
    else:
        yield "says that its facts are masked, which only those of a denied or waiting call may be"
        return
    if detail.masked != kinds:
        yield f"says that {list(detail.masked)} was masked, but its facts and rules give {list(kinds)}"


def _answer(decision: str | None, rules: Sequence[str]) -> str:
    return quoted(decision) + (" by " + ", ".join(map(quoted, rules)) if rules else "")
