"""`broker inbox`, `approve`, `deny` and `answer`."""

import sys
import time
from contextlib import suppress
from typing import Any

import click
import msgspec

from broker.cli.as_person import as_person, typed
from broker.cli.common import json_option, json_printable, note, print_json, printable
from broker.cli.items import show_item
from broker.cli.proposals import decide, show_proposal
from broker.client import Person, result_of
from broker.domain.bounds import Bounds
from broker.domain.decoding import parse_json
from broker.domain.errors import BrokerError, Refusal, invalid, quoted
from broker.domain.inbox import Item
from broker.domain.proposals import Proposal
from broker.web.fields import fields_of

_WATCH_S = 30
_RECONNECT_S = 1
_WHAT_FOLLOWS = {"pending_approval": " It still waits for another approval.", "running": " It is running."}
_client_option = click.option("--client", metavar="CLIENT", help="Only this client's, by its id or name.")
_reason_option = click.option("--reason", type=typed, metavar="TEXT", help="Goes into the receipt.")


def _waiting(person: Person, client: str | None) -> list[Item | Proposal]:
    page = person.inbox()
    if client is None:
        return [*page.proposals, *page.items]
    return [i for i in page.items if i.client_id.startswith(client.lower()) or i.client_name == client]


def _id(item: Item | Proposal) -> str:
    return item.operation_id if isinstance(item, Item) else item.proposal_id


def _show(item: Item | Proposal, *, whole: bool = False) -> None:
    if isinstance(item, Item):
        show_item(item, whole=whole)
    else:
        show_proposal(item, whole=whole)


def _from(client: str | None) -> str:
    return f" from {quoted(client)}" if client else ""


def _find(person: Person, wanted: str, client: str | None) -> Item | Proposal:
    start = wanted.strip().lower()
    found = [item for item in _waiting(person, client) if start and _id(item).startswith(start)]
    if not found:
        message = f"nothing that waits for you{_from(client)} has the id {quoted(wanted)}"
        raise Refusal(
            "unknown_operation", message, "it may be settled already; `broker inbox` lists what waits"
        )
    if len(found) > 1:
        choices = "; ".join(
            _id(item) + (f" --client {item.client_id}" if isinstance(item, Item) else "")
            for item in found[:5]
        )
        raise invalid(f"{quoted(wanted)} fits {len(found)} items", f"name one: {choices}")
    return found[0]


def _settle(
    person: Person, action: str, item: Item, done: str, as_json: bool, /, **arguments: object
) -> None:
    target = {"client_id": item.client_id, "operation_id": item.operation_id}
    outcome = result_of(person.act(action, target | arguments))
    error = outcome["error"]
    as_meant = error is None or arguments.get("decision") == "deny"
    if as_json:
        print_json(outcome)
    else:
        summary = f"{done} {item.tool} of {item.client_name} ({item.operation_id})."
        click.echo(printable(summary + _WHAT_FOLLOWS.get(outcome["status"], "")))
    if outcome.get("reason_withheld"):
        note("note: the agent is not told your reason, since its grant does not let that be sent")
    if not as_meant:
        lead = (
            "the agent was not given the result" if error["code"] == "withheld" else "it did not go through"
        )
        note(printable(f"note: {lead}: {error['message']}"))
        raise click.exceptions.Exit(3 if outcome["status"] == "denied" or error["code"] == "withheld" else 1)


def _watch(person: Person, as_json: bool) -> None:
    def tell(event: str, item: Item | Proposal) -> None:
        if as_json:
            click.echo(json_printable(msgspec.json.encode({"event": event, "item": item}).decode()))
        elif event == "waiting":
            _show(item)
        else:
            click.echo(f"{item.kind} {_id(item)} no longer waits for you\n")

    shown: dict[tuple[str, ...], Item | Proposal] = {}
    waiting: dict[tuple[str, ...], Item | Proposal]
    page, connected = person.inbox(), True
    note("Watching the inbox. Ctrl-C ends it.")
    while True:
        waiting = {(item.client_id, item.operation_id, item.kind): item for item in page.items}
        waiting |= {(each.proposal_id,): each for each in page.proposals if each.assessment}
        for event, these, others in (("gone", shown, waiting), ("waiting", waiting, shown)):
            for key, item in these.items():
                if key not in others:
                    tell(event, item)
        shown = waiting
        try:
            page, connected = person.inbox(page.position, _WATCH_S), True
        except BrokerError as error:
            if error.code not in ("unavailable", "lost_reply"):
                raise
            if connected:
                note("The host is away. Waiting for it to come back.")
            connected = False
            time.sleep(_RECONNECT_S)


