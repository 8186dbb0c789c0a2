"""One connection on the event loop, with group commit.

Units of work that run close together share a transaction, and a following turn of the loop commits them with
one fsync. A unit never yields, so units cannot interleave. Their receipts are staged in memory, and written
together as the first step of that commit.

The rows that every call writes are deferred too, until that commit or any statement that could see them. A
unit gets its savepoint only then, so most calls never need one.

For a while after a write has failed, each unit ends its own transaction, so that one that only reads,
such as a replay, does not fail with its neighbours.
"""

import asyncio
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from time import monotonic
from types import ModuleType, TracebackType
from typing import Any, Protocol

from msgspec import Struct

from broker.domain.errors import Refusal
from broker.domain.receipts import Receipt
from broker.state import sqlite
from broker.state.high_water import HighWater
from broker.state.signals import DEADLINES, Signals

_GATHER_TURNS = 3
_UNSHARED_S = 5
"""A nearly full disk takes some writes and not others, so one success does not end the caution."""
_ROLLED_BACK = "the transaction was rolled back after a failed read"
"""SQLite does so by itself on an I/O error, also between units. Each later write would then commit alone."""

StateError = sqlite.Error
"""What a statement raises when either database fails."""


class Unanswered(StateError):
    """A commit was sent, and the connection was lost. Only the database can say whether it arrived."""


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Connection(Protocol):
    @property
    def total_changes(self) -> int: ...
    @property
    def in_transaction(self) -> bool: ...
    def execute(self, query: str, parameters: Any = ..., /) -> Rows: ...
    def executemany(self, query: str, rows: Iterable[Any], /) -> object: ...
    def rollback(self) -> None: ...
    def close(self) -> None: ...


log = logging.getLogger(__name__)


def unavailable(cause: object) -> Refusal:
    """It cannot say that nothing was done: the request may repeat one that was carried out."""
    return Refusal(
        "unavailable",
        f"the broker cannot write its record: {cause}",
        "send the same request again later, with the same request UUID",
    )


def placeholders(values: Sized) -> str:
    """For `IN (…)`. The null matches nothing, and keeps an empty list valid."""
    return "?, " * len(values) + "NULL"


class Staged(Struct):
    receipt: Receipt
    body: bytes
    leaf_hash: bytes


class _Sequel(Struct):
    committed: Callable[[], object]
    rolled_back: Callable[[], object] | None


class _Unit(Struct):
    sequels: int = 0
    staged: int = 0
    """How many of each the transaction had before it."""
    deferred: dict[tuple[str, Hashable], Sequence[Any]] = {}
    saved_at: int | None = None
    """The connection's count of changes at its savepoint, once it has one."""


def _take_back(sequels: list[_Sequel]) -> None:
    for sequel in reversed(sequels):
        try:
            if sequel.rolled_back:
                sequel.rolled_back()
        except Exception:
            log.exception("a step could not be taken back")


