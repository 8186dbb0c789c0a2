"""Erasing by text, user or age, at the owner's word or under `retention_days`. See docs/erasure.md.

What to erase is found while calls go on. One transaction then commits the `erased` receipt, the state's
deletions and a note of what is left to do. That is the moment at which the erasure happens: `finish` needs
neither the search nor its text, and can be repeated, so a kill only delays it.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import duckdb
import re2
from msgspec import DecodeError
from pydantic import AwareDatetime, ConfigDict, StrictBool, StringConstraints, model_validator

from broker.admin.actions import Act, Action, one_of
from broker.admin.clock import clock_health
from broker.audit import database, erasures, selecting
from broker.audit.mover import Mover
from broker.audit.reading import MEMORY_MB, open_record
from broker.config.models import StrictModel
from broker.config.state import state_of
from broker.domain import times
from broker.domain.actors import HOST, Actor
from broker.domain.errors import BrokerError, Failure, Refusal, SetupError
from broker.domain.receipts import ERASED, Detail, Erasure, Spans
from broker.gate.clock import Clock
from broker.gate.recorder import Recorder
from broker.lock import locked
from broker.simulation.folder import Folder
from broker.state import erasing
from broker.state.database import StateError
from broker.state.operations import OperationRow
from broker.state.store import Store
from broker.workspace import Workspace

log = logging.getLogger(__name__)

_DAY_MS = 86_400_000
_LOOK_EVERY_S = 60
_READERS_WAIT_S = 10
_RETRY_S = 0.1
_RECEIPTS_PER_MB = 10_000

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]


class Erase(StrictModel):
    model_config = ConfigDict(json_schema_extra=one_of(["match"], ["user"], ["before"]))

    match: Text | None = None
    """Erase what holds this text, in any case. It is recorded nowhere."""
    user: Text | None = None
    """Erase what was done for this user, or for the person of this name or email. It is recorded nowhere."""
    tenant: Text | None = None
    """That user's tenant. Default: every one."""
    before: AwareDatetime | None = None
    """Erase what ended before this time."""
    reason: Text
    dry_run: StrictBool = False
    """Only say what it would erase."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.match, self.user, self.before].count(None) != 2:
            raise ValueError("give one of `match`, `user` and `before`")
        if self.tenant and not self.user:
            raise ValueError("`tenant` goes with `user`")
        if (text := self.match or self.user) and text.casefold() in self.reason.casefold():
            raise ValueError("the reason stays in the record, so it must not hold what is to be erased")
        return self


@dataclass(frozen=True)
class Plan:
    selection: selecting.Selection
    digest: str
    operations: Spans
    traces: erasing.Traces
    stays_in: list[str]
    cancelled: int = 0


class Eraser:
    def __init__(
        self,
        workspace: Workspace,
        store: Store,
        recorder: Recorder,
        mover: Mover,
        clock: Clock,
        stop: Callable[[OperationRow, Actor, str], None] | None = None,
    ) -> None:
        """Without `stop`, a call that waits is left, as one that runs always is."""
        self._workspace = workspace
        self._store = store
        self._recorder = recorder
        self._mover = mover
        self._clock = clock
        self._stop = stop
        self._finishing = asyncio.Lock()
        self._compacted = -1
        """The erasure after which the state was last written anew."""
        self._retained_from = 0
        self._problem: str | None = None
        self.action = Action(
            "erase",
            Erase,
            self._erase,
            prepare=self.plan,
            unrecorded=("match", "user"),
            finish=self._finish_or_refuse,
        )

    def health(self) -> dict[str, Any]:
        return {"problem": self._problem}

    def _erase(self, act: Act, arguments: Erase) -> object:
        """Blank receipts for good, and remove from the workspace all else that it holds of them. A matching
        call that waits is cancelled first. One that runs is left, and listed in `unfinished`."""
        return self.commit(act.prepared, arguments, act.actor)

    async def plan(self, wanted: Erase) -> Plan:
        plan = await self._find(wanted)
        store = self._store
        waiting = [key for key in plan.selection.unfinished if store.inbox.get(key)]
        if not (self._stop and waiting):
            return plan
        if wanted.dry_run:
            running = [key for key in plan.selection.unfinished if key not in waiting]
            plan = replace(plan, selection=replace(plan.selection, unfinished=running))
        else:
            with store.database:
                for key in waiting:
                    self._stop(store.operations[key], HOST, "it is being erased")
            await store.database.durable()
            plan = await self._find(wanted)
        return replace(plan, cancelled=len(waiting))

    async def _find(self, wanted: Erase) -> Plan:
        """The state is searched first, so that the archive then has each operation that was found there."""
        if wanted.before:
            instant = times.to_text(min(times.from_datetime(wanted.before), self._clock.now_ms()))
            pattern, texts, mention = None, [], ""
        elif wanted.user:
            person = self._store.people.find(name := wanted.user.removeprefix("person:"))
            texts = [wanted.user, name, *([person.name, person.email or name] if person else [])]
            pattern = selecting.user_pattern(set(texts), wanted.tenant)
            mention = "|".join(selecting.text_pattern(f'"{text}"') for text in set(texts))
        else:
            texts = [wanted.match or ""]
            pattern = mention = selecting.text_pattern(texts[0])

        def in_state() -> erasing.Traces:
            with erasing.searching(state_of(self._workspace)) as state:
                return state.holding(_holds(pattern), texts) if pattern else state.older_than(instant)

        def in_archive() -> Plan:
            workspace, memory_mb = self._workspace, MEMORY_MB
            memory_mb += 0 if pattern else self._recorder.committed // _RECEIPTS_PER_MB
            with (
                open_record(file=workspace.archive, memory_mb=memory_mb) as record,
                erasing.searching(state_of(workspace)) as state,
            ):
                if pattern:
                    words = list(map(erasing.plain_words, texts))
                    selection = selecting.select_matching(record, pattern, words, traces.operations)
                    stays_in = state.stays_in(_holds(mention), texts) + selecting.stays_in(record, mention)
                    stays_in += self._settings_holding(_holds(mention))
                else:
                    selection, stays_in = replace(selecting.select_before(record, instant), unfinished=[]), []
                operations = state.positions(selecting.chosen_operations(record, selection.seqs))
                digest = erasures.digest(record, selection.seqs)
            return Plan(selection, digest, operations, traces, stays_in)

        traces = await asyncio.to_thread(in_state)
        if problem := await self._mover.move():
            raise Failure("archive_unavailable", f"nothing was erased, because {problem}")
        try:
            return await self._mover.in_thread(in_archive)
        except duckdb.Error as error:
            raise database.explain(self._workspace.archive, error) from error

    def _settings_holding(self, holds: erasing.Holds) -> list[str]:
        workspace, root = self._workspace, self._workspace.root
        folders = (workspace.policies, workspace.roles, workspace.upstreams)
        files = [workspace.config, *sorted(file for folder in folders for file in folder.rglob("*"))]
        return [str(file.relative_to(root)) for file in files if file.is_file() and holds(file.read_bytes())]

    def commit(self, plan: Plan, wanted: Erase, by: Actor) -> dict[str, Any]:
        """In a unit of work. Says what was erased or, for a dry run, would be."""
        selection, traces, seq = plan.selection, plan.traces, None
        found = selection.seqs or traces != erasing.Traces(operations=traces.operations)
        # Text that no row holds any more, such as that of an expired result, may still lie in free pages.
        if not wanted.dry_run and (found or not wanted.before):
            erasure = Erasure(selection.seqs, plan.digest)
            detail = Detail(event=ERASED, by=str(by), reason=wanted.reason, erasure=erasure)
            seq = self._recorder.append("system", detail=detail).seq
            erasing.erase(self._store, traces, erasing.Unfinished(seq, plan.operations))
        return {
            "receipts": sum(selection.by_tool.values()),
            "by_tool": selection.by_tool,
            "first_at": selection.first_at,
            "last_at": selection.last_at,
            "operations": sum(stop - start for start, stop in plan.operations),
            "conversations": len(traces.sessions),
            "conversation_events": len(traces.events),
            "webhook_messages": len(traces.webhook_messages),
            "standing_approvals": len(traces.standing_approvals),
            "experiment_names": len(traces.revisions),
            "cancelled": plan.cancelled,
            "unfinished": [operation_id for _, operation_id in selection.unfinished],
            "stays_in": plan.stays_in,
            "erased_receipt": seq,
        }

    async def blank_state(self) -> None:
        """After a kill, this comes before the first call, so that no erased result is ever served."""
        store = self._store
        if left := erasing.unfinished(store):
            for positions in erasing.batches(left):
                with store.database:
                    erasing.blank_operations(store, positions)
                await store.database.durable()
            drop_erased_names(self._workspace, store)

    async def finish(self) -> str | None:
        """Takes what has been erased out of the files. Says what stands in the way, if anything."""
        async with self._finishing:
            try:
                while left := erasing.unfinished(self._store):
                    await self._finish(left)
                self._problem = None
            except (BrokerError, OSError, StateError) as error:
                self._report(f"what was erased has not left the files yet: {error}")
            return self._problem

    async def _finish(self, left: erasing.Unfinished) -> None:
        store = self._store
        if self._compacted < left.seq:
            await self.blank_state()
            if problem := await self._mover.move():
                raise SetupError("archive_unavailable", problem)
            await self._wait_for_standbys(left.seq)
            store.database.compact()
            self._compacted = left.seq
        for _ in range(int(_READERS_WAIT_S / _RETRY_S)):
            if store.database.empty_log():
                break
            await asyncio.sleep(_RETRY_S)
        else:
            raise SetupError("state_busy", "another program is reading state.sqlite")
        with store.database:
            if erasing.unfinished(store) == left:
                erasing.set_unfinished(store, None)
        await store.database.durable()

    async def _wait_for_standbys(self, seq: int) -> None:
        """Until each has erased its own archive, the outbox keeps receipts for it."""
        store = self._store
        for _ in range(_READERS_WAIT_S):
            if self._mover.cleared > seq or not store.hosts:
                return
            await asyncio.sleep(1)
            await self._mover.move()
        with store.database:
            names = (
                ", ".join(host.name for host in store.hosts.all() if host.archived <= seq)
                if store.hosts
                else ""
            )
        hint = "start each, or drop it with `broker state drop`"
        raise SetupError("standby_behind", f"not every host has erased its archive: {names}", hint)

    async def _finish_or_refuse(self) -> None:
        if problem := await self.finish():
            raise Refusal("unavailable", problem, "the host goes on trying; see `broker status`")

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("%s", problem)
        self._problem = problem

    async def erase(self, wanted: Erase, by: Actor) -> dict[str, Any]:
        """For whoever has no request UUID: the host itself, and the owner while it is stopped."""
        plan = await self.plan(wanted)
        with self._store.database:
            result = self.commit(plan, wanted, by)
        await self._store.database.durable()
        await self._finish_or_refuse()
        return result

    async def retain(self, days: int) -> None:
        """By whole days, so that it rewrites the files once a day at most. A wrong clock erases nothing."""
        start_ms = (self._clock.now_ms() // _DAY_MS - days) * _DAY_MS
        if start_ms > self._retained_from and not clock_health(self._clock)["problem"]:
            wanted = {"before": times.to_text(start_ms), "reason": f"retention_days = {days}"}
            await self.erase(Erase.model_validate(wanted), HOST)
            self._retained_from = start_ms

    async def run(self, retention_days: int | None) -> None:
        while True:
            try:
                if not await self.finish() and retention_days:
                    await self.retain(retention_days)
            except BrokerError as error:
                self._report(f"`retention_days` is behind: {error}")
            except Exception:
                log.exception("erasing failed")
                self._report("erasing failed unexpectedly")
            await asyncio.sleep(_LOOK_EVERY_S)


def drop_erased_names(workspace: Workspace, store: Store) -> None:
    """Each host looks for itself, since it alone has the folder of a simulation that failed there."""
    if (left := erasing.unfinished(store)) and left.names:
        paths = list(workspace.evidence.glob("*"))  # First, so that the name of each is in the state.
        names = erasing.experiment_names(store)
        for folder in map(Folder, paths):
            try:
                if folder.experiment_name() not in names:
                    folder.drop_experiment_name()
            except DecodeError:
                log.warning("the job in %s is damaged, and may still hold an erased name", folder.path)


def _holds(pattern: str) -> erasing.Holds:
    options = re2.Options()
    options.log_errors = False  # It would quote the pattern.
    search: erasing.Holds = re2.compile(pattern.encode(), options).search
    return search


@asynccontextmanager
async def eraser_of(workspace: Workspace) -> AsyncIterator[Eraser]:
    """For a workspace whose host is stopped."""
    with locked(workspace.require()), closing(Store(state_of(workspace))) as store:
        clock = Clock()
        with store.opening():
            recorder = Recorder(store, clock)
            mover = Mover(workspace, store, recorder)
            await mover.prepare()
        try:
            yield Eraser(workspace, store, recorder, mover, clock)
        finally:
            await mover.close()
