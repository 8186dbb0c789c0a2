"""A host with something on every page, and a browser to look at it with."""

import re
import secrets
import shutil
from types import SimpleNamespace
from uuid import uuid4

import httpx2

from broker.client import result_of
from broker.domain.tokens import token_digest
from tests.harness import EXPERIMENT_TOOLS, GOAL, prepared, terms

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
TALKING = ["people.*", "agent_conversation.*"]
RULES = """
@id("big-batch") @approval("user") @message("more than 500 runs need approval")
forbid (principal, action == Action::"simulation.start", resource)
when { context.input.runs > 500 }
unless { context.approvals.contains("big-batch") };

@id("gated-name") @approval("user") @message("this name needs approval")
forbid (principal, action == Action::"experiments.save", resource)
when { context.input.name like "gated*" }
unless { context.approvals.contains("gated-name") };

@id("two-people") @approval("treasury") @quorum("2")
forbid (principal, action == Action::"experiments.save", resource)
when { context.input.name like "for two*" }
unless { context.approvals.contains("two-people") };
"""
FORM = {
    "type": "object",
    "required": ["offset_deg", "joint"],
    "properties": {
        "joint": {"title": "Joint", "enum": ["shoulder", "elbow", "wrist"]},
        "offset_deg": {
            "title": "Measured offset",
            "description": "In degrees",
            "type": "number",
            "maximum": 5,
        },
        "recalibrated": {"title": "I recalibrated it", "type": "boolean"},
    },
}


def link(party, site="url"):
    """A one-time link, as `broker open` makes it."""
    secret = secrets.token_urlsafe()
    opened = result_of(party.act("open_workbench", {"link_sha256": token_digest(secret).hex()}))
    return f"{opened[site]}/sign-in/{secret}"


class Visitor:
    """Someone signed in, with no browser."""

    def __init__(self, address, trust=True):
        self.http = httpx2.Client(verify=trust, follow_redirects=True, trust_env=False, timeout=60)
        self.origin = address.partition("/sign-in")[0]
        first = self.http.get(address).raise_for_status().text
        path, self.csrf = re.search(r'data-base="(.*?)" data-csrf="(.*?)"', first).groups()
        self.base = self.origin + path

    def get(self, path, **query):
        return self.http.get(self.base + path, params=query or None)

    def post(self, path, headers=None, **fields):
        form = {"csrf": self.csrf, "request_id": str(uuid4())} | fields
        return self.http.post(self.base + path, data=form, headers=headers)


def gated_call(agent, name="gated"):
    operation = agent.call("experiments.save", GOAL | {"name": name})
    assert operation.status == "pending_approval"
    return operation


def item_path(agent, operation):
    return f"/inbox/{agent.client_id}/{operation.operation_id}"


def claim(agent, session_id):
    who = {"provider_id": "example", "provider_display_name": "Example AI", "model_id": "example-1"}
    arguments = {"session_id": session_id, "actor_id": "planner", "reason": "Tuning the reach.", **who}
    result_of(agent.call("agent_conversation.claim", arguments))


def append(agent, session_id, text, **others):
    message = {"actor_id": "planner", "role": "assistant", "text": text, "redaction_applied": True}
    return result_of(agent.call("agent_conversation.append", {"session_id": session_id} | message | others))


def ask(agent, prompt, labels, **others):
    options = [{"id": f"id {label}", "label": label} for label in labels]
    return agent.call("people.ask_question", {"prompt": prompt, "options": options, **others})


def assign(agent, **others):
    task = {
        "title": "Check the arm's encoders",
        "description": "The misses point to an encoder offset. Please measure it on the real arm.",
        "actions": [{"id": "done", "label": "Done"}, {"id": "later", "label": "Not now", "skips_form": True}],
        "assign_to": {"users": ["owner"]},
        "form": FORM,
        "priority": "high",
        "context": {
            "bench": "Lab 2",
            "worst runs": [{"run": 17, "error_mm": 9.4, "failure": "missed"}, {"run": 3, "error_mm": 8.1}],
        },
    }
    return agent.call("people.create_task", task | others)


def fill(host):
    helper_id, _ = host.enroll("report writer")
    tools = [*EXPERIMENT_TOOLS, *TALKING, "grants.delegate"]
    agent = host.agent(tools, name="lab assistant", calls=40, size=1 << 14, runs=1000, delegates=[helper_id])
    narrower = terms(["evidence.read"], calls=5, size=2048, runs=0, duration_seconds=900)
    result_of(agent.call("grants.delegate", {"client_id": helper_id, "policy": narrower}))
    saved = prepared(agent, name="Reach the tray")
    tighter = {"name": "Reach the tray", "tolerance_m": 0.005, "experiment": saved["experiment"]}
    second = prepared(agent, **tighter, expected_revision=saved["revision"])
    for handles in (saved, second):
        start = {"preparation": handles["preparation"], "runs": 48, "seed": 7}
        sweep = {"sweep": {"goal_x": [0.24, 0.28, 0.32], "goal_z": [0.1, 0.2]}}
        started = result_of(agent.call("simulation.start", start | sweep, wait=True))
        result_of(agent.call("evidence.read", started))
    denied = agent.call("experiments.save", GOAL | {"task": "so101-push"})
    gated = agent.call("simulation.start", {"preparation": second["preparation"], "runs": 800, "seed": 7})
    ask(agent, "Which tolerance should the next batch use?", ["5 mm", "8 mm", "10 mm"], allow_freeform=True)
    claim(agent, "tray tuning")
    append(agent, "tray tuning", "At 5 mm the arm misses far more often. Shall I try a higher gain?")
    host.act("say", session_id="tray tuning", text="Yes, but check the encoders first.")
    assign(agent)
    append(agent, "tray tuning", "Waiting for the measurement.", role="status", data={"batches left": 2})
    return SimpleNamespace(agent=agent, denied=denied, gated=gated)
