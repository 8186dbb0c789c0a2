"""The lock that a host holds on its workspace."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from broker.domain.errors import SetupError
from broker.workspace import Workspace, make_folder


@contextmanager
def locked(workspace: Workspace) -> Iterator[None]:
    """The kernel drops the lock with the process, so a killed host leaves none behind."""
    make_folder(workspace.root)
    if workspace.root.stat().st_mode & stat.S_ISVTX:
        message = f"{workspace.root} is a shared folder, and a workspace is made private"
        raise SetupError("shared_folder", message, "name a folder inside it with --root")
    descriptor = os.open(workspace.lock, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"a host is already running on the workspace {workspace.root}"
            raise SetupError("host_running", message, "stop it first, or name another --root") from None
        yield
    finally:
        os.close(descriptor)


def is_locked(workspace: Workspace) -> bool:
    """Whether a host runs. A killed one leaves host.json behind, and its port may be another's by now."""
    with suppress(FileNotFoundError), workspace.lock.open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
