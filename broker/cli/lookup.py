"""Finding a grant, a client or an operation by its id, the start of that, or a name."""

from typing import Any

from broker.domain.bounds import SHORTEST_ID
from broker.domain.errors import invalid, nearest, quoted

Row = dict[str, Any]


def _starts(row_id: str, wanted: str) -> bool:
    return len(wanted) >= SHORTEST_ID and row_id.startswith(wanted.lower())


def fitting(rows: list[Row], wanted: str, id_field: str, name_field: str) -> list[Row]:
    return [row for row in rows if _starts(row[id_field], wanted) or row[name_field] == wanted]


def pick(rows: list[Row], wanted: str, id_field: str, name_field: str, what: str) -> Row:
    """The one row with that id, the start of that id, or that name."""
    found = fitting(rows, wanted, id_field, name_field)
    if len(found) > 1:
        ids = ", ".join(row[id_field] for row in found[:5])
        raise invalid(f"{quoted(wanted)} fits {len(found)} {what}s", f"name one by its id: {ids}")
    if not found:
        hint = nearest(wanted, {row[name_field] for row in rows})
        raise invalid(f"no current {what} fits {quoted(wanted)}", hint)
    return found[0]


def pick_grant(grants: list[Row], wanted: str) -> str:
    """A grant's id. A name stands for the client's live grant or, if it has none, for its expired one."""
    have_live = {grant["client_id"] for grant in grants if grant["state"] == "live"}
    candidates = [
        grant
        for grant in grants
        if _starts(grant["grant_id"], wanted)
        or grant["state"] == ("live" if grant["client_id"] in have_live else "expired")
    ]
    named = any(grant["client_name"] == wanted for grant in grants)
    if named and not any(_starts(g["grant_id"], wanted) or g["client_name"] == wanted for g in candidates):
        raise invalid(f"every grant of {quoted(wanted)} is revoked", "`broker connect` gives a new one")
    return str(pick(candidates, wanted, "grant_id", "client_name", "grant")["grant_id"])


def pick_operation(operations: list[Row], wanted: str) -> Row:
    """Agents choose these ids, so even a whole one may fit several."""
    found = [row for row in operations if _starts(row["operation_id"], wanted)]
    if len(found) > 1:
        choices = "; ".join(f"{row['operation_id']} --client {row['client_id']}" for row in found[:5])
        raise invalid(f"{quoted(wanted)} fits {len(found)} operations", f"name one: {choices}")
    if not found:
        hint = "it may have ended; `broker status` lists those that have not"
        raise invalid(f"no unfinished operation fits {quoted(wanted)}", hint)
    return found[0]
