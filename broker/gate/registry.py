"""The rules and the tools in force. They only ever change together."""

from collections.abc import Mapping
from functools import partial

from broker.domain.digests import digest
from broker.domain.receipts import Detail
from broker.gate.recorder import Recorder
from broker.gate.tool import Tool
from broker.policy.engine import Policy
from broker.state.database import Database
from broker.state.signals import TOOLS


class Registry:
    def __init__(
        self, database: Database, recorder: Recorder, policy: Policy, tools: Mapping[str, Tool]
    ) -> None:
        self._database = database
        self._recorder = recorder
        self.held_back: frozenset[str] = frozenset()
        """Tools that rules may still name, but that discovery leaves out until the owner accepts a change."""
        self._use(policy, tools)

    def hold_back(self, tool_ids: frozenset[str]) -> None:
        self.held_back = tool_ids
        self._use(self.policy, self.tools)

    def adopt(self, policy: Policy, tools: Mapping[str, Tool], event: str) -> None:
        """Records a set of rules and tools, and swaps both in once that is on disk."""
        receipt = self._recorder.append("system", policy_digest=policy.digest, detail=Detail(event=event))
        self._recorder.attach(receipt, "policy_set", policy.document)
        self._database.after_commit(partial(self._use, policy, tools))

    def _use(self, policy: Policy, tools: Mapping[str, Tool]) -> None:
        self.policy = policy
        self.tools = tools
        definitions = [tool.definition for tool in tools.values()]
        self.digest = digest([policy.digest, definitions, sorted(self.held_back)])
        self._database.signals.send(TOOLS)
