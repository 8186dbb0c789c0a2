"""Makes the gate's tools from an upstream's pins and the owner's settings."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from broker.arguments.contents import dialect_fault, load_readers, read_contents
from broker.arguments.fields import InvalidField, with_fields
from broker.arguments.paths import resolve_arguments
from broker.arguments.schemas import Arguments, Shape
from broker.config.upstreams import Upstream, UpstreamTool, result_settings
from broker.domain.digests import digest
from broker.domain.errors import Refusal, SetupError, invalid, nearest, quoted
from broker.domain.tools import CONTENT_KEYS, ToolSpec
from broker.gate.call import Work
from broker.gate.tool import Marker, Parsed, Tool, ToolError
from broker.upstream import offerings
from broker.upstream.bulk import text_of
from broker.upstream.faults import Oversized
from broker.upstream.offerings import PROMPT
from broker.upstream.pins import Definitions, Pins
from broker.upstream.schema_checks import schema_fault
from broker.upstream.supervisor import Supervisor, held_back

_ERROR_CHARACTERS = 500


def unusable(name: str, definition: dict[str, Any]) -> str | None:
    """Why a tool cannot stand behind the gate, if so."""
    if "prompt" in definition:
        return None
    if not re.fullmatch(r"[A-Za-z0-9_./:-]{1,128}", name):
        return "its name is not 1 to 128 of A-Z, a-z, 0-9 and `_./:-`"
    return schema_fault(definition.get("inputSchema"))


def holds_text(shape: Shape) -> bool:
    return "string" in shape.types or ("array" in shape.types and "string" in shape.items.types)


def upstream_tools(supervisor: Supervisor, upstream: Upstream, pins: Pins, folder: Path | None) -> list[Tool]:
    """Raises SetupError for a setting that names nothing, which would otherwise silently not apply."""
    for name in upstream.tools.keys() - {*pins.tools, *pins.absent}:
        message = f"broker.toml: the upstream {quoted(supervisor.name)} has no accepted tool {quoted(name)}"
        raise SetupError("invalid_config", message, nearest(name, pins.tools))
    return [
        _tool(supervisor, upstream, name, pins.tools, folder)
        for name, definition in offerings.tools_in(pins.tools).items()
        if "method" not in definition or offerings.is_on(name, upstream)
    ]


def spec_of(domain: str, upstream: Upstream, name: str, definition: dict[str, Any]) -> ToolSpec:
    own = upstream.tools.get(name, UpstreamTool())
    structured = {"structuredContent": definition["outputSchema"]} if "outputSchema" in definition else {}
    result = {"content": {"type": "array", "items": {"type": "object"}}, "isError": {"type": "boolean"}}
    spec = ToolSpec(
        id=f"{domain}.{name}",
        description=definition.get("description") or definition.get("title", ""),
        input_schema=definition["inputSchema"] | {"type": "object"},  # Clients refuse a list without it.
        output_schema={"type": "object", "properties": result | structured, "required": ["content"]},
        band=own.band or upstream.band or "elevated",
        writes=own.writes if own.writes is not None else upstream.writes is not False,
        discloses=True,
        **result_settings(upstream, own),
        labels=tuple(dict.fromkeys([*upstream.labels, *own.labels])),
        **_holdings(own),
    )
    if "method" not in definition:
        return spec
    # Clients ask for lists as they start, and for completions at each key, where no approval could serve.
    band = own.band or (upstream.band if name.endswith((".read", ".get")) else None) or "read_only"
    labels = own.labels if name == "prompts.list" else spec.labels
    paths = ("paths",) if name == "resources.read" else spec.paths
    return replace(spec, output_schema=None, band=band, writes=bool(own.writes), labels=labels, paths=paths)


def _holdings(own: UpstreamTool) -> dict[str, Any]:
    return {key: names for key in ("paths", "redact", *CONTENT_KEYS) if (names := getattr(own, key))}


def treated(spec: ToolSpec, own: UpstreamTool) -> tuple[ToolSpec, Arguments]:
    """With what the owner's table says of the arguments. Raises SetupError where that does not fit them."""
    spec = _typed(replace(spec, **_holdings(own)), own)
    arguments = Arguments(spec.input_schema)
    _check(spec, arguments)
    load_readers(spec)
    return spec, arguments


