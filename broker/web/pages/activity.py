"""Activity: the receipts, and one operation's timeline with the reasons for its decisions."""

from datetime import date
from functools import partial
from typing import get_args

import msgspec

from broker.audit.browsing import Filter
from broker.audit.verify import last_verification
from broker.domain.errors import invalid, quoted
from broker.domain.facts import Decision
from broker.domain.operations import Status
from broker.domain.receipts import Kind
from broker.review.explain import explain
from broker.web.visit import Reply, Visit, page

_ON_A_PAGE = 50
_TIMELINE_RECEIPTS = 100


def _filter(visit: Visit) -> Filter:
    given = {name: visit.query.get(name, "").strip() for name in Filter.__struct_fields__}
    given |= {name: text.lower() for name, text in given.items() if name.endswith("_id")}
    try:
        given["day"] = given["day"] and date.fromisoformat(given["day"]).isoformat()
    except ValueError:
        raise invalid(f"{quoted(given['day'])} is not a day", "write it as 2030-01-31") from None
    return Filter(**given)


def _names(visit: Visit) -> dict[str, str]:
    return {client["client_id"]: client["name"] for client in visit.views.clients()}


@page("/activity", "read_record")
async def activity(visit: Visit) -> Reply:
    wanted, before = _filter(visit), visit.number("before")
    found = await visit.bench.record.lines(wanted, before, _ON_A_PAGE + 1)
    lines = found.lines[:_ON_A_PAGE]
    return await visit.show(
        "activity.html",
        wanted=wanted,
        lines=lines,
        problem=found.problem,
        before=before,
        older=lines[-1].seq if len(found.lines) > _ON_A_PAGE else None,
        size=visit.host.recorder.committed,
        verification=await visit.bench.off_loop(partial(last_verification, visit.host.workspace)),
        names=_names(visit),
        options={"kind": get_args(Kind), "decision": get_args(Decision), "status": get_args(Status)},
        tools=[*visit.host.registry.tools, *visit.host.actions.known],
        rules=[rule.id for rule in visit.host.registry.policy.rules],
    )


@page("/activity/{seq:str}", "read_record")
async def operation(visit: Visit) -> Reply:
    bench = visit.bench
    receipts, documents = await bench.record.timeline(visit.number("seq") or 0, _TIMELINE_RECEIPTS)
    explanations = await bench.off_loop(
        lambda: {
            receipt.seq: explain(
                bench.policy_of(documents[receipt.policy_digest]), receipt.facts, receipt.detail
            )
            for receipt in receipts
            if receipt.facts and receipt.policy_digest
        }
    )
    return await visit.show(
        "operation.html",
        receipts=receipts,
        bodies={receipt.seq: msgspec.to_builtins(receipt) for receipt in receipts},
        explanations=explanations,
        names=_names(visit),
    )
