"""Serves the Workbench beside the API."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from broker.host.host import Host


@asynccontextmanager
async def serve_workbench(host: Host) -> AsyncIterator[None]:
    yield
