"""Tools that the broker decides and records, and that their caller runs."""

from pathlib import Path
from typing import Any

from broker.arguments.contents import Files, read_contents
from broker.arguments.paths import resolve_arguments, tidied
from broker.config import Config
from broker.config.external import ExternalTool
from broker.config.upstreams import result_settings
from broker.domain.errors import SetupError, quoted
from broker.domain.facts import NamedFile
from broker.domain.tools import ToolSpec
from broker.gate.tool import Parsed, Tool
from broker.upstream.schema_checks import schema_fault
from broker.upstream.treatment import treated

_SHELL = "coding_agent.shell"
_FILE = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "written": {"type": "boolean"},
        "command": {"type": "integer"},
    },
    "required": ["path"],
}
_CODING_AGENT: dict[str, dict[str, Any]] = {
    _SHELL: {
        "description": "Run a shell line. `files` are those that it names, as found on the agent's machine.",
        "schema": {
            "type": "object",
            "properties": {
                "command": {"type": "string"},
                "cwd": {"type": "string"},
                "files": {"type": "array", "items": _FILE, "maxItems": 1000},
                "files_complete": {"type": "boolean", "description": "False if the look-up gave up."},
            },
            "required": ["command"],
        },
        "commands": ["command"],
    },
    "coding_agent.read": {
        "description": "Read, list or search files.",
        "arguments": {"paths": "strings"},
        "paths": ["paths"],
        "writes": False,
    },
    "coding_agent.write": {
        "description": "Create, change or delete files.",
        "arguments": {"paths": "strings", "content": "string"},
        "optional": ["content"],
        "paths": ["paths"],
        "redact": ["content"],
    },
    "coding_agent.fetch": {
        "description": "Fetch a page.",
        "arguments": {"url": "string"},
        "urls": ["url"],
        "writes": False,
    },
    "coding_agent.other": {
        "description": "Use any other tool of the agent's client, or of another MCP server.",
        "arguments": {"name": "string", "arguments": "object"},
        "optional": ["arguments"],
    },
}


def external_tools(config: Config) -> list[Tool]:
    tables = dict(config.external)
    for tool_id in tables:
        if (domain := tool_id.partition(".")[0]) in config.upstreams:
            message = f"broker.toml: {quoted(domain)} names both an upstream and external tools"
            raise SetupError("invalid_config", message, "rename one")
    if agent := config.coding_agent:
        shared = {"band": "standard", "timeout_s": agent.timeout_s}
        tables |= {name: ExternalTool.model_validate(table | shared) for name, table in _CODING_AGENT.items()}
    return [_tool(tool_id, table) for tool_id, table in tables.items()]


def _schema(table: ExternalTool) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for name, kind in table.arguments.items():
        own = {"type": "array", "items": {"type": kind[:-1]}} if kind.endswith("s") else {"type": kind}
        properties[name] = {**own, "type": [own["type"], "null"]} if name in table.optional else own
    required = [name for name in properties if name not in table.optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _tool(tool_id: str, table: ExternalTool) -> Tool:
    schema = table.input_schema or _schema(table)
    if fault := schema_fault(schema):
        raise SetupError("invalid_config", f"broker.toml: `schema` of {quoted(tool_id)} is unusable: {fault}")
    plain = ToolSpec(
        id=tool_id,
        description=table.description,
        input_schema=schema,
        band=table.band or "elevated",
        writes=table.writes is not False,
        discloses=True,
        labels=table.labels,
        external=True,
        **result_settings(table),
    )
    spec, arguments = treated(plain, table)

    def parse(sent: dict[str, Any]) -> Parsed:
        value = arguments.parse(sent)
        paths = resolve_arguments(value, spec.paths, None, elsewhere=True)
        found = (_files(value), value.get("files_complete", True)) if tool_id == _SHELL else (None, True)
        return Parsed(value, value, paths, read_contents(value, spec, *found))

    return Tool(spec=spec, parse=parse, report_within_s=table.timeout_s)


def _files(shell: dict[str, Any]) -> Files:
    """A caller that looked up none leaves the host to do so, on its own disk."""
    if "files" not in shell:
        return Path(tidied(shell["cwd"], "cwd")) if "cwd" in shell else None
    return [NamedFile(**file | {"path": tidied(file["path"], "files")}) for file in shell["files"]]
