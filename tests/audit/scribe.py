"""A workspace whose record is written without a host: real state, real Cedar, receipts of every kind."""

import random
from collections import defaultdict
from hashlib import sha256
from uuid import UUID

import duckdb
import msgspec
from msgspec.structs import replace

from broker.audit import archive
from broker.audit.reading import open_record
from broker.domain import times
from broker.domain.facts import ChainedGrant, Facts, GrantFacts, Verdict
from broker.domain.grants import Client, Grant, Limits, Usage, grant_scope
from broker.domain.merkle import Frontier, leaf_hash
from broker.domain.operations import Problem
from broker.domain.receipts import Detail, EvidenceNote, Receipt
from broker.domain.tools import Catalog, ToolSpec
from broker.policy.engine import load_policy
from broker.simulation.results import Run
from broker.state import sqlite
from broker.state.store import create_state
from broker.workspace import Workspace

START_MS = times.from_text("2026-03-01T09:00:00Z")
READ, SIMULATE, SEND, FORBIDDEN = "experiments.read", "simulation.start", "mail.send", "experiments.save"
ANYTHING = {"type": "object", "properties": {"text": {"type": "string"}}}
CATALOG = Catalog(
    tools=(
        ToolSpec(id=READ, description="", input_schema=ANYTHING, band="read_only", discloses=True),
        ToolSpec(id=SIMULATE, description="", input_schema=ANYTHING, writes=True),
        ToolSpec(id=FORBIDDEN, description="", input_schema=ANYTHING, writes=True),
        ToolSpec(id=SEND, description="", input_schema=ANYTHING, band="elevated", writes=True),
    ),
    tasks=("so101-reach",),
)


