"""What the owner can look at, and stop."""

from collections.abc import Callable, Collection
from typing import Annotated, Any
from uuid import UUID

from msgspec import to_builtins
from msgspec.structs import asdict
from pydantic import Field, StrictInt

from broker.admin.actions import Act, Action, Actions, NoArguments
from broker.admin.grants import known_client
from broker.admin.people import OneOperation
from broker.config.models import WHOLE, StrictModel
from broker.domain.grants import Grant
from broker.gate.core import Core
from broker.gate.discovery import describe_tool
from broker.gate.release import describe, with_result
from broker.state.operations import OperationRow
from broker.state.parties import Principal


class List(StrictModel):
    limit: Annotated[StrictInt, Field(ge=1, le=100_000), WHOLE] = 500
    """The most grants, records and unfinished operations to show. Live and new ones come first."""


class Status(StrictModel):
    request_id: UUID | None = None


def clients(core: Core) -> list[dict[str, Any]]:
    store, now = core.store, core.clock.now()
    return [
        {
            **asdict(client),
            "present": store.presence.spell(client.client_id, now) is not None,
            "seen": store.seen.of_client(client.client_id),
        }
        for client in store.clients.all()
    ]


def people(core: Core) -> list[dict[str, Any]]:
    fingerprint = core.store.credentials.fingerprint
    return [
        {**asdict(person), "has_credential": fingerprint(Principal("person", person.name)) is not None}
        for person in core.store.people.all()
    ]


def grant_summary(core: Core, grant: Grant) -> dict[str, Any]:
    store = core.store
    return {
        **asdict(grant),
        "limits": asdict(grant.limits),
        "client_name": store.clients[grant.client_id].name,
        "state": grant.state(core.clock.now()),
        "used": asdict(store.grants.used(grant.grant_id)),
        "remaining": asdict(store.grants.remaining(grant.grant_id)),
    }


def unfinished(core: Core, limit: int) -> list[dict[str, Any]]:
    rows = sorted(core.store.operations.unfinished(), key=lambda row: row.status == "pending_approval")
    return [
        {
            **to_builtins(describe(core, row)),
            "client_id": row.client_id,
            "client_name": core.store.clients[row.client_id].name,
            "grant_id": row.grant_id,
            "created_at": row.created_at,
        }
        for row in rows[:limit]
    ]


def experiments(core: Core, limit: int, offset: int = 0) -> list[dict[str, Any]]:
    records = core.store.records
    summaries = []
    for experiment in records.newest("experiment", limit, offset):
        current = records.current_revision(experiment.record_id)
        summaries.append(
            {
                "id": experiment.record_id,
                "kind": experiment.kind,
                "task": experiment.task,
                "name": current.body["name"],
                "revision": current.record_id,
                "created_at": experiment.created_at,
            }
        )
    return summaries


def _row(act: Act, arguments: OneOperation) -> OperationRow:
    row = act.core.operation(known_client(act, arguments.client_id).client_id, str(arguments.operation_id))
    act.client_id, act.grant_id = row.client_id, row.grant_id
    return row


def inspect(act: Act, arguments: OneOperation) -> object:
    """Read any client's operation, whatever has become of its grant."""
    return with_result(act.core, _row(act, arguments))


def stop(act: Act, arguments: OneOperation) -> object:
    """Stop any client's operation, whatever has become of its grant."""
    row = _row(act, arguments)
    act.gate.running.stop(row, act.by)
    return with_result(act.core, row)


def oversight_actions(
    actions: Actions, tasks: Collection[str], health: Callable[[], dict[str, Any]]
) -> list[Action]:
    def list_all(act: Act, arguments: List) -> object:
        """Show clients, grants, people, records and unfinished operations, and the host's health."""
        core, limit = act.core, arguments.limit
        return {
            "clients": clients(core),
            "grants": [grant_summary(core, grant) for grant in act.store.grants.recent(act.now, limit)],
            "grants_total": act.store.grants.count(),
            "people": people(core),
            "records": experiments(core, limit),
            "operations": unfinished(core, limit),
            **health(),
        }

    def status(act: Act, arguments: Status) -> object:
        """Show what became of an earlier owner's request or, without `request_id`, the host's health."""
        if arguments.request_id is None:
            return health()
        return with_result(act.core, act.core.operation(act.by, str(arguments.request_id)))

    def discover(act: Act, arguments: NoArguments) -> object:
        """Show every tool and task that can be granted, and every action."""
        return {
            "tools": [describe_tool(tool.spec) for tool in act.core.tools.values()],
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
        Action("list", List, list_all),
        Action("status", Status, status),
        Action("discover", NoArguments, discover),
        Action("inspect", OneOperation, inspect),
        Action("stop", OneOperation, stop),
    ]
