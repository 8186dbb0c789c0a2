"""What a tool's handlers are given."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from msgspec.structs import replace

from broker.domain.bounds import Bounds
from broker.domain.errors import Failure, Refusal, quoted
from broker.domain.facts import Facts, Resource
from broker.domain.grants import NOTHING, Grant, Usage, User, grant_scope
from broker.domain.inbox import Item
from broker.domain.operations import Progress
from broker.domain.receipts import AttachmentKind, Detail
from broker.domain.records import Record, RecordKind
from broker.domain.times import later
from broker.gate.clock import Clock
from broker.policy.engine import Policy
from broker.state.operations import Key, OperationRow, Submission
from broker.state.store import Store


@dataclass(frozen=True)
class Calls:
    """Takes operations up, so that a step can work on them."""

    store: Store
    clock: Clock
    bounds: Bounds

    def on(self, row: OperationRow, now: str | None = None) -> "Call":
        return Call(self.store, self.bounds, row, now or self.clock.now())


class Call:
    """One operation inside a unit of work. What a handler writes commits with the receipt, or not at all."""

    def __init__(self, store: Store, bounds: Bounds, row: OperationRow, now: str) -> None:
        self.store = store
        self.bounds = bounds
        self.row = row
        self.now = now
        self.chain: list[Grant] = store.grants.chain(row.grant_id)
        self.facts: Facts | None = None
        """What the call was admitted on. Only set while `begin` runs."""
        self.may_name: Callable[[Resource], bool] = _never
        """While `begin` runs: whether Cedar would have allowed this call, had it named that resource."""
        self.policy: Policy | None = None
        """The rules that admitted it. Only set while `begin` runs."""
        self.detail = Detail()
        """Goes into the outcome's receipt."""
        self.returned: Usage = NOTHING
        """The part of the reservation that was not spent."""
        self.attachments: tuple[tuple[AttachmentKind, str], ...] = ()
        """Simulation runs for the archive, as a path from the workspace."""
        self.named: dict[str, Resource] = {}
        self._resolved: dict[str, Record] = {}

    @property
    def grant(self) -> Grant:
        return self.chain[0]

    @property
    def submission(self) -> Submission:
        assert self.row.submission is not None, "only an unfinished operation has one"
        return self.row.submission

    @property
    def user(self) -> User | None:
        """For rules. A person's groups are those of this moment, whatever they were when the call came."""
        user, name = self.row.user, self.grant.on_behalf_of
        return replace(user, groups=self.store.people.as_user(name).groups) if user and name else user

    @property
    def has_outlived_grant(self) -> bool:
        """For work that was admitted earlier, and would only now begin or resume."""
        return any(grant.state(self.now) != "live" for grant in self.chain)

    @property
    def is_present(self) -> bool:
        return self.store.presence.current_id(self.row.client_id, self.now) is not None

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

    def listable(self, records: Iterable[Record]) -> tuple[list[Record], bool]:
        """A page of the records that this call may name, and whether more follow."""
        size = self.bounds.page_items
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
        person = self.store.people.matching(row.user)
        until = until or later(self.now, self.bounds.approval_wait_s)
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

    def put_to_people(self, item: Item) -> None:
        if self.store.inbox.count(item.client_id) >= (bound := self.bounds.waiting_per_client):
            message = f"{bound} operations of this client already wait for a person"
            raise Refusal("rate_limited", message, "wait until some are settled, or cancel them")
        self.store.inbox.open(item)


def _never(_: Resource) -> bool:
    return False


@dataclass
class Work:
    """One operation while its tool runs outside any transaction."""

    store: Store
    bounds: Bounds
    key: Key
    ask: Callable[[str, str, dict[str, Any]], Awaitable[dict[str, Any]]]
    """Puts a title, a text and a form before the person acted for. Raises Failure if they fill in nothing."""
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    unsent: bool = False
    """An outside tool sets this while its effect has certainly not begun, so that a cancel is clean."""

    @property
    def client_id(self) -> str:
        return self.key[0]

    def report(self, done: int, total: int) -> None:
        self.store.operations.progress[self.key] = Progress(done, total)
        self.store.signals.send(self.key)
