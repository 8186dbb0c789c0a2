"""agent_conversation.*: an agent's side of a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from broker.domain.conversation import Event, Holder, Session
from broker.domain.errors import Failure, quoted
from broker.domain.facts import Resource
from broker.domain.grants import MAX_COUNT
from broker.domain.requests import Short, WaitSeconds
from broker.gate.call import Call, Work
from broker.gate.tool import Marker, define
from broker.people.conversations import CLAIM_TOOL, PAGE_EVENTS, Conversations, wait_for_event
from broker.people.texts import TEXT_CHARACTERS, require_small
from broker.tools.experiments import Arguments


class InSession(Arguments, kw_only=True):
    session_id: Short


class AsActor(InSession, kw_only=True):
    actor_id: Annotated[Short, Meta(description="Your own name for whoever speaks, the same in every call")]


class Claim(AsActor, kw_only=True):
    provider_id: Short
    provider_display_name: Short
    model_id: Short
    reason: Annotated[str, Meta(max_length=2000)]


class Append(AsActor, kw_only=True):
    role: Literal["assistant", "status"]
    text: Annotated[str, Meta(min_length=1, max_length=TEXT_CHARACTERS)]
    data: Annotated[dict[str, Any], Meta(description="Structured data beside the text")] | None = None
    redaction_applied: Annotated[bool, Meta(description="Must be true: you have taken out all secrets")]

    def __post_init__(self) -> None:
        # Refused as malformed, so that unredacted text reaches neither the session nor a receipt.
        if not self.redaction_applied:
            raise ValueError("`redaction_applied` must be true: take secrets out of the text first")
        require_small("data", self.data)


class Get(InSession, kw_only=True):
    after: Annotated[int, Meta(ge=0, le=MAX_COUNT, description="The `position` of an earlier result")] = 0
    wait_seconds: WaitSeconds = 0
    limit: Annotated[int, Meta(ge=1, le=PAGE_EVENTS, description="The most events to return")] = PAGE_EVENTS


class Done(Struct):
    session_id: str


class Appended(Struct):
    seq: int
    delivery: Literal["stored"]
    reply_guidance: str


class Events(Struct, omit_defaults=True):
    holder: Annotated[Holder | None, Meta(description="Who holds the session now")]
    events: list[Event]
    position: Annotated[int, Meta(description="Send this as `after` to read on")]
    more: bool
    reply_guidance: str | None = None


def _names(call: Call, arguments: InSession) -> list[Resource]:
    return [Conversations.during(call).get(arguments.session_id, call.row.user).resource]


def _session(call: Call, arguments: InSession) -> tuple[Conversations, Session]:
    conversations = Conversations.during(call)
    return conversations, conversations.current(conversations.get(arguments.session_id, call.row.user))


def _holds(call: Call, session: Session, arguments: AsActor) -> bool:
    """An actor's name is the agent's own choice, so it counts only together with the client."""
    holder = session.holder
    return holder is not None and (holder.client_id, holder.actor_id) == (
        call.row.client_id,
        arguments.actor_id,
    )


def _held_session(call: Call, arguments: AsActor) -> tuple[Conversations, Session]:
    conversations, session = _session(call, arguments)
    if not _holds(call, session, arguments):
        message = f"{quoted(arguments.actor_id)} does not hold the session {quoted(arguments.session_id)}"
        raise Failure("not_holder", message, "claim it first; a claim lapses when your presence does")
    return conversations, session


def _claim(call: Call, arguments: Claim) -> Done:
    conversations, session = _session(call, arguments)
    client_id = call.row.client_id
    if session.holder and not _holds(call, session, arguments):
        message = f"another actor holds the session {quoted(arguments.session_id)}"
        raise Failure("session_held", message, "claim it once `session_get` shows no holder")
    if (presence_id := call.store.presence.current_id(client_id, call.now)) is None:
        raise Failure(
            "not_present", "a claim lasts only while its client is present", "send `presence` first"
        )
    holder = Holder(
        client_id=client_id,
        client_name=call.store.clients[client_id].name,
        actor_id=arguments.actor_id,
        provider_id=arguments.provider_id,
        provider_display_name=arguments.provider_display_name,
        model_id=arguments.model_id,
        reason=arguments.reason,
    )
    if holder != session.holder:
        conversations.add(replace(session, presence_id=presence_id), "claimed", holder=holder)
    return Done(session.session_id)


def _append(call: Call, arguments: Append) -> Appended:
    conversations, session = _held_session(call, arguments)
    session = conversations.add(
        session,
        "message",
        actor_id=arguments.actor_id,
        role=arguments.role,
        text=arguments.text,
        data=arguments.data,
    )
    guidance = "It is stored. Do not assume that anyone saw or heard it; `delivery` events say what is known."
    return Appended(session.position, "stored", guidance)


def _release(call: Call, arguments: AsActor) -> Done:
    conversations, session = _held_session(call, arguments)
    conversations.add(session, "released", actor_id=arguments.actor_id)
    return Done(session.session_id)


def _page(call: Call, arguments: Get, _: object = None) -> Events:
    conversations, session = _session(call, arguments)
    if session.resource not in call.row.resources:
        # Cedar allowed the wait for a session of this user, and someone else has since started it.
        raise Failure("session_changed", "the session was started for someone else while this call waited")
    events, position = conversations.page(session, arguments.after, arguments.limit)
    guidance = None if session.position else "Nobody has started this session; `claim` starts it."
    if (expired := position - arguments.after - len(events)) > 0:
        guidance = f"Older events are no longer kept: {expired} of those up to `position` are missing."
    return Events(session.holder, events, position, position < session.position, guidance)


def _page_if_ready(call: Call, arguments: Get) -> Events | Marker:
    page = _page(call, arguments)
    return Marker.LATER if arguments.wait_seconds and not page.events else page


async def _wait(work: Work, arguments: Get) -> None:
    # It ends just before the host would answer `running`, so that one request is enough.
    wait_s = min(arguments.wait_seconds, work.bounds.wait_s - 0.5)
    await wait_for_event(work.store, arguments.session_id, arguments.after, wait_s)


CONVERSATION_TOOLS = [
    define(
        CLAIM_TOOL,
        """Take the floor in a conversation with your user, starting the session if it is new. One actor holds
        a session at a time. The claim lasts until you release it or your presence lapses.""",
        Claim,
        Done,
        writes=True,
        camel_case=True,
        names=_names,
        begin=_claim,
    ),
    define(
        "agent_conversation.append",
        """Write into a session that you hold. Take out secrets first, and set `redaction_applied`. Success
        means that the message is stored, never that anyone saw or heard it.""",
        Append,
        Appended,
        writes=True,
        camel_case=True,
        names=_names,
        begin=_append,
    ),
    define(
        "agent_conversation.release",
        "Give up a session that you hold, so that another actor can claim it.",
        AsActor,
        Done,
        writes=True,
        camel_case=True,
        names=_names,
        begin=_release,
    ),
    define(
        "agent_conversation.session_get",
        """Read a session's holder and its events past `after`: messages, what people wrote, delivery reports
        and the outcomes of tasks. With `wait_seconds`, waits for a new event if there is none.""",
        Get,
        Events,
        discloses=True,
        camel_case=True,
        names=_names,
        begin=_page_if_ready,
        work=_wait,
        finish=_page,
        effect="none",
        answer_within_s=86400,
    ),
]
