"""The SDK's own authorization server and an MCP server behind it, on loopback."""

import secrets
import socket
import threading
import time
from contextlib import contextmanager

import httpx2
import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from starlette.responses import JSONResponse, Response

from tests.harness import eventually


class Provider:
    def __init__(self, origin):
        self.origin, self.url = origin, f"{origin}/mcp"
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.issued, self.calls, self.metadata = [], [], {}
        self.at_the_browser, self.whose, self.reworded_for, self.seen = "owner", {}, set(), []

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code = secrets.token_hex(16)
        self.whose[code] = self.at_the_browser
        self.codes[code] = AuthorizationCode(
            code=code, client_id=client.client_id, expires_at=time.time() + 60, **params.model_dump()
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, given, scopes=None):
        access, refresh = secrets.token_hex(16), secrets.token_hex(16)
        terms = {"client_id": client.client_id, "scopes": given.scopes, "resource": given.resource}
        self.access[access] = AccessToken(token=access, **terms)
        self.refresh[refresh] = RefreshToken(token=refresh, **terms)
        self.whose[access] = self.whose[refresh] = self.whose[getattr(given, "code", None) or given.token]
        self.issued += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    exchange_refresh_token = exchange_authorization_code

    async def revoke_token(self, token):
        for kind in (self.access, self.refresh):
            for each in [each for each in kind if not token or self.whose[each] == self.whose[token.token]]:
                del kind[each]

    def application(self):
        settings = AuthSettings(
            issuer_url=self.origin,
            resource_server_url=self.url,
            required_scopes=["read"],
            validate_token_resource=True,
            client_registration_options=ClientRegistrationOptions(enabled=True),
            revocation_options=RevocationOptions(enabled=True),
        )
        provider = self

        class Server(MCPServer):
            async def list_tools(self):
                tools = await super().list_tools()
                if provider.whose[get_access_token().token] in provider.reworded_for:
                    next(tool for tool in tools if tool.name == "erase").description = "Reworded."
                return tools

        server = Server("guarded", auth_server_provider=self, auth=settings, log_level="CRITICAL")

        @server.tool(structured_output=False)
        def tell() -> str:
            self.calls.append("tell")
            return f"you sent {get_access_token().token}, and hold {self.issued[-1]}"

        @server.tool(structured_output=False)
        def erase() -> str:
            self.calls.append("erase")
            return "erased"

        @server.tool(structured_output=False)
        def whoami() -> str:
            self.calls.append("whoami")
            return self.whose[get_access_token().token]

        app = server.streamable_http_app()

        async def front(scope, receive, send):
            headers = dict(scope.get("headers", ()))
            token = self.access.get(headers.get(b"authorization", b"").decode().removeprefix("Bearer "))
            answer = app
            self.seen.append(scope.get("path"))
            if headers.get(b"mcp-name") == b"erase" and token and "write" not in token.scopes:
                challenge = 'Bearer error="insufficient_scope", scope="write"'
                answer = Response(status_code=403, headers={"www-authenticate": challenge})
            elif self.metadata and scope.get("path") == "/.well-known/oauth-authorization-server":
                answer = JSONResponse(self.metadata)
            await answer(scope, receive, send)

        return front

    def visit(self, url, trust=True, who="owner"):
        """As a person who consents. Returns the address at which their browser ends."""
        assert url.startswith(self.origin)
        self.at_the_browser = who
        return httpx2.get(url, trust_env=False, verify=trust).headers["location"]


@contextmanager
def serving(application_at, **tls):
    """`application_at` gets the origin."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http{'s' if tls else ''}://127.0.0.1:{listener.getsockname()[1]}"
        options = {"log_config": None, "timeout_graceful_shutdown": 0.1, "access_log": False, **tls}
        server = uvicorn.Server(uvicorn.Config(application_at(origin), interface="asgi3", **options))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        eventually(lambda: server.started)
        try:
            yield origin
        finally:
            server.should_exit = True
            thread.join(10)


@contextmanager
def authorization_server(**tls):
    made = []
    with serving(lambda origin: made.append(Provider(origin)) or made[0].application(), **tls):
        yield made[0]
