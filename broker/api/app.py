"""The Litestar application of the API."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

from litestar import Litestar, Request, Response, asgi, get
from litestar.exceptions import HTTPException
from litestar.types import ASGIApp, Receive, Scope, Send

from broker.api import openapi
from broker.api.routes import ROUTES, Route
from broker.api.wire import bearer_token, error_reply, read_body, send_json
from broker.domain.decoding import convert, parse_json
from broker.domain.errors import Refusal, nearest, quoted
from broker.domain.operations import ErrorReply, Operation
from broker.domain.requests import Info
from broker.gate.gate import as_refusal
from broker.host.host import Host

_FEATURES = ["approvals", "artifacts", "conversation", "mcp-stdio", "simulation", "sub-grants", "upstreams"]


def _handler(host: Host, route: Route) -> ASGIApp:
    gate, bounds = host.gate, host.bounds

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            refusal = Refusal("method_not_allowed", f"{route.path} takes only POST")
            return await send_json(send, 405, error_reply(refusal), (b"allow", b"POST"))
        try:
            token = bearer_token(scope)
            with gate.throttle.request(gate.authenticate(token, route.role).id):
                body = await read_body(receive, bounds.request_bytes)
                actor = gate.authenticate(token, route.role)  # A body can outlast its credential.
                request = convert(parse_json(body, bounds.nesting_depth), route.request)
                reply = await route.answer(host, actor, request)
            status = reply.http_status if isinstance(reply, Operation) else 200
        except Exception as error:
            refusal = as_refusal(error)
            status, reply = refusal.http_status, error_reply(refusal)
        return await send_json(send, status, reply)

    return handle


def _no_route(request: Request[Any, Any, Any], error: HTTPException) -> Response[ErrorReply]:
    path = request.scope["path"]
    if error.status_code == 405:
        refusal = Refusal("method_not_allowed", f"{path} takes only GET")
        return Response(error_reply(refusal), status_code=405, headers={"allow": "GET"})
    hint = nearest(path, ["/v1/info", "/openapi.json", *(route.path for route in ROUTES)])
    return Response(
        error_reply(Refusal("not_found", f"there is no route {quoted(path)}", hint)), status_code=404
    )


class _Api(Litestar):
    """A call's exact path goes straight to its handler, which spares it Litestar's layers."""

    calls: Mapping[str, ASGIApp]

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        handle = self.calls.get(scope.get("path")) or super().__call__
        await handle(scope, receive, send)


def make_app(host: Host, mcp: ASGIApp | None = None) -> Litestar:
    release = version("broker")
    # Made when first asked for, by which time the Workbench has added its action.
    description = cache(lambda: openapi.document(host.actions.known.values()))
    features = [*_FEATURES, "http-mcp"] if mcp else _FEATURES
    calls = {route.path: _handler(host, route) for route in ROUTES} | ({"/mcp": mcp} if mcp else {})

    @get("/v1/info")
    async def info() -> Info:
        return Info(version=release, ready=host.fault is None, features=features)

    @get(["/openapi.json", "/v1/openapi.json", "/schema/openapi.json"])
    async def openapi_document() -> dict[str, Any]:
        return description()

    app = _Api(
        [info, openapi_document, *(asgi(path, copy_scope=False)(handle) for path, handle in calls.items())],
        exception_handlers={404: _no_route, 405: _no_route},
        openapi_config=None,
        logging_config=None,
    )
    app.calls = calls
    return app
