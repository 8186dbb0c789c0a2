"""Connect an agent: a form, then the terms with a button and the commands. No page handles a token.

The terms have a page of their own, whose address holds the choices. So nothing can be edited beside a
command, and Back and reloading lose nothing.
"""

import os
from collections import defaultdict
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode
from uuid import uuid4

from litestar.datastructures import MultiDict

from broker.admin.consent import usual_tasks
from broker.admin.dialects import DIALECTS
from broker.config.models import validate
from broker.domain.errors import BrokerError, Failure, Refusal, invalid, quoted
from broker.domain.tokens import TOKEN
from broker.web.plans import Choices, Plan
from broker.web.visit import Reply, Visit, page, status_of
from broker.workspace import make_folder

_LISTS = ("tools", "tasks", "resources")
_OFFERED_EXPERIMENTS = 50
_LONGEST_QUERY = 24_000
_STARTING = {"preset": "prepare", "minutes": "60", "calls": "100", "kibibytes": "1024", "runs": "1000"}


def _entered(sent: MultiDict[str]) -> dict[str, Any]:
    return {
        name: sent.getall(name, []) if name in _LISTS else sent.get(name, "").strip()
        for name in Choices.model_fields
    }


def _query(entered: dict[str, Any]) -> str:
    return urlencode({name: value for name, value in entered.items() if value}, doseq=True)


def _plan(visit: Visit, entered: dict[str, Any]) -> Plan:
    choices = validate(Choices, {name: value for name, value in entered.items() if value})
    plan, actor = Plan(choices, visit.host, visit.actor, from_afar=visit.site.public), visit.actor
    if plan.enroll and actor.is_owner and not visit.views.client(plan.client_id) and _exists(plan):
        raise invalid(
            f"the credential file {quoted(plan.credential, 400)} exists, and is never overwritten",
            "choose its client as the recipient, or give another name or path",
        )
    return plan


def _exists(plan: Plan) -> bool:
    return os.path.lexists(plan.credential)  # Unlike `Path`, this raises for no path that can be typed.


async def _form(visit: Visit, entered: dict[str, Any], error: BrokerError | None = None) -> Reply:
    servers, upstreams = defaultdict(list), visit.host.servers.health()
    for tool in visit.host.registry.tools.values():
        servers[tool.spec.domain].append(tool.spec)
    actor, views = visit.actor, visit.views
    return await visit.show(
        "connect.html",
        status_code=400 if error else 200,
        entered=entered,
        error=error,
        clients=[client for client in views.clients() if not client["revoked"]],
        people=[person["name"] for person in views.people() if actor.is_owner or person["name"] == actor.id],
        servers=dict(sorted(servers.items(), key=lambda each: each[0] not in upstreams)),
        tasks=list(visit.host.tasks),
        experiments=views.experiments(_OFFERED_EXPERIMENTS),
    )


@page("/connect", "delegate")
async def choose(visit: Visit) -> Reply:
    entered = _entered(visit.query)
    starting = {} if entered["preset"] else _STARTING | {"tasks": usual_tasks(visit.host.tasks)}
    return await _form(visit, entered | starting)


@page("/connect", "delegate", "POST")
async def prepare(visit: Visit) -> Reply:
    entered = _entered(visit.form) | {"plan": str(uuid4())}
    try:
        if pasted := [name for name, value in entered.items() if TOKEN.search(str(value))]:
            entered |= {name: [] if name in _LISTS else "" for name in pasted}
            raise invalid(f"`{pasted[0]}` held a token, which was dropped", "this page never needs one")
        if len(query := _query(entered)) > _LONGEST_QUERY:
            raise invalid(
                "too many tools are ticked one by one", "tick whole servers, or use `broker connect`"
            )
        _plan(visit, entered)
    except Refusal as error:
        return await _form(visit, entered, error)
    return visit.go(f"/connect/terms?{query}")


async def _terms(
    visit: Visit, entered: dict[str, Any], plan: Plan, error: BrokerError | None = None
) -> Reply:
    views, actor = visit.views, visit.actor
    sent = [views.answer_to(actor, str(each.request_id)) for each in (plan.enroll, plan.delegate) if each]
    failures = [answer["error"] for answer in sent if answer and answer["error"]]
    granted = sent[-1] and sent[-1]["result"]
    grant = views.lineage(granted["grant_id"])[-1] if granted else None
    is_enrolled = views.client(plan.client_id) is not None
    again = {"recipient": plan.client_id} if is_enrolled else {}
    dialect = visit.query.get("client", "")
    return await visit.show(
        "terms.html",
        status_code=status_of(error) if error else 200,
        plan=plan,
        query=_query(entered),
        query_to_change=_query(entered | again | {"plan": ""}),
        error=error or next(iter(failures), None),
        has_failed=bool(failures),
        is_enrolled=is_enrolled,
        grant=grant,
        other_grants=len(set(views.live_grants(plan.client_id)) - {grant and grant["grant_id"]}),
        lacks_credential=actor.is_owner and not _exists(plan),
        dialects=DIALECTS,
        chosen=dialect if dialect in DIALECTS else next(iter(DIALECTS)),
    )


@page("/connect/terms", "delegate")
async def terms(visit: Visit) -> Reply:
    entered = _entered(visit.query)
    try:
        plan = _plan(visit, entered)
    except Refusal as error:
        return await _form(visit, entered, error)
    return await _terms(visit, entered, plan)


@page("/connect/terms", "delegate", "POST")
async def give_grant(visit: Visit) -> Reply:
    entered = _entered(visit.query)
    try:
        plan = _plan(visit, entered)
    except Refusal as error:
        return await _form(visit, entered, error)
    try:
        if visit.typed("shown") != str(plan.delegate.request_id):
            message = "the tools have changed since the terms were shown, so nothing was granted"
            raise Failure("terms_changed", message, "read them again")
        if plan.enroll and not visit.views.client(plan.client_id):
            if visit.actor.is_owner:
                with suppress(OSError):  # `enroll` then says why it cannot write.
                    make_folder(plan.credential.parent)
            await visit.send(plan.enroll)
        await visit.send(plan.delegate)
    except BrokerError as error:
        return await _terms(visit, entered, plan, error)
    return visit.go(f"/connect/terms?{_query(entered)}")
