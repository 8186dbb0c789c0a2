"""Writes docs/reference.md and the JSON Schemas in schemas/ from the code. Run it with `make reference`."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from broker.api import openapi
from broker.api.routes import ROUTES
from broker.cli.main import main as command_line
from broker.cli.server import serving
from broker.config import Config
from broker.domain.bounds import Bounds
from broker.gate.tool import object_schema
from broker.host.host import Host, open_host
from broker.workspace import Workspace

ROOT = Path(__file__).parent.parent
Schema = dict[str, Any]

_BOUNDS = {"minimum": "≥ {}", "exclusiveMinimum": "> {}", "maximum": "≤ {}", "maxItems": "≤ {} items"}
_INTRODUCTION = """\
# Reference

Generated from the code by `make reference`. The same facts as JSON Schema are in `schemas/`: `tools.json`,
`openapi.json` and, for editors, `config.json`.

[Tools](#tools) · [Actions](#actions) · [Routes](#routes) · [Settings](#settings) · [Bounds](#bounds) ·
[Commands](#commands)
"""


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    cells = [[" ".join(str(cell).split()).replace("|", "\\|") for cell in row] for row in rows]
    lines = [f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *cells]]
    return "".join(lines) if cells else ""


def _resolved(schema: Schema, root: Schema) -> Schema:
    """Follows a `$ref`, and reads "this or null" as "this"."""
    if "$ref" in schema:
        target = root["$defs"][schema["$ref"].rpartition("/")[2]]
        return _resolved(target | {key: value for key, value in schema.items() if key != "$ref"}, root)
    if "anyOf" in schema:
        member = next(member for member in schema["anyOf"] if member.get("type") != "null")
        return _resolved(member | {key: value for key, value in schema.items() if key != "anyOf"}, root)
    return schema


def _fields(schema: Schema, root: Schema, prefix: str = "") -> Iterator[list[str]]:
    for name, member in schema.get("properties", {}).items():
        member, path = _resolved(member, root), prefix + name
        kind = " or ".join(f"`{value}`" for value in member.get("enum", ())) or member.get("type", "any")
        kind = kind if isinstance(kind, str) else " or ".join(kind)
        bounds = [text.format(member[key]) for key, text in _BOUNDS.items() if key in member]
        default = "required" if name in schema.get("required", ()) else ""
        if member.get("default") not in (None, [], {}, "") and not isinstance(member["default"], dict):
            default = f"`{json.dumps(member['default'])}`"
        yield [f"`{path}`", ", ".join([kind, *bounds]), default, member.get("description", "")]
        table = next(iter(member.get("patternProperties", {}).values()), member.get("additionalProperties"))
        for inner, suffix in ((member, "."), (member.get("items"), "[]."), (table, ".NAME.")):
            if isinstance(inner, dict) and path != "bounds":
                yield from _fields(_resolved(inner, root), root, path + suffix)


def _field_table(schema: Schema, first: str = "Argument") -> str:
    return _table([first, "Type", "Default", "Meaning"], _fields(schema, schema))


def _names(schema: Schema | None) -> str:
    return ", ".join(f"`{name}`" for name in (schema or {}).get("properties", ()))


def _body(schema: Schema) -> str:
    required = schema.get("required", ())
    names = (name for name in schema["properties"] if name != "schema_version")
    return ", ".join(f"`{name}{'' if name in required else '?'}`" for name in names)


def _commands(command: click.Command, context: click.Context) -> Iterator[list[str]]:
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            child = command.get_command(context, name)
            yield from _commands(child, click.Context(child, context, name))
        return
    words = [p.make_metavar(context) for p in command.params if isinstance(p, click.Argument)]
    options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
    flags = [flag for option in options for flag in (max(option.opts, key=len), *option.secondary_opts)]
    shown = " ".join(f"`{flag}`" for flag in flags if flag != "--root")
    yield [f"`{' '.join([context.command_path, *words])}`", shown, command.get_short_help_str(300)]


def _sections(host: Host) -> Iterator[str]:
    yield _INTRODUCTION
    yield "## Tools\n"
    for spec in (tool.spec for tool in host.registry.tools.values()):
        traits = [f"Band `{spec.band}`", *["writes"] * spec.writes, *["discloses"] * spec.discloses]
        traits += ["runs in the agent"] * spec.external
        yield f"### {spec.id}\n\n{spec.description}\n"
        yield f"{', '.join(traits)}. Result: {_names(spec.output_schema) or 'empty'}.\n"
        yield _field_table(spec.input_schema)
    yield "## Actions\n\nSent to `/v1/owner`. Those marked so are also a person's, at `/v1/person`.\n"
    for action in host.actions.known.values():
        yield f"### {action.name}{' (people too)' * action.for_people}\n\n{action.description}\n"
        yield _field_table(action.arguments.model_json_schema())
    yield "## Routes\n\nAll are POST."
    yield "`GET /v1/info`, `GET /v1/ready` and `GET /openapi.json` need no credential.\n"
    yield "A `?` marks an optional field.\n"
    rows = ([f"`{r.path}`", r.role, _body(object_schema(r.request)), r.summary] for r in ROUTES)
    yield _table(["Route", "Credential", "Body", "Purpose"], rows)
    yield "## Settings\n\nKeys of `broker.toml` in the workspace, read when the host starts.\n"
    yield _field_table(Config.model_json_schema(), "Key")
    yield "## Bounds\n\nKeys of `[bounds]` in `broker.toml`.\n"
    rows = (
        [f"`{f.name}`", f"{f.default:,}" if f.default else "None", f.metadata["description"]]
        for f in fields(Bounds)
    )
    yield _table(["Key", "Default", "Meaning"], rows)
    yield "## Commands\n\nEvery command takes `--root`, and `--help` explains its flags.\n"
    context = click.Context(command_line, info_name="broker")
    yield _table(["Command", "Flags", "Purpose"], _commands(command_line, context))


async def generate() -> dict[str, str]:
    """Each file's text, by its path in the repository."""
    with TemporaryDirectory() as folder:
        (workspace := Workspace.locate(folder)).config.write_text("[coding_agent]")
        async with open_host(workspace) as host, serving(host):
            specs = [tool.spec for tool in host.registry.tools.values()]
            schemas = {
                "tools": {
                    spec.id: {"input": spec.input_schema, "output": spec.output_schema} for spec in specs
                },
                "openapi": openapi.document(host.actions.known.values()),
                "config": Config.model_json_schema(),
            }
            return {
                "docs/reference.md": "\n".join(filter(None, _sections(host))),
                **{
                    f"schemas/{name}.json": json.dumps(value, indent=1) + "\n"
                    for name, value in schemas.items()
                },
            }


if __name__ == "__main__":
    for path, text in asyncio.run(generate()).items():
        (ROOT / path).write_text(text, "utf-8")
