"""`broker tools`."""

import click

from broker.cli.as_person import as_owner
from broker.client import Owner, result_of


@click.group()
def tools() -> None:
    """Manage the tools that run in the agent."""


@tools.command()
@as_owner
def reload(owner: Owner) -> None:
    """Take up the `[external]` and `[coding_agent]` tables of broker.toml, and list their tools."""
    for tool_id in result_of(owner.act("reload_tools"))["tools"]:
        click.echo(tool_id)
