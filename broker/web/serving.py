"""Serves the Workbench beside the API: over HTTP on loopback, and over HTTPS at a `public_url`."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from litestar import Litestar
from litestar.datastructures import State

from broker.host.exposure import public_workbench
from broker.host.host import Host
from broker.host.listening import bind, bind_remembered, listening
from broker.web.pages import ROUTES
from broker.web.pages.frame import part_of_a_route
from broker.web.site import Site
from broker.web.visit import FORM_BYTES, Workbench


def _public(host: Host) -> tuple[Site, ssl.SSLContext, socket.socket] | None:
    settings = host.config.workbench
    tls, url = public_workbench(host.workspace, settings), settings.public_url
    if not (tls and url and url.port):
        return None
    listener = bind(settings.public_listen, settings.public_port or url.port)
    return Site(str(url).rstrip("/"), public=True), tls, listener


@asynccontextmanager
async def serve_workbench(host: Host) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        bench = Workbench(host)
        stack.push_async_callback(bench.close)
        app = Litestar(
            ROUTES,
            state=State({"bench": bench}),
            exception_handlers={404: part_of_a_route},
            request_max_body_size=FORM_BYTES,
            openapi_config=None,
            logging_config=None,
        )
        port = host.config.workbench.port
        listener = stack.enter_context(bind_remembered(host, "workbench_port", "127.0.0.1", port))
        local = Site(f"http://127.0.0.1:{listener.getsockname()[1]}", public=False)
        await stack.enter_async_context(
            listening(local.guarded(app, host.refusals), listener, None, host.connections)
        )
        public_url = None
        if public := _public(host):
            site, tls, listener = public
            await stack.enter_async_context(
                listening(
                    site.guarded(app, host.refusals), stack.enter_context(listener), tls, host.connections
                )
            )
            public_url = site.url
        host.actions.add([host.sign_ins.action(local.url, public_url)])
        host.servers.workbench_urls = [*filter(None, [local.url, public_url])]
        host.authorization.workbench_url = public_url or local.url
        yield
