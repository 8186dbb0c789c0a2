"""Makes the gate's tools from an upstream's pins and the owner's settings."""

import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from broker.arguments.contents import read_contents
from broker.arguments.paths import resolve_arguments
from broker.config.upstreams import Upstream, UpstreamTool
from broker.domain.digests import digest
from broker.domain.errors import Refusal, SetupError, invalid, nearest, quoted
from broker.gate.call import Work
from broker.gate.tool import Marker, Parsed, Tool, ToolError
from broker.upstream import offerings
from broker.upstream.bulk import text_of
from broker.upstream.faults import Oversized
from broker.upstream.offerings import PROMPT, Json
from broker.upstream.pins import Definitions, Pins
from broker.upstream.schema_checks import schema_fault
from broker.upstream.supervisor import Supervisor
from broker.upstream.treatment import spec_of, treated

_ERROR_CHARACTERS = 500


def unusable(name: str, definition: dict[str, Any]) -> str | None:
    """Why a tool cannot stand behind the gate, if so."""
    if "prompt" in definition:
        return None
    if not re.fullmatch(r"[A-Za-z0-9_./:-]{1,128}", name):
        return "its name is not 1 to 128 of A-Z, a-z, 0-9 and `_./:-`"
    return schema_fault(definition.get("inputSchema"))


def upstream_tools(supervisor: Supervisor, upstream: Upstream, pins: Pins, folder: Path | None) -> list[Tool]:
    """Raises SetupError for a setting that names nothing, which would otherwise silently not apply."""
    for name in upstream.tools.keys() - {*pins.tools, *pins.absent}:
        message = f"broker.toml: the upstream {quoted(supervisor.name)} has no accepted tool {quoted(name)}"
        raise SetupError("invalid_config", message, nearest(name, pins.tools))
    return [
        _offering(_Pinned(supervisor, upstream, name, definition), pins.tools, folder)
        if "method" in definition
        else _tool(_Pinned(supervisor, upstream, name, definition), folder)
        for name, definition in offerings.tools_in(pins.tools).items()
        if "method" not in definition or offerings.is_on(name, upstream)
    ]


class _Pinned:
    """One accepted definition, and the way to its server."""

    def __init__(self, supervisor: Supervisor, upstream: Upstream, name: str, definition: Json) -> None:
        self.supervisor, self.name, self.definition = supervisor, name, definition
        self.own = upstream.tools.get(name, UpstreamTool())
        self.spec = spec_of(supervisor.name, upstream, name, definition)
        self.pin, self.origin = {name: digest(definition)}, upstream.origin
        self._timeout_s = self.own.timeout_s or upstream.timeout_s
        hints = definition.get("annotations")
        title = definition.get("title") or (hints or {}).get("title")
        self.shown = {"title": title, "hints": hints, "method": definition.get("method")}

    def require_unchanged(self, pins: dict[str, str]) -> None:
        if changed := self.supervisor.first_held_back(pins):
            raise Refusal("unknown_tool", *self.supervisor.why_held_back(changed))

    async def send(self, work: Work, pins: dict[str, str], method: str, params: Json) -> object:
        try:
            with self.supervisor.connection_for(work) as connection:
                result = await connection.call(work, pins, method, params, self._timeout_s)
        except Oversized:
            return Marker.TOO_LARGE
        if result.get("isError") and "content" in result:
            said = text_of(result)
            raise ToolError(quoted(said or "the tool reported an error", _ERROR_CHARACTERS)[1:-1], result)
        return result


def _tool(pinned: _Pinned, folder: Path | None) -> Tool:
    spec, arguments = treated(pinned.spec, pinned.own)

    def parse(sent: Json) -> Parsed:
        pinned.require_unchanged(pinned.pin)
        value = arguments.parse(sent)
        paths = resolve_arguments(value, spec.paths, folder)
        return Parsed(value, value, paths, read_contents(value, spec, folder))

    async def work(work: Work, value: Json) -> object:
        return await pinned.send(work, pinned.pin, "tools/call", {"name": pinned.name, "arguments": value})

    return Tool(spec=spec, parse=parse, work=work, origin=pinned.origin, shown=pinned.shown)


def _offering(pinned: _Pinned, accepted: Definitions, folder: Path | None) -> Tool:
    """One of the tools that stand for resources and prompts. Each prompt has a pin of its own."""
    spec, own, reads = pinned.spec, pinned.own, pinned.name == "resources.read"
    prompts = offerings.prompts_in(accepted) if pinned.name.startswith("prompts.") else {}
    prompt_pins = {key: {PROMPT + key: digest(accepted[PROMPT + key])} for key in prompts}
    if prompts and "name" in (fields := spec.input_schema["properties"]):
        named = fields | {"name": {"type": "string", "enum": [*prompts]}}
        spec = replace(spec, input_schema=spec.input_schema | {"properties": named})
    spec, arguments = treated(spec, own.model_copy(update={"paths": spec.paths}))

    def pins_of(value: Json) -> dict[str, str]:
        if "name" not in value:
            return pinned.pin
        if value["name"] not in prompts:
            raise invalid(f"there is no prompt {quoted(value['name'])}", nearest(value["name"], prompts))
        offerings.check_prompt_arguments(prompts[value["name"]], value)
        return pinned.pin | prompt_pins[value["name"]]

    def parse(sent: Json) -> Parsed:
        pinned.require_unchanged(pinned.pin)
        value = arguments.parse(sent)
        pinned.require_unchanged(pins_of(value))
        if reads:
            contents = read_contents(value, spec, folder)
            return Parsed(value, value, offerings.resolve_uri(value, folder), contents)
        paths = resolve_arguments(value, spec.paths, folder)
        return Parsed(value, value, paths, read_contents(value, spec, folder))

    async def work(work: Work, value: Json) -> object:
        if pinned.name != "prompts.list":
            return await pinned.send(work, pins_of(value), *offerings.request_of(pinned.definition, value))
        with pinned.supervisor.connection_for(work) as connection:
            return {
                "prompts": [prompts[k] for k in prompts if not connection.first_held_back(prompt_pins[k])]
            }

    origin = [pinned.origin, prompt_pins] if prompts else pinned.origin
    return Tool(spec=spec, parse=parse, work=work, origin=origin, shown=pinned.shown)
