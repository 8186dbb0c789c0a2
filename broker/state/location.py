"""Where a state is kept: in a file, or on a server."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType

from broker.domain.errors import SetupError, quoted
from broker.state import sqlite


@dataclass(frozen=True)
class Server:
    """A schema in PostgreSQL, as one of its hosts reaches it."""

    url: str = field(repr=False)
    schema: str
    takeover_s: int
    host: str
    root: Path

    def __str__(self) -> str:
        return f"the schema {quoted(self.schema)} in PostgreSQL"


Location = Path | Server


def driver(state: Location) -> ModuleType:
    """sqlite.py or postgres.py, which offer the same names."""
    if isinstance(state, Path):
        return sqlite
    try:
        return import_module("broker.state.postgres")
    except ImportError as error:
        message = f"`[state]` needs psycopg: {error}"
        raise SetupError("missing_extra", message, "install broker with the extra `postgres`") from None
