"""`broker simulation`: replay, plot, film and export from the record. None of it needs the host."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import msgspec

from broker.audit import models
from broker.audit.reading import find_evidence, run_bodies
from broker.cli.common import Command, json_option, note, print_json, printable, root_option
from broker.cli.record import client_option, file_option, opened_record
from broker.cli.recordings import find_task, import_recording
from broker.domain.errors import SetupError
from broker.simulation import plots, tables
from broker.simulation import replay as replaying
from broker.simulation.experiment import Job, SimulationError
from broker.simulation.processes import call_once
from broker.simulation.renderers import find_renderer
from broker.simulation.results import Evidence
from broker.simulation.robot import Network, Robot
from broker.simulation.scoring import Outcome
from broker.simulation.tasks import Task
from broker.workspace import Workspace


class _Indexed(msgspec.Struct):
    run_index: int


@dataclass(frozen=True)
class _Recorded:
    """An operation as the record has it. `lines` has only the runs that were asked for."""

    job: Job
    evidence: Evidence
    digest: str
    spans: list[range]
    lines: dict[int, bytes]
    workspace: Workspace
    robot: Robot | Network | None
    network: Robot | Network | None

    @cached_property
    def task(self) -> Task:
        network = self.network if isinstance(self.network, Network) else None
        if isinstance(self.robot, Robot) and (network or not self.job.controller_digest):
            return replaying.recorded_task(self.job, self.robot, network)
        if self.job.scoring > 1:  # 0.1.0 kept no models.
            note("warning: the record's model or controller is missing or changed: run `broker audit verify`")
        return find_task(self.workspace, self.job.experiment.task)

    def rerun(self, indexes: Sequence[int]) -> Outcome:
        """Runs for a plot or an export, with a warning if they are not the recorded ones."""
        if not indexes:
            raise SetupError("no_runs", "no run of this operation finished")
        outcome = replaying.replay_runs(self.task, self.job, indexes)
        for run in outcome.runs:
            if msgspec.json.encode(run) != self.lines[run.run_index]:
                note(f"warning: run {run.run_index} differs from the record: {self.why()}")
        return outcome

    def why(self) -> str:
        reasons = replaying.reasons_to_differ(self.job, self.evidence)
        return "; ".join(reasons) or "versions and platform are the same, so run `broker audit verify`"


def _operation_options(command: Command) -> Command:
    options: list[Callable[[Command], Command]] = [
        click.argument("operation"),
        client_option,
        file_option,
        root_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


@contextmanager
def _recorded(
    runs: Sequence[int], operation: str, client: str | None, file: Path | None, workspace: Workspace
) -> Iterator[_Recorded]:
    """Reads all it needs and lets go of the record, so that a long replay never holds up the archiver."""
    lines: dict[int, bytes] = {}
    with opened_record(workspace, file) as record:
        connection = record.connection
        receipt = find_evidence(connection, operation, client)
        if receipt.erased:
            raise SetupError("erased", "the operation's experiment was erased, so it cannot be run again")
        noted = receipt.detail.evidence if receipt.detail else None
        assert noted is not None
        bodies = run_bodies(connection, str(receipt.client_id), str(receipt.operation_id))
        rows = hashlib.sha256()

        def indexes(wanted: set[int]) -> Iterator[int]:
            for line in map(str.encode, bodies):
                rows.update(line + b"\n")
                index = msgspec.json.decode(line, type=_Indexed).run_index
                if index in wanted:
                    lines[index] = line
                yield index

        try:
            job, evidence = msgspec.convert(noted.job, Job), msgspec.convert(noted.summary, Evidence)
            spans = replaying.spans_of(indexes({*runs, *evidence.trajectory_runs}))
        except msgspec.DecodeError as error:
            message = f"the operation's evidence cannot be read: {error}"
            raise SetupError("archive_damaged", message, "run `broker audit verify`") from None
        robot, network = (
            models.read(connection, digest) for digest in (job.model_digest, job.controller_digest)
        )
    if rows.hexdigest() != noted.digest:
        message = "the operation's rows in `simulation_runs` do not match the digest in its receipt"
        raise SetupError("archive_damaged", message, "run `broker audit verify`")
    if absent := [index for index in runs if index not in lines]:
        held = ", ".join(f"{span.start} to {span.stop - 1}" for span in spans[:8]) or "none"
        raise SetupError("unknown_run", f"the operation has no run {absent[0]}", f"its runs are: {held}")
    try:
        yield _Recorded(job, evidence, noted.digest, spans, lines, workspace, robot, network)
    except SimulationError as error:
        hint = "restore the model that it ran on" if error.code == "model_changed" else error.hint
        raise SetupError(error.code, error.message, hint) from None


@click.group()
def simulation() -> None:
    """Replay, plot, film and export simulations, and import recordings.

    OPERATION is the id of a simulation.start.
    """


simulation.add_command(import_recording)


@simulation.command()
@click.option("--run", type=click.IntRange(min=0), help="Only the run with this index.")
@json_option
@_operation_options
def replay(run: int | None, as_json: bool, **source: Any) -> None:
    """Run an operation again from the record and check its digest. Exits with 1 if it differs."""
    fields: list[str] = []
    with _recorded([] if run is None else [run], **source) as recorded:
        if run is None:
            subject, runs = f"all {recorded.evidence.runs:,} runs", recorded.evidence.runs
            expected, found = recorded.digest, _replay_all(recorded)
        else:
            (again,) = replaying.replay_runs(recorded.task, recorded.job, [run]).runs
            subject, runs = f"run {run} ({again.failure or 'success'})", 1
            lines = recorded.lines[run], msgspec.json.encode(again)
            expected, found = (hashlib.sha256(line + b"\n").hexdigest() for line in lines)
            fields = replaying.differing_fields(*lines)
    match = expected == found
    reason = None if match else recorded.why()
    if as_json:
        print_json({"match": match, "runs": runs, "recorded": expected, "replayed": found, "reason": reason})
    elif match:
        click.echo(f"match: replayed {subject} to the recorded digest {found}")
    else:
        click.echo(f"MISMATCH: replayed {subject}\nrecorded: {expected}\nreplayed: {found}")
        click.echo(
            printable(f"reason: {reason}" + (f"\nfields: {', '.join(fields)}" if fields else ""), "\n")
        )
    if not match:
        raise click.exceptions.Exit(1)


def _replay_all(recorded: _Recorded) -> str:
    errors = sys.stderr
    with (
        TemporaryDirectory(prefix="broker-replay-") as folder,
        click.progressbar(length=recorded.evidence.runs, file=errors, hidden=not errors.isatty()) as bar,
    ):
        return replaying.replay_all(
            recorded.task,
            recorded.job,
            recorded.spans,
            Path(folder),
            lambda done: bar.update(done - bar.pos),
        ).digest


@simulation.command()
@click.option(
    "--kind",
    type=click.Choice(["error", "path", "map"]),
    default="error",
    show_default=True,
    help="Error over time; the arm and its path from above and from the side; or a sweep's success map.",
)
@click.option(
    "--run",
    "runs",
    type=click.IntRange(min=0),
    multiple=True,
    help="A run to draw; repeat for more. Default: the first and worst runs, or for a path the worst.",
)
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="A .svg or .png."
)
@_operation_options
def plot(kind: str, runs: tuple[int, ...], output: Path, **source: Any) -> None:
    """Draw an operation."""
    formats: dict[str, plots.Format] = {".svg": "svg", ".png": "png"}
    if not (format := formats.get(output.suffix.lower())):
        raise click.BadParameter("the name must end in .svg or .png", param_hint="--output")
    with _recorded(runs, **source) as recorded:
        job, evidence = recorded.job, recorded.evidence
        if kind == "map":
            image = plots.success_map(job, evidence.cells, format)
        elif kind == "error":
            image = plots.error_over_time(job, recorded.rerun(runs or evidence.trajectory_runs), format)
        else:
            outcome = recorded.rerun(runs or [worst.run_index for worst in evidence.worst[:1]])
            image = plots.arm_path(job, recorded.task.scene, outcome, format)
    output.write_bytes(image)
    note(f"wrote {output}")


@simulation.command()
@click.option("--run", type=click.IntRange(min=0), help="The run's index. Default: the worst run.")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, help="A .gif or .mp4."
)
@_operation_options
def video(run: int | None, output: Path, **source: Any) -> None:
    """Film any run."""
    if (format := output.suffix.lower()[1:]) not in ("gif", "mp4"):
        raise click.BadParameter("the name must end in .gif or .mp4", param_hint="--output")
    runs = [] if run is None else [run]
    with _recorded(runs, **source) as recorded:
        (filmed,) = recorded.rerun(runs or [worst.run_index for worst in recorded.evidence.worst[:1]]).runs
        task, job = recorded.task, recorded.job
        given = task.robot, task.network(job.experiment), job, filmed.run_index, format
        output.write_bytes(call_once("broker.simulation.filming:film", *given, gl=find_renderer()))
    note(f"wrote {output}")


@simulation.command()
@click.option("--run", type=click.IntRange(min=0), required=True, help="The run's index.")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, allow_dash=True), default="-", help="Default: print it."
)
@_operation_options
def export(run: int, output: str, **source: Any) -> None:
    """Write any run's trajectory as CSV, one row for each control step."""
    with _recorded([run], **source) as recorded:
        outcome = recorded.rerun([run])
    with click.open_file(output, "wb") as file:
        file.write(tables.trajectory_header(outcome.qpos.shape[1]))
        file.write(tables.trajectory_rows(run, outcome.trajectory(0)))
