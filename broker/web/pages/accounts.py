"""Where a person links their own accounts at upstreams, and unlinks them."""

from urllib.parse import urlencode
from uuid import uuid4

from broker.domain.errors import Failure, quoted
from broker.web.site import POLICY_FOR_LEAVING
from broker.web.visit import Reply, Visit, leave, page


@page("/accounts", "signed in")
async def accounts(visit: Visit) -> Reply:
    reply = await visit.show("accounts.html", accounts=visit.host.linking.accounts_of(visit.actor))
    reply.set_header("content-security-policy", POLICY_FOR_LEAVING)
    return reply


@page("/accounts/{name:str}/link", "signed in", "POST")
async def link(visit: Visit) -> Reply:
    begun = await visit.act("start_account_link", name=visit.segment("name"), workbench=visit.site.url)
    return leave(begun["url"])


@page(["/accounts/{name:str}/callback", "/accounts/{name:str}/callback/{issuer:str}"], "signed in")
async def return_from_upstream(visit: Visit) -> Reply:
    """`state` stands in for a form's token: it opens only in the account of whoever began the link."""
    name, address = visit.segment("name"), f"{visit.site.url}{visit.path}"
    visit.form["request_id"] = str(uuid4())
    try:
        query = urlencode(list(visit.query.multi_items()))
        await visit.act("finish_account_link", name=name, callback_url=f"{address}?{query}")
    except Failure as failure:
        return visit.go("/accounts", f"Nothing was linked: {failure}.", "bad")
    return visit.go("/accounts", f"Your account at {quoted(name)} is linked.")


@page("/accounts/{name:str}/unlink", "signed in", "POST")
async def unlink(visit: Visit) -> Reply:
    name = visit.segment("name")
    revoked = (await visit.act("unlink_account", name=name))["revoked"]
    rest = "" if revoked else " Its server did not revoke the tokens, so you may want to do that there."
    return visit.go("/accounts", f"Your account at {quoted(name)} is unlinked.{rest}")
