"""An auditor's own copy of the record, which takes nothing on the host's word but its key, and that once.

A run is one transaction. It appends as the archiver does, and commits only if the copy's own tree, with the
new receipts added, has the root of the host's latest checkpoint. That is also the proof of consistency.
"""

import fcntl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
from duckdb import DuckDBPyConnection as Connection

from broker.audit import appending, archive, database, erasures, tables
from broker.audit.checkpoints import BadCheckpoint, VerifierKey
from broker.audit.database import one_row
from broker.audit.findings import Findings, OnProgress, silently
from broker.audit.reading import MEMORY_MB, WAIT_S
from broker.client import Person
from broker.domain.errors import BrokerError, SetupError, invalid, quoted
from broker.domain.merkle import Frontier
from broker.domain.receipts import Attachment
from broker.feed import Part, RecordPage
from broker.workspace import Workspace, write_private


@dataclass(frozen=True)
class Mirrored:
    size: int
    added: int
    unsigned: int
    """Receipts that the host has, and has not yet signed."""
    without_runs: list[int]
    """New receipts whose simulation runs the host did not give."""
    key: VerifierKey


class _Conflict(Exception):
    """The host's record does not continue the copy's. Its arguments are why, and the host's checkpoint."""


def mirror(
    path: Path, host: Person, key: VerifierKey | None = None, progress: OnProgress = silently
) -> Mirrored:
    """Makes or extends the copy at `path`. Without `key`, a new copy takes the key that the host names."""
    path = path.resolve()
    with _alone(path):
        if is_new := not path.exists():
            archive.create_file(path, _first_key(host, key))
        try:
            copy = _run(path, host, key, progress, MEMORY_MB)
        except database.OutOfMemory:
            # Many bodies of megabytes in a row need more.
            copy, is_new = _run(path, host, key, progress, None), False
        # Even of receipts that came blanked, a run that did not commit may have left bodies in free blocks.
        erasures.apply(path, always_rewrite=not is_new)
    return copy


