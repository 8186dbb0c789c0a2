"""The frame of every action of the owner or a person: authorized, validated, idempotent and receipted."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Raw, json

from broker.admin.role_rules import Target
from broker.admin.roles import WHOLE_WORKSPACE, Roles
from broker.config.models import StrictModel, validate
from broker.domain.actors import Actor
from broker.domain.digests import fingerprint
from broker.domain.errors import Failure, Forbidden, Refusal, SetupError, conflict, invalid, nearest, quoted
from broker.domain.operations import NO_RECEIPT, Operation, Problem
from broker.domain.receipts import Detail
from broker.domain.requests import OwnerRequest
from broker.gate.gate import Gate
from broker.gate.replies import describe, with_stored
from broker.state.operations import OperationRow
from broker.state.store import Store


@dataclass
class Act:
    """One action inside its unit of work."""

    gate: Gate
    store: Store
    roles: Roles
    actor: Actor
    request_id: str
    now: str
    prepared: Any = None
    detail: Detail = field(default_factory=Detail)
    client_id: str | None = None
    grant_id: str | None = None
    """The client and grant that the receipt is about."""


@dataclass(frozen=True)
class Action:
    """The handler's docstring is the action's description. It fails by raising Failure or SetupError."""

    name: str
    arguments: type[StrictModel]
    handler: Callable[[Act, Any], object]
    for_people: bool = False
    """It reaches only what is the person's own, so it needs no role. Any other action is the owner's alone,
    unless schemas/roles.cedarschema declares it and a rule permits it."""
    prepare: Callable[[Any], Awaitable[object]] | None = None
    """Slow work with no effect, done before the transaction. Actions that have it run one at a time: the
    owner's in one queue and people's in another, so that no answer waits behind a slow upstream."""
    prepare_for: Callable[[Actor, Any], Awaitable[object]] | None = None
    """As `prepare`, for work that may wait long on another server. Each actor has a queue of their own."""
    private: tuple[str, ...] = ()
    """Arguments that receipts hold only as keyed digests."""
    unrecorded: tuple[str, ...] = ()
    """Arguments that leave no trace at all, not even in the request's fingerprint."""
    finish: Callable[[], Awaitable[None]] | None = None
    """Slow work after the transaction, which the reply waits for. A repeated request does it again."""
    only_looks: bool = False
    """It changes nothing and shows no result, so while the disk takes no receipt it is answered without."""
    target: Callable[[Act, Any], Target] = lambda act, arguments: WHOLE_WORKSPACE
    """The resource that those rules see."""

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(self.handler) or "").split())

    def recorded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments | {name: "(not recorded)" for name in self.unrecorded if arguments.get(name)}


class NoArguments(StrictModel):
    pass


def one_of(*choices: list[str]) -> dict[str, Any]:
    """JSON Schema for arguments that give all the fields of one choice, and none of another's."""
    names = [name for choice in choices for name in choice]
    absent, given = {"type": "null"}, {"not": {"type": "null"}}
    return {
        "oneOf": [
            {"required": choice, "properties": {name: given if name in choice else absent for name in names}}
            for choice in choices
        ]
    }


