"""A real host that is quick to start again: `broker serve`, forked from a process that has imported it."""

import json
import multiprocessing
import os
import signal
from contextlib import closing
from functools import partial
from hashlib import sha256
from pathlib import Path

import duckdb
from click.testing import CliRunner

from broker.cli.main import main
from broker.host import archiving
from broker.server import serve
from broker.workspace import Workspace
from tests.harness import HostProcess, eventually
from tests.promise.world import World

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "pytest"])


def _serve(folder, log, archive_every_s, prepare):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    archiving._INTERVAL_S = archive_every_s
    serve.open_host = partial(serve.open_host, extra_tools=World(folder).tools)
    if prepare:
        prepare()
    main(["serve", "--root", str(Path(folder, "workspace")), "--port", "0"])


class ForkedHost(HostProcess):
    """It also has the tools of `World`, and archives more often. `prepare` runs in the host's process."""

    def __init__(self, folder, *, archive_every_s=0.05, **options):
        super().__init__(folder, **options)
        self.world = World(folder)
        self.archive_every_s = archive_every_s

    def launch(self, prepare=None):
        self.workspace.host_file.unlink(missing_ok=True)
        arguments = (self.folder, self.log, self.archive_every_s, prepare)
        self.process = _PROCESSES.Process(target=_serve, args=arguments, daemon=True)
        self.process.start()

    def starts(self, prepare=None):
        self.launch(prepare)
        eventually(lambda: self.workspace.host_file.exists() or not self.process.is_alive(), 90)
        return self.process.is_alive()

    def start(self, prepare=None):
        assert self.starts(prepare), self.log.read_text()
        self.url = json.loads(self.workspace.host_file.read_text())["url"]
        return self

    def stop(self, how=signal.SIGTERM):
        if self.process is None:
            return None
        if self.process.is_alive():
            os.kill(self.process.pid, how)
        self.process.join(60)
        self.process.kill()
        return self.process.exitcode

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