def _check(spec: ToolSpec, arguments: Arguments) -> None:
    for key in ("paths", "redact", *CONTENT_KEYS):
        for name in getattr(spec, key):
            place = f"broker.toml: `{key}` of {quoted(spec.id)} names {quoted(name)}"
            nested = key in CONTENT_KEYS and name not in arguments.shape.fields
            shape, steps = arguments.shape, name.split(".") if nested else [name]
            for step in steps:
                if step not in shape.fields:
                    hint = "give it a type in `fields`" if shape.free_form else nearest(step, shape.fields)
                    raise SetupError("invalid_config", f"{place}, which is no argument", hint)
                shape = shape.fields[step]
            if key != "redact" and shape.types and not holds_text(shape):
                raise SetupError("invalid_config", f"{place}, which is not a string or a list of strings")
            if key != "redact" and steps[0] in spec.redact:
                hint = f"{'a path' if key == 'paths' else 'what it holds'} is always decided and recorded"
                raise SetupError("invalid_config", f"{place}, which is also in `redact`", hint)
    if fault := dialect_fault(spec.sql):
        raise SetupError("invalid_config", f"broker.toml: `sql` of {quoted(spec.id)} {fault[0]}", fault[1])


def _typed(spec: ToolSpec, own: UpstreamTool) -> ToolSpec:
    place = f"broker.toml: `fields` of {quoted(spec.id)}"
    for name in own.fields:
        if name.partition(".")[0] in spec.redact:
            message = f"{place} names {quoted(name)}, which is also in `redact`"
            raise SetupError("invalid_config", message, "rules cannot read a redacted argument")
    try:
        return replace(spec, input_schema=with_fields(spec.input_schema, own.fields))
    except InvalidField as fault:
        raise SetupError("invalid_config", f"{place} {fault.args[0]}", fault.args[1]) from None


def _tool(
    supervisor: Supervisor, upstream: Upstream, name: str, pinned: Definitions, folder: Path | None
) -> Tool:
    own, definition = upstream.tools.get(name, UpstreamTool()), pinned[name]
    spec, own_pin = (
        _typed(spec_of(supervisor.name, upstream, name, definition), own),
        {name: digest(definition)},
    )
    method = definition.get("method")
    prompts = offerings.prompts_in(pinned) if method and name.startswith("prompts.") else {}
    prompt_pins = {key: {PROMPT + key: digest(pinned[PROMPT + key])} for key in prompts}
    if prompts and "name" in (fields := spec.input_schema["properties"]):
        named = fields | {"name": {"type": "string", "enum": [*prompts]}}
        spec = replace(spec, input_schema=spec.input_schema | {"properties": named})
    arguments = Arguments(spec.input_schema)
    _check(spec, arguments)
    load_readers(spec)
    timeout_s = own.timeout_s or upstream.timeout_s

    def pins_of(value: dict[str, Any]) -> dict[str, str]:
        if not method or "name" not in value:
            return own_pin
        if value["name"] not in prompts:
            raise invalid(f"there is no prompt {quoted(value['name'])}", nearest(value["name"], prompts))
        offerings.check_prompt_arguments(prompts[value["name"]], value)
        return own_pin | prompt_pins[value["name"]]

    def require_unchanged(pins: dict[str, str]) -> None:
        if changed := supervisor.first_held_back(pins):
            raise Refusal("unknown_tool", *held_back(supervisor.name, changed))

    def parse(sent: dict[str, Any]) -> Parsed:
        require_unchanged(own_pin)
        value = arguments.parse(sent)
        if method:
            require_unchanged(pins_of(value))
        if method == "resources/read":
            contents = read_contents(value, spec, folder)
            return Parsed(value, value, offerings.resolve_uri(value, folder), contents)
        paths = resolve_arguments(value, spec.paths, folder)
        return Parsed(value, value, paths, read_contents(value, spec, folder))

    async def work(work: Work, value: dict[str, Any]) -> object:
        if method == "prompts/list":
            return {
                "prompts": [
                    prompts[key] for key in prompts if not supervisor.first_held_back(prompt_pins[key])
                ]
            }
        sent_as, params = "tools/call", {"name": name, "arguments": value}
        if method:
            sent_as, params = offerings.request_of(definition, value)
        try:
            result = await supervisor.call(work, pins_of(value), sent_as, params, timeout_s)
        except Oversized:
            return Marker.TOO_LARGE
        if result.get("isError") and "content" in result:
            said = text_of(result)
            raise ToolError(quoted(said or "the tool reported an error", _ERROR_CHARACTERS)[1:-1], result)
        return result

    hints = definition.get("annotations")
    shown = {"title": definition.get("title") or (hints or {}).get("title"), "hints": hints, "method": method}
    origin = [upstream.origin, prompt_pins] if prompts else upstream.origin
    return Tool(spec=spec, parse=parse, work=work, effect="outside", origin=origin, shown=shown)
