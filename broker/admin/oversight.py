"""What the owner can look at, and stop."""

from collections.abc import Callable, Collection
from typing import Annotated, Any
from uuid import UUID

from msgspec.structs import replace
from pydantic import Field, StrictInt

from broker.admin import targets
from broker.admin.actions import Act, Action, Actions, NoArguments, with_result
from broker.admin.grants import known_client
from broker.admin.people import OneOperation
from broker.admin.views import Views
from broker.config.models import WHOLE, StrictModel
from broker.domain.grants import Person
from broker.gate.discovery import describe_tool
from broker.gate.replies import describe
from broker.state.operations import OperationRow


class List(StrictModel):
    limit: Annotated[StrictInt, Field(ge=1, le=100_000), WHOLE] = 500
    """The most grants, records and unfinished operations to show. Live and new ones come first."""


class Status(StrictModel):
    request_id: UUID | None = None


def _row(act: Act, arguments: OneOperation) -> OperationRow:
    row = act.store.operations.of_client(
        known_client(act, arguments.client_id).client_id, str(arguments.operation_id)
    )
    act.client_id, act.grant_id = row.client_id, row.grant_id
    return row


def inspect(act: Act, arguments: OneOperation) -> object:
    """Read any client's operation, whatever has become of its grant."""
    return with_result(act.store, _row(act, arguments))


def stop(act: Act, arguments: OneOperation) -> object:
    """Stop any client's operation, whatever has become of its grant."""
    row = _row(act, arguments)
    act.gate.running.stop(row, act.actor)
    if act.actor.is_owner:
        return with_result(act.store, row)
    return replace(describe(act.store, row), error=None)  # What a tool said may come from anyone's account.


def _with_roles(act: Act, row: dict[str, Any]) -> dict[str, Any]:
    roles = act.roles.of(Person(name=row["name"], groups=row["groups"]))
    return row | {"roles": roles} if roles else row


def oversight_actions(
    actions: Actions, views: Views, tasks: Collection[str], health: Callable[[], dict[str, Any]]
) -> list[Action]:
    def list_all(act: Act, arguments: List) -> object:
        """Show clients, grants, people, records and unfinished operations, and the host's health."""
        return {
            "clients": views.clients(),
            "grants": views.grants(arguments.limit),
            "grants_total": act.store.grants.count(),
            "people": [_with_roles(act, person) for person in views.people()],
            "records": views.experiments(arguments.limit),
            "operations": views.unfinished(arguments.limit),
            **health(),
        }

    def status(act: Act, arguments: Status) -> object:
        """Show what became of an earlier owner's request or, without `request_id`, the host's health."""
        if arguments.request_id is None:
            return health()
        return with_result(
            act.store, act.store.operations.of_client(str(act.actor), str(arguments.request_id))
        )

    def discover(act: Act, arguments: NoArguments) -> object:
        """Show every tool and task that can be granted, and every action."""
        return {
            "tools": [describe_tool(tool.spec) for tool in act.gate.registry.tools.values()],
            "tasks": list(tasks),
            "actions": [
                {
                    "action": a.name,
                    "description": a.description,
                    "input_schema": a.arguments.model_json_schema(),
                }
                for a in actions.known.values()
            ],
        }

    return [
        Action("list", List, list_all, only_looks=True),
        Action("status", Status, status, only_looks=True),
        Action("discover", NoArguments, discover, only_looks=True),
        Action("inspect", OneOperation, inspect),
        Action("stop", OneOperation, stop, target=targets.stopped),
    ]
