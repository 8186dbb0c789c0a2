"""OAuth's access tokens: each works at one audience and, if it is a client's, under one live grant."""

from typing import TypeVar
from uuid import UUID

from msgspec.structs import replace

from broker.domain.actors import Actor
from broker.domain.errors import Refusal, quoted
from broker.domain.requests import CancelRequest, Request
from broker.domain.tokens import Audience, token_digest
from broker.state.store import Store

R = TypeVar("R", bound=Request)

_PLACES = {"api": "the routes under /v1", "mcp": "/mcp"}


def holder_of(store: Store, token: str, audience: Audience, now: str) -> Actor | None:
    held = store.passes.get(digest := token_digest(token))
    if held is None or held.kind not in _PLACES:
        return None
    if held.kind != audience:
        raise _refused(f"is for another audience, {_PLACES[held.kind]}")
    if held.holder.grant_id and (state := store.grants.chain(held.holder.grant_id)[0].state(now)) != "live":
        raise _refused(f"is of a grant that is {state}")
    if held.ends_at <= now:
        raise _refused("has expired")
    if held.holder.role != "person":
        return held.holder
    return store.people.current(replace(held.holder, rests_on=held.holder.rests_on or digest))


def _refused(why: str) -> Refusal:
    return Refusal("unauthenticated", f"this token {why}", "connect again, or run `broker login`")


def confined(store: Store, client: Actor, request: R) -> R:
    """The request, narrowed to the token's grant. Other grants, and their operations, are not found."""
    if client.grant_id is None or not hasattr(request, "grant_id"):
        return request
    if request.grant_id not in (None, own := UUID(client.grant_id)):
        hint = f"its grant is {quoted(own)}"
        raise Refusal("unknown_grant", f"this token is not for the grant {quoted(request.grant_id)}", hint)
    if isinstance(request, CancelRequest):
        found = store.operations.find((client.id, str(request.operation_id)))
        if found and found[0].grant_id != client.grant_id:
            message = f"there is no operation {quoted(request.operation_id)} under this token's grant"
            raise Refusal("unknown_operation", message)
    return replace(request, grant_id=own)
