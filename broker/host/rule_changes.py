"""Changes of the rules or the tools in force. None is made unless the workspace's guarantees are proved."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import version

from broker.admin.actions import Act, Action, NoArguments
from broker.audit.recount import Recount
from broker.domain.digests import digest
from broker.domain.errors import Refusal
from broker.domain.tools import Catalog
from broker.gate.registry import Registry
from broker.gate.tool import Tool
from broker.policy.engine import Policy, load_policy
from broker.review.proof.files import read_guarantees
from broker.state.store import Store
from broker.workspace import Workspace

PROVED = "guarantees_proved"
DIFF_S = 15
"""The owner's other slow actions wait behind a diff."""


class RuleChanges:
    def __init__(
        self,
        workspace: Workspace,
        store: Store,
        registry: Registry,
        catalog_of: Callable[[Iterable[Tool]], Catalog],
        count_for: Callable[[Policy], Awaitable[Recount]],
    ) -> None:
        self._folder, self._store, self._registry = workspace.policies, store, registry
        self._catalog_of, self._count_for = catalog_of, count_for
        self._guarantees = read_guarantees(self._folder)
        """Those that came with the rules in force."""
        self._last: tuple[Policy, Policy, Catalog] | None = None

    def actions(self) -> list[Action]:
        return [
            Action("reload_policy", NoArguments, self._reload, prepare=self._read),
            Action("diff_reload", NoArguments, _report, prepare=self._compare),
        ]

    async def prove_first(self) -> None:
        if self._guarantees:
            catalog = self._catalog_of(self._registry.tools.values())
            await self._prove(self._registry.policy, self._guarantees, catalog)

    async def with_tools(self, tools: Iterable[Tool]) -> Policy:
        """The rules in force, for other tools. Raises InvalidPolicy."""
        catalog = self._catalog_of(tools)
        policy = await asyncio.to_thread(self._registry.policy.with_catalog, catalog)
        await self._prove(policy, self._guarantees, catalog)
        return policy

    async def _prove(self, policy: Policy, guarantees: Mapping[str, str], catalog: Catalog) -> None:
        """What was proved last is not proved again, even after a restart."""
        if not guarantees:
            return
        # The rules' digest leaves out the bounds in a tool's schema, on which a proof may rest.
        tools = sorted(catalog.tools, key=lambda tool: tool.id)
        subject = digest([version("broker"), policy.digest, guarantees, tools])
        if self._store.settings.get(PROVED) != subject:
            from broker.review.proof.guarantees import require_proved

            await asyncio.to_thread(require_proved, policy, guarantees, catalog)
            with self._store.database:
                self._store.settings.set(PROVED, subject)

    async def _read(self, _: NoArguments) -> tuple[Recount, dict[str, str], Catalog]:
        catalog = self._catalog_of(self._registry.tools.values())
        policy = await asyncio.to_thread(load_policy, self._folder, catalog)
        guarantees = await asyncio.to_thread(read_guarantees, self._folder)
        await self._prove(policy, guarantees, catalog)
        return await self._count_for(policy), guarantees, catalog

    def _reload(self, act: Act, _: NoArguments) -> object:
        """Swap in the rules that are in the workspace now. A set with a fault changes nothing."""
        recount, guarantees, catalog = act.prepared
        previous, policy = self._registry.policy, recount.policy
        recount.finish()
        self._registry.adopt(policy, self._registry.tools, "policy_reloaded", act.actor)
        act.store.database.on_failure(partial(self._use, self._guarantees, self._last))
        self._use(guarantees, (previous, policy, catalog))
        return {
            "policy_digest": policy.digest,
            "previous_digest": previous.digest,
            "rules": len(policy.rules),
        } | ({"notes": notes} if (notes := recount.notes(act.now)) else {})

    def _use(self, guarantees: dict[str, str], last: tuple[Policy, Policy, Catalog] | None) -> None:
        self._guarantees, self._last = guarantees, last

    async def _compare(self, _: NoArguments) -> object:
        """It is an action of its own so that new rules never wait for it."""
        if self._last is None:
            raise Refusal("not_found", "the rules have not been reloaded since the host started")
        from broker.review.proof.diff import diff

        return await asyncio.to_thread(diff, *self._last, within_s=DIFF_S)


def _report(act: Act, _: NoArguments) -> object:
    """Show what the last `reload_policy` changed, over every possible call, as `broker policy diff` does."""
    return act.prepared
