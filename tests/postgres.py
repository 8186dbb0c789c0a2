"""A PostgreSQL server of our own on 127.0.0.1, and a relay that can harm the way to it.

With BROKER_TEST_STATE=postgres, every host of the harness keeps its state there.
"""

import atexit
import os
import pwd
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import closing, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import pytest

EVERYWHERE = os.environ.get("BROKER_TEST_STATE") == "postgres"
sqlite_only = pytest.mark.skipif(EVERYWHERE, reason="it is about SQLite's file")
in_full = pytest.mark.postgres_in_full
"""Too slow for every run, so it is collected only with that variable."""


def _programs():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))[-1:], shutil.which("initdb")]
    if not any(found):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    return Path(next(filter(None, found))).resolve().parent


class Postgres:
    def __init__(self):
        self._programs, self.folder = _programs(), Path(tempfile.mkdtemp(prefix="broker-postgres-"))
        self._as, self.process = {}, None
        if os.geteuid() == 0:  # It refuses to run as root.
            user = pwd.getpwnam("nobody")
            os.chown(self.folder, user.pw_uid, user.pw_gid)
            self._as = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        self.data, self._password = self.folder / "data", os.urandom(12).hex()
        (secret := self.folder / "password").write_text(self._password)
        secret.chmod(0o644)
        options = [
            "-U",
            "broker",
            "-A",
            "password",
            "--pwfile",
            secret,
            "-E",
            "UTF8",
            "--locale",
            "C.UTF-8",
            "-N",
        ]
        command = [self._programs / "initdb", "-D", self.data, *options]
        subprocess.run(command, check=True, capture_output=True, cwd=self.folder, **self._as)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.start()

    def url(self, port=None):
        return f"postgresql://broker:{self._password}@127.0.0.1:{port or self.port}/postgres?sslmode=disable"

    def connect(self):
        import psycopg

        return psycopg.connect(self.url(), autocommit=True, connect_timeout=5)

    def start(self):
        import psycopg

        command = [
            self._programs / "postgres",
            "-D",
            self.data,
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
        ]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, **self._as)
        deadline = time.monotonic() + 90
        while True:
            with suppress(psycopg.OperationalError), self.connect():
                return
            assert self.process.poll() is None, (self.folder / "log").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def stop(self, how=signal.SIGINT):
        """SIGQUIT is a crash, from which it recovers by its WAL."""
        self.process.send_signal(how)
        self.process.wait(60)

    def close(self):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.folder)


@cache
def shared():
    server, owner = Postgres(), os.getpid()
    atexit.register(lambda: os.getpid() == owner and server.close())
    return server


def schema_of(root):
    return f"w{sha256(bytes(root)).hexdigest()[:16]}"


def state_table(root, url=None, **keys):
    """For broker.toml. The schema is that of this folder alone."""
    root.mkdir(parents=True, exist_ok=True)
    point(root, url or shared().url())
    lines = "".join(f"{name} = {value}\n" for name, value in keys.items())
    return f'\n[state]\nurl = {{ file = "database.url" }}\nschema = "{schema_of(root)}"\n{lines}'


def location(root, on_server=EVERYWHERE, url=None):
    """Of a state with no workspace around it."""
    from broker.state.location import Server

    return (
        Server(url or shared().url(), schema_of(root), 10, "one", root)
        if on_server
        else root / "state.sqlite"
    )


def point(root, url):
    (root / "database.url").touch(mode=0o600)
    (root / "database.url").write_text(url)


class Relay:
    """Passes bytes between clients and the server, each way after `delay_s`."""

    def __init__(self, server, delay_s=0):
        self._target, self._delay_s = ("127.0.0.1", server.port), delay_s
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = server.url(self._listener.getsockname()[1])
        self.passing = threading.Event()
        """While it is clear, nothing passes, and neither end is told."""
        self.passing.set()
        self.refusing = False
        self.harm = None
        """Called with what a client sends. "request" ends the connection before that, "answer" after it."""
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._pass, args=(client,), daemon=True).start()

    def _pass(self, client):
        with suppress(OSError), closing(client), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            poll, lose = select.poll(), None
            poll.register(client, select.POLLIN)
            poll.register(server, select.POLLIN)
            while not self.refusing:
                for descriptor, _ in poll.poll(50):
                    source, target = (client, server) if descriptor == client.fileno() else (server, client)
                    data = source.recv(1 << 18)
                    self.passing.wait()
                    if source is client and self.harm and not lose:
                        lose = self.harm(data)
                    if not data or lose == ("request" if source is client else "answer"):
                        return
                    if self._delay_s:
                        time.sleep(self._delay_s)
                    target.sendall(data)

    def close(self):
        self.refusing = True
        self.passing.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
