"""What happens in a release's workspace: an agent plans experiments, and people are asked."""

from hashlib import sha256
from typing import Any
from uuid import uuid4

from msgspec import to_builtins

from broker.client import Client, Person, result_of
from tests.harness import EXPERIMENT_TOOLS, GOAL, HostProcess, prepared, terms

CONFIG = """\
[bounds]
page_items = 40

[tools."evidence.read"]
labels = ["private"]

[upstreams.notes]
command = ["python3", "notes.py"]
cwd = "."
band = "standard"
"""
SERVER = """\
import json, sys

SCHEMA = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
ANSWERS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "notes", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "read", "description": "Read a note.", "inputSchema": SCHEMA}]},
    "tools/call": {"content": [{"type": "text", "text": "Mind the table."}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        found = ANSWERS.get(request["method"])
        outcome = {"result": found} if found else {"error": {"code": -32601, "message": "no such method"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)
"""
RULES = """\
@id("big-batch") @approval("reviewers") @message("more than 2 runs need approval")
forbid (principal, action == Action::"simulation.start", resource)
when { context.input.runs > 2 }
unless { context.approvals.contains("big-batch") };

@id("height") @message("the goal is too high") @hint("stay under 0.2 m")
forbid (principal, action == Action::"experiments.save", resource)
when { context.input.goal.z.greaterThan(decimal("0.2")) };
"""
RULE_TESTS = """\
[[test]]
name = "three runs wait"
tool = "simulation.start"
arguments.runs = 3
expect = "pending"
rules = ["big-batch"]
"""
TOOLS = [*EXPERIMENT_TOOLS, "grants.*", "notes.*", "people.*", "agent_conversation.*"]
HOSTS_FOLDER = "/proc/self/cwd"
"""Receipts hold each credential's absolute path for good, and this one says nothing of the machine."""


class Story:
    """Uses a host as its owner, agents and people would, and notes what they were told."""

    def __init__(self, host: HostProcess) -> None:
        self.host = host
        self.noted: dict[str, Any] = {"clients": {}, "grants": {}, "calls": {}, "reads": []}

    def enroll(self, name: str, **arguments: Any) -> str:
        file = f"{HOSTS_FOLDER}/{name}.json"
        client_id = self.host.act("enroll", name=name, credential_file=file, **arguments)["client_id"]
        self.noted["clients"][name] = client_id
        return str(client_id)

    def add_person(self, name: str, **arguments: Any) -> None:
        self.host.act("add_person", name=name, credential_file=f"{HOSTS_FOLDER}/{name}.json", **arguments)

    def person(self, name: str) -> Person:
        return Person(self.host.folder / f"{name}.json", root=self.host.root)

    def client(self, name: str, grant_id: str) -> Client:
        self.noted["grants"][name] = grant_id
        return Client(self.host.folder / f"{name}.json", grant_id, root=self.host.root)

    def call(self, label: str, client: Client, tool: str, arguments: Any, status: str = "succeeded") -> Any:
        request = {"tool": tool, "arguments": arguments, "request_id": str(uuid4())}
        operation = client.call(**request, wait=status == "succeeded")
        assert operation.status == status, operation
        self.noted["calls"][label] = {"request": request, "operation": to_builtins(operation)}
        return operation.result

    def read(self, client: Client, tool: str, arguments: Any) -> Any:
        result = result_of(client.call(tool, arguments, wait=True))
        self.noted["reads"].append({"tool": tool, "arguments": arguments, "result": result})
        return result

    def begin(self) -> None:
        host = self.host
        self.add_person("ada")
        self.add_person("grace", groups=["reviewers"])
        (host.root / "policies" / "local.cedar").write_text(RULES)
        (host.root / "policies" / "tests").mkdir()
        (host.root / "policies" / "tests" / "local.toml").write_text(RULE_TESTS)
        host.act("reload_policy")
        (host.root / "notes.py").write_text(SERVER)
        host.act("accept_upstream", name="notes", digest=host.act("review_upstream", name="notes")["digest"])

        planner, runner = self.enroll("planner"), self.enroll("runner")
        policy = terms(TOOLS, duration_seconds=86400, delegates=[runner], on_behalf_of="ada")
        grant_id = host.act("delegate", client_id=planner, policy=policy)["grant_id"]
        with self.client("planner", grant_id) as client:
            experiment = self.experiment(client)
            self.read(client, "notes.read", {"title": "safety"})
            narrower = terms(["experiments.read"], calls=3, runs=0, resources=[experiment])
            delegation = {"client_id": runner, "policy": narrower}
            delegated = self.call("delegated", client, "grants.delegate", delegation)
        with self.client("runner", delegated["grant_id"]) as client:
            self.noted["runners_handle"] = delegated["handles"][experiment]
            result_of(client.call("experiments.read", {"experiment": self.noted["runners_handle"]}))

        former = self.enroll("former", read_only=True)
        ended = host.act("delegate", client_id=former, policy=terms(["tasks.discover"]))["grant_id"]
        host.act("revoke", grant_id=ended)
        self.noted["grants"]["former"] = ended

    def experiment(self, client: Client) -> str:
        handles = prepared(client, name="Reach, première", duration_s=1.0)
        self.noted["handles"] = handles
        start = {"preparation": handles["preparation"], "runs": 2, "seed": 7}
        evidence = self.call("simulated", client, "simulation.start", start)["evidence"]
        self.call("saved", client, "experiments.save", GOAL | {"name": "Second"})
        high = GOAL | {"goal": GOAL["goal"] | {"z": 0.24}}
        self.call("denied", client, "experiments.save", high, "denied")
        self.read(client, "experiments.list", {})
        self.read(client, "experiments.read", {"revision": handles["revision"]})
        self.read(client, "evidence.list", {"experiment": handles["experiment"]})
        artifacts = self.read(client, "evidence.read", {"evidence": evidence})["artifacts"]
        self.noted["artifacts"] = {
            entry["artifact"]: sha256(b"".join(client.pages(entry["artifact"]))).hexdigest()
            for entry in artifacts
        }
        return str(handles["experiment"])

    def leave_things_open(self) -> None:
        host, session = self.host, {"session_id": "planning", "actor_id": "planner"}
        with self.client("planner", self.noted["grants"]["planner"]) as client:
            claim = {"provider_id": "p", "provider_display_name": "P", "model_id": "m", "reason": "to plan"}
            result_of(client.call("agent_conversation.claim", session | claim))
            message = {"role": "assistant", "text": "Two runs are done.", "redaction_applied": True}
            result_of(client.call("agent_conversation.append", session | message))
            with self.person("ada") as ada:
                result_of(ada.act("say", {"session_id": "planning", "text": "Try three. ✓"}))
            result_of(client.call("agent_conversation.release", session))
            self.read(client, "agent_conversation.session_get", {"session_id": "planning"})
            start = {"preparation": self.noted["handles"]["preparation"], "runs": 3, "seed": 8}
            self.call("waiting", client, "simulation.start", start, "pending_approval")
            question = {"prompt": "Go on?", "options": [{"id": "yes", "label": "Yes"}]}
            self.call("asked", client, "people.ask_question", question, "running")
        listed = host.act("list")
        self.noted["listed"] = {part: listed[part] for part in ("clients", "grants", "people", "records")}
