"""Sends someone to an OAuth server in their browser, and catches where it ends."""

import os
import select
import sys
import threading
import time
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import click

from broker.cli.common import note
from broker.domain.errors import SetupError

_PATIENCE_S = 600


def visit(url: str, *, browser: bool) -> str:
    """The address at which the browser ends: caught on loopback or pasted, whichever comes first."""
    asked = parse_qs(url.rpartition("#")[2].partition("?")[2])
    arrived: list[str] = []

    def offer(address: str) -> bool:
        if is_ours := parse_qs(address.partition("?")[2].partition("#")[0]).get("state") == asked["state"]:
            arrived.append(address)
        return is_ours

    with _listening(asked["redirect_uri"][0], offer):
        note("Open this address in a browser, and log in:")
        click.echo(url)
        note("If the last page does not load, paste its address here.")
        # Without a terminal no one may be watching, and a text browser would take the terminal over.
        if browser and sys.stderr.isatty() and _has_display():
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        # Polled and unbuffered, so that what is typed later is left for the next question.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as keyboard:
            inputs, deadline = [keyboard], time.monotonic() + _PATIENCE_S
            while not arrived and time.monotonic() < deadline:
                if not select.select(inputs, [], [], 0.1)[0]:
                    continue
                if not (line := keyboard.readline()):
                    inputs = []
                elif (text := line.decode(errors="replace").strip().strip("'\"")) and not offer(text):
                    note("That is not where this login ended. Paste the whole address, with its `state=`.")
    if not arrived:
        raise SetupError("login_failed", "nobody logged in for ten minutes", "run the command again")
    return arrived[0]


def _has_display() -> bool:
    return sys.platform == "darwin" or not {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}.isdisjoint(os.environ)


@contextmanager
def _listening(redirect_uri: str, offer: Callable[[str], bool]) -> Iterator[None]:
    """If the port is taken, or the address is not this machine's, pasting still works."""
    target, server = urlsplit(redirect_uri), None

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            is_ours = offer(f"http://{target.netloc}{self.path}")
            self.send_response(200 if is_ours else 404)
            self.send_header("content-type", "text/plain")
            self.end_headers()
            self.wfile.write(b"You can close this page, and return to the terminal." if is_ours else b"")

        def log_message(self, *_: object) -> None:
            pass

    if target.scheme == "http" and target.hostname in ("127.0.0.1", "localhost"):
        with suppress(OSError):
            server = ThreadingHTTPServer(("127.0.0.1", target.port or 80), Handler)
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield
    finally:
        if server:
            server.shutdown()
            server.server_close()
