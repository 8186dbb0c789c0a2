"""A real host that is quick to start again, with tools whose effects a test can count."""

import json
import os
from contextlib import closing
from functools import partial
from hashlib import sha256

import duckdb
from click.testing import CliRunner

from broker.audit import mover as archiving
from broker.cli import server as serve
from broker.cli.main import main
from broker.workspace import Workspace
from tests.forking import Forked
from tests.harness import HostProcess
from tests.promise.world import World


def _equip(folder, archive_every_s, prepare):
    archiving._INTERVAL_S = archive_every_s
    serve.open_host = partial(serve.open_host, extra_tools=World(folder).tools)
    if prepare:
        prepare()


class ForkedHost(HostProcess):
    """It also has the tools of `World`, and archives more often. `prepare` runs in the host's process."""

    def __init__(self, folder, *, archive_every_s=0.05, **options):
        super().__init__(folder, **options)
        self.world = World(folder)
        self.archive_every_s = archive_every_s

    def _spawn(self, arguments, prepare=None, **options):
        equip = partial(_equip, self.world.folder, self.archive_every_s, prepare)
        return Forked(arguments, prepare=equip, **options)

    def verify(self):
        verify(self.root)


def command(*arguments):
    """A command of the CLI, in this process, which saves importing it again."""
    mask = os.umask(0o077)
    try:
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    finally:
        os.umask(mask)


def verify(root):
    done = command("audit", "verify", "--deep", "--root", root)
    assert done.exit_code == 0, done.output


def archived(root):
    """The receipts in audit.duckdb, as a stock client reads them, each with a `hash` computed here."""
    with closing(duckdb.connect(Workspace.locate(root).archive, read_only=True)) as connection:
        rows = connection.execute("SELECT body FROM receipts ORDER BY seq").fetchall()
    return [json.loads(body) | {"hash": sha256(b"\0" + body.encode()).hexdigest()} for (body,) in rows]
