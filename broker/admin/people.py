"""Adding and removing people, and their decisions on waiting calls."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Literal
from uuid import UUID

from msgspec.structs import replace
from pydantic import Field, StrictBool, StringConstraints

from broker.admin import targets
from broker.admin.actions import Act, Action, NoArguments
from broker.admin.credentials import CredentialFile, NewCredential, hand_over, issue
from broker.admin.grants import Name as Name
from broker.admin.grants import end_grants
from broker.admin.roles import Authority
from broker.config import Config, load_config
from broker.config.models import StrictModel
from broker.domain.actors import Actor, TeamRole
from broker.domain.errors import Failure, Refusal, invalid, nearest, quoted
from broker.domain.grants import Person
from broker.workspace import Workspace

Email = Annotated[str, StringConstraints(strip_whitespace=True, max_length=254, pattern=r"^[^@\s]+@[^@\s]+$")]
Groups = Annotated[list[Name], Field(max_length=256)]

APPROVER_WORDS = ("owner", "user")


class NewPerson(StrictModel):
    name: Name
    email: Email | None = None
    groups: Groups = []
    tenant: Annotated[str, Field(max_length=200)] = ""
    roles: list[TeamRole] = []


class AddPerson(NewPerson, NewCredential):
    pass


class OnePerson(StrictModel):
    name: Name


class ReissueCredential(OnePerson):
    credential_file: CredentialFile
    """A new file for the token. An existing one is never overwritten."""


class SetGroups(OnePerson):
    groups: Groups


class SetRoles(OnePerson):
    roles: list[TeamRole]


class OneOperation(StrictModel):
    client_id: UUID
    operation_id: UUID


class Resolve(OneOperation):
    decision: Literal["approve", "deny"]
    reason: Annotated[str, Field(max_length=2000)] | None = None
    extend: StrictBool = False
    """Approve this tool for the rest of the grant. Only for the `elevated` band."""


def _groups(names: list[str]) -> tuple[str, ...]:
    for name in names:
        if name in APPROVER_WORDS:
            raise invalid(f"a group cannot be called {quoted(name)}", "`@approval` gives it another meaning")
    return tuple(dict.fromkeys(names))


def known_person(act: Act, name: str) -> Person:
    if (person := act.store.people.find(name)) is None:
        names = [person.name for person in act.store.people.all()]
        raise Refusal("not_found", f"there is no person {quoted(name)}", nearest(name, names))
    return person


def new_person(act: Act, arguments: NewPerson) -> Person:
    for taken in filter(None, [arguments.name, arguments.email]):
        if act.store.people.find(taken) or taken.casefold() == "owner":
            raise Failure(
                "name_taken", f"{quoted(taken)} already names someone", "names and emails are unique"
            )
    person = Person(
        name=arguments.name, email=arguments.email, groups=_groups(arguments.groups), tenant=arguments.tenant
    )
    act.store.people.save(person)
    act.store.people.set_roles(person.name, arguments.roles)
    act.detail.person = person
    return person


def add_person(act: Act, arguments: AddPerson) -> object:
    """Add someone who can approve, answer and be acted for, and write their credential file."""
    person = new_person(act, arguments)
    hand_over(act, Actor.of(person), arguments)
    return person


def reissue_credential(act: Act, arguments: ReissueCredential) -> object:
    """Write a new credential file for a person. The old credential and its Workbench sign-ins end. Their
    groups, what waits for them and the grants that act for them stay."""
    person = act.detail.person = known_person(act, arguments.name)
    issue(act, Actor.of(person), arguments.credential_file)
    return person


def set_groups(act: Act, arguments: SetGroups) -> object:
    """Replace a person's groups. Their grants from offers that are no longer open to them end."""
    act.detail.person = replace(known_person(act, arguments.name), groups=_groups(arguments.groups))
    act.store.people.save(act.detail.person)
    act.gate.approvals.drop_votes(act.detail.person.name, act.detail.person.groups)
    lost = act.store.taken_grants.not_offered_to(str(Actor.of(act.detail.person)), act.detail.person.groups)
    end_grants(act, filter(None, map(act.store.grants.get, lost)))
    act.store.inbox.tell_watchers()  # Groups decide what is in a person's inbox.
    return act.detail.person


