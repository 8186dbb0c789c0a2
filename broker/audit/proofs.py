"""What an auditor takes away: a checkpoint to keep, and the proofs of what it covers."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec

from broker.audit import appending, database
from broker.audit.archive import workspace_key
from broker.audit.checkpoints import BadCheckpoint, Checkpoint, VerifierKey, read_text
from broker.audit.findings import OnProgress, silently
from broker.audit.reading import Record, receipt_body
from broker.domain.errors import BrokerError, quoted
from broker.domain.merkle import HASH_BYTES, Frontier, leaf_hash, node_hash
from broker.workspace import Workspace

MAX_PROOF_BYTES = 64 * 2**20


class Proof(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1]
    seq: int
    body: str
    path: list[str]
    """RFC 6962's audit path, from the leaf upwards, in base64."""
    checkpoint: str


class ConsistencyProof(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: Literal[1]
    old_checkpoint: str
    path: list[str]
    """RFC 6962's consistency proof, in base64."""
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
    path = _roots(record, audit_ranges(seq, key.open(note).size), progress)
    proof = Proof(version=1, seq=seq, body=body, path=path, checkpoint=note)
    try:
        check_proof(proof, key)
    except BadProof as error:
        message = f"receipt {seq} cannot be proved: the record is not what its checkpoint signed"
        raise BrokerError("archive_damaged", message, "run `broker audit verify`") from error
    return proof


def prove_consistency(
    record: Record, old_note: str, note: str, key: VerifierKey, progress: OnProgress = silently
) -> ConsistencyProof:
    old_size, size = key.open(old_note).size, key.open(note).size
    try:
        path = _roots(record, consistency_ranges(old_size, size), progress)
        proof = ConsistencyProof(version=1, old_checkpoint=old_note, path=path, checkpoint=note)
        check_consistency(proof, key)
    except (BadProof, ValueError) as error:
        message = f"this record of {size:,} receipts does not extend the checkpoint of {old_size:,}"
        hint = "keep both; `broker audit verify --against` says where they part"
        raise BrokerError("history_rewritten", message, hint) from error
    return proof


def _roots(record: Record, subtrees: list[range], progress: OnProgress) -> list[str]:
    roots, done, total = [], 0, sum(map(len, subtrees))
    for leaves in subtrees:
        subtree = Frontier()
        for hashes in appending.leaf_hashes(record.connection, leaves.start, leaves.stop):
            subtree.extend(hashes)
            progress("Building the path", done := done + len(hashes), total)
        roots.append(b64encode(subtree.root()).decode())
    return roots


def audit_ranges(index: int, size: int) -> list[range]:
    """The subtrees whose roots prove that leaf `index` is in a tree of `size`, from the leaf upwards."""
    ranges = []
    start, stop = 0, size
    while stop - start > 1:
        split = start + (1 << ((stop - start - 1).bit_length() - 1))
        if index < split:
            ranges.append(range(split, stop))
            stop = split
        else:
            ranges.append(range(start, split))
            start = split
    return ranges[::-1]


def root_from_path(leaf: bytes, index: int, size: int, path: list[bytes]) -> bytes:
    """The root that an inclusion proof leads to. Raises ValueError for a path of the wrong shape."""
    if not 0 <= index < size:
        raise ValueError(f"a tree of {size} leaves has no leaf {index}")
    ranges = audit_ranges(index, size)
    if len(path) != len(ranges) or any(len(sibling) != HASH_BYTES for sibling in path):
        raise ValueError(f"the path of leaf {index} of {size} is {len(ranges)} hashes of {HASH_BYTES} bytes")
    for subtree, sibling in zip(ranges, path, strict=True):
        leaf = node_hash(leaf, sibling) if index < subtree.start else node_hash(sibling, leaf)
    return leaf


def consistency_ranges(old_size: int, size: int) -> list[range]:
    """The subtrees of RFC 6962's PROOF(old_size, size).

    They are the last full subtree of the old tree, and the siblings on the way up from it. If that
    subtree is the whole old tree, its root is known and is left out.
    """
    if not 0 < old_size <= size:
        raise ValueError(f"a tree of {size} leaves cannot be shown to extend one of {old_size}")
    if old_size == size:
        return []
    last = range(old_size & (old_size - 1), old_size)
    siblings = [leaves for leaves in audit_ranges(old_size - 1, size) if leaves.start not in last]
    return [last, *siblings] if last.start else siblings


def read_proof(path: Path) -> Proof | ConsistencyProof:
    try:
        fields = msgspec.json.decode(read_text(path, MAX_PROOF_BYTES), type=dict)
        if "old_checkpoint" in fields:
            return msgspec.convert(fields, ConsistencyProof)
        return msgspec.convert(fields, Proof)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadProof(f"{quoted(path, 400)} is not a proof: {error}") from error


def check_proof(proof: Proof, key: VerifierKey) -> Checkpoint:
    """Raises BadProof unless `key` signed a tree that has this body at this seq."""
    with _faults_named():
        checkpoint = key.open(proof.checkpoint)
        path = [b64decode(sibling, validate=True) for sibling in proof.path]
        root = root_from_path(leaf_hash(proof.body.encode()), proof.seq, checkpoint.size, path)
    if root != checkpoint.root:
        raise BadProof("the receipt and its path do not lead to the signed root")
    return checkpoint


def check_consistency(proof: ConsistencyProof, key: VerifierKey) -> tuple[Checkpoint, Checkpoint]:
    """Raises BadProof unless `key` signed both trees, and the old one is the start of the new."""
    with _faults_named():
        old, new = key.open(proof.old_checkpoint), key.open(proof.checkpoint)
        subtrees = consistency_ranges(old.size, new.size)
        roots = [b64decode(root, validate=True) for root in proof.path]
    if [len(root) for root in roots] != [HASH_BYTES] * len(subtrees):
        raise BadProof(f"the path from {old.size} to {new.size} is {len(subtrees)} hashes of 32 bytes")
    path = list(zip(subtrees, roots, strict=True))
    old_root = new_root = path.pop(0)[1] if path and subtrees[0].stop == old.size else old.root
    for leaves, root in path:
        if leaves.start < old.size:
            old_root, new_root = node_hash(root, old_root), node_hash(root, new_root)
        else:
            new_root = node_hash(new_root, root)
    if (old_root, new_root) != (old.root, new.root):
        raise BadProof("its path does not lead to both signed roots")
    return old, new


@contextmanager
def _faults_named() -> Iterator[None]:
    try:
        yield
    except BadCheckpoint as error:
        raise BadProof(f"its checkpoint {error}") from error
    except ValueError as error:
        raise BadProof(error) from error
