"""simulation.start: reserves the runs, runs them, and files the evidence."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from broker.domain.errors import Failure, quoted
from broker.domain.grants import Usage
from broker.domain.receipts import EvidenceNote
from broker.domain.records import Record
from broker.gate.call import Call, Work
from broker.gate.tool import Marker, Stopped, Tool, define
from broker.simulation import documents
from broker.simulation.experiment import SCORING, Experiment, Job, Runs, Seed, Sweep
from broker.simulation.folder import Folder
from broker.simulation.results import RUNS_JSONL, Evidence
from broker.simulation.runner import Runner
from broker.simulation.tasks import Task
from broker.state.operations import Key
from broker.state.records import Records
from broker.tools.experiments import Arguments, Handle, as_failure, known_task
from broker.workspace import Workspace

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.5, 15
_NEWER_AXES = {
    **{f"object_{axis}": ("object_start", axis) for axis in "xy"},
    **{f"{name}_scale": ("randomization", name) for name in ("mass", "friction", "damping")},
    "start_rad": ("randomization", "start_rad"),
}
"""In 0.1.0 no sweep could move these saved fields, so a rule on `experiments.save` was enough."""


class Start(Arguments, kw_only=True):
    preparation: Handle
    runs: Runs
    seed: Seed
    sweep: Sweep | None = None


class Started(Struct):
    evidence: str


def _job(records: Records, preparation: Record, arguments: Start) -> Job:
    experiment = msgspec.convert(records[preparation.parent_id].body, Experiment)
    model, controller = preparation.body["model_digest"], preparation.body.get("controller_digest")
    return Job(experiment, arguments.runs, arguments.seed, model, arguments.sweep, SCORING, controller)


def _job_of(call: Call, arguments: Start) -> Job:
    return _job(call.store.records, call.record(arguments.preparation, "preparation"), arguments)


def _cost(call: Call, arguments: Start) -> Usage:
    seconds = 0
    with suppress(Failure):  # A wrong handle is reported once the call is allowed.
        seconds = _job_of(call, arguments).simulated_seconds
    return Usage(tool_calls=1, simulation_runs=arguments.runs, simulated_seconds=seconds)


def _keep_to_saved_bounds(call: Call, job: Job) -> None:
    """A newer axis does not get round a rule on the saved field, until some rule reads the axis too."""
    assert call.policy is not None
    for axis in sorted(job.axes.keys() & _NEWER_AXES.keys()):
        if ("sweep", axis) in call.policy.arguments_read("simulation.start"):
            continue
        field = _NEWER_AXES[axis]
        for place, rule in call.policy.arguments_read("experiments.save").items():
            if place == field[: len(place)]:
                raise Failure(
                    "invalid_experiment",
                    f"`sweep.{axis}` would get round the rule {quoted(rule)} on `{'.'.join(field)}`",
                    f"leave it out, or have the reviewer add a rule on `sweep.{axis}` of simulation.start",
                )


def _drop_chunks_soon(folder: Path) -> None:
    """They are kept for resuming, which an operation that was stopped or has failed never does."""

    def drop() -> None:
        try:
            Folder(folder).drop_chunks()
        except OSError as error:
            log.warning("the chunks of a simulation that has ended cannot be removed: %s", error)

    asyncio.get_running_loop().run_in_executor(None, drop)


def simulation_tools(workspace: Workspace, tasks: Mapping[str, Task], runner: Runner) -> list[Tool]:
    def folder_of(key: Key) -> Path:
        return workspace.evidence / "_".join(key)

    def begin(call: Call, arguments: Start) -> Marker:
        job = _job_of(call, arguments)
        with as_failure():
            known_task(tasks, job.experiment.task).check(job)
        _keep_to_saved_bounds(call, job)
        return Marker.LATER

    async def work(work: Work, arguments: Start) -> Evidence | Stopped:
        records = work.store.records
        preparation = records.by_handle(work.client_id, arguments.preparation)
        assert preparation is not None
        job = _job(records, preparation, arguments)
        task = known_task(tasks, job.experiment.task)
        work.report(0, job.runs)
        retry_s = _FIRST_RETRY_S
        while True:
            try:
                with as_failure():
                    used = task.robot, task.network(job.experiment)
                    await asyncio.to_thread(documents.keep, workspace.models, *used)
                    evidence = await runner.run(
                        task,
                        job,
                        folder_of(work.key),
                        client=work.client_id,
                        progress=lambda done: work.report(done, job.runs),
                        stop=work.stop,
                    )
                return evidence if evidence.runs == job.runs else Stopped(evidence)
            except Failure:
                _drop_chunks_soon(folder_of(work.key))
                raise
            except OSError as error:
                if work.stop.is_set():
                    _drop_chunks_soon(folder_of(work.key))
                    message = f"it was stopped, and its runs cannot be written: {error.strerror}"
                    raise Failure("cancelled", message, "tell the owner") from None
                if retry_s == _FIRST_RETRY_S:
                    log.warning("a simulation waits, because its results cannot be written: %s", error)
                with suppress(TimeoutError):
                    async with asyncio.timeout(retry_s):
                        await work.stop.wait()
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S)

    def finish(call: Call, arguments: Start, evidence: Evidence) -> Started:
        preparation, job = call.record(arguments.preparation), _job_of(call, arguments)
        folder = folder_of(call.row.key).relative_to(workspace.root)
        summary = msgspec.to_builtins(evidence)
        body = {
            "summary": summary,
            "folder": str(folder),
            "revision_id": preparation.parent_id,
            "client_id": call.row.client_id,
            "operation_id": call.row.operation_id,
        }
        record = call.add_record("evidence", body, preparation, preparation.task)
        for file in summary["files"]:
            call.add_record("artifact", {**file, "folder": str(folder)}, record, record.task)
        finished = msgspec.structs.replace(job, runs=evidence.runs)
        call.returned = Usage(
            simulation_runs=job.runs - evidence.runs,
            simulated_seconds=job.simulated_seconds - finished.simulated_seconds,
        )
        models = workspace.models.relative_to(workspace.root)
        call.detail.models = tuple(filter(None, (job.model_digest, job.controller_digest)))
        call.attachments = (
            ("simulation_runs", str(folder / RUNS_JSONL)),
            *(("simulation_models", str(documents.path_of(models, digest))) for digest in call.detail.models),
        )
        call.detail.evidence = EvidenceNote(
            record_id=record.record_id,
            experiment_id=record.experiment_id,
            revision_id=str(preparation.parent_id),
            digest=evidence.digest,
            runs=evidence.runs,
            job=msgspec.to_builtins(job),
            summary=summary,
        )
        if evidence.runs < job.runs:
            call.store.database.after_commit(partial(_drop_chunks_soon, folder_of(call.row.key)))
        return Started(call.handle(record))

    return [
        define(
            "simulation.start",
            """Run a prepared experiment `runs` times under randomized conditions, optionally over a grid of
            values. It answers `running` at once: inspect the operation for progress and the evidence's
            handle. `succeeded` means that the batch ran; evidence.read says whether the arm did the task.""",
            Start,
            Started,
            writes=True,
            names=lambda call, arguments: [call.record(arguments.preparation, "preparation").resource],
            cost=_cost,
            begin=begin,
            work=work,
            finish=finish,
            effect="resumable",
            answer_within_s=0,
        )
    ]
