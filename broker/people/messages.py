"""A person's side of a conversation."""

from typing import Annotated

from pydantic import Field, StrictInt

from broker.admin.actions import Act, Action
from broker.config.models import WHOLE, StrictModel
from broker.domain.conversation import Report
from broker.domain.errors import Failure, quoted
from broker.domain.grants import MAX_COUNT
from broker.people.conversations import PAGE_EVENTS, Conversations
from broker.people.texts import TEXT_CHARACTERS


class ListSessions(StrictModel):
    limit: Annotated[StrictInt, Field(ge=1, le=10_000), WHOLE] = 200


class OneSession(StrictModel):
    session_id: Annotated[str, Field(min_length=1, max_length=256)]


class ReadSession(OneSession):
    after: Annotated[StrictInt, Field(ge=0, le=MAX_COUNT), WHOLE] | None = None
    """The `seq` to read on from. Without it, the last page."""


class Say(OneSession):
    text: Annotated[str, Field(min_length=1, max_length=TEXT_CHARACTERS)]


class ReportDelivery(OneSession):
    seq: Annotated[StrictInt, Field(ge=1, le=MAX_COUNT), WHOLE]
    state: Report


def _conversations(act: Act) -> Conversations:
    return Conversations(act.store, act.gate.bounds, act.gate.clock.now)


def list_sessions(act: Act, arguments: ListSessions) -> object:
    """Show your conversations, the latest first. The owner sees everyone's."""
    return {"sessions": _conversations(act).summaries(act.actor, arguments.limit)}


def read_session(act: Act, arguments: ReadSession) -> object:
    """Show a conversation's holder and a page of its events."""
    return _conversations(act).transcript(act.actor, arguments.session_id, arguments.after, PAGE_EVENTS)


def say(act: Act, arguments: Say) -> object:
    """Write into a conversation. An agent that reads it pays in transmission bytes."""
    conversations = _conversations(act)
    session = conversations.open_to(arguments.session_id, act.actor)
    session = conversations.add(session, "message", role="user", by=str(act.actor), text=arguments.text)
    return {"seq": session.position, "held": session.holder is not None}


def report_delivery(act: Act, arguments: ReportDelivery) -> object:
    """Say that an agent's message was displayed to you, handed to a screen reader, or acknowledged."""
    conversations, seq = _conversations(act), arguments.seq
    session = conversations.open_to(arguments.session_id, act.actor)
    if not conversations.is_with(session, act.actor):
        raise Failure("not_yours", "only the person whom a session is with can report a delivery in it")
    found = act.store.sessions.events(session.session_id, seq - 1, 1)
    if not any(event.seq == seq and event.is_agents_message for event in found):
        raise Failure("not_a_message", f"{quoted(session.session_id)} has no message of an agent at {seq}")
    known = act.store.sessions.reports(session.session_id, seq)
    if arguments.state not in known:
        conversations.add(session, "delivery", message_seq=seq, state=arguments.state, by=str(act.actor))
        known.append(arguments.state)
    return {"seq": seq, "delivery": ["stored", *known]}


CONVERSATION_ACTIONS = [
    Action("list_sessions", ListSessions, list_sessions, for_people=True),
    Action("read_session", ReadSession, read_session, for_people=True),
    Action("say", Say, say, for_people=True, private=("text",)),
    Action("report_delivery", ReportDelivery, report_delivery, for_people=True),
]
