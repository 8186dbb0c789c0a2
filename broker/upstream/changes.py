"""Accepting and removing an upstream, worked out in full before anything is written."""

import shutil
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from broker.config.upstreams import Upstream, check_name
from broker.domain.digests import digest
from broker.gate.tool import Tool
from broker.upstream.address import folder_of
from broker.upstream.pins import Definitions, Pins, pins_file, read_pins, secrets_folder
from broker.upstream.review import Proposals, usable
from broker.upstream.settings import Settings, configured
from broker.upstream.supervisor import Supervisor
from broker.upstream.tools import upstream_tools
from broker.workspace import Workspace, make_folder, write_private


@dataclass(frozen=True)
class Served:
    """An upstream as the gate has it."""

    supervisor: Supervisor
    upstream: Upstream
    pins: Pins | None
    tools: list[Tool]

    @cached_property
    def digests(self) -> dict[str, str]:
        return {name: digest(each) for name, each in self.pins.tools.items()} if self.pins else {}


def served(workspace: Workspace, supervisor: Supervisor, upstream: Upstream, pins: Pins | None) -> Served:
    if pins:  # The table may have come to exclude a tool since it was accepted.
        kept = {name: definition for name, definition in pins.tools.items() if upstream.admits(name)}
        pins = replace(pins, tools=kept, absent=(*pins.absent, *sorted(pins.tools.keys() - kept.keys())))
    tools = upstream_tools(supervisor, upstream, pins, folder_of(upstream, workspace)) if pins else []
    return Served(supervisor, upstream, pins, tools)


class Change:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self.workspace, self.name = workspace, check_name(name)
        self.settings = Settings(workspace)
        self.after: Served | None = None
        """None if the upstream is removed."""
        self._file = pins_file(workspace, name)
        self._before = self._file.read_bytes() if self._file.exists() else None

    def accept(self, supervisor: Supervisor, offered: Definitions, proposals: Proposals) -> None:
        earlier = read_pins(self.workspace, self.name) or Pins()
        tools, faults = usable(configured(self.settings.config, self.name), offered)
        self.settings.fill(self.name, proposals)
        absent = tuple(sorted({*earlier.tools, *earlier.absent, *offered} - tools.keys()))
        pins = Pins(tools, absent, left_out={name: digest(offered[name]) for name in faults})
        self.after = served(self.workspace, supervisor, configured(self.settings.config, self.name), pins)

    def remove(self) -> None:
        if self.name in self.settings.config.upstreams or self._before is None:
            configured(self.settings.config, self.name)
            self.settings.remove(self.name)

    def write(self) -> None:
        """The settings go first, so that a crash never leaves a tool pinned without its paths."""
        self.settings.save()
        self._write_pins(self.after.pins.encode() if self.after and self.after.pins else None)

    def undo(self) -> None:
        self._write_pins(self._before)
        self.settings.restore()

    def finish(self) -> None:
        """What cannot be undone."""
        if self.after is None:
            shutil.rmtree(secrets_folder(self.workspace, self.name), ignore_errors=True)

    def _write_pins(self, content: bytes | None) -> None:
        if content is None:
            self._file.unlink(missing_ok=True)
        else:
            make_folder(self._file.parent)
            write_private(self._file, content)
