"""Runs and trajectories as CSV: one header line, numbers and fixed words only, and empty for null."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from broker.simulation.results import Run

_POINTS = ("final_tip", "final_object", "goal", "object_start")
_PER_JOINT = ("final_qpos", "start_qpos", "encoder_offset_rad")


def _suffixes(field: str, joints: int, axes: Iterable[str]) -> list[str]:
    parts = "xyz" if field in _POINTS else range(joints) if field in _PER_JOINT else None
    if field == "swept":
        return [f"_{axis}" for axis in axes]
    return [""] if parts is None else [f"_{part}" for part in parts]


def runs_header(joints: int, axes: Iterable[str]) -> bytes:
    return _line(
        field + suffix for field in Run.__struct_fields__ for suffix in _suffixes(field, joints, axes)
    )


def runs_rows(runs: Iterable[Run], joints: int) -> bytes:
    blanks = {field: [""] * len(_suffixes(field, joints, ())) for field in Run.__struct_fields__}
    lines = []
    for run in runs:
        cells: list[object] = []
        for field, blank in blanks.items():
            match getattr(run, field):
                case None:
                    cells += blank
                case list(values):
                    cells += values
                case dict(swept):
                    cells += swept.values()
                case bool(truth):
                    cells.append("true" if truth else "false")
                case value:
                    cells.append(value)
        lines.append(_line(map(str, cells)))
    return b"".join(lines)


def trajectory_columns(joints: int) -> list[str]:
    return [
        "time_s",
        "error_m",
        *(f"{thing}_{axis}" for thing in ("tip", "object") for axis in "xyz"),
        *(f"{quantity}_{joint}" for quantity in ("qpos", "torque_nm") for joint in range(joints)),
    ]


def trajectory_header(joints: int) -> bytes:
    return _line(["run_index", *trajectory_columns(joints)])


def trajectory_rows(run_index: int, samples: NDArray[np.float64]) -> bytes:
    return b"".join(
        _line([str(run_index), *("" if math.isnan(value) else str(value) for value in row)])
        for row in (samples.round(6) + 0.0).tolist()
    )


def _line(cells: Iterable[str]) -> bytes:
    return ",".join(cells).encode() + b"\n"
