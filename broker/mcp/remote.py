"""The backend of the stdio proxy: the host's API."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import httpx2
import msgspec
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp_types.methods import SPEC_CLIENT_METHODS

from broker.connection import Endpoint, decode_reply, read_token
from broker.domain import requests as bodies
from broker.domain.bounds import HEARTBEAT_S
from broker.domain.errors import BrokerError, OutcomeUnknown, Refusal
from broker.domain.operations import Operation
from broker.failover import Failover, in_thread
from broker.mcp.backend import WATCH_S

T = TypeVar("T")

_PROMPT = httpx2.Timeout(10, connect=5)
_PATIENT = httpx2.Timeout(55, connect=5)
_FAREWELL_S = 1.5
"""Clients kill a server about two seconds after they close its input."""
_TRACEPARENT = re.compile(r"[!-~]{55,512}")
"""Only what is safe in a header. The host reads it."""
_trace: ContextVar[dict[str, str] | None] = ContextVar("trace", default=None)


async def carry_trace(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> HandlerResult:
    """Middleware: what a request asks of the host belongs to its caller's trace, and names its method."""
    headers = {}
    if ctx.request_id is not None and ctx.method in SPEC_CLIENT_METHODS - {"subscriptions/listen"}:
        headers = {"mcp-method": ctx.method, "mcp-protocol-version": ctx.protocol_version}
        if isinstance(given := (ctx.meta or {}).get("traceparent"), str) and _TRACEPARENT.fullmatch(given):
            headers["traceparent"] = given
    token = _trace.set(headers)
    try:
        return await call_next(ctx)
    finally:
        _trace.reset(token)


async def _ask(failover: Failover, send: Callable[[str], Coroutine[Any, Any, T]], *, acts: bool) -> T:
    """The failover blocks, so it has a thread. It sends nothing more once this is cancelled."""
    loop, has_ended = asyncio.get_running_loop(), False
    sending: list[asyncio.Task[Any] | None] = []

    async def attempt(url: str) -> T:
        if has_ended:
            raise asyncio.CancelledError
        sending.append(asyncio.current_task())
        return await send(url)

    def start(url: str) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(attempt(url), loop)

    try:
        return await asyncio.wrap_future(in_thread(lambda: failover.ask(start, acts=acts)))
    finally:
        has_ended = True
        for task in filter(None, sending):
            task.cancel()


class RemoteBackend:
    def __init__(self, endpoint: Endpoint, credential: Path) -> None:
        self._endpoint = endpoint.for_holder_of(credential)
        self._credential = credential
        self._http: httpx2.AsyncClient | None = None
        self._token: str | None = None
        self._connection = f"mcp-{uuid4().hex}"
        self._beat_at = 0.0

    async def live_grants(self) -> list[str]:
        return [grant.grant_id for grant in (await self.readiness(bodies.ReadinessRequest())).grants]

    async def readiness(self, request: bodies.ReadinessRequest) -> bodies.Readiness:
        await self._keep_presence()
        return await self._post("/v1/readiness", request, bodies.Readiness)

    async def discover(self, request: bodies.DiscoverRequest) -> bodies.ToolPage:
        return await self._post("/v1/discover", request, bodies.ToolPage)

    async def execute(self, request: bodies.ExecuteRequest) -> Operation:
        await self._keep_presence()
        return await self._post("/v1/execute", request, Operation, _PATIENT)

    async def inspect(self, request: bodies.InspectRequest) -> Operation:
        return await self._post(
            "/v1/inspect", request, Operation, _PATIENT if request.wait_seconds else _PROMPT
        )

    async def cancel(self, request: bodies.CancelRequest) -> Operation:
        return await self._post("/v1/cancel", request, Operation)

    async def ledger(self, request: bodies.LedgerRequest) -> bodies.Ledger:
        return await self._post("/v1/ledger", request, bodies.Ledger)

    async def pause(self) -> bool:
        await asyncio.sleep(WATCH_S)
        return True

    @asynccontextmanager
    async def present(self) -> AsyncIterator[None]:
        """Keeps this connection's presence, and at the end withdraws it and no other."""
        heart = asyncio.create_task(self._beat())
        try:
            yield
        finally:
            heart.cancel()
            farewell = bodies.PresenceRequest(active=False, connection=self._connection)
            with suppress(BrokerError, TimeoutError):
                async with asyncio.timeout(_FAREWELL_S):
                    await self._post("/v1/presence", farewell, bodies.Presence)
            if self._http:
                await self._http.aclose()

    async def _beat(self) -> None:
        while True:
            await self._keep_presence()
            await self.pause()

    async def _keep_presence(self) -> None:
        """A fault is left for the request that follows to report."""
        # By the wall clock, which also runs while a laptop sleeps.
        if not 0 <= time.time() - self._beat_at < HEARTBEAT_S:
            beat = bodies.PresenceRequest(active=True, connection=self._connection)
            with suppress(BrokerError):
                await self._post("/v1/presence", beat, bodies.Presence)
                self._beat_at = time.time()

    async def _post(self, path: str, body: object, kind: type[T], timeout: httpx2.Timeout = _PROMPT) -> T:
        endpoint, acts = self._endpoint, isinstance(body, bodies.ExecuteRequest)
        first = endpoint.address()
        self._token = self._token or read_token(self._credential)
        # Proxies named in the environment have no business seeing this traffic.
        http = self._http = self._http or httpx2.AsyncClient(
            verify=self._endpoint.tls, trust_env=False, limits=httpx2.Limits(max_keepalive_connections=8)
        )
        headers = {"authorization": f"Bearer {self._token}", "content-type": "application/json"}
        headers |= _trace.get() or {}
        content, timeout = msgspec.json.encode(body), endpoint.timeout(timeout)

        async def send(url: str) -> T:
            try:
                reply = await http.post(url + path, content=content, headers=headers, timeout=timeout)
            except (httpx2.HTTPError, httpx2.InvalidURL) as error:
                raise endpoint.explain(error) from None
            return decode_reply(reply, kind)

        try:
            return await (_ask(endpoint.failover, send, acts=acts) if endpoint.failover else send(first))
        except OutcomeUnknown as lost:
            if acts:
                raise
            raise Refusal("unavailable", f"the host did not answer: {lost.message}", "try again") from None
        except Refusal as refusal:
            # The owner may have replaced the credential or the certificate, so it is read anew.
            if refusal.code == "unauthenticated":
                self._token, self._beat_at = None, 0.0
            elif refusal.code == "untrusted_host":
                self._endpoint, self._http = replace(self._endpoint), None
            raise
