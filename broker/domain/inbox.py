"""What waits for a person, and who may settle it."""

from typing import Any, Literal

from msgspec import Struct

from broker.domain.actors import OWNER, Actor
from broker.domain.facts import Rule
from broker.domain.grants import Limits, Person, User

Ending = Literal["approved", "denied", "answered", "handled", "lapsed", "cancelled"]
EXTENDABLE_RULE = "band-elevated"
OWNER_NAME = "owner"
"""Stands for the owner among assignees. No person can have this name."""


class Item(Struct, frozen=True, kw_only=True):
    kind: Literal["approval", "question", "task"]
    client_id: str
    client_name: str
    operation_id: str
    grant_id: str
    tool: str
    arguments: dict[str, Any]
    user: User | None = None
    """Whom the agent acts for."""
    person: str | None = None
    """That user's name, if they are one of the workspace's people."""
    rules: tuple[Rule, ...] = ()
    """For an approval: the rules that nobody has approved yet."""
    assigned_people: tuple[str, ...] = ()
    assigned_groups: tuple[str, ...] = ()
    created_at: str
    wanted_until: str
    expires_at: str
    """The earlier of `wanted_until` and the end of the grant."""
    remaining: Limits | None = None
    """The grant's budget, filled in when the item is shown."""

    def decidable_by(self, actor: Actor) -> tuple[Rule, ...]:
        """The waiting rules that `actor` may decide. The owner may decide all."""
        if (person := actor.person) is None:
            return self.rules if actor.is_owner else ()
        named, acted_for = person.name == self.person, self._acts_for(person)
        if named and acted_for:
            return tuple(rule for rule in self.rules if rule.approver == "user")
        if named or acted_for:
            return ()
        groups = set(person.groups) - {"owner", "user"}
        return tuple(rule for rule in self.rules if rule.approver in groups)

    def can_approve(self, actor: Actor) -> bool:
        """Whether an approval by `actor` would count. They may deny in any case."""
        return any(not rule.quorum or rule.takes_vote_of(actor) for rule in self.decidable_by(actor))

    def is_visible_to(self, actor: Actor) -> bool:
        """Whether `actor` may see this. The owner sees everything, but handles only their own tasks."""
        if actor.is_owner:
            return True
        return bool(self.decidable_by(actor)) if self.kind == "approval" else self.is_assigned_to(actor)

    def is_assigned_to(self, actor: Actor) -> bool:
        if (person := actor.person) is None:
            return actor.is_owner and OWNER_NAME in self.assigned_people
        if self.kind == "question" and not self._acts_for(person):
            return False
        return person.name in self.assigned_people or not set(person.groups).isdisjoint(self.assigned_groups)

    # The Python client's programs may call these three. The broker itself does not.

    def rules_for(self, person: Person | None) -> tuple[Rule, ...]:
        return self.decidable_by(Actor.of(person) if person else OWNER)

    def is_for(self, person: Person | None) -> bool:
        return self.is_visible_to(Actor.of(person) if person else OWNER)

    def is_assigned(self, person: Person | None) -> bool:
        return self.is_assigned_to(Actor.of(person) if person else OWNER)

    def _acts_for(self, person: Person) -> bool:
        """The name is not enough: it can be given to someone in another tenant while the item waits."""
        return self.user is not None and is_user(person, self.user)


class Settled(Struct, frozen=True):
    """How an item ended, for those who could see it."""

    item: Item
    """Without its arguments, and without its rules' messages, which may quote them."""
    ending: Ending
    by: str
    at: str


def form_task(title: str, text: str, form: dict[str, Any], tool: str) -> dict[str, Any]:
    """A form that a running tool needs filled in, in the shape of `people.create_task`'s arguments."""
    return {
        "title": title,
        "description": text,
        "actions": [{"id": "accept", "label": "Send", "skips_form": False}],
        "form": form if form["properties"] else None,
        "context": {"during": tool},
        "priority": "normal",
        **dict.fromkeys(("assign_to", "delegation_reason", "deadline", "session_id")),
    }


def is_user(person: Person, user: User) -> bool:
    """Whether a signed user context names this person: by name or email, within one tenant."""
    names = {person.name.casefold(), (person.email or person.name).casefold()}
    return user.id.casefold() in names and person.tenant in ("", user.tenant)
