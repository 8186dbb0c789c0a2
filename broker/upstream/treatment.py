"""What a tool is to the gate: its pinned definition, with what the owner's table says of it."""

from typing import Any

from msgspec.structs import replace

from broker.arguments.contents import dialect_fault, load_readers
from broker.arguments.schemas import Arguments, Shape
from broker.config.upstreams import Upstream, UpstreamTool, result_settings
from broker.domain.errors import SetupError, nearest, quoted
from broker.domain.tools import CONTENT_KEYS, ToolSpec
from broker.upstream.fields import InvalidField, with_fields


def holds_text(shape: Shape) -> bool:
    return "string" in shape.types or ("array" in shape.types and "string" in shape.items.types)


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
