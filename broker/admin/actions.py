"""The frame of every action of the owner or a person: validated, idempotent by UUID, and receipted."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from msgspec import json

from broker.config.models import StrictModel, validate
from broker.domain.errors import Failure, Refusal, SetupError, invalid, nearest, quoted
from broker.domain.grants import Person
from broker.domain.operations import Operation
from broker.domain.receipts import Detail
from broker.domain.requests import OwnerRequest
from broker.gate.admission import conflict, fingerprint
from broker.gate.gate import Gate
from broker.gate.release import describe, problem, with_result
from broker.state.operations import OperationRow
from broker.state.parties import Principal


@dataclass
class Act:
    """One action inside its unit of work."""

    gate: Gate
    principal: Principal
    request_id: str
    now: str
    person: Person | None
    """None is the owner."""
    prepared: Any = None
    detail: Detail = field(default_factory=Detail)
    client_id: str | None = None
    grant_id: str | None = None
    """The client and grant that the receipt is about."""
    undo: list[Callable[[], None]] = field(default_factory=list)
    """Takes back what was done outside the database, if the action is not committed."""

    def __post_init__(self) -> None:
        self.core = self.gate.core
        self.store = self.core.store
        self.by = str(self.principal)


@dataclass(frozen=True)
class Action:
    """The handler's docstring is the action's description. It fails by raising Failure or SetupError."""

    name: str
    arguments: type[StrictModel]
    handler: Callable[[Act, Any], object]
    for_people: bool = False
    prepare: Callable[[Any], Awaitable[object]] | None = None
    """Slow work with no effect, done before the transaction. Actions that have it run one at a time: the
    owner's in one queue and people's in another, so that no answer waits behind a slow upstream."""
    private: tuple[str, ...] = ()
    """Arguments that receipts hold only as keyed digests."""

    @property
    def description(self) -> str:
        return " ".join((inspect.getdoc(self.handler) or "").split())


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
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._owners_turn, self._peoples_turn = asyncio.Lock(), asyncio.Lock()
        self.known: dict[str, Action] = {}

    def add(self, actions: Iterable[Action]) -> None:
        self.known |= {action.name: action for action in actions}

    async def perform(self, principal: Principal, request: OwnerRequest) -> Operation:
        core = self._gate.core
        key = (str(principal), str(request.request_id))
        identity, _ = fingerprint(request.action, request.arguments)
        async with AsyncExitStack() as stack:
            act = prepared = None
            if core.store.operations.get(key) is None:
                action = self._action(principal, request.action)
                arguments = validate(action.arguments, request.arguments)
                if action.prepare:
                    turn = self._peoples_turn if action.for_people else self._owners_turn
                    await stack.enter_async_context(turn)
                    try:
                        prepared = await action.prepare(arguments)
                    except (Failure, SetupError) as error:
                        prepared = error
            try:
                with core.database:
                    if (row := core.store.operations.get(key)) is None:
                        act = Act(
                            self._gate, principal, key[1], core.clock.now(), self._person(principal), prepared
                        )
                        operation = self._run(act, action, arguments, request, identity)
                    elif row.fingerprint == identity:
                        operation = with_result(core, row)
                    else:
                        raise conflict(key[1])
                await core.database.durable()
            except Exception:
                _undo(act)
                raise
        return operation

    def _action(self, principal: Principal, name: str) -> Action:
        offered = {n: a for n, a in self.known.items() if a.for_people or principal.role == "owner"}
        if name not in offered:
            raise invalid(f"there is no action {quoted(name)} for this credential", nearest(name, offered))
        return offered[name]

    def _person(self, principal: Principal) -> Person | None:
        if principal.role == "owner":
            return None
        person = self._gate.core.store.people.get(principal.subject) if principal.role == "person" else None
        if person is None:
            raise Refusal("unauthenticated", "only the owner and the workspace's people have actions")
        return person

    def _run(
        self, act: Act, action: Action, arguments: StrictModel, request: OwnerRequest, identity: str
    ) -> Operation:
        core = act.core
        row = OperationRow(
            client_id=act.by,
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
            with core.database:
                result = json.encode(action.handler(act, arguments))
        except (Failure, SetupError) as error:
            _undo(act)
            row.error, act.detail = problem(error), Detail()
        row.has_result = result is not None
        row.become("failed" if row.error else "succeeded", act.now)
        act.detail.by = act.by
        if act.detail.arguments is None:
            act.detail.arguments = {
                name: core.keyed_digest(value) if name in action.private else value
                for name, value in request.arguments.items()
            }
        row.receipt = core.ledger.append(
            "owner",
            act.now,
            client_id=act.client_id,
            grant_id=act.grant_id,
            operation_id=act.request_id,
            tool=action.name,
            status=row.status,
            error=row.error,
            detail=act.detail,
        )
        core.save(row, result)
        return describe(core, row, result)


def _undo(act: Act | None) -> None:
    while act and act.undo:
        act.undo.pop()()
