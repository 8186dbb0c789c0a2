"""Policies: the rules in force, and what they would say to an imagined call."""

from datetime import datetime
from typing import Any

import msgspec

from broker.domain.decoding import parse_json
from broker.domain.errors import BrokerError, Refusal, invalid, quoted
from broker.domain.facts import ChainedGrant
from broker.review.explain import Explanation, explain, imagined_facts
from broker.review.testing import merged, read_table
from broker.web.visit import Reply, Visit, page

_OFFERED_GRANTS = 100
_CHARACTERS = 16_000
_MOST_REQUESTS = 500
_FIELDS = ("tool", "grant", "arguments", "facts")


def _table(visit: Visit) -> dict[str, Any]:
    """The call as a policy test would state it."""
    arguments, facts = visit.typed("arguments"), visit.typed("facts")
    if len(arguments) + len(facts) > _CHARACTERS:
        hint = "`broker policy explain --call FILE` takes more"
        raise invalid(f"an imagined call may have {_CHARACTERS:,} characters here", hint)
    parsed = parse_json((arguments or "{}").encode(), visit.host.bounds.nesting_depth)
    if not isinstance(parsed, dict):
        raise invalid('the arguments are a JSON object, such as {"runs": 600}')
    return merged(read_table(facts), {"tool": visit.typed("tool"), "arguments": parsed})


def _under_grant(visit: Visit, table: dict[str, Any]) -> tuple[tuple[ChainedGrant, ...], dict[str, Any]]:
    chain, user, seen = visit.views.standing(visit.typed("grant"))
    if fixed := sorted(table.keys() & {"grant", "client", "used", "ancestors"}):
        raise invalid(f"a real grant already gives {quoted(fixed[0])}", "leave one of them out")
    return chain, {"user": user and msgspec.structs.asdict(user), "seen": seen} | table


async def _imagine(visit: Visit) -> Explanation:
    host, bench, table = visit.host, visit.bench, _table(visit)
    chain, table = _under_grant(visit, table) if visit.typed("grant") else (None, table)
    table = {"now": datetime.fromisoformat(host.clock.now()), "workspace": str(host.workspace.root)} | table
    catalog, document = host.catalog(host.registry.tools.values()), host.registry.policy.document

    def work() -> Explanation:
        facts = imagined_facts(table, catalog, chain)
        if len(facts.chain) * max(1, len(facts.paths)) > _MOST_REQUESTS:
            raise invalid("this call names too many grants and paths", "use `broker policy explain`")
        return explain(bench.policy_of(document), facts)

    return await bench.off_loop(work)


async def _show(visit: Visit, explanation: Explanation | None = None, error: Refusal | None = None) -> Reply:
    hits, problem = None, None
    try:
        hits = await visit.bench.record.rule_hits()
    except BrokerError as unreadable:
        problem = unreadable
    return await visit.show(
        "policies.html",
        status_code=400 if error else 200,
        policy=visit.host.registry.policy,
        hits=hits,
        problem=problem,
        tools=list(visit.host.registry.tools),
        grants=visit.views.grants(_OFFERED_GRANTS),
        entered={name: visit.typed(name) for name in _FIELDS},
        explanation=explanation,
        error=error,
    )


@page("/policies", "owner")
async def policies(visit: Visit) -> Reply:
    return await _show(visit)


@page("/policies", "owner", "POST")
async def explain_imagined_call(visit: Visit) -> Reply:
    try:
        return await _show(visit, await _imagine(visit))
    except Refusal as error:
        return await _show(visit, error=error)
