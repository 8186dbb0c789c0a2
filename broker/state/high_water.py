"""How many receipts have ever been committed, noted outside the state so that an older copy of it shows.

The archive shows that too, but it lags by seconds, and cannot be read while an auditor holds it. The mark is
written after each commit, before anything follows from that commit, and is not synced. So it is never ahead
of the state, and only a power cut leaves it behind.
"""

import logging
import os
import re
from pathlib import Path

from broker.domain.errors import SetupError

log = logging.getLogger(__name__)

# The number stands twice, so that a torn write cannot read as a higher one. Release 0.1.0 wrote it once.
_MARK = re.compile(rb"(\d{1,20})(?: \1)?\n")


class HighWater:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._failing = False

    def read(self) -> int:
        """Zero for a mark that is missing or torn, which must not lock the owner out."""
        mark = _MARK.fullmatch(self._path.read_bytes()) if self._path.exists() else None
        return int(mark[1]) if mark else 0

    def write(self, size: int) -> None:
        """The commit stands whatever happens here, so a failure is only logged."""
        mark = b"%020d %020d\n" % (size, size)
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600)
                os.pwrite(self._descriptor, mark, 0)
                os.ftruncate(self._descriptor, len(mark))
            else:
                os.pwrite(self._descriptor, mark, 0)
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.error("%s cannot be written, so an older state could pass: %s", self._path.name, error)
            self._failing = True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def check_not_rewound(known: int, recorded: int, *, on_server: bool = False) -> None:
    if known < recorded:
        state, name = ("the database", "database") if on_server else ("state.sqlite", "state.sqlite")
        raise SetupError(
            "state_older_than_archive",
            f"{state} is older than the record: it knows {known:,} receipts, and {recorded:,} were "
            "written, so budgets and used UUIDs would be rewound",
            f"put the latest {name} back, or go on from a whole backup with `broker restore`",
        )
