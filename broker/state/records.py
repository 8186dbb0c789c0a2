"""Experiments and what follows from them, and each client's handles for them. Records never change."""

import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from uuid import uuid4

from msgspec import json

from broker.domain.records import Record, RecordKind
from broker.state.database import Database, placeholders
from broker.state.memo import Memo

_decode = json.Decoder(Record).decode


class Records:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._handles = Memo(database, self._load_handle)
        self._named = Memo(database, self._load_named, size=512)

    def add(
        self,
        kind: RecordKind,
        body: dict[str, Any],
        *,
        parent: Record | None,
        task: str,
        scopes: Iterable[str],
        now: str,
    ) -> Record:
        """Whatever reaches the parent reaches the new record too."""
        record_id = str(uuid4())
        record = Record(
            record_id=record_id,
            kind=kind,
            experiment_id=parent.experiment_id if parent else record_id,
            parent_id=parent.record_id if parent else None,
            task=task,
            scopes=tuple(dict.fromkeys([*(parent.scopes if parent else ()), record_id, *scopes])),
            created_at=now,
            body=body,
        )
        self._execute(
            "INSERT INTO records (record_id, kind, experiment_id, data) VALUES (?, ?, ?, ?)",
            (record_id, kind, record.experiment_id, json.encode(record)),
        )
        for scope in record.scopes if kind == "experiment" else ():
            self._execute(
                "INSERT INTO record_scopes (scope, kind, position)"
                " SELECT ?, kind, position FROM records WHERE record_id = ?",
                (scope, record_id),
            )
        return record

    def drop_name(self, revision_id: str) -> None:
        """For an erasure, which is the one change there is. The name is a revision's only free text."""
        revision = self[revision_id]
        revision.body["name"] = ""
        self._execute("UPDATE records SET data = ? WHERE record_id = ?", (json.encode(revision), revision_id))
        self._named.clear()

    def get(self, record_id: str | None) -> Record | None:
        row = self._execute("SELECT data FROM records WHERE record_id = ?", (record_id,)).fetchone()
        return _decode(row[0]) if row else None

    def __getitem__(self, record_id: str | None) -> Record:
        if (record := self.get(record_id)) is None:
            raise KeyError(record_id)
        return record

    def of_experiment(
        self, experiment_id: str, kind: RecordKind, after: str | None = None
    ) -> Iterator[Record]:
        """Oldest first, starting past the record `after`."""
        rows = self._execute(
            f"SELECT data FROM records WHERE experiment_id = ? AND kind = ? AND {_PAST} ORDER BY position",
            (experiment_id, kind, after),
        )
        return (_decode(data) for (data,) in rows)

    def history(self, experiment_id: str, kind: RecordKind, limit: int, offset: int) -> list[Record]:
        """Newest first."""
        rows = self._execute(
            "SELECT data FROM records WHERE experiment_id = ? AND kind = ?"
            " ORDER BY position DESC LIMIT ? OFFSET ?",
            (experiment_id, kind, limit, offset),
        )
        return [_decode(data) for (data,) in rows]

    def experiments_in(self, scopes: Collection[str], after: str | None = None) -> Iterator[Record]:
        """The experiments that are worth asking Cedar about, oldest first."""
        rows = self._execute(
            "SELECT data FROM records WHERE position IN (SELECT position FROM record_scopes WHERE scope IN"
            f" ({placeholders(scopes)}) AND kind = 'experiment' AND {_PAST}) ORDER BY position",
            (*scopes, after),
        )
        return (_decode(data) for (data,) in rows)

    def current_revision(self, experiment_id: str) -> Record:
        return self.history(experiment_id, "revision", 1, 0)[0]

    def newest(self, kind: RecordKind, limit: int, offset: int = 0) -> list[Record]:
        query = "SELECT data FROM records WHERE kind = ? ORDER BY position DESC LIMIT ? OFFSET ?"
        return [_decode(data) for (data,) in self._execute(query, (kind, limit, offset))]

    def evidence_folders(self, limit: int) -> list[str]:
        """Of the newest evidence, relative to the workspace. One record at a time is held."""
        query = "SELECT data FROM records WHERE kind = 'evidence' ORDER BY position DESC LIMIT ?"
        return [_decode(data).body["folder"] for (data,) in self._execute(query, (limit,))]

    def handle(self, client_id: str, record_id: str, kind: RecordKind) -> str:
        if (handle := self._handles[client_id, record_id]) is None:
            handle = f"{kind[:3]}_{secrets.token_hex(12)}"
            query = "INSERT INTO handles (client_id, handle, record_id) VALUES (?, ?, ?)"
            self._execute(query, (client_id, handle, record_id))
        return handle

    def by_handle(self, client_id: str, handle: str) -> Record | None:
        return self._named[client_id, handle]

    def _load_handle(self, key: tuple[str, str]) -> str | None:
        row = self._execute(
            "SELECT handle FROM handles WHERE client_id = ? AND record_id = ?", key
        ).fetchone()
        return row[0] if row else None

    def _load_named(self, key: tuple[str, str]) -> Record | None:
        query = "SELECT data FROM handles JOIN records USING (record_id) WHERE client_id = ? AND handle = ?"
        row = self._execute(query, key).fetchone()
        return _decode(row[0]) if row else None


_PAST = "position > coalesce((SELECT position FROM records WHERE record_id = ?), 0)"
