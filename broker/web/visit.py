"""What a page works with: who asks, what they sent, and the ways to answer."""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, Literal, TypeVar
from urllib.parse import parse_qsl, quote
from uuid import UUID

import msgspec
from litestar import Request, Response, route
from litestar.datastructures import MultiDict
from litestar.exceptions import HTTPException
from litestar.handlers import HTTPRouteHandler

from broker.admin.views import Outcome, Views
from broker.domain.actors import Actor
from broker.domain.errors import BrokerError, Failure, Refusal, SetupError, invalid, quoted
from broker.domain.requests import OwnerRequest
from broker.host.host import Host
from broker.people.sign_ins import Notice, SignIn
from broker.policy.engine import Policy
from broker.web.drawing import Plotter
from broker.web.record import RecordReader
from broker.web.rendering import make_environment
from broker.web.site import Site
from broker.web.verifier import Verifier

log = logging.getLogger(__name__)

T = TypeVar("T")
Reply = Response[Any]
Audience = str
"""`anyone`, `signed in`, or the action that the rules for administration must permit."""

FORM_BYTES = 512 * 1024
LIVE_WAIT_S = 25
_FORM_FIELDS = 2000


class Workbench:
    """What all visits share."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.record = RecordReader(host)
        self.plotter = Plotter(host.workspace.models)
        self.verifier = Verifier(host.workspace)
        self.templates = make_environment()
        self.policy_of = lru_cache(4)(Policy.from_document)
        """Pages explain with a copy of the rules, so that they share no cache with the gate."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="pages")

    async def off_loop(self, work: Callable[[], T]) -> T:
        """One thread for all pages, so that any number of them take no more than that from the gate."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def close(self) -> None:
        await self.plotter.close()
        await self.verifier.close()
        self._thread.shutdown(wait=False, cancel_futures=True)


class Visit:
    def __init__(self, request: Request[Any, Any, Any]) -> None:
        self.bench: Workbench = request.app.state.bench
        self.host: Host = self.bench.host
        self.views: Views = self.host.views
        self.site: Site = request.state.site
        self.base: str = request.state.base
        self.path: str = request.scope["path"]
        self.query = request.query_params
        self.form: MultiDict[str] = MultiDict()
        self._request = request
        self.cookies = request.cookies
        self.address = request.client and request.client.host
        secret = request.cookies.get(self.site.cookie, "")
        self._sign_in: SignIn | None = self.host.sign_ins.find(secret, self.base)

    @property
    def actor(self) -> Actor:
        """Checked at each use, since the sign-in may end while a request waits."""
        return self.host.sign_ins.signed_in(self._sign_in)

    @property
    def sign_in(self) -> SignIn:
        self.host.sign_ins.signed_in(self._sign_in)
        assert self._sign_in is not None
        return self._sign_in

    @property
    def from_script(self) -> bool:
        return self._request.headers.get("accept") == "application/json"

    def segment(self, name: str) -> str:
        return str(self._request.path_params[name])

    def number(self, name: str) -> int | None:
        text = self._request.path_params.get(name) or self.query.get(name, "")
        if text and not (text.isascii() and text.isdigit() and len(text) <= 15):
            raise invalid(f"`{name}` is a whole number, not {quoted(text)}")
        return int(text) if text else None

    def typed(self, name: str) -> str:
        """A form's field. Browsers send each line break as CRLF."""
        return self.form.get(name, "").replace("\r\n", "\n").strip()

    async def act(self, action: str, /, **arguments: object) -> Any:
        """A form sent twice has the same request UUID."""
        try:
            request_id = UUID(self.typed("request_id"))
        except ValueError:
            raise invalid("the form has no request UUID", "load the page again") from None
        return await self.send(OwnerRequest(request_id=request_id, action=action, arguments=arguments))

    async def send(self, request: OwnerRequest) -> Any:
        """The only way in which a page changes anything."""
        operation = await self.host.actions.perform(self.actor, request)
        if error := operation.error:
            raise Failure(error.code, error.message, error.hint)
        return msgspec.json.decode(msgspec.json.encode(operation.result))

    def go(self, path: str, notice: str | None = None, tone: str = "good", about: str = "") -> Reply:
        """A notice says what was done. What may yet change is left to `about`, which the page keeps true."""
        if notice:
            self.sign_in.notice = Notice(notice, tone, about)
        return leave(self.base + path)

    async def show(self, template: str, *, status_code: int = 200, **values: object) -> Reply:
        sign_in, actor, notice = self.sign_in, self.actor, None
        if self.query.keys().isdisjoint(("live", "about")):
            notice, sign_in.notice = sign_in.notice, None
        waiting = self.views.waiting(actor) + self.host.proposals.count_for(actor)
        frame = {"actor": actor, "csrf": sign_in.csrf, "notice": notice, "waiting": waiting}
        values["has_accounts"] = not actor.is_owner and bool(self.host.servers.per_user())
        values["reach"] = self.host.roles.reach(actor)
        values["about"] = self.outcome(notice.about if notice else self.query.get("about", ""))
        return await self.show_to_anyone(template, status_code=status_code, **frame, **values)

    def outcome(self, key: str) -> Outcome | None:
        """Of the operation `CLIENT/OPERATION`, for whoever was asked about it or may list operations."""
        client_id, _, operation_id = key.partition("/")
        actor, named = self.actor, (client_id, operation_id)
        allowed = key and ("list" in self.host.roles.reach(actor) or self.views.was_asked(actor, named))
        return self.views.outcome(named) if allowed else None

    async def show_to_anyone(self, template: str, *, status_code: int, **values: object) -> Reply:
        await self.views.durable()
        values |= {"base": self.base, "path": self.path, "now": self.host.clock.now()}
        html = await self.bench.off_loop(lambda: self.bench.templates.get_template(template).render(values))
        return Response(html, status_code=status_code, media_type="text/html")

    def require(self, audience: Audience) -> None:
        if audience == "anyone":
            return
        actor, roles = self.actor, self.host.roles
        if audience == "signed in" or actor.is_owner:
            return
        if not roles.in_use:
            raise Refusal("forbidden", "this page is the owner's", "your inbox holds what is yours")
        roles.require(actor, audience)

    async def admit(self, audience: Audience) -> None:
        self.require(audience)
        if self._request.method != "POST":
            return
        try:
            body = (await self._request.body()).decode()
            self.form = MultiDict(parse_qsl(body, keep_blank_values=True, max_num_fields=_FORM_FIELDS))
        except ValueError:
            raise invalid("the form cannot be read") from None
        except HTTPException:
            raise Refusal(
                "too_large", f"a form may hold {FORM_BYTES:,} bytes", "go back, and send less"
            ) from None
        sent = self.typed("csrf").encode()
        if audience != "anyone" and not hmac.compare_digest(sent, self.sign_in.csrf.encode()):
            raise Refusal("forbidden", "this form is not from your session", "load the page again")

    def refused(self, refusal: Refusal) -> None:
        """For the record's count."""
        self.host.refusals.count(self._request.scope, refusal, self._sign_in.actor if self._sign_in else None)

    async def explain(self, error: BrokerError) -> Reply:
        status = status_of(error)
        if isinstance(error, Refusal):
            self.refused(error)
        if self.from_script:
            problem = {"code": error.code, "message": error.message, "hint": error.hint}
            return Response({"error": problem}, status_code=status, media_type="application/json")
        try:
            return await self.show("problem.html", status_code=status, error=error)
        except Refusal as refusal:
            if refusal.code != "unauthenticated":
                return Response(str(refusal), status_code=refusal.http_status, media_type="text/plain")
            if self._request.method == "GET":
                query = self._request.scope["query_string"].decode("latin-1")
                is_consent = self.path == "/authorize"
                then = f"{self.path}?{quote(query, safe='%&=+')}" if is_consent else self.path
                # On loopback the page's script may yet find a session, under its secret path.
                if is_consent and self.site.public and self.host.members.settings:
                    return leave(f"/sign-in/provider?then={quote(then, safe='')}")
                return await self.ask_to_sign_in(None, then)
            unsent = None if self._sign_in else "Your session had ended, so nothing was done."
            return await self.ask_to_sign_in(unsent, "/")

    async def ask_to_sign_in(self, problem: str | None, then: str, status_code: int = 401) -> Reply:
        values = {"problem": problem, "then": then, "site": self.site, "provider": self.host.members.settings}
        return await self.show_to_anyone("sign-in.html", status_code=status_code, **values)


