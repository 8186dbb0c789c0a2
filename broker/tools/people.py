"""people.*: an agent puts a question or a task before people. The operation runs until one settles it."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, to_builtins

from broker.domain.actors import OWNER, Actor
from broker.domain.bounds import MAX_GRANT_S
from broker.domain.conversation import Session
from broker.domain.errors import Failure, quoted
from broker.domain.facts import Resource
from broker.domain.inbox import OWNER_NAME
from broker.domain.requests import Short
from broker.domain.times import from_datetime, from_text, to_text
from broker.gate.call import Call
from broker.gate.tool import Marker, define
from broker.people import forms
from broker.people.conversations import Conversations
from broker.people.texts import Answered, Handled, require_small
from broker.tools.experiments import Arguments

Line = Annotated[str, Meta(min_length=1, max_length=500)]
Prose = Annotated[str, Meta(min_length=1, max_length=8000)]
Names = Annotated[tuple[Short, ...], Meta(max_length=50)]


class Option(Arguments, kw_only=True):
    id: Short
    label: Line


class TaskAction(Option, kw_only=True):
    skips_form: Annotated[bool, Meta(description="It can be chosen with the form left empty")] = False


class Question(Arguments, kw_only=True):
    prompt: Prose
    options: Annotated[tuple[Option, ...], Meta(max_length=50)] = ()
    allow_freeform: Annotated[bool, Meta(description="The person may type an answer of their own")] = False

    def __post_init__(self) -> None:
        if not self.options and not self.allow_freeform:
            raise ValueError("give `options`, or set `allow_freeform`")
        _require_distinct("options", self.options)


class Assignees(Arguments, kw_only=True):
    users: Annotated[Names, Meta(description="People's names or emails, or `owner`")] = ()
    groups: Names = ()

    def __post_init__(self) -> None:
        if not self.users and not self.groups:
            raise ValueError("name at least one of `users` or `groups`")


class Task(Arguments, kw_only=True):
    title: Line
    description: Prose | None = None
    actions: Annotated[
        tuple[TaskAction | Short, ...],
        Meta(min_length=1, max_length=20, description="What the assignee can do; a string is id and label"),
    ]
    assign_to: Assignees
    delegation_reason: (
        Annotated[Prose, Meta(description="Required when your own user is not among the assignees")] | None
    ) = None
    form: Annotated[dict[str, Any], Meta(description="JSON Schema of the fields to fill in")] | None = None
    context: Annotated[dict[str, Any], Meta(description="Facts that the assignee needs")] | None = None
    priority: Literal["low", "normal", "high", "urgent"] = "normal"
    deadline: (
        Annotated[datetime, Meta(tz=True, description="When it lapses; never past the grant")] | None
    ) = None
    session_id: (
        Annotated[Short, Meta(description="The conversation to tell. Default: the one that you hold")] | None
    ) = None

    def __post_init__(self) -> None:
        actions = tuple(TaskAction(id=a, label=a) if isinstance(a, str) else a for a in self.actions)
        _require_distinct("actions", actions)
        self.actions = actions
        require_small("context", self.context)
        require_small("form", self.form, forms.FORM_BYTES)
        if self.form is not None:
            forms.require_bounded(self.form)


def _require_distinct(name: str, options: Iterable[Option]) -> None:
    ids = [option.id for option in options]
    if repeated := [one for one in ids if ids.count(one) > 1]:
        raise ValueError(f"two of `{name}` have the id {quoted(repeated[0])}")


def _ask(call: Call, question: Question) -> Marker:
    person = call.store.people.matching(call.row.user)
    item = call.item("question", to_builtins(question), people=[person.name if person else OWNER_NAME])
    call.put_to_people(item)
    return Marker.LATER


def _origin(call: Call, task: Task) -> Session | None:
    """The session that the task names, or else the only one that the client holds with this user."""
    conversations, user = Conversations.during(call), call.row.user
    if task.session_id:
        return conversations.get(task.session_id, user)
    return conversations.only_one_held(call.row.client_id, user)


def _names(call: Call, task: Task) -> list[Resource]:
    return [session.resource] if (session := _origin(call, task)) else []


def _assignee(call: Call, name: str) -> str:
    if name.strip().casefold() == OWNER_NAME:
        return OWNER_NAME
    if (person := call.store.people.find(name)) is None:
        raise Failure(
            "unknown_assignee", f"there is no person {quoted(name)}", "ask your user whom they mean"
        )
    return person.name


def _until(call: Call, deadline: datetime | None) -> str | None:
    if deadline is None:
        return None
    deadline_ms, now_ms = from_datetime(deadline), from_text(call.now)
    if deadline_ms <= now_ms:
        raise Failure("deadline_passed", f"the deadline is in the past: it is now {call.now}")
    return to_text(min(deadline_ms, now_ms + MAX_GRANT_S * 1000))


def _create(call: Call, task: Task) -> Marker:
    row = call.row
    people = dict.fromkeys(_assignee(call, name) for name in task.assign_to.users)
    groups = dict.fromkeys(task.assign_to.groups)
    if empty := sorted(set(groups) - set(call.store.people.groups())):
        message = f"nobody is in the group {quoted(empty[0])}"
        raise Failure("unknown_assignee", message, "ask your user whom they mean")
    if task.form is not None and (fault := forms.schema_fault(task.form)):
        raise Failure("invalid_form", f"`form` is not a JSON Schema: {quoted(fault, 300)}")

    session = _origin(call, task)
    arguments = to_builtins(task) | {"session_id": session and session.session_id}
    item = call.item("task", arguments, people=people, groups=groups, until=_until(call, task.deadline))
    own_person = call.store.people.matching(row.user)
    for_own_user = (
        item.is_assigned_to(Actor.of(own_person))
        if own_person
        else row.user is None and item.is_assigned_to(OWNER)
    )
    if not for_own_user and not (task.delegation_reason or "").strip():
        raise Failure(
            "delegation_reason_required",
            "your own user is not among the assignees, so the task needs a `delegation_reason`",
            "say why this goes to someone else",
        )
    call.put_to_people(item)
    if session:
        conversations = Conversations.during(call)
        conversations.add(
            conversations.current(session), "task_created", operation_id=row.operation_id, text=task.title
        )
    return Marker.LATER


PEOPLE_TOOLS = [
    define(
        "people.ask_question",
        """Ask your user to choose. Put every choice through this tool, not in your own text, and then stop:
        do nothing that depends on the answer until it comes, as this operation's result. Do not ask again
        while it waits, and do not retry after a denial.""",
        Question,
        Answered,
        writes=True,
        discloses=True,
        camel_case=True,
        begin=_ask,
    ),
    define(
        "people.create_task",
        """Give people a task. Create one only when your user asked for it, and then stop: the outcome is
        this operation's result, and is posted to the conversation too. Do not create it again while it
        waits, and do not retry after a denial.""",
        Task,
        Handled,
        writes=True,
        discloses=True,
        camel_case=True,
        names=_names,
        begin=_create,
    ),
]
