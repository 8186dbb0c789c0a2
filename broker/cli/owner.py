"""The owner's everyday commands."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from uuid import UUID

import click
import msgspec

from broker.admin.consent import size_in_words, time_in_words
from broker.cli.as_person import as_owner
from broker.cli.common import json_option, json_printable, note, print_json, print_table, printable
from broker.cli.lookup import Row, fitting, pick, pick_grant, pick_operation
from broker.cli.values import DURATION
from broker.client import Owner, result_of
from broker.domain.errors import OutcomeUnknown, Refusal
from broker.domain.requests import ReceiptLine, ReceiptPage
from broker.domain.times import from_text
from broker.ops.health import problems

EVERYTHING = {"limit": 100_000}
_COUNTED = 500
_TAIL_LINES = 20
_request_id = click.option("--request-id", type=click.UUID, help="Makes the request safe to send again.")


def _grant_id(owner: Owner, wanted: str) -> str:
    with suppress(ValueError):
        return str(UUID(wanted))
    return pick_grant(result_of(owner.act("list", EVERYTHING))["grants"], wanted)


def _is_used(owner: Owner, request_id: UUID | None) -> bool:
    try:
        return bool(request_id and owner.act("status", {"request_id": request_id}))
    except Refusal as refusal:
        if refusal.code != "unknown_operation":
            raise
        return False


def _replayed(owner: Owner, action: str, request_id: UUID | None, candidates: Iterator[Row]) -> Row | None:
    """A repeated request's result. Its first sending changed what a name stands for, so each earlier
    meaning is tried: under a used UUID none can take effect, and the host answers only the right one."""
    for arguments in candidates if _is_used(owner, request_id) else ():
        try:
            return dict(result_of(owner.act(action, arguments, request_id=request_id)))
        except Refusal as refusal:
            if refusal.code != "request_conflict":
                raise
    return None


def _ended_grants(owner: Owner, wanted: str) -> Iterator[Row]:
    known = result_of(owner.act("list", EVERYTHING))["grants"]
    for grant in fitting(known, wanted, "grant_id", "client_name"):
        if grant["revoked"]:
            yield {"grant_id": grant["grant_id"]}


def _revoke_client(owner: Owner, wanted: str, request_id: UUID | None) -> Any:
    known = result_of(owner.act("list", {"limit": 1}))["clients"]
    ended = (
        {"client_id": client["client_id"], "expected_revision": client["revision"] - 1}
        for client in fitting(known, wanted, "client_id", "name")
        if client["revoked"]
    )
    if result := _replayed(owner, "revoke", request_id, ended):
        return result
    enrolled = [client for client in known if not client["revoked"]]
    client = pick(enrolled, wanted, "client_id", "name", "client")
    arguments = {"client_id": client["client_id"], "expected_revision": client["revision"]}
    return result_of(owner.act("revoke", arguments, request_id=request_id))


def _end_grant(owner: Owner, action: str, wanted: str, request_id: UUID | None, **more: object) -> Any:
    ended = (grant | more for grant in _ended_grants(owner, wanted))
    return _replayed(owner, action, request_id, ended) or result_of(
        owner.act(action, {"grant_id": _grant_id(owner, wanted), **more}, request_id=request_id)
    )


@click.command()
@json_option
@as_owner
def status(owner: Owner, as_json: bool) -> None:
    """Show the host's health and what is under way."""
    health, listed = result_of(owner.act("status")), result_of(owner.act("list", {"limit": _COUNTED}))
    live = sum(grant["state"] == "live" for grant in listed["grants"])
    url = owner.connection.endpoint.address()
    if as_json:
        return print_json({"url": url, **health, "operations": listed["operations"]})
    archive, clients = health["archive"], [client for client in listed["clients"] if not client["revoked"]]
    lines = [
        ("host", url),
        ("rules", health["policy_digest"][:16]),
        ("clients", f"{len(clients)}, of which {sum(client['present'] for client in clients)} present"),
        ("grants", f"{live}{' or more' if live == _COUNTED else ''} live"),
        ("operations", f"{health['running']} running, {health['waiting']} waiting for a person"),
        ("record", f"{archive['receipts']:,} receipts, a backlog of {archive['backlog']:,} for audit.duckdb"),
        *(("host", f"{h['name']}: {h['role']}, {h['behind']:,} behind") for h in health.get("hosts", ())),
        *(("upstream", f"{name}: {state['state']}") for name, state in health.get("upstreams", {}).items()),
        *(("PROBLEM", f"{part}: {problem}") for part, problem in problems(health)),
    ]
    for name, text in lines:
        click.echo(f"{name:<12}{printable(text)}")
    if listed["operations"]:
        click.echo()
        print_table(
            ["operation", "client", "tool", "status", "progress"],
            [
                (o["operation_id"], o["client_name"], o["tool"], o["status"], _progress(o.get("progress")))
                for o in listed["operations"][:20]
            ],
        )
    return None


