"""The workspace's layout, and how files are written into it."""

import errno
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from broker.domain.errors import SetupError, quoted


def expand_home(path: str | Path) -> Path:
    """As a shell does: `~name` stays as it is if there is no such user, where pathlib would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def locate(cls, root: str | Path | None = None) -> "Workspace":
        """The given folder, else `BROKER_ROOT`, else the platform's data folder."""
        chosen = root or os.environ.get("BROKER_ROOT") or user_data_path("broker")
        return cls(expand_home(chosen).resolve())

    def require(self) -> "Workspace":
        if self.has_state:
            return self
        root, to_read = quoted(self.root, 400), "`broker audit` reads its audit.duckdb with --file"
        if self.state_backup.exists():
            message, hint = f"{root} is a backup", f"`broker restore` makes a workspace from it; {to_read}"
        elif self.archive.exists():
            message = f"state.sqlite is missing from {root}"
            hint = f"put it back, or go on from a backup with `broker restore`; {to_read}"
        elif self.config.exists():
            message, hint = f"no host has run on {root} yet", "run `broker serve` once"
        else:
            message = f"there is no workspace at {root}"
            hint = "`broker serve` makes one; name another with --root or BROKER_ROOT"
        raise SetupError("no_workspace", message, hint)

    @property
    def config(self) -> Path:
        return self.root / "broker.toml"

    @property
    def policies(self) -> Path:
        return self.root / "policies"

    @property
    def roles(self) -> Path:
        return self.root / "roles"

    @property
    def host_file(self) -> Path:
        return self.root / "host.json"

    @property
    def lock(self) -> Path:
        return self.root / "host.lock"

    @property
    def certificate(self) -> Path:
        return self.root / "external-tls" / "server.pem"

    @property
    def tls_key(self) -> Path:
        return self.root / "external-tls" / "server.key"

    @property
    def owner_credential(self) -> Path:
        return self.root / "owner.json"

    @property
    def credentials(self) -> Path:
        return self.root / "credentials"

    @property
    def state(self) -> Path:
        return self.root / "state.sqlite"

    @property
    def membership(self) -> Path:
        """In place of the state, where that is in PostgreSQL."""
        return self.root / "state.host"

    @property
    def has_state(self) -> bool:
        return self.state.exists() or self.membership.exists()

    @property
    def state_backup(self) -> Path:
        """A backup's state has another name, so that no host starts on its old budgets."""
        return self.root / "state.backup"

    @property
    def archive(self) -> Path:
        return self.root / "audit.duckdb"

    @property
    def high_water(self) -> Path:
        return self.root / "audit.size"

    @property
    def verifier_key(self) -> Path:
        return self.root / "audit.vkey"

    @property
    def signing_key(self) -> Path:
        return self.root / "audit.key"

    @property
    def token_key(self) -> Path:
        return self.root / "tokens.key"

    @property
    def evidence(self) -> Path:
        return self.root / "evidence"

    @property
    def models(self) -> Path:
        """The models and learned controllers that evidence used, by digest."""
        return self.evidence / "models"

    @property
    def upstreams(self) -> Path:
        return self.root / "upstreams"


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """With mode 0700, and durably: only a sync of its parent keeps a folder's name, whoever made it."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    try:
        sync_folder(folder.parent)
    except OSError as error:
        # A service's folder often stands in one that it may not read, or on a read-only mount.
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EINVAL, errno.EROFS):
            raise


def write_private(path: Path, content: bytes, *, replace: bool = True) -> None:
    """Write a whole file or none of it, durably, with mode 0600.

    Without `replace`, raises FileExistsError if anything is there, even a dangling link.
    """
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".writing-", delete=False) as draft:
        try:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
            (os.replace if replace else os.link)(draft.name, path)
        finally:
            Path(draft.name).unlink(missing_ok=True)
    sync_folder(path.parent)
