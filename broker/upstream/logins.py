"""Logging in to an upstream, and out. It takes two steps, so the browser may be on any machine."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pydantic import Field

from broker.admin import maintenance, targets
from broker.admin.actions import Act, Action
from broker.config import load_config
from broker.config.models import StrictModel, validate
from broker.domain.actors import OWNER, Actor
from broker.domain.errors import SetupError, quoted
from broker.state.upstream_tokens import UpstreamTokens
from broker.upstream.address import Address, read_address
from broker.upstream.settings import configured
from broker.workspace import Workspace

if TYPE_CHECKING:
    from broker.upstream.oauth import AccountAuth


class Named(StrictModel):
    name: str
    """The upstream's table in broker.toml."""


class Callback(Named):
    callback_url: str = Field(max_length=16384)
    """The address to which the authorization server sent the browser."""


async def perform_stopped(workspace: Workspace, name: str, arguments: dict[str, Any]) -> object:
    """One of the actions, with no host."""
    with maintenance.stopped_state(workspace) as store:
        [action] = [each for each in login_actions(workspace, store.upstream_tokens) if each.name == name]
        assert action.prepare_for
        result = await action.prepare_for(OWNER, validate(action.arguments, arguments))
    async with maintenance.maintenance(workspace, name) as (_, detail):
        detail.arguments = {"name": arguments["name"]}
    return result


def login_actions(
    workspace: Workspace, table: UpstreamTokens, changed: Callable[[str], None] = lambda _: None
) -> list[Action]:
    """`changed` gets an upstream's name. Tokens are stored as they arrive, just ahead of the receipt."""

    async def login(name: str) -> "AccountAuth":
        upstream = configured(load_config(workspace), name)
        if not upstream.oauth:
            hint = f'set `oauth = "shared"` in `[upstreams.{name}]`, which needs a `url`'
            raise SetupError("login_failed", f"the upstream {quoted(name)} does not use OAuth", hint)
        return await login_at(read_address(name, upstream, workspace, table))

    async def start(_: Actor, request: Named) -> object:
        """Begin an OAuth login to an upstream. Returns the URL to open in a browser."""
        return {"url": await (await login(request.name)).start()}

    async def finish(_: Actor, request: Callback) -> object:
        """End the login that `start_upstream_login` began, and keep its tokens."""
        scopes = await (await login(request.name)).finish(request.callback_url)
        changed(request.name)
        return {"scopes": scopes}

    async def end(_: Actor, request: Named) -> object:
        """Forget an upstream's tokens, and ask its authorization server to revoke them."""
        revoked = await (await login(request.name)).end()
        changed(request.name)
        return {"revoked": revoked}

    action = partial(login_action, target=targets.upstream)
    return [
        action("start_upstream_login", Named, start),
        action("finish_upstream_login", Callback, finish),
        action("logout_upstream", Named, end),
    ]


async def login_at(address: Address) -> "AccountAuth":
    made: AccountAuth = await asyncio.to_thread(
        lambda: import_module("broker.upstream.oauth").AccountAuth(address)
    )
    return made


def login_action(
    name: str, arguments: type[Named], work: Callable[[Actor, Any], Awaitable[object]], **fields: Any
) -> Action:
    def report(act: Act, _: Named) -> object:
        return act.prepared

    report.__doc__ = work.__doc__
    return Action(name, arguments, report, prepare_for=work, private=("callback_url",), **fields)
