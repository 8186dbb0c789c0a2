"""Connects the tools for people, their conversations and their webhooks to a host."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from broker.gate.tool import Tool

if TYPE_CHECKING:
    from broker.host.host import Host


def people_tools() -> list[Tool]:
    return []


@asynccontextmanager
async def attach_people(host: "Host") -> AsyncIterator[None]:
    yield
