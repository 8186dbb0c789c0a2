"""What `broker upstream` shows of a server's tools: their settings, their changes, and what it proposes."""

import difflib
import json
from typing import Any

import click

from broker.cli.common import note, print_table, printable
from broker.config import load_config
from broker.domain.errors import quoted
from broker.domain.tools import CONTENT_KEYS, ToolSpec
from broker.upstream.offerings import prompts_in, tools_in
from broker.upstream.review import Proposals, Review
from broker.upstream.settings import configured
from broker.upstream.treatment import spec_of
from broker.workspace import Workspace

_SETTINGS = ["band", "writes", "labels", "paths", "redact"]


def print_tools(specs: list[ToolSpec]) -> None:
    keys = _columns(specs, {})
    print_table(["tool", *keys], [_row(spec, {}, keys) for spec in specs])


def propose(workspace: Workspace, review: Review, trusted: bool, *, confirmed: bool) -> Proposals:
    """Shows what accepting would mean, and returns the settings to write."""
    own = configured(load_config(workspace), review.name)
    hinted = review.from_hints if trusted else {}
    contents = review.contents if confirmed else {}
    settings = {
        tool: proposal
        for tool in review.tools
        if (proposal := hinted.get(tool, {}) | review.from_schemas.get(tool, {}) | contents.get(tool, {}))
    }
    print_changes(review, with_new=False)
    specs = {
        tool: spec_of(review.name, own, tool, definition)
        for tool, definition in tools_in(review.tools).items()
    }
    rows, keys = [], _columns(list(specs.values()), settings)
    for tool, spec in specs.items():
        row = _row(spec, settings.get(tool, {}), keys)
        rows.append([*row, "new" if tool in review.new else "changed" * (tool in review.changed)])
    print_table(["tool", *keys, ""], rows)
    if prompts := prompts_in(review.tools):
        note(f"Prompts: {', '.join(map(quoted, prompts))}.")
    if settings:
        note("* is proposed, and goes into broker.toml.")
    if hinted:
        note("A proposed band or `writes` rests on the server's own word. --ignore-hints leaves them out.")
    elif review.from_hints:
        count = len(review.from_hints)
        note(f"Tools that the server calls harmless: {count}. Only --trust-hints takes its word for that.")
    if review.new:
        note(f"`broker upstream diff {review.name}` shows all that a server's new tools tell an agent.")
    if review.excluded:
        note(f"Its table excludes {', '.join(map(quoted, review.excluded))}.")
    for tool in review.other_paths:
        note(f'`path` of {quoted(tool)} seems not to be a file. If it is one, set `paths = ["path"]`.')
    for tool, missed in review.undeclared_paths.items():
        note(f"warning: `paths` of {quoted(tool)} leaves out {', '.join(map(quoted, missed))}")
    for tool, held in ({} if confirmed else review.contents).items():
        declared = "; ".join(f"`{key}`: {', '.join(map(quoted, names))}" for key, names in held.items())
        note(f"With --yes, nothing is declared of what {quoted(tool)} seems to hold ({declared}).")
    for tool, names in review.unknown_dialect.items():
        note(
            f"{quoted(tool)} seems to take SQL in {quoted(names[0])}. `sql` declares that, with its dialect."
        )
    return settings


def _columns(specs: list[ToolSpec], proposals: Proposals) -> list[str]:
    """Few servers' tools hold each kind, so an empty column is left out."""
    proposed = {key for proposal in proposals.values() for key in proposal}
    used = [key for key in CONTENT_KEYS if key in proposed or any(getattr(spec, key) for spec in specs)]
    return [*_SETTINGS, *used]


def _row(spec: ToolSpec, proposal: dict[str, Any], keys: list[str]) -> list[str]:
    cells = (_cell(proposal.get(key, getattr(spec, key))) + "*" * (key in proposal) for key in keys)
    return [spec.id, *cells]


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return ",".join(f"{name}={dialect}" for name, dialect in value.items())
    return value if isinstance(value, str) else ",".join(value)


def print_changes(review: Review, *, with_new: bool) -> None:
    def lines(definition: dict[str, Any] | None) -> list[str]:
        text = json.dumps(definition, indent=2, sort_keys=True, ensure_ascii=False)
        return text.split("\n") if definition else []

    for tool in [*(review.new if with_new else ()), *review.changed]:
        click.secho(
            printable(f"{'changed' if tool in review.changed else 'new'}: {review.name}.{tool}"), bold=True
        )
        changes = difflib.unified_diff(
            lines(review.changed.get(tool)), lines(review.tools[tool]), lineterm=""
        )
        for line in list(changes)[2:]:
            click.secho(printable(line), fg={"+": "green", "-": "red"}.get(line[0]))
    for tool in review.gone:
        click.secho(printable(f"gone: {review.name}.{tool}"), bold=True)
    for tool, reason in review.unusable.items():
        click.echo(printable(f"left out: {review.name}.{tool}: {reason}"))


def changes_of(review: Review) -> dict[str, Any]:
    return {
        "new": {tool: review.tools[tool] for tool in review.new},
        "changed": {
            tool: {"accepted": old, "offered": review.tools[tool]} for tool, old in review.changed.items()
        },
        "gone": review.gone,
        "unusable": review.unusable,
    }
