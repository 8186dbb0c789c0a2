"""Inbox: the approvals, questions and tasks that wait for whoever is signed in."""

from typing import Any

from broker.admin.consent import quorum_in_words
from broker.domain.errors import BrokerError, Refusal, invalid
from broker.domain.inbox import EXTENDABLE_RULE, Item
from broker.domain.requests import WatchRequest
from broker.web.fields import data_of, fields_of
from broker.web.visit import LIVE_WAIT_S, Reply, Visit, page, status_of

_ITEM = "/inbox/{client:str}/{operation:str}"
_ON_A_PAGE = 20


def _card(visit: Visit, item: Item) -> dict[str, Any]:
    actor, policy = visit.actor, visit.host.registry.policy
    mine = item.decidable_by(actor)
    return {
        "item": item,
        "mine": mine,
        "sources": {rule.id: found.source for rule in item.rules if (found := policy.rule(rule.id))},
        "extendable": any(rule.id == EXTENDABLE_RULE and not rule.quorum for rule in mine),
        "quorums": {rule.id: quorum_in_words(rule) for rule in item.rules if rule.quorum},
        "can_approve": item.can_approve(actor),
        "assigned": item.is_assigned_to(actor),
    }


async def _waiting(visit: Visit) -> tuple[list[Item], int]:
    request = WatchRequest(after=visit.number("live"), wait_seconds=LIVE_WAIT_S)
    found = await visit.host.watching.inbox(visit.actor, request)
    # The oldest first, so that an arrival never moves the button under someone's pointer.
    return sorted(found.items, key=lambda item: item.created_at), found.position


def _named(visit: Visit, items: list[Item]) -> Item:
    """Someone else's item looks the same as one that was settled."""
    key = visit.segment("client").lower(), visit.segment("operation").lower()
    for item in items:
        if (item.client_id, item.operation_id) == key:
            return item
    raise Refusal(
        "not_found", "nothing waits for you here", "it was settled, has lapsed, or is someone else's"
    )


@page("/inbox", "signed in")
async def inbox(visit: Visit) -> Reply:
    items, position = await _waiting(visit)
    offset = visit.number("offset") or 0
    end = offset + _ON_A_PAGE
    return await visit.show(
        "inbox.html",
        cards=[_card(visit, item) for item in items[offset:end]],
        proposals=[] if offset else visit.host.proposals.shown_to(visit.actor),
        position=position,
        offset=offset,
        next_offset=end if end < len(items) else None,
    )


@page(_ITEM, "signed in")
async def one_item(visit: Visit) -> Reply:
    items, _ = await _waiting(visit)
    return await visit.show("item.html", card=_card(visit, _named(visit, items)), sent=None, error=None)


@page("/proposals/{id:str}", "read_rules", "POST")
async def decide_proposal(visit: Visit) -> Reply:
    arguments = {"proposal_id": visit.segment("id"), "reason": visit.typed("reason") or None}
    if visit.typed("decision") != "approve":
        await visit.act("reject_rules", **arguments)
        return visit.go("/inbox", "Rejected the proposal. The rules are unchanged.")
    digest = (await visit.act("approve_rules", **arguments))["policy_digest"]
    return visit.go(
        "/inbox", f"The rules `{digest[:12]}` are in force. `broker policy rollback` undoes that."
    )


def _chosen(visit: Visit, name: str, offered: list[dict[str, Any]]) -> dict[str, Any]:
    """Choices go by position, since an agent's id need not survive the trip through a form."""
    for position, choice in enumerate(offered):
        if visit.typed(name) == str(position):
            return choice
    raise invalid(f"choose an {name}")


def _answer(visit: Visit, item: Item) -> dict[str, Any]:
    if item.kind == "question":
        if not (text := visit.typed("text")):
            return {"option_id": _chosen(visit, "option", item.arguments["options"])["id"]}
        if visit.typed("option"):
            raise invalid("you chose an option and also wrote an answer", "send only one of them")
        return {"text": text}
    action, fields = _chosen(visit, "action", item.arguments["actions"]), fields_of(item.arguments["form"])

    def entered(position: int) -> list[str]:
        return visit.form.getall(f"field-{position}", [])

    untouched = all(tuple(filter(None, entered(n))) == field.initial for n, field in enumerate(fields))
    skipped = action["skips_form"] and untouched
    return {"action": action["id"], "data": {} if skipped else data_of(fields, entered)}


async def _settle(visit: Visit, item: Item) -> tuple[str, dict[str, Any]]:
    target = {"client_id": item.client_id, "operation_id": item.operation_id}
    decision, reason = visit.typed("decision"), visit.typed("reason") or None
    if item.kind != "approval" and not decision:
        return "Answer given", await visit.act("answer", **target, **_answer(visit, item))
    extend = decision == "approve" and "extend" in visit.form
    outcome = await visit.act("resolve", **target, decision=decision, reason=reason, extend=extend)
    if decision == "deny":
        done = f"Denied `{item.tool}`" if item.kind == "approval" else f"Declined the {item.kind}"
        return done, outcome | {"error": None}
    return f"Approved `{item.tool}`", outcome


@page(_ITEM, "signed in", "POST")
async def settle(visit: Visit) -> Reply:
    items, _ = await _waiting(visit)
    try:
        item = _named(visit, items)
    except Refusal:
        if visit.views.has_done(visit.actor, visit.typed("request_id")):
            return visit.go("/inbox", "You had already settled this. Nothing more was done.", "info")
        raise
    try:
        done, outcome = await _settle(visit, item)
    except BrokerError as error:
        values = {"card": _card(visit, item), "sent": visit.form, "error": error}
        return await visit.show("item.html", status_code=status_of(error), **values)
    if outcome["error"]:
        return visit.go("/inbox", f"{done}, but then: {outcome['error']['message']}", "warn")
    if outcome.get("reason_withheld"):
        return visit.go("/inbox", f"{done}. The agent's grant does not let it read your reason.", "warn")
    if outcome["status"] == "pending_approval":
        return visit.go("/inbox", f"{done}. It still waits for another approval.", "info")
    return visit.go("/inbox", f"{done}.")
