"""Keeps one noisy client from starving the others, or filling the disk with denials."""

from broker.domain.bounds import Bounds
from broker.domain.errors import Refusal
from broker.domain.transport import TRANSPORT
from broker.gate.clock import Clock

_BYTES_PER_REFUSAL = 4096
_SLOW_S = 0.02


class Throttle:
    def __init__(self, bounds: Bounds, clock: Clock) -> None:
        self._bounds = bounds
        self._clock = clock
        self._repaid_at_ms: dict[str, float] = {}
        self._allowances: dict[tuple[str, bool], tuple[float, int]] = {}

    def _now_ms(self) -> int:
        return int(self._clock.elapsed_s() * 1000)

    def require_time(self, client_id: str) -> None:
        if client_id in self._repaid_at_ms and self._repaid_at_ms[client_id] > self._now_ms() + 60_000:
            raise Refusal(
                "rate_limited",
                "checking this client's refused calls has taken too much of the host's time",
                "wait a few seconds, and correct the arguments before you send them again",
            )

    def spend_time(self, client_id: str, deciding_s: float = 0) -> None:
        """Pays for a refused call that kept all others waiting: its parsing, and a decision that was slow."""
        if spent_s := TRANSPORT.get().parsing_s + (deciding_s if deciding_s > _SLOW_S else 0):
            since_ms = max(self._repaid_at_ms.get(client_id, 0), self._now_ms())
            self._repaid_at_ms[client_id] = since_ms + spent_s / self._bounds.refusal_time_s * 60_000

    def spend(self, client_id: str, size_bytes: int = 0, *, waits: bool = False) -> None:
        """Pays for a call that is written down at no cost to a grant: one that is denied, or `waits`.

        Each kind has an allowance of its own, so that denials do not keep a call from its approver.
        """
        bounds, now_ms = self._bounds, self._now_ms()
        burst = bounds.refusal_burst + (bounds.waiting_per_client if waits else 0)
        allowance, since_ms = self._allowances.get((client_id, waits), (burst, now_ms))
        allowance = min(burst, allowance + (now_ms - since_ms) / 60_000 * bounds.refusals_per_minute)
        if allowance < 1:
            raise Refusal(
                "rate_limited",
                f"too many calls of this client were {'put to a person' if waits else 'refused'},"
                " and this one would be too",
                "stop repeating them; calls that are allowed still run",
            )
        self._allowances[client_id, waits] = (allowance - 1 - size_bytes // _BYTES_PER_REFUSAL, now_ms)
