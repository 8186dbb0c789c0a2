"""The `broker` command as a process of its own, forked from one that has imported the package.

Importing is most of a command's life, and seconds of a host's start. This way a test run pays for it once.
"""

import json
import multiprocessing
import os
import runpy
import shlex
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingUnixStreamServer
from tempfile import TemporaryDirectory

from broker.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])
_REAPING = threading.Lock()
"""An exit status can be read only once, and starting a process reads those of all the others."""


def _run(arguments, streams, env, cwd, prepare, script):
    multiprocessing.current_process().daemon = False  # Some commands have a pool of workers.
    for number, stream in enumerate(streams):
        with stream:
            os.dup2(stream.fileno(), number)
    sys.stdin = os.fdopen(0, closefd=False)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd or ".")
    if prepare:
        prepare()
    if script:
        sys.argv = [str(script), *arguments]
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        main(arguments, prog_name="broker")


class Forked:
    """`broker ARGUMENTS`, used like a `Popen` whose streams are open files.

    `prepare` runs in the process first. A Python `script` takes the place of `broker`.
    """

    def __init__(self, arguments, *, stdin, stdout, stderr, env=None, cwd=None, prepare=None, script=None):
        self.args = list(map(str, arguments))
        streams = [Connection(os.dup(file.fileno())) for file in (stdin, stdout, stderr)]
        work = (self.args, streams, dict(env or os.environ), cwd, prepare, script)
        self._process = _CONTEXT.Process(target=_run, args=work, daemon=True)
        with _REAPING:
            self._process.start()
        for stream in streams:
            stream.close()
        self.pid = self._process.pid

    def poll(self):
        with _REAPING:
            return self._process.exitcode

    def wait(self, timeout):
        wait([self._process.sentinel], timeout)
        if (status := self.poll()) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return status

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def fresh(arguments, **options):
    """The same in a new interpreter, for when its start, its imports or its memory matter."""
    return subprocess.Popen([sys.executable, "-m", "broker", *map(str, arguments)], **options)


class _Shimmed(StreamRequestHandler):
    def handle(self):
        stdin, stdout, stderr = map(Connection, socket.recv_fds(self.connection, 1, 3)[1])
        arguments, env, cwd = json.loads(self.rfile.readline())
        with stdin, stdout, stderr:
            process = Forked(arguments, stdin=stdin, stdout=stdout, stderr=stderr, env=env, cwd=cwd)
        self.server.started.append(process)
        self.wfile.write(b"%d\n" % process.pid)
        self.wfile.write(b"%d\n" % process.wait(None))


@contextmanager
def forking_command():
    """A folder for a script's PATH, whose `broker` is `Forked`. What still runs at the end is killed."""
    with TemporaryDirectory() as folder, ThreadingUnixStreamServer(f"{folder}/socket", _Shimmed) as server:
        shim = [sys.executable, "-IS", str(Path(__file__).with_name("shim.py")), server.server_address]
        Path(folder, "broker").write_text(f'#!/bin/sh\nexec {shlex.join(shim)} "$@"\n')
        Path(folder, "broker").chmod(0o700)
        server.started = []
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield folder
        finally:
            server.shutdown()
            for process in server.started:
                process.kill()
