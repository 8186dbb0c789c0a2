"""Steps 1 to 4 of every call: recognise, validate, decide, admit.

Nothing here yields. Between reading what a grant has spent and charging it, no other call can run, and
that is what makes limits exact. The decision, the charge, the request's identity and the receipt are
written in one unit of work, so a crash keeps all of them or none.

There are two entries, `admit_new` and `admit_approved`, and both go on through `_decide` and `_carry_out`.
Python only gathers facts here. Whether a call may go ahead is Cedar's to say; see policies/.
"""

from functools import partial
from typing import Any, NamedTuple

from msgspec import json, to_builtins
from msgspec.structs import replace

from broker.arguments.aliases import files_with_aliases, with_workspace_aliases
from broker.domain.digests import digest, fingerprint
from broker.domain.errors import Failure, Refusal, conflict, invalid, nearest, quoted
from broker.domain.facts import WORKSPACE, Facts, Resource, Verdict
from broker.domain.grants import Grant, User
from broker.domain.inbox import EXTENDABLE_RULE, Item
from broker.domain.operations import Operation
from broker.domain.receipts import Detail
from broker.domain.requests import ExecuteRequest
from broker.domain.transport import TRANSPORT
from broker.gate.call import Call, Calls
from broker.gate.masking import without_found
from broker.gate.recorder import Recorder
from broker.gate.registry import Registry
from broker.gate.release import Releases
from broker.gate.replies import describe, forbidden
from broker.gate.running import Running, guarded
from broker.gate.throttle import Throttle
from broker.gate.tool import Marker, Parsed, Tool
from broker.gate.users import FrontEnds
from broker.state.operations import OperationRow, Submission


class _Decided(NamedTuple):
    tool: Tool
    parsed: Parsed
    facts: Facts
    verdict: Verdict
    redacted: dict[str, str]
    failure: Failure | None
    """From looking up what the call names. The agent learns of it only if the call is allowed."""


