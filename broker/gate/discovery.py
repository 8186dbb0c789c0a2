"""What a client may learn free of charge: its tools, its grants and its own operations."""

import asyncio
from collections.abc import Iterable
from itertools import islice
from typing import Any

from broker.domain.digests import digest
from broker.domain.errors import invalid, nearest, quoted
from broker.domain.facts import Facts
from broker.domain.grants import Grant, User
from broker.domain.requests import (
    DiscoverRequest,
    GrantStatus,
    Ledger,
    LedgerEntry,
    LedgerRequest,
    Readiness,
    ReadinessRequest,
    ToolDescription,
    ToolPage,
)
from broker.domain.tools import ToolSpec
from broker.gate.registry import Registry
from broker.gate.tool import Tool
from broker.state.operations import OperationRow
from broker.state.store import Store

_DECISIONS_PER_TURN = 16
_GRANTS_ON_A_PAGE = 100
_LEDGER_REACH = 5000
"""How far back one user's operations are looked for, since every other call waits meanwhile."""


def describe_tool(spec: ToolSpec, **shown: Any) -> ToolDescription:
    return ToolDescription(
        id=spec.id,
        description=spec.description,
        input_schema=spec.input_schema,
        output_schema=spec.output_schema,
        band=spec.band,
        domain=spec.domain,
        writes=spec.writes,
        discloses=spec.discloses,
        external=spec.external,
        paths=spec.paths,
        **shown,
    )


async def discover(
    store: Store, registry: Registry, now: str, size: int, client_id: str, request: DiscoverRequest
) -> ToolPage:
    grant = store.grants.of_client(client_id, str(request.grant_id))
    policy = registry.policy
    chain = store.grants.links(store.grants.chain(grant.grant_id))
    candidates = [tool for tool in registry.tools.values() if request.domain in (None, tool.spec.domain)]
    if request.domain is not None and not candidates:
        domains = {capability.partition(".")[0] for capability in grant.capabilities}
        raise invalid(f"there is no domain {quoted(request.domain)}", nearest(request.domain, domains))
    await store.database.durable()

    selection: list[Tool] = []
    for count, tool in enumerate(candidates, 1):
        facts = Facts(action="call", tool=tool.spec.id, now=now, chain=chain, present=True)
        if not registry.is_held_back(tool.spec.id, grant.on_behalf_of) and policy.visible(facts):
            selection.append(tool)
        if count % _DECISIONS_PER_TURN == 0:
            await asyncio.sleep(0)

    stamp = digest([grant.grant_id, request.domain, [tool.definition for tool in selection]])
    starts = {f"{stamp}.{start}": start for start in range(size, len(selection), size)}
    if request.cursor is not None and request.cursor not in starts:
        raise invalid("the `cursor` is void: the selection of tools has changed", "start again without it")
    start = starts.get(request.cursor or "", 0)
    following = f"{stamp}.{start + size}"
    page = [describe_tool(tool.spec, **tool.shown) for tool in selection[start : start + size]]
    return ToolPage(page, following if following in starts else None)


def readiness(
    store: Store, registry: Registry, now: str, client_id: str, request: ReadinessRequest
) -> Readiness:
    def status(grant: Grant) -> GrantStatus:
        return GrantStatus(
            grant_id=grant.grant_id,
            state=grant.state(now),
            expires_at=grant.expires_at,
            remaining=store.grants.remaining(grant.grant_id),
            capabilities=grant.capabilities,
            tasks=grant.tasks,
            transmission=grant.transmission,
            delegates=grant.delegates,
            on_behalf_of=grant.on_behalf_of,
        )

    if request.grant_id:
        ids = [str(request.grant_id)]
    else:
        ids = store.grants.live_ids(client_id, now, _GRANTS_ON_A_PAGE + 1, str(request.cursor or ""))
    page = ids[:_GRANTS_ON_A_PAGE]
    return Readiness(
        client_id=client_id,
        name=store.clients[client_id].name,
        present=store.presence.current_id(client_id, now) is not None,
        grants=[status(store.grants.of_client(client_id, grant_id)) for grant_id in page],
        next_cursor=page[-1] if page != ids else None,
        tools_digest=registry.digest,
    )


def ledger(store: Store, client_id: str, request: LedgerRequest, user: User | None) -> Ledger:
    """Statuses only: results and error texts are disclosure, and come through `inspect`."""
    rows = (row for row in _listed(store, client_id, request) if user is None or user.same_as(row.user))
    if request.grant_id:
        rows = (row for row in rows if row.grant_id == str(request.grant_id))
    entries = []
    for row in islice(rows, request.limit):
        assert row.status is not None
        item = None if row.finished else store.inbox.get(row.key)
        entries.append(
            LedgerEntry(
                operation_id=row.operation_id,
                grant_id=row.grant_id,
                tool=row.tool,
                status=row.status,
                created_at=row.created_at,
                error_code=row.error.code if row.error else None,
                rules=row.error.rules if row.error else tuple(rule.id for rule in item.rules) if item else (),
                taken_by=row.submission.taken_by if row.submission and not row.finished else None,
            )
        )
    return Ledger(entries)


def _listed(store: Store, client_id: str, request: LedgerRequest) -> Iterable[OperationRow]:
    operations, items = store.operations, store.inbox
    if request.operation_id:
        found = operations.find((client_id, str(request.operation_id)))
        return [found[0]] if found and (not request.waiting or items.get(found[0].key)) else []
    if request.unreported_under and not request.waiting:
        grant = store.grants.of_client(client_id, str(request.unreported_under))
        rows = operations.unfinished(grant.grant_id)
        return (row for row in rows if row.submission and row.submission.go_ahead)
    if request.waiting:
        return (operations[key] for key in items.keys_of(client_id))
    return operations.latest(client_id, _LEDGER_REACH)
