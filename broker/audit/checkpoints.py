"""Checkpoints as C2SP signed notes (c2sp.org/signed-note, c2sp.org/tlog-checkpoint), and their keys."""

import re
import secrets
from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from broker.domain.errors import SetupError, advice, quoted
from broker.domain.merkle import Frontier

_ED25519 = b"\x01"
_PRIVATE_PREFIX = "PRIVATE+KEY+"
_KEY = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+(A[Q-Za-f][A-Za-z0-9+/]{42})")
_NOTE = re.compile(r"((.+)\n(0|[1-9][0-9]{0,18})\n([A-Za-z0-9+/]{43}=)\n)\n((?:— \S+ \S+\n){1,100})")
MAX_KEY_BYTES = 4096
MAX_KEPT_BYTES = 32 * 2**20


class BadCheckpoint(ValueError):
    """Its message says what the checkpoint is or lacks, with no subject."""


@dataclass(frozen=True)
class Checkpoint:
    size: int
    root: bytes


@dataclass(frozen=True)
class VerifierKey:
    name: str
    """Also the origin line of its checkpoints."""
    public: bytes

    @classmethod
    def parse(cls, text: str) -> "VerifierKey":
        name, key_id, public = _split_key(text.strip())
        key = cls(name, public)
        if key.key_id != key_id:
            raise ValueError("its key id does not match")
        return key

    def __str__(self) -> str:
        return f"{self.name}+{self.key_id.hex()}+{_base64(_ED25519 + self.public)}"

    @cached_property
    def key_id(self) -> bytes:
        return sha256(self.name.encode() + b"\n" + _ED25519 + self.public).digest()[:4]

    @property
    def fingerprint(self) -> str:
        """What `sha256sum audit.vkey` prints. The key id is too short to compare keys by."""
        return sha256(f"{self}\n".encode()).hexdigest()

    def open(self, note: str) -> Checkpoint:
        """What a note says, if this key signed it. Other signatures, such as a witness's, are ignored."""
        if not (match := _NOTE.fullmatch(note)):
            raise BadCheckpoint("is not a signed note of three lines")
        text, origin, size, root, signatures = match.groups()
        for line in signatures.splitlines():
            _, name, encoded = line.split(" ")
            if name == origin == self.name and self._signed(text, encoded):
                return Checkpoint(int(size), b64decode(root))
        raise BadCheckpoint(f"has no valid signature by the key {quoted(self.name)}")

    def _signed(self, text: str, encoded: str) -> bool:
        try:
            signature = b64decode(encoded, validate=True)
            Ed25519PublicKey.from_public_bytes(self.public).verify(signature[4:], text.encode())
        except (ValueError, InvalidSignature):
            return False
        return signature[:4] == self.key_id


class SigningKey:
    def __init__(self, name: str, seed: bytes) -> None:
        self._private = Ed25519PrivateKey.from_private_bytes(seed)
        self.verifier = VerifierKey(name, self._private.public_key().public_bytes_raw())

    @classmethod
    def generate(cls) -> "SigningKey":
        return cls(f"broker/{secrets.token_hex(8)}", secrets.token_bytes(32))

    @classmethod
    def parse(cls, text: str) -> "SigningKey":
        if not text.startswith(_PRIVATE_PREFIX):
            raise ValueError(f"it does not start with {_PRIVATE_PREFIX}")
        name, key_id, seed = _split_key(text.strip().removeprefix(_PRIVATE_PREFIX))
        key = cls(name, seed)
        if key.verifier.key_id != key_id:
            raise ValueError("its key id does not match")
        return key

    def serialize(self) -> str:
        secret = _base64(_ED25519 + self._private.private_bytes_raw())
        return f"{_PRIVATE_PREFIX}{self.verifier.name}+{self.verifier.key_id.hex()}+{secret}\n"

    def sign(self, tree: Frontier) -> str:
        name = self.verifier.name
        text = f"{name}\n{tree.size}\n{_base64(tree.root())}\n"
        return f"{text}\n— {name} {_base64(self.verifier.key_id + self._private.sign(text.encode()))}\n"


def read_verifier_key(path: Path) -> VerifierKey:
    try:
        return VerifierKey.parse(read_text(path, MAX_KEY_BYTES))
    except (OSError, ValueError) as error:
        hint = "it is the one line of the workspace's audit.vkey; take it from a backup or a snapshot"
        raise _unusable("bad_audit_key", "verifier key", path, error, hint) from error


def read_signing_key(path: Path) -> SigningKey:
    try:
        return SigningKey.parse(read_text(path, MAX_KEY_BYTES))
    except (OSError, ValueError) as error:
        hint = "put it back from a backup; no other key can continue this record"
        raise _unusable("bad_audit_key", "signing key", path, error, hint) from error


def read_checkpoints(path: Path, key: VerifierKey) -> list[Checkpoint]:
    return [checkpoint for checkpoint, _ in read_notes(path, key)]


def read_notes(path: Path, key: VerifierKey) -> list[tuple[Checkpoint, str]]:
    """A kept checkpoint with its note, or several that were appended to one file."""
    hint = "give what `broker audit checkpoint` printed for this record"
    try:
        # A note ends with the last of its signature lines.
        text = read_text(path, MAX_KEPT_BYTES).strip() + "\n"
        notes = re.sub(r"(?m)^(— .*\n)\n*(?=[^\n—])", "\\1\0", text).split("\0")
        return [(key.open(note), note) for note in notes]
    except BadCheckpoint as error:
        raise SetupError("bad_checkpoint", f"the checkpoint in {quoted(path, 400)} {error}", hint) from error
    except (OSError, ValueError) as error:
        raise _unusable("bad_checkpoint", "checkpoint", path, error, hint) from error


def read_text(path: Path, limit_bytes: int) -> str:
    """A file that may have passed through an editor or a mail: a BOM and CRLF do not matter."""
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(limit_bytes + 1)
    if len(text) > limit_bytes:
        raise ValueError(f"it is larger than {limit_bytes:,} bytes")
    return text


def _unusable(code: str, what: str, path: Path, error: Exception, hint: str) -> SetupError:
    why = error.strerror if isinstance(error, OSError) else error
    return SetupError(code, f"cannot use the {what} {quoted(path, 400)}: {why}", advice(error, hint))


def _split_key(text: str) -> tuple[str, bytes, bytes]:
    if not (match := _KEY.fullmatch(text)):
        raise ValueError("it is not an Ed25519 key of the form NAME+ID+KEY")
    return match[1], bytes.fromhex(match[2]), b64decode(match[3])[1:]


def _base64(data: bytes) -> str:
    return b64encode(data).decode()
