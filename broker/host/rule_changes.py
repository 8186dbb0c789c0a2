"""Changes of the rules or the tools in force. None is made unless the workspace's guarantees are proved."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from broker.admin.actions import Act, Action, NoArguments
from broker.audit.recount import Recount
from broker.domain.digests import digest
from broker.domain.errors import BrokerError, Refusal, SetupError, quoted
from broker.domain.tools import Catalog
from broker.gate.registry import Registry
from broker.gate.tool import Tool
from broker.policy.engine import Policy, load_policy
from broker.policy.rules import InvalidPolicy
from broker.review import folders
from broker.state.store import Store
from broker.workspace import Workspace

PROVED = "guarantees_proved"
DIFF_S = 15
"""The owner's other slow actions wait behind a diff."""


class Ready(NamedTuple):
    recount: Recount
    files: dict[str, str]
    catalog: Catalog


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
        self.files = folders.read_folder(self._folder, registry.policy)
        """The folder as it is in force, with its tests and guarantees."""
        self._writing: asyncio.Task[None] | None = None
        self._unwritten: BrokerError | None = None
        self.failed_reload: str | None = None
        """Why the last reload changed nothing, until other rules come into force."""
        self._last: tuple[Policy, Policy, Catalog] | None = None

    def actions(self) -> list[Action]:
        return [
            Action("reload_policy", NoArguments, self._reload, prepare=self._read),
            Action("diff_reload", NoArguments, _report, prepare=self._compare),
        ]

    async def prove_first(self) -> None:
        if guarantees := folders.guarantees_in(self.files):
            await self._prove(self._registry.policy, guarantees, self.catalog())

    def catalog(self) -> Catalog:
        return self._catalog_of(self._registry.tools.values())

    async def with_tools(self, tools: Iterable[Tool]) -> Policy:
        """The rules in force, for other tools. Raises InvalidPolicy."""
        catalog = self._catalog_of(tools)
        policy = await asyncio.to_thread(self._registry.policy.with_catalog, catalog)
        await self._prove(policy, folders.guarantees_in(self.files), catalog)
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

    async def _read(self, _: NoArguments) -> Ready:
        try:
            await self._require_written()
            catalog = self.catalog()
            policy = await asyncio.to_thread(load_policy, self._folder, catalog)
            files = await asyncio.to_thread(folders.read_folder, self._folder, policy)
            return await self._ready(policy, files, catalog)
        except BrokerError as error:
            self.failed_reload = str(error)
            raise

    async def ready_from(self, files: dict[str, str]) -> Ready:
        """For a set that is to replace the folder's, which must hold nothing that would then be lost."""
        await self._require_written()
        await asyncio.to_thread(self._require_replaceable)
        catalog = self.catalog()
        return await self._ready(await asyncio.to_thread(folders.load, files, catalog), files, catalog)

    async def _require_written(self) -> None:
        await self.write_folder()
        if self._unwritten:
            raise self._unwritten

    def _require_replaceable(self) -> None:
        if not os.access(self._folder if self._folder.exists() else self._folder.parent, os.W_OK):
            raise SetupError(
                "not_written", "the host cannot write its policies/", "the owner checks its permissions"
            )
        try:
            edited = folders.changed(self.files, folders.read_folder(self._folder))
        except InvalidPolicy as error:
            edited = [error.findings[0].file]
        if edited:
            message = f"{quoted(edited[0])} has an edit on the host that is not in force, and would be lost"
            raise SetupError(
                "folder_edited", message, "the owner undoes the edit, or runs `broker policy reload`"
            )

    async def _ready(self, policy: Policy, files: dict[str, str], catalog: Catalog) -> Ready:
        await self._prove(policy, folders.guarantees_in(files), catalog)
        return Ready(await self._count_for(policy), files, catalog)

    def _reload(self, act: Act, _: NoArguments) -> object:
        """Swap in the rules that are in the workspace now. A set with a fault changes nothing."""
        return self._adopt(act, "policy_reloaded")

    def _adopt(self, act: Act, event: str) -> dict[str, object]:
        """Puts `act.prepared` in force."""
        recount, files, catalog = act.prepared
        previous, policy = self._registry.policy, recount.policy
        recount.finish()
        self._registry.adopt(policy, self._registry.tools, event, act.actor)
        act.store.database.on_failure(partial(self._use, self.files, self._last))
        self._use(files, (previous, policy, catalog))
        act.store.database.after_commit(partial(setattr, self, "failed_reload", None))
        act.store.rule_sets.put_in_force(files)
        act.store.inbox.tell_watchers()  # Proposals are now out of date.
        return {
            "policy_digest": policy.digest,
            "previous_digest": previous.digest,
            "rules": len(policy.rules),
        } | ({"notes": notes} if (notes := recount.notes(act.now)) else {})

    def _use(self, files: dict[str, str], last: tuple[Policy, Policy, Catalog] | None) -> None:
        self.files, self._last = files, last

    def replace_folder(self, act: Act, event: str) -> dict[str, object]:
        """The state comes first and the folder follows, so a crash between them is mended at the start."""
        act.store.rule_sets.unwritten = True
        act.store.database.after_commit(self._start_writing)
        return self._adopt(act, event)

    async def write_folder(self) -> None:
        """The writing goes on if whoever waits for it leaves."""
        if self._store.rule_sets.unwritten:
            await asyncio.shield(self._start_writing())

    def _start_writing(self) -> asyncio.Task[None]:
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write())
        return self._writing

    async def _write(self) -> None:
        try:
            await asyncio.to_thread(_write_folder, self._folder, self.files)
            with self._store.database:
                self._store.rule_sets.unwritten = False
            await self._store.database.durable()
            self._unwritten = None
        except BrokerError as error:
            self._unwritten = error.detached()

    def health(self) -> dict[str, object]:
        return {"rules": {"problem": str(self._unwritten)}} if self._unwritten else {}

    async def _compare(self, _: NoArguments) -> object:
        """It is an action of its own so that new rules never wait for it."""
        if self._last is None:
            raise Refusal("not_found", "the rules have not been reloaded since the host started")
        from broker.review.proof.diff import diff

        return await asyncio.to_thread(diff, *self._last, within_s=DIFF_S)


def _report(act: Act, _: NoArguments) -> object:
    """Show what the last `reload_policy` changed, over every possible call, as `broker policy diff` does."""
    return act.prepared


def _write_folder(folder: Path, files: dict[str, str]) -> None:
    try:
        folders.write_folder(folder, files)
    except OSError as error:
        message = f"the approved rules are in the state, but cannot be written to {folder}: {error.strerror}"
        raise SetupError("not_written", message, "mend that; the next start or reload writes them") from None


def finish_writing(workspace: Workspace, store: Store) -> None:
    """Before a start reads the folder."""
    if store.rule_sets.unwritten:
        _write_folder(workspace.policies, store.rule_sets.get("in_force") or {})
        store.rule_sets.unwritten = False
