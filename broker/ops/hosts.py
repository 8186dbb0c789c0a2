"""Making and dropping further hosts, and moving the state between SQLite and PostgreSQL."""

import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from broker.admin.maintenance import stopped_state
from broker.audit.archive import Archiver
from broker.audit.snapshot import export
from broker.config.state import Membership, read_state, server_of
from broker.domain.errors import SetupError, nearest, quoted
from broker.host.sharing import adopt_files, describe_hosts, withdraw
from broker.ops.backup import copy_files, filling
from broker.state import erasing
from broker.state.hosts import Hosts
from broker.state.location import Server, driver
from broker.state.store import Store
from broker.upstream.accounts import token_key
from broker.upstream.settings import Settings
from broker.workspace import Workspace, sync_folder

DEFAULT_STATE = {"url": {"env": "BROKER_DATABASE"}}


def _hosts_of(store: Store) -> Hosts:
    if store.hosts is None:
        hint = "stop the host, and move it with `broker state to-postgres`"
        raise SetupError("state_in_sqlite", "this workspace's state is in SQLite, which one host uses", hint)
    return store.hosts


def make_standby(workspace: Workspace, target: Path) -> str:
    """The host is named in the state first, so the outbox keeps whatever the copied archive lacks."""
    if (target := target.resolve()).is_relative_to(workspace.root):
        raise SetupError(
            "inside_workspace", "a standby cannot go inside the workspace", "name another folder"
        )
    membership = Membership.new(target)
    with read_state(workspace) as store, ExitStack() as undo:
        hosts = _hosts_of(store)
        with filling(target, workspace.membership.name) as draft:
            standby = Workspace(draft)
            hosts.add(membership.name)
            undo.callback(hosts.drop, membership.name)
            size = export(workspace, standby.archive).size
            token_key(workspace.token_key)
            copy_files(workspace.root, draft)
            for key in (workspace.owner_credential, workspace.token_key):
                shutil.copy(key, draft)
            if erasing.unfinished(store):
                raise SetupError("erasing", "an erasure is under way", "try again when it has finished")
            membership.write(standby)
            hosts.set_archived(size, membership.name)
        undo.pop_all()
    return membership.name


def list_hosts(workspace: Workspace) -> list[dict[str, Any]]:
    with read_state(workspace) as store:
        _hosts_of(store)
        return describe_hosts(store, time.time_ns() // 10**6)


def drop_host(workspace: Workspace, name: str) -> None:
    with read_state(workspace) as store:
        hosts = _hosts_of(store)
        if name not in (names := [host.name for host in hosts.all()]):
            raise SetupError("unknown_host", f"there is no host {quoted(name)}", nearest(name, names))
        if name == hosts.server.host:
            raise SetupError("own_host", f"{quoted(name)} is this host", "drop it from one that stays")
        if name == hosts.last_active() and store.is_held():
            raise SetupError("host_active", f"{quoted(name)} is the active host", "stop it first")
        hosts.drop(name)


def move_to_postgres(workspace: Workspace, schema: str | None = None) -> Server:
    """While state.sqlite is there, it is the state. So a move that was cut short is simply made again."""
    if not workspace.require().state.exists():
        raise SetupError("already_moved", "this workspace's state is already in PostgreSQL")
    with stopped_state(workspace) as store:
        settings = Settings(workspace)
        if settings.config.state is None:
            settings.add_table("state", DEFAULT_STATE)
        if schema:
            settings.add_table("state", {"schema": schema})
        assert settings.config.state is not None
        if not workspace.membership.exists():
            Membership.new(workspace.root, int(store.settings.get("port") or 0)).write(workspace)
        server = server_of(workspace, Membership.read(workspace).name, settings.config.state)
        withdraw(store)
        driver(server).move_in(workspace.state, server)
        settings.save()
        store.database.empty_log()
        # A copy that stayed would hold old budgets, and what is erased later.
        for suffix in ("", "-wal", "-shm"):
            Path(f"{workspace.state}{suffix}").unlink(missing_ok=True)
        sync_folder(workspace.root)
    return server


def move_to_sqlite(workspace: Workspace) -> None:
    """The other hosts are dropped before the file appears, so that none can go on beside it."""
    if not workspace.require().membership.exists():
        raise SetupError("already_moved", "this workspace's state is already in SQLite")
    if not workspace.state.exists():
        with stopped_state(workspace) as store:
            hosts, draft = _hosts_of(store), workspace.state.with_suffix(".moved")
            if hosts.last_active() != hosts.server.host:
                adopt_files(workspace, store)
            hosts.set_archived(Archiver(workspace).move())
            driver(hosts.server).copy(hosts.server, draft)
            for host in hosts.all():
                if host.name != hosts.server.host:
                    hosts.drop(host.name)
            draft.rename(workspace.state)
            sync_folder(workspace.root)
    with stopped_state(workspace):  # A file that is not the latest state must not cost the one that is.
        settings = Settings(workspace)
        if state := settings.config.state:
            server = server_of(workspace, Membership.read(workspace).name, state)
            driver(server).drop(server)
            settings.remove_table("state")
            settings.save()
        workspace.membership.unlink()
