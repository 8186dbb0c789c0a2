"""Snapshots of everything that users write against, taken from the running code."""

import dis
import inspect
import json
import typing
from contextlib import closing
from dataclasses import fields, is_dataclass

import click
import msgspec

from broker import client, guard, plugin
from broker.admin import role_rules, role_tests
from broker.api import openapi
from broker.audit import database
from broker.cli.main import main
from broker.config import Config
from broker.domain.tools import Catalog
from broker.mcp.free import free_tools
from broker.mcp.names import mcp_name
from broker.policy import annotations, tallies
from broker.policy.schema import actions_of, schema_text
from broker.review.testing import Case, Suite
from broker.workspace import Workspace
from tests.harness import write_workspace
from tests.ops.support import served

_OPAQUE = (plugin.Tool,)
"""A plug-in names this type, but what is in it belongs to the gate."""
_PUBLIC = (client, guard, plugin)
_KEPT = ("Item.is_assigned", "Item.is_for", "Item.rules_for", "User.same_as")
"""The only public methods of a type that the host defines. Release 0.1.0 had them."""


def snapshots(folder):
    """Each snapshot's text, by file name. Makes a workspace with every built-in tool in `folder`."""
    write_workspace(folder, "[coding_agent]\n")
    with served(Workspace.locate(folder)) as host:
        specs, actions = [tool.spec for tool in host.registry.tools.values()], host.actions.known

    documents = {
        "openapi.json": openapi.document(),
        "tools.json": _tools(specs),
        "actions.json": {
            name: {"for_people": action.for_people, "input_schema": action.arguments.model_json_schema()}
            for name, action in actions.items()
        },
        "config.json": Config.model_json_schema(),
        "cli.json": dict(commands(main, "broker")),
        "python.json": _python(),
        "names.json": {
            "rules": sorted(rule.id for rule in host.registry.policy.rules),
            "role_rules": sorted(rule.id for rule in role_rules.RoleRules({}).rules),
            "annotations": [*annotations.ANNOTATIONS, *annotations.LATER_ANNOTATIONS],
            "tally_keys": tallies._KEYS,
            "tally_values": [*tallies.PARTIES, *tallies._COSTS, *typing.get_args(tallies.Counts)],
            "columns": _audit_columns(),
        },
        "rule-tests.json": {
            "a file of policy tests": {"input_schema": Suite.model_json_schema()},
            "a policy test": {"input_schema": Case.model_json_schema()},
            "a file of roles' tests": {"input_schema": msgspec.json.schema(role_tests._Suite)},
        },
    }
    texts = {name: json.dumps(value, indent=1, sort_keys=True) + "\n" for name, value in documents.items()}
    return texts | {
        "schema.cedarschema": schema_text(actions_of(Catalog(tools=tuple(specs))), {}),
        "roles.cedarschema": role_rules.SCHEMA.read_text("utf-8"),
    }


def _tools(specs):
    tools = {
        spec.id: {
            "mcp_name": mcp_name(spec.id),
            "input_schema": spec.input_schema,
            "output_schema": spec.output_schema,
        }
        for spec in specs
    }
    for tool in free_tools(None):
        tools[tool["name"]] = {"mcp_name": tool["name"], "input_schema": tool["inputSchema"]}
    return tools


def _audit_columns():
    with closing(database.new_engine()) as connection:
        database.migrate(connection, 0, database.latest_version())
        query = "SELECT table_name || '.' || column_name FROM duckdb_columns() WHERE NOT internal ORDER BY 1"
        return [name for (name,) in connection.execute(query).fetchall()]


def commands(command, path):
    """Each command's path, with its options by every spelling and its arguments by position."""
    parameters = {}
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for parameter in command.params:
        described = {
            "required": parameter.required,
            "takes_value": not getattr(parameter, "is_flag", False),
            "repeats": parameter.multiple or parameter.nargs == -1,
        }
        if isinstance(parameter.type, click.Choice):
            described["choices"] = list(parameter.type.choices)
        if parameter in arguments:
            parameters[f"argument {arguments.index(parameter) + 1}"] = described
        else:
            parameters |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], described)
    yield path, parameters
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def _python():
    return signatures({f"{m.__name__}.{name}": getattr(m, name) for m in _PUBLIC for name in m.__all__})


def signatures(exported):
    """Each name's parameters, if it has any. Members go by their class's bare name, exported or not."""
    found = {path: None if thing in _OPAQUE else _parameters(thing) for path, thing in exported.items()}
    reached = [thing for thing in exported.values() if thing not in _OPAQUE]
    for thing in reached:
        members = _members(thing) if inspect.isclass(thing) else {}
        found |= {f"{thing.__name__}.{name}": _parameters(m, skip=1) for name, m in members.items()}
        for source in (thing, *members.values()):
            reached += [kind for kind in set(_given_by(source)) if kind not in (*reached, *_OPAQUE)]
    return found


def _members(kind):
    names = [name for name in dir(kind) if not name.startswith("_") or name in ("__enter__", "__exit__")]
    inherited = {name for base in kind.__mro__ if _is_foreign(base) for name in dir(base)}
    members = {name: getattr(kind, name, None) for name in names if name not in inherited}
    members = {name: member for name, member in members.items() if not _is_for_the_host(member)}
    if is_dataclass(kind):
        members |= {field.name: None for field in fields(kind) if not field.name.startswith("_")}
    for base in kind.__mro__ if issubclass(kind, Exception) else ():
        if inspect.isfunction(base.__init__):
            stores = (step for step in dis.get_instructions(base.__init__) if step.opname == "STORE_ATTR")
            members |= {step.argval: None for step in stores}
    return members


def _is_for_the_host(member):
    is_method = inspect.isfunction(member) or inspect.ismethod(member)
    return is_method and inspect.getmodule(member) not in _PUBLIC and member.__qualname__ not in _KEPT


def _is_foreign(kind):
    return kind.__module__.partition(".")[0] not in ("broker", "tests")


def _parameters(thing, skip=0):
    if not (inspect.isfunction(thing) or (inspect.isclass(thing) and not skip)):
        return None
    try:
        parameters = list(inspect.signature(thing).parameters.values())[skip:]
    except ValueError:
        return None
    described = {}
    for position, parameter in enumerate(parameters):
        variadic = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind)
        entry = {"required": parameter.default is parameter.empty and not variadic}
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            entry["position"] = position
        if isinstance(parameter.default, str | int | float):
            entry["default"] = parameter.default
        described[variadic or parameter.name] = entry
    return described


def _given_by(thing):
    """Our classes in what a function or a property returns, or in a class's fields."""
    thing = thing.fget if isinstance(thing, property) else thing
    if inspect.isclass(thing):
        hints = [hint for name, hint in typing.get_type_hints(thing).items() if not name.startswith("_")]
    elif inspect.isfunction(thing):
        hints = [typing.get_type_hints(thing).get("return")]
    else:
        return
    for hint in hints:
        hints += typing.get_args(hint)
        if inspect.isclass(hint) and not _is_foreign(hint):
            yield hint
