"""The workspace's folder of rules as it is in force, as it was before, and as it is proposed."""

from typing import Literal

from msgspec import json

from broker.domain.proposals import Proposal
from broker.state.database import Database
from broker.state.journal import Settings

Files = dict[str, str]
Which = Literal["in_force", "previous"]
_UNWRITTEN = "rules_unwritten"


class RuleSets:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def get(self, which: Which) -> Files | None:
        text = self._settings.get(f"rules_{which}")
        return None if text is None else json.decode(text, type=Files)

    def put_in_force(self, files: Files) -> None:
        if (before := self.get("in_force")) != files:
            self._settings.set("rules_in_force", json.encode(files).decode())
            if before is not None:
                self._settings.set("rules_previous", json.encode(before).decode())

    @property
    def unwritten(self) -> bool:
        """The set in force came from afar, and the folder may not hold all of it yet."""
        return bool(self._settings.get(_UNWRITTEN))

    @unwritten.setter
    def unwritten(self, value: bool) -> None:
        self._settings.set(_UNWRITTEN, "yes" if value else "")


class Proposals:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute

    def add(self, proposal: Proposal, files: Files) -> None:
        values = (proposal.proposal_id, json.encode(proposal), json.encode(files))
        self._execute("INSERT INTO proposals (proposal_id, data, files) VALUES (?, ?, ?)", values)

    def update(self, proposal: Proposal) -> None:
        values = (json.encode(proposal), proposal.proposal_id)
        self._execute("UPDATE proposals SET data = ? WHERE proposal_id = ?", values)

    def remove(self, proposal_id: str) -> None:
        self._execute("DELETE FROM proposals WHERE proposal_id = ?", (proposal_id,))

    def get(self, proposal_id: str) -> Proposal | None:
        row = self._execute("SELECT data FROM proposals WHERE proposal_id = ?", (proposal_id,)).fetchone()
        return json.decode(row[0], type=Proposal) if row else None

    def files(self, proposal_id: str) -> Files:
        row = self._execute("SELECT files FROM proposals WHERE proposal_id = ?", (proposal_id,)).fetchone()
        return json.decode(row[0], type=Files)

    def all(self) -> list[Proposal]:
        """The oldest first."""
        found = (json.decode(data, type=Proposal) for (data,) in self._execute("SELECT data FROM proposals"))
        return sorted(found, key=lambda proposal: proposal.created_at)

    def count(self) -> int:
        return int(self._execute("SELECT count(*) FROM proposals").fetchone()[0])
