"""JSON-RPC over a child's pipes, as a dispatcher for the SDK's session.

The SDK's own stdio client keeps a line of any length, several times over, and leaves its child running if
the host is killed.
"""

import asyncio
import logging
import re
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskStatus
from mcp.client.stdio import get_default_environment
from mcp.shared.dispatcher import CallOptions, OnNotify, OnNotifyIntercept, OnRequest, coerce_request_id
from mcp.shared.exceptions import MCPError, RequestTimeoutError
from mcp_types import INVALID_PARAMS, METHOD_NOT_FOUND, REQUEST_TIMEOUT, ErrorData

from broker.domain.bounds import BULK_BYTES
from broker.domain.errors import quoted
from broker.upstream import bulk
from broker.upstream.address import Address
from broker.upstream.faults import NotSent, Oversized, Unanswered
from broker.upstream.pacing import Pace
from broker.upstream.process import Process
from broker.upstream.surrogates import mended

log = logging.getLogger("broker.upstream")

_EDGE_BYTES = 256
_LOG_LINE_BYTES = 64 << 10
_READ_BYTES = 16 << 10
_MOST_FORMS = 32
_UNREAD_BYTES = 1 << 20
"""A server that leaves this much of its input unread gets no answers to its requests."""
# A message's own id stands before or after its body. Anchoring tells it from any `id` within the body.
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID_FIRST = re.compile(rb'\s*\{\s*(?:%s\s*,\s*)?"id"\s*:\s*(\d+)\s*,(?!\s*"method")' % _VERSION)
_ID_LAST = re.compile(rb'[,\s]"id"\s*:\s*(\d+)\s*(?:,\s*%s\s*)?\}\s*$' % _VERSION)


class _Message(msgspec.Struct):
    jsonrpc: str | None = None
    id: int | str | None = None
    method: str | None = None
    params: msgspec.Raw = msgspec.Raw(b"null")
    result: msgspec.Raw = msgspec.Raw()
    error: Any = None


_decode = msgspec.json.Decoder(_Message).decode
_decode_params = msgspec.json.Decoder(dict[str, Any] | None).decode


