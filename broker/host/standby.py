"""A host whose state is in PostgreSQL, while it is not the active one.

It keeps its archive up to date, answers `unavailable`, and opens the host when the workspace's lock is free.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, closing, suppress
from importlib.metadata import version
from typing import Any

from msgspec import json

from broker.admin import maintenance
from broker.admin.erasure import drop_erased_names
from broker.audit.archive import Archiver
from broker.config import Config, load_config
from broker.config.state import Membership, state_of
from broker.domain import times
from broker.domain.errors import BrokerError, Refusal, SetupError
from broker.domain.operations import ErrorReply, Problem
from broker.domain.requests import Info
from broker.host import sharing
from broker.host.configuration import require_settings_in_force
from broker.host.connections import Connections
from broker.host.exposure import LOOPBACK, addresses
from broker.host.host import Host
from broker.host.listening import bind, listening
from broker.state.database import StateError
from broker.state.store import Store
from broker.workspace import Workspace, write_private

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.2
_FOLLOW_EVERY_S = 2
_AFTER_OUTAGE_S = 1
"""The active host gets its lock back first, and so loses none of the calls that it is running."""
_PASSING = ("database_down", "host_active", "unavailable", "state_unreadable")
_MENDABLE = (sharing.OTHER_SETTINGS, "database_refused")
_OTHER_HISTORY = ("state_older_than_archive", "history_diverged", "archive_gap", "bad_audit_key")

OpenHost = Callable[..., AbstractAsyncContextManager[Host]]


def _is_passing(error: Exception) -> bool:
    return not isinstance(error, BrokerError) or error.code in _PASSING


class Standby:
    def __init__(self, workspace: Workspace, port: int | None, new_settings: bool) -> None:
        """The caller holds the folder's lock."""
        self._workspace, self._new_settings = workspace, new_settings
        self._config: Config = load_config(workspace)
        maintenance.require_moved(workspace, self._config)
        maintenance.make_files_if_new(workspace)
        settings = self._config.host
        self.port = port if port is not None else settings.port or (settings.url and settings.url.port) or 0
        self._was_accepted = False
        """Once it has been, what is in `_MENDABLE` keeps it waiting, and does not end it."""
        self._obstacle: str | None = None
        self._lag: str | None = None
        self._archiver = Archiver(workspace)

    async def take_over(
        self, stack: AsyncExitStack, open_host: OpenHost, ready: Callable[[str], None]
    ) -> Host:
        """Stands by until it has opened the host, in `stack`."""
        async with AsyncExitStack() as standing:
            is_listening, may_try = False, True
            while True:
                try:
                    if may_try:
                        opening = open_host(self._workspace, standby=True, new_settings=self._new_settings)
                        host = await stack.enter_async_context(opening)
                        break
                except (BrokerError, StateError) as error:
                    self._endure(error)
                try:
                    with closing(await asyncio.to_thread(self._connect)) as store:
                        await _to_its_end(self._look, store)
                        if not is_listening:
                            is_listening = True
                            ready(await self._listen(standing))
                        await self._wait_for_the_lock(store)
                    may_try = True
                except (BrokerError, StateError) as error:
                    self._endure(error)
                    if not is_listening:
                        is_listening = True
                        ready(await self._listen(standing))
                    await asyncio.sleep(_AFTER_OUTAGE_S)
                    may_try = not self._was_accepted
        self._was_accepted, self._new_settings, self._obstacle = True, False, None
        if not is_listening:
            with ExitStack() as sockets:
                self._bind(sockets)
        return host

    def _endure(self, error: Exception) -> None:
        code = getattr(error, "code", None)
        if not (_is_passing(error) or (self._was_accepted and code in _MENDABLE)):
            raise error
        if code != "host_active":
            self._report(getattr(error, "message", str(error)))

    def _report(self, obstacle: str | None) -> None:
        if obstacle and obstacle != self._obstacle:
            log.warning("this host cannot take over: %s", obstacle)
        self._obstacle = obstacle

    def _connect(self) -> Store:
        return Store(state_of(self._workspace), read_only=True)

    async def _wait_for_the_lock(self, store: Store) -> None:
        if not await _to_its_end(store.is_held):
            await asyncio.sleep(_AFTER_OUTAGE_S)
        while True:
            for _ in range(round(_FOLLOW_EVERY_S / _LOOK_EVERY_S)):
                if not await _to_its_end(store.is_held) and self._obstacle is None:
                    return
                await asyncio.sleep(_LOOK_EVERY_S)
            await _to_its_end(self._look, store)

    def _look(self, store: Store) -> None:
        """Checks that this host could take over, brings its archive up to date, and says so in its row."""
        workspace, hosts = self._workspace, store.hosts
        assert hosts is not None
        store.check_membership()
        store.check()
        maintenance.checked_certificate(workspace, store)
        if workspace.owner_credential.exists():
            maintenance.check_owner(workspace, store)
        try:
            config = load_config(workspace)
            require_settings_in_force(workspace, store, config, self._new_settings)
            self._report(None)
        except SetupError as error:
            if not self._was_accepted:
                raise
            self._report(error.message)
        if not self._was_accepted:
            self._archiver.prepare()
        self._follow(store)
        self._was_accepted = True
        hosts.set_seen(times.to_text(time.time_ns() // 10**6), self._obstacle or self._lag)

    def _follow(self, store: Store) -> None:
        assert store.hosts is not None
        size = store.journal.tree()[0]
        store.high_water.write(size)
        if self._was_accepted and store.journal.first_seq() is None:
            return
        try:
            size = self._archiver.move()
            # An erasure stays unfinished until every host has reported its receipt.
            drop_erased_names(self._workspace, store)
            store.hosts.set_archived(size)
            self._lag = None
        except (SetupError, OSError) as error:
            if getattr(error, "code", None) in _OTHER_HISTORY:
                raise
            self._lag = f"its archive is behind: {error}"

    def _bind(self, sockets: ExitStack | AsyncExitStack) -> dict[Any, Any]:
        """Port 0 is the last one if that is still free. The active host then listens on the same."""
        workspace, listeners = self._workspace, {}
        membership = Membership.read(workspace)
        for address, tls in addresses(workspace, self._config.host).items():
            listener = None
            if not self.port and membership.port:
                with suppress(SetupError):
                    listener = bind(address, membership.port)
            listener = sockets.enter_context(listener or bind(address, self.port))
            listeners[listener], self.port = tls, listener.getsockname()[1]
        if membership.port != self.port:
            Membership(membership.name, self.port).write(workspace)
        return listeners

    async def _listen(self, stack: AsyncExitStack) -> str:
        connections = Connections(self._config.bounds)
        for listener, tls in self._bind(stack).items():
            await stack.enter_async_context(listening(_answer, listener, tls, connections))
        url = f"https://{LOOPBACK}:{self.port}"
        write_private(self._workspace.host_file, json.encode({"url": url}) + b"\n")
        log.info("standing by for %s at %s", self._workspace.root, url)
        return url


async def _to_its_end(step: Callable[..., Any], *arguments: object) -> Any:
    """In a thread. A stop waits for it, since it would otherwise close a connection that is in use."""
    task = asyncio.ensure_future(asyncio.to_thread(step, *arguments))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.gather(task, return_exceptions=True)


async def _answer(scope: Any, _receive: Any, send: Any) -> None:
    if scope["path"] == "/v1/info":
        status, body = 200, json.encode(Info(version=version("broker"), ready=False, features=[]))
    else:
        refusal = Refusal("unavailable", "this host is a standby", "send the same request to the active host")
        status, body = refusal.http_status, json.encode(ErrorReply(Problem.of(refusal)))
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
