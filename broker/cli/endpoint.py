"""The options with which a command finds the host, and what its reply means for the exit code."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from broker.cli.common import root_option
from broker.connection import Endpoint
from broker.domain.operations import Operation
from broker.workspace import Workspace

FILE = click.Path(dir_okay=False, path_type=Path)

url_option = click.option(
    "--url",
    multiple=True,
    callback=lambda _context, _option, urls: ",".join(urls) or None,
    help="The host's URL, away from the workspace. For several hosts, repeat it or use commas.",
)


def endpoint_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--root`, `--port`, `--url` and `--ca`, and passes the command an `endpoint`."""

    @root_option
    @click.option("--port", type=click.IntRange(1, 65535), help="The host's port, in place of host.json.")
    @url_option
    @click.option("--ca", type=FILE, help="The certificate to trust, away from the workspace.")
    @wraps(command)
    def located(workspace: Workspace, port: int | None, url: str | None, ca: Path | None, **rest: Any) -> Any:
        if url and port:
            raise click.UsageError("give --url or --port, not both")
        return command(endpoint=Endpoint(workspace, url, ca, port), **rest)

    return located


def located_at(endpoint: Endpoint) -> dict[str, Any]:
    """The keyword arguments of `Client`, `Owner` and `Person` for an endpoint."""
    return {"root": endpoint.workspace.root, "url": endpoint.url, "ca": endpoint.ca, "port": endpoint.port}


def exit_code(operation: Operation) -> int:
    if operation.status == "unknown":
        return 4
    if operation.status == "denied" or (operation.error and operation.error.code == "withheld"):
        return 3
    return 1 if operation.status in ("failed", "cancelled") or operation.error else 0
