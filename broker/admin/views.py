"""What the owner and people can look at. It changes nothing, so it has no receipts.

Pages, commands and the owner's actions read the state through this, and never from the store.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from msgspec import convert, json, to_builtins
from msgspec.structs import asdict, replace

from broker.admin.actions import with_result
from broker.admin.grants import client_id_for
from broker.config.state import read_state
from broker.domain.actors import Actor
from broker.domain.errors import Refusal, quoted
from broker.domain.grants import Client, Grant
from broker.domain.inbox import Item, Settled
from broker.domain.operations import TRANSITIONS, Status
from broker.domain.records import Record, RecordKind
from broker.gate.clock import Clock
from broker.gate.replies import describe
from broker.review.rehearsal import Live
from broker.simulation.experiment import Experiment, Job
from broker.state.operations import Key
from broker.state.store import Store
from broker.workspace import Workspace

Row = dict[str, Any]


class Outcome(NamedTuple):
    key: str
    status: Status | None
    error_code: str | None
    """Never its message: what a tool said may come from anyone's account."""
    waits: bool
    """For a person."""

    @property
    def is_final(self) -> bool:
        return self.status not in TRANSITIONS

    @property
    def is_running(self) -> bool:
        return self.status in ("running", "cancelling") and not self.waits


class Views:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def durable(self) -> None:
        """Await this before showing what was read, so that nobody is told of what is not yet on disk."""
        await self._store.database.durable()

    def client(self, client_id: str) -> Client | None:
        return self._store.clients.get(client_id)

    def clients(self) -> list[Row]:
        store, now = self._store, self._clock.now()
        return [
            {
                **asdict(client),
                "present": store.presence.current_id(client.client_id, now) is not None,
                "seen": store.seen.of_client(client.client_id),
            }
            for client in store.clients.all()
        ]

    def client_labels(self) -> dict[str, str]:
        """Each client's name, with the start of its id where another has that name too."""
        clients = self._store.clients.all()
        namesakes = Counter(client.name.casefold() for client in clients)
        return {
            c.client_id: f"{c.name} ({c.client_id[:8]})" if namesakes[c.name.casefold()] > 1 else c.name
            for c in clients
        }

    def people(self) -> list[Row]:
        fingerprint, identity = self._store.credentials.fingerprint, self._store.identities.named
        return [
            {**asdict(person), "has_credential": bool(fingerprint(Actor.of(person)) or identity(person.name))}
            for person in self._store.people.all()
        ]

    def grant(self, grant_id: str) -> Grant | None:
        return self._store.grants.get(grant_id)

    def live_grants(self, client_id: str) -> list[str]:
        return self._store.grants.live_ids(client_id, self._clock.now())

    def grants(self, limit: int, offset: int = 0) -> list[Row]:
        """Live grants first, and the newest first."""
        return list(map(self._summary, self._store.grants.recent(self._clock.now(), offset + limit)[offset:]))

    def lineage(self, grant_id: str) -> list[Row]:
        """The root of the grant's tree first, and the grant last."""
        return list(map(self._summary, reversed(self._store.grants.chain(grant_id))))

    def _summary(self, grant: Grant) -> Row:
        store = self._store
        return {
            **asdict(grant),
            "limits": asdict(grant.limits),
            "client_name": store.clients[grant.client_id].name,
            "state": grant.state(self._clock.now()),
            "used": asdict(store.grants.used(grant.grant_id)),
            "remaining": asdict(store.grants.remaining(grant.grant_id)),
        }

    def standing(self, grant_id: str) -> Live:
        """What rules know of a grant before any call. Its tallies can be read while the state is open."""
        store = self._store
        if (grant := store.grants.get(grant_id)) is None:
            raise Refusal("unknown_grant", f"there is no grant {quoted(grant_id)}", "see `broker grants`")
        chain = store.grants.chain(grant_id)
        user = store.people.as_user(grant.on_behalf_of) if grant.on_behalf_of else None
        links, seen = store.grants.links(chain), store.seen.of(chain)
        present = store.presence.current_id(grant.client_id, self._clock.now()) is not None
        record, counters = partial(store.records.by_handle, grant.client_id), store.tallies.in_force()
        return Live(links, user, seen, counters, store.people.matching, present, record, self._seconds)

    def _seconds(self, preparation: Record, runs: int) -> int:
        experiment = convert(self._store.records[preparation.parent_id].body, Experiment)
        return Job(experiment, runs, 0, "").simulated_seconds

    def unfinished(self, limit: int) -> list[Row]:
        store = self._store
        rows = sorted(
            store.operations.unfinished(), key=lambda row: (row.status == "pending_approval", row.created_at)
        )
        return [
            {
                **to_builtins(describe(store, row)),
                "client_id": row.client_id,
                "client_name": store.clients[row.client_id].name,
                "grant_id": row.grant_id,
                "created_at": row.created_at,
            }
            for row in rows[:limit]
        ]

    @property
    def work_is_progressing(self) -> bool:
        return bool(self._store.operations.progress)

    def has_done(self, actor: Actor, request_id: str) -> bool:
        row = self._store.operations.get((str(actor), request_id))
        return row is not None and row.status == "succeeded"

    def answer_to(self, actor: Actor, request_id: str) -> Row | None:
        """The operation of an action that the actor has sent, with its result."""
        row = self._store.operations.get((str(actor), request_id))
        return json.decode(json.encode(with_result(self._store, row))) if row else None

    def client_id_for(self, actor: Actor, request_id: str) -> str:
        """The id that the actor's `enroll` of this UUID gives, whether it was sent or not."""
        return client_id_for(self._store, actor, request_id)

    def inbox(self, actor: Actor) -> list[Item]:
        remaining = self._store.grants.remaining
        items = self._store.inbox.all()
        return [
            replace(item, remaining=remaining(item.grant_id)) for item in items if item.is_visible_to(actor)
        ]

    def settled(self, actor: Actor, key: Key) -> Settled | None:
        return next((each for each in self._store.settled.of(key) if each.item.is_visible_to(actor)), None)

    def settled_since(self, actor: Actor, instant: str, limit: int) -> list[Settled]:
        return [each for each in self._store.settled.since(instant, limit) if each.item.is_visible_to(actor)]

    def was_asked(self, actor: Actor, key: Key) -> bool:
        item = self._store.inbox.get(key)
        return bool((item and item.is_visible_to(actor)) or self.settled(actor, key))

    def outcome(self, key: Key) -> Outcome | None:
        if (row := self._store.operations.get(key)) is None:
            return None
        waits = self._store.inbox.get(key) is not None
        return Outcome(row.name, row.status, row.error.code if row.error else None, waits)

    def waiting(self, actor: Actor) -> int:
        return self._store.inbox.count() if actor.is_owner else len(self.inbox(actor))

    def record(self, record_id: str, kind: RecordKind) -> Record:
        record = self._store.records.get(record_id)
        if record is None or record.kind != kind:
            raise Refusal("not_found", f"there is no {kind} {quoted(record_id)}")
        return record

    def history(self, experiment_id: str, kind: RecordKind, limit: int, offset: int) -> list[Record]:
        return self._store.records.history(experiment_id, kind, limit, offset)

    def latest_evidence(self, limit: int) -> list[Record]:
        return self._store.records.newest("evidence", limit)

    def experiments(self, limit: int, offset: int = 0) -> list[Row]:
        records = self._store.records
        return [
            {
                "id": experiment.record_id,
                "kind": experiment.kind,
                "task": experiment.task,
                "name": current.body["name"],
                "revision": current.record_id,
                "created_at": experiment.created_at,
            }
            for experiment in records.newest("experiment", limit, offset)
            for current in [records.current_revision(experiment.record_id)]
        ]


@contextmanager
def read_views(workspace: Workspace) -> Iterator[Views]:
    """From outside the host, whether it runs or not."""
    with read_state(workspace) as store:
        yield Views(store, Clock())
