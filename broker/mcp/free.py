"""The tools that every agent has, whatever its grant or domain, and that cost nothing."""

import inspect
from time import monotonic
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from broker.domain.errors import BrokerError
from broker.domain.requests import LedgerRequest
from broker.mcp import results
from broker.mcp.asking import Asking
from broker.mcp.listing import with_request_id
from broker.mcp.names import request_uuid

Json = dict[str, Any]

OperationId = Annotated[
    str, Meta(min_length=1, description="Or the broker_request_id that the call was given")
]
Limit = Annotated[int, Meta(ge=1, le=1000)]


class FreeTool(Struct, forbid_unknown_fields=True):
    """A subclass's fields are the tool's arguments, and its docstring is the description."""

    async def run(self, asking: Asking) -> Json:
        raise NotImplementedError


class Readiness(FreeTool):
    """Show whether the broker's host answers, which grant you hold, when it expires and what is left of its
    budget. Call it when tools are missing. Free of charge."""

    async def run(self, asking: Asking) -> Json:
        agent = asking.agent
        standing = await agent.standing()
        readiness = standing.readiness
        problem = standing.problem or ((await agent.tools())[1] if agent.domain else None)
        return results.answer(
            {
                "ready": problem is None,
                "problem": problem and results.problem(problem),
                "host": "running" if standing.host_answered else "unavailable",
                "client": readiness and {"client_id": readiness.client_id, "name": readiness.name},
                "present": bool(readiness and readiness.present),
                "grant": standing.grant,
                "domain": agent.domain,
            }
        )


class Inspect(FreeTool):
    """Read one of your operations, with its result once it has ended. Use it after a call that answered
    `running` or `pending_approval`. Free of charge."""

    operation_id: OperationId
    wait_seconds: Annotated[
        float, Meta(ge=0, description="Wait for it to end; cut to what `next_step` advises")
    ] = 0

    async def run(self, asking: Asking) -> Json:
        until = monotonic() + min(self.wait_seconds, asking.longest_wait_s)
        operation = await asking.agent.inspect(request_uuid(self.operation_id), 0, asking.user_context)
        return results.report(await asking.follow(operation, until), asking.version, asking.longest_wait_s)


class Cancel(FreeTool):
    """Stop one of your operations, or withdraw one that waits for a person. Free of charge."""

    operation_id: OperationId

    async def run(self, asking: Asking) -> Json:
        operation = await asking.agent.cancel(request_uuid(self.operation_id), asking.user_context)
        return results.report(operation, asking.version, asking.longest_wait_s, to_cancel=True)


class Ledger(FreeTool):
    """List your latest operations in every session, with their statuses and the rules that stopped any.
    Free of charge."""

    limit: Limit = 20

    async def run(self, asking: Asking) -> Json:
        request = LedgerRequest(limit=self.limit, user_context=asking.user_context)
        return results.answer(await asking.agent.backend.ledger(request))


class Approvals(FreeTool):
    """List your operations that wait for a person's approval or answer. Free of charge."""

    limit: Limit = 50

    async def run(self, asking: Asking) -> Json:
        request = LedgerRequest(limit=self.limit, waiting=True, user_context=asking.user_context)
        return results.answer(await asking.agent.backend.ledger(request))


FREE_TOOLS: dict[str, type[FreeTool]] = {
    "broker_readiness": Readiness,
    "broker_inspect": Inspect,
    "broker_cancel": Cancel,
    "broker_ledger": Ledger,
    "broker_approvals": Approvals,
}


def free_tools(problem: BrokerError | None) -> list[Json]:
    """The list is the one thing that every client shows its model, so it also says what is wrong."""
    entries = []
    for name, tool in FREE_TOOLS.items():
        schema = msgspec.json.schema(tool)["$defs"][tool.__name__]
        description = " ".join(inspect.cleandoc(schema.pop("description")).split())
        if problem and tool is Readiness:
            description += f" The broker was not ready when this was listed: {problem}."
        entries.append(
            {
                "name": name,
                "description": description,
                "inputSchema": with_request_id(schema),
                "annotations": {"readOnlyHint": tool is not Cancel, "openWorldHint": False},
            }
        )
    return entries
