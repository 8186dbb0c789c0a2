"""`broker policy pull`, `propose` and `rollback`, and how a proposal reads in a terminal."""

from collections.abc import Iterator
from pathlib import Path

import click
from msgspec import json

from broker.cli.as_person import as_owner, typed
from broker.cli.common import counted, json_option, note, print_json, printable
from broker.cli.values import OutputPath
from broker.client import Forbidden, Person, result_of
from broker.domain.errors import Failure, invalid, quoted
from broker.domain.proposals import Proposal

_WAIT_S = 30
_BRIEF_CHANGES = 5
_MOST_NAMED = 10


def show_proposal(proposal: Proposal, *, whole: bool = False) -> None:
    """As with other items, every line starts with the broker's own label."""
    click.echo(f"proposal {proposal.proposal_id}")
    for label, text in _lines(proposal, whole):
        click.echo(f"  {label:<10} {printable(text)}")
    click.echo()


def _lines(proposal: Proposal, whole: bool) -> Iterator[tuple[str, str]]:
    yield "from", proposal.by
    if proposal.note:
        yield "note", proposal.note
    if found := proposal.assessment:
        yield from found.steps.items()
        yield from (("FAULT", line) for line in found.faults)
        yield from (("warning", line) for line in found.warnings)
        changes = found.diff["changes"] if found.diff else []
        for change in changes if whole else changes[:_BRIEF_CHANGES]:
            rules = ", ".join(dict.fromkeys([*change["rules_before"], *change["rules_after"]]))
            sides = [
                " ".join([change[side], *change.get(f"terms_{side}", ())]) for side in ("before", "after")
            ]
            yield (
                change["kind"],
                f"{change['tool']} ({change['action']}): was {sides[0]}, is {sides[1]} ({rules})",
            )
            yield "  example", json.format(json.encode(change["example"]), indent=0).decode()
        yield from (
            (each["kind"], f"{each['name']} is {each['change']}")
            for each in (found.diff or {}).get("definitions", ())
        )
        yield from (("replayed", line) for line in found.replayed)
        if whole:
            yield from (("patch", line.expandtabs(4)) for line in found.patch.split("\n")[:-1])
        else:
            yield "in full", f"broker inbox {proposal.proposal_id}"
    if proposal.obstacle:
        yield "blocked", proposal.obstacle


def decide(person: Person, action: str, proposal: Proposal, reason: str | None, as_json: bool) -> None:
    result = result_of(person.act(action, {"proposal_id": proposal.proposal_id, "reason": reason}))
    if as_json:
        print_json(result)
    elif action == "approve_rules":
        click.echo(f"In force: digest {result['policy_digest']}. `broker policy rollback` undoes that.")
    else:
        click.echo("Rejected the proposal. The rules are unchanged.")


@click.command()
@click.argument("folder", type=OutputPath(file_okay=False))
@as_owner
def pull(owner: Person, folder: Path) -> None:
    """Copy the running host's rules, with their tests and guarantees, into the new folder FOLDER."""
    from broker.review import folders

    if folder.exists() and any(folder.iterdir()):
        raise invalid(f"{quoted(folder, 400)} is not empty", "name a new folder")
    try:
        files = folders.checked(result_of(owner.act("read_rules"))["files"])
    except ValueError as error:
        raise invalid(str(error), "the owner renames it on the host") from None
    folder.mkdir(parents=True, exist_ok=True)
    folders.write_folder(folder, files)
    note(f"wrote {counted(len(files), 'file')} to {folder}; edit them, then run `broker policy propose`")


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--note", "words", type=typed, metavar="TEXT", default="", help="Why, for whoever approves it.")
@json_option
@as_owner
def propose(owner: Person, folder: Path, words: str, as_json: bool) -> None:
    """Propose FOLDER in place of all the host's rules, and show what it finds. Exits with 1 on a fault."""
    from broker.policy.rules import files_in, read_text
    from broker.review.folders import read_folder

    files = read_folder(folder)
    for path in files_in(folder / "tests", ".toml"):
        read_text(path, f"tests/{path.name}")  # A test that cannot be read must not pass by its absence.
    sent = {name.lower() for name in files}
    names = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    if left := [name for name in names if name.lower() not in sent and "/." not in f"/{name}"]:
        note(f"not sent, since no host would read them: {', '.join(left[:_MOST_NAMED])}")
    _propose(owner, files, words, as_json)


def _propose(person: Person, files: dict[str, str], words: str, as_json: bool) -> None:
    proposal_id = result_of(person.act("propose_rules", {"files": files, "note": words}))["proposal_id"]
    note("The host is checking, testing, proving, diffing and replaying it. It goes on if you leave.")
    page = person.inbox()
    while (
        proposal := next((p for p in page.proposals if p.proposal_id == proposal_id), None)
    ) and not proposal.assessment:
        page = person.inbox(page.position, _WAIT_S)
    if not (proposal and proposal.assessment):
        raise Failure("not_found", "the proposal was decided or replaced meanwhile")
    if as_json:
        print_json(proposal)
    else:
        show_proposal(proposal)
    if proposal.assessment.faults:
        raise SystemExit(1)
    note(f"It is not in force until someone runs `broker approve {proposal_id[:8]}`.")


@click.command()
@json_option
@as_owner
def rollback(owner: Person, as_json: bool) -> None:
    """Go back to the rules that were in force before these, or propose that if another must approve."""
    try:
        result = result_of(owner.act("roll_back_rules"))
    except Forbidden as refusal:
        if not {"second-reviewer", "shipped-rules"}.issuperset(refusal.rules):
            raise
        note("This needs another's approval, so it becomes a proposal.")
        files = result_of(owner.act("read_rules", {"previous": True}))["files"]
        _propose(owner, files, "Roll back to the rules before these.", as_json)
        raise SystemExit(3) from None
    if as_json:
        print_json(result)
    else:
        click.echo(f"rolled back: digest {result['policy_digest']}")