def set_roles(act: Act, arguments: SetRoles) -> object:
    """Replace the roles that a person has by name. Those that come with their groups stay."""
    person = act.detail.person = known_person(act, arguments.name)
    act.store.people.set_roles(person.name, arguments.roles)
    act.store.inbox.tell_watchers()
    return {"name": person.name, "roles": act.roles.of(person)}


def reload_roles_action(
    workspace: Workspace, record_configuration: Callable[[Config, Actor, str], None]
) -> Action:
    async def prepare(_: NoArguments) -> Authority:
        return await asyncio.to_thread(lambda: Authority(workspace, load_config(workspace).roles))

    def reload_roles(act: Act, _: NoArguments) -> object:
        """Take up `[roles]` of broker.toml, and the rules in `roles/`. A fault changes nothing."""
        if act.prepared.problem:
            raise act.prepared.problem
        record_configuration(Config(roles=act.prepared.settings), act.actor, "roles.")
        act.roles.adopt(act.prepared)
        return {"files": list(act.prepared.own)}

    return Action("reload_roles", NoArguments, reload_roles, prepare=prepare)


def remove_person(act: Act, arguments: OnePerson) -> object:
    """Remove a person. Their credential stops working, the grants that act for them are revoked, their
    accounts upstream are unlinked, and tasks that were for them alone are cancelled."""
    person = known_person(act, arguments.name)
    act.store.people.remove(person.name)
    act.store.credentials.withdraw(Actor.of(person))
    revoked = end_grants(act, act.store.grants.unrevoked(person=person.name))
    act.store.taken_grants.forget(str(Actor.of(person)))  # Whoever has the name next gets another client.
    act.store.identities.unconfirm(person.name)
    act.store.upstream_tokens.forget_person(person.name)
    _unassign(act, person.name)
    act.gate.approvals.drop_votes(person.name, ())
    return {"revoked_grants": revoked}


def _unassign(act: Act, name: str) -> None:
    """Else the tasks would pass to whoever is given the name next."""
    for task in act.store.inbox.all():
        if task.kind != "task" or name not in task.assigned_people:
            continue
        others = tuple(other for other in task.assigned_people if other != name)
        if others or task.assigned_groups:
            act.store.inbox.save(replace(task, assigned_people=others))
        else:
            row = act.store.operations[task.client_id, task.operation_id]
            act.gate.running.stop(row, act.actor, "its only assignee was removed")


def resolve(act: Act, arguments: Resolve) -> object:
    """Approve or deny a waiting call, or decline a question or task. An approved call is decided again, and
    then runs once."""
    approvals, reason = act.gate.approvals, arguments.reason
    call, item = approvals.waiting(act.actor, str(arguments.client_id), str(arguments.operation_id))
    act.client_id, act.grant_id = item.client_id, item.grant_id
    reason_withheld = False
    if arguments.decision == "deny":
        refuse = approvals.deny if item.kind == "approval" else approvals.decline
        reason_withheld = refuse(call, item, act.actor, reason)
    elif item.kind == "approval":
        approvals.approve(call, item, act.actor, reason, arguments.extend)
    else:
        raise Failure("not_an_approval", f"this is a {item.kind}, not a call to approve", "use `answer`")
    outcome = {"operation_id": item.operation_id, "status": call.row.status, "error": call.row.error}
    return {**outcome, "reason_withheld": reason_withheld}


PEOPLE_ACTIONS = [
    Action("add_person", AddPerson, add_person, private=("token_sha256",), target=targets.account),
    Action("reissue_credential", ReissueCredential, reissue_credential),
    Action("set_groups", SetGroups, set_groups, target=targets.account),
    Action("set_roles", SetRoles, set_roles),
    Action("remove_person", OnePerson, remove_person, target=targets.account),
    Action("resolve", Resolve, resolve, for_people=True),
]
