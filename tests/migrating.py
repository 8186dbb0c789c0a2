"""A migration of the test's own, and a process that is killed in the middle of some work."""

import multiprocessing
import os
import shutil
import signal
from pathlib import Path

from broker import shipped
from tests import forking  # noqa: F401  # It says what the fork server imports.

_SHIPPED = shipped.SCHEMAS


def add_migration(monkeypatch, folder, store, script):
    """Returns the version that it leads to."""
    schemas = shutil.copytree(_SHIPPED, folder / "schemas", dirs_exist_ok=True)
    version = len(list((_SHIPPED / store).iterdir())) + 1
    (schemas / store / f"{version:03}-test.sql").write_text(script)
    monkeypatch.setattr(shipped, "SCHEMAS", schemas)
    return version


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _run(schemas, work, arguments):
    shipped.SCHEMAS = schemas
    work(*arguments)


def is_killed(work, *arguments):
    """Runs `work` in a process of its own, which either ends well or calls `die`."""
    context = multiprocessing.get_context("forkserver")
    process = context.Process(target=_run, args=(shipped.SCHEMAS, work, arguments))
    process.start()
    process.join(60)
    status = process.exitcode
    process.kill()
    assert status in (0, -signal.SIGKILL)
    return status != 0


def die_at_rename(count, *, after=False):
    rename, left = Path.rename, iter(range(count, -1, -1))

    def counted(path, target):
        if next(left) == 0:
            die(after and rename(path, target))
        return rename(path, target)

    Path.rename = counted
