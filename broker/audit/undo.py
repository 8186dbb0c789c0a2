"""Keeps an archive readable when a write to it is torn.

A DuckDB checkpoint writes its new metadata into the free parts of blocks that still hold the old, and each
block of 256 KiB has one checksum. If the power fails within that write, DuckDB never opens the file again.
So those blocks are saved first, with the file's headers. While the headers are the same, the checkpoint has
not ended, and putting the blocks back gives the archive as it was.
"""

import fcntl
import os
from hashlib import sha256
from pathlib import Path

from duckdb import DuckDBPyConnection as Connection
from msgspec import msgpack

from broker.workspace import sync_folder

_HEADERS_BYTES = 3 * 4096
_DIGEST_BYTES = sha256().digest_size
_AT_RISK = """
    SELECT block_id, block_size FROM pragma_metadata_info('audit') AS metadata, pragma_database_size()
    WHERE database_name = 'audit' AND metadata.free_blocks > 0
"""


def path_of(archive: Path) -> Path:
    return archive.with_name(f"{archive.name}.undo")


def save(connection: Connection, archive: Path, descriptor: int) -> None:
    """The connection holds the file for writing. Closing `descriptor` would give up its lock."""
    spans = [(_HEADERS_BYTES + block * size, size) for block, size in connection.execute(_AT_RISK).fetchall()]
    parts = {start: os.pread(descriptor, size, start) for start, size in [(0, _HEADERS_BYTES), *spans]}
    saved = msgpack.encode(parts)
    with os.fdopen(os.open(path_of(archive), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(sha256(saved).digest() + saved)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(archive.parent)


def restore(archive: Path) -> bool:
    """Whether a write had been cut short. Nothing is done while another program has the file."""
    if not (path_of(archive).exists() and archive.is_file()):
        return False
    with archive.open("r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            content = path_of(archive).read_bytes()
        except (BlockingIOError, FileNotFoundError):
            return False
        if sha256(saved := content[_DIGEST_BYTES:]).digest() != content[:_DIGEST_BYTES]:
            return False  # The saving itself was cut short, so the archive was not written.
        blocks = msgpack.decode(saved, type=dict[int, bytes])
        if unfinished := file.read(_HEADERS_BYTES) == blocks.pop(0):
            for start, block in blocks.items():
                file.seek(start)
                file.write(block)
            file.flush()
        os.fsync(file.fileno())
        return unfinished
