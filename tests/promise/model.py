"""What grants, operations and tallies mean, written out without any of the broker's code."""

from dataclasses import dataclass, field
from math import inf

INSTANT, OUTSIDE, RISKY, DELEGATE = "tasks.discover", "world.send", "world.risk", "grants.delegate"
RESULT_BYTES = len('{"key":"00000000-0000-0000-0000-000000000000"}')
DEPTH = 2
MOST_TENTHS = 6
"""Of the tally `sent`."""
WINDOWS_S = {"sent": 25, "done": 45, "told": 45, "handed": inf}
TALLIES = """
[sent]
tools = ["world.*"]
sum = "input.amount"
window = "25s"

[done]
tools = ["world.send"]
counts = "succeeded"
reset_by = ["world.risk"]
window = "45s"

[told]
tools = ["world.*"]
sum = "cost.transmission_bytes"
per = ["grant"]
window = "45s"

[handed]
tools = ["grants.delegate"]
per = ["grant"]
counts = "unless_failed"
"""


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

    @property
    def clients(self):
        return {grant.client for grant in self.chain}


@dataclass(eq=False)
class Operation:
    grant: Grant
    tool: str
    tenths: int = 0
    status: str = "denied"
    rules: set = field(default_factory=set)
    """Why the gate denied it."""
    effects: int = 0
    has_result: bool = False
    done_for: set = field(default_factory=set)
    """The clients for whom its success would count."""


class Model:
    def __init__(self):
        self.now, self.grants, self.operations = 0, [], []
        self.charges = []
        """Each is a tally, a key, an amount and a time."""

    def tally(self, name, key):
        since = self.now - WINDOWS_S[name]
        return sum(amount for *of, amount, at in self.charges if of == [name, key] and at > since)

    def _charge(self, name, keys, amount):
        self.charges += [(name, key, amount, self.now) for key in keys]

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

    def call(self, grant, tool, tenths=0, recipient=None):
        self.operations.append(operation := Operation(grant, tool, tenths))
        operation.rules = self._objections(operation, recipient)
        if not operation.rules and tool == RISKY:
            operation.status = "pending_approval"
        elif not operation.rules:
            self._admit(operation)
        return operation

    def delegate(self, child):
        parent = child.parent
        operation = self.call(parent, DELEGATE, recipient=child.client)
        narrower = (
            child.tools <= parent.tools
            and child.delegates <= parent.delegates
            and child.seconds <= parent.seconds
        )
        if operation.status == "succeeded" and narrower and len(parent.chain) <= DEPTH:
            self.give(child)
            self._charge("handed", parent.chain, 1)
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
        self._charge("done", operation.done_for, 1)
        if self.live(operation.grant) and all(g.used_size + RESULT_BYTES <= g.size for g in chain):
            operation.has_result = True
            self._charge("told", chain, RESULT_BYTES)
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
                "too-much": operation.tool in (OUTSIDE, RISKY)
                and self.tally("sent", g.client) + operation.tenths > MOST_TENTHS,
            }.items()
            if applies
        }

    def _admit(self, operation):
        for grant in operation.grant.chain:
            grant.used_calls += 1
        if operation.tool in (OUTSIDE, RISKY):
            self._count(operation, operation.grant.clients)
            operation.status, operation.effects = "running", 1
        else:
            operation.status, operation.has_result = "succeeded", True

    def _count(self, operation, clients):
        self._charge("sent", clients, operation.tenths)
        if operation.tool == RISKY:
            self.charges = [c for c in self.charges if not (c[0] == "done" and c[1] in clients)]
            for other in self.operations:
                other.done_for -= clients
        else:
            resetting = [other.grant.clients for other in self.having("running") if other.tool == RISKY]
            operation.done_for = clients.difference(*resetting)
