"""What every step of the gate works with."""

import hmac
from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from msgspec import json

from broker.domain.bounds import Bounds
from broker.domain.errors import Refusal, quoted
from broker.domain.grants import Grant, Person, User
from broker.domain.inbox import is_user
from broker.domain.operations import Progress
from broker.domain.receipts import RECEIPT_VERSION, Attachment, Detail, Kind, Receipt
from broker.gate.clock import Clock
from broker.gate.inbox import DEADLINES, Inbox
from broker.gate.recorder import Recorder
from broker.gate.signals import Signals
from broker.policy.engine import Policy
from broker.state.operations import Key, OperationRow
from broker.state.store import Store

if TYPE_CHECKING:
    from broker.gate.tool import Tool

TOOLS_CHANGED = "tools"
PRESENCE_CHANGED = "presence"


class Core:
    def __init__(
        self,
        store: Store,
        clock: Clock,
        bounds: Bounds,
        policy: Policy,
        tools: Mapping[str, "Tool"],
        workspace_folder: str,
    ) -> None:
        self.store = store
        self.database = store.database
        self.clock = clock
        self.bounds = bounds
        self.workspace_folder = workspace_folder
        self.ledger = Recorder(store, clock)
        self.signals = Signals()
        self.inbox = Inbox(store, self.signals, bounds, clock)
        self.progress: dict[Key, Progress] = {}
        self._digest_key = bytes.fromhex(store.settings.get("digest_key") or "")
        self.held_back: frozenset[str] = frozenset()
        """Tools that rules may still name, but that discovery leaves out until the owner accepts a change."""
        self._use(policy, tools)

    def hold_back(self, tool_ids: frozenset[str]) -> None:
        self.held_back = tool_ids
        self._use(self.policy, self.tools)

    def adopt(self, policy: Policy, tools: Mapping[str, "Tool"], event: str) -> None:
        """Records a set of rules and tools, and swaps both in together once that is on disk."""
        receipt = self.ledger.append(
            "system", self.clock.now(), policy_digest=policy.digest, detail=Detail(event=event)
        )
        self.store.journal.attach(Attachment(receipt.seq, "policy_set", policy.document))
        self.database.after_commit(partial(self._use, policy, tools))

    def _use(self, policy: Policy, tools: Mapping[str, "Tool"]) -> None:
        self.policy = policy
        self.tools = tools
        definitions = [tool.definition for tool in tools.values()]
        self.tools_digest = digest([policy.digest, definitions, sorted(self.held_back)])
        self.signals.send(TOOLS_CHANGED)

    def record(self, row: OperationRow, kind: Kind, now: str, **fields: Any) -> None:
        """Writes a receipt of the operation as it now stands."""
        receipt = Receipt(
            version=RECEIPT_VERSION,
            seq=self.ledger.next_seq,
            recorded_at=now,
            kind=kind,
            client_id=row.client_id,
            grant_id=row.grant_id,
            operation_id=row.operation_id,
            tool=row.tool,
            status=row.status,
            **fields,
        )
        row.receipt = self.ledger.add(receipt)

    def save(self, row: OperationRow, result: bytes | None = None) -> None:
        self.store.operations.save(row, result)
        if row.key in self.signals:
            self.database.after_commit(partial(self.signals.send, row.key))

    def grant_of(self, client_id: str, grant_id: str) -> Grant:
        """Another client's grant looks the same as one that does not exist."""
        grant = self.store.grants.get(grant_id)
        if grant is None or grant.client_id != client_id:
            raise Refusal(
                "unknown_grant",
                f"this client has no grant {quoted(grant_id)}",
                "use the `grant_id` that was delegated to this credential's client",
            )
        return grant

    def add_grant(self, grant: Grant) -> None:
        self.store.grants.add(grant)
        self.database.after_commit(partial(self.signals.send, DEADLINES))

    def operation(self, client_id: str, operation_id: str, user: User | None = None) -> OperationRow:
        """Given a `user`, anyone else's operation looks the same as one that does not exist."""
        found = self.store.operations.find((client_id, operation_id))
        if found and (user is None or user.same_as(found[0].user)):
            return found[0]
        raise Refusal(
            "unknown_operation",
            f"there is no operation {quoted(operation_id)} of this client{' for this user' if user else ''}",
            "an operation's id is its request's UUID; a request that left none can be sent again",
        )

    def person_for(self, user: User | None) -> Person | None:
        people = self.store.people.all() if user else []
        return next((person for person in people if user and is_user(person, user)), None)

    def keyed_digest(self, value: object) -> str:
        """Equal values can be matched, but not guessed, by whoever reads the record."""
        return hmac.digest(self._digest_key, json.encode(value, order="sorted"), "sha256").hex()


def digest(value: object) -> str:
    return sha256(json.encode(value, order="sorted")).hexdigest()[:32]
