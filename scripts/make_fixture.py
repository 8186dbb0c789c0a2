"""Writes this release's workspace and interface snapshots into tests/compatibility/releases/VERSION.

Run it on Linux, as `python -m scripts.make_fixture`, last thing before a release. It touches no other
version's folder.
"""

import json
import shutil
import sqlite3
import tarfile
from contextlib import chdir, closing
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from broker.audit.database import open_archive
from broker.audit.verify import verify
from broker.workspace import Workspace
from scripts import fixture_refunds as refunds
from scripts.fixture_story import CONFIG, Story
from tests.compatibility import interfaces
from tests.compatibility.stored import DIGEST_KEY, MIRROR, RELEASES, STORY, WORKSPACE, leaks
from tests.harness import HostProcess

NOT_PACKED = (
    "*.key",
    "owner.json",
    "external-tls",
    "credentials",
    "host.*",
    "last-verification.json",
)
SECRET_SETTINGS = ("digest_key", "certificate_sha256", "port", "workbench_port")
PUBLIC_SETTINGS = (
    "configuration_recorded",
    "erasing",
    "guarantees_proved",
    "roles_digest",
    "rules_in_force",
    "rules_previous",
)


def live_through(folder: Path) -> tuple[Workspace, dict[str, Any]]:
    with chdir(folder), HostProcess(folder, config=CONFIG + refunds.CONFIG) as host:
        host.stop()
        with closing(sqlite3.connect(host.workspace.state)) as state, state:
            state.execute("UPDATE settings SET value = ? WHERE name = 'digest_key'", (DIGEST_KEY,))
        story = Story(host.start())
        story.begin()
        refunds.begin(story)
        host.stop()
        # While an auditor holds the archive, receipts stay in the outbox, whose format also has to last.
        with open_archive(host.workspace.archive):
            host.start()
            refunds.leave_things_open(story)
            story.leave_things_open()
            host.stop()
    report = verify(host.workspace, deep=True)
    assert 0 < report.signed_size < report.size
    with closing(sqlite3.connect(host.workspace.state)) as state:
        (clock_ms,) = state.execute("SELECT clock_ms FROM tree").fetchone()
    record = {"size": report.size, "signed_size": report.signed_size, "root": report.root.hex()}
    return host.workspace, story.noted | {"record": record, "clock_ms": clock_ms}


def pack(workspace: Workspace, target: Path) -> None:
    with closing(sqlite3.connect(workspace.state)) as state:
        state.executemany("DELETE FROM settings WHERE name = ?", zip(SECRET_SETTINGS))
        state.executescript("DELETE FROM credentials; VACUUM;")
        if unknown := dict(state.execute("SELECT name, value FROM settings")).keys() - PUBLIC_SETTINGS:
            raise SystemExit(f"decide whether these settings are secret, in {__file__}: {unknown}")

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if any(Path(member.name).match(pattern) for pattern in NOT_PACKED):
            return None
        mode = 0o700 if member.isdir() else 0o600
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, mode=mode, deep=False)

    with tarfile.open(target, "w:xz") as archive:
        archive.add(workspace.root, "workspace", filter=anonymous)
        archive.add(workspace.root.parent / MIRROR, MIRROR, filter=anonymous)
    if found := leaks(target, [str(workspace.root.parent), str(Path(__file__).parents[1])]):
        raise SystemExit(f"the workspace cannot be published: {found}")


def main() -> None:
    target = RELEASES / version("broker")
    with TemporaryDirectory() as scratch:
        draft = Path(scratch, "release")
        draft.mkdir()
        workspace, story = live_through(Path(scratch))
        pack(workspace, draft / WORKSPACE)
        (draft / STORY).write_text(json.dumps(story, indent=1) + "\n")
        for name, text in interfaces.snapshots(Path(scratch, "empty")).items():
            (draft / name).write_text(text, "utf-8")
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(draft, target)
    print(f"wrote {target}")


if __name__ == "__main__":
    main()
