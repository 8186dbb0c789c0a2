"""Edits the `[upstreams]` tables of broker.toml, leaving the owner's comments and layout as they are."""

from collections.abc import Mapping
from typing import Any

import tomlkit

from broker.config import Config, load_config, parse_config
from broker.config.upstreams import Upstream, check_name
from broker.domain.errors import SetupError, nearest, quoted
from broker.workspace import Workspace, write_private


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
        document = tomlkit.parse(self._text)
        _put(document, ["upstreams", name], table)
        self._keep(document)

    def fill(self, name: str, proposals: Mapping[str, Mapping[str, Any]]) -> None:
        """Sets keys of tools, but none that the owner has set for the tool or its upstream."""
        upstream, document = configured(self.config, name), tomlkit.parse(self._text)
        for tool, proposal in proposals.items():
            owners = upstream.model_fields_set | getattr(upstream.tools.get(tool), "model_fields_set", set())
            if keys := {key: value for key, value in proposal.items() if key not in owners}:
                _put(document, ["upstreams", name, "tools", tool], keys)
                # tomlkit loses its way in a table that is written in several places, unless it reads it anew.
                document = tomlkit.parse(tomlkit.dumps(document)) if _is_scattered(document) else document
        self._keep(document)

    def remove(self, name: str) -> None:
        document: Any = tomlkit.parse(self._text)
        del document["upstreams"][name]
        self._keep(document)

    def save(self) -> None:
        text = self._text.replace("\n", "\r\n") if b"\r\n" in self._original else self._text
        if text == self._original.decode("utf-8-sig"):
            return
        if self._on_disk() != self._original:
            raise SetupError("config_changed", "broker.toml was changed meanwhile", "run the command again")
        self._workspace.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(self._workspace.config.resolve(), text.encode())

    def restore(self) -> None:
        write_private(self._workspace.config.resolve(), self._original)

    def _on_disk(self) -> bytes:
        return self._workspace.config.read_bytes() if self._workspace.config.exists() else b""

    def _keep(self, document: tomlkit.TOMLDocument) -> None:
        text = tomlkit.dumps(document)
        self.config, self._text = parse_config(text, self._workspace.config), text


def _is_scattered(document: Any) -> bool:
    tables = [document["upstreams"], *document["upstreams"].values()]
    return not all(isinstance(table, tomlkit.items.AbstractTable) for table in tables)


def _put(node: Any, path: list[str], keys: Mapping[str, Any]) -> None:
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
