"""Edits the `[upstreams]` tables of broker.toml, leaving the owner's comments and layout as they are."""

import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import tomlkit

from broker.config import Config, load_config, parse_config
from broker.config.upstreams import Upstream, UpstreamTool, check_name
from broker.domain.errors import SetupError, nearest, quoted
from broker.workspace import Workspace, make_folder, write_private

_Edits = dict[tuple[str, ...], Mapping[str, Any]]
"""Keys to set, by the path of their table."""


def configured(config: Config, name: str) -> Upstream:
    if name not in config.upstreams:
        message = f"broker.toml has no upstream {quoted(name)}"
        raise SetupError("unknown_upstream", message, nearest(name, config.upstreams))
    return config.upstreams[check_name(name)]


class Settings:
    """A draft of broker.toml. Nothing changes on disk before `save`."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.config = load_config(workspace)
        self._original = self._on_disk()
        self._text = self._original.decode("utf-8-sig").replace("\r\n", "\n")

    def add(self, name: str, table: Mapping[str, Any]) -> None:
        if check_name(name) in self.config.upstreams:
            hint = f"choose another name, or run `broker upstream remove {name}` first"
            raise SetupError("upstream_exists", f"there is already an upstream {quoted(name)}", hint)
        self._set({("upstreams", name): table})

    def add_table(self, name: str, keys: Mapping[str, Any] | None = None) -> None:
        self._set({(name,): keys or {}})

    def remove_table(self, name: str) -> None:
        wanted, document = tomllib.loads(self._text), tomlkit.parse(self._text)
        del wanted[name], document[name]
        self._keep(wanted, [tomlkit.dumps(document)])

    def update(self, name: str, keys: Mapping[str, Any]) -> None:
        self._set({("upstreams", name): keys})

    def fill(self, name: str, proposals: Mapping[str, Mapping[str, Any]]) -> None:
        """Sets keys of tools, but none that the owner has set for the tool or its upstream."""
        upstream = configured(self.config, name)
        edits: _Edits = {}
        for tool, proposal in proposals.items():
            owners = upstream.model_fields_set | upstream.tools.get(tool, UpstreamTool()).model_fields_set
            if keys := {key: value for key, value in proposal.items() if key not in owners}:
                edits["upstreams", name, "tools", tool] = keys
        if edits:
            self._set(edits)

    def remove(self, name: str) -> None:
        wanted = tomllib.loads(self._text)
        document: Any = tomlkit.parse(self._text)
        del wanted["upstreams"][name], document["upstreams"][name]
        self._keep(wanted, [tomlkit.dumps(document)])

    def save(self) -> None:
        text = self._text.replace("\n", "\r\n") if b"\r\n" in self._original else self._text
        if text == self._original.decode("utf-8-sig"):
            return
        if self._on_disk() != self._original:
            raise SetupError("config_changed", "broker.toml was changed meanwhile", "run the command again")
        make_folder(self._workspace.root)
        write_private(self._workspace.config.resolve(), text.encode())

    def restore(self) -> None:
        write_private(self._workspace.config.resolve(), self._original)

    def _on_disk(self) -> bytes:
        return self._workspace.config.read_bytes() if self._workspace.config.exists() else b""

    def _set(self, edits: _Edits) -> None:
        wanted, new = tomllib.loads(self._text), set()
        for path, keys in edits.items():
            table = reduce(lambda outer, step: outer.setdefault(step, {}), path, wanted)
            new |= set() if table else {path}
            table.update(keys)
        # tomlkit misplaces a new table among dotted keys. At the end of the file it is safe.
        self._keep(wanted, (self._edited(edits, at_end) for at_end in (set(), new)))

    def _edited(self, edits: _Edits, at_end: set[tuple[str, ...]]) -> str:
        document, appendix = tomlkit.parse(self._text), tomlkit.document()
        for path, keys in edits.items():
            _put(appendix if path in at_end else document, path, keys)
        return tomlkit.dumps(document) + (f"\n{tomlkit.dumps(appendix)}" if at_end else "")

    def _keep(self, wanted: dict[str, Any], drafts: Iterable[str]) -> None:
        """Takes the first draft that means exactly what is wanted."""
        plain = tomlkit.dumps(wanted)
        config = parse_config(plain, self._workspace.config)
        for text in drafts:
            with suppress(tomllib.TOMLDecodeError):
                if {"upstreams": {}} | tomllib.loads(text) == {"upstreams": {}} | tomllib.loads(plain):
                    self.config, self._text = config, text
                    return
        hint = "give each upstream and tool a `[table]` of its own, in place of dotted keys"
        raise SetupError("invalid_config", "broker.toml cannot be edited as it is laid out", hint)


def _put(node: Any, path: tuple[str, ...], keys: Mapping[str, Any]) -> None:
    inline = False
    for index, step in enumerate(path):
        if step not in node:
            rest: Any = tomlkit.inline_table() if inline else tomlkit.table()
            rest.update({key: _inline(value) for key, value in keys.items()})
            for name in reversed(path[index + 1 :]):
                outer = tomlkit.inline_table() if inline else tomlkit.table(is_super_table=True)
                outer[name] = rest
                rest = outer
            node[step] = rest
            return
        node = node[step]
        inline = inline or isinstance(node, tomlkit.items.InlineTable)
    for key, value in keys.items():
        node[key] = _inline(value)


def _inline(value: Any) -> Any:
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array
    return value