class Database:
    """`with database:` is a unit of work. After it, with no other await between, `await durable()`."""

    def __init__(self, connection: Connection, high_water: HighWater, driver: ModuleType = sqlite) -> None:
        self._driver = driver
        self._high_water = high_water
        self._connection = connection
        self.peek = connection.execute
        """A read that does not see deferred rows."""
        self.signals = Signals()
        self.staged: list[Staged] = []
        """The receipts of the open transaction. A unit that is rolled back takes its own away."""
        self.before_commit: list[Callable[[], None]] = []
        self.on_rollback: list[Callable[[], None]] = []
        """Whoever caches rows forgets them here."""
        self.fault: str | None = None
        """Why the latest write failed, until one succeeds."""
        self._unshared_until = 0.0
        self._waiters: list[asyncio.Future[None]] = []
        self._after_commit: list[_Sequel] = []
        self._units = [_Unit(saved_at=0)]
        """The transaction itself, and then those that are open."""
        self._changes_at_begin: int | None = None
        self._in_doubt: tuple[list[Staged], list[_Sequel]] = [], []

    def __enter__(self) -> None:
        try:
            if self._changes_at_begin is None and len(self._units) == 1:
                self._connection.execute("BEGIN")
                self._changes_at_begin = self._connection.total_changes
                asyncio.get_running_loop().call_soon(self._gather, self._waiters, _GATHER_TURNS)
            else:
                self._require_transaction()
        except StateError as error:
            raise self.fail(error) from error
        self._units.append(_Unit(len(self._after_commit), len(self.staged)))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        unit, connection = self._units.pop(), self._connection
        if isinstance(error, StateError):
            raise self.fail(error) from error
        if self._changes_at_begin is None:
            refusal = self.fail(StateError(self.fault))  # Again, for what the unit has staged since.
            if error is None:
                raise refusal
            return
        try:
            if error is None:
                self._units[-1].deferred |= unit.deferred
            else:
                self._undo(unit)
            if unit.saved_at is not None:
                connection.execute("RELEASE unit")
        except StateError as failure:
            raise self.fail(failure) from failure
        is_outermost = len(self._units) == 1
        if is_outermost and error is None and monotonic() < self._unshared_until and not self.commit():
            raise unavailable(self.fault)

    def _require_transaction(self) -> None:
        """A unit that has outlived its transaction must neither write alone nor join the next."""
        if self._changes_at_begin is None:
            raise StateError(self.fault)
        if not self._connection.in_transaction:
            raise StateError(_ROLLED_BACK)

    def _undo(self, unit: _Unit) -> None:
        _take_back(self._after_commit[unit.sequels :])
        del self._after_commit[unit.sequels :], self.staged[unit.staged :]
        wrote = unit.saved_at not in (None, self._connection.total_changes)
        if wrote:
            self._connection.execute("ROLLBACK TO unit")
        if wrote or unit.deferred:
            self._forget()

    def execute(self, query: str, parameters: Any = (), /) -> Rows:
        self._catch_up()
        return self._connection.execute(query, parameters)

    def execute_many(self, query: str, rows: Iterable[Any], /) -> None:
        self._catch_up()
        self._connection.executemany(query, rows)

    def defer(self, upsert: str, key: Hashable, values: Sequence[Any]) -> None:
        """Of the values that one statement is given for one key, only the last need be written."""
        if self._changes_at_begin is None:
            self.execute(upsert, values)
        else:
            self._units[-1].deferred[upsert, key] = values

    def deferred(self, upsert: str, key: Hashable) -> Sequence[Any] | None:
        for unit in reversed(self._units):
            if values := unit.deferred.get((upsert, key)):
                return values
        return None

    def _catch_up(self) -> None:
        """Gives each open unit its savepoint, and writes each deferred row under that of its own unit."""
        connection, units = self._connection, self._units
        if len(units) == 1 and not units[0].deferred:
            return
        try:
            self._require_transaction()
            for unit in units:
                if unit.saved_at is None:
                    connection.execute("SAVEPOINT unit")
                    unit.saved_at = connection.total_changes
                if unit.deferred:
                    for upsert in dict.fromkeys(upsert for upsert, _ in unit.deferred):
                        rows = [values for (own, _), values in unit.deferred.items() if own == upsert]
                        connection.executemany(upsert, rows)
                    unit.deferred = {}
        except StateError as error:
            self.fail(error)  # The rows may be other units', and whoever asked may be in none.
            raise

    def after_commit(
        self, callback: Callable[[], object], *, otherwise: Callable[[], object] | None = None
    ) -> None:
        """Runs once the current unit is on disk. If it is rolled back, `otherwise` runs instead."""
        self._after_commit.append(_Sequel(callback, otherwise))

    def on_failure(self, callback: Callable[[], object]) -> None:
        """Takes back something done outside the database, if the current unit is not committed."""
        self.after_commit(lambda: None, otherwise=callback)

    def notify(self, topic: Hashable, value: object = True) -> None:
        """Wakes those who wait on `topic`, once the current unit is on disk."""
        self.after_commit(partial(self.signals.send, topic, value))

    async def durable(self) -> None:
        """Returns when all that has been written, and so all that has been read, is on disk."""
        if self._changes_at_begin is not None:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            await waiter

    def _gather(self, waiters: list[asyncio.Future[None]], turns: int) -> None:
        """Under load, requests that have already arrived get a few turns to join, and share the fsync."""
        if waiters is not self._waiters:
            return  # That transaction has ended.
        if turns and len(waiters) > 1:
            asyncio.get_running_loop().call_soon(self._gather, waiters, turns - 1)
        else:
            self.commit()

    def commit(self) -> bool:
        """False if the transaction was lost."""
        if self._changes_at_begin is None:
            return True
        try:
            self._catch_up()
            self._require_transaction()
            wrote = bool(self.staged) or self._connection.total_changes != self._changes_at_begin
            for prepare in self.before_commit if wrote else ():
                prepare()
            self._connection.execute("COMMIT")
        except StateError as error:
            self.fail(error)
            return False
        if wrote and self.fault:
            self._recover()
        staged = self.staged
        waiters, sequels = self._end()
        self._go_on(staged, sequels)
        for waiter in waiters:
            waiter.set_result(None)
        return True

    def _go_on(self, staged: list[Staged], sequels: list[_Sequel]) -> None:
        if staged:
            self._high_water.write(staged[-1].receipt.seq + 1)
        for sequel in sequels:
            try:
                sequel.committed()
            except Exception:
                log.exception("a step after a commit failed")

    def _recover(self) -> None:
        log.info("the state is writable again")
        self.fault = None

    def resume(self, committed: bool) -> None:
        """The connection is back, and has told whether the unanswered commit arrived, if there was one."""
        (staged, sequels), self._in_doubt = self._in_doubt, ([], [])
        self._recover()
        self._unshared_until = 0.0
        if committed:
            self._go_on(staged, sequels)
        else:
            _take_back(sequels)

    def compact(self) -> None:
        """Leaves no deleted byte in the file, once `empty_log` has succeeded. Nothing else runs meanwhile."""
        self._between_transactions(self._driver.compact)

    def empty_log(self) -> bool:
        return bool(self._between_transactions(self._driver.empty_log))

    def _between_transactions(self, step: Callable[[Connection], object]) -> object:
        self.commit()
        try:
            return step(self._connection)
        except StateError as error:
            raise unavailable(error) from error

    def close(self) -> None:
        self.commit()
        self._connection.close()
        self._high_water.close()

    def fail(self, error: StateError) -> Refusal:
        """SQLite may have rolled back more than one unit, so every unit of the transaction fails."""
        if self.fault is None:
            log.error("the state cannot be written: %s", getattr(error, "cause", error))
            self.signals.send(DEADLINES)  # Housekeeping then watches for the disk to come back.
        self.fault, self._unshared_until = str(error), monotonic() + _UNSHARED_S
        with suppress(StateError):
            self._connection.rollback()
        staged = self.staged
        waiters, sequels = self._end()
        if isinstance(error, Unanswered):
            self._in_doubt = staged, sequels
        else:
            _take_back(sequels)
        self._forget()
        for waiter in waiters:
            waiter.set_exception(unavailable(error))
        return unavailable(error)

    def _end(self) -> tuple[list[asyncio.Future[None]], list[_Sequel]]:
        ended = [waiter for waiter in self._waiters if not waiter.done()], self._after_commit
        self._changes_at_begin, self._waiters, self._after_commit, self.staged = None, [], [], []
        self._units = [_Unit(saved_at=0) for _ in self._units]
        return ended

    def _forget(self) -> None:
        for forget in self.on_rollback:
            forget()
