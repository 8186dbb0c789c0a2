"""What an upstream offers against what was accepted, and what to propose to the owner for it."""

import re
from typing import Any

from msgspec import Struct

from broker.arguments.schemas import Arguments
from broker.config.upstreams import Upstream, UpstreamTool
from broker.domain.digests import digest
from broker.upstream.pins import Definitions, Pins
from broker.upstream.tools import unusable
from broker.upstream.treatment import holds_text

Proposals = dict[str, dict[str, Any]]

_PATH = re.compile(
    r"((file|dir|directory|folder|repo|source|src|destination|dest|target|input|output|local)_?)?paths?"
    r"|(\w+_)?(dir|directory|folder)|cwd"
)
_PATH_IF_ABOUT_FILES = {"source", "destination", "src", "dst"}
_SIGNS_OF_ELSEWHERE = {"owner", "bucket", "url", "method", "project_id"}
"""Beside one of these arguments, a `path` is not a file of this machine."""
_ABOUT_OTHER_PATHS = re.compile(
    r"wiki|^(get|read|create|update|delete|move) pages?\b|\b(page|url|api|request|endpoint|route|json) ?path"
    r"|path (of|to) (the|a) (page|endpoint)|json pointer"
)
_ABOUT_THIS_MACHINE = re.compile(
    r"\b(file|director|disk|local\b|pdf|screenshot|image|export|upload|download)"
)
_SENSITIVE = re.compile(
    r"(file_?|new_?)?contents?|edits|file_?text|(old|new)_?(text|str|string)"
    r"|(\w+_)?(password|passphrase|secret)|(api|private)_?key|((access|auth|api)_?)token"
)
_URL = re.compile(r"(\w+_)?(url|uri|href)s?")
_EMAIL = re.compile(r"(\w+_)?e_?mails?(_address(es)?)?|b?cc")
_EMAIL_IF_ABOUT_MAIL = re.compile(r"(reply_)?to|recipients?")
_SQL = re.compile(r"sql(_\w+)?|\w+_sql")
_SQL_IF_ABOUT_SQL = re.compile(r"query|queries|statements?")
_COMMAND = re.compile(r"(shell|bash)_(command|cmd|script)|command_?line")
_COMMAND_IF_ABOUT_A_SHELL = re.compile(r"command|cmd")
_SIGNS_OF_A_SHELL = re.compile(r"(?<![a-z])(shell|bash|terminal)(?![a-z])")
_SIGNS_OF_DIALECT = {
    "postgres": r"postgres|supabase|\bneon\b|\bpg\b",
    "mysql": r"mysql|mariadb",
    "sqlite": r"sqlite",
    "duckdb": r"duckdb|motherduck",
    "snowflake": r"snowflake",
    "bigquery": r"bigquery",
    "tsql": r"\bt-?sql|mssql|sql server",
}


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
    contents: Proposals = {}
    """The keys of CONTENT_KEYS. What cannot be parsed is stopped, so these need the owner's confirmation."""
    unknown_dialect: dict[str, list[str]] = {}
    """Arguments that look like SQL, where nothing tells for which database."""
    excluded: list[str] = []
    """By `include_tools` or `exclude_tools`."""
    other_paths: list[str] = []
    """Tools whose `path` seems to name something other than a file, such as a wiki's page."""

    @property
    def differs(self) -> bool:
        return bool(self.new or self.changed or self.gone)


def usable(upstream: Upstream, offered: Definitions) -> tuple[Definitions, dict[str, str]]:
    offered = {name: definition for name, definition in offered.items() if upstream.admits(name)}
    faults = {name: fault for name, definition in offered.items() if (fault := unusable(name, definition))}
    return {name: definition for name, definition in offered.items() if name not in faults}, faults


