"""An experiment, or something that follows from one. A record never changes."""

from typing import Any, Literal, get_args

from msgspec import Struct

from broker.domain.facts import Resource

RecordKind = Literal["experiment", "revision", "preparation", "evidence", "artifact"]
RECORD_KINDS: tuple[RecordKind, ...] = get_args(RecordKind)


class Record(Struct, frozen=True, kw_only=True):
    record_id: str
    kind: RecordKind
    experiment_id: str
    parent_id: str | None
    task: str
    scopes: tuple[str, ...]
    created_at: str
    body: dict[str, Any]

    @property
    def resource(self) -> Resource:
        return Resource("Record", self.record_id, self.task, self.kind, self.scopes)
