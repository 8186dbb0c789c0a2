"""Loads the plug-ins that broker.toml names. Installing a package alone adds no tool."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from importlib.metadata import entry_points

from broker.domain.errors import SetupError, nearest, quoted
from broker.domain.tools import BUILTIN_DOMAINS
from broker.gate.tool import Tool

GROUP = "broker.tools"


def plugin_tools(names: Iterable[str], upstreams: Collection[str]) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for name in dict.fromkeys(names):
        for tool in _load(name):
            place = f"the plug-in {quoted(name)} has a tool {quoted(tool.spec.id)}"
            if not re.fullmatch(r"[a-z0-9-]+\.[A-Za-z0-9_.-]+", tool.spec.id):
                raise SetupError("invalid_plugin", f"{place}, which is not of the form `domain.name`")
            if tool.spec.domain in BUILTIN_DOMAINS or tool.spec.domain in upstreams or tool.spec.id in tools:
                raise SetupError("invalid_plugin", f"{place}, whose domain or name is taken")
            tools[tool.spec.id] = tool
    return list(tools.values())


def _load(name: str) -> list[Tool]:
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        message = f"broker.toml: `plugins` names {quoted(name)}, which no installed package provides"
        raise SetupError("invalid_plugin", message, nearest(name, installed.names))
    entry = installed[name]
    try:
        found = entry.load()
    except Exception as error:
        message = f"the plug-in {quoted(name)} failed to load: {quoted(repr(error), 400)}"
        raise SetupError("invalid_plugin", message) from None
    tools = list(found) if isinstance(found, list | tuple) else [found]
    if not all(isinstance(tool, Tool) for tool in tools):
        message = f"the plug-in {quoted(name)} is not a tool or a list of tools"
        raise SetupError("invalid_plugin", message, "make each with `@broker.plugin.tool`")
    # An approval given for one release of the package does not carry over to the next.
    return [replace(tool, origin=[entry.value, entry.dist and entry.dist.version]) for tool in tools]
