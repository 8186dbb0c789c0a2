"""An auditor's own SQL, and its answer as JSON or CSV in which agents' text stays text."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Connection
from duckdb import StatementType

from broker.audit import database
from broker.domain.errors import Refusal, invalid

Row = tuple[Any, ...]

_ROWS_AT_ONCE = 2048
# PIVOT is a MULTI. The connection refuses writes by itself; this only gives the better message.
_READING = (StatementType.SELECT, StatementType.EXPLAIN, StatementType.PRAGMA, StatementType.MULTI)
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_encode = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode


@dataclass(frozen=True)
class Answer:
    columns: list[str]
    """No name is there twice."""
    batches: Iterator[list[Row]]


def run_query(connection: Connection, query: str) -> Answer:
    try:
        statements = connection.extract_statements(query.encode(errors="replace").decode())
        if len(statements) != 1:
            raise invalid(f"give one SQL statement, not {len(statements)}", "try `SHOW TABLES`")
        if statements[0].type not in _READING:
            raise invalid("the record is read-only, and this statement is not a query", "use SELECT")
        first = _fetch(connection, statements[0].query)
        names = _distinct([column[0] for column in connection.description or ()])
    except duckdb.Error as error:
        raise _refusal(error) from error
    return Answer(names, _batches(connection, first))


def _fetch(connection: Connection, query: str | None = None) -> list[Row]:
    """The first rows of `query`, or the next. In a thread, as DuckDB can miss Ctrl-C in a long scan."""
    with ThreadPoolExecutor(1) as thread:
        rows = thread.submit(
            lambda: (connection.execute(query) if query else connection).fetchmany(_ROWS_AT_ONCE)
        )
        try:
            return rows.result()
        except KeyboardInterrupt:
            connection.interrupt()
            raise


def _batches(connection: Connection, rows: list[Row]) -> Iterator[list[Row]]:
    try:
        while rows:
            yield rows
            rows = _fetch(connection)
    except duckdb.Error as error:
        raise _refusal(error) from error


def _refusal(error: duckdb.Error) -> Refusal:
    if isinstance(error, duckdb.PermissionException):
        hint = "redirect --format csv to a file, or use `broker audit export` and a DuckDB client"
        return invalid("a query can read the record, and cannot touch any other file", hint)
    advice = str(error).partition("\n")[2].strip("\n")
    return invalid(database.first_line(error), advice or None)


def _distinct(names: Sequence[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        candidate, number = name, 0
        while candidate in taken:
            number += 1
            candidate = f"{name}_{number}"
        taken.append(candidate)
    return taken


def as_text(value: object) -> str:
    match value:
        case None:
            return ""
        case str():
            return value
        case bool() | list() | tuple() | dict():
            return _encode(value).decode()
        case bytes():
            return value.hex()
        case date() | time():
            return value.isoformat()
    return str(value)


def json_text(answer: Answer) -> Iterator[str]:
    """A list of objects, one to a line."""
    separator = "\n"
    yield "["
    for rows in answer.batches:
        lines = b",\n".join(_encode(dict(zip(answer.columns, row, strict=True))) for row in rows)
        yield separator + _CONTROL.sub(lambda found: json.dumps(found[0])[1:-1], lines.decode())
        separator = ",\n"
    yield "]\n" if separator == "\n" else "\n]\n"


def csv_text(answer: Answer) -> Iterator[str]:
    yield csv_lines([tuple(answer.columns)])
    yield from map(csv_lines, answer.batches)


def csv_lines(rows: list[Row]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_csv_cell(value) for value in row] for row in rows)
    return text.getvalue()


def _csv_cell(value: object) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula. Numbers stay numbers."""
    if isinstance(value, int | float | Decimal):
        return as_text(value)
    text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], as_text(value))
    return f"'{text}" if _FORMULA.match(text) else text
