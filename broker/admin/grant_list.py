"""All grants at a glance: which are running out, and the list as it is searched and sorted."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from broker.admin.tallies import values_of_grant
from broker.domain.grants import Grant
from broker.domain.times import from_text
from broker.gate.registry import Registry
from broker.state.store import Store

LOW = 0.2
"""With no more than this share left, a budget is nearly spent and a grant is ending."""
_LONGEST_WARNING_S = 86400
_BUDGETS = ("tool_calls", "transmission_bytes", "simulation_runs")
_AT_ONCE = 100


class Glance(NamedTuple):
    grant: Grant
    client_name: str
    state: str
    shares: dict[str, float]
    """What is left of its time, and of each budget that it has, with its ancestors' counted."""

    @property
    def least_share(self) -> float:
        return min(self.shares.values())

    def has(self, words: list[str]) -> bool:
        if not words:
            return True
        grant = self.grant
        names = self.client_name, grant.on_behalf_of or "", self.state, *grant.capabilities
        text = "\n".join(names).casefold()
        return all(w in text or grant.grant_id.startswith(w) or grant.client_id.startswith(w) for w in words)


ORDERS: dict[str, Callable[[Glance], Any]] = {
    "newest": lambda glance: 0,
    "least left": lambda glance: glance.least_share,
    "ending soonest": lambda glance: glance.grant.expires_at,
    "name": lambda glance: glance.client_name.casefold(),
}


class GrantList:
    def __init__(self, store: Store, registry: Registry, now: Callable[[], str]) -> None:
        self._store, self._registry, self._now = store, registry, now

    async def glances(self, most_ended: int) -> list[Glance]:
        """Every live grant and then some that have ended, each the newest first."""
        now, grants, found = self._now(), self._store.grants, []
        ids = [*grants.newest_ids(now, live=True), *grants.newest_ids(now, live=False, limit=most_ended)]
        for number, grant_id in enumerate(ids, 1):
            if grant := grants.get(grant_id):
                found.append(self._glance(grant, now))
            if number % _AT_ONCE == 0:
                await asyncio.sleep(0)  # Calls go on meanwhile.
        return found

    def _glance(self, grant: Grant, now: str) -> Glance:
        store, end = self._store, from_text(grant.expires_at)
        # A long grant is not ending while it has weeks to run.
        span_ms = min(end - from_text(grant.created_at), _LONGEST_WARNING_S * 1000 / LOW)
        left = store.grants.remaining(grant.grant_id)
        shares = {
            name: getattr(left, name) / limit for name in _BUDGETS if (limit := getattr(grant.limits, name))
        }
        shares["time"] = (end - from_text(now)) / max(span_ms, 1)
        return Glance(grant, store.clients[grant.client_id].name, grant.state(now), shares)

    def urgent(self, glances: list[Glance]) -> list[Glance]:
        """Those that renewing would help: running out, or expired under a client that is still there."""
        served = {each.grant.client_id for each in glances if each.state == "live"}
        now, found = self._now(), []
        for each in (each for each in glances if not each.grant.parent_id):
            client_id = each.grant.client_id
            if each.state == "live" and each.least_share <= LOW:
                found.append(each)
            elif each.state == "expired" and client_id not in served:
                served.add(client_id)
                found += [each] if self._store.presence.current_id(client_id, now) else []
        return sorted(found, key=ORDERS["least left"])

    def extras(self, grant_id: str) -> dict[str, Any]:
        return {
            "tallies": values_of_grant(self._store, self._registry, grant_id, self._now()),
            "offer": self._store.taken_grants.offer_of(grant_id),
        }
