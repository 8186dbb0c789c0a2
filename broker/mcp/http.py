"""Streamable HTTP at /mcp. It has no sessions, so every request is judged by its own credential."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import Any
from urllib.parse import parse_qsl
from uuid import UUID

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import x_mcp_header_map
from msgspec import Struct, json
from pydantic import ValidationError

from broker.api.exchange import Endpoint, Exchange, Reply
from broker.domain.actors import Actor
from broker.domain.decoding import convert
from broker.domain.errors import BrokerError, Refusal, invalid, quoted
from broker.domain.requests import Short
from broker.host.exposure import origins
from broker.host.host import Host
from broker.mcp.agent import Agent
from broker.mcp.asking import Context
from broker.mcp.local import LocalBackend
from broker.mcp.messages import error_message, parse_message
from broker.mcp.names import names_of
from broker.mcp.plain import plain_call
from broker.mcp.server import make_server

_AGENT = "broker.agent"
_EXCHANGE = "broker.exchange"
_REMEMBERED_AGENTS = 1024
_REFUSED_BY_THE_SDK = invalid("it breaks the protocol")
_STATUS = {"wrong_host": 421, "wrong_origin": 403}


class _Query(Struct, forbid_unknown_fields=True):
    grant: UUID | None = None
    domain: Short | None = None


class McpEndpoint:
    def __init__(self, host: Host, port: int) -> None:
        self._gate = host.gate
        self._authorities = _authorities(host, port)
        self._origins = {b"https://" + authority for authority in self._authorities}
        self._backend = lru_cache(_REMEMBERED_AGENTS)(partial(LocalBackend, host.gate))
        self._agent = lru_cache(_REMEMBERED_AGENTS)(self._new_agent)
        self._mirroring: tuple[str, dict[str, dict[str, Any]]] = ("", {})
        server = make_server(_agent_of)
        server.middleware.insert(0, _metered)
        server.get_tool_input_schema = self._mirroring_schema
        self._server_info = server.server_info_stamp
        # With event streams, a client that disconnects would cancel its request.
        self.manager = StreamableHTTPSessionManager(
            server, stateless=True, json_response=True, max_request_body_size=host.bounds.request_bytes
        )

    async def answer(self, exchange: Exchange) -> Reply | None:
        scope, depth = exchange.scope, self._gate.bounds.nesting_depth
        self._check_addresses(scope)
        client, message = await exchange.read(
            "client", lambda body: parse_message(body, depth) if scope["method"] == "POST" else {}
        )
        agent = self._agent(client, scope["query_string"])
        await self._backend(client).keep_presence()
        if call := plain_call(scope["headers"], message, self._mirroring_schema):
            return await call.answer(agent, self._server_info, exchange.send)
        del message  # The SDK parses it again.
        receive = _replaying(exchange.body.removeprefix(b"\xef\xbb\xbf"), exchange.receive)
        await self.manager.handle_request(
            scope | {_AGENT: agent, _EXCHANGE: exchange}, receive, partial(_send_counting, exchange)
        )
        return None

    def _check_addresses(self, scope: Any) -> None:
        """Keeps out web pages, and names that were pointed at this machine."""
        hosts = [value.lower() for name, value in scope["headers"] if name == b"host"]
        if len(hosts) != 1 or hosts[0] not in self._authorities:
            hint = "use the URL in host.json, or `host.url` of broker.toml"
            raise Refusal("wrong_host", "the Host header does not name this host", hint)
        if any(name == b"origin" and value.lower() not in self._origins for name, value in scope["headers"]):
            raise Refusal("wrong_origin", "requests from another origin are refused")

    def _new_agent(self, client: Actor, query: bytes) -> Agent:
        fields: dict[str, str] = {}
        for name, value in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
            if fields.setdefault(name, value) != value:
                raise invalid(f"the URL gives {quoted(name)} twice", "give it once")
        chosen = convert(fields, _Query, "query")
        return Agent(self._backend(client), chosen.grant, chosen.domain)

    def _mirroring_schema(self, name: str) -> dict[str, Any] | None:
        """The schema of a tool that mirrors arguments in headers, for the SDK to check that the two agree."""
        if self._mirroring[0] != self._gate.registry.digest:
            specs = [tool.spec for tool in self._gate.registry.tools.values()]
            schemas = {
                name: s.input_schema
                for s in specs
                if x_mcp_header_map(s.input_schema)
                for name in names_of(s.id)
            }
            self._mirroring = self._gate.registry.digest, schemas
        return self._mirroring[1].get(name)


def _refuse(refusal: Refusal, body: bytes) -> Reply:
    return _STATUS.get(refusal.code, refusal.http_status), json.encode(error_message(refusal, body))


async def _metered(ctx: Context, call_next: Any) -> Any:
    """The SDK may run a handler in a task of its own."""
    assert ctx.request is not None
    exchange = ctx.request.scope[_EXCHANGE]
    try:
        return await exchange.metered(call_next(ctx))
    except (MCPError, ValidationError) as error:
        if not isinstance(error.__context__, BrokerError):
            exchange.refused(_REFUSED_BY_THE_SDK)
        raise


async def _send_counting(exchange: Exchange, message: Any) -> None:
    """A 405 is how a client learns that there is no stream to listen to."""
    if message.get("status", 200) not in (200, 202, 405):
        exchange.refused(_REFUSED_BY_THE_SDK)
    await exchange.send(message)


def _agent_of(context: Context) -> Agent:
    assert context.request is not None
    agent: Agent = context.request.scope[_AGENT]
    return agent


def _authorities(host: Host, port: int) -> set[bytes]:
    names = [origin.removeprefix("https://") for origin in origins(host.config.host, port)]
    return {name.encode() for name in [*names, *(f"{name}:443" for name in names)]}


def _replaying(body: bytes, receive: Any) -> Any:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Any:
        return unread.pop() if unread else await receive()

    return replay


@asynccontextmanager
async def mcp_endpoint(host: Host, port: int) -> AsyncIterator[Endpoint]:
    endpoint = McpEndpoint(host, port)
    async with endpoint.manager.run():
        yield Endpoint(endpoint.answer, _refuse, "mcp")
