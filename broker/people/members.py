"""The people who sign in through the provider, and how they lose what rested on it.

Each is an ordinary person, whose groups the host sets as the owner would. While anything rests on a person,
the provider is asked again with their refresh token. Its refusal ends all of that. Its silence ends only
their sessions and credentials, and only after `unconfirmed_s`, so live grants work on through an outage.
"""

import asyncio
import logging
import re
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import json
from msgspec.structs import replace

from broker.admin.actions import Act
from broker.admin.implied import Implied
from broker.admin.people import (
    APPROVER_WORDS,
    NewPerson,
    OnePerson,
    SetGroups,
    known_person,
    new_person,
    set_groups,
)
from broker.config.models import validate
from broker.config.teams import SignInSettings
from broker.domain.actors import HOST, Actor
from broker.domain.errors import Refusal, invalid, quoted
from broker.domain.tokens import token_digest
from broker.gate.clock import Clock
from broker.people.sign_ins import SignIns
from broker.state.store import Store
from broker.state.teams import Identity
from broker.workspace import Workspace

if TYPE_CHECKING:
    from broker.people.provider import Claims, Provider

log = logging.getLogger(__name__)

_AT_ONCE = 4
_MOST_GROUPS = 256
_REFRESH = "refresh"
_COMPARED = ("iss", "sub", "aud", "azp", "nonce")
"""A refreshed ID token is held to these claims of the first."""


class Sealed(Protocol):
    def read(self, name: str) -> str | None: ...
    async def write(self, name: str, value: str | None) -> None: ...


class EndSignIn(OnePerson):
    reason: str


class SetEmail(OnePerson):
    email: str | None


def _is_address(text: str) -> bool:
    """Addresses are compared without case, which would make `straße.de` one domain with `strasse.de`."""
    return bool(re.fullmatch(r"[^@\s]{1,64}@[^@\s]{1,189}", text)) and text.isascii()


def _set_email(act: Act, arguments: SetEmail) -> None:
    act.detail.person = replace(known_person(act, arguments.name), email=arguments.email)
    act.store.people.save(act.detail.person)
    act.store.inbox.tell_watchers()


def _signed_in(act: Act, arguments: OnePerson) -> None:
    """Only its receipt is wanted."""


def _end_sign_in(act: Act, arguments: EndSignIn) -> None:
    act.store.credentials.withdraw(Actor("person", arguments.name))


def state_of(memo: str) -> str:
    """The `state` of a sign-in under way. It ties the provider's answer to the browser that holds `memo`."""
    return token_digest(f"state {memo}").hex()


def wanted_path(memo: str) -> str:
    try:
        return urlsafe_b64decode(memo.partition(".")[2] + "==").decode()
    except ValueError:
        return "/"


