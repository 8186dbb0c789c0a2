"""Every table of the state, over one connection."""

from pathlib import Path

from broker.state.database import Database, connect
from broker.state.grants import Grants, Seen
from broker.state.inbox import Holds, Items, StandingApprovals
from broker.state.journal import Journal, Settings
from broker.state.operations import Operations
from broker.state.parties import Clients, Credentials, People, Presences
from broker.state.records import Records


class Store:
    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.database = database = Database(connect(path, read_only=read_only))
        self.settings = Settings(database)
        self.journal = Journal(database)
        self.credentials = Credentials(database)
        self.clients = Clients(database)
        self.people = People(database)
        self.presence = Presences(database)
        self.grants = Grants(database, self.clients)
        self.seen = Seen(database)
        self.operations = Operations(database)
        self.items = Items(database)
        self.holds = Holds(database)
        self.standing = StandingApprovals(database)
        self.records = Records(database)

    def close(self) -> None:
        self.database.close()
