"""Streamable HTTP at /mcp."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from litestar.handlers import ASGIRouteHandler

from broker.host.host import Host


@asynccontextmanager
async def mcp_routes(host: Host, port: int) -> AsyncIterator[list[ASGIRouteHandler]]:
    yield []
