"""`broker clock`."""

import click

from broker.cli.as_person import as_owner
from broker.cli.common import note
from broker.client import Owner, result_of


@click.group()
def clock() -> None:
    """Return the host to true time."""


@clock.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@as_owner
def reset(owner: Owner, yes: bool) -> None:
    """Return the host's time to this machine's, after a wrong clock has put it ahead.

    The host's time never goes back by itself, since expired grants would revive. This revokes those grants,
    and the ones that were made in the future.
    """
    if not yes:
        plan = result_of(owner.act("reset_clock", {"dry_run": True}))
        note(f"The host's time is {plan['from']}, and its machine's is {plan['to']}.")
        click.confirm(f"Go back, and revoke {len(plan['revoked_grants'])} grants?", abort=True, err=True)
    done = result_of(owner.act("reset_clock"))
    note(f"the host's time is {done['to']}; grants revoked: {len(done['revoked_grants'])}")
    for grant_id in done["revoked_grants"]:
        click.echo(grant_id)
