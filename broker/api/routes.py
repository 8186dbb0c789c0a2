"""The routes: which credential each takes, what it reads, and which part of the gate answers."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from broker import feed
from broker.domain import requests as bodies
from broker.domain.actors import Actor, Role
from broker.domain.operations import Operation
from broker.host.host import Host


@dataclass(frozen=True)
class Route:
    path: str
    role: Role
    request: type[bodies.Request]
    reply: type
    summary: str
    answer: Callable[[Host, Actor, Any], Awaitable[object]]
    holds_result: bool = False
    """Its body may be as large as `result_bytes`."""
    needs: str | None = None
    """For an owner's route: the action that lets a person use it too, under /v1/person."""


ROUTES = [
    Route(
        "/v1/discover",
        "client",
        bodies.DiscoverRequest,
        bodies.ToolPage,
        "List the tools that a grant permits",
        lambda host, who, request: host.gate.discover(who.id, request),
    ),
    Route(
        "/v1/presence",
        "client",
        bodies.PresenceRequest,
        bodies.Presence,
        "Send a heartbeat, or end a connection's presence",
        lambda host, who, request: host.gate.presence(who.id, request),
    ),
    Route(
        "/v1/execute",
        "client",
        bodies.ExecuteRequest,
        Operation,
        "Call a tool; the same request UUID returns the same operation",
        lambda host, who, request: host.gate.execute(who.id, request),
    ),
    Route(
        "/v1/inspect",
        "client",
        bodies.InspectRequest,
        Operation,
        "Read an operation, or wait until it ends or is approved",
        lambda host, who, request: host.gate.inspect(who.id, request),
    ),
    Route(
        "/v1/report",
        "client",
        bodies.ReportRequest,
        Operation,
        "End a call of an external tool, and receive its result as it may be shown",
        lambda host, who, request: host.gate.report(who.id, request),
        holds_result=True,
    ),
    Route(
        "/v1/cancel",
        "client",
        bodies.CancelRequest,
        Operation,
        "Stop an operation",
        lambda host, who, request: host.gate.cancel(who.id, request),
    ),
    Route(
        "/v1/readiness",
        "client",
        bodies.ReadinessRequest,
        bodies.Readiness,
        "Show this client's grants and what is left of them",
        lambda host, who, request: host.gate.readiness(who.id, request),
    ),
    Route(
        "/v1/ledger",
        "client",
        bodies.LedgerRequest,
        bodies.Ledger,
        "List this client's latest operations",
        lambda host, who, request: host.gate.ledger(who.id, request),
    ),
    Route(
        "/v1/owner",
        "owner",
        bodies.OwnerRequest,
        Operation,
        "Perform an owner's action",
        lambda host, who, request: host.actions.perform(who, request),
    ),
    Route(
        "/v1/owner/inbox",
        "owner",
        bodies.WatchRequest,
        bodies.InboxPage,
        "List or watch all that waits for people",
        lambda host, who, request: host.watching.inbox(who, request),
    ),
    Route(
        "/v1/owner/receipts",
        "owner",
        bodies.WatchRequest,
        bodies.ReceiptPage,
        "Watch receipts in summary: all after a `seq`, or else the latest, with how many were `skipped`",
        lambda host, who, request: host.watching.receipts(who, request),
        needs="watch_decisions",
    ),
    Route(
        "/v1/owner/record",
        "owner",
        feed.RecordRequest,
        feed.RecordPage,
        "Read or wait for whole receipts, in order and with no gap",
        lambda host, who, request: host.watching.record(who, request),
        needs="read_record",
    ),
    Route(
        "/v1/owner/record/attachments",
        "owner",
        feed.AttachmentsRequest,
        feed.AttachmentsPage,
        "Read what is archived beside receipts, such as rules and simulation runs",
        lambda host, who, request: host.feed.attachments(request),
        needs="read_record",
    ),
    Route(
        "/v1/person",
        "person",
        bodies.OwnerRequest,
        Operation,
        "Perform a person's action",
        lambda host, who, request: host.actions.perform(who, request),
    ),
    Route(
        "/v1/person/inbox",
        "person",
        bodies.WatchRequest,
        bodies.InboxPage,
        "List or watch what waits for this person",
        lambda host, who, request: host.watching.inbox(who, request),
    ),
]


def _for_people(route: Route, action: str) -> Route:
    async def answer(host: Host, who: Actor, request: Any) -> object:
        host.roles.require(who, action)
        reply = await route.answer(host, who, request)
        host.roles.require(who, action)  # The role may have ended while the request waited.
        return reply

    return replace(route, path=route.path.replace("/owner", "/person"), role="person", answer=answer)


ROUTES += [_for_people(route, route.needs) for route in ROUTES if route.needs]
