"""How a command reads the record: the workspace's, or with `--file` a snapshot in either format."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

import click

from broker.domain.errors import SetupError
from broker.workspace import Workspace

# DuckDB loads only when a record is opened, since most policy commands read none.
if TYPE_CHECKING:
    from broker.audit.reading import Record

file_option = click.option(
    "--file",
    type=click.Path(path_type=Path),
    help="An audit.duckdb, a mirror or an exported snapshot, in place of the workspace's record.",
)


def _client_id(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    """A name would fit no receipt, which reads as if the client had no such operation."""
    try:
        return None if given is None else str(UUID(given.strip()))
    except ValueError:
        raise click.BadParameter("give a client's whole id, which the view `clients` has") from None


client_option = click.option(
    "--client", metavar="UUID", callback=_client_id, help="The operation's client, if several used its id."
)


@contextmanager
def archive_of(file: Path | None) -> Iterator[Path | None]:
    from broker.audit.database import RESTORE_HINT
    from broker.audit.snapshot import as_archive

    try:
        with as_archive(file) if file else nullcontext() as archive:
            yield archive
    except SetupError as error:
        # Whoever names a file has no workspace to restore, and may have named the wrong one.
        if file and error.hint == RESTORE_HINT:
            hint = "--file takes a whole audit.duckdb, or the file or folder that `broker audit export` wrote"
            raise SetupError(error.code, error.message, hint) from None
        raise


@contextmanager
def opened_record(workspace: Workspace, file: Path | None, **options: Any) -> Iterator["Record"]:
    """`options` are those of `read_record`."""
    from broker.audit.reading import read_record

    with archive_of(file) as archive, read_record(workspace, archive, **options) as record:
        yield record
