"""Following the record from afar: every receipt once and in order, whatever happens to the host."""

import time
from collections.abc import Callable, Iterator

import msgspec

from broker.client import Person
from broker.domain.errors import BrokerError, OutcomeUnknown, Refusal

_POLL_S = 30
_RETRY_S = 0.5
_GATHER_S = 0.05


class _Stamp(msgspec.Struct):
    """What tells a receipt from another at its place, whether it was erased or not."""

    recorded_at: str
    operation_id: str | None = None


def follow(
    person: Person, after: int, *, forever: bool, on_outage: Callable[[BrokerError], None]
) -> Iterator[tuple[str, list[bytes]]]:
    """Pages of lines, each with the name of the record. Unless `forever`, it ends once it has caught up."""
    last: _Stamp | None = None
    end, in_outage = None, False
    while end is None or after + 1 < end:
        # After an outage the last receipt is read again, since the host may be back from a backup.
        again = last if in_outage else None
        try:
            page = person.record(
                after - bool(again), wait_seconds=_POLL_S if forever and not in_outage else 0
            )
        except (Refusal, OutcomeUnknown) as error:
            if not forever or error.code not in ("unavailable", "lost_reply"):
                raise
            if not in_outage:
                on_outage(error)
            in_outage = True
            time.sleep(_RETRY_S)
            continue
        in_outage = False
        lines = [bytes(line) for line in page.receipts]
        if page.size <= after:
            raise _parted(f"the host's record has {page.size:,} receipts, and so no receipt {after}")
        if again and _stamp(lines.pop(0)) != again:
            raise _parted(f"the host's receipt {after} is no longer the one that was printed")
        if lines:
            after, last = after + len(lines), _stamp(lines[-1])
            yield page.key.partition("+")[0], lines
        if not forever:
            end = end or page.size
        elif after + 1 >= page.size:
            time.sleep(_GATHER_S)  # A busy host is not asked once for each receipt.


def _stamp(line: bytes) -> _Stamp:
    return msgspec.json.decode(line, type=_Stamp)


def _parted(message: str) -> BrokerError:
    hint = "check --after and --url; if they are right, the record was cut short or restored from a backup"
    return BrokerError("history_rewritten", message, hint)
