"""What a tool's handlers are given."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from msgspec.structs import replace

from broker.domain.errors import Failure, quoted
from broker.domain.facts import Facts, Resource
from broker.domain.grants import NOTHING, Grant, Usage, grant_scope
from broker.domain.inbox import Item
from broker.domain.operations import Progress
from broker.domain.receipts import Detail
from broker.gate.core import Core
from broker.state.operations import Key, OperationRow
from broker.state.records import Record, RecordKind


class Call:
    """One operation inside a unit of work. What a handler writes commits with the receipt, or not at all."""

    def __init__(self, core: Core, row: OperationRow, now: str) -> None:
        self.core = core
        self.store = core.store
        self.row = row
        self.now = now
        self.chain: list[Grant] = core.store.grants.chain(row.grant_id)
        self.facts: Facts | None = None
        """What the call was admitted on. Only set while `begin` runs."""
        self.detail = Detail()
        """Goes into the outcome's receipt."""
        self.returned: Usage = NOTHING
        """The part of the reservation that was not spent."""
        self.runs_file: str | None = None
        """Simulation runs for the archive, as a path from the workspace."""
        self.named: dict[str, Resource] = {}
        self._resolved: dict[str, Record] = {}

    @property
    def grant(self) -> Grant:
        return self.chain[0]

    def record(self, handle: str, kind: RecordKind | None = None) -> Record:
        record = self._resolved.get(handle) or self.store.records.by_handle(self.row.client_id, handle)
        if record is None:
            raise Failure(
                "unknown_handle",
                f"{quoted(handle)} is not one of this client's handles",
                "use a handle from a result that this client was given",
            )
        if kind is not None and record.kind != kind:
            raise Failure(
                "unknown_handle", f"{quoted(handle)} is a handle of kind `{record.kind}`, not `{kind}`"
            )
        self._resolved[handle] = record
        return record

    def handle(self, record: Record) -> str:
        """This client's handle for a record that the result names."""
        self.named[record.record_id] = record.resource
        return self.store.records.handle(self.row.client_id, record.record_id, record.kind)

    def add_record(self, kind: RecordKind, body: dict[str, Any], parent: Record | None, task: str) -> Record:
        scopes = [grant_scope(grant.grant_id) for grant in self.chain]
        return self.store.records.add(kind, body, parent=parent, task=task, scopes=scopes, now=self.now)

    def may_name(self, resource: Resource) -> bool:
        """Whether Cedar would have allowed this call, had it named `resource`. Lists are filtered by it."""
        if self.facts is None:
            return False
        return self.core.policy.decide(replace(self.facts, resources=(resource,))).decision == "allow"

    def listable(self, records: Iterable[Record]) -> tuple[list[Record], bool]:
        """A page of the records that this call may name, and whether more follow."""
        size = self.core.bounds.page_items
        page = list(islice((record for record in records if self.may_name(record.resource)), size + 1))
        return page[:size], len(page) > size

    def item(
        self,
        kind: Literal["approval", "question", "task"],
        arguments: dict[str, Any],
        *,
        people: Iterable[str] = (),
        groups: Iterable[str] = (),
        until: str | None = None,
    ) -> Item:
        """This operation, as it is put before people."""
        row = self.row
        person = self.core.person_for(row.user)
        until = until or self.core.clock.after(self.core.bounds.approval_wait_s)
        return Item(
            kind=kind,
            client_id=row.client_id,
            client_name=self.store.clients[row.client_id].name,
            operation_id=row.operation_id,
            grant_id=self.grant.grant_id,
            tool=row.tool,
            arguments=arguments,
            user=row.user,
            person=person.name if person else None,
            assigned_people=tuple(people),
            assigned_groups=tuple(groups),
            created_at=self.now,
            wanted_until=until,
            expires_at=min(until, self.grant.expires_at),
        )


@dataclass
class Work:
    """One operation while its tool runs outside any transaction."""

    core: Core
    key: Key
    stop: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def client_id(self) -> str:
        return self.key[0]

    def report(self, done: int, total: int) -> None:
        self.core.progress[self.key] = Progress(done, total)
