"""One SQLite connection on the event loop, with group commit.

Units of work that run close together share a transaction, each under a savepoint of its own, and a
following turn of the loop commits them with one fsync. A unit never yields, so units cannot interleave.
Their receipts are staged in memory, and written together as the first step of that commit.

For a while after a write has failed, each unit ends its own transaction, so that one that only reads,
such as a replay, does not fail with its neighbours.
"""

import asyncio
import logging
import secrets
import sqlite3
from collections.abc import Callable, Hashable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from types import TracebackType

from msgspec import Struct

from broker.domain.errors import Refusal, SetupError, quoted
from broker.domain.receipts import Receipt
from broker.shipped import SCHEMAS
from broker.state.signals import DEADLINES, Signals
from broker.workspace import sync_folder

FORMAT_VERSION = 1
APPLICATION_ID = 0x42524B52
_GATHER_TURNS = 3
_UNSHARED_S = 5
"""A nearly full disk takes some writes and not others, so one success does not end the caution."""
_ROLLED_BACK = "the transaction was rolled back after a failed read"
"""SQLite does so by itself on an I/O error, also between units. Each later write would then commit alone."""
_WRITER_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",
    "temp_store = MEMORY",
    "secure_delete = FAST",  # Some builds would otherwise rewrite every page that the outbox frees.
    "cache_size = -8000",
    "wal_autocheckpoint = 3000",
    f"journal_size_limit = {16 << 20}",
)

log = logging.getLogger(__name__)


def create(path: Path) -> None:
    """Built under another name, so that a crash leaves no half-made database."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
        tables = "".join(script.read_text("utf-8") for script in sorted((SCHEMAS / "state").glob("*.sql")))
        connection.executescript(
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};"
            f"BEGIN; {tables} COMMIT;"
        )
        connection.execute("INSERT INTO settings VALUES ('digest_key', ?)", (secrets.token_hex(32),))
        connection.execute("PRAGMA journal_mode = WAL")
    draft.rename(path)
    sync_folder(path.parent)


def connect(path: Path, *, read_only: bool = False) -> sqlite3.Connection:
    uri = f"{path.resolve().as_uri()}?mode={'ro' if read_only else 'rw'}"
    try:
        # The writer runs on the event loop, and must not wait long for a stranger's lock.
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=5 if read_only else 0.1)
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
    except sqlite3.Error as error:
        raise SetupError("damaged_state", f"cannot open {path}: {error}", "see `broker restore`") from None
    if application != APPLICATION_ID:
        connection.close()
        raise SetupError("damaged_state", f"{path} is not a broker's state", "see `broker restore`")
    if version > FORMAT_VERSION:
        connection.close()
        raise SetupError(
            "newer_format",
            f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}",
            "upgrade broker",
        )
    if not read_only:
        for pragma in _WRITER_PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
    return connection


def check_integrity(path: Path, hint: str) -> None:
    with closing(connect(path, read_only=True)) as connection:
        try:
            (finding,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
        except sqlite3.Error as error:
            finding = str(error)
    if finding != "ok":
        raise SetupError("damaged_state", f"{path} is damaged: {quoted(finding)}", hint)


def unavailable(cause: object) -> Refusal:
    """It cannot say that nothing was done: the request may repeat one that was carried out."""
    return Refusal(
        "unavailable",
        f"the broker cannot write its record: {cause}",
        "send the same request again later, with the same request UUID",
    )


class Staged(Struct):
    receipt: Receipt
    body: bytes
    leaf_hash: bytes


class _Sequel(Struct):
    committed: Callable[[], object]
    rolled_back: Callable[[], object] | None


def _take_back(sequels: list[_Sequel]) -> None:
    for sequel in reversed(sequels):
        try:
            if sequel.rolled_back:
                sequel.rolled_back()
        except Exception:
            log.exception("a step could not be taken back")


class Database:
    """`with database:` is a unit of work. After it, with no other await between, `await durable()`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.execute = connection.execute
        self.execute_many = connection.executemany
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
        self._units: list[tuple[int, int, int]] = []
        self._changes_at_begin: int | None = None

    def __enter__(self) -> None:
        try:
            if self._changes_at_begin is None:
                self.execute("BEGIN")
                self._changes_at_begin = self._connection.total_changes
                asyncio.get_running_loop().call_soon(self._gather, self._waiters, _GATHER_TURNS)
            elif not self._connection.in_transaction:
                raise sqlite3.OperationalError(_ROLLED_BACK)
            self.execute("SAVEPOINT unit")
        except sqlite3.Error as error:
            raise self._abort(error) from error
        self._units.append((self._connection.total_changes, len(self._after_commit), len(self.staged)))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        changes, callbacks, staged = self._units.pop()
        if self._changes_at_begin is None:
            if error is None:
                raise unavailable(self.fault)
            return
        if isinstance(error, sqlite3.Error):
            raise self._abort(error) from error
        try:
            if error is not None:
                _take_back(self._after_commit[callbacks:])
                del self._after_commit[callbacks:]
                if self._connection.total_changes != changes or len(self.staged) > staged:
                    del self.staged[staged:]
                    self.execute("ROLLBACK TO unit")
                    self._forget()
            self.execute("RELEASE unit")
        except sqlite3.Error as failure:
            raise self._abort(failure) from failure
        if not self._units and error is None and monotonic() < self._unshared_until and not self.commit():
            raise unavailable(self.fault)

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
        wrote = bool(self.staged) or self._connection.total_changes != self._changes_at_begin
        try:
            if not self._connection.in_transaction:
                raise sqlite3.OperationalError(_ROLLED_BACK)
            for prepare in self.before_commit if wrote else ():
                prepare()
            self.execute("COMMIT")
        except sqlite3.Error as error:
            self._abort(error)
            return False
        if wrote and self.fault:
            log.info("the state is writable again")
            self.fault = None
        waiters, sequels = self._end()
        for sequel in sequels:
            try:
                sequel.committed()
            except Exception:
                log.exception("a step after a commit failed")
        for waiter in waiters:
            waiter.set_result(None)
        return True

    def close(self) -> None:
        self.commit()
        self._connection.close()

    def _abort(self, error: sqlite3.Error) -> Refusal:
        """SQLite may have rolled back more than one unit, so every unit of the transaction fails."""
        if self.fault is None:
            log.error("the state cannot be written: %s", error)
            self.signals.send(DEADLINES)  # Housekeeping then watches for the disk to come back.
        self.fault, self._unshared_until = str(error), monotonic() + _UNSHARED_S
        with suppress(sqlite3.Error):
            self._connection.rollback()
        waiters, sequels = self._end()
        _take_back(sequels)
        self._forget()
        for waiter in waiters:
            waiter.set_exception(unavailable(error))
        return unavailable(error)

    def _end(self) -> tuple[list[asyncio.Future[None]], list[_Sequel]]:
        ended = [waiter for waiter in self._waiters if not waiter.done()], self._after_commit
        self._changes_at_begin, self._waiters, self._after_commit, self.staged = None, [], [], []
        return ended

    def _forget(self) -> None:
        for forget in self.on_rollback:
            forget()
