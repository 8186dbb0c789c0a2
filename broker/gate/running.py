"""Step 5: runs tools in tasks that the broker owns, stops them, and picks them up after a restart."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from broker.domain.actors import HOST, Actor
from broker.domain.errors import BrokerError, Cancelled, Failure, OutcomeUnknown, Refusal, outcome_unknown
from broker.domain.inbox import OWNER_NAME, form_task
from broker.domain.receipts import Detail
from broker.gate.call import Call, Calls, Work
from broker.gate.external import External
from broker.gate.recorder import Recorder
from broker.gate.registry import Registry
from broker.gate.release import Releases
from broker.gate.tool import Marker, Stopped, Tool
from broker.state.operations import Key, OperationRow

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_S = 3
_RETRY_S = 0.25

RESTORED = "restored"
"""The setting by which a restore tells the next start that unfinished operations are out of date."""


@dataclass
class _Job:
    work: Work
    tool: Tool
    arguments: Any
    task: "asyncio.Task[None] | None" = None
    working: bool = False
    answer: "asyncio.Future[Any] | None" = None
    """From the person whom it last asked."""


def _unexpected() -> Failure:
    return Failure("tool_error", "the tool failed unexpectedly", "the host's log has the cause")


def _mishap(tool: Tool) -> Failure | OutcomeUnknown:
    """After an outside effect may have begun, `failed` would tell the agent that it is safe to ask again."""
    return outcome_unknown("the tool failed unexpectedly") if tool.effect == "outside" else _unexpected()


def _withdraw(call: Call, by: Actor) -> bool:
    """Takes an operation out of the inbox. Says whether it was there."""
    row = call.row
    # Once a call is approved and under way, a hold on the same call is another operation's.
    if row.status == "pending_approval" or (call.submission.go_ahead and not call.submission.taken_by):
        call.store.holds.lift(call.grant.grant_id, call.submission.call_digest)
    return call.store.inbox.close(row.key, "cancelled", by) is not None


def guarded(call: Call, step: Any, *arguments: Any, mishap: BrokerError | None = None) -> object:
    """Runs a tool's handler under a savepoint, so that one that fails leaves nothing behind."""
    try:
        with call.store.database:
            return step(call, *arguments)
    except Refusal:
        raise
    except Failure as failure:
        outcome: BrokerError = failure.detached()
    except Exception:
        log.exception("%s failed", call.row.tool)
        outcome = mishap or _unexpected()
    call.named.clear()
    call.detail, call.attachments = Detail(), ()
    return outcome


