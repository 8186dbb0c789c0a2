"""`broker roles`: the rules for administration."""

import click

from broker.admin.role_rules import SCHEMA, SHIPPED_ROLES, RoleRules, read_folder
from broker.admin.role_tests import run_tests
from broker.cli.as_person import as_owner
from broker.cli.common import counted, note, printable, root_option
from broker.client import Owner, result_of
from broker.workspace import Workspace


@click.group()
def roles() -> None:
    """Check and reload the rules for administration."""


@roles.command()
@root_option
def check(workspace: Workspace) -> None:
    """Validate the rules in the workspace's `roles/`, and run its tests and the shipped ones."""
    own = RoleRules(read_folder(workspace.roles, "roles/"))
    results = [*run_tests(RoleRules({}), SHIPPED_ROLES), *run_tests(own, workspace.roles)]
    failed = [(name, failures) for name, failures in results if failures]
    for name, failures in failed:
        click.echo(printable(f"FAILED {name}: {'; '.join(failures)}"))
    click.echo(f"{counted(len(own.rules), 'rule')}, {counted(len(results), 'test')}, {len(failed)} failed")
    if failed:
        raise SystemExit(1)


@roles.command()
def schema() -> None:
    """Print the Cedar schema of the rules for administration."""
    click.echo(SCHEMA.read_text("utf-8"), nl=False)


@roles.command()
@as_owner
def reload(owner: Owner) -> None:
    """Make the running host use `[roles]` of broker.toml and the rules in `roles/`, as they are now."""
    files = result_of(owner.act("reload_roles"))["files"]
    note(f"reloaded `[roles]` and {counted(len(files), 'file')} of your own rules")
