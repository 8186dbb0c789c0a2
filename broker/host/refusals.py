"""Requests that were refused before any call was decided. They are counted, and recorded in summary.

Anyone who reaches a port can cause them, so however many come, they make one small receipt in an interval.
"""

import asyncio
import re
from contextlib import suppress
from typing import Any

from broker.domain.actors import Actor
from broker.domain.errors import Refusal
from broker.domain.receipts import Detail, Refused
from broker.gate.clock import Clock
from broker.gate.recorder import Recorder
from broker.state.store import Store

MAX_GROUPS = 32
"""Past this, callers are no longer told apart. All without a credential are one, so they crowd out nobody."""
MAX_EXAMPLES = 4
_TOOL = re.compile(r"there is no tool `([A-Za-z0-9_.-]{1,48})`")


class Refusals:
    def __init__(self, store: Store, recorder: Recorder, clock: Clock, interval_s: int) -> None:
        self._store, self._recorder, self._clock, self._interval_s = store, recorder, clock, interval_s
        self._groups: dict[tuple[str, str, str | None], Refused] = {}
        self._timer: asyncio.TimerHandle | None = None

    def count(self, scope: Any, refusal: Refusal, actor: Actor | None = None) -> None:
        """Of the request, only the short name of an unknown tool is kept."""
        if refusal.code == "unavailable":  # The host's fault, and no time to write more.
            return
        via = "workbench" if "site" in scope["state"] else "mcp" if scope["path"] == "/mcp" else "api"
        caller = None if actor is None else actor.id if actor.role == "client" else str(actor)
        address = scope["client"] and scope["client"][0]
        key, now = (via, refusal.code, caller), self._clock.now()
        if caller and key not in self._groups and len(self._groups) >= MAX_GROUPS:
            key = via, refusal.code, "others"
        group = self._groups.setdefault(key, Refused(*key, first_at=now, last_at=now))
        group.count, group.last_at = group.count + 1, now
        tool = _TOOL.fullmatch(refusal.message)
        for examples, example in (group.addresses, address), (group.tools, tool and tool[1]):
            if example and example not in examples and len(examples) < MAX_EXAMPLES:
                examples.append(example)
        self._schedule()

    def _schedule(self) -> None:
        if self._groups and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._interval_s, self._when_due)

    def _when_due(self) -> None:
        self.flush()
        self._schedule()

    def flush(self) -> None:
        """If the disk does not take the receipt, the counts stay for the next."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._groups:
            with suppress(Refusal):
                with self._store.database:
                    detail = Detail(event="refused", refused=tuple(self._groups.values()))
                    self._recorder.append("system", detail=detail)
                if self._store.database.commit():
                    self._groups = {}
