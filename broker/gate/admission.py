"""Steps 1 to 4 of every call: recognise, validate, decide, admit.

Nothing here yields. Between reading what a grant has spent and charging it, no other call can run, and
that is what makes limits exact. The decision, the charge, the request's identity and the receipt are
written in one unit of work, so a crash keeps all of them or none.

Python only gathers facts here. Whether a call may go ahead is Cedar's to say; see policies/.
"""

from hashlib import sha256
from typing import Any

from msgspec import json, to_builtins
from msgspec.structs import replace

from broker.domain.errors import Failure, Refusal, invalid, nearest, quoted
from broker.domain.facts import WORKSPACE, Facts, Verdict
from broker.domain.grants import Grant, User
from broker.domain.inbox import EXTENDABLE_RULE
from broker.domain.operations import Operation
from broker.domain.receipts import Detail
from broker.domain.requests import ExecuteRequest
from broker.domain.tokens import TOKEN
from broker.gate.call import Call
from broker.gate.core import Core, digest
from broker.gate.release import deliver, describe, forbidden, settle
from broker.gate.running import Running, guarded
from broker.gate.throttle import Throttle
from broker.gate.tool import Marker, Parsed, Tool
from broker.gate.users import FrontEnds
from broker.state.database import unavailable
from broker.state.operations import OperationRow, Submission


def fingerprint(*parts: object) -> tuple[str, int]:
    """A request's identity, whatever the order of its keys, and its size."""
    sent = json.encode(parts, order="sorted")
    if b"brk_" in sent and TOKEN.search(sent.decode()):
        raise invalid("the request holds a broker token", "a token goes only in the Authorization header")
    return sha256(sent).hexdigest()[:32], len(sent)


def conflict(request_id: str) -> Refusal:
    return Refusal(
        "request_conflict",
        f"the request UUID {quoted(request_id)} was used for a different request",
        "send the original request to get its operation, or a new UUID for a new request",
    )


def _under_another_grant(request_id: str, row: OperationRow) -> Refusal:
    """Most likely a retry after a renewal, which must not be told to take a new UUID."""
    return Refusal(
        "request_conflict",
        f"the request UUID {quoted(request_id)} was used for this call"
        f" under another grant, {quoted(row.grant_id)}",
        f"inspect the operation {quoted(row.operation_id)}; a new UUID would make the call again",
    )


