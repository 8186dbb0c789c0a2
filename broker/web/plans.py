"""From the owner's choices to the exact requests that would connect an agent. Nothing here acts."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote
from uuid import UUID, uuid5

from pydantic import Field

from broker.admin.consent import disclosure, time_in_words
from broker.admin.credentials import CredentialFile
from broker.admin.grants import Terms
from broker.config.models import StrictModel, validate
from broker.domain.bounds import MAX_GRANT_S
from broker.domain.errors import invalid, quoted
from broker.domain.grants import MAX_COUNT, Client, Grant, Limits, expand_tools
from broker.domain.times import from_text
from broker.domain.tools import ToolSpec
from broker.workspace import Workspace

_READ = ("tasks.discover", "experiments.list", "experiments.read", "evidence.*", "artifacts.read")
_PREPARE = (*_READ, "experiments.save", "experiments.prepare")
_PRESETS = {"read": _READ, "prepare": _PREPARE, "simulate": (*_PREPARE, "simulation.start")}


class Choices(StrictModel):
    plan: UUID
    """Seeds the requests' UUIDs, so that they stay the same while the returned ids are filled in."""
    recipient: UUID | None = None
    name: Annotated[str, Field(max_length=200)] = ""
    credential_file: CredentialFile | None = None
    on_behalf_of: str | None = None
    preset: Literal["read", "prepare", "simulate", "custom"]
    tools: list[str] = []
    tasks: list[str] = []
    resources: list[UUID] = []
    minutes: Annotated[int, Field(ge=1, le=MAX_GRANT_S // 60)]
    calls: Annotated[int, Field(ge=0, le=MAX_COUNT)]
    share: bool = False
    kibibytes: Annotated[int, Field(ge=0, le=MAX_COUNT // 1024)] = 0
    runs: Annotated[int, Field(ge=0, le=MAX_COUNT)] = 0
    client_id: UUID | None = None
    grant_id: UUID | None = None


@dataclass(frozen=True)
class Step:
    request_id: UUID
    command: str


class Plan:
    def __init__(
        self, choices: Choices, enrolled: Client | None, known: dict[str, ToolSpec], workspace: Workspace
    ) -> None:
        self._choices, self._workspace = choices, workspace
        self.name = enrolled.name if enrolled else choices.name
        self.is_new = enrolled is None
        self.read_only = enrolled.read_only if enrolled else choices.preset == "read"
        self.tools = [
            known[tool] for tool in expand_tools(_PRESETS.get(choices.preset, choices.tools), known)
        ]
        if not self.name:
            raise invalid("the new client needs a name")
        if not self.tools:
            raise invalid("a custom grant needs at least one tool")
        if self.read_only and any(tool.writes for tool in self.tools):
            raise invalid(f"{quoted(self.name)} is a read-only client", "choose tools that only read")
        simulates = any(tool.id == "simulation.start" for tool in self.tools)
        size = choices.kibibytes * 1024 if choices.share else 0
        self.limits = Limits(choices.calls, size, choices.runs if simulates else 0)
        self.duration = time_in_words(choices.minutes * 60)
        self.disclosure = disclosure(self.tools, choices.share, self.limits)
        self.policy = self._policy()
        self.client_id = choices.recipient or choices.client_id
        self.grant_id = choices.grant_id
        usual = workspace.credentials / f"{quote(self.name, safe='')}.json"
        self.credential = Path(choices.credential_file or usual)

    def _policy(self) -> dict[str, Any]:
        choices, limits = self._choices, self.limits
        policy = {
            "capabilities": [tool.id for tool in self.tools],
            "resources": [str(resource) for resource in choices.resources],
            "tasks": choices.tasks,
            "duration_seconds": choices.minutes * 60,
            "transmission": choices.share,
            "limits": {name: getattr(limits, name) for name in limits.__struct_fields__},
            **({"on_behalf_of": choices.on_behalf_of} if choices.on_behalf_of else {}),
        }
        validate(Terms, policy)
        return policy

    def is_for(self, client: Client) -> bool:
        return (client.name, client.read_only) == (self.name, self.read_only)

    def has_terms_of(self, grant: Grant) -> bool:
        seconds = (from_text(grant.expires_at) - from_text(grant.created_at)) // 1000
        terms = {
            "capabilities": list(grant.capabilities),
            "resources": list(grant.resources),
            "tasks": list(grant.tasks),
            "duration_seconds": seconds,
            "transmission": grant.transmission,
            "on_behalf_of": grant.on_behalf_of,
        }
        return grant.limits == self.limits and all(self.policy.get(name) == terms[name] for name in terms)

    def steps(self) -> dict[str, Step]:
        steps = {}
        if self.is_new:
            terms = {"name": self.name, "credential_file": str(self.credential), "read_only": self.read_only}
            folder = shlex.join(["mkdir", "-p", "-m", "700", str(self.credential.parent)])
            steps["enroll"] = self._step("enroll", terms, f"{folder}\n")
        delegate = {"client_id": str(self.client_id or "CLIENT_ID"), "policy": self.policy}
        steps["delegate"] = self._step("delegate", delegate)
        for action, step in list(steps.items()):
            steps[f"status of {action}"] = self._step("status", {"request_id": str(step.request_id)})
        steps["revoke"] = self._step("revoke", {"grant_id": str(self.grant_id or "GRANT_ID")})
        return steps

    def _step(self, action: str, arguments: dict[str, Any], before: str = "") -> Step:
        # Other terms are another request, and get another UUID. Filling in the client's id changes neither.
        same = arguments | {"client_id": self.name} if action == "delegate" and self.is_new else arguments
        request_id = uuid5(self._choices.plan, json.dumps([action, same]))
        words = ["broker", "owner", "--root", str(self._workspace.root), "--request", "-"]
        # No line of indented JSON can be the bare word that ends the here-document.
        body = json.dumps({"action": action, "arguments": arguments}, indent=2)
        command = f"{shlex.join(words)} \\\n  --request-id {request_id} <<'JSON'\n{body}\nJSON"
        return Step(request_id, before + command)

    def mcp_configuration(self) -> str | None:
        if not (self.client_id and self.grant_id):
            return None
        # -P keeps the folder that the MCP client starts in from supplying modules.
        arguments = ["-P", "-m", "broker", "mcp", "--root", str(self._workspace.root)]
        arguments += ["--credential", str(self.credential), "--grant", str(self.grant_id)]
        return json.dumps(
            {"mcpServers": {self.name: {"command": sys.executable, "args": arguments}}}, indent=2
        )
