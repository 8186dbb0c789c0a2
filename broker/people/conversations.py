"""What agents' tools, people's actions and pages share of conversations."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from broker.domain.actors import Actor
from broker.domain.bounds import Bounds
from broker.domain.conversation import Event, EventKind, Session, Summary, Transcript
from broker.domain.errors import Refusal, quoted
from broker.domain.grants import User
from broker.domain.inbox import is_user
from broker.domain.times import from_text, later
from broker.gate.call import Call
from broker.state.signals import PRESENCE
from broker.state.store import Store

CLAIM_TOOL = "agent_conversation.claim"
PAGE_EVENTS = 100
_RETRY_S = 1
_UNTIL_WOKEN_S = 86400


class Conversations:
    """The plain methods run inside a unit of work. The coroutines, which are for pages, make their own."""

    def __init__(self, store: Store, bounds: Bounds, now: Callable[[], str]) -> None:
        self._store = store
        self._bounds = bounds
        self._now = now

    @classmethod
    def during(cls, call: Call) -> "Conversations":
        return cls(call.store, call.bounds, lambda: call.now)

    def get(self, session_id: str, user: User | None) -> Session:
        """The session as stored or, if there is none, as a call for `user` would start it."""
        return self._store.sessions.get(session_id) or Session(session_id=session_id, user=_identity(user))

    def only_one_held(self, client_id: str, user: User | None) -> Session | None:
        presence_id = self._store.presence.current_id(client_id, self._now())
        return self._store.sessions.only_one_held(client_id, presence_id, _identity(user))

    def current(self, session: Session) -> Session:
        """The session, once a claim that has ended is written down as lapsed."""
        holder = session.holder
        if holder is None or self._claim_stands(holder.client_id, session.presence_id):
            return session
        return self.add(session, "lapsed", actor_id=holder.actor_id)

    def add(self, session: Session, kind: EventKind, **fields: Any) -> Session:
        event = Event(seq=session.position + 1, at=self._now(), kind=kind, **fields)
        self._store.database.notify(_topic(session.session_id))
        if kind == "claimed":
            self._store.database.notify(PRESENCE)
        return self._store.sessions.append(session, event)

    def is_with(self, session: Session, actor: Actor) -> bool:
        """The owner stands in for a user who is not one of the workspace's people."""
        if actor.person is None:
            return actor.is_owner and self._store.people.matching(session.user) is None
        return session.user is not None and is_user(actor.person, session.user)

    def open_to(self, session_id: str, actor: Actor) -> Session:
        """Another person's session looks the same as one that does not exist. The owner sees all."""
        session = self._store.sessions.get(session_id)
        if session is None or not (actor.is_owner or self.is_with(session, actor)):
            message = f"you have no session {quoted(session_id)}"
            raise Refusal("not_found", message, "`broker conversation list` shows your sessions")
        return self.current(session)

    def summaries(self, actor: Actor, limit: int) -> list[Summary]:
        """Leaves out the sessions of which no event is kept."""
        since = later(self._now(), -self._bounds.conversation_retention_s)
        visible = (s for s in self._store.sessions.newest(since) if actor.is_owner or self.is_with(s, actor))
        return [self._summary(self.current(session), actor) for session in list(islice(visible, limit))]

    def page(self, session: Session, after: int, limit: int) -> tuple[list[Event], int]:
        """The kept events past `after`, and the position to read on from."""
        events = self._store.sessions.events(session.session_id, after, limit)
        return events, events[-1].seq if len(events) == limit else session.position

    def transcript(self, actor: Actor, session_id: str, after: int | None, limit: int) -> Transcript:
        session = self.open_to(session_id, actor)
        if after is None:
            after = self._store.sessions.page_before(session_id, session.position + 1, limit) or 0
        events, position = self.page(session, after, limit)
        return Transcript(
            session=self._summary(session, actor),
            events=events,
            deliveries={
                event.seq: ["stored", *self._store.sessions.reports(session_id, event.seq)]
                for event in events
                if event.is_agents_message
            },
            more=position < session.position,
        )

    async def sessions_for(self, actor: Actor, limit: int = 200) -> list[Summary]:
        """The sessions that `actor` may see, the latest first."""
        with self._store.database:
            summaries = self.summaries(actor, limit)
        await self._store.database.durable()
        return summaries

    async def read(
        self, actor: Actor, session_id: str, after: int | None = None, wait_s: float = 0
    ) -> Transcript:
        """A page of events past `after`, waiting up to `wait_s` for one. With no `after`, the last page."""
        if after is not None and wait_s > 0:
            with self._store.database:
                self.open_to(session_id, actor)
            await wait_for_event(self._store, session_id, after, min(wait_s, self._bounds.wait_s))
        with self._store.database:
            transcript = self.transcript(actor, session_id, after, PAGE_EVENTS)
        await self._store.database.durable()
        return transcript

    def page_before(self, session_id: str, seq: int) -> int | None:
        return self._store.sessions.page_before(session_id, seq, PAGE_EVENTS)

    async def lapse_claims(self) -> None:
        """Tells those who wait when a claim lapses. Sleeps until a holder's presence could have ended."""
        while not self._store.signals.closed:
            pause_s: float = _RETRY_S
            with suppress(Refusal), self._store.database:
                ends = []
                for client_id, presence_id, lapses_at in self._store.sessions.holders():
                    if self._claim_stands(client_id, presence_id):
                        ends.append(from_text(lapses_at))
                    else:
                        for session in self._store.sessions.held(client_id, presence_id):
                            self.current(session)
                pause_s = (min(ends) - from_text(self._now())) / 1000 if ends else _UNTIL_WOKEN_S
            await self._store.signals.wait(PRESENCE, max(0.01, pause_s))

    def _claim_stands(self, client_id: str, presence_id: str | None) -> bool:
        """A client that is present but has lost its grant could never release, and must not hold for ever."""
        store, now = self._store, self._now()
        return store.presence.current_id(client_id, now) == presence_id and any(
            CLAIM_TOOL in grant.capabilities for grant in store.grants.live(client_id, now)
        )

    def _summary(self, session: Session, actor: Actor) -> Summary:
        return Summary(
            session_id=session.session_id,
            user=session.user,
            holder=session.holder,
            position=session.position,
            updated_at=session.updated_at,
            yours=self.is_with(session, actor),
        )


async def wait_for_event(store: Store, session_id: str, after: int, wait_s: float) -> None:
    if (session := store.sessions.get(session_id)) is None or session.position <= after:
        await store.signals.wait(_topic(session_id), wait_s)


def _identity(user: User | None) -> User | None:
    """A user's groups may change from call to call."""
    return user and User(id=user.id, tenant=user.tenant)


def _topic(session_id: str) -> str:
    return f"session:{session_id}"
