"""OAuth's routes. They need no credential; the consent page is the Workbench's."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl

from litestar import Request, Response, get, post
from litestar.exceptions import HTTPException
from litestar.handlers import HTTPRouteHandler

from broker.domain.errors import Refusal, invalid
from broker.host.host import Host
from broker.people.applications import register
from broker.people.authorization import once_each

_RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
_BODY_BYTES = 16 << 10
_UNCACHED = {"cache-control": "no-store"}
_CODES = {"rate_limited": "temporarily_unavailable", "unavailable": "temporarily_unavailable"}

Asked = Request[Any, Any, Any]


def challenge(host: Host, scope: Any) -> bytes:
    """For a 401 at /mcp: where an MCP client learns how to sign in."""
    headers = dict(scope["headers"])
    origin = host.authorization.origin_named(headers.get(b"host", b"").decode("latin-1"))
    error = 'error="invalid_token", ' if b"authorization" in headers else ""
    return f'Bearer {error}resource_metadata="{origin}{_RESOURCE_METADATA}/mcp"'.encode()


def _form(body: bytes) -> dict[str, str]:
    return once_each(parse_qsl(body.decode("latin-1")))


def oauth_routes(host: Host) -> list[HTTPRouteHandler]:
    server = host.authorization

    def posted(
        path: str, status: int, answer: Callable[[Asked, bytes], Awaitable[object]]
    ) -> HTTPRouteHandler:
        async def handle(request: Asked) -> Response[Any]:
            try:
                try:
                    async with asyncio.timeout(host.bounds.stall_s):
                        body = await request.body()
                except (HTTPException, TimeoutError):
                    raise invalid(f"the body is late, or larger than {_BODY_BYTES:,} bytes") from None
                return Response(await answer(request, body), status_code=status, headers=_UNCACHED)
            except Refusal as refusal:
                host.refusals.count(request.scope, refusal, None)
                said = re.sub(r'[^ -~]|["\\]', "?", str(refusal))  # All that RFC 6749 allows.
                error = {"error": _CODES.get(refusal.code, refusal.code), "error_description": said}
                return Response(error, status_code=refusal.http_status, headers=_UNCACHED)

        return post(path, request_max_body_size=_BODY_BYTES)(handle)

    async def registration(request: Asked, body: bytes) -> object:
        host.attempts.count("registrations", request.client and request.client.host)
        return register(body)

    async def revocation(_: Asked, body: bytes) -> object:
        await server.revoke(_form(body))
        return {}

    @get("/.well-known/oauth-authorization-server")
    async def server_metadata() -> dict[str, object]:
        return server.metadata()

    @get([_RESOURCE_METADATA, f"{_RESOURCE_METADATA}/mcp"])
    async def resource_metadata(request: Asked) -> dict[str, object]:
        return {
            "resource": f"{server.origin_named(request.headers.get('host', ''))}/mcp",
            "resource_name": "broker",
            "authorization_servers": server.origins[:1],
            "bearer_methods_supported": ["header"],
        }

    return [
        server_metadata,
        posted("/oauth/register", 201, registration),
        posted("/oauth/token", 200, lambda _, body: server.token(_form(body))),
        posted("/oauth/revoke", 200, revocation),
        *([resource_metadata] if server.serves_mcp else []),
    ]
