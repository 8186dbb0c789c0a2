"""A running broker, less its transports."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from typing import Any

from broker.admin import maintenance
from broker.admin.actions import Action, Actions
from broker.admin.clock import RESET_CLOCK, clock_health
from broker.admin.erasure import Eraser
from broker.admin.grant_list import GrantList
from broker.admin.grants import grant_actions
from broker.admin.implied import Implied
from broker.admin.oversight import oversight_actions
from broker.admin.people import PEOPLE_ACTIONS, reload_roles_action
from broker.admin.roles import Authority, Roles
from broker.admin.tallies import RESET_TALLY
from broker.admin.views import Views
from broker.admin.watching import Watching
from broker.audit.feed import Feed
from broker.audit.mover import Mover
from broker.audit.recount import Recount
from broker.config import Config, load_config
from broker.config.state import state_of
from broker.domain.actors import HOST
from broker.domain.errors import Refusal
from broker.domain.receipts import Detail
from broker.domain.tools import Catalog
from broker.gate.clock import Clock
from broker.gate.gate import Gate
from broker.gate.housekeeping import Housekeeping
from broker.gate.tool import Tool
from broker.host.catalog import catalog_of, fixed_tools, load_tasks
from broker.host.configuration import Configuration, front_ends_of, require_settings_in_force
from broker.host.connections import Connections
from broker.host.proposals import Proposals
from broker.host.refusals import Refusals
from broker.host.reloading import reload_tools_action
from broker.host.rule_changes import RuleChanges, finish_writing
from broker.host.sharing import adopt_files, describe_hosts
from broker.lock import locked
from broker.people.answers import answer_action, post_if_unhandled
from broker.people.attempts import Attempts
from broker.people.authorization import Authorization
from broker.people.conversations import Conversations
from broker.people.members import Members
from broker.people.messages import CONVERSATION_ACTIONS
from broker.people.offers import Offers
from broker.people.sign_ins import SignIns
from broker.people.webhooks import RetryWebhooks, Webhooks
from broker.policy.engine import Policy, load_policy
from broker.policy.rules import InvalidPolicy
from broker.simulation.runner import Runner
from broker.state.store import Store
from broker.state.teams import PROVIDER_TOKENS
from broker.tools.experiments import experiment_actions
from broker.upstream.accounts import Account
from broker.upstream.linking import Linking
from broker.upstream.servers import Servers
from broker.workspace import Workspace

log = logging.getLogger(__name__)


class Host:
    def __init__(
        self, workspace: Workspace, config: Config, store: Store, clock: Clock, extra_tools: Iterable[Tool]
    ) -> None:
        self.workspace = workspace
        self.config = config
        self.store = store
        self.tasks = load_tasks(workspace, config)
        self.runner = Runner(config.simulation.workers, config.simulation.scheduler)
        self.clock = clock
        self.deposed = asyncio.Event()
        """Another host has written the state, so this one must close."""
        self.bounds = bounds = config.bounds
        self.connections = Connections(bounds)
        fixed = [*fixed_tools(workspace, config, self.tasks, self.runner), *extra_tools]
        self.servers = Servers(workspace, config, fixed, store.upstream_tokens)
        tools = {tool.spec.id: tool for tool in self.servers.tools()}
        policy = self._first_policy(tools.values())
        front_ends = front_ends_of(workspace, config)
        self.gate = gate = Gate(store, clock, bounds, policy, tools, front_ends, str(workspace.root))
        self.configuration = Configuration(workspace, store, gate.recorder, front_ends.keys)
        self.refusals = Refusals(store, gate.recorder, clock, bounds.refusal_summary_s)
        self.registry, self.recorder = gate.registry, gate.recorder
        self.housekeeping = Housekeeping(store, clock, bounds, gate.approvals, gate.running.external)
        self.mover = Mover(workspace, store, gate.recorder)
        self.eraser = Eraser(workspace, store, gate.recorder, self.mover, clock, gate.running.stop)
        self.views = Views(store, clock)
        self.grant_list = GrantList(store, gate.registry, clock.now)
        self.feed = Feed(workspace, self.mover, gate.recorder)
        self.conversations = Conversations(store, bounds, clock.now)
        self.sign_ins = SignIns(store, clock, config.workbench.session_s)
        self.webhooks = Webhooks(workspace, config, store, clock)
        store.inbox.on_closed.append(lambda item, how, by: store.settled.add(item, how, by, clock.now()))
        store.inbox.on_closed.append(partial(post_if_unhandled, self.conversations))
        self.rule_changes = RuleChanges(workspace, store, gate.registry, self.catalog, self.count_for)
        self.roles = Roles(gate, store, Authority(workspace, config.roles))
        self.attempts, implied = Attempts(clock, bounds.sign_ins_per_minute), Implied(gate, store, self.roles)
        self.members = Members(
            workspace,
            config.sign_in,
            store,
            clock,
            implied,
            self.sign_ins,
            partial(Account, store.upstream_tokens, workspace, PROVIDER_TOKENS),
        )
        self.linking = Linking(self.servers, store, self.attempts.count)
        self.offers = Offers(config.offers, self.tasks, gate, store, implied)
        self.authorization = Authorization(config, store, clock, self.offers, implied, self.attempts)
        self.proposals = Proposals(workspace, store, gate.registry, self.roles, self.rule_changes)
        self.watching = Watching(
            store, self.views, gate.recorder, self.feed, self.proposals.shown_to, bounds.wait_s
        )
        self.actions = Actions(gate, store, self.roles)
        self.actions.add(
            [
                *grant_actions(self.tasks),
                *oversight_actions(self.actions, self.views, self.tasks, self.health),
                *PEOPLE_ACTIONS,
                reload_roles_action(workspace, self.configuration.record),
                *experiment_actions(self.tasks),
                *self.rule_changes.actions(),
                reload_tools_action(
                    workspace, self.servers, self.registry, self.rule_changes.with_tools, self.configuration
                ),
                *self.proposals.actions(),
                RESET_CLOCK,
                RESET_TALLY,
                self.eraser.action,
                answer_action(store),
                *CONVERSATION_ACTIONS,
                *self.linking.actions(),
                Action("retry_webhooks", RetryWebhooks, self.webhooks.retry),
            ]
        )

    def catalog(self, tools: Iterable[Tool]) -> Catalog:
        return catalog_of(tools, self.tasks, self.store.people.groups())

    def health(self) -> dict[str, Any]:
        """What the owner's `status` shows."""
        return {
            "archive": self.mover.health(),
            "erasure": self.eraser.health(),
            "state": {"problem": self.fault},
            **({"hosts": describe_hosts(self.store, self.clock.now_ms())} if self.store.hosts else {}),
            "clock": clock_health(self.clock),
            "policy_digest": self.registry.policy.digest,
            "running": len(self.gate.running),
            "waiting": self.store.inbox.count(),
            "webhooks": self.webhooks.health(),
            "upstreams": self.servers.health(),
            **self.roles.health(),
            **self.offers.health(),
            **({"sign_in": {"problem": self.members.problem}} if self.config.sign_in else {}),
            **self.rule_changes.health(),
        }

    @property
    def fault(self) -> str | None:
        """Why the state cannot be written, if so."""
        return self.store.database.fault

    def is_ready(self) -> bool:
        writer = self.store.writer
        return (not writer or writer.confirm(self.store.database)) and not (self.fault or self.gate.draining)

    async def drain(self, within_s: float) -> None:
        """Refuses new calls, and waits for those that could not go on at another host."""
        self.gate.draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                while self.gate.running.any_would_be_lost() and not self.deposed.is_set():
                    await asyncio.sleep(0.02)

    def end_waits(self) -> None:
        self.store.signals.close()

    async def record_stop(self) -> None:
        """A `started` receipt that follows no `stopped` shows a crash, a kill or a full disk."""
        await self.gate.running.close()
        self.refusals.flush()
        with suppress(Refusal):
            with self.store.database:
                self.recorder.append("system", detail=Detail(event="stopped"))
            await self.store.database.durable()

    def _first_policy(self, tools: Iterable[Tool]) -> Policy:
        try:
            return load_policy(self.workspace.policies, self.catalog(tools))
        except InvalidPolicy as error:
            for name, health in self.servers.health().items():
                if health["state"] == "not accepted" and f"{name}." in error.message:
                    error.hint = f"its tools exist only after `broker upstream accept {name}`"
            raise

    async def count_for(self, policy: Policy) -> Recount:
        recount = Recount(self.workspace, self.store, self.mover, policy)
        await recount.catch_up()
        return recount


