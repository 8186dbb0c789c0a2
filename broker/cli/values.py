"""Durations, sizes and paths as people type them."""

import os
from pathlib import Path
from typing import Any

import click

from broker.quantities import BYTES, TIME, Measure


class Quantity(click.ParamType[int]):
    def __init__(self, measure: Measure) -> None:
        self.name, self._measure = measure.name, measure

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return self._measure.read(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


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


DURATION = Quantity(TIME)
SIZE = Quantity(BYTES)
