"""A backup is a workspace, cut at one receipt, that only `restore` turns into a running one."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from broker.admin.maintenance import maintenance
from broker.audit.snapshot import export_for_backup
from broker.config.state import state_of
from broker.domain.actors import Actor
from broker.domain.errors import SetupError, quoted
from broker.gate.running import RESTORED
from broker.host.sharing import adopt_files
from broker.state import sqlite
from broker.state.location import Server, driver
from broker.state.outbox import read_outbox
from broker.state.store import Store
from broker.workspace import Workspace, sync_folder

_LOST_AND_FOUND = "lost+found"
_UNFINISHED = ".unfinished"
_NOT_COPIED = (
    "state.*",
    "audit.duckdb*",
    "audit.size",
    "host.json",
    "host.lock",
    "owner.json",
    "tokens.key",
    _LOST_AND_FOUND,
)
"""Without owner.json the host issues a new token, so one that was replaced since does not come back.
Without tokens.key, a backup gives no one a login to an upstream."""
_DRAFTS: tuple[str, ...] = (".writing-*", ".exporting-*", ".new-audit.duckdb", _UNFINISHED)
_RUNS_IN_PROGRESS = ("chunks", "*.partial")
"""They come and go during the copy, and nothing resumes after a restore."""


@contextmanager
def filling(target: Path, last: str) -> Iterator[Path]:
    """A draft, whose files move into `target`. Only `last` makes that a backup or a workspace.

    The draft is inside `target`, because nothing can be renamed onto a mount point, or into one.
    """
    is_new, draft = not target.exists(), target / _UNFINISHED
    if draft.exists():
        message = f"{target} holds a copy that is under way, or was cut short"
        raise SetupError("not_empty", message, "empty it, or name a new folder")
    if not is_new and not (target.is_dir() and {path.name for path in target.iterdir()} <= {_LOST_AND_FOUND}):
        raise SetupError("not_empty", f"{target} already exists, and is not empty", "name a new folder")
    draft.mkdir(mode=0o700, parents=True)
    try:
        with suppress(PermissionError):  # A mount point may be root's. The files are private all the same.
            target.chmod(0o700)
        yield draft
        for path in draft.rglob("*"):
            sync_folder(path)
        # The archive first: a host does not take a folder that has one for a new workspace.
        archive = Workspace(draft).archive
        for path in sorted(draft.iterdir(), key=lambda path: (path.name == last, path != archive)):
            if path.name == last:
                sync_folder(target)
            path.rename(target / path.name)
        sync_folder(target)
        sync_folder(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and not any(target.iterdir()):
            target.rmdir()


def copy_files(root: Path, target: Path) -> None:
    def left_out(folder: str, names: list[str]) -> list[str]:
        patterns = _DRAFTS
        if Path(folder) == root:
            patterns += _NOT_COPIED
        elif Path(folder).parent == Workspace(root).evidence:
            patterns += _RUNS_IN_PROGRESS
        return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]

    try:
        shutil.copytree(root, target, ignore=left_out, dirs_exist_ok=True)
    except shutil.Error as error:
        source, _, reason = error.args[0][0]
        raise SetupError("cannot_copy", f"cannot copy {quoted(source, 400)}: {reason}") from None


def back_up(workspace: Workspace, target: Path) -> None:
    target = target.resolve()
    if target.is_relative_to(workspace.require().root):
        raise SetupError("inside_workspace", "a backup cannot go inside the workspace", "name another folder")
    with filling(target, workspace.state_backup.name) as draft:
        backup = Workspace(draft)
        # The state comes first. Files that it names never change, so later copies of them agree with it.
        driver(state := state_of(workspace)).copy(state, backup.state_backup)
        if isinstance(state, Server):
            with read_outbox(state) as outbox:
                outbox.fetch_evidence(outbox.first)
        sqlite.check_integrity(backup.state_backup, "keep your earlier backups")
        export_for_backup(workspace, backup.state_backup, backup.archive)
        copy_files(workspace.root, draft)
        if isinstance(state, Server):
            with closing(Store(state, read_only=True)) as store:
                if store.hosts and store.hosts.last_active() != state.host:
                    adopt_files(backup, store)


async def restore(source: Path, workspace: Workspace) -> tuple[str, ...]:
    """Budgets and used UUIDs go back to the backup's time, so no grant of that time may live on."""
    backup = Workspace(source)
    if not backup.state_backup.is_file():
        raise SetupError("not_a_backup", f"{source} is not a backup", "name a folder made by `broker backup`")
    if workspace.root.is_relative_to(source.resolve()):
        raise SetupError("inside_backup", "a workspace cannot go inside its backup", "name another --root")
    sqlite.check_integrity(backup.state_backup, "use another backup")
    with filling(workspace.root, workspace.state.name) as draft:
        restored = Workspace(draft)
        copy_files(source, draft)
        shutil.copy(backup.state_backup, restored.state)
        shutil.copy(backup.archive, restored.archive)
        async with maintenance(restored, "restored") as (store, detail):
            grants = store.grants.unrevoked()
            detail.revoked_grants = tuple(
                i for grant in grants for i in store.grants.revoke_tree(grant.grant_id)
            )
            # A client can do nothing without a grant. A person who was removed since could approve calls.
            for person in store.people.all():
                store.credentials.withdraw(Actor("person", person.name))
            store.settings.set(RESTORED, "yes")
    return detail.revoked_grants
