"""Grants, what they have spent, and the labels that their holders have seen."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec import json
from msgspec.structs import replace

from broker.domain.errors import Refusal, quoted
from broker.domain.facts import ChainedGrant, GrantFacts, grant_facts
from broker.domain.grants import MAX_COUNT, NOTHING, Grant, Limits, Usage, remaining
from broker.state.database import Database
from broker.state.memo import Memo
from broker.state.parties import Clients
from broker.state.signals import DEADLINES

_CACHED_GRANTS = 12_000


@lru_cache(maxsize=256)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """One copy for all cached grants: most name the same tools, and there can be hundreds."""
    return names


class Grants:
    def __init__(self, database: Database, clients: Clients) -> None:
        self._database = database
        self._execute = database.execute
        self._clients = clients
        self._grants = Memo(database, self._load, _CACHED_GRANTS)
        self._facts = Memo(database, self._load_facts, _CACHED_GRANTS)
        self._usage = Memo(database, self._load_usage, _CACHED_GRANTS)

    def add(self, grant: Grant) -> None:
        self._execute(
            "INSERT INTO grants (grant_id, client_id, parent_id, on_behalf_of, expires_at, revoked, data)"
            " VALUES (?, ?, ?, ?, ?, FALSE, ?)",
            (
                grant.grant_id,
                grant.client_id,
                grant.parent_id,
                grant.on_behalf_of,
                grant.expires_at,
                json.encode(grant),
            ),
        )
        self._database.notify(DEADLINES)

    def of_client(self, client_id: str, grant_id: str) -> Grant:
        """Another client's grant looks the same as one that does not exist."""
        grant = self._grants[grant_id]
        if grant is None or grant.client_id != client_id:
            raise Refusal(
                "unknown_grant",
                f"this client has no grant {quoted(grant_id)}",
                "use the `grant_id` that was delegated to this credential's client",
            )
        return grant

    def get(self, grant_id: str) -> Grant | None:
        return self._grants[grant_id]

    def _load(self, grant_id: str) -> Grant | None:
        for grant in self._select("grant_id = ?", grant_id):
            return replace(grant, capabilities=_shared(grant.capabilities), tasks=_shared(grant.tasks))
        return None

    def chain(self, grant_id: str | None) -> list[Grant]:
        """The grant, then its ancestors."""
        chain = []
        while grant_id is not None:
            if (grant := self.get(grant_id)) is None:
                raise KeyError(grant_id)
            chain.append(grant)
            grant_id = grant.parent_id
        return chain

    def links(self, chain: list[Grant]) -> tuple[ChainedGrant, ...]:
        return tuple(
            [ChainedGrant(self._facts[grant.grant_id], self._usage[grant.grant_id]) for grant in chain]
        )

    def _load_facts(self, grant_id: str) -> GrantFacts:
        grant = self.chain(grant_id)[0]
        return grant_facts(grant, self._clients[grant.client_id])

    def used(self, grant_id: str) -> Usage:
        return self._usage[grant_id]

    def _load_usage(self, grant_id: str) -> Usage:
        row = self._execute("SELECT data FROM usage WHERE grant_id = ?", (grant_id,)).fetchone()
        return json.decode(row[0], type=Usage) if row else NOTHING

    def remaining(self, grant_id: str) -> Limits:
        return remaining([(grant.limits, self._usage[grant.grant_id]) for grant in self.chain(grant_id)])

    def charge(self, charges: dict[str, Usage]) -> None:
        for grant_id, charge in charges.items():
            used = self._usage[grant_id] = self._usage[grant_id] + charge
            self._database.defer(
                "INSERT INTO usage (grant_id, data) VALUES (?, ?)"
                " ON CONFLICT (grant_id) DO UPDATE SET data = excluded.data",
                grant_id,
                (grant_id, json.encode(used)),
            )

    def revoke_tree(self, grant_id: str) -> list[str]:
        """Returns the grants that this ended."""
        ended = []
        pending = self._select("grant_id = ?", grant_id)
        while pending:
            grant = pending.pop()
            if not grant.revoked:
                self._execute(
                    "UPDATE grants SET revoked = TRUE, data = ? WHERE grant_id = ?",
                    (json.encode(replace(grant, revoked=True)), grant.grant_id),
                )
                self._grants.pop(grant.grant_id, None)
                self._facts.pop(grant.grant_id, None)
                ended.append(grant.grant_id)
                pending += self._select("parent_id = ?", grant.grant_id)
        return ended

    def live(self, client_id: str, now: str) -> list[Grant]:
        return [self.chain(grant_id)[0] for grant_id in self.live_ids(client_id, now)]

    def live_ids(
        self, client_id: str, now: str, limit: int = MAX_COUNT, after: str | None = None
    ) -> list[str]:
        """In the order in which they end, starting past the grant `after`."""
        last = self.of_client(client_id, after) if after else None
        start = (last.expires_at, last.grant_id) if last and last.expires_at > now else (now, "~")
        query = (
            "SELECT grant_id FROM grants WHERE client_id = ? AND (expires_at, grant_id) > (?, ?)"
            " AND NOT revoked ORDER BY expires_at, grant_id LIMIT ?"
        )
        return [grant_id for (grant_id,) in self._execute(query, (client_id, *start, limit))]

    def unrevoked(self, client_id: str | None = None, person: str | None = None) -> list[Grant]:
        """Expired ones too, since those can be renewed."""
        return self._select(
            "NOT revoked AND client_id = coalesce(?, client_id) AND (on_behalf_of = ? OR ?)",
            client_id,
            person,
            person is None,
        )

    def recent(self, now: str, limit: int) -> list[Grant]:
        """Live grants first, and the newest first."""
        order = "(NOT revoked AND expires_at > ?) DESC, position DESC"
        return self._select(f"TRUE ORDER BY {order} LIMIT ?", now, limit)

    def newest_ids(self, now: str, *, live: bool, limit: int = MAX_COUNT) -> list[str]:
        test = "NOT revoked AND expires_at > ?" if live else "revoked OR expires_at <= ?"
        query = f"SELECT grant_id FROM grants WHERE {test} ORDER BY position DESC LIMIT ?"
        return [grant_id for (grant_id,) in self._execute(query, (now, limit))]

    def count(self) -> int:
        return int(self._execute("SELECT count(*) FROM grants").fetchone()[0])

    def next_expiry(self, now: str) -> str | None:
        query = "SELECT min(expires_at) FROM grants WHERE NOT revoked AND expires_at > ?"
        expiry: str | None = self._execute(query, (now,)).fetchone()[0]
        return expiry

    def _select(self, condition: str, *parameters: object) -> list[Grant]:
        rows = self._execute(f"SELECT data FROM grants WHERE {condition}", parameters)
        return [json.decode(data, type=Grant) for (data,) in rows]


