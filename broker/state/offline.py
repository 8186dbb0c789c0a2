"""Reading the state from outside the host, whether it runs or not."""

import sqlite3
from contextlib import closing
from pathlib import Path

from broker.state.database import connect
from broker.state.store import Store
from broker.workspace import Workspace


def read_state(workspace: Workspace) -> closing[Store]:
    return closing(Store(workspace.require().state, read_only=True))


def copy_state(workspace: Workspace, target: Path) -> None:
    """A consistent copy in one file, taken while the host goes on writing."""
    target.touch(mode=0o600)
    with (
        closing(connect(workspace.state, read_only=True)) as source,
        closing(sqlite3.connect(target)) as copy,
    ):
        source.backup(copy)
        copy.execute("PRAGMA journal_mode = DELETE")
