"""Actions that follow from a sign-in or a consent. No request names them, and they need no role: the owner
has allowed them in `[sign_in]` or in an offer."""

from collections.abc import Callable
from typing import Any, TypeVar
from uuid import uuid4

from broker.admin.actions import Act
from broker.admin.roles import Roles
from broker.config.models import StrictModel
from broker.domain.actors import Actor
from broker.gate.gate import Gate
from broker.state.store import Store

A = TypeVar("A", bound=StrictModel)
T = TypeVar("T")


class Implied:
    def __init__(self, gate: Gate, store: Store, roles: Roles) -> None:
        self._gate = gate
        self._store = store
        self._roles = roles

    def do(self, actor: Actor, name: str, handler: Callable[[Act, A], T], arguments: A) -> T:
        """Inside the caller's unit of work, with the receipt that the action of this name has."""
        act = Act(self._gate, self._store, self._roles, actor, str(uuid4()), self._gate.clock.now())
        result = handler(act, arguments)
        act.detail.by, act.detail.arguments = str(actor), _given(arguments)
        self._gate.recorder.append(
            "owner",
            client_id=act.client_id,
            grant_id=act.grant_id,
            operation_id=act.request_id,
            tool=name,
            status="succeeded",
            detail=act.detail,
        )
        return result


def _given(arguments: StrictModel) -> dict[str, Any]:
    return arguments.model_dump(mode="json", exclude_unset=True)