class Actions:
    def __init__(self, gate: Gate, store: Store, roles: Roles) -> None:
        self._gate = gate
        self._roles = roles
        self._store = store
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.known: dict[str, Action] = {}

    def add(self, actions: Iterable[Action]) -> None:
        self.known |= {action.name: action for action in actions}

    async def perform(self, actor: Actor, request: OwnerRequest) -> Operation:
        store, key = self._store, (str(actor), str(request.request_id))
        action = self._permitted(actor, request)
        identity, _ = fingerprint(request.action, action.recorded(request.arguments))
        async with AsyncExitStack() as stack:
            prepared = None
            if store.operations.get(key) is None:
                arguments = validate(action.arguments, request.arguments)
                prepare, queue = action.prepare, "people" if action.for_people else "workspace"
                if action.prepare_for:
                    prepare, queue = partial(action.prepare_for, actor), str(actor)
                if prepare:
                    await stack.enter_async_context(self._queues.setdefault(queue, asyncio.Lock()))
                    try:
                        prepared = await prepare(arguments)
                    except (Failure, SetupError) as error:
                        prepared = error
                    self._permitted(actor, request)  # A role may have ended meanwhile.
            try:
                with store.database:
                    if (row := store.operations.get(key)) is None:
                        operation = self._run(
                            self._act(actor, request, prepared), action, arguments, request, identity
                        )
                    elif store.is_repeat(row, row.fingerprint, identity):
                        operation = with_result(store, row)
                    else:
                        raise conflict(key[1])
                await store.database.durable()
            except Refusal as refusal:
                if refusal.code != "unavailable" or not action.only_looks:
                    raise
                return self._unrecorded(self._act(actor, request), action, request)
        if action.finish:
            await action.finish()
        return operation

    def _permitted(self, actor: Actor, request: OwnerRequest) -> Action:
        """Also for a repeated request, whose stored result is not for someone who has lost the role."""
        action = self.known.get(request.action)
        if action is None:
            raise invalid(*self._no_such_action(actor, request.action))
        if action.for_people or actor.is_owner:
            return action
        act = self._act(actor, request)
        require = partial(self._roles.require, actor, action.name, request_id=act.request_id)
        try:
            try:
                arguments = validate(action.arguments, request.arguments)
                target = action.target(act, arguments)
            except Refusal:
                require()  # What is wrong with the arguments is told only to someone who may send them.
                raise
            require(target, names_host_file=bool(getattr(arguments, "credential_file", None)))
        except Forbidden as refusal:
            if self._roles.in_use:
                raise
            raise Forbidden(
                "invalid_request", *self._no_such_action(actor, action.name), refusal.rules
            ) from None
        return action

    def _no_such_action(self, actor: Actor, name: str) -> tuple[str, str]:
        reach = self._roles.reach(actor)
        offered = [each.name for each in self.known.values() if each.for_people or each.name in reach]
        return f"there is no action {quoted(name)} for this credential", nearest(name, offered)

    def _act(self, actor: Actor, request: OwnerRequest, prepared: object = None) -> Act:
        """A person is read again, since their groups may have changed while the action was prepared."""
        current = self._store.people.current(actor)
        if current is None or not (current.is_owner or current.person):
            raise Refusal("unauthenticated", "only the owner and the workspace's people have actions")
        return Act(
            self._gate,
            self._store,
            self._roles,
            current,
            str(request.request_id),
            self._gate.clock.now(),
            prepared,
        )

    def _unrecorded(self, act: Act, action: Action, request: OwnerRequest) -> Operation:
        result = action.handler(act, validate(action.arguments, request.arguments))
        return Operation(
            operation_id=act.request_id,
            tool=action.name,
            status="succeeded",
            result=Raw(json.encode(result)),
            error=None,
            remaining=None,
            receipt=NO_RECEIPT,
        )

    def _run(
        self, act: Act, action: Action, arguments: StrictModel, request: OwnerRequest, identity: str
    ) -> Operation:
        store = self._store
        row = OperationRow(
            client_id=str(act.actor),
            operation_id=act.request_id,
            tool=action.name,
            fingerprint=identity,
            created_at=act.now,
        )
        row.become("running", act.now)
        result = None
        try:
            if isinstance(act.prepared, Exception):
                raise act.prepared
            with store.database:
                result = json.encode(action.handler(act, arguments))
        except (Failure, SetupError) as error:
            row.error, act.detail = Problem.of(error), Detail()
        row.has_result = result is not None
        row.become("failed" if row.error else "succeeded", self._gate.clock.now())
        act.detail.by = str(act.actor)
        if act.detail.arguments is None:
            act.detail.arguments = {
                name: store.keyed_digest(value) if name in action.private else value
                for name, value in action.recorded(request.arguments).items()
            }
        row.receipt = self._gate.recorder.append(
            "owner",
            client_id=act.client_id,
            grant_id=act.grant_id,
            operation_id=act.request_id,
            tool=action.name,
            status=row.status,
            error=row.error,
            detail=act.detail,
        )
        store.operations.save(row, result)
        return describe(store, row, result)


def with_result(store: Store, row: OperationRow) -> Operation:
    """The operation with its stored result, for the owner or a person. No release is decided."""
    return with_stored(store, row, store.operations.result(row.key) if row.has_result else None, None)
