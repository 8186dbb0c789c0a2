"""Experiments: their revisions, the evidence of each, its plots, and paired comparisons."""

import asyncio
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from litestar import Response

from broker.domain.errors import Refusal, quoted
from broker.domain.records import Record
from broker.simulation import documents
from broker.simulation.experiment import SWEPT_FIELDS, Experiment, SimulationError, Sweep
from broker.simulation.renderers import find_renderer
from broker.simulation.results import Evidence, Run
from broker.simulation.robot import Robot
from broker.web.visit import Reply, Visit, page

_ON_A_PAGE, _LONGEST_LIST = 50, 32


def _folder(visit: Visit, evidence: Record) -> Path:
    return visit.host.workspace.root / str(evidence.body["folder"])


def _revision(visit: Visit, evidence: Record) -> Record:
    return visit.views.record(evidence.body["revision_id"], "revision")


def _name(visit: Visit, evidence: Record) -> str:
    return str(_revision(visit, evidence).body["name"] or evidence.task)


def _flat(terms: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in terms.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _saved(revision: Record) -> dict[str, Any]:
    """With the fields that an older revision lacks."""
    return _flat(msgspec.to_builtins(msgspec.convert(revision.body, Experiment)))


def _as_run(visit: Visit, evidence: Record) -> dict[str, Any]:
    """The settings that its runs had: a sweep's values stand in for what was saved."""
    summary = _summary(evidence)
    settings = dict.fromkeys(
        (name for name in Sweep.__struct_fields__ if name.endswith("_scale")), 1
    ) | _saved(_revision(visit, evidence))
    for axis in summary.cells[0].swept if summary.cells else ():
        values = list(dict.fromkeys(cell.swept[axis] for cell in summary.cells))
        settings[SWEPT_FIELDS.get(axis, axis)] = values if len(values) > 1 else values[0]
    return settings | {"model_digest": summary.model_digest, "controller_digest": summary.controller_digest}


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    def brief(value: Any) -> Any:
        return f"{len(value):,} items" if isinstance(value, list) and len(value) > _LONGEST_LIST else value

    return {name: (brief(old[name]), brief(new[name])) for name in old if old[name] != new[name]}


def _summary(evidence: Record) -> Evidence:
    return msgspec.convert(evidence.body["summary"], Evidence)


@page("/experiments", "read_experiments")
async def experiments(visit: Visit) -> Reply:
    offset = visit.number("offset") or 0
    found = visit.views.experiments(_ON_A_PAGE + 1, offset)
    latest = visit.views.latest_evidence(_ON_A_PAGE // 2)
    return await visit.show(
        "experiments.html",
        experiments=found[:_ON_A_PAGE],
        results=[(record, _name(visit, record)) for record in latest],
        offset=offset,
        next_offset=offset + _ON_A_PAGE if len(found) > _ON_A_PAGE else None,
    )


@page("/experiments/{id:str}", "read_experiments")
async def experiment(visit: Visit) -> Reply:
    own = visit.views.record(visit.segment("id"), "experiment")
    offset = visit.number("offset") or 0
    end = offset + _ON_A_PAGE
    # One more than is shown: it tells that there are more, and is what the last revision changed.
    revisions, results = (
        visit.views.history(own.record_id, "revision", _ON_A_PAGE + 1, offset),
        visit.views.history(own.record_id, "evidence", _ON_A_PAGE + 1, offset),
    )
    changes = [_changes(older, newer) for newer, older in pairwise(map(_saved, revisions))]
    return await visit.show(
        "experiment.html",
        experiment=own,
        current=visit.views.history(own.record_id, "revision", 1, 0)[0],
        revisions=list(zip(revisions[:_ON_A_PAGE], [*changes, None], strict=False)),
        results=[(record, _name(visit, record)) for record in results[:_ON_A_PAGE]],
        offset=offset,
        next_offset=end if max(len(revisions), len(results)) > _ON_A_PAGE else None,
    )


def _robot(visit: Visit, evidence: Evidence) -> Robot | None:
    """The model that the runs were made with, unless it has changed since."""
    task = visit.host.tasks.get(evidence.task)
    return task.robot if task and task.robot.digest == evidence.model_digest else None


def _can_rerun(visit: Visit, evidence: Evidence) -> bool:
    kept = documents.path_of(visit.host.workspace.models, evidence.model_digest)
    return evidence.runs > 0 and (_robot(visit, evidence) is not None or kept.exists())


def _plots(visit: Visit, evidence: Evidence) -> list[str]:
    return ["map"] * bool(evidence.cells and evidence.runs) + ["error", "path"] * _can_rerun(visit, evidence)


async def _some_runs(
    visit: Visit, evidence: Record, first: int, count: int, failed: bool = False
) -> list[Run]:
    try:
        return await visit.host.runner.some_runs(_folder(visit, evidence), first, count, failed=failed)
    except (SimulationError, OSError) as error:
        raise Refusal("not_found", f"its runs cannot be read: {error}") from None


async def _chosen_run(visit: Visit, evidence: Record) -> Run:
    index = visit.number("run") or 0
    for found in await _some_runs(visit, evidence, index, 1):
        if found.run_index == index:
            return found
    raise Refusal("not_found", f"this evidence has no run {index}", "runs are counted from 0")


@page("/evidence/{id:str}", "read_experiments")
async def evidence(visit: Visit) -> Reply:
    record = visit.views.record(visit.segment("id"), "evidence")
    summary = _summary(record)
    failures = {name: count for name, count in msgspec.structs.asdict(summary.failures).items() if count}
    values = {"record": record, "name": _name(visit, record), "plots": _plots(visit, summary)}
    return await visit.show("evidence.html", status_code=200, evidence=summary, failures=failures, **values)


@page("/evidence/{id:str}/failures", "read_experiments")
async def failures(visit: Visit) -> Reply:
    record, offset = visit.views.record(visit.segment("id"), "evidence"), visit.number("offset") or 0
    found = await _some_runs(visit, record, offset, _ON_A_PAGE + 1, failed=True)
    return await visit.show(
        "failures.html",
        record=record,
        name=_name(visit, record),
        runs=found[:_ON_A_PAGE],
        offset=offset,
        next_offset=found[-1].run_index if len(found) > _ON_A_PAGE else None,
    )


@page("/evidence/{id:str}/run", "read_experiments")
async def run(visit: Visit) -> Reply:
    record, no_renderer = visit.views.record(visit.segment("id"), "evidence"), None
    try:
        await asyncio.to_thread(find_renderer)
    except SimulationError as error:
        no_renderer = error
    return await visit.show(
        "run.html",
        record=record,
        name=_name(visit, record),
        run=await _chosen_run(visit, record),
        can_rerun=_can_rerun(visit, _summary(record)),
        no_renderer=no_renderer,
    )


@page("/evidence/{id:str}/plots/{kind:str}", "read_experiments")
async def plot(visit: Visit) -> Reply:
    record, kind = visit.views.record(visit.segment("id"), "evidence"), visit.segment("kind")
    summary = _summary(record)
    if ("path" if kind == "film" else kind) not in _plots(visit, summary):
        raise Refusal("not_found", f"this evidence has no plot {quoted(kind)}")
    runs = summary.trajectory_runs if kind == "error" else [summary.worst[0].run_index]
    if "run" in visit.query:
        runs = [(await _chosen_run(visit, record)).run_index]
    dark, folder, robot = "dark" in visit.query, _folder(visit, record), _robot(visit, summary)
    image = await visit.bench.plotter.picture(kind, dark, folder, runs, summary.cells, robot)
    return Response(image, media_type="image/gif" if kind == "film" else "image/png")


@page("/compare", "read_experiments")
async def compare(visit: Visit) -> Reply:
    """Answers at once, and again with the figures when the page asks for them: they take a worker."""
    a, b = (visit.views.record(visit.query.get(side, ""), "evidence") for side in "ab")
    comparison, error = None, None
    if "live" in visit.query:
        try:
            comparison = await visit.host.runner.compare(_folder(visit, a), _folder(visit, b))
        except SimulationError as unpaired:
            error = unpaired
    return await visit.show(
        "compare.html",
        sides={"A": (a, _name(visit, a)), "B": (b, _name(visit, b))},
        changes=_changes(_as_run(visit, a), _as_run(visit, b)),
        comparison=comparison,
        error=error,
    )
