"""Runs and trajectories as CSV: one header line, numbers and fixed words only, and empty for null."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from broker.simulation.results import Run

if TYPE_CHECKING:
    from broker.simulation.kinematics import Array

_POINTS = ("final_tip", "final_object", "goal", "object_start")
_PER_JOINT = ("final_qpos", "start_qpos", "encoder_offset_rad", "tracking_error_rad")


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
    blanks = [[None] * len(_suffixes(field, joints, ())) for field in Run.__struct_fields__]
    rows = []
    for run in runs:
        row: list[object] = []
        for value, blank in zip(msgspec.structs.astuple(run), blanks, strict=True):
            if value is None:
                row += blank
            elif isinstance(value, dict):
                row += value.values()
            else:
                row.append(value)
        rows.append(row)
    return _rows(rows)


def trajectory_columns(joints: int) -> list[str]:
    return [
        "time_s",
        "error_m",
        *(f"{thing}_{axis}" for thing in ("tip", "object") for axis in "xyz"),
        *(
            f"{quantity}_{joint}"
            for quantity in ("qpos", "torque_nm", "command", "qvel")
            for joint in range(joints)
        ),
        *(f"object_q{part}" for part in "wxyz"),
    ]


def trajectory_header(joints: int) -> bytes:
    return _line(["run_index", *trajectory_columns(joints)])


def trajectory_rows(run_index: int, samples: "Array") -> bytes:
    return _rows([[run_index, row] for row in (samples.round(6) + 0.0).tolist()])


def _rows(rows: Iterable[list[object]]) -> bytes:
    """JSON less its punctuation: several times quicker than `csv`, and the same digits as runs.jsonl."""
    return msgspec.json.Encoder().encode_lines(rows).translate(None, b'[]"').replace(b"null", b"")


def _line(cells: Iterable[str]) -> bytes:
    return ",".join(cells).encode() + b"\n"
