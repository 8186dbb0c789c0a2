"""What happens when a person decides on a waiting call, or nobody does in time."""

from msgspec import json
from msgspec.structs import replace

from broker.domain.errors import Failure, Refusal, quoted
from broker.domain.facts import Rule
from broker.domain.grants import Person, Usage
from broker.domain.inbox import EXTENDABLE_RULE, Item
from broker.domain.operations import Problem
from broker.domain.receipts import Detail
from broker.gate.admission import Admission
from broker.gate.call import Call
from broker.gate.core import Core
from broker.gate.release import judgement, release_facts, settle
from broker.state.operations import OperationRow, Submission


class Approvals:
    def __init__(self, core: Core, admission: Admission) -> None:
        self._core = core
        self._admission = admission

    def waiting(self, person: Person | None, client_id: str, operation_id: str) -> tuple[Call, Item]:
        """The item that `person` is about to settle. None is the owner."""
        core = self._core
        row = core.operation(client_id, operation_id)
        item, now = core.store.items.get(row.key), core.clock.now()
        if item is None:
            message = f"the operation waits for nobody: it is `{row.status}`"
            raise Failure("not_waiting", message, "`broker inbox` lists what waits")
        if not item.is_for(person):
            raise Failure("not_yours", f"this {item.kind} waits for someone else")
        if item.kind == "task" and not item.is_assigned(person):
            raise Failure(
                "not_yours", "only an assignee can handle a task", "`broker stop` ends it unhandled"
            )
        if now >= item.expires_at:
            raise Failure("not_waiting", f"the {item.kind} lapsed at {item.expires_at}")
        return Call(core, row, now), item

    def approve(
        self, call: Call, item: Item, person: Person | None, by: str, reason: str | None, extend: bool
    ) -> None:
        core, row, submission = self._core, call.row, _submission(call.row)
        decided = item.rules_for(person)
        approved = tuple(rule.id for rule in decided if person is None or not self._reassigned(rule))
        if extend:
            if EXTENDABLE_RULE not in approved:
                message = f"only `{EXTENDABLE_RULE}` can be approved for the rest of a grant"
                raise Failure("not_extendable", message, "approve this one call without `extend`")
            core.store.standing.add(item.grant_id, row.tool, submission.definition, row.user)
        submission.approvals += approved
        detail = Detail(event="approved", by=by, reason=reason, extended=extend)
        core.record(row, "approval", call.now, rules=approved, detail=detail)
        if others := tuple(rule for rule in item.rules if rule not in decided):
            core.inbox.update(replace(item, rules=others))
            core.save(row)
            return
        core.inbox.close(row.key, "approved", by)
        core.store.holds.lift(item.grant_id, submission.call_digest)
        self._decide_again(call, item, submission)

    def _reassigned(self, rule: Rule) -> bool:
        """Whether the rule has had its approver changed while the call waited. It then asks the new one."""
        current = self._core.policy.rule(rule.id)
        return current is not None and current.approver != rule.approver

    def _decide_again(self, call: Call, item: Item, submission: Submission) -> None:
        """An approval is of the very call that the person saw."""
        tool = self._core.tools.get(item.tool)
        try:
            if tool is None or tool.definition != submission.definition:
                raise Refusal("tool_changed", "the tool's definition changed while the call waited")
            parsed = tool.parse(submission.arguments)
            if json.encode(parsed.input, order="sorted") != json.encode(item.arguments, order="sorted"):
                raise Refusal("tool_changed", "a path that the call names now leads elsewhere")
            with self._core.database:
                self._admission.decide(call, tool, parsed)
        except Refusal as refusal:
            if refusal.code in ("unavailable", "rate_limited"):
                raise
            call.row.status = "pending_approval"  # Whatever `decide` made of it was rolled back.
            error = Problem(
                code="tool_changed", message=refusal.message, hint=refusal.hint or "send the call anew"
            )
            self._refuse(call, error, Detail(event="voided"))

    def deny(self, call: Call, item: Item, person: Person | None, by: str, reason: str | None) -> bool:
        """Says whether the reason was withheld from the agent."""
        core, row = self._core, call.row
        core.inbox.close(row.key, "denied", by)
        remembered_until = core.clock.after(core.bounds.denial_memory_s)
        core.store.holds.place(
            item.grant_id, _submission(row).call_digest, row.operation_id, remembered_until
        )
        message = f"{_named(person)} denied this call"
        if reason:
            row.has_reason = self._release_reason(call, reason)
            message += f": {reason}" if row.has_reason else "; the reason is withheld under this grant"
        error = Problem(
            code="denied",
            rules=tuple(rule.id for rule in item.rules_for(person)),
            message=message,
            hint=f"do not retry, and tell your user; the same call gets this answer until {remembered_until}",
        )
        self._refuse(call, error, Detail(event="denied", by=by, reason=reason))
        return bool(reason) and not row.has_reason

    def _release_reason(self, call: Call, reason: str) -> bool:
        """What a person types to an agent is disclosure, so Cedar decides on its bytes like a result's."""
        core, cost = self._core, Usage(transmission_bytes=len(reason.encode()))
        facts = release_facts(call, cost)
        verdict = core.policy.decide(facts)
        allowed = verdict.decision == "allow"
        core.record(
            call.row,
            "system",
            call.now,
            charges={grant.grant_id: cost for grant in call.chain} if allowed else None,
            transmitted_bytes=cost.transmission_bytes if allowed else 0,
            detail=Detail(event="reason_released" if allowed else "reason_withheld"),
            **judgement(core, facts, verdict),
        )
        return allowed

    def decline(self, call: Call, item: Item, person: Person | None, by: str, reason: str | None) -> bool:
        """Ends a question or a task with no answer. Says whether the reason was withheld from the agent."""
        self._core.inbox.close(call.row.key, "denied", by)
        self._core.record(call.row, "approval", call.now, detail=Detail(event="denied", by=by, reason=reason))
        message = f"{_named(person)} declined this {item.kind}" + (f": {reason}" if reason else "")
        settle(call, Failure("declined", message, "do not ask again; tell your user"))
        return bool(reason and call.row.error and call.row.error.code == "withheld")

    def lapse(self, item: Item) -> None:
        core = self._core
        row = core.store.operations[item.client_id, item.operation_id]
        call = Call(core, row, core.clock.now())
        core.inbox.close(row.key, "lapsed")
        message = f"nobody settled this {item.kind} by {item.expires_at}"
        if item.kind != "approval":
            settle(call, Failure("unanswered", message, "tell your user"))
            return
        core.store.holds.lift(item.grant_id, _submission(row).call_digest)
        rules = tuple(rule.id for rule in item.rules)
        error = Problem(code="approval_expired", rules=rules, message=message, hint="tell your user")
        self._refuse(call, error, Detail(event="lapsed"))

    def _refuse(self, call: Call, error: Problem, detail: Detail) -> None:
        call.row.error = error
        call.row.become("denied", call.now)
        self._core.record(call.row, "approval", call.now, rules=error.rules, error=error, detail=detail)
        self._core.save(call.row)


def _named(person: Person | None) -> str:
    return quoted(person.name) if person else "the owner"


def _submission(row: OperationRow) -> Submission:
    assert row.submission is not None
    return row.submission
