"""Experiments: their revisions, the evidence of each, its plots, and paired comparisons."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from litestar import Response

from broker.domain.errors import Refusal, quoted
from broker.domain.records import Record
from broker.simulation.experiment import SimulationError
from broker.simulation.results import Evidence
from broker.simulation.robot import Robot
from broker.web.visit import Reply, Visit, page

_ON_A_PAGE = 50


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


def _changes(before: Record, after: Record) -> dict[str, tuple[Any, Any]]:
    old, new = _flat(before.body), _flat(after.body)
    return {name: (old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)}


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
    changes = [_changes(older, newer) for newer, older in pairwise(revisions)]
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


def _plots(visit: Visit, evidence: Evidence) -> list[str]:
    if not (evidence.runs and _robot(visit, evidence)):
        return []
    offered = {"map": evidence.cells, "error": evidence.trajectory_runs, "path": evidence.worst}
    return [kind for kind, material in offered.items() if material]


@page("/evidence/{id:str}", "read_experiments")
async def evidence(visit: Visit) -> Reply:
    record = visit.views.record(visit.segment("id"), "evidence")
    summary = msgspec.convert(record.body["summary"], Evidence)
    values = {"record": record, "name": _name(visit, record), "plots": _plots(visit, summary)}
    return await visit.show("evidence.html", status_code=200, evidence=summary, **values)


@page("/evidence/{id:str}/plots/{kind:str}", "read_experiments")
async def plot(visit: Visit) -> Reply:
    record, kind = visit.views.record(visit.segment("id"), "evidence"), visit.segment("kind")
    summary = msgspec.convert(record.body["summary"], Evidence)
    if kind not in _plots(visit, summary) or (robot := _robot(visit, summary)) is None:
        raise Refusal("not_found", f"this evidence has no plot {quoted(kind)}")
    image = await visit.bench.plotter.png(kind, "dark" in visit.query, robot, _folder(visit, record), summary)
    return Response(image, media_type="image/png")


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
        changes=_changes(*(_revision(visit, side) for side in (a, b))),
        comparison=comparison,
        error=error,
    )
