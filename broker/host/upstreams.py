"""Connects upstream servers and plug-ins to a host."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from broker.config import Config
from broker.gate.tool import Tool
from broker.workspace import Workspace

if TYPE_CHECKING:
    from broker.host.host import Host


class OutsideTools:
    """The tools that are not built in. Making one connects to nothing."""

    def __init__(self, workspace: Workspace, config: Config) -> None:
        self._workspace = workspace

    def tools(self) -> list[Tool]:
        return []

    @asynccontextmanager
    async def attach(self, host: "Host") -> AsyncIterator[None]:
        yield
