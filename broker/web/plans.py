"""From someone's choices to the exact requests that would connect an agent. Nothing here acts."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote
from uuid import UUID, uuid5

from pydantic import Field

from broker.admin.consent import disclosure, expand_tools, time_in_words
from broker.admin.credentials import CredentialFile
from broker.admin.dialects import Dialect
from broker.admin.grants import Terms
from broker.config.models import StrictModel, validate
from broker.domain.actors import Actor
from broker.domain.bounds import MAX_GRANT_S
from broker.domain.errors import invalid, nearest, quoted
from broker.domain.grants import MAX_COUNT, Limits
from broker.domain.requests import OwnerRequest
from broker.host.host import Host

_READ = ("tasks.discover", "experiments.list", "experiments.read", "evidence.*", "artifacts.read")
_PREPARE = (*_READ, "experiments.save", "experiments.prepare")
_PRESETS = {"read": _READ, "prepare": _PREPARE, "simulate": (*_PREPARE, "simulation.start")}


class Choices(StrictModel):
    plan: UUID
    """Seeds the requests' UUIDs, so that the button and the commands send the same, and can be looked up."""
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


class Plan:
    def __init__(self, choices: Choices, host: Host, actor: Actor, *, from_afar: bool) -> None:
        self._choices, self._actor = choices, actor
        url = host.config.host.url if from_afar and not actor.is_owner else None
        self._place = ["--url", str(url).rstrip("/")] if url else ["--root", str(host.workspace.root)]
        enrolled = host.views.client(str(choices.recipient))
        if choices.recipient and (enrolled is None or enrolled.revoked):
            raise invalid("the recipient is not enrolled, or was revoked", "choose another")
        for task in choices.tasks:
            if task not in host.tasks:
                raise invalid(f"there is no task {quoted(task)}", nearest(task, host.tasks))
        self.name = enrolled.name if enrolled else choices.name
        self.read_only = enrolled.read_only if enrolled else choices.preset == "read"
        known = host.registry.tools
        wanted = _PRESETS.get(choices.preset, choices.tools)
        self.tools = [known[tool].spec for tool in expand_tools(wanted, known)]
        if not self.name:
            raise invalid("the new client needs a name")
        if not (enrolled or actor.is_owner or choices.credential_file):
            raise invalid("the new client needs a credential file", "give a path on your own machine")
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
        usual = host.workspace.credentials / f"{quote(self.name, safe='')}.json"
        self.credential = Path(choices.credential_file or usual)

        client = {"name": self.name, "credential_file": str(self.credential), "read_only": self.read_only}
        self.enroll = None if enrolled else self.request("enroll", **client)
        self.client_id = str(choices.recipient)
        if self.enroll:
            self.client_id = host.views.client_id_for(actor, str(self.enroll.request_id))
        self.delegate = self.request("delegate", client_id=self.client_id, policy=self.policy)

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

    def request(self, action: str, /, **arguments: Any) -> OwnerRequest:
        """Other terms are another request, and get another UUID."""
        request_id = uuid5(self._choices.plan, json.dumps([action, arguments]))
        return OwnerRequest(request_id=request_id, action=action, arguments=arguments)

    def command(self, request: OwnerRequest) -> str:
        lines = []
        if request is self.enroll:
            lines.append(shlex.join(["mkdir", "-p", "-m", "700", str(self.credential.parent)]))
        own = "" if self._actor.is_owner else ' --credential "$MY_CREDENTIAL"'
        lines.append(f"{shlex.join(['broker', 'owner', *self._place])}{own} --request - \\")
        # No line of indented JSON can be the bare word that ends the here-document.
        body = json.dumps({"action": request.action, "arguments": request.arguments}, indent=2)
        return "\n".join([*lines, f"  --request-id {request.request_id} <<'JSON'", body, "JSON"])

    def configuration(self, dialect: Dialect, pinned_grant: str | None) -> str:
        """Unless one is pinned, `broker mcp` follows the client's only live grant through every renewal."""
        # -P keeps the folder that the MCP client starts in from supplying modules.
        program = [sys.executable, "-P", "-m", "broker"] if "--root" in self._place else ["broker"]
        command = [*program, "mcp", *self._place, "--credential", str(self.credential)]
        command += ["--grant", pinned_grant] if pinned_grant else []
        return dialect.text(dialect.settings(self.name, command)).rstrip()
