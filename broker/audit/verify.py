"""Verification, which trusts nothing but the verifier key. docs/record.md gives the same numbered steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import duckdb
import msgspec

from broker.audit import database, erasures, models, tables
from broker.audit.checkpoints import VerifierKey, read_checkpoints, read_verifier_key
from broker.audit.findings import Findings, OnProgress, Step, VerificationFailed, silently
from broker.audit.history import History
from broker.audit.reading import Record, read_record, record_size
from broker.domain import times
from broker.domain.errors import BrokerError
from broker.workspace import Workspace, write_private

__all__ = ["LastVerification", "Report", "VerificationFailed", "last_verification", "verify"]

LAST_VERIFICATION = "last-verification.json"
_FAULTS_OF_THE_RECORD = ("archive_missing", "archive_damaged", "archive_foreign", "archive_gap")


@dataclass(frozen=True, kw_only=True)
class Report:
    size: int
    signed_size: int
    """Receipts past this wait in the outbox, and were checked against the tree in state.sqlite."""
    root: bytes
    checkpoints: int
    kept_checkpoints: int
    policy_sets: int
    simulation_runs: int
    decisions: int | None
    """How many were decided again; None unless the verification was deep."""
    masked_calls: int = 0
    """How many could not be, because sensitive text was masked in their facts."""
    unchecked_tallies: int = 0
    """How many decisions read a tally that rests on erased receipts."""
    erased: int = 0
    """How many receipts have only a remnant."""
    key: VerifierKey


class LastVerification(msgspec.Struct, frozen=True, kw_only=True):
    """A note for the owner's pages. It is no evidence: anyone who can change the record can change it."""

    time: str
    size: int | None
    verdict: Literal["verified", "failed"]
    deep: bool = False
    message: str | None = None
    faults: tuple[tuple[int, int, str], ...] = ()
    """The findings that name receipts: the first, the last, and what is wrong among them."""

    def faults_of(self, seq: int) -> list[str]:
        return [message for first, last, message in self.faults if first <= seq <= last]


def verify(
    workspace: Workspace | None = None,
    file: Path | None = None,
    key: VerifierKey | None = None,
    *,
    against: Sequence[Path] = (),
    deep: bool = False,
    progress: OnProgress = silently,
) -> Report:
    """Verifies `file` if given, else the workspace's record. Raises VerificationFailed with each finding."""
    if file is None:
        workspace = (workspace or Workspace.locate()).require()
    noted = workspace if file is None else None
    size = None
    try:
        with read_record(workspace, file) as record, _damage_explained(record):
            size = record_size(record.connection)
            report = _run_steps(record, key or default_key(record, noted), against, deep, progress)
    except BrokerError as error:
        if noted and (isinstance(error, VerificationFailed) or error.code in _FAULTS_OF_THE_RECORD):
            _leave_note(noted, size, deep, error)
        raise
    if noted:
        _leave_note(noted, size, deep, None)
    return report


def _run_steps(
    record: Record, key: VerifierKey, against: Sequence[Path], deep: bool, progress: OnProgress
) -> Report:
    connection = record.connection
    findings = Findings()

    # 1. The tables and views are ours, and the file is this key's.
    if not tables.check_layout(connection, record.path, findings):
        findings.raise_if_any()
    if (own := database.stored_key(connection, record.path)) != key:
        message = f"the file names the key with fingerprint {own.fingerprint}, not {key.fingerprint}"
        findings.add(Step.LAYOUT, message)
        findings.raise_if_any()

    kept = [checkpoint for path in against for checkpoint in read_checkpoints(path, key)]
    history = History(record, key, kept, findings)

    # 2 to 5. The bodies are complete and in order, and give every root that was signed or kept.
    # 6, meanwhile. The columns follow from the bodies.
    with tables.checking_columns(connection, findings, progress):
        history.check(progress)

    # 7 and 8. The policy sets, the runs and their models are those that the bodies name.
    policy_sets = tables.check_policy_sets(connection, findings)
    runs = tables.check_runs(connection, findings, progress)
    models.check(connection, findings)

    # 13. Nothing was blanked, and nothing that stays was changed, but as an `erased` receipt says.
    erased = erasures.check(connection, findings)
    findings.raise_if_any()

    # 9 to 12. What the host signed is also right: Cedar decides alike, and all the sums add up.
    decisions, masked_calls, unchecked_tallies = None, 0, 0
    if deep:
        from broker.audit.deep import check_deeply  # Only this needs Cedar.

        decisions, masked_calls, unchecked_tallies = check_deeply(connection, findings, progress)
        findings.raise_if_any()

    return Report(
        size=history.tree.size,
        signed_size=history.signed_size,
        root=history.tree.root(),
        checkpoints=history.checkpoints,
        kept_checkpoints=len(kept),
        policy_sets=policy_sets,
        simulation_runs=runs,
        decisions=decisions,
        masked_calls=masked_calls,
        erased=erased,
        unchecked_tallies=unchecked_tallies,
        key=key,
    )


def default_key(record: Record, workspace: Workspace | None) -> VerifierKey:
    """The workspace's key. A lone file has only its own word, so its user must compare the fingerprint."""
    if workspace:
        return read_verifier_key(workspace.verifier_key)
    return database.stored_key(record.connection, record.path)


@contextmanager
def _damage_explained(record: Record) -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise database.explain(record.path, error) from error


def last_verification(workspace: Workspace) -> LastVerification | None:
    try:
        return msgspec.json.decode((workspace.root / LAST_VERIFICATION).read_bytes(), type=LastVerification)
    except (OSError, msgspec.DecodeError):
        return None


def _leave_note(workspace: Workspace, size: int | None, deep: bool, fault: BrokerError | None) -> None:
    findings = fault.findings if isinstance(fault, VerificationFailed) else []
    note = LastVerification(
        time=times.to_text(times.from_datetime(datetime.now(UTC))),
        size=size,
        verdict="failed" if fault else "verified",
        deep=deep,
        message=fault.message if fault else None,
        faults=tuple((each.seqs[0], each.seqs[-1], each.message) for each in findings if each.seqs),
    )
    # A workspace on read-only media can still be verified.
    with suppress(OSError):
        write_private(workspace.root / LAST_VERIFICATION, msgspec.json.encode(note) + b"\n")
