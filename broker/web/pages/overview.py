"""Overview: who is connected, what they may still do, and what is under way."""

from typing import Any

from broker.admin.views import Views
from broker.domain.errors import quoted
from broker.ops.health import problems
from broker.web.visit import Reply, Visit, page

_GRANTS = 40
_ROWS = 50
_ENDED_GRANTS = 5
_BUSY_REFRESH_S, _QUIET_REFRESH_S = 1, 10


def _grant_trees(views: Views, offset: int) -> tuple[list[dict[str, Any]], bool]:
    """A page of live grants, each below its ancestors, then a few that ended; and whether there are more."""
    recent = views.grants(_GRANTS + 1, offset)
    live = [grant for grant in recent if grant["state"] == "live"]
    nodes: dict[str, dict[str, Any]] = {}
    roots: list[dict[str, Any]] = []
    for grant in recent[: min(_GRANTS, len(live) + _ENDED_GRANTS)]:
        for node in views.lineage(grant["grant_id"]):
            if node["grant_id"] not in nodes:
                node["children"], nodes[node["grant_id"]] = [], node
                (nodes[node["parent_id"]]["children"] if node["parent_id"] else roots).append(node)
    return roots, len(live) > _GRANTS


def _problems(health: dict[str, Any]) -> dict[str, str]:
    """Upstreams have a table of their own."""
    return dict(problems({name: part for name, part in health.items() if name != "upstreams"}))


@page("/", "signed in")
async def overview(visit: Visit) -> Reply:
    if "list" not in visit.host.roles.reach(visit.actor) and "live" not in visit.query:
        return visit.go("/inbox")
    views, offset = visit.views, visit.number("offset") or 0
    if (shown := visit.number("live")) is not None:
        visit.require("list")
        await visit.host.watching.past(
            shown - 1, _BUSY_REFRESH_S if views.work_is_progressing else _QUIET_REFRESH_S
        )
    visit.require("list")
    clients = views.clients()[::-1]  # Among equals, the newest first.
    clients.sort(key=lambda client: (client["revoked"], not client["present"]))
    grants, more_grants = _grant_trees(views, offset)
    health = visit.host.health()
    return await visit.show(
        "overview.html",
        position=visit.host.recorder.committed,
        present=sum(client["present"] and not client["revoked"] for client in clients),
        clients=clients[:_ROWS],
        client_count=len(clients),
        grants=grants,
        offset=offset,
        next_offset=offset + _GRANTS if more_grants else None,
        operations=views.unfinished(_ROWS),
        most_rows=_ROWS,
        health=health,
        problems=_problems(health),
    )


@page("/operations/{client:str}/{operation:str}/stop", "stop", "POST")
async def stop(visit: Visit) -> Reply:
    target = {"client_id": visit.segment("client"), "operation_id": visit.segment("operation")}
    stopped = await visit.act("stop", **target)
    client = visit.views.client(target["client_id"].lower())
    asked = f"Asked `{stopped['tool']}` from {quoted(client and client.name)} to stop."
    return visit.go("/", asked, "info", about="/".join(target.values()).lower())


@page("/grants/{grant:str}/revoke", "revoke", "POST")
async def revoke_grant(visit: Visit) -> Reply:
    ended = await visit.act("revoke", grant_id=visit.segment("grant"))
    if not ended["revoked_grants"]:
        notice = "Nothing was ended: that grant was already revoked or renewed. Its client may have another."
        return visit.go("/", notice, "warn")
    return visit.go("/", f"Revoked. Grants ended: {len(ended['revoked_grants'])}.")


@page("/clients/{client:str}/{revision:str}/revoke", "revoke", "POST")
async def revoke_client(visit: Visit) -> Reply:
    revision = visit.number("revision")
    ended = await visit.act("revoke", client_id=visit.segment("client"), expected_revision=revision)
    return visit.go("/", f"Revoked the client. Grants ended: {len(ended['revoked_grants'])}.")
