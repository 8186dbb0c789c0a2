"""`broker people`: who approves, answers and is acted for."""

from pathlib import Path

import click

from broker.cli.as_person import as_owner, typed
from broker.cli.common import json_option, note, print_json, print_table, printable
from broker.cli.values import OutputPath
from broker.client import Owner, result_of
from broker.domain.actors import ROLES
from broker.workspace import expand_home

_credential_file_option = click.option(
    "-o",
    "--credential-file",
    type=OutputPath(dir_okay=False),
    required=True,
    help="Where to write their credential.",
)


def _split(groups: tuple[str, ...]) -> list[str]:
    """One group named `a,b` would read as two in a list, and match no rule for either."""
    return [name.strip() for given in groups for name in given.split(",")]


@click.group()
def people() -> None:
    """Manage the people who approve and answer."""


@people.command()
@click.argument("name", type=typed)
@click.option("--email", type=typed, metavar="ADDRESS", help="Also names them in tasks and user contexts.")
@click.option("--group", "groups", type=typed, metavar="NAME", multiple=True, help="May be given many times.")
@click.option("--tenant", type=typed, metavar="NAME", default="", help="Only its user contexts name them.")
@click.option("--role", "roles", type=click.Choice(ROLES), multiple=True, help="May be given many times.")
@_credential_file_option
@json_option
@as_owner
def add(
    owner: Owner,
    name: str,
    email: str | None,
    groups: tuple[str, ...],
    tenant: str,
    roles: tuple[str, ...],
    credential_file: Path,
    as_json: bool,
) -> None:
    """Add a person, and write the credential that you then hand to them."""
    file = str(expand_home(credential_file).absolute())
    arguments = {"name": name, "email": email, "groups": _split(groups), "tenant": tenant}
    given = {"roles": roles} if roles else {}
    person = result_of(owner.act("add_person", {**arguments, **given, "credential_file": file})) | given
    if as_json:
        print_json({**person, "credential_file": file})
    else:
        click.echo(printable(f"Added {person['name']}. Their credential is in {file}"))


@people.command()
@click.argument("name", type=typed)
@_credential_file_option
@json_option
@as_owner
def reissue(owner: Owner, name: str, credential_file: Path, as_json: bool) -> None:
    """Write a new credential for a person, and end their old one. Their groups and grants stay."""
    file = str(expand_home(credential_file).absolute())
    person = result_of(owner.act("reissue_credential", {"name": name, "credential_file": file}))
    if as_json:
        print_json({**person, "credential_file": file})
    else:
        click.echo(printable(f"The new credential of {person['name']} is in {file}. No other works."))


@people.command("list")
@json_option
@as_owner
def list_people(owner: Owner, as_json: bool) -> None:
    """List the people, with their groups and roles."""
    found = result_of(owner.act("list", {"limit": 1}))["people"]
    if as_json:
        print_json(found)
    elif found:
        columns = ["name", "email", "groups", "tenant"] + ["roles"] * any("roles" in p for p in found)
        shown = [p | {name: ", ".join(p.get(name, ())) for name in ("groups", "roles")} for p in found]
        print_table(columns, ([person[name] for name in columns] for person in shown))
        if lacking := [person["name"] for person in found if not person["has_credential"]]:
            note(f"no credential: {', '.join(lacking)}; `broker people reissue NAME -o FILE` writes one")
    else:
        click.echo("There is only the owner. `broker people add` adds someone.")


@people.command()
@click.argument("name", type=typed)
@as_owner
def remove(owner: Owner, name: str) -> None:
    """Remove a person, with their credential, the grants that act for them, and tasks for them alone."""
    revoked = result_of(owner.act("remove_person", {"name": name}))["revoked_grants"]
    click.echo(printable(f"Removed {name}. Grants revoked: {', '.join(revoked) or 'none'}"))


@people.command()
@click.argument("name", type=typed)
@click.argument("groups", type=typed, nargs=-1)
@click.option("--none", is_flag=True, help="Take the person out of every group.")
@as_owner
def groups(owner: Owner, name: str, groups: tuple[str, ...], none: bool) -> None:
    """Replace a person's groups."""
    if bool(groups) == none:
        raise click.UsageError("give either the groups or --none; `broker people list` shows them")
    person = result_of(owner.act("set_groups", {"name": name, "groups": _split(groups)}))
    click.echo(printable(f"Groups of {person['name']}: {', '.join(person['groups']) or 'none'}"))


@people.command("roles")
@click.argument("name", type=typed)
@click.argument("roles", type=click.Choice(ROLES), nargs=-1)
@click.option("--none", is_flag=True, help="Take away every role that was given by name.")
@as_owner
def set_roles(owner: Owner, name: str, roles: tuple[str, ...], none: bool) -> None:
    """Replace the roles that a person has by name."""
    if bool(roles) == none:
        raise click.UsageError("give either the roles or --none; `broker people list` shows them")
    person = result_of(owner.act("set_roles", {"name": name, "roles": roles}))
    click.echo(printable(f"Roles of {person['name']}: {', '.join(person['roles']) or 'none'}"))
    if by_group := [role for role in person["roles"] if role not in roles]:
        note(f"from their groups, by `[roles]` in broker.toml: {', '.join(by_group)}")
