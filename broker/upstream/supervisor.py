"""Keeps one upstream connected, and sends each call to it at most once."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from broker.config.upstreams import Upstream
from broker.domain.digests import digest
from broker.domain.errors import Failure, SetupError, outcome_unknown, quoted
from broker.upstream.address import Address, read_address
from broker.upstream.caller import Caller
from broker.upstream.faults import LoginNeeded, NotSent, TurnedAway, Unanswered
from broker.upstream.offerings import with_offerings
from broker.upstream.pins import Definitions, by_name
from broker.workspace import Workspace

if TYPE_CHECKING:
    from broker.gate.call import Work
    from broker.state.upstream_tokens import UpstreamTokens
    from broker.upstream.channel import Channel

log = logging.getLogger("broker.upstream")

_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 300
_PAUSE_FOR_A_CALL_S = 1
"""A call cuts a longer pause to this."""
_STEADY_S = 10
"""A connection that lasted this long starts the back-off afresh."""
_SIGN_OF_LIFE_S = 3
"""After a call timed out, a server that cannot list its tools this quickly is taken to hang."""
_BETWEEN_LISTS_S = 0.05


async def load_sdk() -> None:
    """It takes over a second, which the event loop cannot spare."""
    await asyncio.to_thread(import_module, "broker.upstream.channel")


class Supervisor:
    person = ""
    """Whose account the connection uses. Nobody's is the shared one."""

    def __init__(
        self,
        name: str,
        upstream: Upstream,
        workspace: Workspace,
        result_bytes: int,
        tokens: "UpstreamTokens | None" = None,
    ) -> None:
        self._tokens = tokens
        self.name, self.upstream, self._workspace = name, upstream, workspace
        self._message_bytes = max(result_bytes, 1 << 20) + (64 << 10)
        self.offered: Definitions | None = None
        """The server's tools when it last listed them."""
        self.digests: dict[str, str] = {}
        self.offered_at_start: Definitions | None = None
        self.tried = asyncio.Event()
        """Set once the first attempt to connect has an outcome."""
        self.problem: str | None = None
        self.login_problem: str | None = None
        """A server that is up may have one too, if only some of its calls want a login or a wider one."""
        self.on_listed: Callable[[], None] = lambda: None
        self._address: Address | None = None
        self._channel: Channel | None = None
        """Set only while the list of tools is known to be current."""
        self._waiting: list[asyncio.Future[Channel | None]] = []
        self._wanted, self._doubted, self._idle = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._may_hang = self._closed = False
        self._calls = 0
        self._task: asyncio.Task[None] | None = None

    @property
    def state(self) -> str:
        if self._channel or not self.problem:
            return "up" if self._channel else "starting"
        return "needs login" if self.login_problem else "down"

    def login_changed(self) -> None:
        self.problem = self.login_problem = None
        self._doubt()
        self._wanted.set()

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._keep())

    async def close(self, *, drain: bool = False) -> None:
        self._closed = True
        self._release(None)
        try:
            if drain and self._calls:
                self._idle.clear()
                await self._idle.wait()
        finally:
            if self._task:
                self._task.cancel()
                await asyncio.gather(self._task, return_exceptions=True)

    def serves(self, upstream: Upstream) -> bool:
        """Whether this is the connection that `upstream` and its secrets, as they are now, would give."""
        if (upstream.origin, upstream.ca) != (self.upstream.origin, self.upstream.ca):
            return False
        if (upstream.resources, upstream.prompts) != (self.upstream.resources, self.upstream.prompts):
            return False
        try:
            return self._address in (None, read_address(self.name, upstream, self._workspace))
        except SetupError:
            return False

    def first_held_back(self, pins: dict[str, str]) -> str | None:
        changed = (name for name, pinned in pins.items() if self.digests.get(name) != pinned)
        return None if self.offered is None else next(changed, None)

    def why_held_back(self, tool: str) -> tuple[str, str]:
        return (
            f"{quoted(f'{self.name}.{tool}')} is held back: its server has changed it since it was accepted",
            f"the owner reviews it with `broker upstream diff {self.name}`",
        )

    def connection_for(self, work: "Work") -> AbstractContextManager["Supervisor"]:
        assert self.upstream.oauth != "per-user", "the owner's login only lists such a server's tools"
        return nullcontext(self)

    async def tools(self) -> Definitions:
        """Asks the server anew."""
        self.start()
        if self._channel:
            self._doubt()
        try:
            async with asyncio.timeout(2 * self.upstream.start_timeout_s + _SIGN_OF_LIFE_S):
                channel = await self._next_channel()
        except TimeoutError:
            channel = None
        if channel is None or self.offered is None:
            if self.login_problem:
                raise SetupError("login_needed", f"the upstream {quoted(self.name)}: {self.login_problem}")
            message = f"the upstream {quoted(self.name)} is not available: {self.problem or 'it is busy'}"
            raise SetupError("upstream_unavailable", message, "check its table in broker.toml")
        return self.offered

    async def call(
        self, work: "Work", pins: dict[str, str], method: str, params: dict[str, Any], timeout_s: float
    ) -> dict[str, Any]:
        """Sends it only while the definitions in `pins` have those digests.

        Raises Failure if the call certainly had no effect, else OutcomeUnknown or Oversized.
        """
        for _ in range(2):
            work.unsent = True
            if self._closed or (channel := self._channel or await self._channel_within(timeout_s)) is None:
                break
            if tool := self.first_held_back(pins):
                raise Failure("tool_changed", *self.why_held_back(tool))
            self._calls += 1
            work.unsent = False
            try:
                async with asyncio.timeout(timeout_s) as limit:
                    return await channel.send(method, params, Caller(work, self.name, limit))
            except NotSent:
                self._doubt()
            except LoginNeeded as fault:
                self._note_login(fault)
                self._doubt()
                break
            except TurnedAway as fault:
                self._doubt()
                raise self._unavailable(f"refused the call: {fault}") from None
            except Unanswered as fault:
                self._doubt()
                raise outcome_unknown(str(fault)) from None
            except TimeoutError:
                self._may_hang = True
                self._doubt()
                raise outcome_unknown(f"no answer came in {timeout_s:g} seconds") from None
            finally:
                self._calls -= 1
                if not self._calls:
                    self._idle.set()
        if self.login_problem:
            raise self._login_needed()
        raise self._unavailable("is not available, so the call was not sent")

    def _login_needed(self) -> Failure:
        message = f"the upstream {quoted(self.name)} needs a login, so the call was not run"
        hint = f"the owner runs `broker upstream login {self.name}`; then send a new request"
        return Failure("login_needed", message, hint)

    def _note_login(self, cause: BaseException) -> None:
        fix = f"run `broker upstream login {self.name}`"
        self.login_problem = f"{cause}; {fix}" if isinstance(cause, LoginNeeded) else None

    def _unavailable(self, what: str) -> Failure:
        hint = "try again later, as a new request; the owner finds the cause with `broker upstream list`"
        return Failure("upstream_unavailable", f"the upstream {quoted(self.name)} {what}", hint)

    async def _channel_within(self, timeout_s: float) -> "Channel | None":
        with suppress(TimeoutError):
            async with asyncio.timeout(max(timeout_s, self.upstream.start_timeout_s)):
                return await self._next_channel()
        return None

    def _next_channel(self) -> "asyncio.Future[Channel | None]":
        """The outcome of the attempt that is under way, or of the next."""
        self._waiting.append(asyncio.get_running_loop().create_future())
        self._wanted.set()
        return self._waiting[-1]

    def _release(self, channel: "Channel | None") -> None:
        waiting, self._waiting = self._waiting, []
        self._wanted.clear()
        self.tried.set()
        for waiter in waiting:
            if not waiter.done():
                waiter.set_result(channel)

    def _doubt(self) -> None:
        """Calls wait until the server has listed its tools again."""
        self._channel = None
        self._doubted.set()

    async def _keep(self) -> None:
        await load_sdk()
        from broker.upstream.transports import explain, root_of

        pause_s = _FIRST_PAUSE_S
        while not self._closed:
            began, listed_before = time.monotonic(), self.offered
            try:
                await self._connect_and_watch()
            except Exception as error:
                reason = self._address.scrubber.text(explain(error)) if self._address else explain(error)
                self._note_login(root_of(error))
                self.problem = quoted(reason, 1200)[1:-1]
                log.warning("the upstream %s is down; `broker upstream list` gives the cause", self.name)
            if self._closed:
                return
            if self.offered is listed_before:
                self._release(None)
            elif time.monotonic() - began > _STEADY_S:
                pause_s = _FIRST_PAUSE_S
            await asyncio.sleep(min(pause_s, _PAUSE_FOR_A_CALL_S))
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_s - _PAUSE_FOR_A_CALL_S):
                    await self._wanted.wait()
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _connect_and_watch(self) -> None:
        from broker.upstream.channel import connect

        address = read_address(self.name, self.upstream, self._workspace, self._tokens, self.person)
        self._address = address
        patience_s = self.upstream.start_timeout_s
        async with connect(self.name, address, self._message_bytes, patience_s, self._doubt) as channel:
            self.offered_at_start = None
            try:
                while True:
                    began_s = time.thread_time()
                    await self._list(channel, patience_s)
                    # A server that keeps announcing changes must not keep the host busy.
                    rested_at = time.monotonic() + min(3 * (time.thread_time() - began_s), _SIGN_OF_LIFE_S)
                    await self._doubted.wait()
                    await asyncio.sleep(max(_BETWEEN_LISTS_S, rested_at - time.monotonic()))
                    patience_s = _SIGN_OF_LIFE_S if self._may_hang else self.upstream.timeout_s
            finally:
                self._channel = None

    async def _list(self, channel: "Channel", patience_s: float) -> None:
        """A failure here is the only cause of a restart, and it does not count while a call is under way.

        No new call is sent meanwhile, so a server that hangs is restarted once the last has had its time.
        """
        while True:
            self._doubted.clear()
            self._may_hang = False
            try:
                async with asyncio.timeout(patience_s):
                    tools = by_name(await channel.tools())
                    prompts = await channel.prompts() if self.upstream.prompts else []
                    self._listed(with_offerings(tools, prompts, self.upstream))
                break
            except Exception:
                if not self._calls:
                    raise
            await asyncio.sleep(_FIRST_PAUSE_S)
        self._channel = None if self._doubted.is_set() else channel
        self._release(channel)

    def _listed(self, offered: Definitions) -> None:
        self.login_problem = None if self.problem else self.login_problem
        self.offered, self.problem = offered, None
        self.offered_at_start = self.offered_at_start or offered
        self.digests = {name: digest(definition) for name, definition in offered.items()}
        self.on_listed()


async def ask_once(supervisor: Supervisor) -> Definitions:
    try:
        return await supervisor.tools()
    finally:
        await supervisor.close()
