"""Operations, by client and request UUID."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from broker.domain.errors import Refusal, quoted
from broker.domain.facts import Resource
from broker.domain.grants import NOTHING, Usage, User
from broker.domain.operations import NO_RECEIPT, TRANSITIONS, GoAhead, Problem, Progress, ReceiptRef, Status
from broker.state.database import Database

Key = tuple[str, str]


class Submission(Struct, kw_only=True, omit_defaults=True):
    """What is needed to decide or run a call later. Dropped when it finishes."""

    arguments: dict[str, Any]
    definition: str
    present: bool
    call_digest: str = ""
    """Only for a call that has waited for approval."""
    approvals: tuple[str, ...] = ()
    reserved: Usage = NOTHING
    reserved_from: tuple[str, ...] = ()
    outside: bool = False
    """Its effect may have left the broker, so it must not be run again."""
    record_results: bool = False
    salt_results: bool = False
    """As its tool's table asked when the call came, since the tool may be gone when it ends."""
    go_ahead: GoAhead | None = None
    """Of an external tool, once it is admitted."""
    taken_by: str | None = None
    """The request that was given the go-ahead."""


class OperationRow(Struct, kw_only=True, omit_defaults=True):
    client_id: str
    """A client's id or, for an action, `owner` or `person:NAME`."""
    operation_id: str
    tool: str
    fingerprint: str
    created_at: str
    grant_id: str | None = None
    earlier_grants: tuple[str, ...] = ()
    """The grants that it was under before they were renewed."""
    user: User | None = None
    discloses: bool = False
    status: Status | None = None
    finished_at: str | None = None
    error: Problem | None = None
    receipt: ReceiptRef = NO_RECEIPT
    has_result: bool = False
    has_reason: bool = False
    """The error quotes a person or a tool, so each delivery of it is decided."""
    resources: tuple[Resource, ...] = ()
    """What the call and its result name, for deciding each release."""
    labels: tuple[str, ...] = ()
    """The call's labels. Once it is admitted, each disclosure adds them to `seen`, which may be cleared."""
    withholding_recorded: bool = False
    erased: bool = False
    """Its user, result and error are gone, and its fingerprint is keyed, so that it confirms no guess."""
    submission: Submission | None = None

    @property
    def key(self) -> Key:
        return self.client_id, self.operation_id

    @property
    def name(self) -> str:
        """As tallies know it."""
        return f"{self.client_id}/{self.operation_id}"

    @property
    def finished(self) -> bool:
        return self.status not in TRANSITIONS

    def become(self, status: Status, now: str) -> None:
        if status not in TRANSITIONS.get(self.status, ()):
            raise RuntimeError(f"an operation cannot go from {self.status} to {status}")
        self.status = status
        if self.finished:
            self.finished_at, self.submission = now, None


_decode = json.Decoder(OperationRow).decode
_SAVE = (
    "INSERT INTO operations (client_id, operation_id, grant_id, finished_at, data, result)"
    " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (client_id, operation_id) DO UPDATE"
    " SET grant_id = excluded.grant_id, finished_at = excluded.finished_at, data = excluded.data,"
    " result = coalesce(excluded.result, operations.result)"
)
_FIND = (
    "SELECT data, NULL FROM operations WHERE client_id = ? AND operation_id = ? UNION ALL"
    " SELECT data, fingerprint FROM aliases JOIN operations USING (client_id, operation_id)"
    " WHERE client_id = ? AND request_id = ?"
)


class Operations:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute
        self.progress: dict[Key, Progress] = {}
        """Of those that run. It is not stored, since their work reports it again after a restart."""

    def save(self, row: OperationRow, result: bytes | None = None) -> None:
        database, key = self._database, row.key
        if result is None and (earlier := database.deferred(_SAVE, key)):
            result = earlier[-1]
        database.defer(_SAVE, key, (*key, row.grant_id, row.finished_at, json.encode(row), result))
        if key in database.signals:
            database.notify(key)

    def of_client(self, client_id: str, operation_id: str, user: User | None = None) -> OperationRow:
        """Given a `user`, anyone else's operation looks the same as one that does not exist."""
        found = self.find((client_id, operation_id))
        if found and (user is None or user.same_as(found[0].user)):
            return found[0]
        raise Refusal(
            "unknown_operation",
            f"there is no operation {quoted(operation_id)} of this client{' for this user' if user else ''}",
            "an operation's id is its request's UUID; a request that left none can be sent again",
        )

    def get(self, key: Key) -> OperationRow | None:
        query = "SELECT data FROM operations WHERE client_id = ? AND operation_id = ?"
        read = self._execute if self._database.deferred(_SAVE, key) else self._database.peek
        found = read(query, key).fetchone()
        return _decode(found[0]) if found else None

    def __getitem__(self, key: Key) -> OperationRow:
        if (row := self.get(key)) is None:
            raise KeyError(key)
        return row

    def result(self, key: Key) -> bytes | None:
        query = "SELECT result FROM operations WHERE client_id = ? AND operation_id = ?"
        result: bytes | None = self._execute(query, key).fetchone()[0]
        return result

    def result_size(self, key: Key) -> int:
        query = "SELECT length(result) FROM operations WHERE client_id = ? AND operation_id = ?"
        return self._execute(query, key).fetchone()[0] or 0

    def find(self, key: Key) -> tuple[OperationRow, str] | None:
        """The operation that answers a request UUID, and that request's fingerprint."""
        database = self._database
        if not (database.deferred(_SAVE, key) or database.peek(_FIND, key * 2).fetchone()):
            return None
        found = self._execute(_FIND, key * 2).fetchone()  # An alias's operation may have changed too.
        row = _decode(found[0])
        return row, found[1] or row.fingerprint

    def add_alias(self, request_id: str, fingerprint: str, row: OperationRow) -> None:
        values = (row.client_id, request_id, fingerprint, row.operation_id)
        query = "INSERT INTO aliases (client_id, request_id, fingerprint, operation_id) VALUES (?, ?, ?, ?)"
        self._execute(query, values)

    def unfinished(self, grant_id: str | None = None) -> list[OperationRow]:
        query = "SELECT data FROM operations WHERE finished_at IS NULL"
        rows = self._execute(query + " AND grant_id = ?", (grant_id,)) if grant_id else self._execute(query)
        return [_decode(data) for (data,) in rows.fetchall()]

    def latest(self, client_id: str, limit: int) -> Iterator[OperationRow]:
        query = "SELECT data FROM operations WHERE client_id = ? ORDER BY position DESC LIMIT ?"
        return (_decode(data) for (data,) in self._execute(query, (client_id, limit)))

    def drop_results(self, finished_before: str, limit: int) -> int:
        """An error beside a result is the tool's own, and quotes that result, so it goes too."""
        query = "SELECT position, data FROM operations WHERE result IS NOT NULL AND finished_at < ? LIMIT ?"
        rows = self._execute(query, (finished_before, limit)).fetchall()
        self._database.execute_many(
            "UPDATE operations SET result = NULL, data = ? WHERE position = ?",
            [(json.encode(replace(_decode(data), error=None)), position) for position, data in rows],
        )
        return len(rows)
