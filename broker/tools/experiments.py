"""Tasks, and the experiments that agents write for them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from pydantic import ConfigDict

from broker.admin.actions import Act, Action
from broker.config.models import StrictModel
from broker.domain.decoding import convert
from broker.domain.errors import Failure, invalid, nearest, quoted
from broker.domain.facts import Resource
from broker.domain.records import Record, RecordKind
from broker.gate.call import Call
from broker.gate.tool import Tool, define, object_schema
from broker.simulation.experiment import Experiment, SimulationError, TaskInfo
from broker.simulation.tasks import Task
from broker.state.records import Records

Handle = Annotated[str, Meta(min_length=1, max_length=256, description="A handle from an earlier result")]


class Arguments(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Tasks(Struct):
    tasks: list[TaskInfo]


class Save(Experiment, kw_only=True):
    """An experiment. To update one, also give `experiment` and its current revision."""

    experiment: Handle | None = None
    expected_revision: Handle | None = None

    def __post_init__(self) -> None:
        if (self.experiment is None) != (self.expected_revision is None):
            raise ValueError("to update, give both `experiment` and `expected_revision`")


class Saved(Struct):
    experiment: str
    revision: str


class List(Arguments, kw_only=True):
    cursor: Handle | None = None


class Listed(Struct):
    experiment: str
    revision: str
    name: str
    task: str


class Experiments(Struct):
    experiments: list[Listed]
    next_cursor: str | None


class Read(Arguments, kw_only=True):
    """Give one of the two. An experiment reads as its current revision."""

    revision: Handle | None = None
    experiment: Handle | None = None

    def __post_init__(self) -> None:
        if (self.revision is None) == (self.experiment is None):
            raise ValueError("give either `revision` or `experiment`")


class Revision(Experiment, kw_only=True):
    experiment: str
    revision: str


class Prepare(Arguments, kw_only=True):
    revision: Handle


class Prepared(Struct):
    preparation: str


@contextmanager
def as_failure() -> Iterator[None]:
    try:
        yield
    except SimulationError as error:
        raise Failure(error.code, error.message, error.hint) from None


def known_task(tasks: Mapping[str, Task], name: str) -> Task:
    if name not in tasks:
        raise Failure("unknown_task", f"there is no task {quoted(name)}", nearest(name, tasks))
    return tasks[name]


def _require_current(records: Records, experiment_id: str, revision_id: str) -> None:
    if records.current_revision(experiment_id).record_id != revision_id:
        hint = "read the experiment for its current revision, and work from that"
        raise Failure("stale_revision", "that is not the experiment's current revision", hint)


def _save_revision(
    records: Records,
    add: Callable[[RecordKind, dict[str, Any], Record | None, str], Record],
    content: Save,
    experiment: Record | None,
    expected_id: str,
) -> Record:
    if experiment is None:
        experiment = add("experiment", {}, None, content.task)
    elif experiment.task != content.task:
        message = f"the experiment is for the task {quoted(experiment.task)}, which cannot change"
        raise Failure("invalid_experiment", message, "save a new experiment")
    else:
        _require_current(records, experiment.record_id, expected_id)
    body = msgspec.to_builtins(content)
    del body["experiment"], body["expected_revision"]
    return add("revision", body, experiment, content.task)


def _save_names(call: Call, arguments: Save) -> list[Resource]:
    task = Resource("Task", arguments.task)
    return (
        [task, call.record(arguments.experiment, "experiment").resource] if arguments.experiment else [task]
    )


def _list(call: Call, arguments: List) -> Experiments:
    assert call.facts is not None
    records = call.store.records
    after = call.record(arguments.cursor, "experiment").record_id if arguments.cursor else None
    page, more = call.listable(records.experiments_in(call.facts.chain[0].grant.resources, after))
    listed = []
    for experiment in page:
        revision = records.current_revision(experiment.record_id)
        handle = records.handle(call.row.client_id, revision.record_id, "revision")
        listed.append(Listed(call.handle(experiment), handle, revision.body["name"], experiment.task))
    return Experiments(listed, listed[-1].experiment if more else None)


def _named_by_read(call: Call, arguments: Read) -> Record:
    if arguments.revision:
        return call.record(arguments.revision, "revision")
    return call.record(arguments.experiment or "", "experiment")


def _read(call: Call, arguments: Read) -> dict[str, Any]:
    records, client_id = call.store.records, call.row.client_id
    named = _named_by_read(call, arguments)
    revision = named if arguments.revision else records.current_revision(named.record_id)
    experiment = records.handle(client_id, revision.experiment_id, "experiment")
    return {**revision.body, "experiment": experiment, "revision": call.handle(revision)}


def experiment_tools(tasks: Mapping[str, Task]) -> list[Tool]:
    def discover(call: Call, _: Arguments) -> Tasks:
        return Tasks(
            [task.describe() for name, task in tasks.items() if call.may_name(Resource("Task", name))]
        )

    def save(call: Call, arguments: Save) -> Saved:
        known_task(tasks, arguments.task)
        experiment, expected_id = None, ""
        if arguments.experiment and arguments.expected_revision:
            experiment = call.record(arguments.experiment, "experiment")
            expected = call.store.records.by_handle(call.row.client_id, arguments.expected_revision)
            expected_id = expected.record_id if expected else ""
        revision = _save_revision(call.store.records, call.add_record, arguments, experiment, expected_id)
        return Saved(call.handle(call.store.records[revision.experiment_id]), call.handle(revision))

    def prepare(call: Call, arguments: Prepare) -> Prepared:
        revision = call.record(arguments.revision, "revision")
        _require_current(call.store.records, revision.experiment_id, revision.record_id)
        task = known_task(tasks, revision.task)
        experiment = msgspec.convert(revision.body, Experiment)
        with as_failure():
            task.prepare(experiment)
        network = task.network(experiment)
        pinned = {"model_digest": task.model_digest} | (
            {"controller_digest": network.digest} if network else {}
        )
        preparation = call.add_record("preparation", pinned, revision, task.id)
        return Prepared(call.handle(preparation))

    return [
        define(
            "tasks.discover",
            "List the simulation tasks that this grant covers, each with its joints and an example goal.",
            Arguments,
            Tasks,
            begin=discover,
        ),
        define(
            "experiments.save",
            """Save an experiment, or a new revision of one. Revisions never change, and an update replaces
            every field. Next, give the revision to experiments.prepare.""",
            Save,
            Saved,
            writes=True,
            names=_save_names,
            begin=save,
        ),
        define(
            "experiments.list",
            "List the experiments that this grant reaches, oldest first.",
            List,
            Experiments,
            discloses=True,
            begin=_list,
        ),
        define(
            "experiments.read",
            "Read what was saved in a revision, or in an experiment's current one.",
            Read,
            Revision,
            discloses=True,
            names=lambda call, arguments: [_named_by_read(call, arguments).resource],
            begin=_read,
        ),
        define(
            "experiments.prepare",
            """Check an experiment's current revision against the arm's limits and reach, without running any
            physics. Next, give the preparation to simulation.start.""",
            Prepare,
            Prepared,
            writes=True,
            names=lambda call, arguments: [call.record(arguments.revision, "revision").resource],
            begin=prepare,
        ),
    ]


def _publish_save(schema: dict[str, Any]) -> None:
    """Gives pydantic the fields of `Save`. It cannot follow another's references, so they are written out."""
    whole = object_schema(Save)

    def written_out(part: Any) -> Any:
        if isinstance(part, list):
            return [written_out(member) for member in part]
        if not isinstance(part, dict):
            return part
        if "$ref" in part:
            part = whole["$defs"][part["$ref"].rpartition("/")[2]] | part
        return {name: written_out(member) for name, member in part.items() if name != "$ref"}

    schema |= {name: written_out(whole[name]) for name in ("properties", "required", "additionalProperties")}
    for name, kind in (("experiment", "an experiment"), ("expected_revision", "its current revision")):
        schema["properties"][name]["anyOf"][0]["description"] = f"The id of {kind}"


