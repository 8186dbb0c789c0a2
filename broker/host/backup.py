"""A backup is a workspace, cut at one receipt, that only `restore` turns into a running one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from broker.audit.archive import Archiver
from broker.audit.snapshot import export_for_backup
from broker.domain.errors import SetupError
from broker.host.opening import maintenance
from broker.state.offline import copy_state
from broker.workspace import Workspace, sync_folder

STATE_COPY = "state.backup"
"""Not state.sqlite, so that a host cannot be started on a backup with its old budgets."""
_NOT_COPIED = ("state.sqlite*", "audit.duckdb*", "host.json", "host.lock", ".*")


@contextmanager
def _new_folder(target: Path) -> Iterator[Path]:
    """`target` appears whole or not at all."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise SetupError("not_empty", f"{target} already exists, and is not empty", "name a new folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(mkdtemp(dir=target.parent, prefix=f".{target.name}-"))
    try:
        yield draft
        draft.chmod(0o700)
        for path in draft.rglob("*"):
            sync_folder(path)
        draft.replace(target)
        sync_folder(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy_unless_gone(source: str, target: str) -> None:
    """A running simulation removes its chunks when it ends. The state copy does not rest on them."""
    try:
        shutil.copy2(source, target)
    except FileNotFoundError:
        if Path(source).exists():
            raise


def back_up(workspace: Workspace, target: Path) -> None:
    if target.resolve().is_relative_to(workspace.require().root):
        raise SetupError("inside_workspace", "a backup cannot go inside the workspace", "name another folder")
    with _new_folder(target) as draft:
        # The state comes first. Files that it names never change, so later copies of them agree with it.
        copy_state(workspace, draft / STATE_COPY)
        export_for_backup(workspace, draft / STATE_COPY, draft / workspace.archive.name)
        ignore = shutil.ignore_patterns(*_NOT_COPIED)
        shutil.copytree(
            workspace.root, draft, ignore=ignore, copy_function=_copy_unless_gone, dirs_exist_ok=True
        )


async def restore(source: Path, workspace: Workspace) -> tuple[str, ...]:
    """Budgets and used UUIDs go back to the backup's time, so no grant of that time may live on."""
    if not (source / STATE_COPY).is_file():
        raise SetupError("not_a_backup", f"{source} is not a backup", "name a folder made by `broker backup`")
    with _new_folder(workspace.root) as draft:
        shutil.copytree(source, draft, dirs_exist_ok=True)
        restored = Workspace(draft)
        (draft / STATE_COPY).rename(restored.state)
        async with maintenance(restored, "restored") as (store, detail):
            grants = store.grants.unrevoked()
            detail.revoked_grants = tuple(
                i for grant in grants for i in store.grants.revoke_tree(grant.grant_id)
            )
        Archiver(restored).check()
    return detail.revoked_grants
