"""One client's dealings with the gate: which grant it uses, what it may list, and how a call is sent once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any
from uuid import UUID, uuid4

from msgspec.structs import replace

from broker.domain import requests as bodies
from broker.domain.decoding import convert
from broker.domain.errors import BrokerError, OutcomeUnknown, Refusal, nearest, quoted
from broker.domain.operations import Operation
from broker.mcp.backend import Backend
from broker.mcp.names import mcp_name, names_of, plain_id, request_uuid

log = logging.getLogger(__name__)

ANSWER_WITHIN_S = 40.0
"""MCP clients give up after about 60 seconds."""
_RESTART_PATIENCE_S = 20.0
_RETRY_S = 0.25
_LISTING_ATTEMPTS = 3
_NO_ANSWER = ("unavailable", "lost_reply")


class NoSuchTool(Refusal):
    """The one mistake in a call that MCP makes an error of the protocol."""


@dataclass(frozen=True)
class Standing:
    """What the host says of a client, and what keeps it from calling tools."""

    readiness: bodies.Readiness | None = None
    grant: bodies.GrantStatus | None = None
    problem: BrokerError | None = None

    @property
    def host_answered(self) -> bool:
        return self.problem is None or self.problem.code not in _NO_ANSWER

    @property
    def stamp(self) -> object:
        """Differs whenever the list of tools may. A renewal leaves it as it was."""
        if self.readiness and self.grant and not self.problem:
            return self.readiness.tools_digest, self.grant.capabilities, self.grant.transmission
        return str(self.problem)


class Agent:
    def __init__(self, backend: Backend, grant_id: UUID | None = None, domain: str | None = None) -> None:
        self.backend = backend
        self.domain = domain
        self._pinned = grant_id
        self._followed: UUID | None = None
        self._ids: dict[str, str] = {}
        self._tools: list[bodies.ToolDescription] = []
        self._listed_under: object = None
        self._known: dict[str, bodies.ToolDescription] = {}
        self._known_under: object = None
        self.uris: dict[str, dict[str, set[str]]] = {}
        """Each upstream's resources and templates, as last listed. They only choose where a read goes."""
        self.wanted: set[str] = set()
        """The kinds of list that the client has asked for, besides tools."""

    async def standing(self) -> Standing:
        try:
            readiness = await self.backend.readiness(bodies.ReadinessRequest(grant_id=self._pinned))
        except BrokerError as error:
            return Standing(problem=error)
        if len(readiness.grants) != 1:
            return Standing(readiness, problem=_not_one([grant.grant_id for grant in readiness.grants]))
        grant = readiness.grants[0]
        if grant.state != "live":
            hint = "ask the owner for a new one; with no grant named, the client's live grant is followed"
            ended = Refusal("no_live_grant", f"the grant {quoted(grant.grant_id)} is {grant.state}", hint)
            return Standing(readiness, grant, ended)
        self._followed = UUID(grant.grant_id)
        return Standing(readiness, grant)

    async def tools(self) -> tuple[list[bodies.ToolDescription], BrokerError | None]:
        """While the host is away the last list stands, so that a restart does not disturb the model."""
        standing = await self.standing()
        problem, stamp = standing.problem, standing.stamp
        if standing.grant and not problem:
            try:
                self._tools = await self._discover(UUID(standing.grant.grant_id))
            except BrokerError as error:
                problem = error
                stamp = str(error) if error.code in _NO_ANSWER else stamp
        if problem and problem.code not in _NO_ANSWER:
            self._tools = []
        self._listed_under = self._known_under = stamp
        self._known |= {tool.id: tool for tool in self._tools}
        return self._tools, problem

    async def current_tools(self) -> list[bodies.ToolDescription]:
        return self._tools if (await self.standing()).stamp == self._known_under else (await self.tools())[0]

    async def described(self, tool_id: str) -> bodies.ToolDescription | None:
        """As the client was last told of it. It may have been told before the host or the proxy started."""
        if tool_id not in self._known:
            await self.current_tools()
        return self._known.get(tool_id)

    async def watch(self, since: Standing, tell: Callable[[], Awaitable[None]]) -> None:
        """Calls `tell` whenever the list of tools may have changed."""
        stamp = since.stamp
        while await self.backend.pause():
            now = await self.standing()
            if now.host_answered and (now.stamp != stamp or self._listed_under not in (None, now.stamp)):
                stamp, self._listed_under = now.stamp, None
                await tell()

    async def call(
        self,
        tool_id: str,
        arguments: dict[str, Any],
        identity: str | None,
        user_context: str | None,
        progress_after: int | None,
    ) -> Operation:
        # Models fill optional strings with blanks, which must not make all their calls one request.
        request_id = request_uuid(identity) if identity and identity.strip() else None
        body = {
            "tool": tool_id,
            "grant_id": await self._grant(),
            "request_id": request_id or uuid4(),
            "user_context": user_context,
            "takes_go_ahead": False,
        }
        request = convert(body, bodies.ExecuteRequest)
        request.arguments, request.progress_after = arguments, progress_after
        try:
            operation = await self._send(request)
        except Refusal as refusal:
            # Of a granted tool, the gate's own words say more: that it is held back, for one.
            if refusal.code == "unknown_tool" and tool_id not in (await self._granted()).values():
                raise self._unknown(mcp_name(tool_id, 64)) from None
            if refusal.code == "request_conflict" and (first := await self._first_grant(request)):
                return await self._send(replace(request, grant_id=first))
            raise
        if request_id is None and (renewed := await self._renewed(request, operation)):
            return await self._send(replace(request, request_id=uuid4(), grant_id=renewed))
        return operation

    async def inspect(
        self, operation_id: UUID, wait_s: float, user_context: str | None, progress_after: int | None = None
    ) -> Operation:
        request = bodies.InspectRequest(
            grant_id=await self._any_grant(),
            operation_id=operation_id,
            wait_seconds=min(wait_s, ANSWER_WITHIN_S),
            progress_after=progress_after,
            user_context=user_context,
            takes_go_ahead=False,
        )
        return await self.backend.inspect(request)

    async def cancel(self, operation_id: UUID, user_context: str | None) -> Operation:
        request = bodies.CancelRequest(
            grant_id=await self._any_grant(), operation_id=operation_id, user_context=user_context
        )
        return await self.backend.cancel(request)

    async def _send(self, request: bodies.ExecuteRequest) -> Operation:
        """Once a request may have arrived, no later refusal can show that it did nothing."""
        try:
            async with asyncio.timeout(ANSWER_WITHIN_S):
                return await self._send_until_answered(request)
        except Refusal as refusal:
            if refusal.code != "unavailable":
                raise
            retry = f"to try again, give the broker_request_id {request.request_id}"
            raise Refusal(refusal.code, refusal.message, f"{refusal.hint}; {retry}") from None
        except TimeoutError:
            with suppress(BrokerError):
                return await self.inspect(request.request_id, 0, request.user_context)
            cause = "the host did not answer in time"
        except OutcomeUnknown as lost:
            cause = lost.message
        except Exception:
            log.exception("a call of %s failed", quoted(request.tool))
            cause = "the broker failed unexpectedly"
        raise OutcomeUnknown(
            "lost_reply",
            f"the operation {request.request_id} may or may not have taken effect: {cause}",
            f"call broker_inspect on it, or repeat the call with the broker_request_id {request.request_id};"
            " without that id it could run twice",
        )

    async def _send_until_answered(self, request: bodies.ExecuteRequest) -> Operation:
        give_up_at = None
        while True:
            try:
                return await self.backend.execute(request)
            except BrokerError as error:
                if give_up_at is None and not isinstance(error, OutcomeUnknown):
                    raise
                give_up_at = give_up_at or monotonic() + _RESTART_PATIENCE_S
                if monotonic() >= give_up_at or error.code not in (*_NO_ANSWER, "rate_limited"):
                    raise OutcomeUnknown("lost_reply", f"its reply was lost, and {error.message}") from None
            await asyncio.sleep(_RETRY_S)

    async def _grant(self) -> UUID:
        """Calls still go to a followed grant that has ended, so that the denial has a rule and a receipt."""
        if self._pinned:
            return self._pinned
        live = await self.backend.live_grants()
        if len(live) == 1:
            self._followed = UUID(live[0])
        if len(live) > 1 or self._followed is None:
            raise _not_one(live)
        return self._followed

    async def _any_grant(self) -> UUID:
        """Any grant of the client, live or not, serves to name its operations."""
        if known := self._pinned or self._followed:
            return known
        entries = (await self.backend.ledger(bodies.LedgerRequest(limit=1))).operations
        return UUID(entries[0].grant_id) if entries and entries[0].grant_id else await self._grant()

    async def _renewed(self, request: bodies.ExecuteRequest, operation: Operation) -> UUID | None:
        """The grant that replaced the request's own while the request was on its way."""
        if operation.status == "denied" and operation.error and "revoked" in operation.error.rules:
            with suppress(BrokerError):
                if (grant_id := await self._grant()) != request.grant_id:
                    return grant_id
        return None

    async def _first_grant(self, request: bodies.ExecuteRequest) -> UUID | None:
        """The grant is part of a request's identity, and one that is followed may since have been renewed."""
        if self._pinned is None:
            found = await self.backend.ledger(bodies.LedgerRequest(operation_id=request.request_id))
            for entry in found.operations:
                if entry.grant_id != str(request.grant_id):
                    return UUID(entry.grant_id)
        return None

    async def _discover(self, grant_id: UUID) -> list[bodies.ToolDescription]:
        tools: list[bodies.ToolDescription] = []
        cursor, attempts = None, 1
        while True:
            request = bodies.DiscoverRequest(grant_id=grant_id, domain=self.domain, cursor=cursor)
            try:
                page = await self.backend.discover(request)
            except Refusal:
                # A cursor is void when the tools change between two pages.
                if cursor is None or attempts == _LISTING_ATTEMPTS:
                    raise
                tools, cursor, attempts = [], None, attempts + 1
                continue
            tools += page.tools
            if (cursor := page.next_cursor) is None:
                return tools

    async def tool_id(self, name: str) -> str:
        """A tool that the list hides goes to the gate like any other, unless it is outside the domain."""
        tool_id = plain_id(name) or self._ids.get(name)
        if tool_id is None and (tool_id := (await self._granted()).get(name)) is None:
            raise self._unknown(name)
        if self.domain not in (None, tool_id.partition(".")[0]):
            message = f"{quoted(name)} is outside {quoted(self.domain)}, the only domain served here"
            raise Refusal("outside_domain", message, "use the tools that are listed")
        return tool_id

    async def _granted(self) -> dict[str, str]:
        request = bodies.ReadinessRequest(grant_id=await self._grant())
        (grant,) = (await self.backend.readiness(request)).grants
        self._ids = {name: tool_id for tool_id in grant.capabilities for name in names_of(tool_id)}
        return self._ids

    def _unknown(self, name: str) -> NoSuchTool:
        return NoSuchTool("unknown_tool", f"there is no tool {quoted(name)}", nearest(name, self._ids))


def _not_one(live: list[str]) -> Refusal:
    if not live:
        hint = "ask the owner to run `broker renew`, or `broker connect`; the new grant is taken up at once"
        return Refusal("no_live_grant", "this client has no live grant", hint)
    return Refusal(
        "several_grants",
        f"this client has {len(live)} live grants: {', '.join(live[:10])}",
        "ask the owner to name one, with `--grant ID` or `?grant=ID`, or to revoke the others",
    )
