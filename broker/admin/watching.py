"""Lets the owner and people wait for the inbox or the record to change."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from msgspec import Raw, json

from broker.admin.views import Views
from broker.audit.feed import Feed
from broker.domain.actors import Actor
from broker.domain.errors import Refusal
from broker.domain.proposals import Proposal
from broker.domain.receipts import Receipt
from broker.domain.requests import InboxPage, ReceiptLine, ReceiptPage, WatchRequest
from broker.feed import RecordPage, RecordRequest
from broker.gate.recorder import Recorder
from broker.state.signals import INBOX, RECEIPTS
from broker.state.store import Store

_RECENT_RECEIPTS = 2000


class Watching:
    def __init__(
        self,
        store: Store,
        views: Views,
        recorder: Recorder,
        feed: Feed,
        proposals_for: Callable[[Actor], list[Proposal]],
        longest_wait_s: float,
    ) -> None:
        self._store = store
        self._views = views
        self._recorder = recorder
        self._feed = feed
        self._proposals_for = proposals_for
        self._longest_wait_s = longest_wait_s
        self._recent: deque[ReceiptLine] = deque(maxlen=_RECENT_RECEIPTS)
        recorder.listeners.append(self._remember)

    def _remember(self, r: Receipt) -> None:
        self._recent.append(_line(r))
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
        wait_s = request.wait_seconds if request.after == store.inbox.position else 0
        current = await self._still(actor, self.pause(wait_s, INBOX))
        page = InboxPage(self._views.inbox(current), store.inbox.position, self._proposals_for(current))
        await store.database.durable()
        return page

    async def record(self, actor: Actor, request: RecordRequest) -> RecordPage:
        await self._still(actor, self.past(request.after, request.wait_seconds))
        return await self._feed.page(request)

    async def receipts(self, actor: Actor, request: WatchRequest) -> ReceiptPage:
        """After a `seq`, the receipts that follow it. Otherwise the latest that memory holds."""
        after = self._recorder.committed - 21 if request.after is None else request.after
        await self._still(actor, self.past(after, request.wait_seconds))
        lines, position = [line for line in self._recent if line.seq > after], self._recorder.committed - 1
        skipped = max(position - max(after, -1) - len(lines), 0)
        if skipped and request.after not in (None, -1):
            lines = await asyncio.to_thread(_first_lines, await self._feed.receipts(after + 1))
            position, skipped = lines[-1].seq, 0
        clients = {line.client_id for line in lines if line.client_id}
        names = {client_id: self._store.clients[client_id].name for client_id in clients}
        return ReceiptPage(lines, names, position, skipped)

    async def _still(self, actor: Actor, wait: Awaitable[None]) -> Actor:
        """The actor as it is after a wait, which must not outlast its credential."""
        credentials = self._store.credentials
        before = credentials.fingerprint(actor)
        await wait
        current = self._store.people.current(actor) if self._store.passes.stands(actor) else None
        if current is None or credentials.fingerprint(actor) != before:
            raise Refusal("unauthenticated", "this credential ended while the request waited")
        return current


def _line(r: Receipt) -> ReceiptLine:
    code = r.error.code if r.error else None
    return ReceiptLine(
        r.seq, r.recorded_at, r.kind, r.client_id, r.operation_id, r.tool, r.decision, r.rules, r.status, code
    )


def _first_lines(joined: bytes) -> list[ReceiptLine]:
    """One by one, so that the event loop has its turns."""
    bodies = json.decode(b"[%b]" % joined, type=list[Raw])[:_RECENT_RECEIPTS]
    return [_line(json.decode(body, type=Receipt)) for body in bodies]
