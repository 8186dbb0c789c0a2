"""Enrolling clients, and giving, renewing and revoking grants."""

from collections.abc import Collection, Iterable
from typing import Annotated, Self
from uuid import NAMESPACE_OID, UUID, uuid4, uuid5

from msgspec.structs import replace
from pydantic import ConfigDict, Field, StrictBool, StrictInt, StringConstraints, model_validator

from broker.admin import targets
from broker.admin.actions import Act, Action, one_of
from broker.admin.consent import expand_tools
from broker.admin.credentials import NewCredential, hand_over
from broker.config.models import WHOLE, StrictModel
from broker.domain.actors import Actor
from broker.domain.bounds import MAX_GRANT_S
from broker.domain.errors import Failure, Refusal, invalid, nearest, quoted
from broker.domain.grants import MAX_COUNT, Client, Grant, Limits, grant_scope
from broker.domain.times import from_text, to_text
from broker.state.store import Store

Count = Annotated[StrictInt, Field(ge=0, le=MAX_COUNT), WHOLE]
Duration = Annotated[StrictInt, Field(ge=1, le=MAX_GRANT_S), WHOLE]
Name = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=200),
    Field(json_schema_extra={"pattern": r"\S"}),
]
Names = Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=2000)]


class NewClient(StrictModel):
    name: Name
    read_only: StrictBool = False
    """The client can never call a tool that writes."""


class Enroll(NewClient, NewCredential):
    pass


class GrantLimits(StrictModel):
    tool_calls: Count
    transmission_bytes: Count = 0
    simulation_runs: Count = 0


class Terms(StrictModel):
    capabilities: Names = []
    """Tool ids. `git.*` stands for the tools that `git` has now."""
    resources: Names = []
    """Records' ids from `list`, or `grant:ID` for all made under that grant."""
    tasks: Names = []
    """Simulation tasks."""
    duration_seconds: Duration
    transmission: StrictBool = False
    """Consent to send records and upstream data to the client."""
    limits: GrantLimits
    delegates: Annotated[list[UUID], Field(max_length=2000)] = []
    """The clients that may receive a sub-grant."""
    on_behalf_of: str | None = None
    """The person that the agent acts for."""
    require_user: StrictBool = False
    """Deny calls that are made for nobody."""


class Delegate(StrictModel):
    client_id: UUID
    policy: Terms


class Renew(StrictModel):
    grant_id: UUID
    duration_seconds: Duration | None = None
    """Default: as long as before."""


class Revoke(StrictModel):
    model_config = ConfigDict(json_schema_extra=one_of(["grant_id"], ["client_id", "expected_revision"]))

    grant_id: UUID | None = None
    client_id: UUID | None = None
    expected_revision: Count | None = None

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        by_client = self.client_id is not None
        if (self.grant_id is not None) == by_client or (self.expected_revision is not None) != by_client:
            raise ValueError("give `grant_id`, or `client_id` with the `expected_revision` that `list` shows")
        return self


class OneClient(StrictModel):
    client_id: UUID


def known_client(act: Act, client_id: UUID) -> Client:
    if (client := act.store.clients.get(str(client_id))) is None:
        hint = "`broker clients` and the action `list` show them"
        raise Refusal("unknown_client", f"there is no client {quoted(client_id)}", hint)
    return client


def _known_grant(act: Act, grant_id: UUID) -> Grant:
    if (grant := act.store.grants.get(str(grant_id))) is None:
        hint = "`broker grants --all` and the action `list` show them"
        raise Refusal("unknown_grant", f"there is no grant {quoted(grant_id)}", hint)
    act.client_id, act.grant_id = grant.client_id, grant.grant_id
    return grant


def client_id_for(store: Store, actor: Actor, request_id: str) -> str:
    # The same request makes the same id, so that a retry can take up the file that a crash left.
    # Who asks is part of it, or repeating another's UUID would take over their client.
    kind = "client" if actor.is_owner else f"client of {actor}"
    return str(uuid5(NAMESPACE_OID, store.keyed_digest([kind, request_id])))


def new_client(act: Act, arguments: NewClient) -> Client:
    client_id = client_id_for(act.store, act.actor, act.request_id)
    client = Client(client_id=client_id, name=arguments.name, read_only=arguments.read_only)
    act.store.clients.save(client)
    act.client_id, act.detail.client = client_id, client
    return client


def enroll(act: Act, arguments: Enroll) -> object:
    """Make a client and write its credential file. This grants nothing."""
    client = new_client(act, arguments)
    hand_over(act, Actor("client", client.client_id), arguments)
    return {"client_id": client.client_id, "revision": client.revision}


def _resource(act: Act, name: str) -> str:
    name = name.strip().lower()
    scope, _, grant_id = name.partition(":")
    if not (act.store.grants.get(grant_id) if scope == "grant" else act.store.records.get(name)):
        hint = "use a record's id from `list`, or `grant:ID`; an agent's handle is not an id"
        raise invalid(f"`resources` names no record or grant with {quoted(name)}", hint)
    return name


def _person(act: Act, name: str) -> str:
    if (person := act.store.people.find(name)) is None:
        people = [person.name for person in act.store.people.all()]
        raise invalid(f"`on_behalf_of` names no person with {quoted(name)}", nearest(name, people))
    return person.name


def _give(act: Act, grant: Grant) -> Grant:
    act.store.grants.add(grant)
    act.client_id, act.grant_id, act.detail.grant = grant.client_id, grant.grant_id, grant
    return grant


