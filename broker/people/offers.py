"""Offers: the grants that people take for their own agents.

A person has one client for all of them, so its labels and tallies hold across offers and applications. While
a grant from an offer is live, a further consent shares it, with what is left of its budget.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from math import ceil
from uuid import UUID

from msgspec import structs

from broker.admin.consent import allowed_tools, disclosure, proposed_limits, proposed_tasks, time_in_words
from broker.admin.grants import Delegate, NewClient, Terms, give_grant, new_client, reach_of
from broker.admin.implied import Implied
from broker.config.models import validate
from broker.config.teams import Offer
from broker.domain.actors import Actor
from broker.domain.digests import digest
from broker.domain.errors import Failure, Refusal, quoted
from broker.domain.grants import Grant, Limits
from broker.domain.times import from_text
from broker.domain.tools import ToolSpec
from broker.gate.gate import Gate
from broker.state.store import Store

_DAY_S = 86400


@dataclass
class Choice:
    """An offer, as it stands for one person now."""

    name: str
    description: str
    duration_s: int = 0
    tools: list[ToolSpec] = field(default_factory=list)
    tasks: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    live: Grant | None = None
    """The grant that they already have. The time and the limits are then what is left of it."""
    obstacle: str | None = None

    @property
    def disclosure(self) -> list[str]:
        return disclosure(self.tools, self.limits.transmission_bytes > 0, self.limits)

    @property
    def stamp(self) -> str:
        """Changes with what was shown, so that nobody consents to anything else."""
        terms = [[tool.id for tool in self.tools], self.tasks, self.duration_s, structs.astuple(self.limits)]
        return self.live.grant_id if self.live else digest(terms)


class Offers:
    def __init__(
        self, offers: Mapping[str, Offer], tasks: Collection[str], gate: Gate, store: Store, implied: Implied
    ) -> None:
        self._offers, self._tasks = offers, tasks
        self._gate, self._store, self._implied = gate, store, implied

    def open_to(self, actor: Actor) -> list[Choice]:
        groups = set(actor.person.groups if actor.person else ())
        return [
            self._choice(actor, name, offer)
            for name, offer in self._offers.items()
            if actor.is_owner or groups.intersection(offer.groups)
        ]

    def health(self) -> dict[str, object]:
        """An offer may name tools that are accepted later, so a fault in one does not stop the host."""
        known = {tool_id: tool.spec for tool_id, tool in self._gate.registry.tools.items()}
        faults = {}
        for name, offer in self._offers.items():
            try:
                proposed_tasks(offer.tasks, allowed_tools(offer.allow, known), self._tasks)
            except Refusal as refusal:
                faults[name] = {"problem": str(refusal)}
        return {"offers": faults} if faults else {}

    def _choice(self, actor: Actor, name: str, offer: Offer) -> Choice:
        grants, now = self._store.grants, self._gate.clock.now()
        known = {tool_id: tool.spec for tool_id, tool in self._gate.registry.tools.items()}
        choice = Choice(name, offer.description)
        per_day = offer.per_day or ceil(_DAY_S / offer.duration_s)
        taken = self._store.taken_grants.latest(str(actor), name, per_day)
        earlier = (grants.chain(grant_id)[0] for grant_id, _ in taken)
        if live := next((grant for grant in earlier if grant.state(now) == "live"), None):
            choice.live, choice.tasks, choice.limits = live, live.tasks, grants.remaining(live.grant_id)
            choice.tools = [known[tool] for tool in live.capabilities if tool in known]
            choice.duration_s = (from_text(live.expires_at) - from_text(now)) // 1000
            return choice
        try:
            choice.tools = allowed_tools(offer.allow, known)
            choice.tasks = tuple(proposed_tasks(offer.tasks, choice.tools, self._tasks))
        except Refusal as refusal:
            choice.obstacle = f"the owner has to mend this offer: {refusal}"
            return choice
        choice.duration_s = offer.duration_s
        choice.limits = proposed_limits(choice.tools, offer.duration_s, offer.calls, offer.size, offer.runs)
        if (client_id := self._client_of(actor)) and self._store.clients[client_id].revoked:
            choice.obstacle = "your client was revoked, so you can take no grant; ask the owner"
        elif (
            len(taken) == per_day
            and (wait_s := (from_text(taken[-1][1]) - from_text(now)) / 1000 + _DAY_S) > 0
        ):
            choice.obstacle = (
                f"you have taken this offer as often as it allows in 24 hours ({per_day});"
                f" you can again in {time_in_words(wait_s)}"
            )
        return choice

    def _client_of(self, actor: Actor) -> str | None:
        grant_id = self._store.taken_grants.any_of(str(actor))
        return self._store.grants.chain(grant_id)[0].client_id if grant_id else None

    def take(self, actor: Actor, name: str, stamp: str) -> Grant:
        """Inside the caller's unit of work."""
        choice = next((choice for choice in self.open_to(actor) if choice.name == name), None)
        if choice is None:
            raise Refusal("forbidden", f"no offer {quoted(name)} is open to you")
        if choice.obstacle:
            raise Refusal("forbidden", choice.obstacle)
        if choice.stamp != stamp:
            raise Failure("offer_changed", "the offer has changed since it was shown", "read it again")
        if choice.live:
            return choice.live
        store, do = self._store, self._implied.do
        client_id = self._client_of(actor)
        if client_id is None:
            client_id = do(actor, "enroll", new_client, NewClient(name=f"{actor.id[:180]}'s agent")).client_id
        earlier = store.taken_grants.latest(str(actor), name, 1)
        terms = {
            "capabilities": [tool.id for tool in choice.tools],
            "tasks": choice.tasks,
            "resources": reach_of(store, store.grants.chain(earlier[0][0])[0]) if earlier else [],
            "duration_seconds": choice.duration_s,
            "transmission": choice.limits.transmission_bytes > 0,
            "limits": structs.asdict(choice.limits),
            "on_behalf_of": actor.person and actor.id,
        }
        delegation = Delegate(client_id=UUID(client_id), policy=validate(Terms, terms))
        grant = do(actor, "delegate", lambda act, asked: give_grant(act, asked, self._tasks), delegation)
        store.taken_grants.add(grant.grant_id, str(actor), name, self._offers[name].groups, grant.created_at)
        return grant
