"""What the passing of time asks for. One task sleeps until the next deadline, however many there are."""

import logging
from functools import partial

from broker.domain.errors import Refusal
from broker.domain.times import from_text
from broker.gate.approvals import Approvals
from broker.gate.core import Core
from broker.gate.inbox import DEADLINES
from broker.state.conversations import Sessions

log = logging.getLogger(__name__)

_BATCH = 200
_RETRY_S = 1.0
_LONGEST_SLEEP_S = 60
"""Timers stand still while a laptop sleeps, and deadlines do not."""


class Housekeeping:
    def __init__(self, core: Core, approvals: Approvals) -> None:
        self._core = core
        self._approvals = approvals
        self._sessions = Sessions(core.database)
        self._swept_at = core.clock.now()
        core.database.on_fault.append(partial(core.signals.send, DEADLINES))

    async def run(self) -> None:
        while not self._core.signals.closed:
            try:
                pause_s = min(await self.sweep(), self._until_deadline_s())
            except Refusal:
                pause_s = _RETRY_S
            except Exception:
                log.exception("housekeeping failed")
                pause_s = _RETRY_S
            await self._core.signals.wait(DEADLINES, pause_s)

    async def sweep(self) -> float:
        """Does a bounded amount of what is due, and says how long the rest can wait."""
        core, store = self._core, self._core.store
        now = core.clock.now()
        with core.database:
            for item in store.items.due(now, _BATCH):
                self._approvals.lapse(item)
            # The time at which a grant expired goes to disk, so that setting the clock back cannot revive it.
            # After a fault the same write shows when the disk is back, though no call may come to try it.
            if core.database.fault or (store.grants.next_expiry(self._swept_at) or "~") <= now:
                store.journal.save_clock(core.clock.now_ms())
            store.holds.drop_ended(now)
            dropped = (
                store.operations.drop_results(core.clock.after(-core.bounds.result_retention_s), _BATCH),
                self._sessions.drop_events(core.clock.after(-core.bounds.conversation_retention_s), _BATCH),
            )
        await core.database.durable()
        self._swept_at = now
        return 0.01 if _BATCH in dropped else _LONGEST_SLEEP_S

    def _until_deadline_s(self) -> float:
        store = self._core.store
        if self._core.database.fault:
            return _RETRY_S
        deadlines = filter(None, [store.items.next_expiry(), store.grants.next_expiry(self._swept_at)])
        waits = [(from_text(deadline) - self._core.clock.now_ms()) / 1000 for deadline in deadlines]
        return max(0.01, min(waits, default=_LONGEST_SLEEP_S))
