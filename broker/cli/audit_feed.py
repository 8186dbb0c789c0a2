"""`broker audit mirror` and `follow`, which read the record from a running host and need no workspace."""

import sys
from contextlib import suppress
from pathlib import Path

import click
import msgspec

from broker.audit import following, ocsf
from broker.audit import mirror as mirroring
from broker.audit.checkpoints import VerifierKey
from broker.audit.database import RESTORE_HINT
from broker.cli.as_person import as_person
from broker.cli.audit_options import key_option, showing_progress
from broker.cli.common import counted, json_option, json_printable, note, print_json, printable
from broker.cli.endpoint import FILE
from broker.client import Person
from broker.domain.errors import BrokerError, SetupError


@click.command()
@click.argument("file", type=FILE)
@key_option
@json_option
@as_person
def mirror(person: Person, file: Path, key: VerifierKey | None, as_json: bool) -> None:
    """Make or extend a verified copy of the record. Exits with 1 if history was rewritten."""
    try:
        with showing_progress() as progress:
            copy = mirroring.mirror(file, person, key, progress)
    except SetupError as error:
        if error.hint == RESTORE_HINT:
            error.hint = "FILE is a new name, or a copy that `broker audit mirror` made under the same key"
        raise
    if as_json:
        print_json(vars(copy) | {"key": str(copy.key), "fingerprint": copy.key.fingerprint})
    else:
        click.echo(f"added {counted(copy.added, 'receipt')} to {printable(file)}, which has {copy.size:,}")
        click.echo(f"key fingerprint {copy.key.fingerprint}")
    if copy.added == copy.size and not key:
        note("the copy keeps to this key from now on: compare its fingerprint with the owner's")
    if copy.unsigned:
        note(f"not yet signed by the host, and so left for the next run: {counted(copy.unsigned, 'receipt')}")
    if copy.without_runs:
        seqs = ", ".join(map(str, copy.without_runs[:20]))
        raise BrokerError(
            "runs_missing", f"the host lacks or has changed the simulation runs of receipt {seqs}"
        )


@click.command()
@click.option(
    "--after",
    type=click.IntRange(-1, 2**62),
    default=-1,
    metavar="SEQ",
    help="The last receipt that you have. Default: -1, which is the start.",
)
@click.option("--format", "style", type=click.Choice(["json", "ocsf"]), default="json")
@click.option("--follow/--no-follow", "forever", default=True, help="Keep waiting for more. Ctrl-C ends it.")
@as_person
def follow(person: Person, after: int, style: str, forever: bool) -> None:
    """Print each receipt after SEQ on a line, once and in order, also across restarts of the host."""

    def on_outage(error: BrokerError) -> None:
        note(f"waiting for the host: {error.message}")

    with suppress(KeyboardInterrupt):
        for key_name, lines in following.follow(person, after, forever=forever, on_outage=on_outage):
            for line in lines:
                shown = msgspec.json.encode(ocsf.event(line, key_name)) if style == "ocsf" else line
                # A program gets the bytes that were hashed, and a terminal the same JSON with escapes.
                if sys.stdout.isatty():
                    shown = json_printable(shown.decode()).encode()
                # A write for each line, so that a kill between two of them tears none.
                click.echo(shown)
