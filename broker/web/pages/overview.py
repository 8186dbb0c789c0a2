"""Overview: what needs the owner, what is under way, and who may still do what."""

from collections import Counter
from functools import partial
from typing import Any
from uuid import UUID

from broker.admin.grant_list import LOW, ORDERS
from broker.audit.verify import last_verification
from broker.domain.errors import invalid, nearest, quoted
from broker.ops.health import problems
from broker.web.visit import Reply, Visit, page

_GRANTS = 20
_ROWS = 50
_URGENT = 5
_ENDED_GRANTS, _ENDED_AND_SEARCHED = 5, 1000
_BUSY_REFRESH_S, _QUIET_REFRESH_S = 1, 10


def _grant_trees(visit: Visit, grant_ids: list[str]) -> list[dict[str, Any]]:
    """Each grant below its ancestors."""
    nodes: dict[str, dict[str, Any]] = {}
    roots: list[dict[str, Any]] = []
    for grant_id in grant_ids:
        for node in visit.views.lineage(grant_id):
            if node["grant_id"] not in nodes:
                node |= {"children": [], **visit.host.grant_list.extras(node["grant_id"])}
                nodes[node["grant_id"]] = node
                (nodes[node["parent_id"]]["children"] if node["parent_id"] else roots).append(node)
    return roots


def _problems(health: dict[str, Any]) -> dict[str, str]:
    """Upstreams have entries of their own."""
    return dict(problems({name: part for name, part in health.items() if name != "upstreams"}))


def _upstreams(visit: Visit, health: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each with how many of its accepted tools a call could reach now."""
    held_back = Counter(
        tool.spec.domain
        for name, person in visit.host.registry.held_back
        if not person and (tool := visit.host.registry.tools.get(name))
    )
    return {
        name: each | {"served": each["tools"] - held_back[name] if each["state"] in ("up", "per-user") else 0}
        for name, each in health["upstreams"].items()
    }


@page("/", "signed in")
async def overview(visit: Visit) -> Reply:
    host, views = visit.host, visit.views
    if "list" not in host.roles.reach(visit.actor) and "live" not in visit.query:
        return visit.go("/inbox")
    if (shown := visit.number("live")) is not None:
        visit.require("list")
        await host.watching.past(
            shown - 1, _BUSY_REFRESH_S if views.work_is_progressing else _QUIET_REFRESH_S
        )
    visit.require("list")
    position, offset = host.recorder.committed, visit.number("offset") or 0
    search, order = visit.query.get("q", "").strip()[:200], visit.query.get("sort") or "newest"
    if order not in ORDERS:
        raise invalid(f"grants cannot be sorted by {quoted(order)}", nearest(order, ORDERS))
    words, hours = search.casefold().split(), await visit.bench.record.recent_calls()
    glances = await host.grant_list.glances(_ENDED_AND_SEARCHED if words else _ROWS)
    verification = await visit.bench.off_loop(partial(last_verification, host.workspace))
    urgent = host.grant_list.urgent(glances)
    live = sorted((each for each in glances if each.state == "live" and each.has(words)), key=ORDERS[order])
    ended = [each for each in glances if each.state != "live" and each.has(words)]
    listed = [each.grant.grant_id for each in live + ended[: None if words else _ENDED_GRANTS]]
    clients, health = views.clients()[::-1], host.health()  # Among equals, the newest first.
    clients.sort(key=lambda client: (client["revoked"], not client["present"]))
    named = [
        c for c in clients if all(w in c["name"].casefold() or c["client_id"].startswith(w) for w in words)
    ]
    visit.require("list")
    return await visit.show(
        "overview.html",
        position=position,
        asked={"q": search, "sort": order},
        orders=list(ORDERS),
        present=sum(client["present"] and not client["revoked"] for client in clients),
        enrolled=sum(not client["revoked"] for client in clients),
        clients=named[:_GRANTS],
        client_count=len(named),
        names=views.client_labels(),
        urgent=[(views.lineage(each.grant.grant_id)[0], each.shares) for each in urgent[:_URGENT]],
        urgent_count=len(urgent),
        low=LOW,
        grants=_grant_trees(visit, listed[offset : offset + _GRANTS]),
        live_count=len(live),
        offset=offset,
        next_offset=offset + _GRANTS if offset + _GRANTS < len(listed) else None,
        operations=views.unfinished(_ROWS),
        most_rows=_ROWS,
        hours=hours,
        health=health,
        upstreams=_upstreams(visit, health),
        offers=host.config.offers,
        failed_reload=host.rule_changes.failed_reload,
        verification=verification,
        problems=_problems(health),
    )


@page("/upstreams/{name:str}/retry", "retry_upstream", "POST")
async def retry_upstream(visit: Visit) -> Reply:
    await visit.act("retry_upstream", name=visit.segment("name"))
    return visit.go("/", f"The upstream {quoted(visit.segment('name'))} answered.")


@page("/grants/{grant:str}/renew", "renew", "POST")
async def renew_grant(visit: Visit) -> Reply:
    new = visit.views.lineage((await visit.act("renew", grant_id=visit.segment("grant")))["grant_id"])[0]
    until = new["expires_at"][:16].replace("T", " ")
    return visit.go("/", f"Renewed the grant of {_name(visit, new['client_id'])}, until {until} UTC.")


def _name(visit: Visit, client_id: str) -> str:
    return quoted(visit.views.client_labels().get(client_id.lower(), client_id))


@page("/operations/{client:str}/{operation:str}/stop", "stop", "POST")
async def stop(visit: Visit) -> Reply:
    target = {"client_id": visit.segment("client"), "operation_id": visit.segment("operation")}
    stopped = await visit.act("stop", **target)
    asked = f"Asked `{stopped['tool']}` from {_name(visit, target['client_id'])} to stop."
    return visit.go("/", asked, "info", about="/".join(target.values()).lower())


@page("/grants/{grant:str}/revoke", "revoke", "POST")
async def revoke_grant(visit: Visit) -> Reply:
    ended = await visit.act("revoke", grant_id=visit.segment("grant"))
    if not ended["revoked_grants"]:
        notice = "Nothing was ended: that grant was already revoked or renewed. Its client may have another."
        return visit.go("/", notice, "warn")
    name = _name(visit, visit.views.lineage(str(UUID(visit.segment("grant"))))[-1]["client_id"])
    return visit.go("/", f"Revoked the grant of {name}. Grants ended: {len(ended['revoked_grants'])}.")


@page("/clients/{client:str}/{revision:str}/revoke", "revoke", "POST")
async def revoke_client(visit: Visit) -> Reply:
    revision = visit.number("revision")
    ended = await visit.act("revoke", client_id=visit.segment("client"), expected_revision=revision)
    name = _name(visit, visit.segment("client"))
    return visit.go("/", f"Revoked the client {name}. Grants ended: {len(ended['revoked_grants'])}.")
