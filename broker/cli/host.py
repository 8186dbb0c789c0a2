"""Running the host, and looking after its workspace."""

import asyncio
import os
import sys
from pathlib import Path

import click

from broker.cli.common import note, root_option
from broker.cli.values import OutputPath
from broker.domain.errors import SetupError
from broker.workspace import Workspace


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), help="0 picks a free one. Default: `host.port`, else 0."
)
@click.option("--http-mcp", is_flag=True, help="Also serve MCP at /mcp.")
@click.option(
    "--new-settings", is_flag=True, help="As a standby, put this broker.toml in force when taking over."
)
@root_option
def serve(workspace: Workspace, port: int | None, http_mcp: bool, new_settings: bool) -> None:
    """Run the host in the foreground, making the workspace on first use. Ctrl-C stops it."""
    from broker.cli.server import serve

    def ready(url: str, standing_by: bool = False) -> None:
        # Anywhere else, standard error is a log of JSON lines, which says the same.
        if sys.stderr.isatty():
            note(f"{'standing by for' if standing_by else 'serving'} {workspace.root} at {url}")

    serve(workspace, port, http_mcp, ready, new_settings)


@click.group()
def certificate() -> None:
    """Show or renew the host's TLS certificate."""


@certificate.command()
@root_option
def show(workspace: Workspace) -> None:
    """Check the certificate, and print its fingerprint and expiry."""
    from broker.admin import identity
    from broker.admin.maintenance import current_certificate

    found = current_certificate(workspace)
    click.echo(f"file     {workspace.certificate}\nsha256   {identity.fingerprint(found)}")
    click.echo(f"expires  {found.not_valid_after_utc:%Y-%m-%d}")


@certificate.command()
@root_option
@click.pass_context
def renew(context: click.Context, workspace: Workspace) -> None:
    """Make a new certificate and key. The host must be stopped; grants and tokens stay as they are."""
    from broker.admin.maintenance import renew_certificate

    asyncio.run(renew_certificate(workspace))
    context.invoke(show, workspace=workspace)
    note("clients that were given a copy with --ca need the new file")


@click.command()
@click.argument("target", type=OutputPath(file_okay=False))
@root_option
def backup(workspace: Workspace, target: Path) -> None:
    """Copy the workspace into the new folder TARGET, also while the host runs."""
    from broker.ops.backup import back_up

    os.umask(0o077)
    back_up(workspace, target.absolute())
    note(f"backed up to {target}, which holds the workspace's private keys")


@click.command()
@click.argument("source", type=click.Path(file_okay=False, path_type=Path))
@click.option("--schema", help="If the state was in PostgreSQL: an empty schema to use instead.")
@root_option
def restore(workspace: Workspace, source: Path, schema: str | None) -> None:
    """Make the new workspace --root from the backup SOURCE. Every grant is revoked."""
    from broker.config import load_config
    from broker.ops.backup import restore
    from broker.ops.hosts import move_to_postgres

    os.umask(0o077)
    revoked = asyncio.run(restore(source, workspace))
    note(f"restored {workspace.root}; grants revoked: {len(revoked)}")
    note("clients revoked since the backup are back, with no grant: check `broker clients`, then delegate")
    note("people have no credentials: check `broker people list`, then `broker people reissue NAME -o FILE`")
    if schema or load_config(workspace).state:
        try:
            note(f"the state is in {move_to_postgres(workspace, schema)}")
        except SetupError as error:
            hint = f"{error.hint}; then run `broker state to-postgres`, or remove `[state]` to stay on SQLite"
            raise SetupError(
                error.code, f"the state is still in state.sqlite: {error.message}", hint
            ) from None
