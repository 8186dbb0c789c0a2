"""Activity: the receipts, and one operation's timeline with the reasons for its decisions."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import get_args
from urllib.parse import urlencode

import msgspec
from litestar import Response

from broker.audit.browsing import Filter, Line
from broker.audit.queries import csv_lines
from broker.audit.verify import LastVerification, last_verification
from broker.domain.browsing import result_of
from broker.domain.errors import BrokerError, Refusal, invalid, quoted
from broker.domain.facts import Decision
from broker.domain.operations import Status
from broker.domain.receipts import Kind
from broker.domain.times import from_datetime, to_text
from broker.review.explain import explain
from broker.web.visit import Reply, Visit, page

_ON_A_PAGE = 50
_TIMELINE_RECEIPTS = 100
_MOST_EXPORTED, _EXPORTED_AT_ONCE = 100_000, 5000
_VERIFYING_REFRESH_S = 1
_COLUMNS = (
    *("seq", "recorded_at", "kind", "result", "client_id", "grant_id", "operation_id", "actor", "tool"),
    *("decision", "status", "event", "error_code"),
)


def _entered(visit: Visit) -> dict[str, str]:
    """The filters as they were typed. `day` is short for From and To."""
    day = visit.query.get("day", "").strip()
    typed = {name: visit.query.get(name, "").strip() for name in Filter.__struct_fields__}
    if day := day and _instant(day, is_end=False)[:10]:
        typed |= {"since": f"{day}T00:00", "until": f"{day}T23:59"}
    return {name: text.lower() if name.endswith("_id") else text for name, text in typed.items() if text}


def _instant(text: str, *, is_end: bool) -> str:
    """To includes the whole of the day, the minute or the second that it names."""
    try:
        moment = datetime.fromisoformat(text)
        unit = "seconds" if moment.second or text.count(":") > 1 else "minutes" if len(text) > 10 else "days"
        moment = moment.replace(tzinfo=moment.tzinfo or UTC) + timedelta(**{unit: int(is_end)})
        return to_text(from_datetime(moment))
    except (ValueError, OverflowError):
        raise invalid(f"{quoted(text)} is not a day or a time", "write it as 2030-01-31 14:00") from None


def _filter(entered: dict[str, str]) -> Filter:
    ends = {
        name: _instant(entered[name], is_end=name == "until") for name in entered.keys() & {"since", "until"}
    }
    return Filter(**entered | ends)


def _place(visit: Visit) -> str:
    """The query that leads back to this page of the list."""
    before = visit.number("before")
    return urlencode(_entered(visit) | ({} if before is None else {"before": str(before)}))


async def _verification(visit: Visit) -> LastVerification | None:
    return await visit.bench.off_loop(partial(last_verification, visit.host.workspace))


@page("/activity", "read_record")
async def activity(visit: Visit) -> Reply:
    if "live" in visit.query:
        await visit.host.watching.pause(_VERIFYING_REFRESH_S)
    entered, before, verifier = _entered(visit), visit.number("before"), visit.bench.verifier
    wanted, verifying = _filter(entered), verifier.is_running
    found = await visit.bench.record.lines(wanted, before, _ON_A_PAGE + 1, counted=True)
    lines = found.lines[:_ON_A_PAGE]
    return await visit.show(
        "activity.html",
        entered=entered,
        place=_place(visit),
        lines=lines,
        found=found,
        is_backwards="" < wanted.until <= wanted.since,
        before=before,
        older=lines[-1].seq if len(found.lines) > _ON_A_PAGE else None,
        size=visit.host.recorder.committed,
        verifying=verifying,
        unverifiable=verifier.problem,
        verification=await _verification(visit),
        names=visit.views.client_labels(),
        options={"kind": get_args(Kind), "decision": get_args(Decision), "status": get_args(Status)},
        tools=[*visit.host.registry.tools, *visit.host.actions.known],
        rules=[rule.id for rule in visit.host.registry.policy.rules],
    )


@page("/activity/verify", "read_record", "POST")
async def verify(visit: Visit) -> Reply:
    visit.bench.verifier.start()
    return visit.go(f"/activity?{_place(visit)}")


def _as_csv(lines: list[Line], names: dict[str, str]) -> bytes:
    rows = [
        (
            *(getattr(line, column) for column in _COLUMNS),
            *(
                names.get(line.client_id or ""),
                " ".join(line.rules),
                " ".join(line.shadow),
                bool(line.erased),
            ),
        )
        for line in lines
    ]
    return csv_lines([tuple("" if cell is None else cell for cell in row) for row in rows]).encode()


@page("/activity.csv", "read_record")
async def export(visit: Visit) -> Reply:
    record, wanted, names = visit.bench.record, _filter(_entered(visit)), visit.views.client_labels()
    # Without the mark, spreadsheets do not read it as UTF-8.
    parts = [csv_lines([(*_COLUMNS, "client_name", "rules", "shadow", "erased")]).encode("utf-8-sig")]
    found = await record.lines(wanted, None, _EXPORTED_AT_ONCE, counted=True)
    if found.count > _MOST_EXPORTED:
        message = f"{found.count:,} receipts match, and this export takes {_MOST_EXPORTED:,}"
        raise Refusal("too_large", message, "narrow the filters, or use `broker audit sql --format csv`")
    while found.lines and not found.problem:
        parts.append(await visit.bench.off_loop(partial(_as_csv, found.lines, names)))
        found = await record.lines(wanted, found.lines[-1].seq, _EXPORTED_AT_ONCE)
    if found.problem:
        raise found.problem
    headers = {"content-disposition": 'attachment; filename="receipts.csv"'}
    return Response(b"".join(parts), media_type="text/csv", headers=headers)


@page("/activity/{seq:str}", "read_record")
async def operation(visit: Visit) -> Reply:
    bench, seq, verification = visit.bench, visit.number("seq") or 0, await _verification(visit)
    try:
        receipts, documents = await bench.record.timeline(seq, _TIMELINE_RECEIPTS)
        explanations = await bench.off_loop(
            lambda: {
                receipt.seq: explain(
                    bench.policy_of(documents[receipt.policy_digest]), receipt.facts, receipt.detail
                )
                for receipt in receipts
                if receipt.facts and receipt.policy_digest
            }
        )
    except BrokerError as error:
        if verification and (faults := verification.faults_of(seq)):
            error.hint = f"it failed verification: {faults[0]}"
        raise
    withheld = any(receipt.kind == "outcome" and result_of(receipt) == "withheld" for receipt in receipts)
    return await visit.show(
        "operation.html",
        receipts=receipts,
        status="withheld" if withheld else receipts[-1].status,
        result_of=result_of,
        bodies={receipt.seq: msgspec.to_builtins(receipt) for receipt in receipts},
        explanations=explanations,
        verification=verification,
        place=_place(visit),
        names=visit.views.client_labels(),
    )
