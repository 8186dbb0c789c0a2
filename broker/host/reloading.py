"""The owner's action that takes up the external tools of broker.toml while the host runs."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from pydantic import StrictBool

from broker.admin.actions import Act, Action
from broker.config.models import StrictModel
from broker.domain.errors import SetupError
from broker.gate.registry import Registry
from broker.gate.tool import Tool
from broker.host.catalog import with_external_tools
from broker.host.configuration import Configuration
from broker.policy.engine import Policy
from broker.policy.rules import InvalidPolicy
from broker.upstream.servers import Servers, breaks_rules
from broker.upstream.settings import Settings
from broker.workspace import Workspace


class ReloadTools(StrictModel):
    coding_agent: StrictBool = False
    """First add a `[coding_agent]` table, if there is none."""


class _Prepared(NamedTuple):
    settings: Settings
    others: list[Tool]
    tools: list[Tool]
    policy: Policy


def reload_tools_action(
    workspace: Workspace,
    servers: Servers,
    registry: Registry,
    policy_for: Callable[[list[Tool]], Awaitable[Policy]],
    configuration: Configuration,
) -> Action:
    async def prepare(arguments: ReloadTools) -> _Prepared:
        settings = Settings(workspace)
        if arguments.coding_agent and not settings.config.coding_agent:
            settings.add_table("coding_agent")
        kept = [tool for tool in servers.other_tools if not tool.spec.external]
        others = await asyncio.to_thread(with_external_tools, workspace, settings.config, kept)
        tools = [*others, *servers.tools()[len(servers.other_tools) :]]
        try:
            policy = await policy_for(tools)
        except InvalidPolicy as error:
            raise breaks_rules(error) from None
        return _Prepared(settings, others, tools, policy)

    def reload_tools(act: Act, _: ReloadTools) -> object:
        """Take up the `[external]` and `[coding_agent]` tables of broker.toml as they are now."""
        settings, others, tools, policy = act.prepared
        try:
            settings.save()
        except OSError as error:
            raise SetupError("not_written", f"cannot write {error.filename}: {error.strerror}") from None
        configuration.record(settings.config, act.actor, "external.", "coding_agent.", 'tools."coding_agent.')
        registry.adopt(policy, {tool.spec.id: tool for tool in tools}, "tools_changed")
        act.store.database.after_commit(partial(setattr, servers, "other_tools", others))
        return {"tools": [tool.spec.id for tool in others if tool.spec.external]}

    return Action("reload_tools", ReloadTools, reload_tools, prepare=prepare)