def leave(location: str) -> Reply:
    return Response(b"", status_code=303, headers={"location": location}, media_type="text/plain")


def status_of(error: BrokerError) -> int:
    if error.code in ("forbidden", "not_yours"):
        return 403
    if isinstance(error, Refusal):
        return error.http_status
    return 503 if isinstance(error, SetupError) or error.code == "archive_busy" else 409


Page = Callable[[Visit], Awaitable[Reply]]


def page(
    path: str | list[str], audience: Audience, method: Literal["GET", "POST"] = "GET"
) -> Callable[[Page], HTTPRouteHandler]:
    """Every route is made here, so none can leave out the session's check or the form's."""

    def routed(answer: Page) -> HTTPRouteHandler:
        async def handle(request: Request[Any, Any, Any]) -> Reply:
            visit = Visit(request)
            try:
                await visit.admit(audience)
                reply = await answer(visit)
                if audience != "signed in":
                    visit.require(audience)  # A role may have ended while the page was made.
                return reply
            except BrokerError as error:
                return await visit.explain(error)
            except Exception:
                log.exception("the page %s failed", answer.__name__)
                failed = Refusal("unavailable", "the page failed unexpectedly", "the host's log says why")
                return await visit.explain(failed)

        return route(path, http_method=method, status_code=200)(handle)

    return routed
