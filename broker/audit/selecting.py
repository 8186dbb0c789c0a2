"""Which receipts an erasure takes. An operation goes whole or not at all, and only once it has ended."""

import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from duckdb import DuckDBPyConnection as Connection
from msgspec import json

from broker.audit.columns import REMNANT
from broker.audit.database import one_row
from broker.domain.operations import TRANSITIONS
from broker.domain.receipts import ERASED, Spans

_KEYS_AT_ONCE = 16_384
_SHORT_ESCAPES = {'"': '"', "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_SENDER = "CASE WHEN kind = 'owner' THEN actor ELSE client_id END"
_OPERATION = f"md5_number({_SENDER} || '/' || operation_id)"
"""A number, so that millions fit in memory. Null for a receipt of no operation."""


def text_pattern(text: str) -> str:
    """RE2's, for the text in any case and either Unicode form, however JSON or a URL has escaped it."""
    forms = dict.fromkeys(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))
    return "(?i:" + "|".join("".join(map(_spellings, form)) for form in forms) + ")"


def _spellings(character: str) -> str:
    """JSON inside a JSON string has its backslashes escaped again, to any depth."""
    ways = [r"\\+" if character == "\\" else rf"\x{{{ord(character):x}}}"]
    for variant in dict.fromkeys((character, character.lower(), character.upper())):
        units = variant.encode("utf-16-be").hex(" ", 2).split()
        ways.append("".join(rf"\\+u{unit}" for unit in units))
        if not (variant.isascii() and variant.isalnum()):
            ways.append("".join(f"%{byte:02x}" for byte in variant.encode()))
    if character in _SHORT_ESCAPES:
        ways.append(rf"\\+{_SHORT_ESCAPES[character]}")
    if character == " ":
        ways.append(r"\+")
    return f"(?:{'|'.join(ways)})"


def user_pattern(ids: Collection[str], tenant: str | None) -> str:
    """RE2's, for a `User` as we encode one, and for the key that names one in a tally."""
    named = f"(?:{'|'.join(map(text_pattern, ids))})"
    within = r'(?:[^"\\]|\\.)*' if tenant is None else text_pattern(tenant)
    return rf'"user":\{{"id":"{named}","tenant":"{within}"|user:\[\\*"{within}\\*",\\*"{named}\\*"\]'


@dataclass(frozen=True)
class Selection:
    seqs: Spans
    by_tool: dict[str, int]
    """How many receipts. One of no tool counts under its event."""
    first_at: str | None
    last_at: str | None
    unfinished: list[tuple[str, str]]
    """The operations that were left out, by client and id."""


def select_matching(
    connection: Connection, pattern: str, words: list[list[str]], operations: Collection[tuple[str, str]]
) -> Selection:
    """The receipts that hold `pattern`, these `operations`, and what owners and people did about either.

    Every match has all the words of one list in `words`, or an escaped letter. That is quicker to rule out.
    """
    likely = [" AND ".join(["true", *(f"body ILIKE '%{word}%'" for word in group)]) for group in words]
    connection.execute(
        f"""CREATE TEMP TABLE hits AS
        SELECT seq, {_OPERATION} AS operation FROM receipts
        WHERE CASE WHEN {" OR ".join(likely)} OR contains(body, '\\u00') THEN regexp_matches(body, $1) END
        UNION ALL SELECT NULL, md5_number(unnest(from_json($2, '["VARCHAR"]')))""",
        (pattern, json.encode(["/".join(key) for key in operations]).decode()),
    )
    connection.execute(f"""
        INSERT INTO hits SELECT seq, {_OPERATION} FROM receipts WHERE kind = 'owner' AND md5_number(
            client_id || '/' || lower(try(json_extract_string(body, '$.detail.arguments.operation_id')))
        ) IN (SELECT operation FROM hits)
    """)
    return _whole_operations(connection, "infinity")


