"""What an auditor takes away: a checkpoint to keep, and the proof that one receipt is under it."""

from base64 import b64decode, b64encode
from pathlib import Path
from typing import Literal

import msgspec

from broker.audit import appending, database
from broker.audit.archive import workspace_key
from broker.audit.checkpoints import BadCheckpoint, Checkpoint, VerifierKey, read_text
from broker.audit.findings import OnProgress, silently
from broker.audit.reading import Record, receipt_body
from broker.domain.errors import BrokerError, quoted
from broker.domain.merkle import Frontier, audit_ranges, leaf_hash, root_from_path
from broker.workspace import Workspace

MAX_PROOF_BYTES = 64 * 2**20


class Proof(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1]
    seq: int
    body: str
    path: list[str]
    """RFC 6962's audit path, from the leaf upwards, in base64."""
    checkpoint: str


class BadProof(BrokerError):
    def __init__(self, why: object) -> None:
        hint = "a proof is what `broker audit prove` printed, unchanged, for the record of this key"
        super().__init__("bad_proof", f"the proof does not hold: {why}", hint)


def latest_checkpoint(record: Record, key: VerifierKey, workspace: Workspace | None) -> str:
    """A note that covers the whole record. A workspace signs a new one if receipts wait in the outbox."""
    tree, note = database.signed_head(record.connection, record.path, key)
    if workspace and record.outbox:
        appending.check_continuity(tree.size, record.outbox)
        archived = tree.size
        appending.extend_by_rows(record.connection, tree, record.outbox.size)
        appending.check_same_history(tree, record.outbox)
        if note is None or tree.size > archived:
            return workspace_key(workspace).sign(tree)
    if note is None:
        raise BrokerError("not_found", f"{quoted(record.path, 400)} has no receipts, and so no checkpoint")
    return note


def prove(record: Record, seq: int, note: str, key: VerifierKey, progress: OnProgress = silently) -> Proof:
    body = receipt_body(record.connection, seq)
    size = key.open(note).size
    path, done = [], 1
    for leaves in audit_ranges(seq, size):
        subtree = Frontier()
        for hashes in appending.leaf_hashes(record.connection, leaves.start, leaves.stop):
            subtree.extend(hashes)
            progress("Building the path", done := done + len(hashes), size)
        path.append(b64encode(subtree.root()).decode())
    proof = Proof(version=1, seq=seq, body=body, path=path, checkpoint=note)
    try:
        check_proof(proof, key)
    except BadProof as error:
        message = f"receipt {seq} cannot be proved: the record is not what its checkpoint signed"
        raise BrokerError("archive_damaged", message, "run `broker audit verify`") from error
    return proof


def read_proof(path: Path) -> Proof:
    try:
        return msgspec.json.decode(read_text(path, MAX_PROOF_BYTES), type=Proof)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadProof(f"{quoted(path, 400)} is not a proof: {error}") from error


def check_proof(proof: Proof, key: VerifierKey) -> Checkpoint:
    """Raises BadProof unless `key` signed a tree that has this body at this seq."""
    try:
        checkpoint = key.open(proof.checkpoint)
        path = [b64decode(sibling, validate=True) for sibling in proof.path]
        root = root_from_path(leaf_hash(proof.body.encode()), proof.seq, checkpoint.size, path)
    except BadCheckpoint as error:
        raise BadProof(f"its checkpoint {error}") from error
    except ValueError as error:
        raise BadProof(error) from error
    if root != checkpoint.root:
        raise BadProof("the receipt and its path do not lead to the signed root")
    return checkpoint
