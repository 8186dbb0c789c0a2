"""The rules, the tallies and the tools in force. They only ever change together."""

from collections.abc import Mapping
from functools import partial

from broker.domain.actors import Actor
from broker.domain.digests import digest
from broker.domain.receipts import Detail
from broker.gate.recorder import Recorder
from broker.gate.tool import Tool
from broker.policy.counting import Counting
from broker.policy.engine import Policy
from broker.state.signals import TOOLS
from broker.state.store import Store


class Registry:
    def __init__(self, store: Store, recorder: Recorder, policy: Policy, tools: Mapping[str, Tool]) -> None:
        """No call may be decided before the first `adopt`, which takes up the tallies."""
        self._store = store
        self._recorder = recorder
        self.held_back: frozenset[tuple[str, str]] = frozenset()
        """Tools that rules may still name, but that discovery leaves out until the owner accepts a change:
        each with the person for whom it is, or "" for everyone."""
        self._use(policy, tools, Counting(policy, {}, store.people.matching))

    def hold_back(self, held: frozenset[tuple[str, str]]) -> None:
        self.held_back = held
        self._use(self.policy, self.tools, self.counting)

    def is_held_back(self, tool_id: str, person: str | None) -> bool:
        return (tool_id, "") in self.held_back or (tool_id, person) in self.held_back

    def adopt(self, policy: Policy, tools: Mapping[str, Tool], event: str, by: Actor | None = None) -> None:
        """Every later receipt is under `policy`. Its new tallies must have been counted from the record."""
        store = self._store
        store.tallies.retire_all_but([tally.definition for tally in policy.tallies.values()])
        in_force = store.tallies.in_force()
        counters = {name: in_force[tally.definition] for name, tally in policy.tallies.items()}
        detail = Detail(event=event, by=str(by) if by else None)
        receipt = self._recorder.append("system", policy_digest=policy.digest, detail=detail)
        self._recorder.attach(receipt, "policy_set", policy.document)
        store.database.on_failure(partial(self._use, self.policy, self.tools, self.counting))
        self._use(policy, tools, Counting(policy, counters, store.people.matching))

    def _use(self, policy: Policy, tools: Mapping[str, Tool], counting: Counting) -> None:
        self.policy, self.tools, self.counting = policy, tools, counting
        self._recorder.follow = counting.follow if policy.tallies else None
        definitions = [(tool.definition, tool.shown) for tool in tools.values()]
        self.digest = digest([policy.digest, definitions, sorted(self.held_back)])
        self._store.signals.send(TOOLS)
