"""Inbox: the approvals, questions and tasks that wait for whoever is signed in."""

import asyncio
from bisect import bisect_left
from typing import Any

from broker.domain.errors import BrokerError, Failure, Refusal, invalid, quoted
from broker.domain.inbox import Item
from broker.domain.requests import WatchRequest
from broker.people import forms
from broker.web.cards import Ended, card_of, ended, ending_in_words, is_request, named, place_of
from broker.web.fields import data_of, faults_in_words, fields_of
from broker.web.visit import LIVE_WAIT_S, Reply, Visit, page, status_of

_ITEM = "/inbox/{client:str}/{operation:str}"
_ON_A_PAGE = 20
_MOST_ENDINGS = 1000
_RUNNING_REFRESH_S = 1


def _endings(visit: Visit) -> list[Ended]:
    """Of the cards that an open page may hold, each with its latest."""
    since = visit.query.get("since")
    found = visit.views.settled_since(visit.actor, since, _MOST_ENDINGS) if since else []
    latest = {place_of(each.item): each for each in reversed(found)}
    return [ended(visit.views, each) for each in latest.values()]


async def _waiting(visit: Visit) -> tuple[list[Item], dict[str, Any]]:
    """The oldest first, and what a page needs to keep itself up to date."""
    # The end of a call that was approved is no change to the inbox, so nothing would wake this request.
    wait_s = _RUNNING_REFRESH_S if "running" in visit.query else LIVE_WAIT_S
    since = visit.host.clock.now()
    request = WatchRequest(after=visit.number("live"), wait_seconds=wait_s)
    found = await visit.host.watching.inbox(visit.actor, request)
    return sorted(found.items, key=place_of), {"live": found.position, "since": since}


async def _show(
    visit: Visit, template: str, live: dict[str, Any], endings: list[Ended], **values: Any
) -> Reply:
    unfinished = [each for each in endings if each.outcome and not each.outcome.is_final]
    live["since"] = min([live["since"], *(each.settled.at for each in unfinished)])
    if any(each.outcome and each.outcome.is_running for each in unfinished):
        live["running"] = "yes"
    return await visit.show(template, live=live, endings=endings, **values)


@page("/inbox", "signed in")
async def inbox(visit: Visit) -> Reply:
    items, live = await _waiting(visit)
    # An open page stays with its first item, so that none leaves it just because earlier ones were settled.
    if "from" in visit.query:
        live["from"] = visit.query["from"]
        offset = bisect_left(items, live["from"], key=place_of)
    else:
        offset = visit.number("offset") or 0
        if offset >= len(items):
            offset = max(len(items) - 1, 0) // _ON_A_PAGE * _ON_A_PAGE
        live["from"] = place_of(items[offset]) if offset else ""
    end = offset + _ON_A_PAGE
    return await _show(
        visit,
        "inbox.html",
        live,
        _endings(visit),
        cards=[card_of(visit, item) for item in items[offset:end]],
        proposals=visit.host.proposals.shown_to(visit.actor),
        decided={
            each.proposal_id: ending_in_words(each.how, each.by, each.at)
            for each in visit.host.proposals.endings_for(visit.actor)
        },
        total=len(items),
        offset=offset,
        next_offset=end if end < len(items) else None,
    )


def _key(visit: Visit) -> tuple[str, str]:
    return visit.segment("client").lower(), visit.segment("operation").lower()


def _found(visit: Visit, items: list[Item]) -> tuple[Item | None, Ended | None]:
    """The item that the path names, and how it last ended. Someone else's looks as if it had never been."""
    key = _key(visit)
    item = next((each for each in items if (each.client_id, each.operation_id) == key), None)
    settled = visit.views.settled(visit.actor, key)
    if not (item or settled):
        raise Refusal("not_found", "nothing waits for you here", "it is someone else's, or ended long ago")
    return item, ended(visit.views, settled) if settled else None


async def _show_item(visit: Visit, error: BrokerError | None = None) -> Reply:
    items, live = await _waiting(visit)
    item, ending = _found(visit, items)
    return await _show(
        visit,
        "item.html",
        live,
        [ending] if ending else [],
        status_code=status_of(error) if error else 200,
        card=item and card_of(visit, item),
        sent=visit.form if error else None,
        error=error,
    )


@page(_ITEM, "signed in")
async def one_item(visit: Visit) -> Reply:
    return await _show_item(visit)


