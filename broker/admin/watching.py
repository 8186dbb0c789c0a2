"""Lets the owner and people wait for the inbox or the record to change."""

from collections import deque

from broker.admin.views import Views
from broker.domain.actors import Actor
from broker.domain.errors import Refusal
from broker.domain.receipts import Receipt
from broker.domain.requests import InboxPage, ReceiptLine, ReceiptPage, WatchRequest
from broker.gate.recorder import Recorder
from broker.state.signals import INBOX, RECEIPTS
from broker.state.store import Store

_RECENT_RECEIPTS = 2000


class Watching:
    def __init__(self, store: Store, views: Views, recorder: Recorder, longest_wait_s: float) -> None:
        self._store = store
        self._views = views
        self._recorder = recorder
        self._longest_wait_s = longest_wait_s
        self._recent: deque[ReceiptLine] = deque(maxlen=_RECENT_RECEIPTS)
        recorder.listeners.append(self._remember)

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
        self._store.signals.send(RECEIPTS)

    async def pause(self, wait_s: float, topic: str = "nothing") -> None:
        """It ends early with a signal on `topic`, and when the host stops."""
        await self._store.signals.wait(topic, min(wait_s, self._longest_wait_s))

    async def past(self, seq: int, wait_s: float) -> None:
        """Until there is a receipt after `seq`."""
        if seq >= self._recorder.committed - 1:
            await self.pause(wait_s, RECEIPTS)

    async def inbox(self, actor: Actor, request: WatchRequest) -> InboxPage:
        store = self._store
        credential = store.credentials.fingerprint(actor)
        if request.after == store.inbox.position:
            await self.pause(request.wait_seconds, INBOX)
        if (current := store.people.current(actor)) is None or store.credentials.fingerprint(
            actor
        ) != credential:
            raise Refusal("unauthenticated", "this credential ended while the request waited")
        page = InboxPage(self._views.inbox(current), store.inbox.position)
        await store.database.durable()
        return page

    async def receipts(self, request: WatchRequest) -> ReceiptPage:
        """The receipts past `after`, as far as memory holds them. The record has them all."""
        after = self._recorder.committed - 21 if request.after is None else request.after
        await self.past(after, request.wait_seconds)
        lines = [line for line in self._recent if line.seq > after]
        clients = {line.client_id for line in lines if line.client_id}
        names = {client_id: self._store.clients[client_id].name for client_id in clients}
        return ReceiptPage(lines, names, self._recorder.committed - 1)
