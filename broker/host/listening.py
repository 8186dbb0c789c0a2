"""Runs an ASGI application on a socket, inside the host's own event loop."""

import asyncio
import socket
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from email.utils import formatdate
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.server import ServerState

from broker.domain.errors import SetupError
from broker.host.connections import Connection, Connections
from broker.host.host import Host

PEM_HINT = "give a PEM chain with the server's certificate first, and its PEM key with no passphrase"
_CLOSING_S = 1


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
    with store.database:
        last = store.settings.get(setting)
    if last and not port:
        with suppress(SetupError):
            listener = bind(address, int(last))
    listener = listener or bind(address, port)
    with ExitStack() as unless_noted:
        unless_noted.enter_context(listener)
        with store.database:
            store.settings.set(setting, str(listener.getsockname()[1]))
        unless_noted.pop_all()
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


@asynccontextmanager
async def listening(
    app: Any, listener: socket.socket, tls: ssl.SSLContext | None, connections: Connections
) -> AsyncIterator[None]:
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
    )
    config.load()
    state = _State()
    new = partial(Connection, connections, config, state)
    accepting = asyncio.create_task(connections.accept(listener, tls, new))
    try:
        yield
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])
        listener.close()
        await _close([each for each in connections.open if each.server_state is state], state)


async def _close(connections: list[Connection], state: ServerState) -> None:
    """Replies that are under way get a moment to leave."""
    for connection in connections:
        if not connection.transport or (
            connection.is_idle and not connection.transport.get_write_buffer_size()
        ):
            connection.drop()
        else:
            connection.shutdown()
    deadline = time.monotonic() + _CLOSING_S
    while (state.connections or state.tasks) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    for connection in connections:
        connection.drop()
    for task in state.tasks:
        task.cancel()
    await asyncio.gather(*state.tasks, return_exceptions=True)
