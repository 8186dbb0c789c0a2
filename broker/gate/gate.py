"""The gate as clients reach it. Every transport calls these methods, and nothing else.

Each method answers only when what it tells of is on disk. An operation's `result` is a `msgspec.Raw`.
"""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic

from broker.domain.bounds import HEARTBEAT_S, PRESENCE_LAPSE_S
from broker.domain.errors import Refusal
from broker.domain.grants import User
from broker.domain.operations import Operation
from broker.domain.requests import (
    CancelRequest,
    DiscoverRequest,
    ExecuteRequest,
    InspectRequest,
    Ledger,
    LedgerRequest,
    Presence,
    PresenceRequest,
    Readiness,
    ReadinessRequest,
    ToolPage,
)
from broker.gate import discovery
from broker.gate.admission import Admission
from broker.gate.approvals import Approvals
from broker.gate.core import PRESENCE_CHANGED, Core
from broker.gate.release import deliver
from broker.gate.running import Running
from broker.gate.throttle import Throttle
from broker.gate.users import FrontEnds
from broker.state.operations import Key, OperationRow
from broker.state.parties import Principal, Role

_PENALTY_S = 0.1
"""A rate-limited client waits this long for its answer, which slows a tight loop."""
_AFTER_APPROVAL_S = 0.05
"""A quick tool that was just approved is given this long, so that one reply brings its result too."""


class Gate:
    def __init__(self, core: Core, front_ends: FrontEnds) -> None:
        self.core = core
        self._front_ends = front_ends
        self.throttle = Throttle(core.bounds, core.clock)
        self.running = Running(core)
        self._admission = Admission(core, self.running, self.throttle, front_ends)
        self.approvals = Approvals(core, self._admission)

    def authenticate(self, token: str, role: Role) -> Principal:
        principal = self.core.store.credentials.holder(token)
        if principal is None or principal.role != role:
            raise Refusal(
                "unauthenticated",
                f"this route needs {'the' if role == 'owner' else 'a'} {role}'s credential",
                "use a current one (over HTTP, as `Authorization: Bearer TOKEN`);"
                " one that was revoked or reissued no longer works",
            )
        return principal

    async def execute(
        self, client_id: str, request: ExecuteRequest, wait_s: float | None = None
    ) -> Operation:
        """Waits for running work as long as its tool asks, or for `wait_s`."""
        started = monotonic()
        try:
            with self.core.database:
                operation = self._admission.submit(client_id, request)
        except Refusal as refusal:
            if refusal.code != "unavailable":
                self.throttle.spend_time(client_id, monotonic() - started)
            if refusal.code == "rate_limited":
                await asyncio.sleep(_PENALTY_S)
            raise
        if operation.status in ("denied", "pending_approval"):  # These cost the grant nothing either.
            self.throttle.spend_time(client_id, monotonic() - started)
        elif operation.status == "running" and wait_s is None:
            tool = self.core.tools.get(operation.tool)
            wait_s = tool.answer_within_s if tool and tool.work else 0
        return await self._follow((client_id, operation.operation_id), operation, wait_s or 0)

    async def inspect(self, client_id: str, request: InspectRequest) -> Operation:
        with self.core.database:
            row = self._own_operation(client_id, request)
            operation = deliver(self.core, row)
        return await self._follow(row.key, operation, request.wait_seconds or 0)

    async def cancel(self, client_id: str, request: CancelRequest) -> Operation:
        with self.core.database:
            row = self._own_operation(client_id, request)
            self.running.stop(row, "client")
            operation = deliver(self.core, row)
        await self.core.database.durable()
        return operation

    async def presence(self, client_id: str, request: PresenceRequest) -> Presence:
        core, connection = self.core, request.connection or "default"
        with core.database:
            now = core.clock.now()
            if request.active:
                lapses_at = core.clock.after(PRESENCE_LAPSE_S)
                core.store.presence.beat(
                    client_id, connection, now, lapses_at, core.bounds.connections_per_client
                )
            else:
                core.store.presence.end(client_id, connection)
                core.database.after_commit(partial(core.signals.send, PRESENCE_CHANGED))
            active = core.store.presence.spell(client_id, now) is not None
        await core.database.durable()
        return Presence(active, HEARTBEAT_S, PRESENCE_LAPSE_S)

    async def discover(self, client_id: str, request: DiscoverRequest) -> ToolPage:
        return await discovery.discover(self.core, client_id, request)

    async def readiness(self, client_id: str, request: ReadinessRequest) -> Readiness:
        reply = discovery.readiness(self.core, client_id, request)
        await self.core.database.durable()
        return reply

    async def ledger(self, client_id: str, request: LedgerRequest) -> Ledger:
        reply = discovery.ledger(self.core, client_id, request, self._asking_for(client_id, request))
        await self.core.database.durable()
        return reply

    def _own_operation(self, client_id: str, request: CancelRequest) -> OperationRow:
        self.core.grant_of(client_id, str(request.grant_id))
        return self.core.operation(client_id, str(request.operation_id), self._asking_for(client_id, request))

    def _asking_for(self, client_id: str, request: CancelRequest | LedgerRequest) -> User | None:
        """Here a context only narrows what the client reaches, so one that has expired will do."""
        if not request.user_context:
            return None
        return self._front_ends.user(request.user_context, client_id, may_have_expired=True)

    async def _follow(self, key: Key, operation: Operation, wait_s: float) -> Operation:
        """Waits until the operation ends or is approved, for `wait_s` at most."""
        core = self.core
        if operation.finished or wait_s <= 0:
            await core.database.durable()
            return operation
        deadline = monotonic() + min(wait_s, core.bounds.wait_s)
        change = await self._next_change(key, deadline)
        # It is admitted, so whatever goes wrong from here, the answer is the operation as last committed.
        with suppress(Refusal):
            while not isinstance(change, Operation):
                with core.database:
                    latest = deliver(core, core.store.operations[key])
                if operation.status == "pending_approval" != latest.status:
                    deadline = min(deadline, monotonic() + _AFTER_APPROVAL_S)
                if latest.finished or monotonic() >= deadline or core.signals.closed:
                    await core.database.durable()
                    return latest
                change = await self._next_change(key, deadline)
                operation = latest
            return change
        return operation

    async def _next_change(self, key: Key, deadline: float) -> object:
        """Listens from the moment that the operation was read, and first waits until that is on disk."""
        with self.core.signals.listening(key, deadline - monotonic()) as change:
            await self.core.database.durable()
            return await change
