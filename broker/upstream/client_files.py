"""Finds the servers in an MCP client's configuration file, and what else that client applies to them."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyjson5

from broker.domain.errors import invalid, quoted
from broker.upstream.variables import Syntax

_SERVERS = (
    "mcp/servers",
    "mcp.servers",
    "context_servers",
    "amp.mcpServers",
    "mcp_servers",
    "servers",
    "mcpServers",
)
_CLIENTS_FOLDERS = {
    ".vscode",
    ".cursor",
    ".gemini",
    ".codex",
    ".roo",
    ".zed",
    ".amp",
    ".amazonq",
    ".kilocode",
}
_DEEPEST = 200


@dataclass
class ClientFile:
    servers: dict[str, Any] = field(default_factory=dict)
    project: Path | None = None
    """The folder that the file belongs to. A user's own file has none."""
    syntax: Syntax = "braces"
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What VS Code asks its user for, by id."""
    switched_off: set[str] = field(default_factory=set)
    denied: dict[str, list[str]] = field(default_factory=dict)
    """For each server, the tools that are ruled out outside its own entry."""
    other_projects: list[str] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.project or Path.cwd()


def read_client_file(path: Path) -> ClientFile:
    path = path.absolute()
    document = _parse(path)
    is_geminis = path.parent.name == ".gemini" or path.name == "gemini-extension.json"
    found = ClientFile(
        servers=_servers(document),
        project=_project_of(path),
        syntax="none" if path.suffix == ".toml" else "shell" if is_geminis else "whole",
        inputs={
            str(each.get("id")): each
            for each in _at(document, "inputs", list) + _at(document, "mcp/inputs", list)
            if isinstance(each, dict)
        },
    )
    _add_claude_project(found, _at(document, "projects", dict))
    if path.name in (".mcp.json", ".claude.json"):
        _add_claude_permissions(found)
    _add_gemini_limits(found, document)
    if found.other_projects and not found.servers:
        hint = f"run this in the project's folder: {', '.join(quoted(p, 400) for p in found.other_projects)}"
        raise invalid(f"{path} has servers only for other projects", hint)
    if not found.servers:
        raise invalid(f"{path} has no `mcpServers`, `servers` or `mcp_servers` with a server in it")
    return found


def _parse(path: Path) -> Any:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise invalid(f"{path} is not UTF-8", "save it as UTF-8") from None
    try:
        return tomllib.loads(text) if path.suffix == ".toml" else pyjson5.decode(text, _DEEPEST)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise invalid(f"{path} is not TOML: {error}") from None
    except pyjson5.Json5DecoderException as error:  # Its text would quote what was read, secrets and all.
        said = re.sub(r"near (\d+)", lambda at: f"on line {_line_of(text, int(at[1]))}", error.message or "")
        raise invalid(f"{path} is not JSON: {said}") from None


def _line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _at(document: Any, place: str, kind: type) -> Any:
    """What stands at `place`, or an empty `kind`."""
    for step in place.split("/"):
        document = document.get(step) if isinstance(document, dict) else None
    return document if isinstance(document, kind) else kind()


def _servers(document: Any) -> dict[str, Any]:
    """A plug-in's file has its servers at the top, under no key."""
    servers = {name: entry for place in _SERVERS for name, entry in _at(document, place, dict).items()}
    top = document if isinstance(document, dict) else {}
    is_bare = all(isinstance(entry, dict) and {"command", "url"} & entry.keys() for entry in top.values())
    return servers or (top if is_bare else {})


def _names(document: Any, *places: str) -> list[str]:
    return [str(name) for place in places for name in _at(document, place, list)]


def _project_of(path: Path) -> Path | None:
    if path.parent.name in _CLIENTS_FOLDERS and path.parent.parent != Path.home():
        return path.parent.parent
    return path.parent if path.name in (".mcp.json", "gemini-extension.json") else None


def _add_claude_project(found: ClientFile, projects: dict[str, Any]) -> None:
    """Claude Code keeps the servers of all projects in one file, and uses those of the one that it is in."""
    with_servers = [folder for folder in projects if _at(projects[folder], "mcpServers", dict)]
    here = max((f for f in projects if Path.cwd().is_relative_to(f)), key=len, default=None)
    if len(with_servers) == 1 and not found.servers:
        here = with_servers[0]
    if here in with_servers:
        found.servers |= projects[here]["mcpServers"]
        found.project = Path(here)
    found.switched_off.update(_names(projects.get(here or ""), "disabledMcpServers"))
    found.other_projects = [folder for folder in with_servers if folder != here]


def _add_claude_permissions(found: ClientFile) -> None:
    ours = found.folder / ".claude"
    for path in (Path.home() / ".claude/settings.json", ours / "settings.json", ours / "settings.local.json"):
        settings = _parse(path) if path.is_file() else {}
        found.switched_off.update(_names(settings, "disabledMcpjsonServers"))
        for server in found.servers:
            prefix = "mcp__" + re.sub(r"[^A-Za-z0-9_-]", "_", server)
            for rule in _names(settings, "permissions/deny"):
                if rule in (prefix, f"{prefix}__*", "mcp__*"):
                    found.switched_off.add(server)
                elif rule.startswith(f"{prefix}__"):
                    found.denied.setdefault(server, []).append(rule.removeprefix(f"{prefix}__"))


def _add_gemini_limits(found: ClientFile, document: Any) -> None:
    found.switched_off.update(_names(document, "mcp/excluded", "excludeMCPServers"))
    if allowed := _names(document, "mcp/allowed", "allowMCPServers"):
        found.switched_off.update(found.servers.keys() - allowed)
    for server in found.servers:
        for tool in _names(document, "tools/exclude", "excludeTools"):
            own_name = tool.removeprefix(f"{server}__").removeprefix(f"mcp_{server}_")
            found.denied.setdefault(server, []).append(own_name)