def select_before(connection: Connection, instant: str) -> Selection:
    """Erasures stay, since they say why the rest is blank."""
    connection.execute(
        f"""CREATE TEMP TABLE hits AS SELECT seq, {_OPERATION} AS operation FROM receipts
        WHERE recorded_at < ?::TIMESTAMP AND remnant IS NULL AND event IS DISTINCT FROM '{ERASED}'""",
        (instant,),
    )
    return _whole_operations(connection, instant)


def _whole_operations(connection: Connection, ended_before: str) -> Selection:
    connection.execute(
        f"""CREATE TEMP TABLE operations AS
        SELECT {_OPERATION} AS operation, max(seq) AS last, max(recorded_at) < ?::TIMESTAMP AS is_old,
            arg_max(list_contains(?::VARCHAR[], status), seq) AS goes_on
        FROM receipts WHERE remnant IS NULL AND operation IN (SELECT operation FROM hits) GROUP BY 1""",
        (ended_before, [status for status in TRANSITIONS if status]),
    )
    connection.execute(f"""
        CREATE TEMP TABLE chosen AS
        SELECT seq FROM receipts WHERE remnant IS NULL
            AND {_OPERATION} IN (SELECT operation FROM operations WHERE is_old AND goes_on IS NOT true)
        UNION ALL SELECT seq FROM hits WHERE operation IS NULL
    """)
    spans = """
        SELECT min(seq), max(seq) + 1
        FROM (SELECT seq, seq - row_number() OVER (ORDER BY seq) AS run FROM chosen) GROUP BY run ORDER BY 1
    """
    chosen = "FROM receipts SEMI JOIN chosen USING (seq)"
    tools = f"SELECT coalesce(tool, event, kind), count(*) {chosen} GROUP BY 1 ORDER BY 2 DESC, 1"
    ends = f"SELECT strftime(min(recorded_at), $1), strftime(max(recorded_at), $1) {chosen}"
    unfinished = "SELECT client_id, operation_id FROM receipts SEMI JOIN operations ON seq = last AND goes_on"
    first_at, last_at = one_row(connection, ends, "%Y-%m-%dT%H:%M:%SZ")
    return Selection(
        seqs=tuple(connection.execute(spans).fetchall()),
        by_tool=dict(connection.execute(tools).fetchall()),
        first_at=first_at,
        last_at=last_at,
        unfinished=connection.execute(unfinished).fetchall(),
    )


def chosen_operations(connection: Connection, seqs: Spans) -> Iterator[str]:
    """Those of the selection that was just made, as JSON arrays of sender and id, a few thousand at once."""
    query = f"""
        SELECT to_json(list(DISTINCT [{_SENDER}, operation_id]))::VARCHAR FROM receipts
        WHERE seq >= $1 AND seq < $2 AND seq IN (SELECT seq FROM chosen WHERE seq >= $1 AND seq < $2)
    """
    for first in range(seqs[0][0], seqs[-1][1], _KEYS_AT_ONCE) if seqs else ():
        if keys := one_row(connection, query, first, first + _KEYS_AT_ONCE)[0]:
            yield keys


def stays_in(connection: Connection, pattern: str) -> list[str]:
    """The parts of the record that hold `pattern`, and that the selection just made will not blank."""
    terms = "SELECT DISTINCT concat_ws(' ', {}) AS text FROM receipts"
    places = {
        "the record's clients and grants": terms.format("to_json(client_terms), to_json(grant_terms)")
        + " WHERE client_terms IS NOT NULL OR grant_terms IS NOT NULL",
        "the names and settings in receipts' remnants": f"SELECT coalesce(remnant, {REMNANT}) AS text"
        " FROM receipts WHERE remnant IS NOT NULL OR seq IN (SELECT seq FROM chosen)",
        "the record's policy sets": "SELECT document AS text FROM policy_sets",
    }
    query = "SELECT count(*) FROM ({}) WHERE regexp_matches(text, ?)"
    return [place for place, rows in places.items() if one_row(connection, query.format(rows), pattern)[0]]
