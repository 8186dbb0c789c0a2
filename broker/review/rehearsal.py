"""Takes an imagined call through the steps of a real one: scan, label, count, decide and mask."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from msgspec import json
from msgspec.structs import asdict, replace

from broker.domain.errors import invalid, nearest, quoted
from broker.domain.facts import ChainedGrant, Facts, Resource, Verdict
from broker.domain.grants import MAX_COUNT, User
from broker.domain.receipts import Detail
from broker.domain.records import Record
from broker.domain.tallies import Counter
from broker.domain.tools import Catalog
from broker.gate.masking import Disclosure, decide_masking
from broker.policy.counting import Counting, PersonOf
from broker.policy.engine import Policy
from broker.policy.patterns import BUILT_IN_KINDS
from broker.policy.rules import TALLIES
from broker.review.counters import MemoryCounter
from broker.review.history import admission, receipts_of
from broker.review.imagined import CallTable, ImaginedCall, UserTable, imagine

_OPERATION = "imagined"


class Live(NamedTuple):
    """A real grant, and the tallies as they stand. Nothing is charged to them."""

    chain: tuple[ChainedGrant, ...]
    user: User | None = None
    seen: tuple[str, ...] = ()
    counters: Mapping[str, Counter] = {}
    """By the digest of their definition. A tally that is not in force has none, and stands at zero."""
    person_of: PersonOf = lambda _: None
    present: bool = True
    record: Callable[[str], Record | None] = lambda handle: None
    simulated_seconds: Callable[[Record, int], int] = lambda preparation, runs: 0
    resources: tuple[Resource, ...] = ()
    """What the imagined call names, once that is looked up."""


def counting_for(policy: Policy, live: Live) -> tuple[Counting, dict[str, Counter]]:
    counters = {
        name: live.counters.get(tally.definition) or MemoryCounter() for name, tally in policy.tallies.items()
    }
    return Counting(policy, counters, live.person_of), counters


class Rehearsal(NamedTuple):
    facts: Facts
    verdict: Verdict
    """Of a release that was masked, these two are of the masked result."""
    labelled_by: dict[str, str]
    """The label that each rule added."""
    tally_faults: tuple[str, ...]
    masked: tuple[str, ...]
    masked_by: tuple[str, ...]
    result: bytes | None
    retry_at: str | None


def rehearse(
    policy: Policy,
    catalog: Catalog,
    call: ImaginedCall,
    *,
    defaults: Mapping[str, Any] | None = None,
    live: Live | None = None,
) -> Rehearsal:
    """`defaults` are those of the call's test file. Raises Refusal."""
    if live:
        if fixed := sorted(call.model_fields_set & {"grant", "client", "used", "ancestors", "history"}):
            raise invalid(f"a real grant already gives {quoted(fixed[0])}", "leave one of them out")
        standing = {"user": live.user and UserTable(**asdict(live.user)), "seen": live.seen}
        call = call.model_copy(update={k: v for k, v in standing.items() if k not in call.model_fields_set})
    return _Stage(policy, catalog, live).play(_fitted(call, policy) if call.lenient else call, defaults or {})


def _fitted(call: ImaginedCall, policy: Policy) -> ImaginedCall:
    scans = "text" in call.unreadable and policy.refuses_unscannable(call.action, call.tool)
    known = {
        "tally": {name: value for name, value in call.tally.items() if name in policy.tallies},
        "found": tuple(kind for kind in call.found if kind in (*BUILT_IN_KINDS, *policy.patterns)),
        "unreadable": tuple(kind for kind in call.unreadable if kind != "text" or scans),
    }
    return call.model_copy(update=known)


