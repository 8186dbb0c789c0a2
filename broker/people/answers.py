"""How a person answers a question or handles a task, and how a task's conversation learns of it."""

import asyncio
from functools import partial
from typing import Annotated, Any, Self

from msgspec import json
from pydantic import ConfigDict, Field, model_validator

from broker.admin.actions import Act, Action, one_of
from broker.admin.people import OneOperation
from broker.domain.actors import Actor
from broker.domain.errors import Failure, invalid, nearest, quoted
from broker.domain.inbox import OWNER_NAME, Ending, Item
from broker.domain.receipts import Detail
from broker.people import forms
from broker.people.conversations import Conversations
from broker.people.texts import TEXT_CHARACTERS, Answered, Handled, require_small
from broker.state.store import Store

_FAULTS_SHOWN = 5

Choice = Annotated[str, Field(min_length=1, max_length=256)]


class Answer(OneOperation):
    model_config = ConfigDict(json_schema_extra=one_of(["option_id"], ["text"], ["action"]))

    option_id: Choice | None = None
    """For a question: the option chosen."""
    text: Annotated[str, Field(min_length=1, max_length=TEXT_CHARACTERS)] | None = None
    """For a question that allows it: an answer in your own words."""
    action: Choice | None = None
    """For a task: the action taken."""
    data: dict[str, Any] | None = None
    """For a task: its form's fields."""

    @model_validator(mode="after")
    def _one_answer(self) -> Self:
        if [self.option_id, self.text, self.action].count(None) != 2:
            raise ValueError("give one of `option_id`, `text` and `action`")
        if self.data and self.action is None:
            raise ValueError("`data` goes with a task's `action`")
        require_small("data", self.data)
        return self


def _form_to_fill(item: Item, answer: Answer) -> dict[str, Any] | None:
    if item.kind != "task":
        return None
    skipped = not answer.data and any(
        a["skips_form"] for a in item.arguments["actions"] if a["id"] == answer.action
    )
    return None if skipped else item.arguments["form"]


async def _check_form(store: Store, answer: Answer) -> forms.Checked | None:
    item = store.inbox.get((str(answer.client_id), str(answer.operation_id)))
    if item is None or (form := _form_to_fill(item, answer)) is None:
        return None
    return await asyncio.to_thread(forms.check, form, answer.data or {})


def _require_offered(kind: str, chosen: str, offered: list[dict[str, Any]]) -> None:
    if chosen not in (ids := [choice["id"] for choice in offered]):
        raise invalid(f"there is no {kind} {quoted(chosen)}", nearest(chosen, ids))


def _answered(act: Act, item: Item, answer: Answer) -> Answered:
    if answer.action is not None:
        raise invalid("this is a question, not a task", "give `option_id` or `text`")
    if answer.option_id is not None:
        _require_offered("option", answer.option_id, item.arguments["options"])
    elif not item.arguments["allow_freeform"]:
        raise invalid("this question takes no free text", "choose one of its options")
    stands_in = act.actor.is_owner and item.user is not None
    return Answered(answer.option_id, answer.text, OWNER_NAME if stands_in else None)


def _handled(act: Act, item: Item, answer: Answer) -> Handled:
    if answer.action is None:
        raise invalid("this is a task, not a question", "give `action`")
    _require_offered("action", answer.action, item.arguments["actions"])
    checked: forms.Checked | None = act.prepared
    if _form_to_fill(item, answer) is None:
        if answer.data:
            raise invalid("this task has no form", "leave out `data`")
    elif checked is None or not checked.usable:
        raise Failure(
            "form_unusable",
            "the agent's form could not be checked: a pattern or reference in it is faulty, or too slow",
            "tell the agent; the owner can end the task with `broker stop`",
        )
    elif checked.faults:
        # A refusal leaves no receipt, and these messages quote what was typed.
        faults = (f"${each.place[:100]}: {each.message[-200:]}" for each in checked.faults[:_FAULTS_SHOWN])
        raise invalid("the form is not filled in correctly: " + "; ".join(quoted(f, 320) for f in faults))
    return Handled(answer.action, answer.data or {}, act.actor.id)


def answer(act: Act, arguments: Answer) -> object:
    """Answer a question, or handle a task. The agent pays for what it is told in transmission bytes."""
    call, item = act.gate.approvals.waiting(act.actor, str(arguments.client_id), str(arguments.operation_id))
    act.client_id, act.grant_id = item.client_id, item.grant_id
    if item.kind == "approval":
        raise Failure("not_a_question", "this is a call that waits for approval", "approve or deny it")
    result = _handled(act, item, arguments) if item.kind == "task" else _answered(act, item, arguments)
    ending: Ending = "handled" if item.kind == "task" else "answered"
    act.store.inbox.close(call.row.key, ending, act.actor)
    act.gate.recorder.record(call.row, "approval", detail=Detail(event=ending, by=str(act.actor)))
    released = act.gate.running.conclude(call, result)
    if isinstance(result, Handled):
        # What the rules withheld or masked must not reach the agent by way of the conversation.
        told = json.decode(released) if released else {}
        outcome = (
            {"action": told.get("action"), "data": told.get("data"), "by": str(act.actor)} if told else {}
        )
        _post(Conversations.during(call), item, ending, **outcome)
    return {"operation_id": item.operation_id, "status": call.row.status, "error": call.row.error}


def post_if_unhandled(conversations: Conversations, item: Item, ending: Ending, by: Actor) -> None:
    if item.kind == "task" and ending != "handled":
        _post(conversations, item, ending, by=None if ending == "lapsed" else str(by))


def _post(conversations: Conversations, task: Item, ending: Ending, **outcome: Any) -> None:
    if session_id := task.arguments["session_id"]:
        session = conversations.current(conversations.get(session_id, task.user))
        conversations.add(session, "task_ended", operation_id=task.operation_id, ending=ending, **outcome)


def answer_action(store: Store) -> Action:
    private = ("option_id", "text", "action", "data")
    return Action(
        "answer", Answer, answer, for_people=True, prepare=partial(_check_form, store), private=private
    )
