"""`broker policy diff` and `broker policy prove`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from broker.cli.common import counted, json_option, note, print_json
from broker.cli.policy_options import Candidate, candidate_options, kinds_of_change, say
from broker.cli.proof_reports import as_markdown, as_tests, inline, print_diff
from broker.cli.values import OutputPath
from broker.domain.errors import invalid, quoted
from broker.policy.engine import load_policy
from broker.review.proof.files import GUARANTEES, read_guarantees
from broker.review.proof.solver import TOTAL_S
from broker.shipped import POLICIES
from broker.workspace import write_private

if TYPE_CHECKING:
    from broker.review.proof.guarantees import Result

_within = click.option(
    "--timeout",
    "within_s",
    type=click.FloatRange(0, 86_400),
    default=TOTAL_S,
    show_default=True,
    help="Seconds in all. What is not settled by then is unproved.",
)
_save = click.option(
    "--save", type=OutputPath(dir_okay=False), help="Write the examples to this new file, as policy tests."
)


@click.command()
@candidate_options
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The rules as they were, in place of the workspace's.",
)
@click.option(
    "--fail-on",
    multiple=True,
    callback=kinds_of_change(),
    metavar="KINDS",
    help="Exit 1 on: denied, allowed, gated or any, and on whatever is unproved. Separate with commas.",
)
@click.option("--markdown", is_flag=True, help="Print Markdown, for a pull request.")
@_save
@_within
@json_option
def diff(
    candidate: Candidate,
    against: Path | None,
    fail_on: set[str],
    markdown: bool,
    save: Path | None,
    within_s: float,
    as_json: bool,
) -> None:
    """Show what other rules would change, over every possible call."""
    from broker.review.proof.diff import diff

    if not (candidate.policies or against):
        raise invalid("there is nothing to compare the workspace's rules with", "give --policies DIR")
    if markdown and as_json:
        raise invalid("--markdown and --json are two forms of one report", "give one of them")
    before = load_policy(against or Candidate(candidate.workspace, None, None).folder, candidate.catalog)
    found = diff(before, candidate.load(), candidate.catalog, within_s=within_s)
    if as_json:
        print_json(found)
    elif markdown:
        click.echo(as_markdown(found).encode())
    else:
        print_diff(found)
    named = [(f"{c.tool}: was {c.before}, is {c.after}", c.example, c.after) for c in found.changes]
    _write_tests(save, named)
    sys.exit(1 if any(map(found.has, fail_on)) else 0)


@click.command()
@candidate_options
@click.option("--shipped", is_flag=True, help="Prove the shipped guarantees too.")
@click.option("--adopt", is_flag=True, help="Copy the shipped guarantees into the folder, if they hold.")
@_save
@_within
@json_option
def prove(
    candidate: Candidate, shipped: bool, adopt: bool, save: Path | None, within_s: float, as_json: bool
) -> None:
    """Prove each guarantee in guarantees/*.cedar, or show a call that breaks it."""
    from broker.review.proof.guarantees import prove

    own = read_guarantees(candidate.folder)
    added = read_guarantees(POLICIES) if shipped or adopt else {}
    for name in (name for name in added if own.get(name, added[name]) != added[name]):
        raise invalid(f"{quoted(name)} has the name of a shipped file, and another text", "rename it")
    proof = prove(candidate.load(), added | own, candidate.catalog, within_s=within_s)
    if as_json:
        print_json(proof)
    else:
        for result in proof.guarantees:
            _print(result, candidate.place(result.file) if result.file in own else f"shipped/{result.file}")
        total = len(proof.guarantees)
        say(f"{total - len(proof.failures)} of {counted(total, 'guarantee')} proved")
    if not proof.guarantees:
        note(f"There are none in {candidate.folder / GUARANTEES}. --adopt copies the shipped ones there.")
    _write_tests(
        save, [(f"keeps {each.id}", each.example, "deny") for each in proof.failures if each.example]
    )
    if adopt and not proof.failures:
        for folder in (candidate.folder, candidate.folder / GUARANTEES):
            folder.mkdir(mode=0o700, exist_ok=True)
        for name in sorted(added.keys() - own.keys()):
            write_private(candidate.folder / name, added[name].encode(), replace=False)
            note(f"wrote {candidate.folder / name}")
    sys.exit(1 if proof.failures else 0)


def _print(result: "Result", file: str) -> None:
    look = {"proved": None, "broken": "red", "unproved": "yellow"}[result.status]
    say(f"{result.status}: {result.id} ({file}:{result.line})", fg=look)
    if result.example:
        say(f"the rules allow {result.tool}  {inline(result.example)}", indent=2)
    for remark in filter(None, (result.reason and f"{result.tool}: {result.reason}", result.caveat)):
        say(remark, indent=2)


def _write_tests(file: Path | None, tests: list[tuple[str, Any, Any]]) -> None:
    if file and tests:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_private(file, as_tests(tests).encode(), replace=False)
        except FileExistsError:
            raise invalid(f"{quoted(file, 400)} already exists", "name a new file with --save") from None
        note(f"wrote {counted(len(tests), 'test')} to {file}")
