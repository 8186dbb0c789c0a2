#!/bin/sh
# Installs the real MCP servers that the tests put behind the gate, under .tools/. Needs Python and Node.
set -eu
cd "$(dirname "$0")/../.."

# They get an environment of their own, so that their requirements never move ours.
[ -x .tools/servers/bin/pip ] || "${PYTHON:-python3}" -m venv .tools/servers
.tools/servers/bin/pip install --quiet mcp-server-git==2026.10.19 mcp-server-time==2026.10.19
npm install --prefix .tools/filesystem --no-package-lock --no-audit --no-fund --ignore-scripts --save-exact \
    @modelcontextprotocol/server-filesystem@2026.8.31
npm install --prefix .tools/everything --no-package-lock --no-audit --no-fund --ignore-scripts --save-exact \
    @modelcontextprotocol/server-everything@2026.8.31