class Running:
    def __init__(self, calls: Calls, registry: Registry, recorder: Recorder, releases: Releases) -> None:
        self._calls = calls
        self._store = calls.store
        self._registry = registry
        self._recorder = recorder
        self._settle = releases.settle
        self._jobs: dict[Key, _Job] = {}
        self._counts: Counter[str] = Counter()
        self._closing = False
        self.external = External(calls, releases)

    def __len__(self) -> int:
        return len(self._jobs) + len(self.external)

    def count(self, client_id: str) -> int:
        """Includes the operations whose admission is not on disk yet."""
        return self._counts[client_id] + self.external.count(client_id)

    def any_would_be_lost(self) -> bool:
        return any(job.tool.effect != "resumable" for job in self._jobs.values())

    def require_room(self, client_id: str) -> None:
        if self.count(client_id) >= (bound := self._calls.bounds.running_per_client):
            message = f"{bound} operations of this client are already running"
            raise Refusal("rate_limited", message, "try again when one has finished")

    def start(self, row: OperationRow, tool: Tool, arguments: Any) -> None:
        """No effect starts before its admission is on disk."""
        self._counts[row.client_id] += 1
        work = Work(self._store, self._calls.bounds, row.key, partial(self._ask, row.key))
        self._store.database.after_commit(
            partial(self._launch, _Job(work, tool, arguments)),
            otherwise=partial(self._counts.subtract, [row.client_id]),
        )

    def stop(self, row: OperationRow, by: Actor, reason: str | None = None) -> None:
        """An operation that only waits is cancelled at once; one at work, when the work has ceased."""
        store = self._store
        if row.finished or row.status == "cancelling":
            return
        call = self._calls.on(row)
        if _withdraw(call, by) and row.key not in self._jobs:
            call.detail = Detail(by=str(by), reason=reason)
            self._settle(call, Cancelled(), cancelled=True)
            return
        if row.key in self.external:
            call.detail = Detail(by=str(by), reason=reason)
            self.external.give_up(call, "it was stopped before its caller reported")
            return
        row.become("cancelling", call.now)
        detail = Detail(event="cancel_requested", by=str(by), reason=reason)
        self._recorder.record(row, "system", detail=detail)
        store.operations.save(row)
        store.database.after_commit(partial(self._interrupt, row.key))

    def conclude(self, call: Call, answer: object) -> bytes | None:
        """A person's answer goes to the work that asked for it. Any other is its operation's outcome."""
        if (job := self._jobs.get(call.row.key)) is None or (asked := job.answer) is None:
            return self._settle(call, answer)
        self._store.operations.save(call.row)
        self._store.database.after_commit(lambda: None if asked.done() else asked.set_result(answer))
        return None

    def recover(self) -> None:
        """Takes up what the last run of the host left unfinished."""
        store = self._store
        if store.settings.get(RESTORED):
            self._abandon_all()
            store.settings.set(RESTORED, "")
        for row in store.operations.unfinished():
            if row.submission is None:
                continue
            if row.submission.outside and row.status != "pending_approval":
                store.inbox.close(row.key, "cancelled", HOST)
            if store.inbox.get(row.key):
                continue
            if row.submission.go_ahead:
                self.external.expect(row)
                continue
            call = self._calls.on(row)
            if row.submission.outside:
                self._settle(call, outcome_unknown("the host stopped while it ran"))
                continue
            try:
                tool = self._registry.tools[row.tool]
                arguments = tool.parse(row.submission.arguments).value
            except (KeyError, Refusal):
                self._settle(call, Failure("tool_changed", "the tool changed while the host was stopped"))
                continue
            self.start(row, tool, arguments)
            if row.status == "cancelling":
                store.database.after_commit(partial(self._interrupt, row.key))
            elif call.has_outlived_grant:
                self.stop(row, HOST, "its grant has ended, so it does not resume")
            else:
                self._recorder.record(row, "system", detail=Detail(event="resumed"))
                store.operations.save(row)

    async def close(self) -> None:
        """Outside effects get a moment to answer. All other work is left to resume."""
        self._closing = True
        for outside in (False, True):
            jobs = [job for job in self._jobs.values() if (job.tool.effect == "outside") == outside]
            tasks = [job.task for job in jobs if job.task]
            if outside and tasks:
                await asyncio.wait(tasks, timeout=_SHUTDOWN_GRACE_S)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _abandon_all(self) -> None:
        """What was unfinished in a backup may since have been approved, answered or carried out."""
        store = self._store
        for row in store.operations.unfinished():
            call = self._calls.on(row)
            _withdraw(call, HOST)
            self._settle(
                call, outcome_unknown("it was unfinished in the backup that this workspace was restored from")
            )

    def _launch(self, job: _Job) -> None:
        self._jobs[job.work.key] = job
        job.task = asyncio.create_task(self._run(job))

    def _interrupt(self, key: Key) -> None:
        if job := self._jobs.get(key):
            job.work.stop.set()
            if job.task and job.working and job.tool.effect != "resumable":
                job.task.cancel()

    async def _ask(self, key: Key, title: str, text: str, form: dict[str, Any]) -> dict[str, Any]:
        """The form is a task, which approves nothing. What is entered goes to the work, not to the agent."""
        store, answer = self._store, asyncio.get_running_loop().create_future()
        self._jobs[key].answer = answer
        with store.database:
            call = self._calls.on(store.operations[key])
            person = store.people.matching(call.row.user)
            task = form_task(title, text, form, call.row.tool)
            call.put_to_people(call.item("task", task, people=[person.name if person else OWNER_NAME]))
            self._recorder.record(call.row, "system", detail=Detail(event="input_requested"))
            store.operations.save(call.row)
        try:
            outcome = await answer
        except asyncio.CancelledError:
            with suppress(Refusal), store.database:
                store.inbox.close(key, "cancelled", HOST)
            raise
        if isinstance(outcome, Failure):
            raise outcome
        return dict(outcome.data)

    async def _run(self, job: _Job) -> None:
        try:
            outcome = await self._perform(job)
            try:
                await self._keep_recording(job, outcome)
            except Exception:
                log.exception("the outcome of %s cannot be recorded", job.tool.spec.id)
                await self._keep_recording(job, _mishap(job.tool))
        finally:
            self._end(job)

    def _end(self, job: _Job) -> None:
        if self._jobs.pop(job.work.key, None):
            self._counts[job.work.client_id] -= 1
            self._store.operations.progress.pop(job.work.key, None)

    async def _perform(self, job: _Job) -> object:
        tool = job.tool
        assert tool.work is not None
        assert job.task is not None
        if job.work.stop.is_set() and tool.effect != "resumable":
            return Stopped(Cancelled())
        job.working = True
        try:
            return await tool.work(job.work, job.arguments)
        except (Failure, OutcomeUnknown) as error:
            return Stopped(error) if job.work.stop.is_set() and tool.effect != "outside" else error
        except asyncio.CancelledError:
            if self._closing and tool.effect != "outside":
                raise
            job.task.uncancel()
            if tool.effect != "outside" or job.work.unsent:
                return Stopped(Cancelled())
            return outcome_unknown(
                "the host stopped while it ran" if self._closing else "it was cancelled while it ran"
            )
        except Exception:
            log.exception("%s failed", tool.spec.id)
            return _mishap(tool)
        finally:
            job.working = False

    async def _keep_recording(self, job: _Job, outcome: object) -> None:
        """The outcome is known only here, so it is kept until the disk takes it."""
        while not await self._record(job, outcome) and not self._closing:
            await asyncio.sleep(_RETRY_S)

    async def _record(self, job: _Job, outcome: object) -> bool:
        store = self._store
        cancelled = isinstance(outcome, Stopped)
        value = outcome.value if isinstance(outcome, Stopped) else outcome
        try:
            with store.database:
                row = store.operations[job.work.key]
                if not row.finished:
                    call = self._calls.on(row)
                    if job.answer:
                        _withdraw(call, HOST)
                    if job.tool.finish and not isinstance(value, Exception | Marker):
                        value = guarded(call, job.tool.finish, job.arguments, value, mishap=_mishap(job.tool))
                    self._settle(call, value, cancelled=cancelled)
                store.database.after_commit(partial(self._end, job))  # Before anyone is told that it ended.
            await store.database.durable()
        except Refusal as refusal:
            if refusal.code != "unavailable":
                raise
            return False
        return True
