"""A workspace's upstream servers: their tools, their health, and the owner's changes to them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from broker.admin import targets
from broker.admin.actions import Act, Action, Actions
from broker.config import Config, load_config
from broker.config.upstreams import Upstream, UpstreamTool, check_name
from broker.domain.actors import Actor
from broker.domain.digests import digest
from broker.domain.errors import SetupError, quoted
from broker.gate.registry import Registry
from broker.gate.tool import Tool
from broker.policy.engine import Policy
from broker.policy.rules import InvalidPolicy, read_files
from broker.review.proof.files import GUARANTEES
from broker.state.upstream_tokens import UpstreamTokens
from broker.upstream.changes import Change, Served, served
from broker.upstream.logins import Named, login_actions
from broker.upstream.per_user import PerUser
from broker.upstream.pins import Definitions, Pins, read_pins
from broker.upstream.review import Review, review
from broker.upstream.settings import configured
from broker.upstream.supervisor import Supervisor, ask_once, load_sdk
from broker.workspace import Workspace

log = logging.getLogger("broker.upstream")

_HEAD_START_S = 3
"""How long a starting host waits to learn which tools to hold back. Calls wait for that in any case."""


class Acceptance(Named):
    digest: str
    """From `review_upstream`."""
    settings: dict[str, UpstreamTool] = {}
    """Written to broker.toml, for each tool, where the owner has set nothing."""


class _Prepared(NamedTuple):
    change: Change
    policy: Policy
    tools: list[Tool]


class Servers:
    """Making this connects to nothing."""

    def __init__(
        self,
        workspace: Workspace,
        config: Config,
        other_tools: list[Tool],
        tokens: UpstreamTokens | None = None,
    ) -> None:
        self._tokens = tokens
        self.workbench_urls: list[str] = []
        """Where people link their accounts. The last is the one that they are told of."""
        self._workspace, self._config, self.other_tools = workspace, config, other_tools
        self._served = {
            check_name(name): served(
                workspace, self._supervisor(name, upstream), upstream, read_pins(workspace, name)
            )
            for name, upstream in config.upstreams.items()
        }
        self._reviewed: dict[str, Definitions] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._registry: Registry

    def tools(self) -> list[Tool]:
        """The other tools, and then the servers'."""
        return self._tools_of(self._served)

    def _tools_of(self, upstreams: dict[str, Served]) -> list[Tool]:
        return [*self.other_tools, *(tool for name in sorted(upstreams) for tool in upstreams[name].tools)]

    def _supervisor(self, name: str, upstream: Upstream) -> Supervisor:
        bounds = self._config.bounds
        if upstream.oauth == "per-user":
            return PerUser(name, upstream, self._workspace, bounds, self._tokens, self._workbench_url)
        return Supervisor(name, upstream, self._workspace, bounds.result_bytes, self._tokens)

    def _workbench_url(self) -> str | None:
        return self.workbench_urls[-1] if self.workbench_urls else None

    def per_user(self) -> dict[str, PerUser]:
        supervisors = (each.supervisor for each in self._served.values())
        return {each.name: each for each in supervisors if isinstance(each, PerUser)}

    def disconnect(self, person: str, upstream: str | None = None) -> None:
        for name, each in self.per_user().items():
            if upstream in (None, name):
                each.disconnect(person)

    @asynccontextmanager
    async def attach(
        self,
        actions: Actions,
        registry: Registry,
        policy_for: Callable[[list[Tool]], Awaitable[Policy]],
        record_configuration: Callable[[Config, Actor, str], None],
    ) -> AsyncIterator[None]:
        self._registry, self._policy_for = registry, policy_for
        self._record_configuration = record_configuration
        assert self._tokens
        self._tokens.on_person_gone.append(self.disconnect)
        actions.add(
            [
                *login_actions(self._workspace, self._tokens, self._logged),
                Action("review_upstream", Named, _report, prepare=self._review),
                Action("retry_upstream", Named, _retried, prepare=self._retry, target=targets.upstream),
                Action("accept_upstream", Acceptance, self._accept, prepare=self._prepare_accept),
                Action("remove_upstream", Named, self._remove, prepare=self._prepare_remove),
            ]
        )
        if accepted := [each for each in self._served.values() if each.pins]:
            await load_sdk()
        for each in accepted:
            self._start(each)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEAD_START_S):
                    for each in accepted:
                        await each.supervisor.tried.wait()
            yield
        finally:
            closing = [each.supervisor.close() for each in self._served.values()]
            await asyncio.gather(*closing, *self._closing, return_exceptions=True)

    def health(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "state": each.supervisor.state if each.pins else "not accepted",
                "tools": len(each.tools),
                "held_back": _held_back(each),
                "problem": _problem(each),
            }
            | (
                each.supervisor.health(each.digests)
                if each.pins and isinstance(each.supervisor, PerUser)
                else {}
            )
            for name, each in self._served.items()
        }

    def _start(self, each: Served) -> None:
        each.supervisor.upstream, each.supervisor.on_listed = each.upstream, self._hide_held_back
        each.supervisor.start()

    def _logged(self, name: str) -> None:
        if each := self._served.get(name):
            each.supervisor.login_changed()

    def _hide_held_back(self) -> None:
        ids = {(f"{name}.{tool}", "") for name, each in self._served.items() for tool in _held_back(each)}
        for name, upstream in self.per_user().items():
            ids |= {(f"{name}.{tool}", who) for tool, who in upstream.held_back(self._served[name].digests)}
        if ids != self._registry.held_back:
            self._registry.hold_back(frozenset(ids))
            if ids:
                log.warning("tools held back: %d; see `broker upstream diff`", len(ids))

    async def _offered(self, name: str, upstream: Upstream) -> Definitions:
        running = self._served.get(name)
        if not (running and running.pins and running.supervisor.serves(upstream)):
            return await ask_once(self._supervisor(name, upstream))
        offered = await running.supervisor.tools()
        if upstream.url or _held_back(running):
            return offered
        # The program may have been upgraded since it started. Some refuse to run twice at once.
        with suppress(SetupError):
            if (
                fresh := await ask_once(self._supervisor(name, upstream))
            ) != running.supervisor.offered_at_start:
                return fresh
        return offered

    async def _review(self, request: Named) -> Review:
        upstream = configured(load_config(self._workspace), request.name)
        offered = self._reviewed[request.name] = await self._offered(request.name, upstream)
        return await asyncio.to_thread(review_in, self._workspace, request.name, upstream, offered)

    async def _retry(self, request: Named) -> object:
        each = self._served.get(name := request.name)
        if not (each and each.pins):
            message = f"no upstream {quoted(name)} has been accepted"
            raise SetupError("upstream_unavailable", message, "`broker upstream list` shows them")
        await each.supervisor.tools()
        return self.health().get(name)

    async def _prepare_accept(self, request: Acceptance) -> _Prepared:
        name = request.name
        if digest(offered := self._reviewed.get(name)) != request.digest or offered is None:
            message = f"the tools of {quoted(name)} are not the ones that were reviewed"
            raise SetupError("stale_review", message, f"run `broker upstream accept {name}` again")
        change = Change(self._workspace, name)
        upstream, running = configured(change.settings.config, name), self._served.get(name)
        _check_domain_is_free(name, self.other_tools)
        if running and running.supervisor.serves(upstream) and running.supervisor.offered == offered:
            supervisor = running.supervisor
        else:
            supervisor = self._supervisor(name, upstream)
        settings = {tool: own.model_dump(exclude_defaults=True) for tool, own in request.settings.items()}
        await asyncio.to_thread(change.accept, supervisor, offered, settings)
        return await self._prepare(change)

    async def _prepare_remove(self, request: Named) -> _Prepared:
        change = Change(self._workspace, request.name)
        change.remove()
        return await self._prepare(change)

    async def _prepare(self, change: Change) -> _Prepared:
        tools = self._tools_of(self._after(change))
        try:
            policy = await self._policy_for(tools)
        except InvalidPolicy as error:
            raise breaks_rules(error) from None
        return _Prepared(change, policy, tools)

    def _after(self, change: Change) -> dict[str, Served]:
        others = {name: each for name, each in self._served.items() if name != change.name}
        return others | ({change.name: change.after} if change.after else {})

    def _accept(self, act: Act, request: Acceptance) -> object:
        """Pin the tools that `review_upstream` last showed, and apply the upstream's table in broker.toml."""
        self._adopt(act)
        try:
            rules_differ = read_files(self._workspace.policies) != self._registry.policy.files
        except SetupError:
            rules_differ = True
        tools = [tool.spec.id for tool in act.prepared.change.after.tools]
        return {"tools": tools, "rules_await_reload": rules_differ}

    def _remove(self, act: Act, request: Named) -> object:
        """Take an upstream away, with its table in broker.toml, its pins, imported secrets and tokens."""
        act.store.upstream_tokens.forget_upstream(request.name)
        self._adopt(act)
        return {"name": request.name}

    def _adopt(self, act: Act) -> None:
        change, policy, tools = act.prepared
        try:
            change.write()
        except OSError as error:
            raise SetupError("not_written", f"cannot write {error.filename}: {error.strerror}") from None
        act.store.database.on_failure(change.undo)
        self._record_configuration(change.settings.config, act.actor, f"upstreams.{change.name}.")
        self._registry.adopt(policy, {tool.spec.id: tool for tool in tools}, "tools_changed")
        act.store.database.after_commit(partial(self._switch, change))

    def _switch(self, change: Change) -> None:
        before, self._served = self._served.get(change.name), self._after(change)
        self._reviewed.pop(change.name, None)
        if before and not (change.after and change.after.supervisor is before.supervisor):
            task = asyncio.create_task(before.supervisor.close(drain=True))
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
        if change.after:
            self._start(change.after)
        self._hide_held_back()
        change.finish()


