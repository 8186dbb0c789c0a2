"""The gate as clients reach it. Every transport calls these methods, and nothing else.

Each method answers only when what it tells of is on disk. An operation's `result` is a `msgspec.Raw`.
"""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import TypeVar

from broker.domain.actors import Actor, Role
from broker.domain.bounds import HEARTBEAT_S, PRESENCE_LAPSE_S, SMALL_BYTES, Bounds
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
    ReportRequest,
    ToolPage,
)
from broker.domain.times import later
from broker.domain.tokens import Audience
from broker.domain.transport import TRANSPORT
from broker.gate import access, discovery
from broker.gate.admission import Admission
from broker.gate.approvals import Approvals
from broker.gate.call import Calls
from broker.gate.clock import Clock
from broker.gate.recorder import Recorder
from broker.gate.registry import Registry
from broker.gate.release import Releases, Unloaded
from broker.gate.running import Running
from broker.gate.throttle import Throttle
from broker.gate.tool import Tool
from broker.gate.users import FrontEnds
from broker.policy.engine import Policy
from broker.state.database import StateError, unavailable
from broker.state.operations import Key, OperationRow
from broker.state.signals import TOOLS
from broker.state.store import Store

log = logging.getLogger(__name__)

T = TypeVar("T")

_PENALTY_S = 0.1
"""A rate-limited client waits this long for its answer, which slows a tight loop."""
_AFTER_APPROVAL_S = 0.05
"""A quick tool that was just approved is given this long, so that one reply brings its result too."""


