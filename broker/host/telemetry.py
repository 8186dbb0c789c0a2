"""Logs, traces and metrics."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from litestar.types import ASGIApp

from broker.host.host import Host


def configure_logging() -> None:
    logging.basicConfig(level=logging.INFO)


@asynccontextmanager
async def observed(host: Host, app: ASGIApp) -> AsyncIterator[ASGIApp]:
    yield app
