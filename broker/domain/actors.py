"""Who does something. Every action has an actor, so a missing one can never pass for the owner."""

from typing import Literal, get_args

from msgspec import Struct

from broker.domain.grants import Person

Role = Literal["owner", "person", "client", "host"]
TeamRole = Literal["reviewer", "auditor", "operator"]
"""What a person may be given."""
ROLES: tuple[TeamRole, ...] = get_args(TeamRole)


class Actor(Struct, frozen=True):
    role: Role
    id: str
    """A client's id or a person's name."""
    person: Person | None = None
    """For a person: their groups and tenant, as they were when this was read."""
    grant_id: str | None = None
    """For a client with an OAuth token: the only grant that it reaches."""
    rests_on: bytes = b""
    """For a person with an OAuth token: its digest. The links, sessions and tokens that they get with it end
    with it, or each could make the next for ever."""

    @classmethod
    def of(cls, person: Person) -> "Actor":
        return cls("person", person.name, person)

    @property
    def is_owner(self) -> bool:
        return self.role == "owner"

    def __str__(self) -> str:
        """As receipts name them. A client acts only on its own operations, which already say who it is."""
        return f"person:{self.id}" if self.role == "person" else self.role


OWNER = Actor("owner", "owner")
HOST = Actor("host", "host")
