"""Reads one episode of a recording as named columns: from a LeRobot data set, a Parquet file or a CSV."""

import csv
import glob
import json
import re
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any

import duckdb

from broker.simulation.experiment import SimulationError

Columns = dict[str, list[Any]]
"""A column without a name goes by its place, from 1."""

MAX_CSV_BYTES = 64 << 20
_EPISODE = "episode_index"


def unreadable(message: str, hint: str = "") -> SimulationError:
    return SimulationError("invalid_recording", message, hint)


def read_episode(source: Path, episode: int | None, feature: str) -> Columns:
    """`feature` is the Parquet column whose lists hold the joints."""
    try:
        if source.is_dir() or source.suffix.lower() == ".parquet":
            return _from_parquet(source, episode, feature)
        return _from_csv(source, episode)
    except UnicodeDecodeError:
        raise unreadable(f"`{source.name}` is not UTF-8 text", "save it as CSV in UTF-8") from None
    except (duckdb.Error, csv.Error, OSError) as error:
        raise unreadable(f"`{source.name}` cannot be read: {str(error).splitlines()[0]}") from None


def _chosen(episodes: list[Any], wanted: int | None) -> Any:
    found = {str(episode): episode for episode in episodes}
    if wanted is None and len(found) == 1:
        return episodes[0]
    if str(wanted) not in found:
        problem = f"it has {len(found)} episodes" if wanted is None else f"it has no episode {wanted}"
        raise unreadable(problem, f"give --episode, from {episodes[0]} to {episodes[-1]}" if episodes else "")
    return found[str(wanted)]


def _from_parquet(source: Path, episode: int | None, feature: str) -> Columns:
    files = sorted(source.glob("data/**/*.parquet")) if source.is_dir() else [source]
    if not files:
        raise unreadable(f"`{source}` has no data/…/*.parquet", "name a data set's folder, or one file")
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        table = connection.read_parquet([glob.escape(str(file.absolute())) for file in files])
        if _EPISODE in table.columns:
            episodes = [index for (index,) in table.select(_EPISODE).distinct().order("1").fetchall()]
            wanted = duckdb.ConstantExpression(_chosen(episodes, episode))
            table = table.filter(duckdb.ColumnExpression(_EPISODE) == wanted)
        else:
            _require_whole(episode)
        if "frame_index" in table.columns:
            table = table.order("frame_index")
        kinds = {name: kind.id for name, kind in zip(table.columns, table.types, strict=True)}
        lists = [name for name, kind in kinds.items() if kind in ("list", "array")]
        if lists and feature not in lists:
            raise unreadable(f"it has no lists in `{feature}`", f"give --feature, one of: {', '.join(lists)}")
        # Pictures may be in the same file, as structs, and are never read.
        names = [
            name
            for name, kind in kinds.items()
            if name == feature or kind not in ("list", "array", "struct", "blob")
        ]
        rows = table.project(", ".join(f"#{table.columns.index(name) + 1}" for name in names)).fetchall()
    columns = _columns(names, rows)
    if lists:
        frames = [frame or () for frame in columns.pop(feature)]
        columns |= _columns(_part_names(source, feature), frames)
    return columns


def _part_names(source: Path, feature: str) -> list[str]:
    """From meta/info.json, where they are a list, or a list under a heading such as `motors`."""
    for folder in (source, *source.absolute().parents[:3]):
        with suppress(OSError, ValueError, LookupError, TypeError):
            names = json.loads((folder / "meta/info.json").read_bytes())["features"][feature]["names"]
            return [str(name) for name in (sum(names.values(), []) if isinstance(names, dict) else names)]  # noqa: RUF017
    return []


def _from_csv(source: Path, episode: int | None) -> Columns:
    if source.stat().st_size > MAX_CSV_BYTES:
        raise unreadable(
            f"`{source.name}` is larger than {MAX_CSV_BYTES >> 20} MiB", "cut one episode out of it"
        )
    lines = [line for line in source.read_text("utf-8-sig").splitlines() if line.strip(" \t,;")]
    lines = list(dropwhile(lambda line: _is_note(line, lines[-1]), lines))
    delimiter = next((mark for mark in "\t;" if lines and mark in lines[0]), ",")
    rows = [
        [cell.strip() for cell in row]
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ]
    names = rows.pop(0) if rows and any(cell[:1].isalpha() for cell in rows[0]) else []
    names[:1] = [name.lstrip("# ") for name in names[:1]]  # numpy.savetxt makes a comment of the header.
    if delimiter != ",":  # As spreadsheets save it where the decimal mark is a comma.
        rows = [[cell.replace(",", ".") for cell in row] for row in rows]
    columns = _columns(names, rows)
    if episodes := columns.get(_EPISODE):
        wanted = _chosen(list(dict.fromkeys(episodes)), episode)
        return _columns(names, [row for row, own in zip(rows, episodes, strict=True) if own == wanted])
    _require_whole(episode)
    return columns


def _is_note(line: str, last: str) -> bool:
    """A title, or a name and a value, above the header."""
    cells, full = (len(re.findall(r"[^,;\t]+", each)) for each in (line, last))
    return cells < min(3, full) and not re.match(r"\W*\d", line)


def _require_whole(episode: int | None) -> None:
    if episode is not None:
        raise unreadable(f"it has no column `{_EPISODE}` to find episode {episode} by", "leave out --episode")


def _columns(names: list[str], rows: list[Any]) -> Columns:
    if not rows:
        raise unreadable("it has no frames")
    names = [name or str(place) for place, name in enumerate(names or [""] * len(rows[0]), 1)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise unreadable(f"it has two columns `{twice[0]}`", "rename one")
    for frame, row in enumerate(rows):
        if len(row) != len(names):
            raise unreadable(f"frame {frame} has {len(row)} values for {len(names)} columns")
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
