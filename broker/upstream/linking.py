"""A person's own actions on their accounts at `per-user` upstreams. No argument can name another person."""

from collections.abc import Callable, Hashable
from functools import partial

from broker.admin.actions import Act, Action, NoArguments
from broker.domain.actors import Actor
from broker.domain.errors import Failure, Refusal, invalid, nearest, quoted
from broker.state.store import Store
from broker.state.upstream_tokens import LINKED
from broker.upstream.logins import Callback, Named, login_action, login_at
from broker.upstream.per_user import PerUser
from broker.upstream.servers import Servers


class StartLink(Named):
    workbench: str | None = None
    """The Workbench's address, for the browser to return to. Default: the upstream's redirect URI."""


class Linking:
    def __init__(
        self, servers: Servers, store: Store, count_attempt: Callable[[str, Hashable], None]
    ) -> None:
        self._servers, self._store, self._count_attempt = servers, store, count_attempt

    def actions(self) -> list[Action]:
        def list_accounts(act: Act, _: NoArguments) -> object:
            """The upstreams at which each person has an account, and whether yours is linked."""
            return {"accounts": self.accounts_of(act.actor)}

        action = partial(login_action, for_people=True)
        return [
            Action("list_accounts", NoArguments, list_accounts, for_people=True),
            action("start_account_link", StartLink, self._start),
            action("finish_account_link", Callback, self._finish),
            action("unlink_account", Named, self._unlink),
        ]

    def accounts_of(self, actor: Actor) -> dict[str, str]:
        """The owner has none, since no call acts for the owner."""

        def state(upstream: PerUser) -> str:
            connection = upstream.connections.get(actor.id)
            if connection and connection.login_problem:
                return "needs login"
            return "linked" if upstream.is_linked(actor.id) else "not linked"

        return (
            {} if actor.is_owner else {name: state(each) for name, each in self._servers.per_user().items()}
        )

    def _upstream(self, actor: Actor, name: str) -> PerUser:
        if actor.is_owner:
            hint = f"use a person's credential; `broker upstream login {name}` lets you list the tools"
            raise Failure("login_failed", "no call acts for the owner, who has no account to link", hint)
        if self._store.people.get(actor.id) is None:
            raise Refusal("unauthenticated", "you were removed from this workspace")
        if name not in (known := self._servers.per_user()):
            message = f"there is no upstream {quoted(name)} at which people link their own accounts"
            raise Refusal("not_found", message, nearest(name, known))
        self._count_attempt("changes of linked accounts", actor.id)
        return known[name]

    async def _start(self, actor: Actor, request: StartLink) -> object:
        """Begin to link your own account at a `per-user` upstream. Returns the URL to open in a browser."""
        upstream, back = self._upstream(actor, request.name), None
        if request.workbench:
            if request.workbench not in self._servers.workbench_urls:
                raise invalid(f"{quoted(request.workbench)} is not an address of this Workbench")
            back = f"{request.workbench}/accounts/{request.name}/callback"
            back += "" if upstream.upstream.oauth_client.issuer else "/{issuer_hash}"
        return {"url": await (await login_at(upstream.address_of(actor.id))).start(back)}

    async def _finish(self, actor: Actor, request: Callback) -> object:
        """End the link that you began with `start_account_link`. Calls that act for you then use it."""
        address = self._upstream(actor, request.name).address_of(actor.id)
        assert address.account
        scopes = await (await login_at(address)).finish(request.callback_url)
        self._servers.disconnect(actor.id, request.name)  # Its session may be of another account of theirs.
        await address.account.write(LINKED, "yes")
        return {"scopes": scopes}

    async def _unlink(self, actor: Actor, request: Named) -> object:
        """Forget your tokens for a `per-user` upstream, and ask its authorization server to revoke them."""
        address = self._upstream(actor, request.name).address_of(actor.id)
        assert address.account
        self._servers.disconnect(actor.id, request.name)
        await address.account.write(LINKED, None)  # No call is sent while a slow server revokes them.
        return {"revoked": await (await login_at(address)).end()}
