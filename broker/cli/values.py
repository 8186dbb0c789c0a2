"""Durations, sizes and paths as people type them."""

import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from broker.domain.bounds import MAX_GRANT_S
from broker.domain.grants import MAX_COUNT

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_BYTES = {
    "": 1,
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "kib": 1 << 10,
    "mib": 1 << 20,
    "gib": 1 << 30,
}
_AMOUNT = r"(\d{1,15}(?:\.\d{1,2})?)\s*([a-z]*)\s*"


class Quantity(click.ParamType[int]):
    def __init__(self, name: str, units: dict[str, int], examples: str, allowed: range, limits: str) -> None:
        self.name, self._units, self._examples = name, units, examples
        self._allowed, self._limits = allowed, limits

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text, total = str(value).strip().lower(), Decimal(0)
        parts = re.findall(_AMOUNT, text)
        whole = re.sub(_AMOUNT, "", text) == "" and parts and all(unit in self._units for _, unit in parts)
        if not whole or (len(parts) > 1 and not all(unit for _, unit in parts)):
            self.fail(f"{value!r} is not a {self.name} such as {self._examples}", param, ctx)
        for number, unit in parts:
            total += Decimal(number) * self._units[unit]
        if int(total) not in self._allowed:
            self.fail(f"{value!r} is not {self._limits}", param, ctx)
        return int(total)


class OutputPath(click.Path):
    """Whoever types `-` expects standard output, and would get a file of that name."""

    def __init__(self, *, file_okay: bool = True, dir_okay: bool = True) -> None:
        super().__init__(file_okay=file_okay, dir_okay=dir_okay, path_type=Path)

    def convert(
        self, value: str | os.PathLike[str], param: click.Parameter | None, ctx: click.Context | None
    ) -> Any:
        if value == "-":
            self.fail("give a name; this cannot go to standard output", param, ctx)
        return super().convert(value, param, ctx)


DURATION = Quantity(
    "duration", _SECONDS, "90s, 15m, 8h or 1d12h", range(1, MAX_GRANT_S + 1), "from 1s to 366d"
)
SIZE = Quantity("size", _BYTES, "4096, 500kB or 10MiB", range(MAX_COUNT + 1), "a petabyte or less")
