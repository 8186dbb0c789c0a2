"""`broker mcp`: a proxy from standard input and output to the running host."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from uuid import UUID

import anyio
import mcp_types as types
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.server import NotificationOptions
from mcp.shared.jsonrpc_dispatcher import cancelled_request_id_from_params
from mcp.shared.message import SessionMessage
from msgspec import json
from pydantic import ValidationError

from broker.connection import Endpoint
from broker.domain.errors import BrokerError, Refusal, invalid
from broker.failover import in_thread
from broker.mcp.agent import Agent
from broker.mcp.asking import Context
from broker.mcp.messages import error_message, parse_message
from broker.mcp.remote import RemoteBackend, carry_trace
from broker.mcp.server import make_server

_LINE_BYTES = 64 << 20
"""Only keeps the proxy's memory finite. The host applies its own, lower bound."""
_LAST_ANSWERS_S = 1.0


class Wire:
    """Lines of JSON-RPC. The SDK's own transport leaves a batch unanswered, and repairs bad UTF-8."""

    def __init__(self, source_fd: int, sink_fd: int) -> None:
        self._source = os.fdopen(source_fd, "rb", closefd=False)
        self._sink_fd = sink_fd
        self._writing = threading.Lock()
        self._unanswered: set[int | str | None] = set()

    async def read(self, incoming: ObjectSendStream[SessionMessage | Exception]) -> None:
        async with incoming:
            while line := await asyncio.wrap_future(in_thread(self._line)):
                try:
                    if not line.isspace():
                        await incoming.send(SessionMessage(self._message(line)))
                except Refusal as refusal:
                    await self._write(json.encode(error_message(refusal, line)))
            # A script that pipes in its requests closes the pipe before they are answered.
            with anyio.move_on_after(_LAST_ANSWERS_S):
                while self._unanswered:
                    await anyio.sleep(0.01)

    async def write(self, outgoing: ObjectReceiveStream[SessionMessage]) -> None:
        async for sent in outgoing:
            await self._write(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode())
            if isinstance(sent.message, types.JSONRPCResponse | types.JSONRPCError):
                self._unanswered.discard(sent.message.id)

    def _line(self) -> bytes:
        """One line, cut off past the limit."""
        line = rest = self._source.readline(_LINE_BYTES + 1)
        while len(rest) > _LINE_BYTES and not rest.endswith(b"\n"):
            rest = self._source.readline(_LINE_BYTES + 1)
        return line

    def _message(self, line: bytes) -> types.JSONRPCMessage:
        if len(line) > _LINE_BYTES:
            raise Refusal("too_large", f"the message is larger than {_LINE_BYTES} bytes", "send less")
        fields = parse_message(line)
        if fields.get("method") == "notifications/cancelled" and isinstance(fields.get("params"), dict):
            # A cancelled request is never answered.
            self._unanswered.discard(cancelled_request_id_from_params(fields["params"]))
        try:
            if "id" not in fields or "method" not in fields:
                return types.jsonrpc_message_adapter.validate_python(fields, by_name=False)
            request = types.JSONRPCRequest.model_validate(fields, by_name=False)
        except ValidationError:
            raise invalid("this is not a JSON-RPC 2.0 message") from None
        if request.method != "subscriptions/listen":
            self._unanswered.add(request.id)
        return request

    async def _write(self, line: bytes) -> None:
        await asyncio.wrap_future(in_thread(lambda: self._put(memoryview(line + b"\n"))))

    def _put(self, rest: memoryview) -> None:
        with self._writing:
            while rest:
                rest = rest[os.write(self._sink_fd, rest) :]


async def _converse(agent: Agent, wire: Wire, warn: Callable[[BrokerError], None]) -> None:
    async def announce_changes(context: Context, _: types.NotificationParams) -> None:
        """In the `initialize` revisions. Later ones ask for changes with `subscriptions/listen`."""

        async def tell() -> None:
            await context.session.send_tool_list_changed()
            if "prompts" in agent.wanted:
                await context.session.send_prompt_list_changed()
            if "resources" in agent.wanted:
                await context.session.send_resource_list_changed()

        await agent.watch(await agent.standing(), tell)

    async def check() -> None:
        if problem := (await agent.standing()).problem:
            warn(problem)

    server = make_server(lambda _: agent)
    server.middleware.append(carry_trace)
    server.add_notification_handler("notifications/initialized", types.NotificationParams, announce_changes)
    options = server.create_initialization_options(
        NotificationOptions(tools_changed=True, prompts_changed=True, resources_changed=True)
    )
    to_server, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_server = anyio.create_memory_object_stream[SessionMessage]()
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(check)
            group.start_soon(wire.read, to_server)
            group.start_soon(wire.write, from_server)
            await server.run(incoming, outgoing, options)
            group.cancel_scope.cancel()
    except* (ConnectionError, anyio.BrokenResourceError):
        pass  # The client is gone.


async def serve(
    endpoint: Endpoint,
    credential: Path,
    grant_id: UUID | None,
    domain: str | None,
    wire: Wire,
    warn: Callable[[BrokerError], None],
) -> None:
    """Until the client leaves or a signal comes. Operations that it started go on in the host."""
    backend = RemoteBackend(endpoint, credential)
    async with backend.present():
        conversation = asyncio.create_task(_converse(Agent(backend, grant_id, domain), wire, warn))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, conversation.cancel)
        with suppress(asyncio.CancelledError):
            await conversation
