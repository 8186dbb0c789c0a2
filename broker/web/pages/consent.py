"""OAuth's authorization endpoint, where a person gives an application a grant from an offer."""

from urllib.parse import urlsplit

from broker.domain.errors import BrokerError, Failure, Refusal
from broker.people.applications import is_loopback
from broker.people.authorization import Asking, once_each
from broker.web.site import POLICY_FOR_LEAVING
from broker.web.visit import Reply, Visit, leave, page, status_of


async def _asking(visit: Visit) -> Asking:
    return await visit.host.authorization.asking(once_each(visit.query.multi_items()))


async def _show(visit: Visit, asking: Asking, error: BrokerError | None, back: str | None = None) -> Reply:
    client_id = asking.fields["client_id"]
    reply = await visit.show(
        "consent.html",
        status_code=status_of(error) if error else 200,
        asking=asking,
        publisher=urlsplit(client_id).netloc if client_id.startswith("https://") else None,
        is_local=is_loopback(asking.redirect_uri),
        choices=visit.host.offers.open_to(visit.actor),
        session_s=visit.host.sign_ins.session_s,
        error=error,
        back=back,
    )
    reply.set_header("content-security-policy", POLICY_FOR_LEAVING)
    return reply


@page("/authorize", "signed in")
async def ask_for_consent(visit: Visit) -> Reply:
    asking = await _asking(visit)
    try:
        visit.host.authorization.audience(asking)
    except Refusal as refusal:
        back = asking.answer(error=refusal.code, error_description=refusal.message)
        # Anyone can register any address, so the browser goes to another machine only at the person's word.
        return leave(back) if is_loopback(asking.redirect_uri) else await _show(visit, asking, refusal, back)
    return await _show(visit, asking, None)


@page("/authorize", "signed in", "POST")
async def give_consent(visit: Visit) -> Reply:
    asking, server = await _asking(visit), visit.host.authorization
    if visit.typed("decision") != "allow":
        return leave(asking.answer(error="access_denied", error_description="the person declined"))
    try:
        visit.host.attempts.count("consents", str(visit.actor))
        return leave(await server.consent(visit.actor, asking, visit.typed("offer"), visit.typed("stamp")))
    except (Refusal, Failure) as error:
        return await _show(visit, asking, error)
