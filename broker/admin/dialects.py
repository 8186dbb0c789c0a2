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
    own_keys: dict[str, Any]
    """What an entry has besides the command."""

    def settings(self, name: str, command: list[str]) -> dict[str, Any]:
        """Clients put a server's name into its tools' names, so they allow it few characters."""
        key = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "broker"
        return {self.servers_key: {key: {"command": command[0], "args": command[1:], **self.own_keys}}}

    def text(self, settings: dict[str, Any]) -> str:
        if self.file.endswith(".toml"):
            import tomlkit  # Every command of the CLI would pay for importing it.

            return tomlkit.dumps(settings)
        return json.dumps(settings, indent=2) + "\n"


DIALECTS = {
    "claude-code": Dialect(".mcp.json", "mcpServers", {"type": "stdio"}),
    # Codex begins its first turn without a server that is still starting, unless that is required.
    "codex": Dialect(".codex/config.toml", "mcp_servers", {"required": True, "startup_timeout_sec": 60}),
    "cursor": Dialect(".cursor/mcp.json", "mcpServers", {"type": "stdio"}),
    "vscode": Dialect(".vscode/mcp.json", "servers", {"type": "stdio"}),
    # Gemini's own default for a call. Without it `gemini mcp list` gives up early on a busy machine.
    "gemini": Dialect(".gemini/settings.json", "mcpServers", {"timeout": 600_000}),
}
