"""The definitions that the owner accepted: `upstreams/NAME.json` in the workspace."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from broker.domain.errors import SetupError, quoted
from broker.upstream.faults import UpstreamFault
from broker.workspace import Workspace

Definitions = dict[str, dict[str, Any]]

_PINNED = ("title", "description", "inputSchema", "outputSchema", "annotations")


class Pins(msgspec.Struct, frozen=True):
    tools: Definitions = {}
    absent: tuple[str, ...] = ()
    """Tools that were dropped or are unusable. Their tables in broker.toml are no typos."""
    left_out: dict[str, str] = {}
    """The digests of the unusable tools. While one stays as it is, there is nothing to review."""
    version: Literal[1] = 1

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"


def by_name(listed: list[dict[str, Any]]) -> Definitions:
    found: Definitions = {}
    for tool in listed:
        definition = {key: tool[key] for key in _PINNED if key in tool}
        if found.setdefault(tool["name"], definition) != definition:
            raise UpstreamFault(f"it lists two different tools named {quoted(tool['name'])}")
    return found


def pins_file(workspace: Workspace, name: str) -> Path:
    return workspace.upstreams / f"{name}.json"


def secrets_folder(workspace: Workspace, name: str) -> Path:
    return workspace.upstreams / f"{name}.secrets"


def read_pins(workspace: Workspace, name: str) -> Pins | None:
    path = pins_file(workspace, name)
    try:
        return msgspec.json.decode(path.read_bytes(), type=Pins)
    except FileNotFoundError:
        return None
    except ValueError as error:
        hint = f"remove it, then run `broker upstream accept {name}`"
        raise SetupError("invalid_pins", f"{path} is damaged: {error}", hint) from None
