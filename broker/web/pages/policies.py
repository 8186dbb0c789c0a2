"""Policies: the rules in force, and what they would say to an imagined call."""

from contextlib import nullcontext
from datetime import datetime
from functools import partial
from typing import Any

from broker.admin.tallies import present_values
from broker.admin.views import read_views
from broker.domain.decoding import parse_json
from broker.domain.errors import BrokerError, Refusal, invalid
from broker.review.explain import Explanation, effect_in_words, explain_imagined
from broker.review.testing import merged, read_table
from broker.web.visit import Reply, Visit, page

_OFFERED_GRANTS = 100
_CHARACTERS = 16_000
_MOST_REQUESTS = 500
_LARGEST_KEYS = 20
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


async def _imagine(visit: Visit) -> Explanation:
    host, bench, table = visit.host, visit.bench, _table(visit)
    grant_id = visit.typed("grant")
    table = {"now": datetime.fromisoformat(host.clock.now()), "workspace": str(host.workspace.root)} | table
    catalog, document = host.catalog(host.registry.tools.values()), host.registry.policy.document

    def work() -> Explanation:
        # The host's own connection belongs to its loop.
        with read_views(host.workspace) if grant_id else nullcontext() as views:
            live = views.standing(grant_id) if views else None
            policy = bench.policy_of(document)
            return explain_imagined(policy, catalog, table, live, _MOST_REQUESTS)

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
        effect_in_words=effect_in_words,
        failed_reload=visit.host.rule_changes.failed_reload,
        hits=hits,
        problem=problem,
        tools=list(visit.host.registry.tools),
        grants=visit.views.grants(_OFFERED_GRANTS),
        entered={name: visit.typed(name) for name in _FIELDS},
        explanation=explanation,
        error=error,
    )


@page("/policies", "read_rules")
async def policies(visit: Visit) -> Reply:
    return await _show(visit)


@page("/policies", "read_rules", "POST")
async def explain_imagined_call(visit: Visit) -> Reply:
    try:
        return await _show(visit, await _imagine(visit))
    except Refusal as error:
        return await _show(visit, error=error)


@page("/policies/tallies", "read_record")
async def tallies(visit: Visit) -> Reply:
    """A key may hold a call's arguments, so this is for those who may read the record."""
    host = visit.host
    found = await host.mover.in_thread(partial(present_values, host.workspace, None, {}, _LARGEST_KEYS))
    return await visit.show("tallies.html", tallies=found)
