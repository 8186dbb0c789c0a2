"""How a waiting item reads in a terminal.

Every line starts with the broker's own label and is made printable, line breaks included. So an agent's text
can neither drive the terminal nor pass for another line or item.
"""

from collections.abc import Iterator
from typing import Any

import click
from msgspec import json

from broker.admin.consent import quorum_in_words, size_in_words
from broker.cli.common import printable
from broker.domain.inbox import EXTENDABLE_RULE, Item

_BRIEF_CHARACTERS = 1000
_Lines = Iterator[tuple[str, object]]


def show_item(item: Item, *, whole: bool = False) -> None:
    click.echo(f"{item.kind} {item.operation_id}")
    for label, value in _lines(item):
        text = value if isinstance(value, str) else json.encode(value).decode()
        if not whole and (hidden := len(text) - _BRIEF_CHARACTERS) > 0:
            text = (
                f"{text[:_BRIEF_CHARACTERS]}… ({hidden:,} more characters: broker inbox {item.operation_id})"
            )
        click.echo(f"  {label:<10} {printable(text)}")
    click.echo()


def _lines(item: Item) -> _Lines:
    yield "from", f"{item.client_name} ({item.client_id})"
    user = item.user
    yield "for", "the owner" if user is None else user.id + (f" of {user.tenant}" if user.tenant else "")
    yield from {"approval": _approval, "question": _question, "task": _task}[item.kind](item)
    if left := item.remaining:
        size = size_in_words(left.transmission_bytes)
        yield "budget", f"{left.tool_calls:,} calls, {size} and {left.simulation_runs:,} runs left"
    yield "lapses", item.expires_at


def _approval(item: Item) -> _Lines:
    yield "tool", item.tool
    # A line each, so that a long argument cannot push another out of a brief listing.
    for name, value in item.arguments.items():
        yield "argument", f"{name} = {json.encode(value).decode()}"
    for rule in item.rules:
        extendable = (
            "; --extend covers the rest of the grant"
            if rule.id == EXTENDABLE_RULE and not rule.quorum
            else ""
        )
        yield "rule", f"{rule.id} (approver: {rule.approver}{extendable}): {rule.message}"
        if rule.quorum:
            yield "quorum", quorum_in_words(rule)


def _question(item: Item) -> _Lines:
    yield "prompt", item.arguments["prompt"]
    yield from _choices("option", item.arguments["options"])
    if item.arguments["allow_freeform"]:
        yield "or", "your own words, with --text"


def _task(item: Item) -> _Lines:
    task = item.arguments
    yield "title", task["title"]
    yield "assigned", ", ".join([*item.assigned_people, *(f"group {name}" for name in item.assigned_groups)])
    labels = {"description": "details", "delegation_reason": "why", "session_id": "session"}
    for name in ("priority", "description", "delegation_reason", "context", "form", "session_id"):
        if task[name]:
            yield labels.get(name, name), task[name]
    yield from _choices("action", task["actions"])


def _choices(label: str, choices: list[dict[str, Any]]) -> _Lines:
    for choice in choices:
        yield label, choice["id"] if choice["id"] == choice["label"] else f"{choice['id']}: {choice['label']}"
