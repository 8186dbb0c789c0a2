"""The earlier calls of an imagined call, as the receipts that they would have left.

An earlier call is taken to have been admitted unless its `status` says otherwise: a test states the past,
and is about the call that follows it.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal

from msgspec import json
from msgspec.structs import replace
from pydantic import BeforeValidator, Field

from broker.config.models import validate
from broker.domain.errors import Refusal, invalid, quoted
from broker.domain.facts import Facts
from broker.domain.grants import Usage
from broker.domain.receipts import RECEIPT_VERSION, Receipt
from broker.domain.times import later
from broker.policy.tallies import MAX_WINDOW_S, seconds_in
from broker.review.imagined import CallTable, ImaginedCall, Instant

MAX_CALLS = 10_000

_INHERITED = ("tool", "client", "grant", "user", "ancestors", "workspace")
_SPELLINGS = {"at": "now", "outcome": "status", "count": "times", "repeat": "times"}
_NOT_ADMITTED = ("denied", "pending", "pending_approval")


def _span(text: object) -> int:
    if (seconds := seconds_in(text)) is None or seconds > MAX_WINDOW_S:
        raise ValueError('write a span of up to ten years, such as "30s", "5m", "1h 30m" or "7d"')
    return seconds


Span = Annotated[int, BeforeValidator(_span)]


class EarlierCall(CallTable):
    name: str = ""
    ago: Span = 0
    took: Span = 0
    times: Annotated[int, Field(strict=True, ge=1, le=MAX_CALLS)] = 1
    status: Literal[
        "succeeded", "failed", "cancelled", "unknown", "running", "denied", "pending", "pending_approval"
    ] = "succeeded"
    now: Instant


def receipts_of(
    call: ImaginedCall,
    facts: Facts,
    defaults: Mapping[str, Any],
    complete: Callable[[CallTable], Facts],
) -> list[Receipt]:
    """In order of time. `facts` are those of `call`, and `complete` gives an earlier call's."""
    receipts: list[Receipt] = []
    total = 0
    for number, table in enumerate(call.history, 1):
        try:
            earlier = _earlier(table, call, defaults)
            if (total := total + earlier.times) > MAX_CALLS:
                raise invalid(f"a history may have {MAX_CALLS:,} calls", "set the value with `tally.NAME`")
            admitted = complete(_as_call(earlier, call, facts))
        except Refusal as error:
            raise invalid(f"in call {number} of `history`, {error.message}", error.hint) from None
        if earlier.status not in _NOT_ADMITTED:
            for repeat in range(earlier.times):
                receipts += _receipts(earlier, admitted, f"{number}.{repeat}")
    return sorted((each for each in receipts if each.recorded_at <= facts.now), key=lambda r: r.recorded_at)


def _earlier(table: dict[str, Any], call: ImaginedCall, defaults: Mapping[str, Any]) -> EarlierCall:
    """Who calls, and which tool, is as in the file's `defaults`, or else as in the test."""
    given = {_SPELLINGS.get(name, name): value for name, value in table.items()}
    if len(given) < len(table) or {"ago", "now"} <= given.keys():
        raise invalid("one thing is said twice", "give one of `ago` and `now`, and of `status` and `outcome`")
    for name in given.keys() & {"tally", "seen"}:
        raise invalid(f"{quoted(name)} has no effect", "give it in the test itself")
    names = [name for name in _INHERITED if "client" not in given or name not in ("grant", "ancestors")]
    inherited = {name: defaults.get(name, getattr(call, name)) for name in names}
    earlier = validate(EarlierCall, inherited | {"now": call.now} | given)
    if earlier.now > call.now:
        raise invalid("`now` is after the call itself", 'give the test a later `now`, or write `ago = "5m"`')
    return earlier.model_copy(update={"now": earlier.now - timedelta(seconds=earlier.ago)})


def _as_call(earlier: EarlierCall, call: ImaginedCall, facts: Facts) -> CallTable:
    """Clients with different names are different clients, and each has a grant of its own."""
    client, grant = earlier.client, earlier.grant
    tables = list(zip((call, *call.ancestors), facts.chain, strict=True))
    if "id" not in client.model_fields_set:
        namesakes = (table.client.id for table, _ in tables if table.client.name == client.name)
        client = client.model_copy(update={"id": next(namesakes, client.name)})
    own = (link.grant.grant_id for _, link in tables if link.grant.client_id == client.id)
    grant = grant.model_copy(update={"id": grant.id or next(own, f"grant-of-{client.id}")})
    return earlier.model_copy(update={"client": client, "grant": grant, "action": "call", "result": None})


def admission(facts: Facts, operation: str) -> Receipt:
    return Receipt(
        version=RECEIPT_VERSION,
        seq=0,
        recorded_at=facts.now,
        kind="call",
        client_id=facts.chain[0].grant.client_id,
        operation_id=operation,
        decision="allow",
        facts=replace(facts, cost=replace(facts.cost, transmission_bytes=0)),
    )


def _receipts(earlier: EarlierCall, facts: Facts, operation: str) -> Iterator[Receipt]:
    yield (first := admission(facts, operation))
    if (status := earlier.status) in ("succeeded", "failed", "cancelled", "unknown"):
        end, size = later(facts.now, earlier.took), facts.cost.transmission_bytes
        if earlier.result is not None and not size:
            size = len(json.encode(earlier.result))
        release = replace(facts, action="release", now=end, input=None, cost=Usage(transmission_bytes=size))
        yield replace(
            first,
            kind="outcome",
            recorded_at=end,
            decision=None,
            status=status,
            facts=release,
            transmitted_bytes=size,
        )