class Admission:
    def __init__(
        self,
        calls: Calls,
        registry: Registry,
        recorder: Recorder,
        releases: Releases,
        running: Running,
        throttle: Throttle,
        front_ends: FrontEnds,
        workspace_folder: str,
    ) -> None:
        self._calls = calls
        self._store = calls.store
        self._registry = registry
        self._recorder = recorder
        self._releases = releases
        self._running = running
        self._throttle = throttle
        self._front_ends = front_ends
        self._workspace_folder = workspace_folder

    def admit_new(self, client_id: str, request: ExecuteRequest) -> Operation:
        store = self._store
        request_id, grant_id = to_builtins((request.request_id, request.grant_id))  # Quicker than `str`.

        # 1. Recognise.
        identity, size = fingerprint(request.tool, request.arguments, request.expected_revision)
        if known := store.operations.find((client_id, request_id)):
            row, first_identity = known
            if not store.is_repeat(row, first_identity, identity):
                raise conflict(request_id)
            if request.user_context and not row.erased:
                signed = self._front_ends.user(request.user_context, client_id, may_have_expired=True)
                if not signed.same_as(row.user):
                    raise conflict(request_id)
            if grant_id not in (row.grant_id, *row.earlier_grants):
                raise _under_another_grant(request_id, row)
            return self._releases.deliver(self._calls.on(row))

        # 2. Validate.
        self._throttle.require_time(client_id)
        grant = store.grants.of_client(client_id, grant_id)
        if (tool := self._registry.tools.get(request.tool)) is None:
            message = f"there is no tool {quoted(request.tool)}"
            raise Refusal("unknown_tool", message, nearest(request.tool, grant.capabilities))
        if tool.spec.external and not request.takes_go_ahead:
            message = f"{quoted(request.tool)} is run by the agent's own program, and not by the broker"
            raise Refusal("unknown_tool", message, "use the tools that are listed")
        arguments = _with_revision(tool, request)
        parsed = tool.parse(arguments)
        user, now = self._user(grant, request.user_context), self._calls.clock.now()

        if store.holds.may_exist(grant_id) and (
            earlier_id := store.holds.operation_id(grant_id, _call_digest(tool, parsed, user), now)
        ):
            self._throttle.spend(client_id)
            earlier = store.operations[client_id, earlier_id]
            store.operations.add_alias(request_id, identity, earlier)
            return self._releases.deliver(self._calls.on(earlier, now))
        self._recorder.require_room(self._calls.bounds.archive_backlog)

        row = OperationRow(
            client_id=client_id,
            operation_id=request_id,
            tool=request.tool,
            fingerprint=identity,
            created_at=now,
            grant_id=grant_id,
            user=user,
            discloses=tool.spec.discloses,
            submission=Submission(
                arguments=arguments,
                definition=tool.definition,
                present=store.presence.current_id(client_id, now) is not None,
                outside=tool.work is not None and tool.effect == "outside",
                record_results=tool.spec.record_results,
                salt_results=tool.spec.salt_results,
            ),
        )
        call = self._calls.on(row, now)
        decided = self._decide(call, tool, parsed)
        if (decision := decided.verdict.decision) != "allow":
            self._throttle.spend(client_id, size, waits=decision == "pending")
        result = self._carry_out(call, decided)
        if decision == "allow":
            TRANSPORT.get().admitted()
        return describe(store, row, result)

    def admit_approved(self, call: Call, item: Item) -> None:
        """An approval is of the very call that the person saw, and everything else is decided anew."""
        tool = self._registry.tools.get(item.tool)
        if tool is None or tool.definition != call.submission.definition:
            raise Refusal("tool_changed", "the tool's definition changed while the call waited")
        parsed = tool.parse(call.submission.arguments)
        # What waited under 0.1.0 lacks the defaults of the newer fields.
        seen = tool.parse(item.arguments).input if tool.first_schemas else item.arguments
        if json.encode(parsed.input, order="sorted") != json.encode(seen, order="sorted"):
            raise Refusal("tool_changed", "a path that the call names now leads elsewhere")
        self._carry_out(call, self._decide(call, tool, parsed))

    def _decide(self, call: Call, tool: Tool, parsed: Parsed) -> _Decided:
        """Step 3. It charges nothing."""
        store, row, failure = self._store, call.row, None
        try:
            row.resources = tuple(tool.names(call, parsed.value))
        except Failure as error:
            failure = error.detached()
        visible, redacted = parsed.input, {}
        if hidden := tool.spec.redact:
            redacted = {name: store.keyed_digest(visible[name]) for name in hidden if name in visible}
            visible = {name: value for name, value in visible.items() if name not in hidden}
        approvals = call.submission.approvals
        if tool.spec.band == "elevated" and self._is_extended(call, tool):
            approvals = tuple(dict.fromkeys([*approvals, EXTENDABLE_RULE]))
        files = parsed.contents.files
        facts = Facts(
            action="call",
            tool=row.tool,
            now=call.now,
            chain=store.grants.links(call.chain),
            resources=row.resources or (WORKSPACE,),
            present=call.submission.present,
            cost=tool.cost(call, parsed.value),
            input=visible,
            paths=parsed.paths and with_workspace_aliases(parsed.paths, self._workspace_folder),
            workspace=self._workspace_folder if parsed.paths or files else None,
            approvals=approvals,
            seen=store.seen.of(call.chain),
            user=call.user,
            labels=tool.spec.labels,
            urls=parsed.contents.urls,
            emails=parsed.contents.emails,
            sql=parsed.contents.sql,
            commands=parsed.contents.commands,
            files=files and files_with_aliases(files, self._workspace_folder),
            unreadable=parsed.contents.unreadable,
        )
        policy = self._registry.policy
        # Parsing a URL can change how a secret in it is spelt, so what was sent is scanned too.
        facts = policy.scanned(
            facts, lambda: [parsed.input, call.submission.arguments if tool.spec.urls else None]
        )
        facts = self._registry.counting.read(policy.labelled(facts))
        return _Decided(tool, parsed, facts, policy.decide(facts), redacted, failure)

    def _carry_out(self, call: Call, decided: _Decided) -> bytes | None:
        """Denies the call, puts it before people, or admits it. Returns a result that is ready."""
        store, row, submission = self._store, call.row, call.submission
        tool, parsed, facts, verdict, redacted, failure = decided
        charges, detail = None, Detail(redacted=redacted) if redacted else None
        if verdict.decision == "deny":
            row.error = forbidden("denied", verdict, self._registry.counting.retry_at(facts, verdict))
            row.become("denied", call.now)
        elif verdict.decision == "pending":
            row.become("pending_approval", call.now)
            call.put_to_people(replace(call.item("approval", parsed.input), rules=verdict.rules))
            submission.call_digest = submission.call_digest or _call_digest(tool, parsed, row.user)
            store.holds.place(call.grant.grant_id, submission.call_digest, row.operation_id)
            row.labels = facts.labels  # For the release of a person's reason.
        else:
            # 4. Admit.
            if tool.work is not None or tool.spec.external:
                self._running.require_room(row.client_id)
            row.become("running", call.now)
            submission.reserved = facts.cost
            submission.reserved_from = tuple([grant.grant_id for grant in call.chain])
            charges = dict.fromkeys(submission.reserved_from, facts.cost)
            if labels := facts.labels:
                row.labels = labels
                store.seen.add(call.chain, labels)
        if verdict.decision != "allow" and (facts.found or "text" in facts.unreadable):
            detail = Detail(redacted=redacted or None, masked=facts.found or ("text",))
            facts, row.error = without_found(self._registry.policy, facts, row.error, submission.arguments)
        self._recorder.record(
            row,
            "call",
            decision=verdict.decision,
            rules=verdict.rule_ids,
            shadow=verdict.shadow,
            policy_digest=self._registry.policy.digest,
            facts=facts,
            charges=charges,
            error=row.error,
            detail=detail,
        )
        if verdict.decision == "allow":
            # 5 and 6, at once for a tool that touches only the state.
            call.facts, call.may_name = facts, partial(self._would_allow, facts)
            call.policy = self._registry.policy
            outcome = failure or (guarded(call, tool.begin, parsed.value) if tool.begin else Marker.LATER)
            if outcome is not Marker.LATER:
                return self._releases.settle(call, outcome)
            if tool.work is not None:
                self._running.start(row, tool, parsed.value)
            elif tool.spec.external:
                self._running.external.admit(call, parsed.input, tool.report_within_s)
        store.operations.save(row)
        return None

    def _is_extended(self, call: Call, tool: Tool) -> bool:
        """One person's standing approval does not meet a quorum that the rule has been given since."""
        rule = self._registry.policy.rule(EXTENDABLE_RULE)
        return not (rule and rule.quorum) and self._store.standing.has(
            call.grant.grant_id, call.row.tool, tool.definition, call.row.user
        )

    def _would_allow(self, facts: Facts, resource: Resource) -> bool:
        return self._registry.policy.decide(replace(facts, resources=(resource,))).decision == "allow"

    def _user(self, grant: Grant, signed: str | None) -> User | None:
        if grant.on_behalf_of is None:
            return self._front_ends.user(signed, grant.client_id) if signed else None
        if signed:
            message = f"this grant acts for {quoted(grant.on_behalf_of)}, and takes no `user_context`"
            raise invalid(message, "leave it out")
        return self._store.people.as_user(grant.on_behalf_of)


def _under_another_grant(request_id: str, row: OperationRow) -> Refusal:
    """Most likely a retry after a renewal, which must not be told to take a new UUID."""
    return Refusal(
        "request_conflict",
        f"the request UUID {quoted(request_id)} was used for this call"
        f" under another grant, {quoted(row.grant_id)}",
        f"inspect the operation {quoted(row.operation_id)}; a new UUID would make the call again",
    )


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
