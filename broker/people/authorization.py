"""The host as an OAuth 2.1 authorization server, for MCP clients and `broker login`.

A consent is one row. Its code, and then each refresh token, is a fixed half that finds the row and a half
that changes at each use. So one that is shown again is known for a copy, and ends the consent and its tokens.
An access token is checked by the gate's `authenticate`, which holds it to its audience and its one grant.
"""

import hmac
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import urlencode

from msgspec.structs import replace

from broker.admin.actions import Act
from broker.admin.implied import Implied
from broker.config import Config
from broker.config.models import StrictModel
from broker.domain.actors import Actor
from broker.domain.errors import Refusal, invalid, quoted
from broker.domain.times import from_text
from broker.domain.tokens import Audience, challenge_of, new_token, token_digest
from broker.gate.clock import Clock
from broker.people import applications
from broker.people.applications import Application
from broker.people.attempts import Attempts
from broker.people.offers import Offers
from broker.state.passes import Pass
from broker.state.store import Store

log = logging.getLogger(__name__)

CODE_S = 120
ACCESS_S = 3600
PERSON_SCOPE = "person"
_FIXED = 25
"""Of a token's characters, so that each half holds over 120 random bits."""


def once_each(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """OAuth's parameters. An empty one counts as left out."""
    fields: dict[str, str] = {}
    for name, value in pairs:
        if value and fields.setdefault(name, value) != value:
            raise invalid(f"the parameter {quoted(name)} is given twice")
    return fields


@dataclass(frozen=True)
class Asking:
    """An authorization request whose redirect URI is its application's."""

    application: Application
    redirect_uri: str
    fields: Mapping[str, str]
    issuer: str

    @property
    def as_person(self) -> bool:
        return PERSON_SCOPE in self.fields.get("scope", "").split()

    def answer(self, **fields: str) -> str:
        """Where the browser goes back to."""
        state = {"state": self.fields["state"]} if "state" in self.fields else {}
        query = urlencode({**fields, **state, "iss": self.issuer})
        return f"{self.redirect_uri}{'&' if '?' in self.redirect_uri else '?'}{query}"


class Consent(StrictModel):
    application: str | None
    redirect_uri: str
    audience: Audience
    offer: str | None
    """None for a person's own credential."""


def _spent(what: str, why: str) -> Refusal:
    return Refusal("invalid_grant", f"the {what} {why}", "connect again")


class Authorization:
    def __init__(
        self, config: Config, store: Store, clock: Clock, offers: Offers, implied: Implied, attempts: Attempts
    ) -> None:
        self._store, self._clock, self._offers, self._implied = store, clock, offers, implied
        self._attempts, self._session_s = attempts, config.workbench.session_s
        self._document_hosts = config.oauth.client_hosts
        self.origins: list[str] = []
        """The API's, once it is served with OAuth. The first is the issuer."""
        self.serves_mcp = False
        self.workbench_url = ""

    def metadata(self) -> dict[str, object]:
        issuer = self.origins[0]
        return {
            "issuer": issuer,
            "authorization_endpoint": f"{self.workbench_url}/authorize",
            "token_endpoint": f"{issuer}/oauth/token",
            "registration_endpoint": f"{issuer}/oauth/register",
            "revocation_endpoint": f"{issuer}/oauth/revoke",
            "response_types_supported": ["code"],
            "response_modes_supported": ["query"],
            "grant_types_supported": ["authorization_code", "refresh_token"],
            "token_endpoint_auth_methods_supported": ["none"],
            "revocation_endpoint_auth_methods_supported": ["none"],
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
            "client_id_metadata_document_supported": bool(self._document_hosts),
        }

    def origin_named(self, host_header: str) -> str:
        origin = f"https://{host_header.lower().removesuffix(':443')}"
        return origin if origin in self.origins else self.origins[0]

    async def asking(self, fields: Mapping[str, str]) -> Asking:
        """What fails here is told to the person alone, since there is nowhere safe to send it."""
        if not self.origins:
            raise Refusal("not_found", "this host offers no grants", "the owner adds `[offers.NAME]`")
        application = await applications.find(fields.get("client_id", ""), self._document_hosts)
        only = application.redirect_uris[0] if len(application.redirect_uris) == 1 else ""
        if not application.accepts(redirect_uri := fields.get("redirect_uri", only)):
            raise invalid(
                f"the `redirect_uri` {quoted(redirect_uri)} is not one that the application registered"
            )
        return Asking(application, redirect_uri, fields, self.origins[0])

    def audience(self, asking: Asking) -> Audience:
        """Raises, with OAuth's code, unless the request is sound."""
        fields = asking.fields
        if fields.get("response_type") != "code":
            raise Refusal("unsupported_response_type", "the `response_type` must be `code`")
        challenge = re.fullmatch(r"[A-Za-z0-9_-]{43}", fields.get("code_challenge", ""))
        if not challenge or fields.get("code_challenge_method") != "S256":
            raise invalid("PKCE is required: a `code_challenge`, with the method `S256`")
        audience = self._audience_of(fields.get("resource", f"{self.origins[0]}/mcp"))
        if asking.as_person and not (audience == "api" and applications.is_loopback(asking.redirect_uri)):
            raise Refusal("invalid_scope", "the scope `person` is only for `broker login`")
        return audience

    def _audience_of(self, resource: str) -> Audience:
        """A query, such as `?domain=files`, names the same resource."""
        place = re.sub(r":443(?=/|$)", "", resource.partition("?")[0].rstrip("/").lower())
        if place in self.origins:
            return "api"
        if self.serves_mcp and place.removesuffix("/mcp") in self.origins:
            return "mcp"
        served = f"{self.origins[0]}{'/mcp' if self.serves_mcp else ''}"
        message = f"the `resource` {quoted(resource)} is not an audience of this host"
        raise Refusal("invalid_target", message, f"it serves {quoted(served)}")

    async def consent(self, actor: Actor, asking: Asking, offer: str, stamp: str) -> str:
        """Gives the address to go back to, with the code."""
        audience, code, clock = self.audience(asking), new_token(), self._clock
        with self._store.database:
            if not asking.as_person:
                grant = self._offers.take(actor, offer, stamp)
                holder, until = Actor("client", grant.client_id, None, grant.grant_id), grant.expires_at
            elif actor.person:
                holder = replace(actor, person=None)
                until = self._store.passes.at_latest(actor, clock.after(self._session_s))
            else:
                raise Refusal("forbidden", "the owner's credential is never handed out", "use owner.json")

            def note(act: Act, _: Consent) -> None:
                act.client_id, act.grant_id = holder.grant_id and holder.id, holder.grant_id

            given = Consent(
                application=asking.application.client_name,
                redirect_uri=asking.redirect_uri,
                audience=audience,
                offer=None if asking.as_person else offer,
            )
            self._implied.do(actor, "consent", note, given)
            terms = {name: asking.fields[name] for name in ("client_id", "code_challenge")}
            terms |= {"redirect_uri": asking.redirect_uri, "audience": audience, "until": until}
            self._keep(code, Pass("consent", holder, clock.after(CODE_S), terms=terms), "code")
        await self._store.database.durable()
        return asking.answer(code=code)

    def _keep(self, secret: str, consent: Pass, expected: str) -> None:
        terms = consent.terms | {"next": token_digest(f"{expected} {secret}").hex()}
        self._store.passes.keep(_consent_digest(secret), replace(consent, terms=terms), self._clock.now())

    async def token(self, fields: Mapping[str, str]) -> dict[str, object]:
        store = self._store
        field = {"authorization_code": "code", "refresh_token": "refresh_token"}.get(
            fields.get("grant_type", "")
        )
        if field is None:
            raise Refusal(
                "unsupported_grant_type", "the `grant_type` is `authorization_code` or `refresh_token`"
            )
        for name in ("client_id", field, *(["code_verifier"] if field == "code" else [])):
            if name not in fields:
                raise invalid(f"`{name}` is required")
        secret, what = fields[field], field.replace("_", " ")
        consent = store.passes.get(digest := _consent_digest(secret))
        if consent is None or consent.ends_at <= self._clock.now():
            raise _spent(what, "is unknown, has expired or was revoked")
        if not hmac.compare_digest(consent.terms["next"], token_digest(f"{field} {secret}").hex()):
            log.warning("a %s of %s was used again, so its tokens are revoked", what, consent.holder.id)
            await self._end(digest)
            raise _spent(what, "was already used, so every token that came from it is revoked")
        self._check(consent, fields, what)
        self._attempts.count("requests for tokens", digest)
        with store.database:
            reply = self._issue(consent, secret)
        await store.database.durable()
        return reply

    def _check(self, consent: Pass, fields: Mapping[str, str], what: str) -> None:
        terms = consent.terms
        if fields["client_id"] != terms["client_id"]:
            raise _spent(what, "was given to another `client_id`")
        if what == "code":
            if fields.get("redirect_uri", terms["redirect_uri"]) != terms["redirect_uri"]:
                raise _spent(what, "was sent to another `redirect_uri`")
            if challenge_of(fields["code_verifier"]) != terms["code_challenge"]:
                raise _spent(what, "is for another `code_verifier`")
        if "resource" in fields and self._audience_of(fields["resource"]) != terms["audience"]:
            raise Refusal("invalid_target", f"the {what} is for another `resource`")
        grant = self._store.grants.get(consent.holder.grant_id or "")
        if grant and (state := grant.state(self._clock.now())) != "live":
            raise _spent(what, f"is of a grant that is {state}")

    def _issue(self, consent: Pass, secret: str) -> dict[str, object]:
        """The API's token is kept in a file, by programs that cannot refresh, so it lasts to the end."""
        now, until, for_mcp = self._clock.now(), consent.terms["until"], consent.terms["audience"] == "mcp"
        access, refresh = new_token(), secret[:_FIXED] + new_token()[_FIXED:]
        ends_at = min(until, self._clock.after(ACCESS_S)) if for_mcp else until
        self._keep(refresh, replace(consent, ends_at=until), "refresh_token")
        token = Pass("mcp" if for_mcp else "api", consent.holder, ends_at, _consent_digest(secret))
        self._store.passes.keep(token_digest(access), token, now, most=2)  # The last may be in use.
        reply = {
            "access_token": access,
            "token_type": "Bearer",
            "expires_in": (from_text(ends_at) - from_text(now)) // 1000,
        }
        holder = {"role": consent.holder.role, "id": consent.holder.id, "grant_id": consent.holder.grant_id}
        return {**reply, "refresh_token": refresh} if for_mcp else {**reply, **holder, "expires_at": ends_at}

    async def revoke(self, fields: Mapping[str, str]) -> None:
        """RFC 7009. Either token ends the whole consent. The grant stays, and so does what it has spent."""
        if "token" not in fields:
            raise invalid("`token` is required")
        access = self._store.passes.get(token_digest(fields["token"]))
        digest = access.parent if access and access.parent else _consent_digest(fields["token"])
        if self._store.passes.get(digest):
            await self._end(digest)

    async def _end(self, digest: bytes) -> None:
        with self._store.database:
            self._store.passes.end(digest)
        await self._store.database.durable()


def _consent_digest(secret: str) -> bytes:
    return token_digest(f"consent {secret[:_FIXED]}")