class Admission:
    def __init__(self, core: Core, running: Running, throttle: Throttle, front_ends: FrontEnds) -> None:
        self._core = core
        self._running = running
        self._throttle = throttle
        self._front_ends = front_ends

    def submit(self, client_id: str, request: ExecuteRequest) -> Operation:
        core, store = self._core, self._core.store
        request_id, grant_id = to_builtins((request.request_id, request.grant_id))  # Quicker than `str`.

        # 1. Recognise.
        identity, size = fingerprint(request.tool, request.arguments, request.expected_revision)
        if known := store.operations.find((client_id, request_id)):
            row, first_identity = known
            if first_identity != identity:
                raise conflict(request_id)
            if request.user_context:
                user = self._front_ends.user(request.user_context, client_id, may_have_expired=True)
                if not user.same_as(row.user):
                    raise conflict(request_id)
            if grant_id not in (row.grant_id, *row.earlier_grants):
                raise _under_another_grant(request_id, row)
            return deliver(core, row)

        # 2. Validate.
        self._throttle.require_time(client_id)
        grant = core.grant_of(client_id, grant_id)
        if (tool := core.tools.get(request.tool)) is None:
            message = f"there is no tool {quoted(request.tool)}"
            raise Refusal("unknown_tool", message, nearest(request.tool, grant.capabilities))
        arguments = _with_revision(tool, request)
        parsed = tool.parse(arguments)
        acts_for = self._user(grant, request.user_context)
        now = core.clock.now()

        if store.holds.may_exist(grant_id) and (
            earlier_id := store.holds.operation_id(grant_id, _call_digest(tool, parsed, acts_for), now)
        ):
            self._throttle.spend(client_id)
            earlier = store.operations[client_id, earlier_id]
            store.operations.add_alias(request_id, identity, earlier)
            return deliver(core, earlier)
        if core.ledger.backlog >= core.bounds.archive_backlog:
            raise unavailable(f"{core.ledger.backlog} receipts are waiting for audit.duckdb")

        row = OperationRow(
            client_id=client_id,
            operation_id=request_id,
            tool=request.tool,
            fingerprint=identity,
            created_at=now,
            grant_id=grant_id,
            user=acts_for,
            discloses=tool.spec.discloses,
            submission=Submission(
                arguments=arguments,
                definition=tool.definition,
                present=store.presence.spell(client_id, now) is not None,
                outside=tool.work is not None and tool.effect == "outside",
            ),
        )
        return describe(core, row, self.decide(Call(core, row, now), tool, parsed, size))

    def decide(self, call: Call, tool: Tool, parsed: Parsed, size: int | None = None) -> bytes | None:
        """Decides a new call of `size` bytes, or an approved one again. Returns a result that is ready."""
        core, row, submission = self._core, call.row, call.row.submission
        assert submission is not None

        # 3. Decide.
        failure = None
        try:
            row.resources = tuple(tool.names(call, parsed.value))
        except Failure as error:
            failure = error
        facts, redacted = self._facts(call, tool, parsed, submission)
        verdict = core.policy.decide(facts)
        decision = verdict.decision
        if size is not None and decision != "allow":
            self._throttle.spend(row.client_id, size, waits=decision == "pending")
        receipt: dict[str, Any] = {
            "decision": decision,
            "rules": verdict.rule_ids,
            "shadow": verdict.shadow,
            "policy_digest": core.policy.digest,
            "facts": facts,
            "detail": Detail(redacted=redacted) if redacted else None,
        }
        if decision == "deny":
            row.error = forbidden("denied", verdict)
            row.become("denied", call.now)
            core.record(row, "call", call.now, error=row.error, **receipt)
            core.save(row)
            return None
        if decision == "pending":
            self._park(call, tool, parsed, verdict, submission)
            core.record(row, "call", call.now, **receipt)
            core.save(row)
            return None

        # 4. Admit.
        if size is not None and tool.work is not None:
            self._require_room(row.client_id)
        submission.reserved = facts.cost
        submission.reserved_from = tuple([grant.grant_id for grant in call.chain])
        row.become("running", call.now)
        core.record(
            row, "call", call.now, charges=dict.fromkeys(submission.reserved_from, facts.cost), **receipt
        )
        if labels := tool.spec.labels:
            row.labels = labels
            core.store.seen.add(call.chain, labels)

        # 5 and 6, at once for a tool that touches only the state.
        call.facts = facts
        outcome = failure or (guarded(call, tool.begin, parsed.value) if tool.begin else Marker.LATER)
        if outcome is not Marker.LATER:
            return settle(call, outcome)
        core.save(row)
        if tool.work is not None:
            self._running.start(row, tool, parsed.value)
        return None

    def _facts(
        self, call: Call, tool: Tool, parsed: Parsed, submission: Submission
    ) -> tuple[Facts, dict[str, str]]:
        core, store, row = self._core, call.store, call.row
        visible, redacted = parsed.input, {}
        if hidden := tool.spec.redact:
            redacted = {name: core.keyed_digest(visible[name]) for name in hidden if name in visible}
            visible = {name: value for name, value in visible.items() if name not in hidden}
        approvals = submission.approvals
        if tool.spec.band == "elevated" and store.standing.has(
            call.grant.grant_id, row.tool, tool.definition, row.user
        ):
            approvals = tuple(dict.fromkeys([*approvals, EXTENDABLE_RULE]))
        facts = Facts(
            action="call",
            tool=row.tool,
            now=call.now,
            chain=store.grants.links(call.chain),
            resources=row.resources or (WORKSPACE,),
            present=submission.present,
            cost=tool.cost(call, parsed.value),
            input=visible,
            paths=parsed.paths,
            workspace=core.workspace_folder if parsed.paths else None,
            approvals=approvals,
            seen=store.seen.of(call.chain),
            user=row.user,
        )
        return facts, redacted

    def _park(self, call: Call, tool: Tool, parsed: Parsed, verdict: Verdict, submission: Submission) -> None:
        call.row.become("pending_approval", call.now)
        self._core.inbox.open(replace(call.item("approval", parsed.input), rules=verdict.rules))
        submission.call_digest = submission.call_digest or _call_digest(tool, parsed, call.row.user)
        call.store.holds.place(call.grant.grant_id, submission.call_digest, call.row.operation_id)

    def _user(self, grant: Grant, signed: str | None) -> User | None:
        if grant.on_behalf_of is None:
            return self._front_ends.user(signed, grant.client_id) if signed else None
        if signed:
            message = f"this grant acts for {quoted(grant.on_behalf_of)}, and takes no `user_context`"
            raise invalid(message, "leave it out")
        # A removed person's grants are revoked, and the denial should still say whom the call was for.
        if (person := self._core.store.people.get(grant.on_behalf_of)) is None:
            return User(id=grant.on_behalf_of)
        return User(id=person.name, tenant=person.tenant, groups=person.groups)

    def _require_room(self, client_id: str) -> None:
        if self._running.count(client_id) >= (bound := self._core.bounds.running_per_client):
            message = f"{bound} operations of this client are already running"
            raise Refusal("rate_limited", message, "send it again when one has finished")


def _call_digest(tool: Tool, parsed: Parsed, user: User | None) -> str:
    """The same for calls that a person would take to be the same."""
    return digest([tool.definition, parsed.input, user and [user.tenant, user.id]])


def _with_revision(tool: Tool, request: ExecuteRequest) -> dict[str, Any]:
    """`expected_revision` may stand beside the arguments or among them. From here on it is among them."""
    expected = request.expected_revision
    if expected is None:
        return request.arguments
    if "expected_revision" not in tool.spec.input_schema.get("properties", ()):
        raise invalid(f"{quoted(request.tool)} takes no `expected_revision`", "leave it out")
    if request.arguments.get("expected_revision") not in (None, expected):
        raise invalid("`expected_revision` is given twice, with different values", "give it once")
    return {**request.arguments, "expected_revision": expected}
