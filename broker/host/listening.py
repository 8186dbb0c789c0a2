"""Runs an ASGI application on a socket, inside the host's own event loop."""

import asyncio
import socket
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import formatdate
from functools import lru_cache
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.server import ServerState

from broker.domain.errors import SetupError
from broker.host.host import Host

PEM_HINT = "give a PEM chain with the server's certificate first, and its PEM key with no passphrase"


def bind(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=2048)
    except OSError as error:
        message = f"cannot listen on {address}, port {port}: {error.strerror}"
        raise SetupError("cannot_listen", message, "choose another port, or 0 for a free one") from None


def bind_remembered(host: Host, setting: str, address: str, port: int) -> socket.socket:
    """Port 0 is the last one if that is still free, so that saved addresses outlive a restart."""
    store, listener = host.store, None
    if not port and (last := store.settings.get(setting)):
        with suppress(SetupError):
            listener = bind(address, int(last))
    listener = listener or bind(address, port)
    with store.database:
        store.settings.set(setting, str(listener.getsockname()[1]))
    return listener


def tls_context(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password=lambda: "")
    except OSError as error:
        raise SetupError("tls_identity", f"cannot use {certificate} with {key}: {error}", PEM_HINT) from None
    return context


@lru_cache(maxsize=1)
def _dated(second: int) -> list[tuple[bytes, bytes]]:
    return [(b"date", formatdate(second, usegmt=True).encode())]


class _State(ServerState):
    @property
    def default_headers(self) -> list[tuple[bytes, bytes]]:
        return _dated(int(time.time()))

    @default_headers.setter
    def default_headers(self, _: list[tuple[bytes, bytes]]) -> None:
        pass


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.server_state = _State()
        self.stop = asyncio.Event()

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second, to keep the date and to see whether it should stop."""
        await self.stop.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the host's to handle, once for all its servers."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Closing TLS politely waits for the peer, and an idle client never answers.
        connections: list[Any] = list(self.server_state.connections)
        for connection in connections:
            idle = connection.cycle is None or connection.cycle.response_complete
            if idle and not connection.transport.get_write_buffer_size():
                connection.transport.abort()
        await super().shutdown(sockets)


@asynccontextmanager
async def listening(app: Any, listener: socket.socket, tls: ssl.SSLContext | None) -> AsyncIterator[None]:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        # Longer than clients keep an idle connection, so that a request never meets a closing one.
        timeout_keep_alive=120,
        timeout_graceful_shutdown=1,
    )
    config.load()
    config.ssl = tls
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        while not server.started:
            if task.done():
                task.result()
            await asyncio.sleep(0.005)
        yield
    finally:
        server.should_exit = True
        server.stop.set()
        await task
