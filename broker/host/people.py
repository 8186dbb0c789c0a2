"""Connects the tools for people, their conversations and their webhooks to a host."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

from broker.admin.actions import Action
from broker.gate.tool import Tool
from broker.people.answers import answer_action, post_if_unhandled
from broker.people.conversations import Conversations
from broker.people.messages import CONVERSATION_ACTIONS
from broker.people.webhooks import RetryWebhooks, Webhooks
from broker.tools.conversation import CONVERSATION_TOOLS
from broker.tools.people import PEOPLE_TOOLS

if TYPE_CHECKING:
    from broker.host.host import Host


def people_tools() -> list[Tool]:
    return [*PEOPLE_TOOLS, *CONVERSATION_TOOLS]


@asynccontextmanager
async def attach_people(host: "Host") -> AsyncIterator[None]:
    core = host.core
    webhooks = Webhooks(host.workspace, host.config, core)
    webhooks.listen()
    await core.database.durable()
    host.health_checks["webhooks"] = webhooks.health
    host.actions.add([answer_action(core), *CONVERSATION_ACTIONS])
    host.actions.add([Action("retry_webhooks", RetryWebhooks, webhooks.retry)])
    core.inbox.on_closed.append(partial(post_if_unhandled, core))
    chores = [Conversations(core).lapse_claims(), *(receiver.run() for receiver in webhooks.receivers)]
    tasks = [asyncio.create_task(chore) for chore in chores]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
