"""Signing in and out, the static files, and the answer to a path that leads nowhere."""

import re
import secrets
from pathlib import Path
from typing import Any
from uuid import uuid4

from litestar import Request, Response

from broker.domain.errors import Refusal, invalid, quoted
from broker.domain.requests import OwnerRequest
from broker.domain.tokens import TOKEN, token_digest
from broker.people.authorization import once_each
from broker.people.members import state_of, wanted_path
from broker.people.sign_ins import LINK_S
from broker.web.visit import Reply, Visit, leave, page, status_of

_STATIC = Path(__file__).parents[1] / "static"
_TYPES = {"style.css": "text/css", "script.js": "text/javascript", "icon.svg": "image/svg+xml"}
_OWN_PATH = re.compile(r"(/[A-Za-z0-9-]+)+|/authorize\?[\w.~%&=+-]*", re.ASCII)
_CALLBACK = "/sign-in/callback"
_COOKIE_BYTES = 3900


async def _turn_away(visit: Visit, problem: str, then: str) -> Reply:
    visit.refused(Refusal("unauthenticated", problem))
    return await visit.ask_to_sign_in(problem, then)


async def _enter(visit: Visit, link_secret: str, then: str) -> Reply:
    base = visit.site.new_base()
    if (secret := await visit.host.sign_ins.redeem(link_secret, base)) is None:
        return await _turn_away(visit, "This link was already used, or its ten minutes are over.", "/")
    return _with_session(visit, secret, base, then)


def _with_session(visit: Visit, secret: str, base: str, then: str) -> Reply:
    sign_ins, site = visit.host.sign_ins, visit.site
    visit.base = base
    reply = visit.go(then if _OWN_PATH.fullmatch(then) else "/")
    # Lax, so that a webhook's link in a chat or a mail finds its reader signed in.
    reply.set_cookie(
        site.cookie, secret, sign_ins.session_s, path=base or "/", secure=site.public, httponly=True
    )
    return reply


@page("/sign-in/{secret:str}", "anyone")
async def follow_link(visit: Visit) -> Reply:
    return await _enter(visit, visit.segment("secret"), "/")


def _memo_cookie(visit: Visit, state: str) -> str:
    """One for each sign-in under way, so that two tabs do not spoil each other's."""
    return f"{visit.site.cookie}-{token_digest(state).hex()[:12]}"


async def _not_signed_in(visit: Visit, refusal: Refusal, then: str) -> Reply:
    visit.refused(refusal)
    said = str(refusal)
    return await visit.ask_to_sign_in(f"{said[0].upper()}{said[1:]}.", then, status_of(refusal))


@page("/sign-in/provider", "anyone")
async def go_to_provider(visit: Visit) -> Reply:
    site, then = visit.site, visit.query.get("then", "/")
    try:
        visit.host.attempts.count("sign-ins", visit.address)
        address, memo = await visit.host.members.start(site.url + _CALLBACK, then)
        if len(memo) > _COOKIE_BYTES:
            raise invalid("the address that you came from is too long to return to")
    except Refusal as refusal:
        return await _not_signed_in(visit, refusal, then)
    reply, path = leave(address), "/" if site.public else _CALLBACK
    reply.set_cookie(
        _memo_cookie(visit, state_of(memo)), memo, LINK_S, path=path, secure=site.public, httponly=True
    )
    return reply


@page(_CALLBACK, "anyone")
async def return_from_provider(visit: Visit) -> Reply:
    site, base, cookie = visit.site, visit.site.new_base(), _memo_cookie(visit, visit.query.get("state", ""))
    memo = visit.cookies.get(cookie, "")
    try:
        visit.host.attempts.count("answers from the provider", visit.address)
        answer = once_each(visit.query.multi_items())
        secret = await visit.host.members.finish(site.url + _CALLBACK, memo, answer, base)
        reply = _with_session(visit, secret, base, wanted_path(memo))
    except Refusal as refusal:
        reply = await _not_signed_in(visit, refusal, wanted_path(memo))
    reply.set_cookie(cookie, "", max_age=0, path="/" if site.public else _CALLBACK, secure=site.public)
    return reply


@page("/sign-in", "anyone")
async def sign_in_page(visit: Visit) -> Reply:
    return await visit.ask_to_sign_in(None, "/")


@page("/sign-in", "anyone", "POST")
async def present_credential(visit: Visit) -> Reply:
    """Only over HTTPS, and only for people: the owner's token is never to be typed into a browser."""
    try:
        visit.host.attempts.count("sign-ins", visit.address)
    except Refusal as refusal:
        return await _not_signed_in(visit, refusal, visit.typed("then"))
    token = TOKEN.search(visit.typed("credential")) if visit.site.public else None
    actor = visit.host.sign_ins.person_holding(token[0]) if token else None
    if actor is None:
        problem = "This is not the credential of one of this workspace's people."
        return await _turn_away(visit, problem, visit.typed("then"))
    secret = secrets.token_urlsafe()
    arguments = {"link_sha256": token_digest(secret).hex()}
    request = OwnerRequest(request_id=uuid4(), action="open_workbench", arguments=arguments)
    await visit.host.actions.perform(actor, request)
    return await _enter(visit, secret, visit.typed("then"))


@page("/sign-out", "signed in", "POST")
async def sign_out(visit: Visit) -> Reply:
    await visit.host.sign_ins.end(visit.sign_in)
    site, reply = visit.site, visit.go("/")
    reply.set_cookie(site.cookie, "", max_age=0, path=visit.base or "/", secure=site.public, httponly=True)
    reply.set_header("clear-site-data", '"storage"')
    return reply


async def _static(visit: Visit, name: str) -> Reply:
    if name not in _TYPES:
        raise Refusal("not_found", f"there is no file {quoted(name)}")
    return Response(await visit.bench.off_loop((_STATIC / name).read_bytes), media_type=_TYPES[name])


@page("/static/{name:str}", "anyone")
async def static_file(visit: Visit) -> Reply:
    return await _static(visit, visit.segment("name"))


@page("/favicon.ico", "anyone")
async def favicon(visit: Visit) -> Reply:
    """Browsers ask here when what they show names no icon, such as /llms.txt or a plot."""
    return await _static(visit, "icon.svg")


@page("/{rest:path}", "anyone")
async def nowhere(visit: Visit) -> Reply:
    return await visit.explain(Refusal("not_found", f"there is no page {quoted(visit.path)}"))


def part_of_a_route(request: Request[Any, Any, Any], _: Exception) -> Reply:
    """The router does not go back to `nowhere` from a path that starts like another's."""
    text = f"There is no page {quoted(request.scope['path'])}. If you followed a link, it may be cut short."
    return Response(text, status_code=404, media_type="text/plain")