def _given(grant: Grant) -> dict[str, object]:
    return {"grant_id": grant.grant_id, "expires_at": grant.expires_at}


def reach_of(store: Store, old: Grant) -> tuple[str, ...]:
    """The `resources` of a grant that takes over the records of `old`."""
    # Every receipt repeats `resources`, so a grant that made no experiment adds nothing to them. Whatever
    # else it made belongs to a record that they reach already.
    scope = grant_scope(old.grant_id)
    made_any = next(store.records.experiments_in([scope]), None) is not None
    return (*old.resources, scope) if made_any else old.resources


def renew(act: Act, arguments: Renew) -> object:
    """Replace a grant with a fresh one on the same terms, which takes over its records and unfinished
    operations. Its sub-grants end."""
    store = act.store
    old = _known_grant(act, arguments.grant_id)
    if old.revoked:
        raise Failure("revoked", "the grant was revoked or already renewed", "delegate a new one")
    if old.parent_id:
        raise Failure("sub_grant", "a sub-grant cannot be renewed", "renew the grant at the root of its tree")
    duration_ms = from_text(old.expires_at) - from_text(old.created_at)
    if arguments.duration_seconds:
        duration_ms = arguments.duration_seconds * 1000
    new = replace(
        old,
        grant_id=str(uuid4()),
        resources=reach_of(store, old),
        created_at=act.now,
        expires_at=to_text(from_text(act.now) + duration_ms),
    )
    result = _given(_give(act, new))
    store.taken_grants.move(old.grant_id, new.grant_id)
    # A person's denial goes on answering the same call, so it belongs to the new grant too.
    denied = [store.operations[old.client_id, denial] for denial in store.holds.denials(old.grant_id)]
    store.holds.move(old.grant_id, new.grant_id)
    for row in [*store.operations.unfinished(old.grant_id), *denied]:
        row.earlier_grants += (old.grant_id,)
        row.grant_id = new.grant_id
        store.operations.save(row)
        if item := store.inbox.get(row.key):
            expires_at = min(item.wanted_until, new.expires_at)
            store.inbox.save(replace(item, grant_id=new.grant_id, expires_at=expires_at))
    end_grants(act, [old])
    return result


def revoke(act: Act, arguments: Revoke) -> object:
    """End a grant and its sub-grants, or a client and all its grants, and stop their work."""
    if arguments.grant_id:
        return {"revoked_grants": end_grants(act, [_known_grant(act, arguments.grant_id)])}
    assert arguments.client_id is not None
    client = known_client(act, arguments.client_id)
    act.client_id = client.client_id
    if client.revision != arguments.expected_revision:
        message = f"the client is at revision {client.revision}, not {arguments.expected_revision}"
        raise Failure("stale_revision", message, "`list` shows it as it is now")
    act.detail.client = replace(client, revoked=True, revision=client.revision + 1)
    act.store.clients.save(act.detail.client)
    act.store.credentials.withdraw(Actor("client", client.client_id))
    return {"revoked_grants": end_grants(act, act.store.grants.unrevoked(client_id=client.client_id))}


def end_grants(act: Act, grants: Iterable[Grant]) -> tuple[str, ...]:
    ended = tuple(ended for grant in grants for ended in act.store.grants.revoke_tree(grant.grant_id))
    for grant_id in ended:
        for row in act.store.operations.unfinished(grant_id):
            act.gate.running.stop(row, act.actor, "its grant was revoked")
    act.detail.revoked_grants = ended
    return ended


def clear_seen(act: Act, arguments: OneClient) -> object:
    """Forget the labels that a client and its grants have seen. Do this only once the agent has too."""
    act.client_id = known_client(act, arguments.client_id).client_id
    act.store.seen.clear(act.client_id)
    return {"client_id": act.client_id}


def give_grant(act: Act, arguments: Delegate, tasks: Collection[str]) -> Grant:
    terms = arguments.policy
    client = known_client(act, arguments.client_id)
    for task in terms.tasks:
        if task not in tasks:
            raise invalid(f"`tasks` names no task with {quoted(task)}", nearest(task, tasks))
    grant = Grant(
        grant_id=str(uuid4()),
        client_id=client.client_id,
        capabilities=expand_tools(terms.capabilities, act.gate.registry.tools),
        tasks=tuple(dict.fromkeys(terms.tasks)),
        resources=tuple(dict.fromkeys(_resource(act, name) for name in terms.resources)),
        transmission=terms.transmission,
        limits=Limits(**terms.limits.model_dump()),
        delegates=tuple(known_client(act, delegate).client_id for delegate in terms.delegates),
        on_behalf_of=None if terms.on_behalf_of is None else _person(act, terms.on_behalf_of),
        require_user=terms.require_user,
        created_at=act.now,
        expires_at=to_text(from_text(act.now) + terms.duration_seconds * 1000),
    )
    if client.revoked:
        raise Failure("revoked", f"the client {quoted(client.name)} was revoked", "enroll a new one")
    return _give(act, grant)


def grant_actions(tasks: Collection[str]) -> list[Action]:
    def delegate(act: Act, arguments: Delegate) -> object:
        """Give a client a finite grant."""
        return _given(give_grant(act, arguments, tasks))

    return [
        Action("enroll", Enroll, enroll, private=("token_sha256",), target=targets.new_client),
        Action("delegate", Delegate, delegate, target=targets.new_grant),
        Action("renew", Renew, renew, target=targets.renewed),
        Action("revoke", Revoke, revoke, target=targets.revoked),
        Action("clear_seen", OneClient, clear_seen, target=targets.client),
    ]
