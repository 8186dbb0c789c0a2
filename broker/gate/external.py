"""Step 5 for a tool that its caller runs: the go-ahead, and the report or the deadline that ends it.

Nothing runs here, so such an operation outlives a restart of the host.
"""

from collections import defaultdict
from functools import partial
from typing import Any

from msgspec.structs import replace

from broker.domain.errors import Cancelled, Failure, Notice, OutcomeUnknown, Refusal, outcome_unknown
from broker.domain.operations import GoAhead, Operation
from broker.domain.requests import ReportRequest
from broker.domain.times import later
from broker.gate.call import Call, Calls
from broker.gate.release import Releases
from broker.gate.replies import describe
from broker.gate.tool import WithResult
from broker.state.operations import Key, OperationRow
from broker.state.signals import DEADLINES

_SOON_S = 60
"""Housekeeping looks this often in any case, and need not be woken for a later deadline."""


class _Failed(WithResult, Failure, Notice):
    pass


class _Unsure(WithResult, OutcomeUnknown, Notice):
    pass


class External:
    def __init__(self, calls: Calls, releases: Releases) -> None:
        self._calls = calls
        self._store = calls.store
        self._releases = releases
        self._deadlines: defaultdict[str, dict[str, str]] = defaultdict(dict)
        """By client and operation."""

    def __len__(self) -> int:
        return sum(map(len, self._deadlines.values()))

    def __contains__(self, key: Key) -> bool:
        return key[1] in self._deadlines.get(key[0], ())

    def count(self, client_id: str) -> int:
        return len(self._deadlines.get(client_id, ()))

    def admit(self, call: Call, decided: dict[str, Any], within_s: float) -> None:
        """`decided` are the arguments as Cedar saw them."""
        row, submission = call.row, call.submission
        sent, submission.arguments = submission.arguments, {}
        changed = {name: value for name, value in decided.items() if name not in sent or value != sent[name]}
        submission.go_ahead = GoAhead(later(call.now, within_s), changed)
        if submission.call_digest:
            # Its caller may have given up waiting. The same call, sent anew, then finds the approval.
            self._store.holds.place(call.grant.grant_id, submission.call_digest, row.operation_id)
        else:
            submission.taken_by = row.operation_id
        self.expect(row)
        if within_s < _SOON_S:
            self._store.database.notify(DEADLINES)

    def expect(self, row: OperationRow) -> None:
        assert row.submission is not None
        assert row.submission.go_ahead is not None
        of_client = self._deadlines[row.client_id]
        of_client[row.operation_id] = row.submission.go_ahead.report_by
        self._store.database.on_failure(partial(of_client.pop, row.operation_id, None))

    def is_untaken(self, key: Key) -> bool:
        return key in self and self._calls.on(self._store.operations[key]).submission.taken_by is None

    def hand_over(self, key: Key, request_id: str) -> Operation:
        """Several requests may wait on one approval. The first to ask for it gets the go-ahead."""
        call = self._calls.on(self._store.operations[key])
        if call.submission.taken_by is None:
            if call.has_outlived_grant:  # The effect would begin only now.
                self.give_up(call, "its grant has ended")
                return describe(self._store, call.row)
            self._lift_hold(call)
            call.submission.taken_by = request_id
            self._store.operations.save(call.row)
        go_ahead = call.submission.go_ahead if call.submission.taken_by == request_id else None
        return replace(describe(self._store, call.row), go_ahead=go_ahead)

    def report(self, row: OperationRow, request: ReportRequest) -> Operation:
        """The first report stands, and one that comes after the end changes nothing."""
        call = self._calls.on(row)
        if row.finished:
            return self._releases.deliver(call)
        if row.key not in self:
            waits = row.status == "pending_approval"
            message = "it has no go-ahead yet" if waits else "the broker runs this tool itself"
            raise Refusal("request_conflict", f"the operation takes no report: {message}", "inspect it")
        outcome: object = request.result
        if request.outcome == "failed":
            outcome = _Failed("tool_error", "the tool reported an error").carrying(outcome)
        elif request.outcome == "unknown":
            outcome = _Unsure("outcome_unknown", "its caller cannot tell how it ended").carrying(outcome)
        return describe(self._store, row, self._end(call, outcome))

    def give_up(self, call: Call, why: str) -> None:
        """The broker cannot stop what it does not run, so once it is taken the outcome is unknown."""
        unrun = Cancelled(f"it was approved, but nobody took its go-ahead: {why}")
        self._end(call, unrun if call.submission.taken_by is None else outcome_unknown(why))

    def lapse(self, now: str, limit: int) -> int:
        due = [
            (client_id, operation_id)
            for client_id, of_client in self._deadlines.items()
            for operation_id, deadline in of_client.items()
            if deadline <= now
        ][:limit]
        for key in due:
            self.give_up(self._calls.on(self._store.operations[key]), "no report came in time")
        return len(due)

    def next_deadline(self) -> str | None:
        return min((min(each.values()) for each in self._deadlines.values() if each), default=None)

    def _end(self, call: Call, outcome: object) -> bytes | None:
        of_client, operation_id = self._deadlines[call.row.client_id], call.row.operation_id
        self._store.database.on_failure(
            partial(of_client.update, {operation_id: of_client.pop(operation_id)})
        )
        if call.submission.taken_by is None:
            self._lift_hold(call)
        return self._releases.settle(call, outcome, cancelled=isinstance(outcome, Cancelled))

    def _lift_hold(self, call: Call) -> None:
        self._store.holds.lift(call.grant.grant_id, call.submission.call_digest)
