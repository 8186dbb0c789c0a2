"""Several hosts, and the database that they share."""

import os
from pathlib import Path

import click

from broker.cli.common import json_option, note, print_json, print_table, root_option
from broker.cli.values import OutputPath
from broker.workspace import Workspace


@click.command()
@click.argument("folder", type=OutputPath(file_okay=False))
@root_option
def standby(workspace: Workspace, folder: Path) -> None:
    """Write the workspace of a further host into the new FOLDER, also while the host runs."""
    from broker.ops.hosts import make_standby

    os.umask(0o077)
    name = make_standby(workspace, folder.absolute())
    note(f"wrote the host {name} to {folder}, which holds the workspace's private keys")
    note(f"move it to its machine, and start it with `broker serve --root {folder}`")


@click.group()
def state() -> None:
    """Move the state to PostgreSQL or back, and list or drop hosts."""
    os.umask(0o077)


@state.command("to-postgres")
@click.option("--schema", help="An empty one. Default: `state.schema`, else `broker`.")
@root_option
def to_postgres(workspace: Workspace, schema: str | None) -> None:
    """Move the state to the database of `[state]`, or else of BROKER_DATABASE. The host must be stopped."""
    from broker.ops.hosts import move_to_postgres

    note(f"the state is now in {move_to_postgres(workspace, schema)}")


@state.command("to-sqlite")
@root_option
def to_sqlite(workspace: Workspace) -> None:
    """Move the state into this folder, and drop every other host. All must be stopped."""
    from broker.ops.hosts import move_to_sqlite

    move_to_sqlite(workspace)
    note(f"the state is now in {workspace.state}")


@state.command()
@json_option
@root_option
def hosts(workspace: Workspace, as_json: bool) -> None:
    """List the hosts, and by how many receipts each one's archive is behind."""
    from broker.ops.hosts import list_hosts

    listed = list_hosts(workspace)
    if as_json:
        return print_json(listed)
    columns = ["name", "role", "behind", "problem"]
    return print_table(
        columns, [(h["name"], h["role"], str(h["behind"]), h["problem"] or "") for h in listed]
    )


@state.command()
@click.argument("name")
@root_option
def drop(workspace: Workspace, name: str) -> None:
    """Drop a host that is gone for good, so that the outbox keeps nothing for it."""
    from broker.ops.hosts import drop_host

    drop_host(workspace, name)
    note(f"dropped {name}; its folder still holds the workspace's keys and a copy of the record")
