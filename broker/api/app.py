"""The Litestar application of the API."""

from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from litestar import Litestar, Request, Response, asgi, get
from litestar.exceptions import HTTPException
from litestar.types import ASGIApp, Receive, Scope, Send
from msgspec import json

from broker.api import oauth, openapi
from broker.api.exchange import Endpoint, Exchange, Reply
from broker.api.routes import ROUTES, Route
from broker.api.shares import Shares
from broker.domain.decoding import convert, parse_json
from broker.domain.errors import Refusal, nearest, quoted
from broker.domain.operations import ErrorReply, Operation, Problem
from broker.domain.requests import Info, Ready
from broker.host.host import Host

_FEATURES = [
    "approvals",
    "artifacts",
    "conversation",
    "external-tools",
    "mcp-stdio",
    "simulation",
    "sub-grants",
    "upstreams",
]


def _error_reply(refusal: Refusal) -> ErrorReply:
    return ErrorReply(Problem.of(refusal))


def _refuse(refusal: Refusal, _body: bytes) -> Reply:
    return refusal.http_status, json.encode(_error_reply(refusal))


def _handler(host: Host, route: Route) -> Endpoint:
    limit_bytes = host.bounds.request_bytes + host.bounds.result_bytes * route.holds_result

    def parse(body: bytes) -> Any:
        return convert(parse_json(body, host.bounds.nesting_depth), route.request)

    async def answer(exchange: Exchange) -> Reply:
        if exchange.scope["method"] != "POST":
            raise Refusal("method_not_allowed", f"{route.path} takes only POST")
        who, request = await exchange.read(route.role, parse, limit_bytes)
        reply = await route.answer(host, who, host.gate.confined(who, request) if who.grant_id else request)
        return reply.http_status if isinstance(reply, Operation) else 200, json.encode(reply)

    return Endpoint(answer, _refuse)


def _no_route(host: Host, request: Request[Any, Any, Any], error: HTTPException) -> Response[ErrorReply]:
    path = request.scope["path"]
    method = "POST" if path.startswith("/oauth/") else "GET"
    if error.status_code == 405:
        refusal = Refusal("method_not_allowed", f"{path} takes only {method}")
    else:
        hint = nearest(path, ["/v1/info", "/v1/ready", "/openapi.json", *(route.path for route in ROUTES)])
        refusal = Refusal("not_found", f"there is no route {quoted(path)}", hint)
    host.refusals.count(request.scope, refusal)
    headers = {"allow": method} if error.status_code == 405 else {}
    return Response(_error_reply(refusal), status_code=error.status_code, headers=headers)


class _Api(Litestar):
    """A call's exact path goes straight to its handler, which spares it Litestar's layers."""

    calls: Mapping[str, ASGIApp]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        handle = self.calls.get(scope.get("path")) or super().__call__
        await handle(scope, receive, send)


def make_app(host: Host, mcp: Endpoint | None = None) -> Litestar:
    release = version("broker")
    # Made when first asked for, by which time the Workbench has added its action.
    description = cache(lambda: json.encode(openapi.document(host.actions.known.values())))
    features = [*_FEATURES, "http-mcp"] if mcp else _FEATURES
    shares = Shares(host.bounds)

    def served(endpoint: Endpoint) -> ASGIApp:
        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            await Exchange(host, shares, scope, receive, send).serve(endpoint)

        return handle

    calls = {route.path: served(_handler(host, route)) for route in ROUTES}
    if mcp and (host.config.offers or host.config.sign_in):
        mcp = mcp._replace(challenge=partial(oauth.challenge, host))
    calls |= {"/mcp": served(mcp)} if mcp else {}

    @get("/v1/info")
    async def info() -> Info:
        return Info(version=release, ready=host.is_ready(), features=features)

    @get("/v1/ready")
    async def ready() -> Response[Ready | ErrorReply]:
        if host.is_ready():
            return Response(Ready(ready=True))
        return Response(_error_reply(Refusal("unavailable", "this host takes no calls now")), status_code=503)

    @get(["/openapi.json", "/v1/openapi.json", "/schema/openapi.json"], media_type="application/json")
    async def openapi_document() -> bytes:
        return description()

    app = _Api(
        [
            info,
            ready,
            openapi_document,
            *(oauth.oauth_routes(host) if host.authorization.origins else ()),
            *(asgi(path, copy_scope=False)(handle) for path, handle in calls.items()),
        ],
        exception_handlers=dict.fromkeys((404, 405), partial(_no_route, host)),
        openapi_config=None,
        logging_config=None,
    )
    app.calls = calls
    return app