class Scribe:
    def __init__(self, root, *, ask_cedar=True):
        root.mkdir(parents=True, exist_ok=True)
        self.workspace = Workspace(root)
        archive.create(self.workspace)
        create_state(self.workspace.state)
        self.state = sqlite.connect(self.workspace.state)
        self.state.execute("PRAGMA synchronous = OFF")
        self.archiver = archive.Archiver(self.workspace)
        self.policy = load_policy(None, CATALOG)
        self.ask_cedar = ask_cedar
        self.tree = Frontier()
        self.bodies = []
        self.clients, self.grants, self.used = {}, {}, defaultdict(Usage)
        self._random = random.Random(7)
        self.start()

    def close(self):
        self.state.close()

    def uuid(self):
        return str(UUID(int=self._random.getrandbits(128), version=4))

    @property
    def now(self):
        return times.to_text(START_MS + self.tree.size)

    def write(self, kind, **fields):
        """Adds a receipt, and returns its seq. Nobody sees it before `commit`."""
        seq = self.tree.size
        body = msgspec.json.encode(Receipt(version=1, seq=seq, recorded_at=self.now, kind=kind, **fields))
        if not self.state.in_transaction:
            self.state.execute("BEGIN")
        self.state.execute("INSERT INTO outbox VALUES (?, ?)", (seq, body.decode()))
        self.tree.extend([leaf_hash(body)])
        self.bodies.append(body.decode())
        for grant_id, charge in (fields.get("charges") or {}).items():
            self.used[grant_id] += charge
        return seq

    def attach(self, seq, kind, content):
        self.state.execute("INSERT INTO attachments VALUES (?, ?, ?)", (seq, kind, content))

    def commit(self):
        self.state.execute("UPDATE tree SET size = ?, frontier = ?", (self.tree.size, self.tree.pack()))
        self.state.commit()

    def clear(self, size):
        self.state.execute("DELETE FROM outbox WHERE seq < ?", (size,))
        self.state.execute("DELETE FROM attachments WHERE seq < ?", (size,))

    def archive(self):
        self.commit()
        self.clear(self.archiver.move())

    def start(self):
        seq = self.write("system", policy_digest=self.policy.digest, detail=Detail(event="started"))
        self.attach(seq, "policy_set", self.policy.document)

    def owner(self, action, **detail):
        fields = {"operation_id": self.uuid(), "tool": action, "status": "succeeded"}
        return self.write("owner", **fields, detail=Detail(by="owner", **detail))

    def enroll(self, name):
        client = Client(client_id=self.uuid(), name=name)
        self.clients[client.client_id] = client
        self.owner("enroll", client=client)
        return client.client_id

    def delegate(self, client_id, parent=None, tool_calls=100):
        grant = Grant(
            grant_id=self.uuid(),
            client_id=client_id,
            parent_id=parent and parent.grant_id,
            capabilities=(READ, SEND, SIMULATE),
            tasks=("so101-reach",),
            transmission=True,
            limits=Limits(tool_calls, 10**9, 10**6),
            created_at=self.now,
            expires_at="2026-03-02T09:00:00.000Z",
        )
        self.grants[grant.grant_id] = grant
        self.owner("delegate", grant=grant)
        return grant

    def revoke(self, grant):
        self.grants[grant.grant_id] = replace(grant, revoked=True)
        self.owner("revoke", revoked_grants=(grant.grant_id,))

    def chain(self, grant):
        grant = self.grants[grant.grant_id]
        terms = GrantFacts(
            grant_id=grant.grant_id,
            client_id=grant.client_id,
            client_name=self.clients[grant.client_id].name,
            capabilities=grant.capabilities,
            tasks=grant.tasks,
            resources=(grant_scope(grant.grant_id),),
            expires_at=grant.expires_at,
            revoked=grant.revoked,
            transmission=grant.transmission,
            limits=grant.limits,
        )
        parents = self.chain(self.grants[grant.parent_id]) if grant.parent_id else ()
        return (ChainedGrant(terms, self.used[grant.grant_id]), *parents)

    def decide(self, facts):
        usual = facts.tool in (READ, SIMULATE) and not self.ask_cedar
        return Verdict("allow") if usual else self.policy.decide(facts)

    def call(self, grant, tool=READ, *, operation_id=None, runs=0, approvals=(), arguments=None, lie=None):
        """Writes a `call` receipt, with the fields of `lie` in place of the true ones."""
        cost = Usage(tool_calls=1, simulation_runs=runs)
        facts = Facts(
            action="call",
            tool=tool,
            now=self.now,
            chain=self.chain(grant),
            present=True,
            cost=cost,
            input=arguments or {"text": "hello"},
            approvals=approvals,
        )
        verdict = self.decide(facts)
        operation = {
            "client_id": grant.client_id,
            "grant_id": grant.grant_id,
            "operation_id": operation_id or self.uuid(),
            "tool": tool,
        }
        fields = {
            "decision": verdict.decision,
            "rules": verdict.rule_ids,
            "status": {"allow": "running", "deny": "denied", "pending": "pending_approval"}[verdict.decision],
            "policy_digest": self.policy.digest,
            "facts": facts,
        }
        if verdict.decision == "allow":
            fields["charges"] = {link.grant.grant_id: cost for link in facts.chain}
        if verdict.decision == "deny":
            fields["error"] = Problem(code="denied", rules=verdict.rule_ids, message="denied")
        self.write("call", **operation | fields | (lie(fields) if lie else {}))
        return operation

    def read(self, grant, size=300, lie=None, **call):
        operation = self.call(grant, **call)
        cost = Usage(transmission_bytes=size)
        facts = Facts(action="release", tool=READ, now=self.now, chain=self.chain(grant), cost=cost)
        verdict = self.decide(facts)
        fields = {"facts": facts, "release": verdict.decision, "rules": verdict.rule_ids}
        if verdict.decision == "allow":
            fields |= {
                "transmitted_bytes": size,
                "charges": {link.grant.grant_id: cost for link in facts.chain},
                "detail": Detail(records=("experiment-1",), result_sha256=self._random.randbytes(32).hex()),
            }
        fields |= lie(fields) if lie else {}
        self.write("outcome", **operation, status="succeeded", policy_digest=self.policy.digest, **fields)
        return operation["operation_id"]

    def send(self, grant, event="approved"):
        """An elevated call. If alice approves it, its outcome is unknown."""
        operation = self.call(grant, SEND)
        detail = Detail(event=event, by="person:alice", reason="as agreed")
        status = "pending_approval" if event == "approved" else "denied"
        self.write("approval", **operation, rules=("band-elevated",), status=status, detail=detail)
        if event == "approved":
            self.call(grant, SEND, operation_id=operation["operation_id"], approvals=("band-elevated",))
            self.write(
                "outcome", **operation, status="unknown", error=Problem(code="timeout", message="late")
            )
        return operation["operation_id"]

    def simulate(self, grant, runs=4):
        """Every fourth run fails."""
        operation = self.call(grant, SIMULATE, runs=runs)
        lines = b"".join(msgspec.json.encode(self.run(index)) + b"\n" for index in range(runs))
        path = self.workspace.evidence / operation["operation_id"] / "runs.jsonl"
        path.parent.mkdir(parents=True)
        path.write_bytes(lines)
        evidence = EvidenceNote(
            record_id=self.uuid(),
            experiment_id="experiment-1",
            revision_id="revision-1",
            digest=sha256(lines).hexdigest(),
            runs=runs,
            job={"experiment": {"task": "so101-reach", "name": "reach"}, "seed": 2**64},
            summary={},
        )
        seq = self.write("outcome", **operation, status="succeeded", detail=Detail(evidence=evidence))
        self.attach(seq, "simulation_runs", str(path.relative_to(self.workspace.root)))
        return operation["operation_id"]

    def run(self, index):
        def drawn(count):
            return [self._random.random() for _ in range(count)]

        values = {field.name: self._random.random() for field in msgspec.structs.fields(Run)}
        values |= {
            name: drawn(6)
            for name in ("final_qpos", "start_qpos", "encoder_offset_rad", "tracking_error_rad")
        }
        values |= {"final_tip": drawn(3), "goal": drawn(3), "final_object": None, "object_start": None}
        failure = None if index % 4 < 3 else "missed"
        values |= {"run_index": index, "cell": 0, "success": not failure, "failure": failure}
        return Run(**values | {"swept": {"payload_kg": 1e-7}})


def tell_story(scribe):
    """26 receipts under checkpoints of size 9, 18 and 26."""
    parent = scribe.delegate(scribe.enroll("planner"))  # 1, 2
    child = scribe.delegate(scribe.enroll("=helper"), parent, tool_calls=1)  # 3, 4
    scribe.read(parent)  # 5, 6
    scribe.read(child, size=50)  # 7, 8
    scribe.archive()
    scribe.call(child)  # 9: over its limit
    scribe.call(parent, FORBIDDEN)  # 10
    scribe.simulate(parent)  # 11, 12
    scribe.send(parent)  # 13 to 16
    scribe.start()  # 17
    scribe.archive()
    scribe.send(parent, "denied")  # 18, 19
    scribe.read(parent, size=10**10)  # 20, 21: withheld
    scribe.simulate(parent, runs=8)  # 22, 23
    scribe.revoke(child)  # 24
    scribe.call(child, FORBIDDEN)  # 25
    scribe.archive()
    return parent, child


def alter(path, statements):
    """Edits an archive as anyone with a DuckDB client could."""
    with duckdb.connect(path) as connection:
        connection.execute(statements)


def query(source, text):
    with open_record(*((source,) if isinstance(source, Workspace) else (None, source))) as connection:
        return connection.execute(text).fetchall()