@asynccontextmanager
async def background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def _keep_lock(host: Host) -> None:
    try:
        if writer := host.store.writer:
            await writer.keep(host.store.database)
            log.warning("the state is no longer as this host left it, so it stands by")
    finally:
        if host.store.writer:
            host.deposed.set()


@asynccontextmanager
async def open_host(
    workspace: Workspace,
    *,
    clock: Clock | None = None,
    extra_tools: Iterable[Tool] = (),
    standby: bool = False,
    new_settings: bool = False,
) -> AsyncIterator[Host]:
    """Everything is checked before anything is written. On leaving, parts stop in the opposite order.

    A `standby` already holds the folder's lock.
    """
    async with AsyncExitStack() as stack:
        if not standby:
            stack.enter_context(locked(workspace))
            workspace.host_file.unlink(missing_ok=True)
        config = load_config(workspace)
        maintenance.require_moved(workspace, config)
        maintenance.make_if_new(workspace)
        store = stack.enter_context(closing(Store(state_of(workspace))))
        if store.writer:
            store.writer.limit_silence(starting=True)
        with store.opening():
            maintenance.check_identity(workspace, store)
            if takes_over := bool(store.hosts and store.hosts.last_active() != store.hosts.server.host):
                require_settings_in_force(workspace, store, config, new_settings)
                adopt_files(workspace, store)
            finish_writing(workspace, store)
            host = Host(workspace, config, store, clock or Clock(), extra_tools)
            await host.mover.prepare()

        await stack.enter_async_context(background(_keep_lock(host)))
        stack.push_async_callback(host.mover.close)
        stack.push_async_callback(host.runner.close)
        await host.rule_changes.prove_first()
        maintenance.ensure_owner(workspace, store, host.recorder)
        host.webhooks.listen()
        await store.database.durable()
        for receiver in host.webhooks.receivers:
            await stack.enter_async_context(background(receiver.run()))
        await stack.enter_async_context(background(host.conversations.lapse_claims()))
        await stack.enter_async_context(
            host.servers.attach(
                host.actions, host.registry, host.rule_changes.with_tools, host.configuration.record
            )
        )
        stack.push_async_callback(host.gate.running.close)
        if takes_over:
            await host.mover.catch_up()
        await host.eraser.blank_state()
        recount = await host.count_for(host.registry.policy)
        with store.database:
            recount.finish()
            host.configuration.record(config, HOST, "")
            for note in recount.notes(host.clock.now()):
                log.warning("%s", note)
            host.registry.adopt(host.registry.policy, host.registry.tools, "started")
            store.rule_sets.put_in_force(host.rule_changes.files)
            host.roles.adopt(host.roles.authority)
            host.gate.running.recover()
            if store.hosts:
                store.hosts.become_active()
        await store.database.durable()
        if store.writer:
            store.writer.limit_silence()
        stack.push_async_callback(host.record_stop)
        await stack.enter_async_context(background(host.mover.run()))
        await stack.enter_async_context(background(host.housekeeping.run()))
        await stack.enter_async_context(background(host.members.run()))
        await stack.enter_async_context(background(host.eraser.run(config.bounds.retention_days)))
        await stack.enter_async_context(background(host.proposals.assess_each()))
        stack.callback(host.end_waits)
        yield host