def _progress(progress: Row | None) -> str:
    return f"{progress['done']:,} of {progress['total']:,}".removesuffix(" of 0") if progress else ""


@click.command()
@json_option
@as_owner
def clients(owner: Owner, as_json: bool) -> None:
    """List the clients."""
    found = result_of(owner.act("list", {"limit": 1}))["clients"]
    if as_json:
        print_json(found)
    elif not found:
        note("no clients yet; `broker connect` makes one")
    else:
        print_table(
            ["client", "name", "state", "access", "has seen"],
            [
                (
                    client["client_id"],
                    client["name"],
                    "revoked" if client["revoked"] else "present" if client["present"] else "away",
                    "read only" if client["read_only"] else "read and write",
                    ", ".join(client["seen"]),
                )
                for client in found
            ],
        )


def _budget(grant: Row, name: str, in_words: Callable[[int], str] = "{:,}".format) -> str:
    """A grant above it may leave less than its own limit does."""
    used, limit, left = grant["used"][name], grant["limits"][name], grant["remaining"][name]
    is_bounded = grant["state"] == "live" and left < limit - used
    return f"{in_words(used)}/{in_words(limit)}" + (f" (only {in_words(left)} left)" if is_bounded else "")


def _grant_row(grant: Row) -> list[str]:
    tools = grant["capabilities"]
    left = time_in_words(from_text(grant["expires_at"]) / 1000 - time.time())
    return [
        grant["grant_id"][:8] + (f" (under {grant['parent_id'][:8]})" if grant["parent_id"] else ""),
        grant["client_name"],
        f"{left} left" if grant["state"] == "live" else grant["state"],
        _budget(grant, "tool_calls"),
        _budget(grant, "transmission_bytes", size_in_words),
        _budget(grant, "simulation_runs"),
        ", ".join(tools[:2]) + (f" and {len(tools) - 2} more" if len(tools) > 2 else ""),
    ]


@click.command()
@click.option("--all", "ended_too", is_flag=True, help="Also those that have expired or were revoked.")
@json_option
@as_owner
def grants(owner: Owner, ended_too: bool, as_json: bool) -> None:
    """List the live grants, with what each has used of its limits."""
    everything = result_of(owner.act("list", EVERYTHING))["grants"]
    found = [grant for grant in everything if ended_too or grant["state"] == "live"]
    if as_json:
        print_json(found)
    elif found:
        columns = ["grant", "client", "state", "calls used", "sent", "runs used", "tools"]
        print_table(columns, map(_grant_row, found))
    else:
        note("no live grants; " + ("--all shows ended ones" if everything else "`broker connect` gives one"))


@click.command()
@click.argument("grant")
@click.option("--for", "duration_s", type=DURATION, help="Such as 8h. Default: as long as before.")
@_request_id
@json_option
@as_owner
def renew(owner: Owner, grant: str, duration_s: int | None, request_id: UUID | None, as_json: bool) -> None:
    """Replace GRANT with a fresh one on the same terms. GRANT is an id, its start or a client's name."""
    result = _end_grant(owner, "renew", grant, request_id, duration_seconds=duration_s)
    if as_json:
        print_json(result)
    else:
        click.echo(f"renewed as {result['grant_id']}, until {result['expires_at']}")


