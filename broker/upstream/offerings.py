"""A server's resources, prompts and completions, defined as tools, to be pinned and governed alike."""

from pathlib import Path
from typing import Any

from broker.arguments.paths import resolve_arguments
from broker.arguments.uris import file_paths
from broker.config.upstreams import Upstream
from broker.domain.errors import invalid, nearest, quoted
from broker.upstream.faults import UpstreamFault
from broker.upstream.pins import Definitions

Json = dict[str, Any]

PROMPT = "prompt "
"""Begins the key of a prompt's own pin, so that one that changes holds back no other."""

_PINNED_OF_PROMPT = ("name", "title", "description", "arguments")
_TEXT = {"type": "string"}
_URI = {"type": "string", "maxLength": 8192}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}
_COMPLETING: Json = {"argument": _TEXT, "value": _TEXT, "arguments": _TEXTS}


def _serving(method: str, description: str, *required: str, **properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"method": method, "description": description, "inputSchema": schema}


# Owners have pinned these words, so a change to them holds the tool back.
_METHODS = {
    "resources.list": _serving(
        "resources/list", "List the server's resources, or its templates.", templates={"type": "boolean"}
    ),
    "resources.read": _serving(
        "resources/read",
        "Read one of the server's resources.",
        "uri",
        uri=_URI,
        paths={"type": "array", "items": _TEXT, "description": "The broker fills it in from a `file:` URI"},
    ),
    "resources.complete": _serving(
        "completion/complete",
        "Suggest values for a template.",
        "uri",
        "argument",
        "value",
        uri=_URI,
        **_COMPLETING,
    ),
    "prompts.list": _serving("prompts/list", "List the server's prompts, as they were accepted."),
    "prompts.get": _serving(
        "prompts/get", "Get one of the server's prompts.", "name", name=_TEXT, arguments=_TEXTS
    ),
    "prompts.complete": _serving(
        "completion/complete",
        "Suggest values for a prompt.",
        "name",
        "argument",
        "value",
        name=_TEXT,
        **_COMPLETING,
    ),
}


def is_on(name: str, upstream: Upstream) -> bool:
    return upstream.resources if name.startswith("resources.") else upstream.prompts


def with_offerings(tools: Definitions, prompts: list[Json], upstream: Upstream) -> Definitions:
    added = {name: definition for name, definition in _METHODS.items() if is_on(name, upstream)}
    for prompt in prompts:
        pinned = {key: prompt[key] for key in _PINNED_OF_PROMPT if key in prompt}
        added.setdefault(PROMPT + prompt["name"], {"prompt": pinned})
    for name in added.keys() & tools.keys():
        raise UpstreamFault(f"it has a tool named {quoted(name)}, so `resources` or `prompts` must stay off")
    return tools | added


def prompts_in(definitions: Definitions) -> dict[str, Json]:
    return {each["prompt"]["name"]: each["prompt"] for each in definitions.values() if "prompt" in each}


def tools_in(definitions: Definitions) -> Definitions:
    return {name: definition for name, definition in definitions.items() if "prompt" not in definition}


def check_prompt_arguments(prompt: Json, value: Json) -> None:
    declared = [argument["name"] for argument in prompt.get("arguments", ())]
    for name in [*value.get("arguments", ()), *filter(None, [value.get("argument")])]:
        if name not in declared:
            raise invalid(f"the prompt has no argument {quoted(name)}", nearest(name, declared))


def resolve_uri(value: Json, folder: Path | None) -> tuple[str, ...]:
    """Fills in `paths`. Where a link or `..` leads elsewhere, the URI becomes that of the file decided."""
    if "paths" in value:
        raise invalid("`paths` is the broker's to fill in", "give `uri` alone")
    if not (written := file_paths(value["uri"])):
        return ()
    value["paths"] = written
    paths = resolve_arguments(value, ["paths"], folder or Path("/"))
    if written[-1].startswith("/") and paths[0] != (written[0].rstrip("/") or "/"):
        value["uri"] = Path(paths[0]).as_uri()
    return paths


def request_of(definition: Json, value: Json) -> tuple[str, Json]:
    """The method and the parameters that stand for a call."""
    match method := definition["method"]:
        case "resources/list":
            return "resources/templates/list" if value.get("templates") else method, {}
        case "resources/read":
            return method, {"uri": value["uri"]}
        case "completion/complete":
            kind, key = ("ref/resource", "uri") if "uri" in value else ("ref/prompt", "name")
            argument = {"name": value["argument"], "value": value["value"]}
            context = {"context": {"arguments": value["arguments"]}} if "arguments" in value else {}
            return method, {"ref": {"type": kind, key: value[key]}, "argument": argument, **context}
    return method, value