def as_refusal(error: Exception) -> Refusal:
    """What a transport answers when a request ends in `error`."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, StateError):
        return unavailable(error)
    log.error("a request failed", exc_info=error)
    return Refusal(
        "unavailable", "the host failed unexpectedly", "the same request UUID is safe to send again"
    )


def _has_news(operation: Operation, progress_after: int | None) -> bool:
    progress = operation.progress
    return operation.finished or bool(
        progress and progress_after is not None and progress.done > progress_after
    )


class Gate:
    """Puts the steps together, and hands each what it uses."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        bounds: Bounds,
        policy: Policy,
        tools: Mapping[str, Tool],
        front_ends: FrontEnds,
        workspace_folder: str,
    ) -> None:
        self._store, self.clock, self.bounds = store, clock, bounds
        self._front_ends = front_ends
        self.draining = False
        self._calls = calls = Calls(store, clock, bounds)
        self.recorder = recorder = Recorder(store, clock)
        self.registry = registry = Registry(store, recorder, policy, tools)
        self.releases = releases = Releases(registry, recorder)
        self.throttle = Throttle(bounds, clock)
        self.running = Running(calls, registry, recorder, releases)
        self._admission = Admission(
            calls, registry, recorder, releases, self.running, self.throttle, front_ends, workspace_folder
        )
        self.approvals = Approvals(calls, registry, recorder, releases, self._admission, self.running)

    def authenticate(self, token: str, role: Role, audience: Audience = "api") -> Actor:
        store = self._store
        actor = store.credentials.holder(token) or access.holder_of(store, token, audience, self.clock.now())
        if actor is None or actor.role != role:
            raise Refusal(
                "unauthenticated",
                f"this route needs {'the' if role == 'owner' else 'a'} {role}'s credential",
                "use a current one (over HTTP, as `Authorization: Bearer TOKEN`);"
                " one that was revoked or reissued no longer works",
            )
        return actor

    def confined(self, client: Actor, request: access.R) -> access.R:
        """Every transport passes a client's request through this first."""
        return access.confined(self._store, client, request)

    async def execute(
        self, client_id: str, request: ExecuteRequest, wait_s: float | None = None
    ) -> Operation:
        """Waits for running work as long as its tool asks, or for `wait_s`."""
        return await self._reply(client_id, await self._execute(client_id, request, wait_s), request)

    async def _execute(self, client_id: str, request: ExecuteRequest, wait_s: float | None) -> Operation:
        if self.draining:
            raise Refusal("unavailable", "this host is stopping", "send the same request to the next host")
        started = monotonic()
        try:
            with self._store.database:
                operation = self._admission.admit_new(client_id, request)
        except Refusal as refusal:
            if refusal.code != "unavailable":
                self.throttle.spend_time(client_id, monotonic() - started)
            if refusal.code == "rate_limited":
                await asyncio.sleep(_PENALTY_S)
            raise
        if operation.status in ("denied", "pending_approval"):  # These cost the grant nothing either.
            self.throttle.spend_time(client_id, monotonic() - started)
        elif operation.status == "running" and wait_s is None:
            tool = self.registry.tools.get(operation.tool)
            wait_s = tool.answer_within_s if tool and tool.work else 0
        return await self._follow(
            (client_id, operation.operation_id), operation, wait_s or 0, request.progress_after
        )

    async def inspect(self, client_id: str, request: InspectRequest) -> Operation:
        with self._store.database:
            row = self._own_operation(client_id, request)
            operation = self._deliver(row)
        following = self._follow(row.key, operation, request.wait_seconds or 0, request.progress_after)
        del operation
        return await self._reply(client_id, await following, request)

    async def report(self, client_id: str, request: ReportRequest) -> Operation:
        with self._store.database:
            row = self._own_operation(client_id, request)
            if row.key in self.running.external:
                TRANSPORT.get().admitted()  # The grant has paid for this request's time.
            operation = self.running.external.report(row, request)
        return await self._reply(client_id, await self._once_durable(operation))

    async def cancel(self, client_id: str, request: CancelRequest) -> Operation:
        with self._store.database:
            row = self._own_operation(client_id, request)
            self.running.stop(row, Actor("client", client_id))
            operation = self._deliver(row)
        return await self._reply(client_id, await self._once_durable(operation))

    async def presence(self, client_id: str, request: PresenceRequest) -> Presence:
        presence, connection, now = self._store.presence, request.connection or "default", self.clock.now()
        with self._store.database:
            if request.active:
                lapses_at = later(now, PRESENCE_LAPSE_S)
                presence.beat(client_id, connection, now, lapses_at, self.bounds.connections_per_client)
            else:
                presence.end(client_id, connection)
            active = presence.current_id(client_id, now) is not None
        return await self._once_durable(Presence(active, HEARTBEAT_S, PRESENCE_LAPSE_S))

    async def discover(self, client_id: str, request: DiscoverRequest) -> ToolPage:
        now, size = self.clock.now(), self.bounds.page_items
        return await discovery.discover(self._store, self.registry, now, size, client_id, request)

    async def readiness(self, client_id: str, request: ReadinessRequest) -> Readiness:
        reply = discovery.readiness(self._store, self.registry, self.clock.now(), client_id, request)
        return await self._once_durable(reply)

    async def live_grants(self, client_id: str, limit: int) -> list[str]:
        live = self._store.grants.live_ids(client_id, self.clock.now(), limit)
        # A single one is only used in a call, whose own reply waits for the disk.
        return live if len(live) == 1 else await self._once_durable(live)

    async def ledger(self, client_id: str, request: LedgerRequest) -> Ledger:
        user = self._asking_for(client_id, request)
        return await self._once_durable(discovery.ledger(self._store, client_id, request, user))

    async def wait_for_tools(self, timeout_s: float) -> bool:
        """Until the tools or the rules change. False once the host is stopping."""
        await self._store.signals.wait(TOOLS, timeout_s)
        return not self._store.signals.closed

    async def _once_durable(self, reply: T) -> T:
        await self._store.database.durable()
        return reply

    async def _reply(
        self, client_id: str, operation: Operation, request: ExecuteRequest | InspectRequest | None = None
    ) -> Operation:
        """A large result is not held while it waits for room, so its delivery is decided after the wait.

        Callers therefore keep no name for `operation`.
        """
        key = client_id, operation.operation_id
        if request and not request.takes_go_ahead and self.running.external.is_untaken(key):
            hint = "use the same tool as before, with exactly the same arguments, and it will run"
            raise Refusal("request_conflict", "the call is approved, and waits to be sent again", hint)
        if request and request.takes_go_ahead and key in self.running.external:
            asked_as = request.request_id if isinstance(request, ExecuteRequest) else request.operation_id
            with self._store.database:
                operation = self.running.external.hand_over(key, str(asked_as))
            return await self._once_durable(operation)
        transport, unloaded = TRANSPORT.get(), isinstance(operation.result, Unloaded)
        size = operation.result.size if unloaded else len(operation.result or b"")
        if not unloaded and (size <= SMALL_BYTES or transport.take_room(size)):
            return operation
        del operation
        await transport.wait_for_room(size)
        with self._store.database:
            operation = self.releases.deliver(self._calls.on(self._store.operations[key]), size)
        return await self._once_durable(operation)

    def _deliver(self, row: OperationRow) -> Operation:
        return self.releases.deliver(self._calls.on(row))

    def _own_operation(self, client_id: str, request: CancelRequest) -> OperationRow:
        self._store.grants.of_client(client_id, str(request.grant_id))
        user = self._asking_for(client_id, request)
        return self._store.operations.of_client(client_id, str(request.operation_id), user)

    def _asking_for(self, client_id: str, request: CancelRequest | LedgerRequest) -> User | None:
        """Here a context only narrows what the client reaches, so one that has expired will do."""
        if not request.user_context:
            return None
        return self._front_ends.user(request.user_context, client_id, may_have_expired=True)

    async def _follow(
        self, key: Key, operation: Operation, wait_s: float, progress_after: int | None
    ) -> Operation:
        """Waits until the operation ends, is approved or passes `progress_after`, for `wait_s` at most."""
        store = self._store
        if _has_news(operation, progress_after) or wait_s <= 0 or self.running.external.is_untaken(key):
            await store.database.durable()
            return operation
        deadline = monotonic() + min(wait_s, self.bounds.wait_s)
        change = await self._next_change(key, deadline)
        # It is admitted, so whatever goes wrong from here, the answer is the operation as last committed.
        with suppress(Refusal):
            while not isinstance(change, Operation):
                with store.database:
                    latest = self._deliver(store.operations[key])
                if operation.status == "pending_approval" != latest.status:
                    deadline = min(deadline, monotonic() + _AFTER_APPROVAL_S)
                if _has_news(latest, progress_after) or monotonic() >= deadline or store.signals.closed:
                    return await self._once_durable(latest)
                change = await self._next_change(key, deadline)
                operation = latest
            return change
        return operation

    async def _next_change(self, key: Key, deadline: float) -> object:
        """Listens from the moment that the operation was read, and first waits until that is on disk."""
        with self._store.signals.listening(key, deadline - monotonic()) as change:
            await self._store.database.durable()
            return await change
