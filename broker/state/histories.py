"""An experiment's records from the newest back, a page at a time."""

from msgspec import json

from broker.state.database import Database
from broker.state.records import Record, RecordKind


def history(
    database: Database, experiment_id: str, kind: RecordKind, limit: int, offset: int
) -> list[Record]:
    rows = database.execute(
        "SELECT data FROM records WHERE experiment_id = ? AND kind = ?"
        " ORDER BY position DESC LIMIT ? OFFSET ?",
        (experiment_id, kind, limit, offset),
    )
    return [json.decode(data, type=Record) for (data,) in rows]
