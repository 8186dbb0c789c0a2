"""`broker audit erase`."""

import asyncio
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from broker.cli.common import counted, json_option, note, print_json, require_consent
from broker.cli.endpoint import FILE, endpoint_options
from broker.connection import Endpoint
from broker.domain.actors import OWNER
from broker.lock import is_locked
from broker.workspace import Workspace

_SHOWN = 10
_PARTS = {
    "operations": "stored operation",
    "conversations": "conversation",
    "conversation_events": "conversation event",
    "webhook_messages": "unsent webhook message",
    "standing_approvals": "extended approval",
    "experiment_names": "experiment name",
}


def _instant(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    """In UTC unless it says otherwise, as the record's times are."""
    if given is None:
        return None
    try:
        moment = datetime.fromisoformat(given.strip().upper().removesuffix("UTC").strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        examples = "2026-03-01, 2026-03-01 09:30 or 2026-03-01T09:30+01:00"
        raise click.BadParameter(f"{given!r} is not a date such as {examples}") from None


@click.command()
@click.option("--match", metavar="TEXT", help="Erase the operations that hold this text, in any case.")
@click.option("--user", metavar="ID", help="Erase what was done for this user, or person by name or email.")
@click.option("--tenant", help="That user's tenant. Default: every one.")
@click.option("--before", metavar="DATE", callback=_instant, help="Erase what ended before this, in UTC.")
@click.option(
    "--reason", required=True, help="Why. It stays in the record, and what you search for does not."
)
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Only show what it would erase.")
@json_option
@click.option("--credential", type=FILE, help="A person's credential. Default: the owner's.")
@endpoint_options
def erase(
    yes: bool, dry_run: bool, as_json: bool, credential: Path | None, endpoint: Endpoint, **wanted: str | None
) -> None:
    """Blank receipts for good, and remove all else that the workspace holds of them.

    The record still verifies. Exits with 1 if a matching call still runs, and so was left.
    """
    if [wanted["match"], wanted["user"], wanted["before"]].count(None) != 2:
        raise click.UsageError("give one of --match, --user and --before")
    arguments = {name: value for name, value in wanted.items() if value is not None}
    if dry_run or not yes:
        result = _send(endpoint, credential, arguments | {"dry_run": True})
        if not (dry_run and as_json):
            _show(result, done=False)
        if not dry_run and _listed(result):
            require_consent("Erase this? It cannot be undone.", "nothing was erased")
            yes = True
        elif not (dry_run or wanted["before"]):
            require_consent("Write the state anew, so that no deleted copy stays?", "it was not written anew")
            yes = True
    if yes and not dry_run:
        result = _send(endpoint, credential, arguments)
        _show(result, done=True)
    if as_json:
        print_json(result)
    if result["unfinished"] and not dry_run:
        raise SystemExit(1)


def _send(endpoint: Endpoint, credential: Path | None, arguments: dict[str, Any]) -> dict[str, Any]:
    if not (credential or endpoint.url or endpoint.port or is_locked(endpoint.workspace)):
        return asyncio.run(_without_host(endpoint.workspace, arguments))
    from broker.cli.as_person import party_at
    from broker.client import result_of

    with party_at(endpoint, credential) as owner:
        return dict(result_of(owner.act("erase", arguments)))


async def _without_host(workspace: Workspace, arguments: dict[str, Any]) -> dict[str, Any]:
    from broker.admin.erasure import Erase, eraser_of
    from broker.config.models import validate

    wanted = validate(Erase, arguments)
    async with eraser_of(workspace) as eraser:
        return await eraser.erase(wanted, OWNER)


def _listed(result: dict[str, Any]) -> list[str]:
    lines = []
    if result["receipts"]:
        lines.append(
            f"{counted(result['receipts'], 'receipt')}, from {result['first_at']} to {result['last_at']}"
        )
        tools = [f"  {count:,} of {tool}" for tool, count in result["by_tool"].items()]
        lines += tools[:_SHOWN] + [f"  and those of {len(tools) - _SHOWN} more"] * (len(tools) > _SHOWN)
    lines += [counted(result[part], noun) for part, noun in _PARTS.items() if result[part]]
    if result["cancelled"]:
        lines.append(f"{counted(result['cancelled'], 'waiting call')}, cancelled first")
    return lines


def _show(result: dict[str, Any], *, done: bool) -> None:
    heading = f"Erased, as receipt {result['erased_receipt']} says:" if done else "This would erase:"
    note("\n  ".join([heading, *lines]) if (lines := _listed(result)) else "There is nothing to erase.")
    if result["erased_receipt"] and not lines:
        note("The state was written anew, so no deleted copy stays in its free pages.")
    if unfinished := result["unfinished"]:
        note(f"Left, as unfinished: {counted(len(unfinished), 'call')} ({', '.join(unfinished[:_SHOWN])}).")
        note("Erase again once they have ended; `broker stop` ends one.")
    if result["stays_in"]:
        note(f"The text stays in: {', '.join(result['stays_in'])}.")
    if lines and done:
        note("Backups, snapshots and what was sent out are beyond reach. A mirror follows at its next run.")
