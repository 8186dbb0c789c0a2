"""The operation for which a request is sent: it is told of progress, and its person is shown forms."""

import asyncio
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from msgspec import json

from broker.domain.errors import Failure, Refusal
from broker.upstream.schema_checks import schema_fault

if TYPE_CHECKING:
    from broker.gate.call import Work

Json = dict[str, Any]

CANCELLED = {"action": "cancel"}
_FORM_BYTES = 24 << 10


class Caller:
    def __init__(self, work: "Work", upstream: str, limit: asyncio.Timeout) -> None:
        self._work, self._upstream, self._limit = work, upstream, limit
        self._turn = asyncio.Lock()
        self._asking: asyncio.Future[Any] | None = None
        self._ended = False

    @property
    def party(self) -> Hashable:
        user = self._work.store.operations[self._work.key].user
        return self._work.client_id, user and (user.tenant, user.id)

    @property
    def is_asking(self) -> bool:
        return self._turn.locked()

    def end(self) -> None:
        self._ended = True
        if self._asking:
            self._asking.cancel()

    async def progress(self, progress: float, total: float | None, message: str | None) -> None:
        """The message is dropped, since no rule has released it."""
        total = total or 0
        if not self._ended and 0 <= progress < 1e15 and 0 <= total < 1e15:
            scale = 100 if 0 < total <= 1 else 1
            self._work.report(math.floor(progress * scale), math.ceil(total * scale))

    async def elicit(self, params: Json) -> Json | None:
        """The person's response, or None if the call ended first. Their time is not the server's."""
        match params:
            case {
                "message": str(message),
                "requestedSchema": {"type": "object", "properties": dict()} as form,
            } if len(json.encode(params)) <= _FORM_BYTES and not schema_fault(form):
                pass
            case _:
                return CANCELLED
        async with self._turn:
            if self._ended or self._limit.expired():
                return None
            loop = asyncio.get_running_loop()
            left_s = (self._limit.when() or 0) - loop.time()
            self._limit.reschedule(None)
            asking = self._asking = asyncio.create_task(self._ask(message, form))
            try:
                await asyncio.wait([asking])
            finally:
                asking.cancel()
                if not self._ended:
                    self._limit.reschedule(loop.time() + left_s)
            return None if asking.cancelled() else asking.result()

    async def _ask(self, message: str, form: Json) -> Json:
        try:
            filled = await self._work.ask(f"The server `{self._upstream}` asks for input", message, form)
        except (Failure, Refusal) as error:
            return {"action": "decline"} if error.code == "declined" else CANCELLED
        fields = form["properties"].items()
        defaults = {name: f["default"] for name, f in fields if isinstance(f, dict) and "default" in f}
        return {"action": "accept", "content": defaults | filled}
