"""One row of a benchmark's table, and the table."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table


@dataclass(frozen=True)
class Figure:
    """A measurement. With a baseline from the same run, the bounds apply to the ratio; else to the value."""

    name: str
    value: float
    unit: str
    baseline: float | None = None
    baseline_name: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def judged(self) -> float:
        return self.value if self.baseline is None else self.value / self.baseline

    @property
    def target(self) -> str:
        if self.at_least is not None:
            return f"≥ {self.at_least:g} " + ("met" if self.judged >= self.at_least else "MISSED")
        if self.at_most is not None:
            return f"≤ {self.at_most:g} " + ("met" if self.judged <= self.at_most else "MISSED")
        return ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def show(figures: Iterable[Figure]) -> None:
    table = Table("Measurement", "Value", "Baseline", "Ratio", "Target", box=box.MARKDOWN)
    for figure in figures:
        baseline = ratio = ""
        if figure.baseline is not None:
            baseline, ratio = f"{_number(figure.baseline)} ({figure.baseline_name})", f"{figure.judged:.2f}"
        table.add_row(figure.name, f"{_number(figure.value)} {figure.unit}", baseline, ratio, figure.target)
    Console(width=200, markup=False).print(table)


def main(measure: Callable[[bool], list[Figure]]) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    show(measure(parser.parse_args().quick))
