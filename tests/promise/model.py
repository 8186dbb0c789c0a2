"""What grants and operations mean, written out without any of the broker's code."""

from dataclasses import dataclass, field

INSTANT, OUTSIDE, RISKY, DELEGATE = "tasks.discover", "world.send", "world.risk", "grants.delegate"
RESULT_BYTES = len('{"key":"00000000-0000-0000-0000-000000000000"}')
DEPTH = 2


@dataclass(eq=False)
class Grant:
    client: int
    tools: frozenset
    delegates: frozenset
    calls: int
    size: int
    seconds: int
    parent: "Grant | None" = None
    ends: int = 0
    revoked: bool = False
    used_calls: int = 0
    used_size: int = 0

    @property
    def chain(self):
        return [self, *(self.parent.chain if self.parent else [])]


@dataclass(eq=False)
class Operation:
    grant: Grant
    tool: str
    status: str = "denied"
    rules: set = field(default_factory=set)
    """Why the gate denied it."""
    effects: int = 0
    has_result: bool = False


class Model:
    def __init__(self):
        self.now, self.grants, self.operations = 0, [], []

    def having(self, *statuses):
        return [operation for operation in self.operations if operation.status in statuses]

    @property
    def unfinished(self):
        return self.having("pending_approval", "running")

    def live(self, grant):
        return all(not g.revoked and self.now < g.ends for g in grant.chain)

    def shows_result(self, operation):
        return operation.has_result and self.live(operation.grant)

    def give(self, grant):
        grant.ends = min([self.now + grant.seconds] + [g.ends for g in grant.chain[1:]])
        grant.seconds = grant.ends - self.now
        self.grants.append(grant)
        return grant

    def call(self, grant, tool, recipient=None):
        self.operations.append(operation := Operation(grant, tool))
        operation.rules = self._objections(operation, recipient)
        if not operation.rules and tool == RISKY:
            operation.status = "pending_approval"
        elif not operation.rules:
            self._admit(operation)
        return operation

    def delegate(self, child):
        parent = child.parent
        operation = self.call(parent, DELEGATE, child.client)
        narrower = (
            child.tools <= parent.tools
            and child.delegates <= parent.delegates
            and child.seconds <= parent.seconds
        )
        if operation.status == "succeeded" and narrower and len(parent.chain) <= DEPTH:
            self.give(child)
        elif operation.status == "succeeded":
            operation.status, operation.has_result = "failed", False
        return operation

    def resolve(self, operation, approved):
        operation.status = "denied"
        if approved:
            operation.rules = self._objections(operation)
            if not operation.rules:
                self._admit(operation)

    def answer(self, operation):
        operation.status, chain = "succeeded", operation.grant.chain
        if self.live(operation.grant) and all(g.used_size + RESULT_BYTES <= g.size for g in chain):
            operation.has_result = True
            for grant in chain:
                grant.used_size += RESULT_BYTES

    def cancel(self, operation):
        endings = {"pending_approval": "cancelled", "running": "unknown"}
        operation.status = endings.get(operation.status, operation.status)

    def revoke(self, grant):
        for other in self.grants:
            other.revoked |= grant in other.chain
        for operation in self.operations:
            if operation.grant.revoked:
                self.cancel(operation)

    def renew(self, old):
        new = self.give(Grant(old.client, old.tools, old.delegates, old.calls, old.size, old.seconds))
        for operation in self.unfinished:
            if operation.grant is old:
                operation.grant = new
        self.revoke(old)
        return new

    def pass_time(self, seconds):
        self.now += seconds
        for operation in self.having("pending_approval"):
            if not self.live(operation.grant):
                operation.status = "denied"

    def restart(self):
        for operation in self.having("running"):
            operation.status = "unknown"

    def _objections(self, operation, recipient=None):
        return {
            rule
            for g in operation.grant.chain
            for rule, applies in {
                "capability": operation.tool not in g.tools,
                "expired": self.now >= g.ends,
                "revoked": g.revoked,
                "limit-tool-calls": g.used_calls >= g.calls,
                "limit-transmission-bytes": operation.tool in (OUTSIDE, RISKY) and g.used_size >= g.size,
                "delegate-recipient": recipient is not None and recipient not in g.delegates,
            }.items()
            if applies
        }

    def _admit(self, operation):
        for grant in operation.grant.chain:
            grant.used_calls += 1
        if operation.tool in (OUTSIDE, RISKY):
            operation.status, operation.effects = "running", 1
        else:
            operation.status, operation.has_result = "succeeded", True