@page("/proposals/{id:str}", "read_rules", "POST")
async def decide_proposal(visit: Visit) -> Reply:
    arguments = {"proposal_id": visit.segment("id"), "reason": visit.typed("reason") or None}
    shown = {each.proposal_id: each for each in visit.host.proposals.shown_to(visit.actor)}
    proposal = shown.get(visit.segment("id").lower())
    name = f"the proposal from {quoted(proposal.by)}" if proposal else "the proposal"
    if visit.typed("decision") != "approve":
        await visit.act("reject_rules", **arguments)
        return visit.go("/inbox", f"Rejected {name}.", "info")
    digest = (await visit.act("approve_rules", **arguments))["policy_digest"]
    return visit.go(
        "/inbox", f"Put {name} in force, as `{digest[:12]}`. To undo it: `broker policy rollback`."
    )


def _chosen(visit: Visit, name: str, offered: list[dict[str, Any]]) -> dict[str, Any]:
    """Choices go by position, since an agent's id need not survive the trip through a form."""
    for position, choice in enumerate(offered):
        if visit.typed(name) == str(position):
            return choice
    raise invalid(f"choose an {name}")


def _reply(visit: Visit, item: Item) -> tuple[str, dict[str, Any]]:
    text = visit.typed("text")
    if not visit.typed("option"):
        if not text:
            raise invalid("nothing was sent", "choose an option, or write an answer")
        return "in your own words", {"text": text}
    option = _chosen(visit, "option", item.arguments["options"])
    if text:
        raise invalid(
            f"nothing was sent: you chose {quoted(option['label'])}, and also wrote an answer",
            "only one can be sent, so clear your text, or say it all in your own words",
        )
    return f"with {quoted(option['label'])}", {"option_id": option["id"]}


async def _handling(visit: Visit, item: Item) -> tuple[str, dict[str, Any]]:
    action, form = _chosen(visit, "action", item.arguments["actions"]), item.arguments["form"]
    how, fields = f"with {quoted(action['label'])}", fields_of(form)

    def entered(position: int) -> list[str]:
        return visit.form.getall(f"field-{position}", [])

    if action["skips_form"] or form is None:
        touched = any(tuple(filter(None, entered(n))) != field.initial for n, field in enumerate(fields))
        return how + (", which sends none of the form" if touched else ""), {
            "action": action["id"],
            "data": {},
        }
    data = data_of(fields, entered)
    if faults := faults_in_words(fields, data, (await asyncio.to_thread(forms.check, form, data)).faults):
        raise invalid("nothing was sent", " ".join(faults))
    return how, {"action": action["id"], "data": data}


async def _settle(visit: Visit, item: Item) -> tuple[str, dict[str, Any]]:
    """Says what was done, and to which call."""
    target = {"client_id": item.client_id, "operation_id": item.operation_id}
    decision, reason = visit.typed("decision"), visit.typed("reason") or None
    if item.kind != "approval" and not decision:
        how, answer = _reply(visit, item) if item.kind == "question" else await _handling(visit, item)
        done = "Answered" if item.kind == "question" else "Handled"
        return f"{done} {named(visit, item)} {how}.", await visit.act("answer", **target, **answer)
    extend = decision == "approve" and "extend" in visit.form
    outcome = await visit.act("resolve", **target, decision=decision, reason=reason, extend=extend)
    if decision == "deny":
        done = "Denied" if item.kind == "approval" else "Declined"
        return f"{done} {named(visit, item)}.", outcome | {"error": None}
    return f"Approved {named(visit, item)}{', and this tool for the rest of the grant' * extend}.", outcome


@page(_ITEM, "signed in", "POST")
async def settle(visit: Visit) -> Reply:
    item, ending = _found(visit, visit.views.inbox(visit.actor))
    about = "/".join(_key(visit))
    # A running call may ask again, and what was entered for one form is no answer to the next.
    if item is None or visit.typed("place") not in ("", place_of(item)):
        if visit.views.has_done(visit.actor, visit.typed("request_id")):
            return visit.go("/inbox", "You had already settled this. Nothing more was done.", "info", about)
        return await _show_item(visit, Failure("not_waiting", "nothing was done", ending and ending.words))
    try:
        done, outcome = await _settle(visit, item)
    except BrokerError as error:
        return await _show_item(visit, error)
    if outcome["error"]:
        return visit.go("/inbox", f"{done} But then: {outcome['error']['message']}", "warn")
    if outcome.get("reason_withheld"):
        done += " The agent's grant does not let it read your reason."
    if is_request(item):
        about = ""
    return visit.go("/inbox", done, "warn" if outcome.get("reason_withheld") else "info", about)