class Seen:
    """Labels stick to the tree of grants and to every client of the chain, which may be told what it read."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._labels = Memo(database, self._load, _CACHED_GRANTS)

    def of(self, chain: list[Grant]) -> tuple[str, ...]:
        labels: tuple[str, ...] = ()
        for subject in _subjects(chain):
            labels += self._labels[subject]
        return labels and tuple(sorted(set(labels)))

    def of_client(self, client_id: str) -> tuple[str, ...]:
        return tuple(sorted(self._labels[client_id]))

    def _load(self, subject: str) -> tuple[str, ...]:
        return tuple(
            label for (label,) in self._execute("SELECT label FROM seen WHERE subject = ?", (subject,))
        )

    def add(self, chain: list[Grant], labels: Iterable[str]) -> None:
        for label in labels:
            for subject in _subjects(chain):
                if label not in self._labels[subject]:
                    self._execute("INSERT INTO seen (subject, label) VALUES (?, ?)", (subject, label))
                    del self._labels[subject]

    def clear(self, client_id: str) -> None:
        self._execute(
            "DELETE FROM seen WHERE subject = ?"
            " OR subject IN (SELECT grant_id FROM grants WHERE client_id = ?)",
            (client_id, client_id),
        )
        self._labels.clear()


def _subjects(chain: list[Grant]) -> list[str]:
    return [chain[-1].grant_id] + [grant.client_id for grant in chain]
