"""What the passing of time asks for. One task sleeps until the next deadline, however many there are."""

import logging

from broker.domain.bounds import Bounds
from broker.domain.errors import Refusal
from broker.domain.times import from_text
from broker.gate.approvals import Approvals
from broker.gate.clock import Clock
from broker.gate.external import External
from broker.state.signals import DEADLINES
from broker.state.store import Store

log = logging.getLogger(__name__)

_BATCH = 200
_RETRY_S = 1.0
_LONGEST_SLEEP_S = 60
"""Timers stand still while a laptop sleeps, and deadlines do not."""


class Housekeeping:
    def __init__(
        self, store: Store, clock: Clock, bounds: Bounds, approvals: Approvals, external: External
    ) -> None:
        self._store = store
        self._clock = clock
        self._bounds = bounds
        self._approvals = approvals
        self._external = external
        self._start_over()
        clock.on_reset.append(self._start_over)

    def _start_over(self) -> None:
        self._swept_at = self._clock.now()

    async def run(self) -> None:
        while not self._store.signals.closed:
            try:
                pause_s = min(await self.sweep(), self._until_deadline_s())
            except Refusal:
                pause_s = _RETRY_S
            except Exception:
                log.exception("housekeeping failed")
                pause_s = _RETRY_S
            await self._store.signals.wait(DEADLINES, pause_s)

    async def sweep(self) -> float:
        """Does a bounded amount of what is due, and says how long the rest can wait."""
        store, clock, bounds = self._store, self._clock, self._bounds
        now = clock.now()
        with store.database:
            for item in store.inbox.due(now, _BATCH):
                self._approvals.lapse(item)
            # The time at which a grant expired goes to disk, so that setting the clock back cannot revive it.
            # After a fault the same write shows when the disk is back, though no call may come to try it.
            if store.database.fault or (store.grants.next_expiry(self._swept_at) or "~") <= now:
                store.journal.save_clock(clock.now_ms())
            store.holds.drop_ended(now)
            dropped = (
                self._external.lapse(now, _BATCH),
                store.tallies.sweep(now, _BATCH),
                store.operations.drop_results(clock.after(-bounds.result_retention_s), _BATCH),
                store.sessions.drop_events(clock.after(-bounds.conversation_retention_s), _BATCH),
            )
        await store.database.durable()
        self._swept_at = now
        return 0.01 if max(dropped) >= _BATCH else _LONGEST_SLEEP_S

    def _until_deadline_s(self) -> float:
        store = self._store
        if self._store.database.fault:
            return _RETRY_S
        deadlines = [
            store.inbox.next_expiry(),
            store.grants.next_expiry(self._swept_at),
            self._external.next_deadline(),
        ]
        waits = [(from_text(deadline) - self._clock.now_ms()) / 1000 for deadline in deadlines if deadline]
        return max(0.01, min(waits, default=_LONGEST_SLEEP_S))
