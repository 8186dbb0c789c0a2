"""One request of an MCP client, whichever transport brought it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

import mcp_types as types
from mcp.server import ServerRequestContext
from mcp.shared.exceptions import MCPError

from broker.domain.errors import BrokerError, invalid
from broker.domain.operations import Operation
from broker.domain.tools import BUILTIN_DOMAINS
from broker.mcp import agent as sending
from broker.mcp import results
from broker.mcp.agent import Agent
from broker.mcp.listing import output_schema
from broker.mcp.waiting import PATIENT_WAIT_S, Notify, follow

Context = ServerRequestContext[Any, Any]
Json = dict[str, Any]

USER_CONTEXT_KEY = "broker/user_context"
USER_CONTEXT_HEADER = "broker-user-context"
TASKS = "io.modelcontextprotocol/tasks"


@dataclass(frozen=True)
class Asking:
    """Who sends a request, and what they can take in reply."""

    agent: Agent
    version: str
    meta: Mapping[str, Any]
    header: str | None = None
    """The user context, if it came beside the message."""
    notify: Notify | None = None
    """Set if the request wants progress, and its transport can carry it."""

    @classmethod
    def of(cls, agent: Agent, context: Context) -> "Asking":
        params = context.params or {}
        meta, request = params.get("_meta") or {}, context.request
        hears = request is None and "progressToken" in meta and "task" not in params
        header = request.headers.get(USER_CONTEXT_HEADER) if request else None
        return cls(
            agent, context.protocol_version, meta, header, context.session.report_progress if hears else None
        )

    @property
    def user_context(self) -> str | None:
        given = self.header or self.meta.get(USER_CONTEXT_KEY)
        if not isinstance(given, str | None):
            raise invalid(f"`{USER_CONTEXT_KEY}` must be a string", "give the front end's signed JWT")
        return given

    @property
    def takes_tasks(self) -> bool:
        match self.meta.get(types.CLIENT_CAPABILITIES_META_KEY):
            case {"extensions": dict(extensions)}:
                return TASKS in extensions
        return False

    @property
    def longest_wait_s(self) -> float:
        return PATIENT_WAIT_S if self.notify else sending.ANSWER_WITHIN_S

    async def follow(self, operation: Operation, until: float) -> Operation:
        return await follow(self.agent, operation, until, self.user_context, self.notify)

    async def run(
        self, tool_id: str, arguments: Json, identity: str | None = None, *, to_end: bool = False
    ) -> Operation:
        """Answers before clients give up, since until then they do not know the operation's id."""
        until, progress_after = monotonic() + sending.ANSWER_WITHIN_S, -1 if self.notify else None
        operation = await self.agent.call(tool_id, arguments, identity, self.user_context, progress_after)
        if to_end or (self.notify and (operation.progress or (operation.waiting and not self.takes_tasks))):
            with suppress(BrokerError):  # It must not pass for a refusal of the call.
                return await self.follow(operation, until)
        return operation

    async def outcome(self, operation: Operation) -> Json:
        schema = None
        if operation.result is not None and operation.tool.partition(".")[0] not in BUILTIN_DOMAINS:
            tool = await self.agent.described(operation.tool)
            schema = output_schema(tool) if tool else None
        return results.outcome(operation, self.version, schema, self.longest_wait_s)


def protocol_error(error: BrokerError, code: int = types.INVALID_PARAMS) -> MCPError:
    return MCPError(code, str(error), results.counted(error))
