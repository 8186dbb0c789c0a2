"""How a waiting item reads on its card and in a notice, and how its ending does."""

from typing import Any, NamedTuple

from broker.admin.consent import quorum_in_words
from broker.admin.views import Outcome, Views
from broker.domain.errors import quoted
from broker.domain.inbox import EXTENDABLE_RULE, Item, Settled
from broker.domain.tools import ToolSpec
from broker.web.fields import as_text
from broker.web.visit import Visit

_SHORT_CHARACTERS = 300
_MOST_SHORT = 24
_NAMED_ARGUMENTS = 3


class Arguments(NamedTuple):
    """Each argument is in just one part, and what the tool acts on comes first."""

    commands: dict[str, str]
    short: dict[str, Any]
    long: dict[str, Any]


class Ended(NamedTuple):
    place: str
    settled: Settled
    words: str
    outcome: Outcome | None


def place_of(item: Item) -> str:
    """Orders the inbox, and tells apart two items of one operation."""
    return f"{item.created_at}/{item.client_id}/{item.operation_id}"


def is_request(item: Item) -> bool:
    """Whether the call is only an agent's question or task. Any other has an outcome of its own."""
    return item.kind != "approval" and item.tool.startswith("people.")


def kind_of(item: Item) -> str:
    return "form" if item.kind == "task" and not is_request(item) else item.kind


def arranged(arguments: dict[str, Any], spec: ToolSpec | None) -> Arguments:
    commands = (*spec.commands, *spec.sql) if spec else ()
    targets = (*spec.paths, *spec.urls, *spec.emails) if spec else ()
    parts = Arguments({}, {}, {})
    for name in sorted(
        arguments, key=lambda name: (name not in targets, not isinstance(arguments[name], str))
    ):
        text = as_text(value := arguments[name])
        if name in commands and isinstance(value, str):
            parts.commands[name] = value
        elif len(name + text) <= _SHORT_CHARACTERS and "\n" not in text and len(parts.short) < _MOST_SHORT:
            parts.short[name] = value
        else:
            parts.long[name] = value
    return parts


def _arguments(visit: Visit, item: Item) -> Arguments:
    tool = visit.host.registry.tools.get(item.tool)
    return arranged(item.arguments, tool.spec if tool else None)


def card_of(visit: Visit, item: Item) -> dict[str, Any]:
    actor, policy = visit.actor, visit.host.registry.policy
    mine = item.decidable_by(actor)
    return {
        "item": item,
        "kind": kind_of(item),
        "place": place_of(item),
        "arguments": _arguments(visit, item) if item.kind == "approval" else None,
        "mine": mine,
        "sources": {rule.id: found.source for rule in item.rules if (found := policy.rule(rule.id))},
        "extendable": any(rule.id == EXTENDABLE_RULE and not rule.quorum for rule in mine),
        "quorums": {rule.id: quorum_in_words(rule) for rule in item.rules if rule.quorum},
        "can_approve": item.can_approve(actor),
        "assigned": item.is_assigned_to(actor),
    }


def named(visit: Visit, item: Item) -> str:
    """Enough to tell it from its neighbours in a queue."""
    source = f"from {_plain(item.client_name)}"
    if item.kind != "approval":
        title = item.arguments["prompt" if item.kind == "question" else "title"]
        return f"the {kind_of(item)} “{_plain(title)}” {source}"
    parts = _arguments(visit, item)
    telling = {name: value for name, value in parts.short.items() if value and not isinstance(value, dict)}
    first = list((parts.commands or telling).items())
    gist = ", ".join(f"{_plain(name)} `{_plain(as_text(value))}`" for name, value in first[:_NAMED_ARGUMENTS])
    return f"`{item.tool}` {source}" + (f" ({gist})" if gist else "")


def _plain(text: str) -> str:
    return quoted(text, 60)[1:-1].replace("`", "'")


def ending_in_words(how: str, by: str, at: str) -> str:
    when = f"{at[:10]} {at[11:19]} UTC"
    if how == "lapsed":
        return f"Nobody settled this in time, and it lapsed at {when}."
    who = {"owner": "the owner", "host": "the host", "client": "the agent"}.get(by)
    return f"{how.capitalize()} by {who or by.removeprefix('person:')} at {when}."


def ended(views: Views, settled: Settled) -> Ended:
    item = settled.item
    how = "declined" if settled.ending == "denied" and item.kind != "approval" else settled.ending
    words = ending_in_words(how, settled.by, settled.at)
    goes_on = settled.ending in ("approved", "handled") and not is_request(item)
    outcome = views.outcome((item.client_id, item.operation_id)) if goes_on else None
    return Ended(place_of(item), settled, words, outcome)
