"""What happens when a person decides on a waiting call, or nobody does in time."""

from collections.abc import Collection

from msgspec.structs import replace

from broker.domain.actors import HOST, Actor
from broker.domain.errors import Failure, Refusal, quoted
from broker.domain.facts import Rule
from broker.domain.inbox import EXTENDABLE_RULE, Item
from broker.domain.operations import Problem
from broker.domain.receipts import Detail
from broker.domain.times import later
from broker.gate.admission import Admission
from broker.gate.call import Call, Calls
from broker.gate.masking import Disclosure
from broker.gate.recorder import Recorder
from broker.gate.registry import Registry
from broker.gate.release import Releases
from broker.gate.running import Running


class Approvals:
    def __init__(
        self,
        calls: Calls,
        registry: Registry,
        recorder: Recorder,
        releases: Releases,
        admission: Admission,
        running: Running,
    ) -> None:
        self._calls = calls
        self._store = calls.store
        self._registry = registry
        self._recorder = recorder
        self._releases = releases
        self._admission = admission
        self._conclude = running.conclude

    def waiting(self, actor: Actor, client_id: str, operation_id: str) -> tuple[Call, Item]:
        """The item that `actor` is about to settle."""
        call = self._calls.on(self._store.operations.of_client(client_id, operation_id))
        if (item := self._store.inbox.get(call.row.key)) is None:
            message = f"the operation waits for nobody: it is `{call.row.status}`"
            raise Failure("not_waiting", message, "`broker inbox` lists what waits")
        if not item.is_visible_to(actor):
            raise Failure("not_yours", f"this {item.kind} waits for someone else")
        if item.kind == "task" and not item.is_assigned_to(actor):
            raise Failure(
                "not_yours", "only an assignee can handle a task", "`broker stop` ends it unhandled"
            )
        if call.now >= item.expires_at:
            raise Failure("not_waiting", f"the {item.kind} lapsed at {item.expires_at}")
        return call, item

    def approve(self, call: Call, item: Item, actor: Actor, reason: str | None, extend: bool) -> None:
        store, row, submission = self._store, call.row, call.submission
        offered = item.decidable_by(actor)
        # A rule whose approver was changed while the call waited is dropped here, and asks the new one below.
        mine = [now for rule in offered if (now := self._as_in_force(rule, actor))]
        voted = [
            replace(r, approved_by=(*r.approved_by, actor.id))
            for r in mine
            if r.quorum and r.takes_vote_of(actor)
        ]
        approved = [rule.id for rule in mine if not rule.quorum]
        if mine and not (voted or approved):
            raise _not_counted(mine[0], actor)
        if extend:
            if EXTENDABLE_RULE not in approved:
                message = f"only `{EXTENDABLE_RULE}` can be approved for the rest of a grant"
                raise Failure("not_extendable", message, "approve this one call without `extend`")
            store.standing.add(item.grant_id, row.tool, submission.definition, row.user)
        needed = {rule.id: max(0, rule.quorum - len(rule.approved_by)) for rule in voted}
        submission.approvals += (*approved, *(name for name, more in needed.items() if not more))
        detail = Detail(event="approved", by=str(actor), reason=reason, extended=extend, still_needed=needed)
        self._recorder.record(row, "approval", rules=(*approved, *needed), detail=detail)
        store.operations.save(row)
        latest = {rule.id: rule for rule in [*(r for r in item.rules if r not in offered), *mine, *voted]}
        if waiting := tuple(rule for name, rule in latest.items() if name not in submission.approvals):
            store.inbox.save(replace(item, rules=waiting))
            if len(waiting) < len(item.rules):  # For those who decide only the other rules, it has ended.
                store.settled.add(item, "approved", actor, call.now)
            return
        store.inbox.close(row.key, "approved", actor)
        store.holds.lift(item.grant_id, submission.call_digest)
        try:
            with store.database:
                self._admission.admit_approved(call, item)
        except Refusal as refusal:
            if refusal.code in ("unavailable", "rate_limited"):
                raise  # The approval is undone too, and the call goes on waiting.
            hint = refusal.hint or "send the call anew"
            error = Problem(code="tool_changed", message=refusal.message, hint=hint)
            call.row = store.operations[row.key]  # As it was before the admission that was rolled back.
            self._refuse(call, error, Detail(event="voided"))

    def _as_in_force(self, rule: Rule, actor: Actor) -> Rule | None:
        """With the quorum that it has now. None if it has a new approver, for whom `actor` cannot stand."""
        if (current := self._registry.policy.rule(rule.id)) is None:
            return rule
        if current.approver == rule.approver or (actor.is_owner and not current.quorum):
            return replace(rule, quorum=current.quorum)
        return None

    def drop_votes(self, name: str, groups: Collection[str]) -> None:
        """A quorum is of present members, so a person's votes end for every group but `groups`."""
        for item in self._store.inbox.all():
            rules = tuple(
                rule
                if rule.approver in groups
                else replace(rule, approved_by=tuple(n for n in rule.approved_by if n != name))
                for rule in item.rules
            )
            if rules != item.rules:
                self._store.inbox.save(replace(item, rules=rules))

    def deny(self, call: Call, item: Item, actor: Actor, reason: str | None) -> bool:
        """Says whether the reason was withheld from the agent."""
        store, row = self._store, call.row
        store.inbox.close(row.key, "denied", actor)
        remembered_until = later(call.now, call.bounds.denial_memory_s)
        store.holds.place(item.grant_id, call.submission.call_digest, row.operation_id, remembered_until)
        message = f"{_named(actor)} denied this call"
        if reason:
            release = self._releases.decide(call, Disclosure(error=Problem(code="denied", message=reason)))
            told, row.has_reason = release.told.error, not release.withheld
            call.detail.event = "reason_released" if told else "reason_withheld"
            self._recorder.record(
                row, "system", charges=release.charges or None, detail=call.detail, **release.receipt
            )
            message += f": {told.message}" if told else "; the reason is withheld under this grant"
        error = Problem(
            code="denied",
            rules=tuple(rule.id for rule in item.decidable_by(actor)),
            message=message,
            hint=f"do not retry, and tell your user; the same call gets this answer until {remembered_until}",
        )
        self._refuse(call, error, Detail(event="denied", by=str(actor), reason=reason))
        return bool(reason) and not row.has_reason

    def decline(self, call: Call, item: Item, actor: Actor, reason: str | None) -> bool:
        """Ends a question or a task with no answer. Says whether the reason was withheld from the agent."""
        self._store.inbox.close(call.row.key, "denied", actor)
        self._recorder.record(
            call.row, "approval", detail=Detail(event="denied", by=str(actor), reason=reason)
        )
        message = f"{_named(actor)} declined this {item.kind}" + (f": {reason}" if reason else "")
        self._conclude(call, Failure("declined", message, "do not ask again; tell your user"))
        return bool(reason) and not call.row.has_reason

    def lapse(self, item: Item) -> None:
        store = self._store
        call = self._calls.on(store.operations[item.client_id, item.operation_id])
        store.inbox.close(call.row.key, "lapsed", HOST)
        message = f"nobody settled this {item.kind} by {item.expires_at}"
        if item.kind != "approval":
            self._conclude(call, Failure("unanswered", message, "tell your user"))
            return
        store.holds.lift(item.grant_id, call.submission.call_digest)
        rules = tuple(rule.id for rule in item.rules)
        error = Problem(code="approval_expired", rules=rules, message=message, hint="tell your user")
        self._refuse(call, error, Detail(event="lapsed"))

    def _refuse(self, call: Call, error: Problem, detail: Detail) -> None:
        call.row.error = error
        call.row.become("denied", call.now)
        self._recorder.record(call.row, "approval", rules=error.rules, error=error, detail=detail)
        self._store.operations.save(call.row)


def _not_counted(rule: Rule, actor: Actor) -> Failure:
    needs = f"`{rule.id}` needs {rule.quorum} different members of {quoted(rule.approver)}"
    if actor.is_owner:
        return Failure("not_counted", f"{needs}, and the owner does not count", "the owner can still deny it")
    return Failure("already_approved", f"you have already approved this call: {needs}", "ask another member")


def _named(actor: Actor) -> str:
    return "the owner" if actor.is_owner else quoted(actor.id)
