"""Conversation: the transcript, replies, and what the page can truly say of a message's delivery."""

from urllib.parse import urlencode

from litestar import Response

from broker.domain.errors import BrokerError
from broker.web.visit import LIVE_WAIT_S, Reply, Visit, page, status_of

_LIST_REFRESH_S = 5


def _session_id(visit: Visit) -> str:
    """It is an agent's text, so it travels in the query, where any text survives."""
    return str(visit.query.get("session", ""))


async def _show(visit: Visit, unsent: str = "", error: BrokerError | None = None) -> Reply:
    conversations, session_id = visit.host.conversations, _session_id(visit)
    after, live = visit.number("after"), visit.number("live")
    transcript = await conversations.read(
        visit.actor, session_id, after if live is None else live, 0 if live is None else LIVE_WAIT_S
    )
    if live is not None and not transcript.more:
        # A report of delivery changes an earlier message, so the whole last page is sent again.
        transcript = await conversations.read(visit.actor, session_id)
    events = transcript.events
    position = events[-1].seq if transcript.more else transcript.session.position
    first = events[0].seq if events else position + 1
    earlier = conversations.page_before(session_id, first)
    return await visit.show(
        "conversation.html",
        status_code=status_of(error) if error else 200,
        transcript=transcript,
        position=position,
        earlier=earlier,
        expired=earlier is None and len(events) < position,
        is_latest=after is None,
        me=str(visit.actor),
        unsent=unsent,
        error=error,
    )


@page("/conversation", "signed in")
async def conversation(visit: Visit) -> Reply:
    if _session_id(visit):
        return await _show(visit)
    if "live" in visit.query:
        await visit.host.watching.pause(_LIST_REFRESH_S)
    sessions = await visit.host.conversations.sessions_for(visit.actor)
    return await visit.show("conversations.html", sessions=sessions)


def _done(visit: Visit, result: object) -> Reply:
    if visit.from_script:
        return Response(result, media_type="application/json")
    return visit.go("/conversation?" + urlencode({"session": _session_id(visit)}))


@page("/conversation/say", "signed in", "POST")
async def say(visit: Visit) -> Reply:
    try:
        return _done(visit, await visit.act("say", session_id=_session_id(visit), text=visit.typed("text")))
    except BrokerError as error:
        return await _show(visit, visit.typed("text"), error)


@page("/conversation/report/{seq:str}", "signed in", "POST")
async def report(visit: Visit) -> Reply:
    arguments = {"session_id": _session_id(visit), "seq": visit.number("seq"), "state": visit.typed("state")}
    return _done(visit, await visit.act("report_delivery", **arguments))
