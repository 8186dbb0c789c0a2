"""The OpenID Connect provider. Authlib runs the protocol; this gives it our settings, trust and words."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast
from urllib.parse import urlsplit

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration
from authlib.integrations.base_client.async_app import AsyncOAuth2Mixin
from authlib.integrations.base_client.async_openid import AsyncOpenIDMixin
from authlib.integrations.httpx_client import AsyncOAuth2Client

from broker.config.secrets import read_secret
from broker.config.teams import LOOPBACK_NAMES, SignInSettings, is_protected
from broker.domain.errors import Refusal, SetupError, quoted
from broker.domain.tokens import token_digest
from broker.workspace import Workspace, expand_home

Claims = dict[str, Any]

_TIMEOUT_S = 10
_REFUSALS = ("invalid_grant", "access_denied", "login_required", "interaction_required", "consent_required")
"""These are about the person. Any other error, such as `invalid_client`, says nothing of them."""


class _App(AsyncOAuth2Mixin[httpx2.Response], AsyncOpenIDMixin, BaseApp[Any]):
    client_cls = AsyncOAuth2Client


@contextmanager
def _in_our_words() -> Iterator[None]:
    """Raises `forbidden` where the provider has answered no, and `unavailable` where it has not answered."""
    try:
        yield
    except AuthlibBaseError as error:
        said = quoted(f"{error.error}: {error.description}" if error.description else error.error, 300)
        if error.error in _REFUSALS:
            raise Refusal("forbidden", f"the provider refused the sign-in: {said}") from None
        hint = "the owner checks `[sign_in]` in broker.toml"
        raise Refusal("unavailable", f"the provider's answer cannot be used: {said}", hint) from None
    except Exception as error:  # Authlib lets many kinds through when an answer is not what it expects.
        cause = str(error).partition("\n")[0] or type(error).__name__
        message = f"the provider cannot be reached: {quoted(cause, 300)}"
        raise Refusal(
            "unavailable", message, "try again later; the owner gets in with `broker open`"
        ) from None


async def _require_protection(request: httpx2.Request) -> None:
    if not is_protected(str(request.url)):
        raise ValueError(f"its address at {request.url.host} is not HTTPS")


def _derived(seed: str, use: str) -> str:
    return token_digest(f"{use} {seed}").hex()


class Provider:
    """A sign-in's nonce and PKCE verifier follow from a `seed` that the browser keeps, and are not stored."""

    def __init__(self, settings: SignInSettings, workspace: Workspace) -> None:
        self._settings = settings
        secret = settings.client_secret and read_secret(settings.client_secret, workspace, "`[sign_in]`")
        try:
            trust = ssl.create_default_context(
                cafile=settings.ca and workspace.root / expand_home(settings.ca)
            )
        except OSError as error:
            raise SetupError("invalid_config", f"cannot read `sign_in.ca`: {error}") from None
        self._app = _App(
            FrameworkIntegration("broker"),
            client_id=settings.client_id,
            client_secret=secret,
            issuer=settings.issuer,
            server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs={
                "code_challenge_method": "S256",
                "verify": trust,
                "timeout": _TIMEOUT_S,
                "trust_env": urlsplit(settings.issuer).hostname not in LOOPBACK_NAMES,
                "event_hooks": {"request": [_require_protection]},
            },
        )

    async def _metadata(self) -> dict[str, Any]:
        metadata = await self._app.load_server_metadata()
        methods = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        if self._app.client_secret and "client_secret_basic" not in methods:
            self._app.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
        return metadata

    async def start(self, redirect_uri: str, seed: str, state: str) -> str:
        """The address for the browser."""
        with _in_our_words():
            supported = (await self._metadata()).get("scopes_supported") or ()
            usual = ["profile", "email", *(s for s in ("groups", "offline_access") if s in supported)]
            scopes = dict.fromkeys(["openid", *(self._settings.scopes or usual)])
            own = {"state": state, "nonce": _derived(seed, "nonce"), "code_verifier": _derived(seed, "pkce")}
            asked = self._settings.parameters | own | {"scope": " ".join(scopes)}
            return str((await self._app.create_authorization_url(redirect_uri, **asked))["url"])

    async def finish(self, redirect_uri: str, seed: str, code: str) -> tuple[Claims, str | None]:
        """Who signed in, and any refresh token."""
        with _in_our_words():
            await self._metadata()
            verifier = _derived(seed, "pkce")
            tokens = await self._app.fetch_access_token(redirect_uri, code=code, code_verifier=verifier)
            if (claims := await self._app.parse_id_token(tokens, _derived(seed, "nonce"))) is None:
                raise AuthlibBaseError("no_id_token", "it sent no ID token")
            return await self._with_user_info(tokens, claims), tokens.get("refresh_token")

    async def refresh(self, refresh_token: str) -> dict[str, Any]:
        with _in_our_words():
            await self._metadata()
            return await self._app.fetch_access_token(grant_type="refresh_token", refresh_token=refresh_token)

    async def claims(self, refreshed: dict[str, Any], original: Claims) -> Claims:
        with _in_our_words():
            claims = await self._app.parse_refreshed_id_token(refreshed, original)
            if claims is None and "userinfo_endpoint" not in self._app.server_metadata:
                raise AuthlibBaseError("no_id_token", "it sent no ID token")
            return await self._with_user_info(refreshed, claims or {"sub": original["sub"]})

    async def _with_user_info(self, tokens: dict[str, Any], claims: Claims) -> Claims:
        """Some providers put groups in the ID token, and some only here."""
        if "userinfo_endpoint" not in self._app.server_metadata or self._settings.groups_claim in claims:
            return dict(claims)
        token = {"access_token": tokens["access_token"], "token_type": "Bearer", "userinfo": claims}
        return cast(Claims, await self._app.userinfo(token=token)) | claims