class Members:
    def __init__(
        self,
        workspace: Workspace,
        settings: SignInSettings | None,
        store: Store,
        clock: Clock,
        implied: Implied,
        sign_ins: SignIns,
        sealed: Callable[[str, str], Sealed],
    ) -> None:
        """`sealed` gives the encrypted store of an issuer and a person."""
        self.settings = settings
        self._store, self._clock, self._implied = store, clock, implied
        self._sign_ins, self._sealed = sign_ins, sealed
        self._checking, self._signing_in = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)
        self.problem: str | None = None
        """Why the latest check was not answered."""
        self._provider: Provider | None = None
        if settings:
            from broker.people import provider

            self._provider = provider.Provider(settings, workspace)

    def _configured(self) -> tuple[SignInSettings, "Provider"]:
        if not (self.settings and self._provider):
            raise Refusal("not_found", "this workspace has no provider", "the owner adds `[sign_in]`")
        return self.settings, self._provider

    async def start(self, redirect_uri: str, then: str) -> tuple[str, str]:
        """The provider's address, and a memo for the browser to keep until it comes back."""
        memo = f"{secrets.token_hex()}.{urlsafe_b64encode(then.encode()).decode().rstrip('=')}"
        async with self._signing_in:
            return await self._configured()[1].start(redirect_uri, memo, state_of(memo)), memo

    async def finish(self, redirect_uri: str, memo: str, answer: Mapping[str, str], base: str) -> str:
        """The secret of a new session."""
        settings, provider = self._configured()
        if not memo or answer.get("state") != state_of(memo):
            message = "this sign-in's `state` is not of this browser, was used, or is over ten minutes old"
            raise invalid(message, "sign in again")
        if answer.get("iss", settings.issuer) != settings.issuer:
            raise invalid(f"the answer comes from another issuer, {quoted(answer['iss'])}")
        if "code" not in answer:
            said = quoted(answer.get("error_description") or answer.get("error") or "no code", 300)
            raise Refusal("forbidden", f"the provider refused the sign-in: {said}")
        async with self._signing_in:
            claims, refresh_token = await provider.finish(redirect_uri, memo, answer["code"])
        groups, store = self._groups(claims), self._store
        with store.database:
            identity = self._identity(settings, claims, groups)
            actor = Actor("person", identity.name)
            if identity.confirmed_at is None:
                # Whoever was given a credential for the name meanwhile must not gain this person's groups.
                store.credentials.withdraw(actor)
            self._confirm(identity, groups, claims)
            self._implied.do(actor, "sign_in", _signed_in, OnePerson(name=identity.name))
            secret = self._sign_ins.open(actor, base)
        original = {name: claims[name] for name in _COMPARED if name in claims}
        # Some providers give a refresh token only at the first sign-in.
        kept = refresh_token and json.encode([original, refresh_token]).decode()
        await (self._tokens(identity).write(_REFRESH, kept) if kept else store.database.durable())
        return secret

    def _tokens(self, identity: Identity) -> Sealed:
        return self._sealed(identity.issuer, identity.name)

    def _groups(self, claims: "Claims") -> list[str]:
        """A name that would change when it is stored, or that means something else to rules, is left out."""
        settings, _ = self._configured()
        claimed = claims.get(settings.groups_claim)
        names = {name for name in (claimed if isinstance(claimed, list) else [claimed]) if type(name) is str}
        groups = sorted(n for n in names if 0 < len(n) <= 200 and n == n.strip() and n not in APPROVER_WORDS)
        if settings.groups is not None and set(settings.groups).isdisjoint(groups):
            raise Refusal("forbidden", "you are in none of the groups that may sign in", "ask the owner")
        if len(groups) > _MOST_GROUPS:
            hint = "have the provider send only those that matter here"
            raise Refusal("forbidden", f"the provider names more than {_MOST_GROUPS} groups", hint)
        return groups

    def _identity(self, settings: SignInSettings, claims: "Claims", groups: list[str]) -> Identity:
        store = self._store
        key = store.keyed_digest(["identity", settings.issuer, claims["sub"]])
        if known := store.identities.get(key):
            if store.people.get(known.name) is None:
                hint = f"the owner lets you back in with `broker people add {known.name}`"
                raise Refusal("forbidden", "you were removed from this workspace", hint)
            return known
        # People choose what the provider calls them. The ending keeps that from being anyone else's name.
        called = str(claims.get("preferred_username") or claims.get("email") or claims.get("name") or "")
        stem = re.sub(r"[^\w.]+", "-", called.partition("@")[0]).strip("-")[:40] or "person"
        names = (f"{stem}#{key[:length]}" for length in range(6, len(key)))
        name = next(n for n in names if not (store.people.find(n) or store.identities.named(n)))
        person: dict[str, Any] = {"name": name, "groups": groups, "email": self._free_address(claims, name)}
        person["tenant"] = settings.tenant or settings.issuer[:200]
        self._implied.do(HOST, "add_person", new_person, validate(NewPerson, person))
        return Identity(key, settings.issuer, name, None)

    def _free_address(self, claims: "Claims", name: str) -> str | None:
        email = claims.get("email")
        if not (claims.get("email_verified") is True and isinstance(email, str) and _is_address(email)):
            return None
        holder = self._store.people.find(email)
        return email if holder is None or holder.name == name else None

    def _confirm(self, identity: Identity, groups: list[str], claims: "Claims") -> None:
        self._store.identities.save(identity._replace(confirmed_at=self._clock.now()))
        self._set_groups(identity.name, groups)
        # An address that they gave up may be someone else's by now. A refreshed token may leave it out.
        person, email = self._store.people.get(identity.name), self._free_address(claims, identity.name)
        if person and person.email != email and claims.get("email") not in (None, person.email):
            self._implied.do(HOST, "set_email", _set_email, SetEmail(name=person.name, email=email))

    def _set_groups(self, name: str, groups: list[str]) -> None:
        if (person := self._store.people.get(name)) and set(person.groups) != set(groups):
            self._implied.do(HOST, "set_groups", set_groups, SetGroups(name=name, groups=groups))

    async def run(self) -> None:
        """With no provider, one round ends what rested on an earlier one."""
        while not self._store.signals.closed:
            started_s = self._clock.elapsed_s()
            try:
                await self.check_all()
            except Exception:
                log.exception("checking the sign-ins failed")
            if self.settings is None:
                return
            await asyncio.sleep(max(1, started_s + self.settings.recheck_s - self._clock.elapsed_s()))

    async def check_all(self) -> None:
        store = self._store
        items = store.inbox.all() if self.settings else []
        voters = {name for item in items for rule in item.rules for name in rule.approved_by}
        checks = map(self._check, store.identities.active(self._clock.now(), voters))
        faults = [fault for fault in await asyncio.gather(*checks, return_exceptions=True) if fault]
        problem = str(faults[0]) if faults else None
        if problem and not self.problem:
            log.warning("%d people's sign-ins could not be checked: %s", len(faults), problem)
        self.problem = problem

    async def _check(self, identity: Identity) -> None:
        settings = self.settings
        if settings is None or settings.issuer != identity.issuer:
            return await self._end(identity, "their provider is no longer this workspace's")
        is_stale = (identity.confirmed_at or "") <= self._clock.after(-settings.unconfirmed_s)
        try:
            if (kept := self._tokens(identity).read(_REFRESH)) is None:
                return await self._end(identity, "the provider gave no refresh token") if is_stale else None
            async with self._checking:
                groups = self._groups(claims := await self._ask(identity, *json.decode(kept)))
        except Exception as error:  # Whatever keeps a check from its answer, no session may outlast it.
            if isinstance(error, Refusal) and error.code == "forbidden":
                return await self._end(identity, error.message)
            if is_stale and self._store.credentials.any_of(Actor("person", identity.name), self._clock.now()):
                await self._end(identity, "the provider could not be asked", only_sessions=True)
            raise
        if self._is_current(identity):
            with self._store.database:
                self._confirm(identity, groups, claims)
            await self._store.database.durable()
        return None

    async def _ask(self, identity: Identity, original: "Claims", refresh_token: str) -> "Claims":
        provider = self._configured()[1]
        tokens = await provider.refresh(refresh_token)
        # Stored first: the old one may be spent, whatever becomes of the rest.
        if tokens.get("refresh_token", refresh_token) != refresh_token and self._is_current(identity):
            kept = json.encode([original, tokens["refresh_token"]]).decode()
            await self._tokens(identity).write(_REFRESH, kept)
        return await provider.claims(tokens, original)

    def _is_current(self, identity: Identity) -> bool:
        """While the provider was asked, they may have signed in again or been removed."""
        return self._store.identities.get(identity.identity) == identity

    async def _end(self, identity: Identity, reason: str, *, only_sessions: bool = False) -> None:
        if not self._is_current(identity):
            return
        with self._store.database:
            self._implied.do(HOST, "end_sign_in", _end_sign_in, EndSignIn(name=identity.name, reason=reason))
            if not only_sessions:
                self._store.identities.unconfirm(identity.name)
                self._set_groups(identity.name, [])
                self._store.upstream_tokens.forget_person(identity.name)
        await self._store.database.durable()
