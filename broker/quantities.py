"""Durations and sizes as people type them."""

import re
from dataclasses import dataclass
from decimal import Decimal

from broker.domain.bounds import MAX_GRANT_S
from broker.domain.grants import MAX_COUNT

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_AMOUNT = r"(\d{1,15}(?:\.\d{1,2})?)\s*([a-z]*)\s*"


@dataclass(frozen=True)
class Measure:
    name: str
    units: dict[str, int]
    examples: str
    allowed: range
    limits: str

    def read(self, value: object) -> int:
        """Raises ValueError."""
        text = str(value).strip().lower()
        parts = re.findall(_AMOUNT, text)
        whole = re.sub(_AMOUNT, "", text) == "" and parts and all(unit in self.units for _, unit in parts)
        if not whole or (len(parts) > 1 and not all(unit for _, unit in parts)):
            raise ValueError(f"{value!r} is not a {self.name} such as {self.examples}")
        if (
            total := int(sum(Decimal(number) * self.units[unit] for number, unit in parts))
        ) not in self.allowed:
            raise ValueError(f"{value!r} is not {self.limits}")
        return total


TIME = Measure("duration", _SECONDS, "90s, 15m, 8h or 1d12h", range(1, MAX_GRANT_S + 1), "from 1s to 366d")
BYTES = Measure("size", _BYTES, "4096, 500kB or 10MiB", range(MAX_COUNT + 1), "a petabyte or less")
