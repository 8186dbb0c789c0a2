"""`broker policy replay`: what a candidate set would have changed."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from broker.cli.common import counted, json_option, print_json
from broker.cli.policy_options import Candidate, candidate_options, kinds_of_change, say
from broker.cli.record import file_option, opened_record
from broker.domain.errors import invalid
from broker.policy.engine import Policy
from broker.policy.rules import read_files
from broker.review import replay as replaying

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


CAVEAT = (
    "Each decision is judged on its recorded facts. "
    "A change is carried forward to tallies and added labels, "
    "but not to budgets, tools' own labels in `seen`, or what the agent would have done next."
)


@click.command()
@candidate_options
@file_option
@click.option(
    "--fail-on",
    multiple=True,
    callback=kinds_of_change("unjudged"),
    metavar="KINDS",
    help="Exit 1 on: denied, allowed, gated, any (those three) or unjudged. Separate with commas.",
)
@click.option("--workers", type=click.IntRange(1, 256), help="Processes. Default: one for each core.")
@json_option
def replay(
    candidate: Candidate, file: Path | None, fail_on: set[str], workers: int | None, as_json: bool
) -> None:
    """Decide recorded calls again under other rules, and report what changes.

    With --file and no --catalog, the tools are those last recorded in the file.
    """
    from rich.console import Console
    from rich.progress import Progress

    from broker.audit import reading

    policy, paths = None, {}
    if file is None or candidate.catalog_file:
        policy, paths = candidate.load(), {tool.id: tool.paths for tool in candidate.catalog.tools}
    with (
        opened_record(candidate.workspace, file, memory_mb=replaying.RECORD_MEMORY_MB) as opened,
        Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar,
    ):
        record = opened.connection
        policy = policy or Policy.validated(read_files(candidate.folder), _last_policy(record).actions)
        task = bar.add_task("Replaying", total=reading.record_size(record))
        report = replaying.replay(
            policy,
            reading.receipt_bodies(record),
            paths=paths,
            documents=reading.policy_documents(record),
            workers=workers,
            progress=lambda receipts: bar.advance(task, receipts),
        )
    if as_json:
        print_json(msgspec.structs.asdict(report) | {"note": CAVEAT})
    else:
        _print(report)
    found = report.changed | {"unjudged": sum(report.unjudged.values())}
    sys.exit(1 if any(found.get(name) for name in fail_on) else 0)


def _last_policy(record: "DuckDBPyConnection") -> Policy:
    from broker.audit import reading

    if document := reading.last_policy_document(record):
        return Policy.from_document(document)
    raise invalid("the file records no set of rules", "name the tools with --catalog")


def _print(report: replaying.Replay) -> None:
    heading = None
    for group in report.groups:
        if heading != (heading := (group.change, group.rule)):
            cause = "no longer stopped by" if group.change == "allowed" else "by"
            say(f"newly {group.change}, {cause} {group.rule}", bold=True)
        say(f"{group.tool}: {counted(group.count, group.action)}", indent=2)
        for example in group.examples:
            arguments = "" if example.input is None else msgspec.json.encode(example.input).decode()
            shown = arguments if len(arguments) <= 120 else arguments[:120] + "…"
            say(
                f"{example.operation_id}  {example.recorded_at}  was {example.was}  {shown}".rstrip(),
                indent=4,
            )
    for rule, count in sorted(report.shadow.items()):
        say(f"the shadow rule {rule} applies to {counted(count, 'decision')}")
    for reason, count in sorted(report.unjudged.items()):
        say(f"{counted(count, 'decision')} cannot be judged: {reason}", fg="yellow")
    changes = ", ".join(f"{count:,} newly {change}" for change, count in report.changed.items())
    say(
        f"{counted(report.calls, 'call')} and {counted(report.releases, 'release')} judged: {changes}; "
        f"{sum(report.unjudged.values()):,} cannot be judged",
        bold=True,
    )
    say(CAVEAT, dim=True)
