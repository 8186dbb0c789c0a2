"""Connect an agent: prepares requests for the owner to send. It creates nothing, and handles no token."""

import os
from typing import Any
from uuid import uuid4

from broker.config.models import validate
from broker.domain.errors import Refusal, invalid, nearest, quoted
from broker.domain.tokens import TOKEN
from broker.web.plans import Choices, Plan
from broker.web.visit import Reply, Visit, page

_LISTS = ("tools", "tasks", "resources")
_OFFERED_EXPERIMENTS = 50
_STARTING = {"preset": "prepare", "minutes": "60", "calls": "100", "kibibytes": "1024", "runs": "1000"}


def _plan(visit: Visit, entered: dict[str, Any]) -> Plan:
    choices = validate(Choices, {name: value for name, value in entered.items() if value})
    enrolled = visit.views.client(str(choices.recipient))
    if choices.recipient and (enrolled is None or enrolled.revoked):
        raise invalid("the recipient is no longer enrolled", "choose another")
    for task in choices.tasks:
        if task not in visit.host.tasks:
            raise invalid(f"there is no task {quoted(task)}", nearest(task, visit.host.tasks))
    tools = {name: tool.spec for name, tool in visit.host.registry.tools.items()}
    return Plan(choices, enrolled, tools, visit.host.workspace)


def _doubt_about_client(visit: Visit, plan: Plan) -> str | None:
    if plan.client_id is None:
        return None
    if (client := visit.views.client(str(plan.client_id))) is None:
        return "No client has this id. Copy `client_id` from the result of the enroll request."
    if not plan.is_for(client):
        kind = "read-only client" if client.read_only else "client"
        return (
            f"This id is that of the {kind} {quoted(client.name)}, which the command above does not enroll."
            " Enroll the new client and fill in its id, or choose the other as the recipient."
        )
    return None


def _doubt_about_grant(visit: Visit, plan: Plan) -> str | None:
    if plan.grant_id is None:
        return None
    grant = visit.views.grant(str(plan.grant_id))
    if grant is None or grant.client_id != str(plan.client_id):
        return "This client has no grant with this id. Copy `grant_id` from the delegate request's result."
    if not plan.has_terms_of(grant):
        return "The grant with this id has other terms. Revoke it, delegate again, and fill in the new id."
    return None


async def _show(visit: Visit, entered: dict[str, Any], plan: Plan | None, error: Refusal | None) -> Reply:
    # The ids stay in the form when the choices change, and must not outlast what was agreed to.
    if doubt := plan and _doubt_about_client(visit, plan):
        plan = _plan(visit, entered | {"client_id": "", "grant_id": ""})
    return await visit.show(
        "connect.html",
        status_code=400 if error else 200,
        entered=dict.fromkeys(Choices.model_fields, "") | entered,
        plan=plan,
        doubt=doubt or (plan and _doubt_about_grant(visit, plan)),
        # Unlike `Path.is_file`, this raises for no path that the owner can type.
        has_credential=plan and os.path.isfile(plan.credential),  # noqa: PTH113
        error=error,
        clients=[client for client in visit.views.clients() if not client["revoked"]],
        people=visit.views.people(),
        tools=[tool.spec for tool in visit.host.registry.tools.values()],
        tasks=list(visit.host.tasks),
        experiments=visit.views.experiments(_OFFERED_EXPERIMENTS),
    )


@page("/connect", "connect")
async def choose(visit: Visit) -> Reply:
    lists = {"tools": [], "resources": [], "tasks": list(visit.host.tasks)}
    return await _show(visit, {**_STARTING, **lists, "plan": str(uuid4())}, None, None)


@page("/connect", "connect", "POST")
async def prepare(visit: Visit) -> Reply:
    entered: dict[str, Any] = {
        name: visit.form.getall(name, []) if name in _LISTS else visit.typed(name)
        for name in Choices.model_fields
    }
    try:
        if pasted := [name for name, value in entered.items() if TOKEN.search(str(value))]:
            entered |= {name: [] if name in _LISTS else "" for name in pasted}
            raise invalid(f"`{pasted[0]}` held a token, which was dropped", "this page never needs one")
        return await _show(visit, entered, _plan(visit, entered), None)
    except Refusal as error:
        return await _show(visit, entered, None, error)
