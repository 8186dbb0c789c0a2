"""One span for each request to the API or to /mcp.

A span is written when its request has been answered, and is never the current one. Concurrent calls share
a commit, and the tasks that it starts would all inherit the first caller's trace.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPMethod
from time import perf_counter_ns, time_ns
from typing import Any

import msgspec
from litestar import Litestar
from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from broker.domain.errors import Refusal
from broker.domain.operations import Operation
from broker.domain.receipts import Receipt
from broker.domain.requests import ExecuteRequest
from broker.host.host import Host
from broker.ops.metrics import Metrics

Answering = Callable[..., Awaitable[Operation]]

_W3C = TraceContextTextMapPropagator()
_METHODS = frozenset(HTTPMethod.__members__)


_MCP_METHOD = re.compile(
    r"initialize|ping|server/discover|subscriptions/listen|notifications/(initialized|cancelled)|completion/complete"
    r"|tools/(list|call)|prompts/(list|get)|resources/(list|read|templates/list)|tasks/(get|result|cancel|update)"
)
_REVISION = re.compile(r"20\d\d-\d\d-\d\d")


class _Meta(msgspec.Struct):
    traceparent: str | None = None


class _Params(msgspec.Struct):
    meta: _Meta = msgspec.field(name="_meta", default_factory=_Meta)


class _McpMessage(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None
    params: _Params = msgspec.field(default_factory=_Params)


@dataclass
class _Exchange:
    """What is known of one request so far."""

    status: int = 500
    attributes: dict[str, Any] = field(default_factory=dict)
    mcp_body: bytearray = field(default_factory=bytearray)


_exchange: ContextVar[_Exchange | None] = ContextVar("exchange", default=None)


class Tracing:
    """ASGI middleware. It also wraps the gate's methods, so that an untraced host pays for no hook."""

    def __init__(self, host: Host, app: Litestar, tracer: Tracer, metrics: Metrics) -> None:
        self._app, self._tracer, self._metrics = app, tracer, metrics
        self._routes = frozenset(route.path for route in app.routes)
        self._deciding: dict[tuple[str | None, str | None], _Exchange] = {}
        host.recorder.listeners.append(self._note_decision)
        for name in ("execute", "inspect", "cancel"):
            setattr(host.gate, name, self._noting(getattr(host.gate, name)))
        host.actions.perform = self._noting(host.actions.perform)  # type: ignore[method-assign,assignment]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        exchange, path, started_ns, start = _Exchange(), scope["path"], time_ns(), perf_counter_ns()

        async def sending(message: Any) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
            await send(message)

        async def receiving() -> Any:
            message = await receive()
            exchange.mcp_body += message.get("body", b"")
            return message

        token = _exchange.set(exchange)
        try:
            await self._app(scope, receiving if path == "/mcp" else receive, sending)
        finally:
            _exchange.reset(token)
            self._write(scope, path, exchange, started_ns, perf_counter_ns() - start)

    def _write(self, scope: Any, path: str, exchange: _Exchange, started_ns: int, duration_ns: int) -> None:
        # A method or a path that we do not know is the caller's text.
        method = scope["method"] if scope["method"] in _METHODS else "_OTHER"
        http = {
            "http.request.method": method,
            "http.response.status_code": exchange.status,
            "url.scheme": "https",
        }
        name = "HTTP" if method == "_OTHER" else method
        if path in self._routes:
            http["http.route"], name = path, f"{name} {path}"
        self._metrics.answered(duration_ns / 1e9, http)
        message = _McpMessage()
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            message = (
                msgspec.json.decode(exchange.mcp_body, type=_McpMessage) if exchange.mcp_body else message
            )
        attributes = (
            http
            | exchange.attributes
            | _mcp_attributes(scope, message, exchange.attributes.get("broker.tool"))
        )
        span = self._tracer.start_span(
            name, _caller(scope, message), SpanKind.SERVER, attributes, start_time=started_ns
        )
        # A denial or a caller's mistake is the broker at work, and no error of its own.
        if exchange.status >= 500 or attributes.get("broker.status") == "unknown":
            span.set_status(StatusCode.ERROR)
        span.end(started_ns + duration_ns)

    def _noting(self, answer: Answering) -> Answering:
        async def noted(caller: Any, request: Any, *others: Any, **named: Any) -> Operation:
            if (exchange := _exchange.get()) is None:
                return await answer(caller, request, *others, **named)
            attributes, key = exchange.attributes, None
            if isinstance(caller, str):
                attributes |= {"broker.client.id": caller, "broker.grant.id": str(request.grant_id)}
            if isinstance(request, ExecuteRequest):
                key = caller, str(request.request_id)
                self._deciding.setdefault(key, exchange)
            try:
                operation = await answer(caller, request, *others, **named)
            except Refusal as refusal:
                attributes["broker.error.code"] = refusal.code
                raise
            finally:
                if key and self._deciding.get(key) is exchange:
                    del self._deciding[key]
            _note_operation(attributes, operation)
            return operation

        return noted

    def _note_decision(self, receipt: Receipt) -> None:
        """From the receipt, so that a replay, which decides nothing, shows no decision."""
        if receipt.decision and (exchange := self._deciding.get((receipt.client_id, receipt.operation_id))):
            exchange.attributes["broker.decision"] = receipt.decision
            if receipt.policy_digest:
                exchange.attributes["broker.policy.digest"] = receipt.policy_digest


def _note_operation(attributes: dict[str, Any], operation: Operation) -> None:
    attributes["broker.operation.id"] = operation.operation_id
    attributes["broker.tool"] = operation.tool
    attributes["broker.status"] = operation.status
    attributes["broker.receipt.seq"] = operation.receipt.seq
    cause = operation.error or operation.waiting
    attributes["broker.rules"] = cause.rules if cause else ()
    if operation.error:
        attributes["broker.error.code"] = operation.error.code


def _headers(scope: Any, wanted: bytes) -> list[str]:
    return [value.decode("latin-1") for name, value in scope["headers"] if name == wanted]


def _mcp_attributes(scope: Any, message: _McpMessage, tool: str | None) -> dict[str, str]:
    """OpenTelemetry's conventions for MCP, less what is the caller's own text. The proxy sends headers."""
    if not (method := message.method or "".join(_headers(scope, b"mcp-method"))):
        return {}
    attributes = {"mcp.method.name": method if _MCP_METHOD.fullmatch(method) else "_OTHER"}
    if _REVISION.fullmatch(revision := "".join(_headers(scope, b"mcp-protocol-version"))):
        attributes["mcp.protocol.version"] = revision
    if isinstance(message.id, int):
        attributes["jsonrpc.request.id"] = str(message.id)
    if tool and method == "tools/call":
        attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    return attributes


def _caller(scope: Any, message: _McpMessage) -> Context:
    """MCP's `_meta` comes before the header. `tracestate` and `baggage` are free text, and are left out."""
    found = [own] if (own := message.params.meta.traceparent) is not None else _headers(scope, b"traceparent")
    return _W3C.extract({"traceparent": found[0]} if len(found) == 1 else {}, Context())
