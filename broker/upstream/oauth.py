"""OAuth to an upstream. The SDK runs the protocol; this gives it our settings, store, trust and words."""

import re
from collections.abc import AsyncGenerator
from urllib.parse import quote

import httpx2
from mcp.client import oauth as sdk

from broker.config.upstreams import url_fault
from broker.domain.errors import SetupError, quoted
from broker.upstream import http
from broker.upstream.accounts import Account
from broker.upstream.address import Address
from broker.upstream.faults import LoginNeeded, TurnedAway, Unanswered, UpstreamFault

_REDIRECT = "http://127.0.0.1:8976/{issuer_hash}/callback"
_CHALLENGE, _CHALLENGE_S = "challenge", 7 * 86400
_SESSION = "owner"
_FOR_PROGRAMMERS = re.compile(r"\. [^.]*(ServerSettings|client_metadata_url).*")
_LAPSES = {
    "no_tokens": "nobody has logged in",
    "insufficient_scope": "the server wants more scopes than the login has",
}
_KEYS_TO_SET = {"resource_mismatch": "resource", "issuer_not_listed": "issuer"}


class _Store:
    """The SDK's `OAuthStore`. Whatever token passes through it is masked from then on."""

    def __init__(self, account: Account, address: Address) -> None:
        self._account, self._scrubber = account, address.scrubber
        self._last: str | None = None

    async def get(self, key: sdk.StoreKey, /) -> str | None:
        value = self._account.read(str(key))
        if value and value != self._last and key.kind in ("tokens", "grant_tokens"):
            self._mask(value)
        return value

    async def compare_and_set(
        self, key: sdk.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        if self._account.read(str(key)) != expected:
            return False
        await self._account.write(str(key), value, ttl)
        await self.get(key)
        return True

    def _mask(self, value: str) -> None:
        self._last = value
        if tokens := sdk.StoredTokens.model_validate_json(value).tokens:
            secret = tokens.client.client_secret if tokens.client else None
            self._scrubber.learn(filter(None, [tokens.access_token, tokens.refresh_token, secret]))


def _settings(address: Address) -> sdk.ServerSettings:
    own = address.oauth
    assert own
    is_machine = own.grant == "client_credentials"
    client = None
    if own.id and own.issuer:
        client = sdk.RegisteredClient(
            issuer=own.issuer, client_id=own.id, client_secret=address.client_secret
        )
    return sdk.ServerSettings(
        client=client,
        issuer=own.issuer,
        resource=own.resource,
        grant=sdk.client_credentials if is_machine else None,
        scopes=(own.scopes or ()) if is_machine else own.scopes,
        redirect_uri=own.redirect_uri or _REDIRECT,
        # With one issuer allowed, no other can pass its code off as this one's.
        allow_fixed_redirect_uri=own.issuer is not None,
    )


class AccountAuth(httpx2.Auth):
    """Puts an account's token on requests, and renews it. It reads certificates, so make it in a thread."""

    def __init__(self, address: Address) -> None:
        assert address.account
        assert address.oauth
        self._address, self._account = address, address.account
        self._trust = http.trust(address)
        try:
            app = sdk.OAuthApp(
                "broker",
                store=_Store(self._account, address),
                authorization_handler=self._note_challenge,
                client_metadata_url=address.oauth.metadata_url,
                server_settings={address.url: _settings(address)},
                http_client_factory=self._http_client,
            )
            self._user = app.auth(address.url, user_id=quote(f"person:{self._account.person}"))
        except (ValueError, sdk.OAuthError) as error:
            message = f"`oauth_client` of {quoted(self._account.upstream)}: {self._plainly(error)}"
            raise SetupError("invalid_config", message) from None

    def _http_client(self) -> httpx2.AsyncClient:
        """For the addresses that discovery yields, which are held to the rules for `url`."""

        async def check(request: httpx2.Request) -> None:
            if fault := url_fault(str(request.url), self._address.ca):
                raise sdk.OAuthError(f"Refusing an address at {quoted(request.url.host)}: {fault}")

        direct = dict.fromkeys(f"all://{host}" for host in ("127.0.0.1", "localhost", "[::1]"))
        return httpx2.AsyncClient(verify=self._trust, mounts=direct, event_hooks={"request": [check]})

    async def _note_challenge(self, _: sdk.UserAuth, challenge: sdk.Challenge | None) -> None:
        """No request waits for a browser. The next login asks for what the server wanted."""
        if challenge and self._account.read(_CHALLENGE) != (text := challenge.model_dump_json()):
            await self._account.write(_CHALLENGE, text, _CHALLENGE_S)
        if challenge and challenge.insufficient_scope:
            raise sdk.AuthorizationRequiredError(reason="insufficient_scope")
        is_new = (await self._user.status()).state == "not_authorized"
        raise sdk.AuthorizationRequiredError(reason="no_tokens" if is_new else "lapsed")

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        flow = self._user.async_auth_flow(request)
        try:
            outgoing = await anext(flow)
            while True:
                outgoing = await flow.asend((yield outgoing))
        except StopAsyncIteration:
            return
        except sdk.OAuthError as error:
            fault: UpstreamFault = TurnedAway(f"OAuth failed: {self._plainly(error)}")
            if "last-event-id" in request.headers:  # It resumes the answer to a call that did arrive.
                fault = Unanswered("the login ended before the answer")
            elif isinstance(error, sdk.AuthorizationRequiredError):
                fault = LoginNeeded(_LAPSES.get(error.reason, "the login has lapsed"))
            raise http.Carried(fault) from None
        finally:
            await flow.aclose()

    async def start(self, redirect_uri: str | None = None) -> str:
        """The URL for the browser. What `finish` needs is kept in this account, so no other can finish."""
        if self._address.oauth and self._address.oauth.grant == "client_credentials":
            raise SetupError("login_failed", "an upstream with client credentials needs no login")
        noted = self._account.read(_CHALLENGE)
        challenge = sdk.Challenge.model_validate_json(noted) if noted else None
        try:
            begun = await self._user.start_authorization(
                challenge, session_id=_SESSION, redirect_uri=redirect_uri
            )
            return begun.url
        except sdk.OAuthError as error:
            raise self._failed(error) from None

    async def finish(self, callback_url: str) -> tuple[str, ...]:
        """The scopes that were granted."""
        try:
            await self._user.finish_authorization(callback_url, session_id=_SESSION)
            await self._account.write(_CHALLENGE, None)
            return (await self._user.status()).scopes
        except sdk.OAuthError as error:
            raise self._failed(error) from None

    async def end(self) -> bool:
        """Whether the authorization server has revoked the tokens, too."""
        try:
            return await self._user.delete_tokens()
        except sdk.OAuthError as error:
            raise self._failed(error) from None
        finally:
            await self._account.forget()

    def _failed(self, error: sdk.OAuthError) -> SetupError:
        name, hint = self._account.upstream, None
        table = f"`[upstreams.{name}.oauth_client]`"
        if isinstance(error, sdk.PreRegistrationRequiredError):
            hint = (
                f"register a client with the redirect URI {quoted(error.redirect_uri, 400)}, and give its "
                f"`id`, any `secret`, and the `issuer` {quoted(error.issuer, 400)} in {table}"
            )
        elif key := _KEYS_TO_SET.get(error.reason):
            hint = f"check `url`, and `{key}` in {table}"
        return SetupError("login_failed", f"OAuth with {quoted(name)} failed: {self._plainly(error)}", hint)

    def _plainly(self, error: Exception) -> str:
        cause = error.__cause__
        because = http.distrust(cause) or (str(cause) if isinstance(cause, SetupError) else None)
        said = _FOR_PROGRAMMERS.sub("", str(error)) + (f": {because}" if because else "")
        return quoted(self._address.scrubber.text(said), 600)[1:-1]
