"""One-time links, and who is signed in. Only digests are kept, and only in memory."""

import secrets
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, TypeVar

from pydantic import Field

from broker.admin.actions import Act, Action
from broker.admin.people import Name, known_person
from broker.config.models import StrictModel
from broker.domain.actors import Actor
from broker.domain.errors import Failure, Refusal, quoted
from broker.domain.times import to_text
from broker.domain.tokens import token_digest
from broker.gate.clock import Clock
from broker.state.store import Store

LINK_S = 600
_KEPT_FOR_EACH = 64


@dataclass
class Pass:
    """Lasts until its time is up, or until the credential that it rests on is withdrawn."""

    actor: Actor
    fingerprint: bytes
    ends_ms: int


@dataclass
class SignIn(Pass):
    base: str
    """The path that its pages and its cookie lie under."""
    csrf: str = field(default_factory=secrets.token_urlsafe)
    notice: tuple[str, str] | None = None
    """The tone and text that the next page opens with."""


P = TypeVar("P", bound=Pass)


class OpenWorkbench(StrictModel):
    link_sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """The SHA-256 of a fresh, random secret. The link is the result's `url`, `/sign-in/` and the secret."""
    person: Name | None = None
    """For the owner: the person whom the link signs in."""


class SignIns:
    def __init__(self, store: Store, clock: Clock, session_s: int) -> None:
        self._store = store
        self._clock = clock
        self.session_s = session_s
        self._links: dict[bytes, Pass] = {}
        self._sessions: dict[bytes, SignIn] = {}
        clock.on_reset += [self._links.clear, self._sessions.clear]

    def action(self, url: str, public_url: str | None) -> Action:
        def open_workbench(act: Act, arguments: OpenWorkbench) -> object:
            """Make a link that signs in to the Workbench once."""
            actor = act.actor
            if arguments.person is not None:
                if not actor.is_owner:
                    raise Failure("not_yours", "only the owner can make a link for someone else")
                actor = Actor.of(known_person(act, arguments.person))
            fingerprint = act.store.credentials.fingerprint(actor)
            if fingerprint is None:
                hint = "write one with `broker people reissue NAME -o FILE`"
                raise Failure("no_credential", f"{quoted(actor.id)} has no credential", hint)
            link = Pass(actor, fingerprint, self._clock.now_ms() + LINK_S * 1000)
            digest = bytes.fromhex(arguments.link_sha256)
            act.store.database.after_commit(partial(self._keep, self._links, digest, link))
            return {"url": url, "public_url": public_url, "expires_at": to_text(link.ends_ms)}

        return Action("open_workbench", OpenWorkbench, open_workbench, for_people=True)

    def redeem(self, link_secret: str, base: str) -> str | None:
        """Uses a link up, and gives the secret of a new session."""
        link = self._links.pop(token_digest(link_secret), None)
        if link is None or not self.stands(link):
            return None
        secret, ends_ms = secrets.token_urlsafe(), self._clock.now_ms() + self.session_s * 1000
        session = SignIn(link.actor, link.fingerprint, ends_ms, base)
        self._keep(self._sessions, token_digest(secret), session)
        return secret

    def find(self, secret: str, base: str) -> SignIn | None:
        session = self._sessions.get(token_digest(secret))
        return session if session and session.base == base and self.stands(session) else None

    def end(self, session: SignIn) -> None:
        session.ends_ms = 0

    def signed_in(self, sign_in: SignIn | None) -> Actor:
        """With the groups that they have now."""
        if sign_in and self.stands(sign_in) and (actor := self._store.people.current(sign_in.actor)):
            return actor
        raise Refusal("unauthenticated", "you are not signed in, or your session has ended")

    def person_holding(self, token: str) -> Actor | None:
        actor = self._store.credentials.holder(token)
        return actor if actor and actor.person else None

    def stands(self, held: Pass) -> bool:
        current = self._store.credentials.fingerprint(held.actor)
        return current == held.fingerprint and self._clock.now_ms() < held.ends_ms

    def _keep(self, passes: dict[bytes, P], digest: bytes, new: P) -> None:
        """Someone's oldest makes way, so that nobody can fill the memory or crowd out another."""
        now_ms = self._clock.now_ms()
        own = [key for key, held in passes.items() if held.fingerprint == new.fingerprint]
        ended = [key for key, held in passes.items() if held.ends_ms <= now_ms]
        for key in {*own[: 1 - _KEPT_FOR_EACH], *ended}:
            del passes[key]
        passes[digest] = new
