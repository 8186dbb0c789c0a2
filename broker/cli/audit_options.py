"""What the `broker audit` commands share: the verifier key, and a display of progress."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from broker.audit.checkpoints import VerifierKey, read_verifier_key
from broker.audit.findings import OnProgress
from broker.cli.common import note

_LOG_EVERY_S = 5


def _load_key(_: click.Context, __: click.Parameter, given: str | None) -> VerifierKey | None:
    if given is None:
        return None
    try:
        return VerifierKey.parse(given)
    except ValueError:
        return read_verifier_key(Path(given))


key_option = click.option(
    "--key", callback=_load_key, metavar="KEY", help="The verifier key: an audit.vkey, or the line in it."
)


@contextmanager
def showing_progress() -> Iterator[OnProgress]:
    """A bar on a terminal; elsewhere, such as in CI, a line every few seconds."""
    if not sys.stderr.isatty():
        logged_at = time.monotonic()

        def log(what: str, done: int, total: int) -> None:
            nonlocal logged_at
            if time.monotonic() - logged_at >= _LOG_EVERY_S:
                logged_at = time.monotonic()
                note(f"{what}: {done:,} of {total:,}")

        yield log
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Opening the record", total=None)
        yield lambda what, done, total: bar.update(task, description=what, completed=done, total=total)