def _run(
    path: Path, host: Person, key: VerifierKey | None, progress: OnProgress, memory_mb: int | None
) -> Mirrored:
    try:
        _catch_up(path)
        with database.open_archive(path, write=True, wait_s=WAIT_S) as connection:
            if memory_mb:
                database.limit_memory(connection, memory_mb)
            key = key or database.stored_key(connection, path)
            tree, note = database.signed_head(connection, path, key)
            start = tree.size
            try:
                unsigned = max(_extend(connection, tree, key, host, progress) - tree.size, 0)
            except _Conflict as conflict:
                raise _stop(path, note, *conflict.args) from None
            return Mirrored(tree.size, tree.size - start, unsigned, _without_runs(connection, start), key)
    except duckdb.Error as error:
        raise database.explain(path, error) from error


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    """DuckDB's own lock is not held between the steps of a run."""
    beside = Workspace(path.parent)
    if path == beside.archive and beside.signing_key.exists():
        raise invalid(f"{quoted(path, 400)} is a workspace's own archive", "name another file for the copy")
    if not path.parent.is_dir():
        raise invalid(f"there is no folder {quoted(path.parent, 400)}")
    with path.with_name(f".{path.name}.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError("archive_busy", f"another mirror is writing {quoted(path, 400)}") from None
        yield


def _catch_up(path: Path) -> None:
    """An older release may have made the copy, and a kill may have come before an erasure was applied."""
    database.mend(path)
    with database.open_archive(path, wait_s=WAIT_S) as connection:
        is_old = database.format_version(connection, path) < database.latest_version()
        must_erase = erasures.is_due(connection)
    if is_old:
        archive.migrate_file(path)
    if must_erase:
        erasures.apply(path, always_rewrite=True)


def _extend(
    connection: Connection, tree: Frontier, key: VerifierKey, host: Person, progress: OnProgress
) -> int:
    """Brings the copy and its `tree` up to the host's checkpoint, or raises. Returns the host's size."""
    start = stop = tree.size
    connection.begin()
    for page, (lines, leaves) in _pages(host, start):
        if (other := _key_of(page)) != key:
            raise _Conflict(f"its key has the fingerprint {other.fingerprint}, not {key.fingerprint}", None)
        if page.receipts:
            stop += appending.insert_receipts(connection, lines, leaves)
        progress("Fetching receipts", stop - start, page.size - start)
    note, seen_at = page.checkpoint or "", datetime.now(UTC).replace(tzinfo=None)

    try:
        signed = key.open(note)
    except BadCheckpoint as error:
        raise _Conflict(f"its checkpoint {error}", note) from None
    if signed.size < start:
        raise _Conflict(f"it was cut short, from {start:,} receipts to {signed.size:,}", note)
    appending.extend_by_rows(connection, tree, stop)
    (places,) = one_row(connection, "SELECT count(DISTINCT seq) FROM receipts WHERE seq >= ?", start)
    if {tree.size, stop, start + places} != {signed.size} or tree.root() != signed.root:
        why = f"the copy's {start:,} receipts and the {stop - start:,} new ones are not what it signed"
        raise _Conflict(f"its history was rewritten: {why}", note)
    if stop == start:
        return page.size

    _add_attachments(connection, host, range(start, stop))
    findings = Findings()
    tables.check_policy_sets(connection, findings, start)
    erasures.check(connection, findings, start)
    if findings.kept:
        raise _Conflict(f"it fails at {findings.kept[0]}", note)
    query = "INSERT INTO checkpoints (size, note, frontier, seen_at) VALUES (?, ?, ?, ?)"
    connection.execute(query, (tree.size, note, tree.pack(), seen_at))
    connection.commit()
    connection.execute("CHECKPOINT audit")
    return page.size


def _pages(host: Person, start: int) -> Iterator[tuple[RecordPage, tuple[bytes, str]]]:
    """Up to the one with the checkpoint. The next is fetched and hashed while the caller stores the last."""

    def fetch(start: int) -> tuple[RecordPage, tuple[bytes, str]]:
        page = host.record(start - 1, signed=True)
        return page, appending.hashed(list(map(bytes, page.receipts)))

    with ThreadPoolExecutor(1) as thread:
        page, rows = fetch(start)
        while page.checkpoint is None:
            if not page.receipts:
                hint = "the owner's `broker status` says why its archive is behind"
                raise BrokerError("unavailable", "the host has no signed checkpoint to give", hint)
            start += len(page.receipts)
            coming = thread.submit(fetch, start)
            yield page, rows
            page, rows = coming.result()
        yield page, rows


def _first_key(host: Person, wanted: VerifierKey | None) -> VerifierKey:
    key = _key_of(host.record(after=2**62))
    if wanted and key != wanted:
        message = (
            f"this is another host: its key has the fingerprint {key.fingerprint}, not {wanted.fingerprint}"
        )
        raise BrokerError("archive_foreign", message, "check --url and --key")
    return key


def _key_of(page: RecordPage) -> VerifierKey:
    if page.format_version > (known := database.latest_version()):
        message = f"the host's record has format {page.format_version}, and this broker knows format {known}"
        raise SetupError("newer_format", message, "upgrade broker")
    try:
        return VerifierKey.parse(page.key)
    except ValueError as error:
        raise BrokerError("bad_audit_key", f"the host's key cannot be used: {error}") from None


def _add_attachments(connection: Connection, host: Person, seqs: range) -> None:
    """Each is handed over as the outbox would, and so is kept only under the digest that a receipt names."""
    with TemporaryDirectory(prefix="broker-mirror-") as folder:
        spool = Path(folder, "attachment")
        for kind, attached in appending.ATTACHED.items():
            for seq, parts in groupby(_parts(host, kind, seqs), attrgetter("seq")):
                with spool.open("wb") as file:
                    file.writelines(part.text.encode() for part in parts)
                content = spool.name if attached.in_file else spool.read_bytes().decode()
                appending.insert_attachment(connection, Attachment(seq, kind, content), spool.parent)


def _parts(host: Person, kind: str, seqs: range) -> Iterator[Part]:
    place = seqs.start, 0
    while parts := host.attachments(kind, *place, before=seqs.stop).parts:
        for part in parts:
            if part.seq not in seqs or (part.seq, part.next_piece) <= place:
                raise _Conflict(f"it gave an attachment of receipt {part.seq} out of turn", None)
            place = part.seq, part.next_piece
            yield part


def _without_runs(connection: Connection, start: int) -> list[int]:
    """A host may have lost a simulation's file. As in its archive, that holds back no receipt."""
    query = """
        SELECT seq FROM receipts WHERE seq >= $1 AND evidence.runs > 0
        EXCEPT SELECT seq FROM simulation_runs WHERE seq >= $1 ORDER BY seq
    """
    return [seq for (seq,) in connection.execute(query, (start,)).fetchall()]


def _stop(path: Path, own_note: str | None, why: str, hosts_note: str | None) -> BrokerError:
    """Keeps both checkpoints, in the form that `verify --against` reads."""
    hint = "the copy is unchanged"
    if hosts_note:
        evidence = path.with_name(f"{path.name}.conflict-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.txt")
        write_private(evidence, ((own_note or "") + hosts_note).encode(), replace=False)
        hint += f", and its checkpoint and the host's are kept in {quoted(evidence, 400)}"
    hint += "; ask the owner why, and mirror a record that was restored or replaced to a new file"
    return BrokerError("history_rewritten", f"the host's record does not continue this copy: {why}", hint)
