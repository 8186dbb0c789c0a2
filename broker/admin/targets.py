"""What an action is aimed at, as the rules for administration see it. These gather facts, and judge none."""

from typing import Any
from uuid import UUID

from msgspec.structs import replace

from broker.admin import role_rules
from broker.admin.actions import Act
from broker.admin.consent import expand_tools
from broker.admin.role_rules import Target
from broker.admin.roles import WHOLE_WORKSPACE
from broker.domain.grants import Person
from broker.domain.times import from_text
from broker.domain.tools import ToolSpec

REACHES_WORKSPACE = "reaches-workspace"
"""The owner's label for a tool that can read or write files which its arguments do not name."""


def _workspace_tools(act: Act, tool_ids: tuple[str, ...]) -> tuple[str, ...]:
    registry = act.gate.registry
    guard = registry.policy.rule("workspace-paths")

    def reaches(tool: ToolSpec) -> bool:
        unguarded = tool.commands or (tool.paths and not (guard and guard.shipped))
        return REACHES_WORKSPACE in tool.labels or bool(unguarded and not tool.external)

    return tuple(name for name in tool_ids if name in registry.tools and reaches(registry.tools[name].spec))


def _grant(act: Act, grant_id: UUID | str | None, duration_s: int | None = None) -> Target:
    """What does not exist is no target, and the action then fails by itself."""
    if (grant := act.store.grants.get(str(grant_id))) is None:
        return WHOLE_WORKSPACE
    return role_rules.Grant(
        id=grant.grant_id,
        tools=grant.capabilities,
        workspace_tools=_workspace_tools(act, grant.capabilities),
        on_behalf_of=grant.on_behalf_of,
        duration_seconds=duration_s or (from_text(grant.expires_at) - from_text(grant.created_at)) // 1000,
        tool_calls=grant.limits.tool_calls,
    )


def new_client(act: Act, arguments: Any) -> Target:
    return role_rules.Client(name=arguments.name)


def client(act: Act, arguments: Any) -> Target:
    found = act.store.clients.get(str(arguments.client_id))
    return role_rules.Client(id=found.client_id, name=found.name) if found else WHOLE_WORKSPACE


def new_grant(act: Act, arguments: Any) -> Target:
    terms = arguments.policy
    tools = expand_tools(terms.capabilities, act.gate.registry.tools)
    person = None if terms.on_behalf_of is None else act.store.people.find(terms.on_behalf_of)
    return role_rules.Grant(
        tools=tools,
        workspace_tools=_workspace_tools(act, tools),
        on_behalf_of=person.name if person else terms.on_behalf_of,
        duration_seconds=terms.duration_seconds,
        tool_calls=terms.limits.tool_calls,
    )


def renewed(act: Act, arguments: Any) -> Target:
    return _grant(act, arguments.grant_id, arguments.duration_seconds)


def revoked(act: Act, arguments: Any) -> Target:
    return _grant(act, arguments.grant_id) if arguments.grant_id else client(act, arguments)


def stopped(act: Act, arguments: Any) -> Target:
    row = act.store.operations.get((str(arguments.client_id), str(arguments.operation_id)))
    return _grant(act, row.grant_id if row else None)


def account(act: Act, arguments: Any) -> Target:
    person = act.store.people.find(arguments.name) or Person(name=arguments.name)
    added = tuple(group for group in getattr(arguments, "groups", ()) if group not in person.groups)
    roles = (*act.roles.of(replace(person, groups=person.groups + added)), *getattr(arguments, "roles", ()))
    signs_in = act.store.identities.named(person.name) is not None
    return role_rules.Account(
        id=person.name, name=person.name, roles=roles, added_groups=added, signs_in=signs_in
    )


def upstream(act: Act, arguments: Any) -> Target:
    return role_rules.Upstream(id=arguments.name[:200])


def tally(act: Act, arguments: Any) -> Target:
    return role_rules.Tally(id=arguments.tally[:200])
