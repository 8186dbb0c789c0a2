"""A conversation is a list of events. Its state is what replaying them gives."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from broker.domain.facts import Resource
from broker.domain.grants import User

Report = Literal["displayed", "announcement_requested", "acknowledged"]
Delivery = Literal["stored", "displayed", "announcement_requested", "acknowledged"]
EventKind = Literal["claimed", "released", "lapsed", "message", "delivery", "task_created", "task_ended"]


class Holder(Struct, frozen=True, kw_only=True):
    """The broker vouches for the client. The rest is as the agent gave it."""

    client_id: str
    client_name: str
    actor_id: str
    provider_id: str
    provider_display_name: str
    model_id: str
    reason: str


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    seq: int
    at: str
    kind: EventKind
    holder: Holder | None = None
    actor_id: str | None = None
    role: Literal["assistant", "status", "user"] | None = None
    by: str | None = None
    text: str | None = None
    data: dict[str, Any] | None = None
    message_seq: int | None = None
    state: Report | None = None
    operation_id: str | None = None
    ending: str | None = None
    action: str | None = None

    @property
    def is_agents_message(self) -> bool:
        return self.kind == "message" and self.role != "user"

    @property
    def sets_holder(self) -> bool:
        return self.kind in ("claimed", "released", "lapsed")


class Session(Struct, frozen=True, kw_only=True):
    session_id: str
    user: User | None = None
    """Whom it is with: the user of the call that started it. None is the owner."""
    holder: Holder | None = None
    presence_id: str | None = None
    """The holder's unbroken presence, which the claim lasts for."""
    position: int = 0
    """The `seq` of its latest event."""
    updated_at: str = ""

    @property
    def resource(self) -> Resource:
        return Resource("Session", self.session_id, user=self.user)

    def after(self, event: Event) -> "Session":
        holder = event.holder if event.sets_holder else self.holder
        presence_id = self.presence_id if holder else None
        return replace(self, holder=holder, presence_id=presence_id, position=event.seq, updated_at=event.at)


class Summary(Struct, frozen=True, kw_only=True):
    """A session as a person or the owner sees it."""

    session_id: str
    user: User | None
    holder: Holder | None
    position: int
    updated_at: str
    yours: bool
    """The session is with this reader, who alone can report a delivery in it."""


class Transcript(Struct, frozen=True, kw_only=True):
    session: Summary
    events: list[Event]
    deliveries: dict[int, list[Delivery]]
    """All that is known of each of the agent's messages among `events`, by `seq`."""
    more: bool
