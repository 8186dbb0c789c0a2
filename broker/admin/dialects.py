"""How each MCP client's configuration spells a server on stdio."""

import json
import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Dialect:
    file: str
    """Where a project keeps it."""
    servers_key: str
    typed: bool = False
    """Whether an entry names its transport."""

    def settings(self, name: str, command: list[str]) -> dict[str, Any]:
        """Clients put a server's name into its tools' names, so they allow it few characters."""
        entry = {"type": "stdio"} if self.typed else {}
        key = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "broker"
        return {self.servers_key: {key: {**entry, "command": command[0], "args": command[1:]}}}

    def text(self, settings: dict[str, Any]) -> str:
        if self.file.endswith(".toml"):
            import tomlkit  # Every command of the CLI would pay for importing it.

            return tomlkit.dumps(settings)
        return json.dumps(settings, indent=2) + "\n"


DIALECTS = {
    "claude-code": Dialect(".mcp.json", "mcpServers", typed=True),
    "codex": Dialect(".codex/config.toml", "mcp_servers"),
    "cursor": Dialect(".cursor/mcp.json", "mcpServers", typed=True),
    "vscode": Dialect(".vscode/mcp.json", "servers", typed=True),
    "gemini": Dialect(".gemini/settings.json", "mcpServers"),
}
