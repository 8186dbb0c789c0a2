"""One-time links, and who is signed in to the Workbench."""

import secrets
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

from msgspec.structs import replace
from pydantic import Field

from broker.admin.actions import Act, Action
from broker.admin.people import Name, known_person
from broker.config.models import StrictModel
from broker.domain.actors import Actor
from broker.domain.errors import Failure, Refusal, quoted
from broker.domain.tokens import token_digest
from broker.gate.clock import Clock
from broker.state.passes import Pass
from broker.state.store import Store

LINK_S = 600
_REMEMBERED = 1024


class Notice(NamedTuple):
    text: str
    tone: str
    about: str
    """`CLIENT/OPERATION`, if the notice goes on to say what has become of an operation."""


@dataclass
class SignIn:
    digest: bytes
    actor: Actor
    """With no groups; `signed_in` gives those."""
    csrf: str
    notice: Notice | None = None
    """What the next page opens with."""


class OpenWorkbench(StrictModel):
    link_sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """The SHA-256 of a fresh, random secret. The link is the result's `url`, `/sign-in/` and the secret."""
    person: Name | None = None
    """For the owner: the person whom the link signs in."""


def _session_digest(secret: str, base: str) -> bytes:
    """A session is found only under the path that its pages and its cookie lie under."""
    return token_digest(f"{base} {secret}")


class SignIns:
    def __init__(self, store: Store, clock: Clock, session_s: int) -> None:
        self._store = store
        self._clock = clock
        self.session_s = session_s
        self._remembered = lru_cache(_REMEMBERED)(SignIn)

    def action(self, url: str, public_url: str | None) -> Action:
        def open_workbench(act: Act, arguments: OpenWorkbench) -> object:
            """Make a link that signs in to the Workbench once."""
            actor, digest = act.actor, bytes.fromhex(arguments.link_sha256)
            if arguments.person is not None:
                if not actor.is_owner:
                    raise Failure("not_yours", "only the owner can make a link for someone else")
                actor = Actor.of(known_person(act, arguments.person))
                if act.store.credentials.fingerprint(actor) is None:
                    hint = "write one with `broker people reissue NAME -o FILE`"
                    raise Failure("no_credential", f"{quoted(actor.id)} has no credential", hint)
            link = self._pass("link", actor, LINK_S)
            # Hashed again, so that whoever names a digest cannot replace a pass of another kind.
            act.store.passes.keep(token_digest(f"link {digest.hex()}"), link, act.now)
            return {"url": url, "public_url": public_url, "expires_at": link.ends_at}

        return Action("open_workbench", OpenWorkbench, open_workbench, for_people=True)

    async def redeem(self, link_secret: str, base: str) -> str | None:
        """Uses a link up, and gives the secret of a new session."""
        digest = token_digest(f"link {token_digest(link_secret).hex()}")
        if (actor := self._holder(digest, "link")) is None:
            return None
        with self._store.database:
            self._store.passes.end(digest)
            secret = self.open(actor, base)
        await self._store.database.durable()
        return secret

    def open(self, actor: Actor, base: str) -> str:
        """Inside the caller's unit of work."""
        secret = secrets.token_urlsafe()
        session = self._pass("session", actor, self.session_s)
        self._store.passes.keep(_session_digest(secret, base), session, self._clock.now())
        return secret

    def _pass(self, kind: Literal["link", "session"], actor: Actor, lasts_s: int) -> Pass:
        ends_at = self._store.passes.at_latest(actor, self._clock.after(lasts_s))
        return Pass(kind, replace(actor, person=None), ends_at)

    def find(self, secret: str, base: str) -> SignIn | None:
        if (actor := self._holder(digest := _session_digest(secret, base), "session")) is None:
            return None
        return self._remembered(digest, Actor(actor.role, actor.id), token_digest(f"csrf {secret}").hex())

    async def end(self, session: SignIn) -> None:
        with self._store.database:
            self._store.passes.end(session.digest)
        await self._store.database.durable()

    def signed_in(self, sign_in: SignIn | None) -> Actor:
        """With the groups that they have now."""
        if sign_in and (actor := self._holder(sign_in.digest, "session")):
            return actor
        raise Refusal("unauthenticated", "you are not signed in, or your session has ended")

    def person_holding(self, token: str) -> Actor | None:
        actor = self._store.credentials.holder(token)
        return actor if actor and actor.person else None

    def _holder(self, digest: bytes, kind: str) -> Actor | None:
        held = self._store.passes.get(digest)
        if held is None or held.kind != kind or held.ends_at <= self._clock.now():
            return None
        return self._store.people.current(held.holder)
