"""One address of the Workbench, and the checks that every request to it passes first."""

import re
import secrets
from dataclasses import dataclass
from typing import Any

from broker.domain.errors import Refusal
from broker.host.refusals import Refusals

POLICY_FOR_LEAVING = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " base-uri 'none'; frame-ancestors 'none'"
)
"""Browsers hold a form's redirects to `form-action` too, and the consent page's lead to the application."""
_HEADERS = [
    (b"content-security-policy", f"{POLICY_FOR_LEAVING}; form-action 'self'".encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_PRIVATE_BASE = re.compile(r"/w/[0-9a-f]{24}(?=/|$)")


@dataclass(frozen=True)
class Site:
    url: str
    public: bool

    @property
    def cookie(self) -> str:
        return "__Host-broker" if self.public else "broker"

    def new_base(self) -> str:
        """A browser sends a cookie of 127.0.0.1 to every port there, an agent's own server included.

        It does so only under the cookie's path, so on loopback each session lives under a secret one.
        """
        return "" if self.public else f"/w/{secrets.token_hex(12)}"

    def guarded(self, app: Any, refusals: Refusals) -> Any:
        scheme, _, authority = self.url.partition("://")
        authorities = {authority, authority if self.public else authority.replace("127.0.0.1", "localhost")}

        async def guard(scope: Any, receive: Any, send: Any) -> None:
            async def send_with_headers(message: Any) -> None:
                if message["type"] == "http.response.start":
                    own = {name for name, _ in message["headers"]}
                    message["headers"] = [*message["headers"], *(h for h in _HEADERS if h[0] not in own)]
                await send(message)

            async def refuse(status: int, code: str, reason: str) -> None:
                refusals.count(scope | {"state": {"site": self}}, Refusal(code, reason))
                plain = [(b"content-type", b"text/plain; charset=utf-8")]
                await send_with_headers({"type": "http.response.start", "status": status, "headers": plain})
                await send({"type": "http.response.body", "body": reason.encode()})

            headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
            named = headers.get(b"host", "").lower()
            if named not in authorities:
                return await refuse(400, "wrong_host", f"The Workbench answers only at {self.url}")
            own_origin = f"{scheme}://{named}"
            if scope["method"] != "GET" and headers.get(b"origin", own_origin) != own_origin:
                return await refuse(403, "wrong_origin", "The Workbench takes forms only from itself.")
            base = match[0] if (match := _PRIVATE_BASE.match(scope["path"])) and not self.public else ""
            inner = {"path": scope["path"][len(base) :] or "/", "state": {"site": self, "base": base}}
            await app(scope | inner, receive, send_with_headers)
            return None

        return guard
