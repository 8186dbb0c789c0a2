"""JSON-RPC over a child's pipes, as a dispatcher for the SDK's session.

The SDK's own stdio client keeps a line of any length, several times over, and leaves its child running if
the host is killed.
"""

import asyncio
import logging
import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskStatus
from mcp.client.stdio import get_default_environment
from mcp.shared.dispatcher import CallOptions, OnNotify, OnNotifyIntercept, OnRequest, coerce_request_id
from mcp.shared.exceptions import MCPError, RequestTimeoutError
from mcp_types import METHOD_NOT_FOUND, REQUEST_TIMEOUT, ErrorData

from broker.domain.errors import quoted
from broker.upstream.address import Address
from broker.upstream.faults import NotSent, Oversized, Unanswered
from broker.upstream.process import Process

log = logging.getLogger("broker.upstream")

_EDGE_BYTES = 256
_LOG_LINE_BYTES = 64 << 10
# A message's own id stands before or after its body. Anchoring tells it from any `id` within the body.
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID_FIRST = re.compile(rb'\s*\{\s*(?:%s\s*,\s*)?"id"\s*:\s*(\d+)\s*,(?!\s*"method")' % _VERSION)
_ID_LAST = re.compile(rb'[,\s]"id"\s*:\s*(\d+)\s*(?:,\s*%s\s*)?\}\s*$' % _VERSION)


class _Message(msgspec.Struct):
    jsonrpc: str | None = None
    id: int | str | None = None
    method: str | None = None
    params: dict[str, Any] | None = None
    result: Any = None
    error: Any = None


_decode = msgspec.json.Decoder(_Message).decode


class Lines(asyncio.Protocol):
    """Splits a stream into lines. Of a line past `limit`, only its two ends are kept."""

    def __init__(
        self, limit: int, on_line: Callable[[bytes], None], on_overlong: Callable[[bytes, bytes], None]
    ) -> None:
        self._limit, self._on_line, self._on_overlong = limit, on_line, on_overlong
        self._held = bytearray()
        self._start: bytes | None = None
        self.ended = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        *whole, rest = data.split(b"\n")
        for piece in whole:
            if self._held or len(piece) > self._limit:
                self._hold(piece)
                self._flush()
            else:
                self._on_line(piece)
        self._hold(rest)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._held:
            self._flush()
        self.ended.set()

    def _hold(self, piece: bytes) -> None:
        self._held += piece
        if self._start is None and len(self._held) > self._limit:
            self._start = bytes(self._held[:_EDGE_BYTES])
        if self._start is not None:
            self._held = self._held[-_EDGE_BYTES:]

    def _flush(self) -> None:
        line, start = bytes(self._held), self._start
        self._held, self._start = bytearray(), None
        if start is None:
            self._on_line(line)
        else:
            self._on_overlong(start, line)


class Pipes:
    def __init__(self, name: str, address: Address, limit: int, notified: Callable[[str], None]) -> None:
        self._name, self._scrubber, self._notified = name, address.scrubber, notified
        self._ids = count(1)
        self._pending: dict[int | str, asyncio.Future[dict[str, Any]]] = {}
        self._intercept: OnNotifyIntercept | None = None
        self.input: asyncio.WriteTransport
        self.output = Lines(limit, self._receive, self._drop)
        self.errors = Lines(_LOG_LINE_BYTES, self._log, lambda *_: None)
        self.last_words: deque[str] = deque(maxlen=3)

    async def run(
        self,
        on_request: OnRequest,
        on_notify: OnNotify,
        on_notify_intercept: OnNotifyIntercept | None = None,
        *,
        task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        self._intercept = on_notify_intercept
        task_status.started()
        try:
            await self.output.ended.wait()
        finally:
            self.output.ended.set()
            for request_id in list(self._pending):
                self._settle(request_id, Unanswered("the server ended before it answered"))

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        if self.output.ended.is_set() or self.input.is_closing():
            raise NotSent("the server has ended")
        opts = opts or {}
        request_id = opts.get("request_id") or next(self._ids)
        answer: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self._pending[request_id] = answer
        try:
            self._send({"id": request_id, "method": method, "params": params or {}})
            return await asyncio.wait_for(answer, opts.get("timeout"))
        except TimeoutError:
            raise RequestTimeoutError(REQUEST_TIMEOUT, f"no answer to `{method}`") from None
        finally:
            del self._pending[request_id]
            if answer.cancelled() and opts.get("cancel_on_abandon", True):
                self._send({"method": "notifications/cancelled", "params": {"requestId": request_id}})

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> None:
        self._send({"method": method, "params": params or {}})

    def _send(self, message: dict[str, Any]) -> None:
        if not self.input.is_closing():
            self.input.write(msgspec.json.encode({"jsonrpc": "2.0", **message}) + b"\n")

    def _receive(self, line: bytes) -> None:
        try:
            message = _decode(line)
        except (ValueError, RecursionError):
            if found := _ID_FIRST.match(line) or _ID_LAST.search(line[-_EDGE_BYTES:]):
                self._settle(int(found[1]), Unanswered("the server's answer is not valid JSON"))
            else:
                self._log(line)
            return
        if message.jsonrpc is None:
            self._log(line)
        elif message.method is None:
            if message.id is not None:
                self._settle(coerce_request_id(message.id), _outcome(message))
        elif message.id is None:
            self._notified(message.method)
            if self._intercept:
                self._intercept(message.method, message.params)
        elif message.method == "ping":
            self._send({"id": message.id, "result": {}})
        else:
            refusal = {"code": METHOD_NOT_FOUND, "message": "the broker takes no requests from a server"}
            self._send({"id": message.id, "error": refusal})

    def _drop(self, start: bytes, end: bytes) -> None:
        if found := _ID_FIRST.match(start) or _ID_LAST.search(end):
            self._settle(int(found[1]), Oversized("its answer is larger than `bounds.result_bytes`"))

    def _settle(self, request_id: int | str, outcome: dict[str, Any] | Exception) -> None:
        if (answer := self._pending.get(request_id)) and not answer.done():
            if isinstance(outcome, Exception):
                answer.set_exception(outcome)
            else:
                answer.set_result(outcome)

    def _log(self, line: bytes) -> None:
        if len(line) > _LOG_LINE_BYTES:
            return
        if text := self._scrubber.text(line.decode(errors="replace")).strip():
            self.last_words.append(quoted(text, 300))
            log.debug("%s: %s", self._name, quoted(text, 2000))


def _outcome(message: _Message) -> dict[str, Any] | Exception:
    if message.error is None and isinstance(message.result, dict):
        return message.result
    with suppress(ValueError):
        return MCPError.from_error_data(ErrorData.model_validate(message.error))
    return Unanswered("the server's answer is neither a result nor an error")


@asynccontextmanager
async def open_pipes(address: Address, pipes: Pipes) -> AsyncIterator[Process]:
    loop = asyncio.get_running_loop()
    process = Process(address, get_default_environment())
    readers = []
    try:
        pipes.input, _ = await loop.connect_write_pipe(asyncio.Protocol, process.server.stdin)
        try:
            readers.append((await loop.connect_read_pipe(lambda: pipes.output, process.server.stdout))[0])
            readers.append((await loop.connect_read_pipe(lambda: pipes.errors, process.server.stderr))[0])
            yield process
        finally:
            if not pipes.input.is_closing():
                pipes.input.abort()
    finally:
        try:
            await process.stop()
        finally:
            for reader in readers:
                reader.close()
