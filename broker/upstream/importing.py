"""Reads the `mcpServers` JSON of MCP clients into upstreams' tables, with the secrets taken out."""

import json
import os
import re
import shutil
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from broker.config.models import validate
from broker.domain.errors import Refusal, SetupError, invalid, quoted
from broker.domain.tools import BUILTIN_DOMAINS
from broker.upstream.pins import secrets_folder
from broker.workspace import Workspace, expand_home, write_private

_SECRET_NAME = re.compile(
    r"token|secret|passw|passphrase|credential|cookie|bearer|api.?key|authorization"
    r"|(?<![a-z])(key|pass|pwd|pat|auth|dsn)(?![a-z])",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"://[^/@\s]*@"  # A URL with a user in it.
    r"|://.*[?&;][^=&]*(key|token|secret|passw|sig|auth)[^=&]*="
    r"|\b(bearer|basic) \S|password=|-----BEGIN"
    r"|(?<![a-z0-9])(?=[a-z]*[0-9])(?=[0-9]*[a-z])[a-z0-9]{20,}",  # A long run of letters and digits.
    re.IGNORECASE,
)
_PLAIN_HEADERS = {"accept", "accept-language", "content-type", "user-agent"}
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class Server(BaseModel):
    """An entry, in the spellings of the common clients. Their other keys concern only the client."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: str | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    server_url: str | None = Field(None, alias="serverUrl")
    http_url: str | None = Field(None, alias="httpUrl")
    headers: dict[str, str] = {}
    disabled: bool = False


@dataclass
class Draft:
    """An upstream's table, and the secrets that it points to."""

    name: str
    workspace: Workspace
    table: dict[str, Any] = field(default_factory=dict)
    secrets: dict[Path, str] = field(default_factory=dict)

    def argument(self, label: str, before: str, text: str) -> Any:
        """A secret follows a flag such as `--token`, or a name such as `TOKEN=`."""
        if re.fullmatch(r"-[\w-]+", before) and _SECRET_NAME.search(before) and not text.startswith("--"):
            return self.value(label, text, secret=True)
        if (named := re.match(r"[\w-]+=(?=[^=])", text)) and _SECRET_NAME.search(named[0]):
            return self.value(label, text, secret=True, prefix=named[0])
        return self.value(label, text, secret=False)

    def value(self, label: str, text: str, *, secret: bool, prefix: str = "") -> Any:
        """`${NAME}` of a secret stays a reference to the host's environment; any other is filled in now."""
        if scheme := re.match(r"(Authorization: ?)?(Bearer|Basic|Token) ", text):
            prefix = scheme[0]
        prefixed = {"prefix": prefix} if prefix else {}
        secret = secret or any(_SECRET_NAME.search(found[1]) for found in _VARIABLE.finditer(text))
        if secret and (whole := _VARIABLE.fullmatch(text, len(prefix))) and whole[2] is None:
            return {"env": whole[1], **prefixed}
        text = _VARIABLE.sub(_filled, text)
        if "${input:" in text:
            raise invalid(f"{quoted(label)} is typed in at the client, as `${{input:…}}`")
        is_path = text.startswith(("/", "~/", "./")) and os.path.lexists(expand_home(text))
        if is_path or len(text) < len(prefix) + 4 or text.lower() in ("true", "false", "none"):
            return text
        if not (secret or _SECRET_VALUE.search(text)):
            return text
        file = secrets_folder(self.workspace, self.name) / re.sub(r"[^\w-]", "_", label)
        while file in self.secrets:
            file = file.with_name(f"{file.name}_")
        self.secrets[file] = text.removeprefix(prefix)
        return {"file": str(file.relative_to(self.workspace.root)), **prefixed}

    def write_secrets(self) -> None:
        for file, secret in self.secrets.items():
            for folder in (self.workspace.root, self.workspace.upstreams, file.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private(file, secret.encode() + b"\n")


def _filled(variable: re.Match[str]) -> str:
    known = {"workspaceFolder": str(Path.cwd()), "userHome": str(Path.home()), **os.environ}
    if (value := known.get(variable[1], variable[2])) is None:
        raise invalid(f"the environment variable {quoted(variable[1])} is not set")
    return value


def read_servers(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise invalid(f"{path} is not UTF-8", "save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"{path} is not JSON: {error}", "remove any comments and trailing commas") from None
    servers = isinstance(document, dict) and (document.get("mcpServers") or document.get("servers"))
    if not isinstance(servers, dict):
        raise invalid(f"{path} has no `mcpServers` object with a server in it")
    return servers


def upstream_name(given: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", given.lower()).strip("-")[:40] or "server"
    return f"{name}-server" if name in BUILTIN_DOMAINS else name


def reason_to_skip(entry: Any) -> str | None:
    try:
        server = validate(Server, entry)
    except Refusal:
        return None  # `draft` says what is wrong.
    words = [Path(server.command or "").name, *server.args]
    if "broker" in words and {"mcp", "docs-mcp"} & set(words):
        return "it is the broker itself"
    return "it is disabled" if server.disabled else None


def draft(workspace: Workspace, name: str, entry: Any) -> Draft:
    """Relative paths are taken from the current folder, as the client would take them."""
    server, made = validate(Server, entry), Draft(name, workspace)
    if server.type == "sse":
        hint = "give its streamable HTTP URL, which often ends in /mcp"
        raise SetupError("invalid_config", "it uses the retired HTTP+SSE transport", hint)
    if server.command:
        program = _VARIABLE.sub(_filled, server.command)
        # The host may be started with another PATH.
        found = None if "PATH" in server.env or (server.cwd and "/" in program) else shutil.which(program)
        made.table["command"] = command = [str(Path(found).absolute()) if found else program]
        for index, (before, argument) in enumerate(pairwise(["", *server.args]), 1):
            command.append(made.argument(f"argument-{index}", before, argument))
        if any(arg and not arg.startswith("/") and os.path.lexists(arg) for arg in server.args):
            made.table["cwd"] = str(Path.cwd())
    if server.cwd:
        made.table["cwd"] = str(expand_home(_VARIABLE.sub(_filled, server.cwd)).absolute())
    if url := server.url or server.server_url or server.http_url:
        made.table["url"] = made.value("url", url, secret=False)
    if server.env:
        made.table["env"] = {
            key: made.value(key, text, secret=bool(_SECRET_NAME.search(key)))
            for key, text in server.env.items()
        }
    if server.headers:
        made.table["headers"] = {
            key: made.value(key, text, secret=key.lower() not in _PLAIN_HEADERS)
            for key, text in server.headers.items()
        }
    return made
