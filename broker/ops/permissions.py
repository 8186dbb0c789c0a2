"""Finds the files of a workspace that another user could read or change."""

import os
import shlex
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from broker.ops.diagnosis import Diagnosis, failed, warning
from broker.workspace import Workspace

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_NAMED_AT_ONCE = 8


def permission_faults(workspace: Workspace, secret_files: Iterable[Path]) -> Iterator[Diagnosis]:
    root = workspace.root
    private = [root, workspace.owner_credential, workspace.tls_key, workspace.signing_key, *secret_files]
    for pattern in ("state.sqlite*", "tokens.key", "audit.duckdb*", "credentials/*", "upstreams/*.secrets/*"):
        private += sorted(root.glob(pattern))
    trusted = [workspace.config, workspace.certificate, workspace.verifier_key, workspace.policies]
    trusted += sorted([*workspace.policies.rglob("*"), *workspace.upstreams.glob("*.json")])
    trusted += sorted([workspace.roles, *workspace.roles.rglob("*")])
    found = {path: path.stat() for path in [*private, *trusted] if path.exists()}

    # A file outside, such as a certificate's key, may rightly be root's.
    strangers = [p for p, status in found.items() if p.is_relative_to(root) and status.st_uid != os.getuid()]
    if strangers:
        fix = f"run broker as that user, or: chown {os.getuid()} {_for_the_shell(strangers)}"
        yield failed(f"another user owns {_listed(strangers, root)}", fix)
    if exposed := [p for p in dict.fromkeys(private) if p in found and found[p].st_mode & _OTHERS]:
        message = f"other users have access to {_listed(exposed, root)}"
        yield failed(message, f"chmod go-rwx {_for_the_shell(exposed)}")
    if writable := [p for p in trusted if p in found and found[p].st_mode & _OTHERS_WRITE]:
        message = f"only the folders above keep other users from changing {_listed(writable, root)}"
        yield warning(message, f"chmod go-w {_for_the_shell(writable)}")


def _listed(paths: list[Path], root: Path) -> str:
    names = [str(path.relative_to(root) if root in path.parents else path) for path in paths]
    more = len(names) - _NAMED_AT_ONCE
    return ", ".join(names[:_NAMED_AT_ONCE]) + (f" and {more} more" if more > 0 else "")


def _for_the_shell(paths: list[Path]) -> str:
    return shlex.join(map(str, paths))
