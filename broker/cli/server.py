"""`broker serve`: one process, one event loop, until a signal."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib import import_module

import uvloop
from msgspec import json

from broker.api.app import make_app
from broker.config import load_config
from broker.domain.errors import Refusal
from broker.host.connections import raise_file_limit
from broker.host.exposure import LOOPBACK, addresses, origins
from broker.host.host import Host, background, open_host
from broker.host.listening import bind_remembered, listening
from broker.host.standby import Standby
from broker.lock import locked
from broker.ops import logs
from broker.ops.telemetry import observed
from broker.web.serving import serve_workbench
from broker.workspace import Workspace, write_private

log = logging.getLogger(__name__)

_YOUNG_OBJECTS = 10_000
"""Above what the calls of one commit hold, which would otherwise be walked several times before they end."""


@asynccontextmanager
async def serving(host: Host, port: int | None = None, http_mcp: bool = False) -> AsyncIterator[str]:
    """Opens every transport of a host, and gives the URL for clients on this machine."""
    settings = host.config.host
    contexts = addresses(host.workspace, settings)
    if port is None:
        port = settings.port or (settings.url and settings.url.port) or 0
    async with AsyncExitStack() as stack:
        listeners = {}
        for address, tls in contexts.items():
            listener = stack.enter_context(bind_remembered(host, "port", address, port))
            listeners[listener], port = tls, listener.getsockname()[1]
        mcp = None
        if http_mcp:
            from broker.mcp.http import mcp_endpoint  # The SDK takes over a second to import.

            mcp = await stack.enter_async_context(mcp_endpoint(host, port))
        if http_mcp or host.config.offers or host.config.sign_in:
            host.authorization.origins, host.authorization.serves_mcp = origins(settings, port), http_mcp
        if host.config.offers and settings.url and not host.config.workbench.public_url:
            log.warning("people on other machines cannot take offers until `workbench.public_url` is set")
        app = await stack.enter_async_context(observed(host, make_app(host, mcp)))
        await stack.enter_async_context(serve_workbench(host))
        for listener, tls in listeners.items():
            await stack.enter_async_context(listening(app, listener, tls, host.connections))
        url = f"https://{LOOPBACK}:{port}"
        write_private(host.workspace.host_file, json.encode({"url": url}) + b"\n")
        if not host.config.state:  # Else it may go on as a standby.
            stack.callback(host.workspace.host_file.unlink, missing_ok=True)
        # Requests that wait are answered first, so that closing the servers does not cut them off.
        stack.callback(host.end_waits)
        yield url


def _announce(host: Host, url: str, ready: Callable[[str], None]) -> None:
    urls = url, host.config.host.url
    gc.freeze()  # What was loaded stays, so the collector need not walk it again during calls.
    gc.set_threshold(_YOUNG_OBJECTS)
    log.info("serving %s at %s", host.workspace.root, " and ".join(map(str, filter(None, urls))))
    ready(url)


@asynccontextmanager
async def _until(stop: asyncio.Event) -> AsyncIterator[None]:
    """Cuts the block short."""

    async def watch() -> None:
        await stop.wait()
        limit.reschedule(0)

    limit = asyncio.timeout(None)
    try:
        async with limit, background(watch()):
            yield
    except TimeoutError:
        if not limit.expired():
            raise


async def _take_turns(
    standby: Standby, stop: asyncio.Event, http_mcp: bool, ready: Callable[..., None]
) -> None:
    if http_mcp:
        import_module("broker.mcp.http")  # Now, so that a takeover need not wait for it.
    while not stop.is_set():
        async with AsyncExitStack() as stack:
            host = None
            async with _until(stop):
                host = await standby.take_over(stack, open_host, partial(ready, standing_by=True))
            if host and host.config.state:
                try:
                    url = await stack.enter_async_context(serving(host, standby.port, http_mcp))
                except Refusal as refusal:  # The database went away just now.
                    log.warning("this host cannot take over: %s", refusal.message)
                    continue
                _announce(host, url, ready)
                async with _until(stop):
                    await host.deposed.wait()
                await host.drain(host.config.state.drain_s)
        gc.unfreeze()
    log.info("stopping")


async def _serve(
    workspace: Workspace, port: int | None, http_mcp: bool, ready: Callable[..., None], new_settings: bool
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    if load_config(workspace).state:
        with locked(workspace):
            workspace.host_file.unlink(missing_ok=True)
            try:
                await _take_turns(Standby(workspace, port, new_settings), stop, http_mcp, ready)
            finally:
                workspace.host_file.unlink(missing_ok=True)
        return
    async with open_host(workspace) as host, serving(host, port, http_mcp) as url:
        _announce(host, url, ready)
        await stop.wait()
        log.info("stopping")


def serve(
    workspace: Workspace,
    port: int | None,
    http_mcp: bool,
    ready: Callable[..., None],
    new_settings: bool = False,
) -> None:
    os.umask(0o077)
    raise_file_limit()
    logs.configure_logging()
    logs.set_level(load_config(workspace).telemetry.log_level)
    uvloop.run(_serve(workspace, port, http_mcp, ready, new_settings))
