"""Starts each new or changed tally from the record, a few receipts at a time, while calls go on."""

import asyncio
from collections.abc import Iterable, Iterator
from functools import partial
from time import monotonic

import msgspec
from duckdb import DuckDBPyConnection as Connection

from broker.audit import database
from broker.audit.mover import Mover
from broker.audit.reading import WAIT_S, seq_ranges
from broker.domain.errors import SetupError
from broker.domain.receipts import Receipt
from broker.policy.counting import CLOCK_RESET, Counting
from broker.policy.engine import Policy
from broker.policy.tallies import Tally, covers
from broker.review.counters import Roster, is_erased_change_of_people
from broker.state.store import Store
from broker.workspace import Workspace

_TURN_S = 0.002
"""The longest that a call waits behind the count."""
_OUTBOX_RECEIPTS = 200
_ARCHIVE_RECEIPTS = 16_384

_decode = msgspec.json.Decoder(Receipt).decode


def counted_bodies(
    connection: Connection, policy: Policy, tallies: Iterable[Tally], start: int, stop: int
) -> Iterator[tuple[list[str], int]]:
    """The receipts that can change these tallies, in batches, each with the `seq` to go on from."""
    selectors = tuple({name for tally in tallies for name in (*tally.tools, *tally.reset_by)})
    by_label = any(name.startswith("label:") for name in selectors)
    for first, end in seq_ranges(connection, start, stop):
        query = "SELECT DISTINCT tool FROM receipts WHERE seq >= ? AND seq < ? AND tool IS NOT NULL"
        tools = [
            tool
            for (tool,) in connection.execute(query, (first, end)).fetchall()
            if by_label
            or covers(selectors, tool, action.groups if (action := policy.actions.get(tool)) else ())
        ]
        query = f"""
            SELECT {database.line_column(connection)} FROM receipts WHERE seq >= ? AND seq < ? AND (
                kind = 'owner' OR list_contains(?::VARCHAR[], tool)
                AND (decision = 'allow' OR kind = 'outcome' OR transmitted_bytes > 0)
            ) ORDER BY seq
        """
        yield [body for (body,) in connection.execute(query, (first, end, tools)).fetchall()], end


def blind_until(policy: Policy, tally: Tally, receipt: Receipt) -> str:
    """Until when the record cannot give a tally's values, if this receipt was erased. `~` is for good."""
    if not (receipt.erased and receipt.tool):
        return ""
    if receipt.kind == "owner":
        is_reset = receipt.tool == "reset_tally" or (receipt.detail and receipt.detail.event == CLOCK_RESET)
        return "~" if is_reset or ("user" in tally.per_names and is_erased_change_of_people(receipt)) else ""
    selectors, action = (*tally.tools, *tally.reset_by), policy.actions.get(receipt.tool)
    by_label = any(name.startswith("label:") for name in selectors)
    if not (receipt.decision == "allow" or receipt.kind == "outcome" or receipt.transmitted_bytes):
        return ""
    if not (by_label or covers(selectors, receipt.tool, action.groups if action else ())):
        return ""
    if tally.counts == "succeeded" and tally.reset_by:  # It decided whether calls that end later count.
        return "~"
    return tally.ends_at(receipt.recorded_at) or "~"


class Recount:
    """Await `catch_up`. Then, with no await between, call `finish` in the unit that adopts the policy."""

    def __init__(self, workspace: Workspace, store: Store, mover: Mover, policy: Policy) -> None:
        self._archive, self._store, self._mover = workspace.archive, store, mover
        self.policy = policy
        in_force = store.tallies.in_force()
        self._new = [tally for tally in policy.tallies.values() if tally.definition not in in_force]
        self._roster = Roster(store.people.all() if self._new else ())
        self._blind_until = {tally.name: "" for tally in self._new}
        self._position = 0

    async def catch_up(self) -> None:
        if not self._new:
            return
        store = self._store
        with store.database:
            self._counters = {tally.name: store.tallies.new() for tally in self._new}
        self._counting = Counting(self.policy, self._counters, self._roster.matching)
        store.tallies.being_counted = {counter.tally_id for counter in self._counters.values()}
        try:
            await store.database.durable()
            while True:
                size, first = store.journal.tree()[0], store.journal.first_seq()
                if self._position < (archived := size if first is None else first):
                    bodies, end = await self._mover.in_thread(partial(self._from_archive, archived))
                elif size - self._position > _OUTBOX_RECEIPTS:
                    bodies, end = (
                        store.journal.bodies(self._position, _OUTBOX_RECEIPTS),
                        self._position + _OUTBOX_RECEIPTS,
                    )
                else:
                    return
                await self._follow_in_turns(bodies)
                self._position = end
        finally:
            store.tallies.being_counted = set()

    def finish(self) -> None:
        if not self._new:
            return
        store = self._store
        for receipt in map(_decode, store.journal.bodies(self._position, _OUTBOX_RECEIPTS)):
            self._follow(receipt)
        for staged in store.database.staged:
            self._follow(staged.receipt)
        for tally in self._new:
            store.tallies.put_in_force(self._counters[tally.name], tally.definition)

    def _follow(self, receipt: Receipt) -> None:
        self._roster.follow(receipt)
        self._counting.follow(receipt)
        for tally in self._new if receipt.erased and receipt.decision == "allow" else ():
            until = blind_until(self.policy, tally, receipt)
            self._blind_until[tally.name] = max(self._blind_until[tally.name], until)

    def notes(self, now: str) -> list[str]:
        """One for each new tally that starts too low."""
        return [
            f"the tally `{name}` starts without the calls that were erased, which it cannot count"
            for name, until in self._blind_until.items()
            if until > now
        ]

    async def _follow_in_turns(self, bodies: list[str]) -> None:
        database, left = self._store.database, bodies[::-1]
        while left:
            with database:
                deadline = monotonic() + _TURN_S
                while left and monotonic() < deadline:
                    self._follow(_decode(left.pop()))
            await database.durable()
            await asyncio.sleep(0)

    def _from_archive(self, archived: int) -> tuple[list[str], int]:
        stop = min(archived, self._position + _ARCHIVE_RECEIPTS)
        try:
            with database.open_archive(self._archive, wait_s=WAIT_S, threads=1) as connection:
                if database.archived_size(connection) < stop:
                    raise database.damaged(self._archive, f"it lacks receipts below {stop:,}")
                return next(counted_bodies(connection, self.policy, self._new, self._position, stop))
        except database.ArchiveBusy as busy:
            message = f"the tally `{self._new[0].name}` starts from the record, and {busy.message}"
            raise SetupError(busy.code, message, busy.hint) from None
