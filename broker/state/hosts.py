"""The hosts that share a state, and the evidence that passes between them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from broker.domain.errors import SetupError, quoted
from broker.state.database import Connection, Database
from broker.state.location import Server
from broker.workspace import sync_folder

_PIECE_BYTES = 1 << 20
_EVIDENCE = re.compile(r"evidence/\w[\w-]*/\w[\w.-]*")


class HostRow(NamedTuple):
    name: str
    archived: int
    active: bool
    seen_at: str | None
    problem: str | None


def archived_by(connection: Connection | Database, server: Server) -> int:
    row = connection.execute("SELECT archived FROM hosts WHERE name = ?", (server.host,)).fetchone()
    return row[0] if row else 0


class Hosts:
    """A standby holds no lock, and writes nothing but its own row."""

    def __init__(self, database: Database, server: Server) -> None:
        self._execute = database.execute
        self.server = server

    def all(self) -> list[HostRow]:
        query = "SELECT name, archived, active, seen_at, problem FROM hosts ORDER BY name"
        return [HostRow(*row) for row in self._execute(query)]

    def last_active(self) -> str | None:
        return next((host.name for host in self.all() if host.active), None)

    def add(self, name: str) -> None:
        """From now on, the outbox keeps every receipt for it."""
        self._execute("INSERT INTO hosts (name, archived, active) VALUES (?, 0, FALSE)", (name,))

    def drop(self, name: str) -> None:
        self._execute("DELETE FROM hosts WHERE name = ?", (name,))

    def become_active(self) -> None:
        self._execute(
            "UPDATE hosts SET active = (name = :name), problem = NULL WHERE active OR name = :name",
            {"name": self.server.host},
        )

    def set_archived(self, size: int, name: str | None = None) -> None:
        self._execute("UPDATE hosts SET archived = ? WHERE name = ?", (size, name or self.server.host))

    def set_seen(self, now: str, problem: str | None) -> None:
        query = "UPDATE hosts SET seen_at = ?, problem = ? WHERE name = ?"
        self._execute(query, (now, problem, self.server.host))

    def share(self, seq: int, folder: Path, pattern: str) -> None:
        """In the unit of the receipt that vouches for these files. A later standby is made with them."""
        if len(self.all()) < 2:
            return
        query = "INSERT INTO host_files (seq, path, piece, origin, content) VALUES (?, ?, ?, ?, ?)"
        for path in filter(Path.is_file, (self.server.root / folder).glob(pattern)):
            with path.open("rb") as file:
                for piece in range(path.stat().st_size // _PIECE_BYTES + 1):
                    values = (seq, str(folder / path.name), piece, self.server.host, file.read(_PIECE_BYTES))
                    self._execute(query, values)


def fetch_evidence(connection: Connection, server: Server, start: int) -> None:
    """Writes the files of the receipts from `start` that other hosts made."""
    query = "SELECT seq, path, count(*) FROM host_files WHERE seq >= ? AND origin <> ? GROUP BY seq, path"
    for seq, name, pieces in connection.execute(query, (start, server.host)).fetchall():
        if not _EVIDENCE.fullmatch(name):
            raise SetupError("damaged_state", f"{server} holds a file that is no evidence: {quoted(name)}")
        path = server.root / name
        for folder in (path.parent.parent, path.parent):
            folder.mkdir(mode=0o700, exist_ok=True)
        draft = path.with_name(f"{os.urandom(8).hex()}.partial")
        draft.touch(mode=0o600)
        try:
            with draft.open("wb") as file:
                for piece in range(pieces):
                    query = "SELECT content FROM host_files WHERE seq = ? AND path = ? AND piece = ?"
                    file.write(connection.execute(query, (seq, name, piece)).fetchone()[0])
            sync_folder(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        for folder in (path.parent, path.parent.parent, server.root):
            sync_folder(folder)
