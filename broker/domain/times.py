"""Instants are whole milliseconds since the Unix epoch inside the broker, and RFC 3339 text outside."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_text(instant_ms: int) -> str:
    return f"{_second(instant_ms // 1000)}.{instant_ms % 1000:03}Z"


@lru_cache(maxsize=64)
def _second(instant_s: int) -> str:
    return (_EPOCH + timedelta(seconds=instant_s)).isoformat().removesuffix("+00:00")


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(milliseconds=1)


@lru_cache(maxsize=4)
def from_text(text: str) -> int:
    return from_datetime(datetime.fromisoformat(text))


@lru_cache(maxsize=16)
def later(text: str, seconds: float) -> str:
    return to_text(from_text(text) + int(seconds * 1000))
