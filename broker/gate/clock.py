"""The host's time, which runs backwards only at the owner's word."""

import time
from collections.abc import Callable

from broker.domain.times import to_text


class Clock:
    """Follows the wall clock forwards. When that is set back, goes on at the monotonic clock's pace."""

    def __init__(
        self, wall: Callable[[], float] = time.time, monotonic: Callable[[], float] = time.monotonic
    ) -> None:
        self._wall = wall
        self.elapsed_s = monotonic
        """For spans that no setting of the time should change."""
        self.on_reset: list[Callable[[], None]] = []
        self.reset()

    def reset(self) -> None:
        self._offset_s = self._wall() - self.elapsed_s()
        for listener in self.on_reset:
            listener()

    def wall_ms(self) -> int:
        return int(self._wall() * 1000)

    def never_before(self, instant_ms: int) -> None:
        self._offset_s = max(self._offset_s, (instant_ms + 1) / 1000 - self.elapsed_s())

    def now_ms(self) -> int:
        wall, elapsed = self._wall(), self.elapsed_s()
        self._offset_s = max(self._offset_s, wall - elapsed)
        return int((elapsed + self._offset_s) * 1000)

    def now(self) -> str:
        return to_text(self.now_ms())

    def after(self, seconds: float) -> str:
        return to_text(self.now_ms() + int(seconds * 1000))
