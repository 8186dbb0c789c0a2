"""Where a workspace's state is. If it is in PostgreSQL, the folder has state.host, which names its host."""

import re
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import msgspec

from broker.config import StateSettings, load_config
from broker.config.secrets import read_secret
from broker.domain.errors import SetupError, advice
from broker.state.database import StateError
from broker.state.location import Location, Server
from broker.state.store import Store
from broker.workspace import Workspace, write_private


class Membership(msgspec.Struct, frozen=True):
    name: str
    port: int = 0
    """The last one that it listened on."""

    @classmethod
    def new(cls, root: Path, port: int = 0) -> "Membership":
        return cls(f"{re.sub('[^A-Za-z0-9_]+', '_', root.name)[:40]}-{secrets.token_hex(3)}", port)

    @classmethod
    def read(cls, workspace: Workspace) -> "Membership":
        try:
            return msgspec.json.decode(workspace.membership.read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            hint = "make this host anew with `broker standby`"
            raise SetupError("damaged_state", f"{workspace.membership} is damaged: {error}", hint) from None

    def write(self, workspace: Workspace) -> None:
        write_private(workspace.membership, msgspec.json.encode(self) + b"\n")


@cache
def _settings(workspace: Workspace, _host: str) -> StateSettings:
    """Read once, so that a later edit of broker.toml cannot lead a running host to another state."""
    if (settings := load_config(workspace).state) is None:
        message = f"this workspace's state is in PostgreSQL, but {workspace.config} has no `[state]`"
        raise SetupError("invalid_config", message, "put it back; `broker state to-sqlite` moves the state")
    return settings


def server_of(workspace: Workspace, host: str, settings: StateSettings) -> Server:
    url = read_secret(settings.url, workspace, "`state.url`")
    return Server(url, settings.schema_name, settings.takeover_s, host, workspace.root)


def state_of(workspace: Workspace) -> Location:
    if workspace.state.exists() or not workspace.membership.exists():
        return workspace.state
    host = Membership.read(workspace).name
    return server_of(workspace, host, _settings(workspace, host))


@contextmanager
def read_state(workspace: Workspace) -> Iterator[Store]:
    """From outside the host, whether it runs or not."""
    try:
        with closing(Store(state := state_of(workspace.require()), read_only=True)) as store:
            yield store
    except StateError as error:
        message = f"cannot use {state}: {getattr(error, 'cause', error)}"
        raise SetupError("state_unreadable", message, advice(error, "run `broker doctor`")) from None
