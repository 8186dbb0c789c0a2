"""`broker policy tallies`: present values, and the reset of one key."""

from typing import Any

import click
import msgspec

from broker.cli.as_person import as_owner, is_at_workspace
from broker.cli.common import counted, json_option, print_json, print_table
from broker.cli.policy_options import say
from broker.client import Person, result_of
from broker.domain.errors import quoted


def _key(_: click.Context, __: click.Parameter, parts: tuple[str, ...]) -> dict[str, str]:
    key: dict[str, str] = {}
    for part in parts:
        name, equals, value = part.partition("=")
        if not equals or name.strip() in key:
            raise click.BadParameter(f"{quoted(part)}: give each part once, as in --key user=ada")
        key[name.strip()] = value
    return key


@click.command()
@click.argument("name", required=False)
@click.option("--key", multiple=True, callback=_key, metavar="PART=VALUE", help="One part of a key: user=ada")
@click.option("--reset", is_flag=True, help="Set that key back to zero. It needs a running host.")
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, help="The most keys of each tally.")
@as_owner
@json_option
def tallies(
    owner: Person, name: str | None, key: dict[str, str], reset: bool, limit: int, as_json: bool
) -> None:
    """Show the present values of the tallies in force, largest first, or reset one key.

    \b
    broker policy tallies refunded
    broker policy tallies refunded --reset --key user=ada
    """
    if (key or reset) and not name:
        raise click.UsageError("--key and --reset need a tally's NAME")
    if name and reset:
        _reset(owner, name, key, as_json)
        return
    if not is_at_workspace(owner):
        raise click.UsageError("values are read from the workspace; --credential and --url go with --reset")
    from broker.admin.tallies import present_values

    found = present_values(owner.connection.endpoint.workspace, name, key, limit)
    if as_json:
        print_json(found)
        return
    rows: list[tuple[object, ...]] = []
    for tally in found:
        rows += [(tally.name, _words(each.key), each.value, each.seq) for each in tally.values]
        rows += [] if tally.values else [(tally.name, _words(key) if key else "(every key)", 0, "")]
    if not rows:
        say("no tally is in force")
        return
    print_table(("Tally", "Key", "Value", "Last receipt"), rows)
    for tally in found:
        if more := tally.keys - len(tally.values):
            say(f"{tally.name} has {counted(more, 'more key')}; see --limit and --key", dim=True)


def _words(key: dict[str, Any] | None) -> str:
    if key is None:
        return "(not in the record)"
    parts = (
        f"{name}={v if isinstance(v, str) else msgspec.json.encode(v).decode()}" for name, v in key.items()
    )
    return " ".join(parts) or "(the workspace)"


def _reset(owner: Person, name: str, key: dict[str, str], as_json: bool) -> None:
    operation = owner.act("reset_tally", {"tally": name, "key": key})
    if as_json:
        print_json(operation)
    result = result_of(operation)
    if not as_json:
        say(f"reset {name} for {_words(key)} from {result['was']} to 0, receipt {operation.receipt.seq}")
