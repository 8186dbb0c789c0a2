"""The host's side of `follow` and `mirror`: the record in order, a page at a time.

The archive is read on the archiver's thread and closed after each page, so a move waits for one page at most.
"""

import asyncio
from collections.abc import Callable
from functools import cached_property, partial
from typing import TypeVar

import duckdb
from duckdb import DuckDBPyConnection as Connection
from msgspec import Raw

from broker.audit import database, erasures
from broker.audit.appending import ATTACHED
from broker.audit.checkpoints import read_verifier_key
from broker.audit.database import one_row
from broker.audit.mover import Mover
from broker.config.state import state_of
from broker.domain.errors import BrokerError, Refusal, invalid, nearest, quoted
from broker.feed import AttachmentsPage, AttachmentsRequest, Part, RecordPage, RecordRequest
from broker.gate.recorder import Recorder
from broker.state.outbox import read_outbox
from broker.workspace import Workspace

T = TypeVar("T")

PAGE_BYTES = 8 * 2**20
"""A page ends with the receipt or piece that takes it past this."""
PAGE_ROWS = 8192


class Feed:
    def __init__(self, workspace: Workspace, mover: Mover, recorder: Recorder) -> None:
        self._workspace = workspace
        self._mover = mover
        self._recorder = recorder

    @cached_property
    def _about(self) -> Callable[..., RecordPage]:
        key = str(read_verifier_key(self._workspace.verifier_key))
        return partial(RecordPage, key=key, format_version=database.latest_version())

    async def page(self, request: RecordRequest) -> RecordPage:
        start, recorder, checkpoint = request.after + 1, self._recorder, None
        if request.signed:
            # The archiver alone signs. So that a mirror ends with the latest receipt, it is asked to now.
            if recorder.backlog and recorder.archived - start <= PAGE_ROWS:
                await self._mover.move()
            joined, checkpoint = await self._ask_archive(partial(_receipts, start=start))
        else:
            joined = await self.receipts(start)
        # One item that is already a list's inside spares the event loop a step for each receipt.
        receipts = [Raw(joined)] if joined else []
        return self._about(receipts=receipts, size=recorder.committed, checkpoint=checkpoint)

    async def receipts(self, start: int) -> bytes:
        """A page of lines from `start`, joined by commas, from the outbox or else the archive."""
        if start >= self._recorder.committed:
            return b""
        # A receipt leaves the outbox only once it is archived, so in this order none is missed.
        if joined := await asyncio.to_thread(self._from_outbox, start):
            return joined
        joined, _ = await self._ask_archive(partial(_receipts, start=start))
        if not joined:
            raise Refusal("unavailable", f"the archive lacks receipt {start}", "run `broker audit verify`")
        return joined

    async def attachments(self, request: AttachmentsRequest) -> AttachmentsPage:
        pieces: dict[str, str] = {kind: attached.pieces for kind, attached in ATTACHED.items()}
        if request.kind not in pieces:
            raise invalid(f"there is no kind {quoted(request.kind)}", nearest(request.kind, pieces))
        return AttachmentsPage(await self._ask_archive(partial(_parts, pieces[request.kind], request)))

    def _from_outbox(self, start: int) -> bytes:
        with read_outbox(state_of(self._workspace)) as outbox:
            return next(outbox.batches(start), b"").replace(b"\n", b",")

    async def _ask_archive(self, question: Callable[[Connection], T]) -> T:
        path = self._workspace.archive

        def ask() -> T:
            with database.open_archive(path, kept=self._mover.engine) as connection:
                try:
                    return question(connection)
                except duckdb.Error as error:
                    raise database.explain(path, error) from error

        try:
            return await self._mover.in_thread(ask)
        except BrokerError as error:
            raise Refusal("unavailable", error.message, error.hint) from None


def _receipts(connection: Connection, start: int) -> tuple[bytes, str | None]:
    """A page of lines, and the last checkpoint if no receipt follows them."""
    erasures.hide_pending(connection, "FROM audit.main.receipts")
    plan = """
        SELECT count(*) FROM (
            SELECT sum(body_bytes) OVER (ORDER BY seq) - body_bytes AS bytes_before
            FROM audit.main.receipts WHERE seq >= $1 AND seq < $1 + $2
        ) WHERE bytes_before < $3
    """
    stop = start + one_row(connection, plan, start, PAGE_ROWS, PAGE_BYTES)[0]
    # DuckDB takes twice as long if it sorts and joins the lines itself.
    line = database.line_column(connection)
    query = f"SELECT seq, encode({line}) FROM receipts WHERE seq >= ? AND seq < ? AND {line} IS NOT NULL"
    lines = dict(connection.execute(query, (start, stop)).fetchall())
    size, note = one_row(connection, "SELECT coalesce(max(size), 0), arg_max(note, size) FROM checkpoints")
    if len(lines) != stop - start or (not lines and start < size):
        message = f"the archive lacks receipts that follow {start - 1}"
        raise BrokerError("archive_damaged", message, "run `broker audit verify`")
    return b",".join(map(lines.__getitem__, range(start, stop))), note if stop >= size else None


def _parts(pieces: str, request: AttachmentsRequest, connection: Connection) -> list[Part]:
    query = f"""
        SELECT seq, string_agg(text, '' ORDER BY piece), max(piece) + 1 FROM (
            SELECT *, sum(strlen(text)) OVER (ORDER BY seq, piece) - strlen(text) AS bytes_before FROM (
                FROM ({pieces})
                WHERE seq >= $1 AND seq < $3 AND (seq > $1 OR piece >= $2) ORDER BY seq, piece LIMIT $4
            )
        ) WHERE bytes_before < $5 GROUP BY seq ORDER BY seq
    """
    bounds = request.seq, request.piece, request.before, PAGE_ROWS, PAGE_BYTES
    return [Part(*row) for row in connection.execute(query, bounds).fetchall()]
