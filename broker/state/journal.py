"""The writing side of the outbox, and the tree's one row."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from broker.domain.errors import SetupError, advice
from broker.domain.merkle import HASH_BYTES
from broker.domain.receipts import Attachment
from broker.state.database import Database, Staged
from broker.state.hosts import Hosts, archived_by


def damaged(why: object) -> SetupError:
    hint = "put the latest state.sqlite back, or go on from a backup with `broker restore`"
    return SetupError("damaged_state", f"state.sqlite is damaged: {why}", advice(why, hint))


def read_tree(execute: Callable[[str], Any]) -> tuple[int, bytes, int]:
    match execute("SELECT size, frontier, clock_ms FROM tree").fetchall():
        case [(int(size), bytes(frontier), int(clock_ms))] if len(frontier) == size.bit_count() * HASH_BYTES:
            return size, frontier, clock_ms
    raise damaged("its table `tree` does not hold one sound row")


class Journal:
    def __init__(self, database: Database, hosts: Hosts | None = None) -> None:
        self._database, self._hosts = database, hosts
        self._execute = database.execute
        self._execute_many = database.execute_many

    def tree(self) -> tuple[int, bytes, int]:
        """Size, frontier and clock, as last committed."""
        return read_tree(self._execute)

    def save_tree(self, size: int, frontier: bytes, clock_ms: int) -> None:
        self._execute("UPDATE tree SET size = ?, frontier = ?, clock_ms = ?", (size, frontier, clock_ms))

    def save_clock(self, clock_ms: int) -> None:
        self._execute("UPDATE tree SET clock_ms = ?", (clock_ms,))

    def append(self, staged: list[Staged]) -> None:
        rows = [(entry.receipt.seq, entry.body.decode()) for entry in staged]
        self._execute_many("INSERT INTO outbox (seq, body) VALUES (?, ?)", rows)

    def attach(self, attachment: Attachment) -> None:
        values = (attachment.seq, attachment.kind, attachment.content)
        self._execute("INSERT INTO attachments (seq, kind, content) VALUES (?, ?, ?)", values)
        if self._hosts and attachment.kind != "policy_set":
            path = Path(attachment.content)
            self._hosts.share(
                attachment.seq, path.parent, "*" if attachment.kind == "simulation_runs" else path.name
            )

    def first_seq(self) -> int | None:
        """Of those that wait for this host's archive."""
        return self.oldest_seq(archived_by(self._database, self._hosts.server) if self._hosts else 0)

    def oldest_seq(self, start: int = 0) -> int | None:
        seq: int | None = self._execute("SELECT min(seq) FROM outbox WHERE seq >= ?", (start,)).fetchone()[0]
        return seq

    def bodies(self, start: int, limit: int) -> list[str]:
        query = "SELECT body FROM outbox WHERE seq >= ? ORDER BY seq LIMIT ?"
        return [body for (body,) in self._execute(query, (start, limit))]

    def clear_before(self, seq: int) -> None:
        self._execute("DELETE FROM outbox WHERE seq < ?", (seq,))
        self._execute("DELETE FROM attachments WHERE seq < ?", (seq,))
        if self._hosts:
            self._execute("DELETE FROM host_files WHERE seq < ?", (seq,))


class Settings:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def get(self, name: str) -> str | None:
        row = self._execute("SELECT value FROM settings WHERE name = ?", (name,)).fetchone()
        return row[0] if row else None

    def set(self, name: str, value: str) -> None:
        self._execute(
            "INSERT INTO settings (name, value) VALUES (?, ?)"
            " ON CONFLICT (name) DO UPDATE SET value = excluded.value",
            (name, value),
        )