def _report(act: Act, request: Named) -> object:
    """Ask an upstream for its tools, compare them with the accepted ones, and propose settings."""
    return act.prepared


def _retried(act: Act, request: Named) -> object:
    """Connect to an accepted upstream now, without waiting for the next attempt, and show its health."""
    return act.prepared


def _held_back(each: Served) -> list[str]:
    """The tools that are new, changed or gone."""
    if each.pins is None or each.supervisor.offered is None:
        return []
    pinned = each.digests
    offered = dict(each.supervisor.digests.items() - each.pins.left_out.items())
    names = filter(each.upstream.admits, {*pinned, *offered})
    return sorted(name for name in names if pinned.get(name) != offered.get(name))


def _problem(each: Served) -> str | None:
    if each.pins is None:
        return f"it has no tools until you run `broker upstream accept {each.supervisor.name}`"
    if each.supervisor.login_problem:
        return each.supervisor.login_problem
    if not each.supervisor.problem and (held := _held_back(each)):
        return f"tools held back: {len(held)}; see `broker upstream diff {each.supervisor.name}`"
    return each.supervisor.problem


def review_in(workspace: Workspace, name: str, upstream: Upstream, offered: Definitions) -> Review:
    rules = "\n".join(read_files(workspace.policies).values())
    return review(name, upstream, read_pins(workspace, name) or Pins(), offered, rules)


def _check_domain_is_free(name: str, others: list[Tool]) -> None:
    if any(tool.spec.domain == name for tool in others):
        raise SetupError(
            "invalid_config",
            f"a plug-in or an external tool has the domain {quoted(name)}",
            "rename the upstream",
        )


def breaks_rules(error: InvalidPolicy) -> SetupError:
    if error.findings[0].file.startswith(GUARANTEES):
        message = f"this change of tools would not keep a guarantee, so nothing was changed: {error.message}"
        return SetupError("invalid_policy", message, "first add a rule that keeps it, and reload the rules")
    message = f"this change of tools would invalidate a rule, so nothing was changed: {error.message}"
    return SetupError("invalid_policy", message, "change or remove the rule first, and reload the rules")
