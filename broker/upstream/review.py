"""What an upstream offers against what was accepted, and what to propose to the owner for it."""

import re
from typing import Any

from msgspec import Struct

from broker.arguments.schemas import Arguments
from broker.config.upstreams import Upstream, UpstreamTool
from broker.domain.digests import digest
from broker.upstream.pins import Definitions, Pins
from broker.upstream.tools import holds_paths, unusable

Proposals = dict[str, dict[str, Any]]

_PATH = re.compile(
    r"((file|dir|directory|folder|repo|source|src|destination|dest|target|input|output|local)_?)?paths?"
    r"|(\w+_)?(dir|directory|folder)|cwd"
)
_PATH_IF_ABOUT_FILES = {"source", "destination", "src", "dst"}
_SIGNS_OF_ELSEWHERE = {"owner", "bucket", "url", "method", "project_id"}
"""Beside one of these arguments, a `path` is not a file of this machine."""
_SENSITIVE = re.compile(
    r"(file_?|new_?)?contents?|edits|file_?text|(old|new)_?(text|str|string)"
    r"|(\w+_)?(password|passphrase|secret)|(api|private)_?key|((access|auth|api)_?)token"
)


class Review(Struct, frozen=True, kw_only=True):
    name: str
    digest: str
    """Of all that the server offered. Accepting names it, so only what the owner saw can be pinned."""
    tools: Definitions
    """The usable tools."""
    unusable: dict[str, str]
    new: list[str]
    changed: Definitions
    """The accepted definitions of the tools that have changed."""
    gone: list[str]
    from_schemas: Proposals
    """Paths and redactions."""
    from_hints: Proposals
    """Lower bands, on the server's word alone."""
    undeclared_paths: dict[str, list[str]]
    """Arguments that look like paths, and that the owner's own `paths` leave out."""

    @property
    def differs(self) -> bool:
        return bool(self.new or self.changed or self.gone)


def usable(offered: Definitions) -> tuple[Definitions, dict[str, str]]:
    faults = {name: fault for name, definition in offered.items() if (fault := unusable(name, definition))}
    return {name: definition for name, definition in offered.items() if name not in faults}, faults


def review(name: str, upstream: Upstream, pins: Pins, offered: Definitions, rules: str) -> Review:
    """`rules` is the text of the workspace's rules: what they read is never proposed for redaction."""
    tools, faults = usable(offered)
    new = [tool for tool in tools if tool not in pins.tools]
    changed = {t: old for t, old in pins.tools.items() if t in tools and digest(old) != digest(tools[t])}
    read_by_rules = set(re.findall(r'\binput\s*(?:\.|\[\s*"|\s+has\s+"?)\s*(\w+)', rules))
    from_schemas, from_hints, undeclared = {}, {}, {}
    for tool, definition in tools.items():
        own = upstream.tools.get(tool, UpstreamTool())
        owners = own.model_fields_set | upstream.model_fields_set
        if hinted := {key: value for key, value in _hinted(definition).items() if key not in owners}:
            from_hints[tool] = hinted
        if tool not in new and tool not in changed:
            continue
        arguments = Arguments(definition["inputSchema"])
        paths = _paths(tool, definition, arguments) if upstream.command else []
        guessed = {
            "paths": [path for path in paths if path not in (own.redact or ())],
            "redact": [
                field
                for field in arguments.shape.fields
                if _SENSITIVE.fullmatch(field.lower()) and field not in {*read_by_rules, *(own.paths or ())}
            ],
        }
        if proposal := {key: names for key, names in guessed.items() if names and key not in owners}:
            from_schemas[tool] = proposal
        if own.paths and (missed := [path for path in paths if path not in own.paths]):
            undeclared[tool] = missed
    return Review(
        name=name,
        digest=digest(offered),
        tools=tools,
        unusable=faults,
        new=new,
        changed=changed,
        gone=[tool for tool in pins.tools if tool not in tools],
        from_schemas=from_schemas,
        from_hints=from_hints,
        undeclared_paths=undeclared,
    )


def _hinted(definition: dict[str, Any]) -> dict[str, Any]:
    hints = definition.get("annotations", {})
    if hints.get("readOnlyHint"):
        return {"band": "read_only", "writes": False}
    if hints.get("destructiveHint") is False and hints.get("openWorldHint") is False:
        return {"band": "standard"}
    return {}


def _paths(tool: str, definition: dict[str, Any], arguments: Arguments) -> list[str]:
    fields = arguments.shape.fields
    if _SIGNS_OF_ELSEWHERE & fields.keys():
        return []
    about_files = re.search(r"(?<![a-z])(file|director|folder)", f"{tool} {definition.get('description')}")
    return [
        name
        for name in fields
        if (_PATH.fullmatch(name.lower()) or (about_files and name in _PATH_IF_ABOUT_FILES))
        and holds_paths(arguments, name)
    ]
