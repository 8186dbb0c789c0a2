"""An upstream at which each person has an account of their own.

Each has a `Supervisor` to themselves, and so their own tokens, session, list of tools and scrubber. It is
made at their first call, and dropped when it is idle. The owner's login serves only to list the tools.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from broker.config.upstreams import Upstream
from broker.domain.bounds import Bounds
from broker.domain.errors import Failure, SetupError, quoted
from broker.state.upstream_tokens import LINKED, UpstreamTokens
from broker.upstream.address import Address, read_address
from broker.upstream.pins import Definitions
from broker.upstream.supervisor import Supervisor, ask_once
from broker.workspace import Workspace

if TYPE_CHECKING:
    from broker.gate.call import Work


class _Personal(Supervisor):
    """One person's connection."""

    person: str
    how_to_link: str
    uses = 0
    """The calls that hold it, sent or not."""
    idle_timer: asyncio.TimerHandle | None = None

    def why_held_back(self, tool: str) -> tuple[str, str]:
        said = f"{quoted(f'{self.name}.{tool}')} is held back for {quoted(self.person)}"
        return f"{said}: the server does not list it to them as it was accepted", super().why_held_back(tool)[
            1
        ]

    def _login_needed(self) -> Failure:
        message = f"{quoted(self.person)} has to link their account at {quoted(self.name)} again"
        return Failure("login_needed", f"{message}, so the call was not run", self.how_to_link)


class PerUser(Supervisor):
    """It has no connection itself, so it holds no tool back for everyone."""

    def __init__(
        self,
        name: str,
        upstream: Upstream,
        workspace: Workspace,
        bounds: Bounds,
        tokens: UpstreamTokens | None,
        workbench_url: Callable[[], str | None],
    ) -> None:
        super().__init__(name, upstream, workspace, bounds.result_bytes, tokens)
        self._bounds, self._workbench_url = bounds, workbench_url
        self.connections: dict[str, _Personal] = {}
        """By person. The one that was used longest ago is first."""
        self._closing: dict[asyncio.Task[None], _Personal] = {}

    @property
    def state(self) -> str:
        return "per-user"

    def start(self) -> None:
        self.tried.set()

    async def tools(self) -> Definitions:
        """As the server lists them to the owner."""
        return await ask_once(Supervisor(*self._settings()))

    def _settings(self) -> tuple[str, Upstream, Workspace, int, UpstreamTokens | None]:
        return self.name, self.upstream, self._workspace, self._bounds.result_bytes, self._tokens

    async def close(self, *, drain: bool = False) -> None:
        self._closed = True
        for person in list(self.connections):
            self.disconnect(person)
        cut = [] if drain else [connection.close() for connection in self._closing.values()]
        await asyncio.gather(*cut, *self._closing, return_exceptions=True)

    def address_of(self, person: str) -> Address:
        assert person, "that would be the owner's login"
        return read_address(self.name, self.upstream, self._workspace, self._tokens, person)

    def is_linked(self, person: str) -> bool:
        account = self.address_of(person).account
        return bool(account and account.read(LINKED))

    def disconnect(self, person: str) -> None:
        """Calls that were sent still get their answers."""
        if connection := self.connections.pop(person, None):
            if connection.idle_timer:
                connection.idle_timer.cancel()
            task = asyncio.create_task(connection.close(drain=True))
            self._closing[task] = connection
            task.add_done_callback(self._closing.pop)
            self.on_listed()

    @contextmanager
    def connection_for(self, work: "Work") -> Iterator[Supervisor]:
        person = self._person_of(work)
        connection = self.connections.pop(person) if person in self.connections else self._open(person)
        self.connections[person] = connection
        if connection.idle_timer:
            connection.idle_timer.cancel()
        connection.uses += 1
        try:
            yield connection
        finally:
            connection.uses -= 1
            if not connection.uses and self.connections.get(person) is connection:
                later = asyncio.get_running_loop().call_later
                connection.idle_timer = later(self._bounds.account_idle_s, self.disconnect, person)

    def _person_of(self, work: "Work") -> str:
        """A sub-grant has its parent's `on_behalf_of`. A signed user must name one person, to the letter."""
        store = work.store
        row = store.operations[work.key]
        if person := store.grants.chain(row.grant_id)[0].on_behalf_of:
            return person
        hint = "use a grant that acts for a person"
        if (user := row.user) and self.upstream.signed_users:
            match = store.people.matching(user)
            if match and match.tenant == user.tenant and user.id in (match.name, match.email):
                return match.name
            hint = f"no person has the tenant of {quoted(user.id)}, and exactly that name or address"
        elif user:
            hint += f", or have the owner set `signed_users` in `[upstreams.{self.name}]`"
        message = f"{quoted(self.name)} uses each person's own account, and this call acts for no person"
        raise Failure("login_needed", message, f"{hint}; {self._how_to_link()}")

    def _how_to_link(self) -> str:
        page = f"at {url}/accounts, or " if (url := self._workbench_url()) else ""
        command = f"`broker upstream login {self.name} --credential FILE`"
        return f"the person links an account {page}with {command}; then send a new request"

    def _open(self, person: str) -> _Personal:
        try:
            if not self.is_linked(person):
                message = f"{quoted(person)} has linked no account at {quoted(self.name)}"
                raise Failure("login_needed", f"{message}, so the call was not sent", self._how_to_link())
            self.problem = None
        except SetupError as error:
            self.problem = error.message
        if self.problem or self._closed:
            raise self._unavailable("is not available, so the call was not sent")
        if len(self.connections) >= (bound := self._bounds.account_connections):
            if (idle := next((each for each in self.connections.values() if not each.uses), None)) is None:
                raise self._unavailable(f"is in use by {bound} people at once, so the call was not sent")
            self.disconnect(idle.person)
        connection = _Personal(*self._settings())
        connection.person, connection.how_to_link = person, self._how_to_link()
        connection.on_listed = self.on_listed
        connection.start()
        return connection

    def held_back(self, pins: dict[str, str]) -> list[tuple[str, str]]:
        """Each tool that the server does not list as pinned, with the connected person who was told so."""
        listed = (each for each in self.connections.values() if each.offered is not None)
        return [
            (tool, each.person) for each in listed for tool in pins if each.digests.get(tool) != pins[tool]
        ]

    def health(self, pins: dict[str, str]) -> dict[str, Any]:
        """A lapsed link is its person's to mend, and no problem of the upstream's."""
        assert self._tokens
        held, connections = self.held_back(pins), self.connections.values()
        down = next((each for each in connections if each.state == "down"), None)
        problem = self.problem or (down and f"it is down for {quoted(down.person)}: {down.problem}")
        if not problem and (people := sorted({person for _, person in held})):
            more = f" and {len(people) - 3} more" if people[3:] else ""
            problem = f"tools are held back for {', '.join(map(quoted, people[:3]))}{more}"
        return {
            "held_back": sorted({tool for tool, _ in held}),
            "problem": problem,
            "linked": self._tokens.count_linked(self.name),
            "connected": sum(each.state == "up" for each in connections),
        }
