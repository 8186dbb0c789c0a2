"""What agents' tools, people's actions and pages share of conversations."""

from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from broker.domain.conversation import Event, EventKind, Session, Summary, Transcript
from broker.domain.errors import Refusal, quoted
from broker.domain.grants import Person, User
from broker.domain.inbox import is_user
from broker.domain.times import from_text
from broker.gate.core import PRESENCE_CHANGED, Core
from broker.state.conversations import Sessions

CLAIM_TOOL = "agent_conversation.claim"
PAGE_EVENTS = 100
_RETRY_S = 1
_UNTIL_WOKEN_S = 86400


class Conversations:
    """The plain methods run inside a unit of work. The coroutines, which are for pages, make their own."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.stored = Sessions(core.database)

    def get(self, session_id: str, user: User | None) -> Session:
        """The session as stored or, if there is none, as a call for `user` would start it."""
        return self.stored.get(session_id) or Session(session_id=session_id, user=_identity(user))

    def only_one_held(self, client_id: str, user: User | None) -> Session | None:
        spell = self._core.store.presence.spell(client_id, self._core.clock.now())
        return self.stored.only_one_held(client_id, spell, _identity(user))

    def current(self, session: Session) -> Session:
        """The session, once a claim that has ended is written down as lapsed."""
        holder = session.holder
        if holder is None or self._claim_stands(holder.client_id, session.spell):
            return session
        return self.add(session, "lapsed", actor_id=holder.actor_id)

    def add(self, session: Session, kind: EventKind, **fields: Any) -> Session:
        core = self._core
        event = Event(seq=session.position + 1, at=core.clock.now(), kind=kind, **fields)
        core.database.after_commit(partial(core.signals.send, _topic(session.session_id)))
        if kind == "claimed":
            core.database.after_commit(partial(core.signals.send, PRESENCE_CHANGED))
        return self.stored.append(session, event)

    def is_with(self, session: Session, person: Person | None) -> bool:
        """The owner, None, stands in for a user who is not one of the workspace's people."""
        if person is None:
            return self._core.person_for(session.user) is None
        return session.user is not None and is_user(person, session.user)

    def open_to(self, session_id: str, person: Person | None) -> Session:
        """Another person's session looks the same as one that does not exist. The owner sees all."""
        session = self.stored.get(session_id)
        if session is None or not (person is None or self.is_with(session, person)):
            message = f"you have no session {quoted(session_id)}"
            raise Refusal("not_found", message, "`broker conversation list` shows your sessions")
        return self.current(session)

    def summaries(self, person: Person | None, limit: int) -> list[Summary]:
        """Leaves out the sessions of which no event is kept."""
        since = self._core.clock.after(-self._core.bounds.conversation_retention_s)
        visible = (s for s in self.stored.newest(since) if person is None or self.is_with(s, person))
        return [self._summary(self.current(session), person) for session in list(islice(visible, limit))]

    def page(self, session: Session, after: int, limit: int) -> tuple[list[Event], int]:
        """The kept events past `after`, and the position to read on from."""
        events = self.stored.events(session.session_id, after, limit)
        return events, events[-1].seq if len(events) == limit else session.position

    def transcript(self, person: Person | None, session_id: str, after: int | None, limit: int) -> Transcript:
        session = self.open_to(session_id, person)
        if after is None:
            after = self.stored.page_before(session_id, session.position + 1, limit) or 0
        events, position = self.page(session, after, limit)
        return Transcript(
            session=self._summary(session, person),
            events=events,
            deliveries={
                event.seq: ["stored", *self.stored.reports(session_id, event.seq)]
                for event in events
                if event.is_agents_message
            },
            more=position < session.position,
        )

    async def sessions_for(self, person: Person | None, limit: int = 200) -> list[Summary]:
        """The sessions that `person` may see, the latest first."""
        with self._core.database:
            summaries = self.summaries(person, limit)
        await self._core.database.durable()
        return summaries

    async def read(
        self, person: Person | None, session_id: str, after: int | None = None, wait_s: float = 0
    ) -> Transcript:
        """A page of events past `after`, waiting up to `wait_s` for one. With no `after`, the last page."""
        if after is not None and wait_s > 0:
            with self._core.database:
                self.open_to(session_id, person)
            await self.wait(session_id, after, min(wait_s, self._core.bounds.wait_s))
        with self._core.database:
            transcript = self.transcript(person, session_id, after, PAGE_EVENTS)
        await self._core.database.durable()
        return transcript

    async def wait(self, session_id: str, after: int, wait_s: float) -> None:
        if self.get(session_id, None).position <= after:
            await self._core.signals.wait(_topic(session_id), wait_s)

    async def lapse_claims(self) -> None:
        """Tells those who wait when a claim lapses. Sleeps until a holder's presence could have ended."""
        core = self._core
        while not core.signals.closed:
            pause_s: float = _RETRY_S
            with suppress(Refusal), core.database:
                ends = []
                for client_id, spell, lapses_at in self.stored.holders():
                    if self._claim_stands(client_id, spell):
                        ends.append(from_text(lapses_at))
                    else:
                        for session in self.stored.held(client_id, spell):
                            self.current(session)
                pause_s = (min(ends) - core.clock.now_ms()) / 1000 if ends else _UNTIL_WOKEN_S
            await core.signals.wait(PRESENCE_CHANGED, max(0.01, pause_s))

    def _claim_stands(self, client_id: str, spell: str | None) -> bool:
        """A client that is present but has lost its grant could never release, and must not hold for ever."""
        store, now = self._core.store, self._core.clock.now()
        return store.presence.spell(client_id, now) == spell and any(
            CLAIM_TOOL in grant.capabilities for grant in store.grants.live(client_id, now)
        )

    def _summary(self, session: Session, person: Person | None) -> Summary:
        return Summary(
            session_id=session.session_id,
            user=session.user,
            holder=session.holder,
            position=session.position,
            updated_at=session.updated_at,
            yours=self.is_with(session, person),
        )


def _identity(user: User | None) -> User | None:
    """A user's groups may change from call to call."""
    return user and User(id=user.id, tenant=user.tenant)


def _topic(session_id: str) -> str:
    return f"session:{session_id}"