class Lines:
    """Splits a stream into lines. Of a line past `limit`, only its two ends are kept."""

    def __init__(
        self, limit: int, on_line: Callable[[bytes], None], on_overlong: Callable[[bytes, bytes], None]
    ) -> None:
        self._limit, self._on_line, self._on_overlong = limit, on_line, on_overlong
        self._held = bytearray()
        self._start: bytes | None = None
        self.ended = asyncio.Event()

    async def read(self, stream: asyncio.StreamReader, pace: Pace) -> None:
        try:
            while data := await stream.read(_READ_BYTES):
                async for piece in pace.through(data.splitlines(keepends=True)):
                    self.data_received(piece)
            if self._held:
                self._flush()
        finally:
            self.ended.set()

    def data_received(self, data: bytes) -> None:
        *whole, rest = data.split(b"\n")
        for piece in whole:
            if self._held or len(piece) > self._limit:
                self._hold(piece)
                self._flush()
            else:
                self._on_line(piece)
        self._hold(rest)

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
    def __init__(self, name: str, address: Address, limit: int, changed: Callable[[], None]) -> None:
        self._name, self._scrubber, self._changed = name, address.scrubber, changed
        self._ids = count(1)
        self._pending: dict[int | str, asyncio.Future[dict[str, Any]]] = {}
        self._progress: dict[object, Callable[..., Any]] = {}
        self._forms: dict[object, asyncio.Task[None]] = {}
        """The server's requests that wait for a person."""
        self._on_request: OnRequest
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
        self._on_request, self._intercept = on_request, on_notify_intercept
        task_status.started()
        try:
            await self.output.ended.wait()
            self._changed()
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
        if on_progress := opts.get("on_progress"):
            self._progress[request_id] = on_progress
            params = {
                **(params or {}),
                "_meta": {**(params or {}).get("_meta", {}), "progressToken": request_id},
            }
        try:
            self._send({"id": request_id, "method": method, "params": params or {}})
            async with asyncio.timeout(opts.get("timeout")):
                return await answer
        except TimeoutError:
            raise RequestTimeoutError(REQUEST_TIMEOUT, f"no answer to `{method}`") from None
        finally:
            del self._pending[request_id]
            self._progress.pop(request_id, None)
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
            self._handle(_decode(mended(line)), line)
        except (ValueError, RecursionError):
            if found := _ID_FIRST.match(line) or _ID_LAST.search(line[-_EDGE_BYTES:]):
                self._settle(int(found[1]), Unanswered("the server's answer is not valid JSON"))
            else:
                self._log(line)

    def _handle(self, message: _Message, line: bytes) -> None:
        if message.jsonrpc is None:
            self._log(line)
        elif message.method is None:
            if message.id is not None:
                self._settle(coerce_request_id(message.id), _outcome(message))
        elif message.id is None:
            if message.method in ("notifications/tools/list_changed", "notifications/prompts/list_changed"):
                self._changed()
            if self._intercept and len(line) <= BULK_BYTES:
                self._notified(message.method, params := _decode_params(message.params))
                self._intercept(message.method, params)
        elif self.input.get_write_buffer_size() > _UNREAD_BYTES:
            return
        elif message.method == "ping":
            self._send({"id": message.id, "result": {}})
        elif (
            message.method == "elicitation/create"
            and len(self._forms) < _MOST_FORMS
            and len(line) <= BULK_BYTES
        ):
            if message.id not in self._forms:
                self._forms[message.id] = task = asyncio.create_task(self._elicit(message))
                task.add_done_callback(lambda _: self._forms.pop(message.id))
        else:
            refusal = {"code": METHOD_NOT_FOUND, "message": "the broker does not take this request"}
            self._send({"id": message.id, "error": refusal})

    def _notified(self, method: str, params: dict[str, Any] | None) -> None:
        match method, params:
            case "notifications/progress", {
                "progressToken": int(token),
                "progress": int(done) | float(done),
                **rest,
            }:
                if (report := self._progress.get(token)) and isinstance(rest.get("total", 0), int | float):
                    asyncio.ensure_future(report(done, rest.get("total"), None))  # noqa: RUF006 (It never waits.)
            case "notifications/cancelled", {"requestId": int(form) | str(form)} if form in self._forms:
                self._forms[form].cancel()

    async def _elicit(self, request: _Message) -> None:
        context: Any = SimpleNamespace(request_id=request.id)
        try:
            reply = {
                "result": await self._on_request(
                    context, "elicitation/create", _decode_params(request.params)
                )
            }
        except (MCPError, ValueError):
            reply = {"error": {"code": INVALID_PARAMS, "message": "the broker cannot show this form"}}
        self._send({"id": request.id, **reply})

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
    if message.error is None and bytes(memoryview(message.result)[:1]) == b"{":
        return bulk.set_aside(message.result)
    with suppress(ValueError):
        return MCPError.from_error_data(ErrorData.model_validate(message.error))
    return Unanswered("the server's answer is neither a result nor an error")


@asynccontextmanager
async def open_pipes(address: Address, pipes: Pipes, pace: Pace) -> AsyncIterator[Process]:
    loop = asyncio.get_running_loop()
    process = Process(address, get_default_environment())
    async with AsyncExitStack() as stack:
        # The readers go last, since a server cannot end while it waits to write.
        readers = stack.enter_context(ExitStack())
        stack.push_async_callback(process.stop)
        pipes.input, _ = await loop.connect_write_pipe(asyncio.Protocol, process.server.stdin)
        stack.callback(lambda: None if pipes.input.is_closing() else pipes.input.abort())
        for lines, pipe in (pipes.output, process.server.stdout), (pipes.errors, process.server.stderr):
            stream = asyncio.StreamReader()
            transport, _ = await loop.connect_read_pipe(partial(asyncio.StreamReaderProtocol, stream), pipe)
            readers.callback(transport.close)
            readers.callback(asyncio.create_task(lines.read(stream, pace)).cancel)
        yield process