class _Stage:
    def __init__(self, policy: Policy, catalog: Catalog, live: Live | None) -> None:
        self._policy, self._catalog, self._chain = policy, catalog, live.chain if live else None
        self._counting, _ = counting_for(policy, live or Live(()))
        self._resources = live.resources if live else ()

    def play(self, call: ImaginedCall, defaults: Mapping[str, Any]) -> Rehearsal:
        policy, detail = self._policy, Detail()
        # A release rests on its call only where that call is labelled or counted.
        has_call = call.action == "release" and (policy.tallies or any(rule.label for rule in policy.rules))
        own = call.model_copy(update={"arguments": {}}) if has_call else call
        facts = self._after_history(call, imagine(own, self._catalog, self._chain).facts, defaults)
        admitted, operation = facts, f"{facts.chain[0].grant.client_id}/{_OPERATION}"
        if call.action == "call" or has_call:
            as_call = call.model_copy(update={"action": "call", "result": None, "seen": facts.seen})
            admitted = self._labelled(as_call)
        if has_call and not self._chain:
            self._counting.follow(admission(admitted, _OPERATION))
        tally_faults: tuple[str, ...] = ()

        def decide(facts: Facts) -> tuple[Facts, Verdict]:
            nonlocal tally_faults
            counted = self._counted(facts, call, operation)
            tally_faults = counted.faults[len(facts.faults) :]
            return counted, policy.decide(counted)

        def ask(told: Disclosure) -> tuple[Facts, Verdict]:
            release = replace(facts, labels=admitted.labels)
            if told.result and "transmission_bytes" not in call.cost.model_fields_set:
                release = replace(release, cost=replace(release.cost, transmission_bytes=told.size_bytes))
            unmasked = tuple(kind for kind in call.found if kind not in detail.masked)
            return decide(self._scanned(release, told.value(), unmasked))

        told = Disclosure(None if call.result is None else json.encode(call.result))
        if call.action == "call":
            facts, verdict = decide(admitted)
        else:
            told, facts, verdict = decide_masking(policy, told, ask, detail)
        can_wait = verdict.decision == "deny" and not any(link.tally for link in (call, *call.ancestors))
        return Rehearsal(
            facts,
            verdict,
            {rule.id: rule.label or "" for rule in policy.label_rules(admitted)[0]},
            tally_faults,
            detail.masked,
            detail.masked_by,
            told.result,
            self._counting.retry_at(facts, verdict, operation) if can_wait else None,
        )

    def _after_history(self, call: ImaginedCall, facts: Facts, defaults: Mapping[str, Any]) -> Facts:
        """Counts the earlier calls, and adds their labels to `seen`."""
        seen, clients = dict.fromkeys(facts.seen), {link.grant.client_id for link in facts.chain}
        refused = set()
        for receipt in receipts_of(call, facts, defaults, self._labelled):
            assert receipt.facts is not None
            if receipt.kind == "call" and self._counting.read(receipt.facts).faults:
                refused.add(receipt.operation_id)  # The gate admits no such call.
            if receipt.operation_id not in refused:
                self._counting.follow(receipt)
                if any(link.grant.client_id in clients for link in receipt.facts.chain):
                    seen |= dict.fromkeys(receipt.facts.labels)
        return replace(facts, seen=tuple(seen))

    def _labelled(self, call: CallTable) -> Facts:
        facts, arguments = imagine(call, self._catalog, self._chain)
        facts = replace(facts, resources=self._resources or facts.resources)
        return self._policy.labelled(self._scanned(facts, arguments, call.found))

    def _scanned(self, facts: Facts, value: object, given: tuple[str, ...]) -> Facts:
        kinds = (*BUILT_IN_KINDS, *self._policy.patterns)
        for kind in given:
            if kind not in kinds:
                raise invalid(f"there is no kind of text {quoted(kind)}", nearest(kind, kinds))
        facts = self._policy.scanned(facts, lambda: value)
        if not given or facts.found is None:
            return facts
        return replace(facts, found=tuple(sorted({*facts.found, *given})))

    def _counted(self, facts: Facts, call: CallTable, operation: str) -> Facts:
        """A value that is set outright needs no key and no summand."""
        facts = self._counting.read(facts, operation)
        chain = list(facts.chain)
        for level, table in enumerate((call, *call.ancestors)):
            values = {name: self._value(name, value) for name, value in table.tally.items()}
            chain[level] = replace(chain[level], tally=chain[level].tally | values)
        excused = tuple(f"the tally `{name}` " for name in call.tally)
        faults = tuple(fault for fault in facts.faults if not fault.startswith(excused))
        return replace(facts, chain=tuple(chain), faults=faults)

    def _value(self, name: str, value: Any) -> int | str:
        tallies = self._policy.tallies
        if name not in tallies:
            hint = nearest(name, tallies) if tallies else f"define it in policies/{TALLIES}"
            raise invalid(f"there is no tally {quoted(name)}", hint)
        whole = self._policy.tally_types[name] == "Long"
        if type(value) not in (int, float) or not 0 <= value <= MAX_COUNT // 10 or (whole and value % 1):
            kind = "a whole number" if whole else "a number"
            raise invalid(f"`tally.{name}` is not {kind} from 0 to {MAX_COUNT // 10:,}", "write no quotes")
        return self._counting.rounded(tallies[name], Fraction(repr(value)))
