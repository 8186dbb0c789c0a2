"""Live views for the owner and for people. They change nothing, so they have no receipts."""

from collections import deque

from broker.domain.errors import Refusal
from broker.domain.receipts import Receipt
from broker.domain.requests import InboxPage, ReceiptLine, ReceiptPage, WatchRequest
from broker.gate.core import Core
from broker.gate.inbox import INBOX
from broker.state.parties import Principal

RECEIPTS = "receipts"
_RECENT_RECEIPTS = 2000


class Watching:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._recent: deque[ReceiptLine] = deque(maxlen=_RECENT_RECEIPTS)
        core.ledger.listeners.append(self._remember)

    def _remember(self, r: Receipt) -> None:
        self._recent.append(
            ReceiptLine(
                r.seq,
                r.recorded_at,
                r.kind,
                r.client_id,
                r.operation_id,
                r.tool,
                r.decision,
                r.rules,
                r.status,
            )
        )
        self._core.signals.send(RECEIPTS)

    async def inbox(self, principal: Principal, request: WatchRequest) -> InboxPage:
        core = self._core
        if request.after == core.inbox.position:
            credential = core.store.credentials.fingerprint(principal)
            await core.signals.wait(INBOX, min(request.wait_seconds, core.bounds.wait_s))
            if core.store.credentials.fingerprint(principal) != credential:
                raise Refusal("unauthenticated", "this credential ended while the request waited")
        person = core.store.people.get(principal.subject) if principal.role == "person" else None
        may_see = person is not None or principal.role == "owner"
        page = InboxPage(core.inbox.items_for(person) if may_see else [], core.inbox.position)
        await core.database.durable()
        return page

    async def receipts(self, request: WatchRequest) -> ReceiptPage:
        """The receipts past `after`, as far as memory holds them. The record has them all."""
        core = self._core
        after = core.ledger.committed - 21 if request.after is None else request.after
        if after >= core.ledger.committed - 1:
            await core.signals.wait(RECEIPTS, min(request.wait_seconds, core.bounds.wait_s))
        lines = [line for line in self._recent if line.seq > after]
        clients = {line.client_id for line in lines if line.client_id}
        names = {client_id: core.store.clients[client_id].name for client_id in clients}
        return ReceiptPage(lines, names, core.ledger.committed - 1)
