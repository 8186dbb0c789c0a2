"""OAuth's clients, here called applications, since a client is what holds grants.

Anyone may register, so a registration proves nothing and is not stored: the id that it returns holds the name
and the redirect URIs. An application may instead be named by the URL of its Client ID Metadata Document.
"""

import asyncio
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Collection
from typing import Annotated
from urllib.parse import urlsplit

import httpx2
from msgspec import DecodeError, Meta, Struct, json

from broker.config.teams import LOOPBACK_NAMES, is_protected
from broker.domain.errors import Refusal, quoted

_ID_CHARACTERS = 1400
_DOCUMENT_BYTES = 16 << 10
_FETCH_S = 5
_BROWSERS_OWN = {"about", "blob", "data", "file", "filesystem", "ftp", "javascript", "vbscript", "ws", "wss"}
_URI = re.compile(r"[a-z][a-z0-9+.-]*:[\w\-.~:/?\[\]!$&'()*+,;=%]+", re.ASCII)
"""No `@`, `#` or backslash, about which parsers disagree."""
_LOOPBACK_PORT = re.compile(r"^(http://(?:127\.0\.0\.1|\[::1\]|localhost)):\d{1,5}(?=[/?]|$)")


class Application(Struct, frozen=True):
    redirect_uris: Annotated[tuple[str, ...], Meta(min_length=1, max_length=16)]
    client_name: Annotated[str, Meta(max_length=200)] | None = None

    def accepts(self, redirect_uri: str) -> bool:
        """Exactly, except for the port on loopback, which a native application cannot know (RFC 8252)."""
        registered = (_LOOPBACK_PORT.sub(r"\1", uri) for uri in self.redirect_uris)
        return _is_usable(redirect_uri) and _LOOPBACK_PORT.sub(r"\1", redirect_uri) in registered


class _Document(Application, frozen=True):
    client_id: str = ""


def is_loopback(redirect_uri: str) -> bool:
    return redirect_uri.startswith("http://") and urlsplit(redirect_uri).hostname in LOOPBACK_NAMES


def _is_usable(uri: str) -> bool:
    scheme = uri.partition(":")[0]
    try:
        _ = urlsplit(uri).port
    except ValueError:
        return False
    is_safe = is_protected(uri) if scheme in ("http", "https") else scheme not in _BROWSERS_OWN
    return is_safe and bool(_URI.fullmatch(uri))


def register(body: bytes) -> dict[str, object]:
    """RFC 7591. Every application is a public one, whatever it asks for."""
    try:
        application = json.decode(body, type=Application)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal("invalid_client_metadata", f"the registration cannot be read: {error}") from None
    for uri in application.redirect_uris:
        if not _is_usable(uri):
            hint = "use https, http on loopback or the application's own scheme, with no fragment or user"
            raise Refusal("invalid_redirect_uri", f"{quoted(uri)} cannot be a redirect URI", hint)
    client_id = urlsafe_b64encode(json.encode(application)).decode().rstrip("=")
    if len(client_id) > _ID_CHARACTERS:
        raise Refusal("invalid_client_metadata", "the name and the redirect URIs take over 1,000 bytes")
    return {
        "client_id": client_id,
        "client_name": application.client_name or "",
        "redirect_uris": application.redirect_uris,
        "token_endpoint_auth_method": "none",
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
    }


async def find(client_id: str, document_hosts: Collection[str]) -> Application:
    try:
        if len(client_id) > _ID_CHARACTERS:
            raise ValueError
        if client_id.startswith("https://"):
            return await _fetch(client_id, document_hosts)
        return json.decode(urlsafe_b64decode(client_id + "=="), type=Application)
    except (ValueError, DecodeError, RecursionError):
        message = f"the `client_id` {quoted(client_id, 40)} names no application"
        raise Refusal(
            "invalid_client", message, "remove the server from the application, and add it again"
        ) from None


async def _fetch(url: str, hosts: Collection[str]) -> Application:
    """Only from hosts that the owner has named, so that nobody can aim the host's requests."""
    if not _is_usable(url) or urlsplit(url).netloc not in hosts:
        hint = "the owner adds its host to `oauth.client_hosts`"
        raise Refusal("invalid_client", f"the application {quoted(url)} is not known here", hint)
    body = b""
    try:
        http = await asyncio.to_thread(httpx2.AsyncClient, headers={"accept-encoding": "identity"})
        async with asyncio.timeout(_FETCH_S), http, http.stream("GET", url) as response:
            async for part in response.raise_for_status().aiter_raw():
                if len(body := body + part) > _DOCUMENT_BYTES:
                    raise DecodeError("it is too large")
        if (document := json.decode(body, type=_Document)).client_id != url:
            raise DecodeError("its `client_id` is not its own URL")
    except (httpx2.HTTPError, httpx2.InvalidURL, DecodeError, TimeoutError) as error:
        why = quoted(str(error) or "it took too long", 200)
        raise Refusal("invalid_client", f"the document {quoted(url)} cannot be used: {why}") from None
    return document