def review(name: str, upstream: Upstream, pins: Pins, offered: Definitions, rules: str) -> Review:
    """`rules` is the text of the workspace's rules: what they read is never proposed for redaction."""
    tools, faults = usable(upstream, offered)
    new = [tool for tool in tools if tool not in pins.tools]
    changed = {t: old for t, old in pins.tools.items() if t in tools and digest(old) != digest(tools[t])}
    read_by_rules = set(re.findall(r'\binput\s*(?:\.|\[\s*"|\s+has\s+"?)\s*(\w+)', rules))
    from_schemas, from_hints, undeclared, contents, unknown_dialect = {}, {}, {}, {}, {}
    other_paths = []
    for tool, definition in tools.items():
        own = upstream.tools.get(tool, UpstreamTool())
        owners = own.model_fields_set | upstream.model_fields_set
        if hinted := {key: value for key, value in _hinted(definition).items() if key not in owners}:
            from_hints[tool] = hinted
        if (tool not in new and tool not in changed) or definition.keys() & {"method", "prompt"}:
            continue
        arguments = Arguments(definition["inputSchema"])
        paths = _paths(tool, definition, arguments) if upstream.command else []
        if "path" in paths and _is_other_path(tool, definition):
            paths.remove("path")
            other_paths += [tool] if own.paths is None else []
        declared = [
            *(own.urls or ()),
            *(own.emails or ()),
            *(own.sql or ()),
            *(own.commands or ()),
            *own.fields,
        ]
        read = {*read_by_rules, *(own.paths or ()), *(field.partition(".")[0] for field in declared)}
        guessed = {
            "paths": [path for path in paths if path not in (own.redact or ())],
            "redact": [
                field
                for field in arguments.shape.fields
                if _SENSITIVE.fullmatch(field.lower()) and field not in read
            ],
        }
        if proposal := {key: names for key, names in guessed.items() if names and key not in owners}:
            from_schemas[tool] = proposal
        if own.paths and (missed := [path for path in paths if path not in own.paths]):
            undeclared[tool] = missed
        taken = {*(own.redact or ()), *(own.paths or ()), *guessed["redact"], *paths}
        about = f"{tool} {definition.get('description', '')}".lower()
        held: dict[str, Any] = _contents(about, arguments, taken)
        held = {key: names for key, names in held.items() if names and key not in owners}
        if queries := held.pop("sql", None):
            if dialect := _dialect(f"{name} {about} {upstream.command}".lower()):
                held["sql"] = dict.fromkeys(queries, dialect)
            else:
                unknown_dialect[tool] = queries
        if held:
            contents[tool] = held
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
        contents=contents,
        unknown_dialect=unknown_dialect,
        excluded=[tool for tool in offered if not upstream.admits(tool)],
        other_paths=other_paths,
    )


def _hinted(definition: dict[str, Any]) -> dict[str, Any]:
    hints = definition.get("annotations", {})
    if hints.get("readOnlyHint"):
        return {"band": "read_only", "writes": False}
    if hints.get("destructiveHint") is False and hints.get("openWorldHint") is False:
        return {"band": "standard"}
    return {}


def _contents(about: str, arguments: Arguments, taken: set[str]) -> dict[str, list[str]]:
    fields = arguments.shape.fields
    words = {
        name: re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
        for name in fields
        if name not in taken and holds_text(fields[name])
    }

    def named(always: re.Pattern[str], also: re.Pattern[str] | None = None) -> list[str]:
        return [
            name for name, word in words.items() if always.fullmatch(word) or (also and also.fullmatch(word))
        ]

    return {
        "urls": named(_URL),
        "emails": named(_EMAIL, _EMAIL_IF_ABOUT_MAIL if "mail" in about else None),
        "sql": named(_SQL, _SQL_IF_ABOUT_SQL if re.search(r"sql|\bselect query", about) else None),
        # Beside `args`, a command is a program's name, and the line would hide what it is given.
        "commands": []
        if fields.keys() & {"args", "argv", "arguments"}
        else named(_COMMAND, _COMMAND_IF_ABOUT_A_SHELL if _SIGNS_OF_A_SHELL.search(about) else None),
    }


def _dialect(about: str) -> str | None:
    """The wrong dialect would misread a query, so there is no default."""
    named = [
        dialect for dialect, sign in _SIGNS_OF_DIALECT.items() if re.search(sign, about.replace("_", " "))
    ]
    return named[0] if len(named) == 1 else None


def _paths(tool: str, definition: dict[str, Any], arguments: Arguments) -> list[str]:
    fields = arguments.shape.fields
    if _SIGNS_OF_ELSEWHERE & fields.keys():
        return []
    about_files = re.search(r"(?<![a-z])(file|director|folder)", f"{tool} {definition.get('description')}")
    return [
        name
        for name in fields
        if (_PATH.fullmatch(name.lower()) or (about_files and name in _PATH_IF_ABOUT_FILES))
        and holds_text(fields[name])
    ]


def _is_other_path(tool: str, definition: dict[str, Any]) -> bool:
    """A file that is not declared escapes every path rule, so any word of files settles it."""
    argument = definition["inputSchema"].get("properties", {}).get("path")
    described = argument.get("description") if isinstance(argument, dict) else ""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", tool)
    about = f"{words} {definition.get('description')} {described}".lower()
    return bool(_ABOUT_OTHER_PATHS.search(about)) and not _ABOUT_THIS_MACHINE.search(about)
