"""`broker mcp`."""

import asyncio
import os
from pathlib import Path
from uuid import UUID

import click

from broker.cli.common import note
from broker.cli.endpoint import FILE, endpoint_options
from broker.connection import Endpoint
from broker.domain.errors import BrokerError


@click.command()
@click.option("--credential", type=FILE, required=True, help="The client's credential file.")
@click.option("--grant", type=click.UUID, help="Default: the client's one live grant, also after a renewal.")
@click.option("--domain", metavar="D", help="Serve only this domain's tools, and the free ones.")
@endpoint_options
def mcp(endpoint: Endpoint, credential: Path, grant: UUID | None, domain: str | None) -> None:
    """Serve a grant's tools to an MCP client over stdio.

    It is a proxy to the running host, and starts without one too. `broker connect` prints the
    client's configuration.
    """
    # Descriptor 1 now leads to standard error, so that nothing a library prints can reach the protocol.
    sink_fd = os.dup(1)
    os.dup2(2, 1)
    from broker.mcp.stdio import Wire, serve

    asyncio.run(serve(endpoint, credential, grant, domain or None, Wire(0, sink_fd), _warn))


def _warn(problem: BrokerError) -> None:
    note(f"warning: {problem.message}" + (f"\nhint: {problem.hint}" if problem.hint else ""))