@click.command()
@click.argument("target")
@click.option(
    "--client", "whole_client", is_flag=True, help="End the client's credential and all its grants."
)
@_request_id
@json_option
@as_owner
def revoke(owner: Owner, target: str, whole_client: bool, request_id: UUID | None, as_json: bool) -> None:
    """End a grant and its sub-grants, and stop their work. TARGET is an id, its start or a client's name."""
    if whole_client:
        result = _revoke_client(owner, target, request_id)
    else:
        result = _end_grant(owner, "revoke", target, request_id)
    if as_json:
        print_json(result)
    else:
        ended = ", ".join(result["revoked_grants"]) or "none was left"
        click.echo(("client revoked; " if whole_client else "") + f"grants revoked: {ended}")


@click.command()
@click.argument("operation")
@click.option("--client", metavar="CLIENT", help="Its client's id or name, if two used one id.")
@json_option
@as_owner
def stop(owner: Owner, operation: str, client: str | None, as_json: bool) -> None:
    """Stop OPERATION, named by its id or its id's start. `broker status` lists them."""
    listed = result_of(owner.act("list", EVERYTHING))
    unfinished = listed["operations"]
    if client is not None:
        client_id = pick(listed["clients"], client, "client_id", "name", "client")["client_id"]
        unfinished = [row for row in unfinished if row["client_id"] == client_id]
    found = pick_operation(unfinished, operation)
    result = result_of(owner.act("stop", {name: found[name] for name in ("client_id", "operation_id")}))
    if as_json:
        print_json(result)
    else:
        click.echo(f"{result['operation_id']} is {result['status']}")


def _is_decision(line: ReceiptLine) -> bool:
    went_wrong = line.kind == "outcome" and line.status != "succeeded"
    return went_wrong or line.error_code == "withheld" or line.kind in ("call", "approval")


def _print_receipt(line: ReceiptLine, client_names: dict[str, str], as_json: bool) -> None:
    name = client_names.get(line.client_id or "", "")
    if as_json:
        text = msgspec.json.encode({**msgspec.structs.asdict(line), "client_name": name}).decode()
        click.echo(json_printable(text))
        return
    what = (line.status if line.kind == "outcome" else line.decision) or line.kind
    if line.error_code == "withheld":
        what = "withheld"
    operation = (line.operation_id or "-")[:8]
    text = f"{line.recorded_at[11:19]}Z {operation:<8}  {what:<9} {name:<16} {line.tool or '':<24} "
    colour = {"deny": "red", "withheld": "red", "pending": "yellow"}.get(what)
    click.secho(printable(text + ", ".join(line.rules)).rstrip(), fg=colour)


def _receipts_after(owner: Owner, position: int) -> ReceiptPage:
    """Waits for a host that restarts."""
    told = False
    while True:
        try:
            return owner.receipts(position, 30)
        except (Refusal, OutcomeUnknown) as error:
            if error.code not in ("unavailable", "lost_reply"):
                raise
            if not told:
                note("the host does not answer; waiting for it")
            told = True
            time.sleep(0.5)


@click.command()
@click.option("--all", "every_kind", is_flag=True, help="Also successful outcomes and the owner's actions.")
@click.option("--follow/--no-follow", default=True, help="Keep waiting for more. Ctrl-C ends it.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each receipt.")
@as_owner
def tail(owner: Owner, every_kind: bool, follow: bool, as_json: bool) -> None:
    """Show the latest decisions since the host started, and follow new ones as they are made."""

    def shown(page: ReceiptPage) -> list[ReceiptLine]:
        return [line for line in page.receipts if every_kind or _is_decision(line)]

    page = owner.receipts(after=-1)
    for line in shown(page)[-_TAIL_LINES:]:
        _print_receipt(line, page.client_names, as_json)
    with suppress(KeyboardInterrupt):
        while follow:
            page = _receipts_after(owner, page.position)
            for line in shown(page):
                _print_receipt(line, page.client_names, as_json)
