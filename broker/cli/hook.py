"""`broker hook`, for its help and for mistakes in its flags. Otherwise it starts without click."""

from typing import Any

import click

from broker.cli.common import root_option
from broker.cli.endpoint import FILE, url_option
from broker.hooks.process import run
from broker.hooks.protocol import CLIENTS, WAIT_S
from broker.workspace import Workspace


@click.command()
@click.option("--credential", type=FILE, required=True, help="The client's credential file.")
@click.option("--client", type=click.Choice(CLIENTS), help="Default: as the event suggests.")
@click.option("--server", metavar="NAME", help="The broker's own MCP server, whose tools are passed over.")
@click.option("--grant", metavar="UUID", help="Default: the client's one live grant of `coding_agent` tools.")
@click.option(
    "--wait",
    type=click.IntRange(0, 86_400),
    default=WAIT_S,
    show_default=True,
    metavar="SECONDS",
    help="For an approval. Keep the client's time-out 60 above it.",
)
@root_option
@url_option
@click.option("--ca", type=FILE, help="The certificate to trust, away from the workspace.")
def hook(workspace: Workspace, **options: Any) -> None:
    """Decide and record a coding agent's built-in tool, from a hook's event on standard input.

    Exit code 2 blocks the tool, with the reason on standard error. `broker connect --hooks` prints the
    client's settings.
    """
    run(root=workspace.root, **options)
