"""`simulation_models`: each model and learned controller that evidence used, once, under its digest."""

import logging
from pathlib import Path

from duckdb import DuckDBPyConnection as Connection

from broker.audit import database
from broker.audit.findings import Findings, Step
from broker.domain.errors import quoted
from broker.simulation import documents
from broker.simulation.experiment import SimulationError
from broker.simulation.robot import Network, Robot

log = logging.getLogger(__name__)

_TABLE = "simulation_models"


def _named(connection: Connection, where: str) -> str:
    """A query for the `seq` of each receipt and the `digest` of each document that it names."""
    digests = f"try(json_extract_string({database.line_column(connection)}, '$.detail.models[*]'))"
    return (
        f"SELECT seq, unnest({digests}) AS digest FROM receipts WHERE evidence.digest IS NOT NULL AND {where}"
    )


def _decoded(document: bytes | str | None) -> Robot | Network | None:
    try:
        return documents.decode(document or "")
    except SimulationError:
        return None


def insert(connection: Connection, seq: int, path: Path, prefix: str) -> None:
    """Keeps those of the file's documents that the receipt names, and that the table lacks."""
    if _TABLE not in database.growing_tables(connection):
        return
    query = f"SELECT digest FROM ({_named(connection, 'seq = ?')}) EXCEPT SELECT digest FROM {_TABLE}"
    wanted = {digest for (digest,) in connection.execute(query, (seq,)).fetchall()}
    if not wanted:
        return
    # A lost file must not hold back every later receipt. Verification goes on reporting the loss.
    if not path.is_file():
        log.error("a model of receipt %d is not in the record: %s is missing", seq, quoted(path, 400))
        return
    for line in path.read_bytes().splitlines():
        if (found := _decoded(line)) and found.digest in wanted:
            wanted.remove(found.digest)
            connection.execute(
                f"INSERT INTO {prefix}{_TABLE} VALUES (?, ?, decode(?))", (found.digest, seq, line)
            )


def read(connection: Connection, digest: str | None) -> Robot | Network | None:
    """None unless the record has it, unchanged."""
    if digest is None or _TABLE not in database.growing_tables(connection):
        return None
    row = connection.execute(f"SELECT document FROM {_TABLE} WHERE digest = ?", (digest,)).fetchone()
    found = row and _decoded(row[0])
    return found if found and found.digest == digest else None


def check(connection: Connection, findings: Findings) -> None:
    """8. The documents are those that the receipts name, and each has its digest."""
    if _TABLE not in database.growing_tables(connection):
        return
    query = f"""
        WITH named AS (SELECT digest, list(seq) AS seqs FROM ({_named(connection, "true")}) GROUP BY digest),
        held AS (SELECT digest, min(seq) AS seq, count(*) AS copies FROM {_TABLE} GROUP BY digest)
        SELECT digest, list_min(seqs) AS first, CASE
            WHEN copies IS NULL THEN 'is missing'
            WHEN copies > 1 THEN 'is there more than once'
            WHEN seqs IS NULL THEN 'is named by no receipt'
            WHEN list_contains(seqs, seq) IS NOT true THEN 'has the wrong seq'
        END
        FROM named FULL JOIN held USING (digest) ORDER BY first
    """
    for digest, first, fault in connection.execute(query).fetchall():
        if fault or not read(connection, digest):
            findings.add(Step.SIMULATION_RUNS, f"the model {quoted(digest)} {fault or 'was changed'}", first)
