"""A running broker, less its transports."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import Any

from broker.admin import maintenance
from broker.admin.actions import Act, Action, Actions, NoArguments
from broker.admin.grants import grant_actions
from broker.admin.oversight import oversight_actions
from broker.admin.people import PEOPLE_ACTIONS
from broker.admin.watching import Watching
from broker.audit.mover import Mover
from broker.config import Config, load_config
from broker.config.secrets import read_secret
from broker.domain.errors import quoted
from broker.domain.tools import Catalog
from broker.gate.clock import Clock
from broker.gate.core import Core
from broker.gate.gate import Gate
from broker.gate.housekeeping import Housekeeping
from broker.gate.tool import Tool
from broker.gate.users import FrontEnds
from broker.host.catalog import builtin_tools, catalog_of, load_tasks
from broker.host.people import attach_people
from broker.lock import locked
from broker.policy.engine import Policy, load_policy
from broker.policy.rules import InvalidPolicy
from broker.simulation.runner import Runner
from broker.state.store import Store
from broker.tools.experiments import experiment_actions
from broker.upstream.servers import OutsideTools
from broker.workspace import Workspace


class Host:
    def __init__(
        self, workspace: Workspace, config: Config, store: Store, clock: Clock, extra_tools: Iterable[Tool]
    ) -> None:
        self.workspace = workspace
        self.config = config
        self.store = store
        self.tasks = load_tasks(workspace, config)
        self.runner = Runner(config.simulation.workers, config.simulation.scheduler)
        self.fixed_tools = [*builtin_tools(workspace, config, self.tasks, self.runner), *extra_tools]
        """The tools that stay the same while the host runs."""
        self.outside = OutsideTools(workspace, config)
        tools = {tool.spec.id: tool for tool in [*self.fixed_tools, *self.outside.tools()]}
        policy = self._first_policy(tools.values())
        self.core = Core(store, clock, config.bounds, policy, tools, str(workspace.root))
        self.gate = Gate(self.core, self._front_ends())
        self.watching = Watching(self.core)
        self.housekeeping = Housekeeping(self.core, self.gate.approvals)
        self.mover = Mover(workspace, self.core)
        self.health_checks: dict[str, Callable[[], object]] = {
            "archive": self.mover.health,
            "state": lambda: {"problem": store.database.fault},
            "policy_digest": lambda: self.core.policy.digest,
            "running": lambda: len(self.gate.running),
            "waiting": store.items.count,
        }
        """What the owner's `status` shows, by name."""
        self.actions = Actions(self.gate)
        self.actions.add(grant_actions(self.tasks))
        self.actions.add(oversight_actions(self.actions, self.tasks, self.health))
        self.actions.add([*PEOPLE_ACTIONS, *experiment_actions(self.tasks)])
        self.actions.add([Action("reload_policy", NoArguments, _reload_policy, prepare=self._read_policy)])

    def catalog(self, tools: Iterable[Tool]) -> Catalog:
        return catalog_of(tools, self.tasks, self.store.people.groups())

    def health(self) -> dict[str, Any]:
        return {name: check() for name, check in self.health_checks.items()}

    def _first_policy(self, tools: Iterable[Tool]) -> Policy:
        try:
            return load_policy(self.workspace.policies, self.catalog(tools))
        except InvalidPolicy as error:
            for name, health in self.outside.health().items():
                if health["state"] == "not accepted" and f"{name}." in error.message:
                    error.hint = f"its tools exist only after `broker upstream accept {name}`"
            raise

    async def _read_policy(self, _: NoArguments) -> Policy:
        catalog = self.catalog(self.core.tools.values())
        return await asyncio.to_thread(load_policy, self.workspace.policies, catalog)

    def _front_ends(self) -> FrontEnds:
        keys: dict[str, tuple[str, str]] = {
            name: (end.algorithm, read_secret(end.key, self.workspace, f"the front end {quoted(name)}"))
            for name, end in self.config.front_ends.items()
        }
        return FrontEnds(keys, self.config.bounds.user_context_s)


def _reload_policy(act: Act, _: NoArguments) -> object:
    """Swap in the rules that are in the workspace now. A set with a fault changes nothing."""
    previous, policy = act.core.policy, act.prepared
    act.core.adopt(policy, act.core.tools, "policy_reloaded")
    return {"policy_digest": policy.digest, "previous_digest": previous.digest, "rules": len(policy.rules)}


@asynccontextmanager
async def background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


@asynccontextmanager
async def open_host(
    workspace: Workspace, *, clock: Clock | None = None, extra_tools: Iterable[Tool] = ()
) -> AsyncIterator[Host]:
    """Everything is checked before anything is written. On leaving, parts stop in the opposite order."""
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(workspace))
        workspace.host_file.unlink(missing_ok=True)
        config = load_config(workspace)
        maintenance.make_if_new(workspace)
        store = stack.enter_context(closing(Store(workspace.state)))
        maintenance.check_identity(workspace, store)
        host = Host(workspace, config, store, clock or Clock(), extra_tools)
        core = host.core
        await host.mover.check()

        stack.push_async_callback(host.mover.close)
        stack.push_async_callback(host.runner.close)
        maintenance.ensure_owner(workspace, store, core.ledger, core.clock.now())
        await core.database.durable()
        await stack.enter_async_context(attach_people(host))
        await stack.enter_async_context(host.outside.attach(host))
        stack.push_async_callback(host.gate.running.close)
        with core.database:
            core.adopt(core.policy, core.tools, "started")
            host.gate.running.recover()
        await core.database.durable()
        await stack.enter_async_context(background(host.mover.run()))
        await stack.enter_async_context(background(host.housekeeping.run()))
        stack.callback(core.signals.close)
        yield host
