"""What the reviewer's commands share: which rules, against which tools."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any

import click
import msgspec

from broker.cli.common import printable, root_option
from broker.domain.errors import SetupError, invalid, nearest, quoted
from broker.domain.tools import Catalog
from broker.policy.engine import Policy, load_policy
from broker.policy.rules import SHIPPED
from broker.workspace import Workspace

READABLE_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class Candidate:
    workspace: Workspace
    policies: Path | None
    catalog_file: Path | None

    @property
    def folder(self) -> Path:
        # A mistyped root would otherwise pass every check, having no rules.
        if self.policies is None and not self.workspace.root.is_dir():
            message = f"there is no workspace at {quoted(self.workspace.root, 400)}"
            raise SetupError(
                "no_workspace", message, "name one with --root, or a folder of rules with --policies"
            )
        return self.policies or self.workspace.policies

    @cached_property
    def catalog(self) -> Catalog:
        if self.catalog_file is None:
            from broker.host.catalog import load_catalog

            return load_catalog(self.workspace)
        try:
            return msgspec.json.decode(self.catalog_file.read_text("utf-8-sig"), type=Catalog)
        except (ValueError, RecursionError) as error:
            message = f"{quoted(self.catalog_file, 400)} is not a catalog: {error}"
            raise invalid(message, "`broker policy catalog FILE` writes one") from None

    def load(self) -> Policy:
        return load_policy(self.folder, self.catalog)

    def place(self, file: str) -> str:
        """A file's name as an editor can open it."""
        return file if file.startswith(SHIPPED) else str(self.folder / file)


def candidate_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--root`, `--policies` and `--catalog`, and passes the command a `candidate`."""

    @root_option
    @click.option(
        "--policies",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="A folder of rules, in place of the workspace's.",
    )
    @click.option(
        "--catalog", type=READABLE_FILE, help="Tools from `policy catalog`, in place of the workspace's."
    )
    @wraps(command)
    def run(workspace: Workspace, policies: Path | None, catalog: Path | None, **options: Any) -> None:
        command(Candidate(workspace, policies, catalog), **options)

    return run


def kinds_of_change(*further: str) -> Callable[[click.Context, click.Parameter, tuple[str, ...]], set[str]]:
    """Reads `--fail-on`."""
    changes = ("denied", "allowed", "gated")
    known = (*changes, *further, "any")

    def read(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> set[str]:
        names = {name.strip().removeprefix("newly-") for value in values for name in value.split(",")}
        for name in sorted(names.difference(known)):
            raise click.BadParameter(f"{quoted(name)} is no kind of change; {nearest(name, known)}")
        return names.union(changes if "any" in names else ())

    return read


def say(text: str = "", *, indent: int = 0, **style: Any) -> None:
    """Prints anyone's text, line by line."""
    for line in text.expandtabs(4).split("\n"):
        click.secho(" " * indent + printable(line), **style)