class _SaveArguments(StrictModel):
    """The arguments of `experiments.save`, with record ids in place of handles."""

    model_config = ConfigDict(extra="allow", json_schema_extra=_publish_save)


def experiment_actions(tasks: Mapping[str, Task]) -> list[Action]:
    def save_experiment(act: Act, written: _SaveArguments) -> object:
        """Save an experiment, or a new revision of one. It takes the arguments of `experiments.save`, with
        ids from `list` in place of handles. The experiment's id can go into a grant's `resources`."""
        arguments, records = convert(written.model_extra, Save, "arguments"), act.store.records
        if arguments.task not in tasks:
            raise invalid(f"there is no task {quoted(arguments.task)}", nearest(arguments.task, tasks))
        experiment = records.get((arguments.experiment or "").lower())
        if arguments.experiment and (experiment is None or experiment.kind != "experiment"):
            raise invalid(f"there is no experiment {quoted(arguments.experiment)}", "`list` shows their ids")

        def add(kind: RecordKind, body: dict[str, Any], parent: Record | None, task: str) -> Record:
            return records.add(kind, body, parent=parent, task=task, scopes=(), now=act.now)

        expected_id = (arguments.expected_revision or "").lower()
        revision = _save_revision(records, add, arguments, experiment, expected_id)
        act.detail.records = (revision.experiment_id, revision.record_id)
        return Saved(revision.experiment_id, revision.record_id)

    return [Action("save_experiment", _SaveArguments, save_experiment)]
