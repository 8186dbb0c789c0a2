"""`broker serve`: one process, one event loop, until a signal."""

import asyncio
import gc
import os
import signal
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from ipaddress import ip_address

import uvloop
from msgspec import json

from broker.api.app import make_app
from broker.domain.errors import SetupError, quoted
from broker.host.host import Host, open_host
from broker.host.listening import bind_remembered, listening, tls_context
from broker.host.telemetry import configure_logging, observed
from broker.web.serving import serve_workbench
from broker.workspace import Workspace, write_private


def _tls(host: Host) -> ssl.SSLContext:
    """The workspace's certificate, and the owner's own for clients that ask for the public name."""
    workspace, settings = host.workspace, host.config.host
    context = tls_context(workspace.certificate, workspace.tls_key)
    if settings.certificate and settings.key and settings.url:
        public = tls_context(workspace.root / settings.certificate, workspace.root / settings.key)

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
            if settings.url and name == settings.url.host:
                connection.context = public

        context.sni_callback = choose
    elif settings.certificate or settings.key or settings.url or not _is_loopback(settings.listen):
        message = (
            f"{workspace.config}: to serve other machines, `[host]` needs `certificate`, `key` and `url`"
        )
        raise SetupError("invalid_config", message, "use a certificate that those machines trust")
    return context


def _is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        raise SetupError("invalid_config", f"`host.listen` is not an IP address: {quoted(address)}") from None


@asynccontextmanager
async def serving(host: Host, port: int | None = None, http_mcp: bool = False) -> AsyncIterator[str]:
    """Opens every transport of a host, and gives the URL for clients on this machine."""
    settings, tls = host.config.host, _tls(host)
    async with AsyncExitStack() as stack:
        wanted = settings.port if port is None else port
        listeners = [stack.enter_context(bind_remembered(host.store, "port", settings.listen, wanted))]
        port = listeners[0].getsockname()[1]
        if settings.listen not in ("127.0.0.1", "0.0.0.0"):
            listeners.append(stack.enter_context(bind_remembered(host.store, "port", "127.0.0.1", port)))
        routes = []
        if http_mcp:
            from broker.mcp.http import mcp_routes  # The SDK takes over a second to import.

            routes = await stack.enter_async_context(mcp_routes(host, port))
        app = await stack.enter_async_context(observed(host, make_app(host, routes)))
        await stack.enter_async_context(serve_workbench(host))
        for listener in listeners:
            await stack.enter_async_context(listening(app, listener, tls))
        url = f"https://127.0.0.1:{port}"
        write_private(host.workspace.host_file, json.encode({"url": url}) + b"\n")
        stack.callback(host.workspace.host_file.unlink, missing_ok=True)
        # Requests that wait are answered first, so that closing the servers does not cut them off.
        stack.callback(host.core.signals.close)
        yield url


async def _serve(
    workspace: Workspace, port: int | None, http_mcp: bool, ready: Callable[[str], None]
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with open_host(workspace) as host, serving(host, port, http_mcp) as url:
        gc.freeze()  # What was loaded stays, so the collector need not walk it again during calls.
        ready(url)
        await stop.wait()


def serve(workspace: Workspace, port: int | None, http_mcp: bool, ready: Callable[[str], None]) -> None:
    os.umask(0o077)
    configure_logging()
    uvloop.run(_serve(workspace, port, http_mcp, ready))