@click.command()
@click.argument("operation", required=False)
@click.option("--watch", is_flag=True, help="Go on to show each item as it comes and goes.")
@_client_option
@json_option
@as_person
def inbox(person: Person, operation: str | None, watch: bool, client: str | None, as_json: bool) -> None:
    """List or watch what waits for you, or show one OPERATION in full."""
    if watch:
        if operation or client:
            raise click.UsageError("--watch shows the whole inbox, and takes no OPERATION or --client")
        with suppress(KeyboardInterrupt):
            _watch(person, as_json)
        return
    items = [_find(person, operation, client)] if operation else _waiting(person, client)
    if as_json:
        print_json(items[0] if operation else items)
        return
    for item in items:
        _show(item, whole=bool(operation))
    if not items:
        click.echo(printable(f"Nothing waits for you{_from(client)}."))
    elif not operation:
        note("Settle one with `broker approve ID`, `broker deny ID` or `broker answer ID CHOICE`.")


@click.command()
@click.argument("operation")
@click.option("--extend", is_flag=True, help="Also approve this elevated tool for the rest of the grant.")
@_reason_option
@_client_option
@json_option
@as_person
def approve(
    person: Person, operation: str, extend: bool, reason: str | None, client: str | None, as_json: bool
) -> None:
    """Approve a waiting call, or proposed rules. OPERATION is its id, or the start of it."""
    item = _find(person, operation, client)
    # Agents choose their ids, so one could have swapped its call for another that starts the same.
    if operation.strip().lower() != _id(item) and sys.stdin.isatty() and not as_json:
        _show(item, whole=True)
        click.confirm(f"Approve this {'call' if isinstance(item, Item) else item.kind}?", abort=True)
    if isinstance(item, Proposal):
        decide(person, "approve_rules", item, reason, as_json)
        return
    _settle(person, "resolve", item, "Approved", as_json, decision="approve", reason=reason, extend=extend)


@click.command()
@click.argument("operation")
@click.option("--reason", type=typed, metavar="TEXT", help="Is told to the agent, and goes into the receipt.")
@_client_option
@json_option
@as_person
def deny(person: Person, operation: str, reason: str | None, client: str | None, as_json: bool) -> None:
    """Deny a waiting call, or decline a question, task or proposal. OPERATION is its id, or its start."""
    item = _find(person, operation, client)
    if isinstance(item, Proposal):
        decide(person, "reject_rules", item, reason, as_json)
        return
    done = "Denied" if item.kind == "approval" else "Declined"
    _settle(person, "resolve", item, done, as_json, decision="deny", reason=reason)


def _form_data(item: Item, data: str | None, fields: tuple[str, ...]) -> dict[str, Any]:
    """A field's value is text where the form wants text or says nothing, and JSON elsewhere."""
    depth = Bounds().nesting_depth
    values = {} if data is None else parse_json(data.encode(), depth)
    if not isinstance(values, dict):
        raise invalid("--data is not a JSON object")
    for field in fields:
        name, equals, text = field.partition("=")
        if not equals:
            raise click.UsageError(f"--field takes NAME=VALUE, not {quoted(field)}")
        values[name] = text
        if _is_json(item.arguments.get("form") or {}, name, text):
            with suppress(Refusal):  # Left as text, it gets the form's own message.
                values[name] = parse_json(text.encode(), depth)
    return values


def _is_json(form: dict[str, Any], name: str, text: str) -> bool:
    declared = form.get("properties", {}).get(name)
    if isinstance(declared, dict) and "type" in declared:
        return "string" not in declared["type"]
    # The type may stand behind `$ref`, `anyOf` or `enum`, which the Workbench looks through.
    for field in fields_of(form):
        if field.path[:1] == (name,):
            if len(field.path) > 1 or field.control == "json":
                return text.startswith(("[", "{"))
            if field.control == "one":
                return all(text != value for value, _ in field.choices)
            return field.control in ("integer", "number", "boolean", "many")
    return False


@click.command()
@click.argument("operation")
@click.argument("choice", type=typed, required=False)
@click.option("--text", type=typed, metavar="TEXT", help="Your own words, where the question allows them.")
@click.option(
    "--field", "fields", type=typed, metavar="NAME=VALUE", multiple=True, help="A field of the form."
)
@click.option("--data", type=typed, metavar="JSON", help="The form's fields, as one object.")
@_client_option
@json_option
@as_person
def answer(
    person: Person,
    operation: str,
    choice: str | None,
    text: str | None,
    fields: tuple[str, ...],
    data: str | None,
    client: str | None,
    as_json: bool,
) -> None:
    """Answer a question, or handle a task. CHOICE is the id of an option or an action."""
    if (choice is None) == (text is None):
        raise click.UsageError("give either a CHOICE or --text")
    item = _find(person, operation, client)
    if isinstance(item, Proposal):
        raise invalid("this is a proposal of rules, not a question or task", "use `approve` or `deny`")
    chosen = {"action" if item.kind == "task" else "option_id": choice}
    done = "Handled" if item.kind == "task" else "Answered"
    _settle(person, "answer", item, done, as_json, text=text, data=_form_data(item, data, fields), **chosen)
