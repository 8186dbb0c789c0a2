"""`broker connect`: from a list of tools to an `mcpServers` entry, with the owner's consent between."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click
import msgspec
from click.core import ParameterSource

from broker.admin.consent import (
    allowed_tools,
    disclosure,
    proposed_limits,
    proposed_tasks,
    time_in_words,
    traits_in_words,
)
from broker.admin.dialects import DIALECTS
from broker.cli.as_person import as_owner
from broker.cli.common import note, print_json, require_consent
from broker.cli.endpoint import FILE
from broker.cli.lookup import Row
from broker.cli.owner import EVERYTHING
from broker.cli.values import DURATION, SIZE
from broker.client import Owner, Person, result_of
from broker.domain.errors import invalid, nearest, quoted
from broker.domain.grants import MAX_COUNT, Limits, grant_scope
from broker.domain.requests import ToolDescription
from broker.hooks.settings import FILES, SettingsFile, hook_settings
from broker.workspace import Workspace, make_folder

_CODING_S = 8 * 3600
_LONGEST_STEM = 200
_COUNT = click.IntRange(0, MAX_COUNT)


def _split(values: tuple[str, ...]) -> list[str]:
    return [name for value in values for name in value.replace(",", " ").split()]


def _tools(allow: tuple[str, ...], offer: Row, workspace: Workspace) -> list[ToolDescription]:
    known = {tool.id: tool for tool in msgspec.convert(offer["tools"], list[ToolDescription])}
    domains = {tool.domain for tool in known.values()}
    patterns = _split(allow)
    if not patterns:
        raise invalid("--allow names no tool", nearest("", (f"{domain}.*" for domain in domains)))
    if unknown := {pattern.partition(".")[0] for pattern in patterns} - domains - {"*"}:
        from broker.config import load_config  # Slow to import, and needed only to explain a mistake.

        for name in sorted(unknown & load_config(workspace).upstreams.keys()):
            message = f"the upstream {quoted(name)} has no accepted tools"
            raise invalid(message, f"run `broker upstream accept {name}` first")
    return allowed_tools(patterns, known)


def _require_known(resources: list[str], person: str | None, listed: Row) -> None:
    """The host checks these too, but only once the owner has consented and the client is enrolled."""
    reachable = {grant_scope(grant["grant_id"]) for grant in listed["grants"]}
    reachable |= {record[key] for record in listed["records"] for key in ("id", "revision")}
    for resource in resources:
        if resource.lower() not in reachable:
            hint = "use a record's id from the action `list`, or `grant:ID`"
            raise invalid(f"there is no record or grant {quoted(resource)}", hint)
    names = [name for known in listed["people"] for name in (known["name"], known["email"]) if name]
    if person is not None and person.strip().casefold() not in map(str.casefold, names):
        raise invalid(f"there is no person {quoted(person)}", nearest(person, names))


def _credential_for(workspace: Workspace, name: str) -> Path:
    stem = quote(name, safe="") if name.isprintable() and name == name.strip() else ""
    if not 0 < len(stem) <= _LONGEST_STEM:
        raise invalid(f"{quoted(name)} cannot be a client's name", "use a short one, such as `coder`")
    return workspace.credentials / f"{stem}.json"


def _enrolled(credential: Path, clients: list[Row]) -> Row | None:
    """The client whose credential an earlier `connect` of this name left."""
    if not credential.exists():
        return None
    with suppress(ValueError, KeyError, TypeError, StopIteration):
        client_id = json.loads(credential.read_text("utf-8-sig"))["id"]
        return next(client for client in clients if client["client_id"] == client_id)
    message = f"{quoted(credential, 400)} is not the credential of a client of this workspace"
    raise invalid(message, "remove it, or choose another name")


def _reach(grant: Row) -> list[str]:
    """Every receipt repeats `resources`, so a grant that could make no experiment adds nothing to them."""
    own = [grant_scope(grant["grant_id"])] if "experiments.save" in grant["capabilities"] else []
    return [*own, *grant["resources"]]


def _explain(name: str, tools: list[ToolDescription], policy: dict[str, Any], limits: Limits) -> list[str]:
    lines = [f"For {time_in_words(policy['duration_seconds'])}, {quoted(name)} may call:"]
    for tool in tools:
        lines.append(f"  {tool.id:<36} {traits_in_words(tool)}")
    lines.append(
        f"Limits: {limits.tool_calls:,} calls (--calls), {limits.transmission_bytes:,} bytes (--bytes),"
        f" {limits.simulation_runs:,} simulation runs (--runs)."
    )
    if policy["tasks"]:
        lines.append(f"Tasks: {', '.join(policy['tasks'])} (--task).")
    if policy["resources"]:
        lines.append(f"It also reaches {', '.join(map(quoted, policy['resources']))} (--resource).")
    if policy["on_behalf_of"]:
        lines.append(f"It acts for {quoted(policy['on_behalf_of'])}.")
    return lines + disclosure(tools, policy["transmission"], limits)


def _is_beside_host(party: Person) -> bool:
    return isinstance(party, Owner) and not party.connection.endpoint.failover


def _place(party: Person) -> list[str]:
    """The options with which the agent finds the host."""
    endpoint = party.connection.endpoint
    if _is_beside_host(party) or not endpoint.url:
        return ["--root", str(endpoint.workspace.root)]
    trust = ["--ca", str(endpoint.trusted.absolute())] if endpoint.trusted else []
    return ["--url", endpoint.url, *trust]


def give_hooks(dialect: str, command: list[str], entry: Row | None, file: SettingsFile | None) -> None:
    """`entry` is for the grant's other tools, which are served over MCP."""
    if entry:
        note(f"Put this in the project's {DIALECTS[dialect].file}:\n{DIALECTS[dialect].text(entry)}")
        command = [*command, "--server", *entry[DIALECTS[dialect].servers_key]]
    settings = hook_settings(dialect, [*command, "--client", dialect])
    if file is None:
        note(f"Put this in the project's {FILES[dialect]}, or pass --merge with that file:")
        print_json(settings)
    else:
        file.merge(settings)
        note(f"The hooks are in {file.name}. They apply from the client's next start.")
        if file.settings.get("disableAllHooks"):
            note("warning: that file has `disableAllHooks`, so no hook runs until you remove it")
    if dialect == "codex":
        note("Codex skips these hooks, and says nothing, until you trust them with its `/hooks` command.")


@click.command()
@click.argument("name")
@click.option(
    "--allow", multiple=True, required=True, help="Tools, such as 'files.*,git.git_log'. Repeatable."
)
@click.option(
    "--for",
    "duration_s",
    type=DURATION,
    default="1h",
    show_default=True,
    help="How long it lasts. With --hooks, 8h.",
)
@click.option(
    "--calls",
    type=_COUNT,
    metavar="N",
    help="The most tool calls. Default: 250 an hour, from 100 to 10,000; 8 times that with hooks.",
)
@click.option("--bytes", "size", type=SIZE, help="The most data sent to it. Default: 16 KiB for each call.")
@click.option(
    "--runs", type=_COUNT, metavar="N", help="The most simulation runs. Default: 10,000 if it simulates."
)
@click.option(
    "--task", "tasks", multiple=True, help="Default: all but so101-pick-place, if needed. Repeatable."
)
@click.option(
    "--resource", "resources", multiple=True, help="An existing record that it may reach. Repeatable."
)
@click.option("--on-behalf-of", help="The person that it acts for, who then approves its calls.")
@click.option(
    "--client", "dialect", type=click.Choice(list(DIALECTS)), help="Print the entry as this client spells it."
)
@click.option("--hooks", is_flag=True, help="Print hooks that govern the client's built-in tools.")
@click.option("--merge", type=FILE, help="Put the hooks into this settings file, and keep all else in it.")
@click.option("--yes", "-y", is_flag=True, help="Consent without being asked.")
@click.option("--json", is_flag=True, hidden=True, expose_value=False)
@as_owner
def connect(
    owner: Person,
    name: str,
    allow: tuple[str, ...],
    duration_s: int,
    calls: int | None,
    size: int | None,
    runs: int | None,
    tasks: tuple[str, ...],
    resources: tuple[str, ...],
    on_behalf_of: str | None,
    dialect: str | None,
    hooks: bool,
    merge: Path | None,
    yes: bool,
) -> None:
    """Give the MCP client NAME a grant, and print its `mcpServers` entry.

    Connecting NAME again replaces its grant, and keeps its credential and its records.
    """
    if merge and not hooks:
        raise click.UsageError("--merge needs --hooks")
    if hooks and dialect not in FILES:
        raise click.UsageError(f"--hooks needs --client {' or '.join(FILES)}")
    if hooks and not {pattern.partition(".")[0] for pattern in _split(allow)} & {"*", "coding_agent"}:
        raise click.UsageError("with --hooks, every tool is blocked unless you --allow 'coding_agent.*'")
    if hooks and click.get_current_context().get_parameter_source("duration_s") is ParameterSource.DEFAULT:
        duration_s = _CODING_S
    settings_file = SettingsFile(merge) if merge else None
    workspace = owner.connection.endpoint.workspace
    if _is_beside_host(owner):  # Another machine needs only a folder for the credential.
        workspace.require()
    credential = _credential_for(workspace, name)
    offer, listed = result_of(owner.act("discover")), result_of(owner.act("list", EVERYTHING))
    unchanged = "nothing was changed"
    if hooks and not any(tool["domain"] == "coding_agent" for tool in offer["tools"]):
        if not yes:
            require_consent("Add `[coding_agent]` to broker.toml?", f"no consent was given, so {unchanged}")
        result_of(owner.act("reload_tools", {"coding_agent": True}))
        note("Added `[coding_agent]` to broker.toml.")
        offer, unchanged = result_of(owner.act("discover")), "nothing was granted"
    tools = _tools(allow, offer, workspace)
    _require_known(_split(resources), on_behalf_of, listed)
    client = _enrolled(credential, listed["clients"])
    if client and client["name"] != name:  # As where the file system takes `Coder` for `coder`.
        message = f"{quoted(credential, 400)} is the credential of {quoted(client['name'])}"
        raise invalid(message, "give that name exactly, or choose another")
    client_id = client["client_id"] if client and not client["revoked"] else None
    earlier = [
        g for g in listed["grants"] if g["client_id"] == client_id and not (g["revoked"] or g["parent_id"])
    ]
    kept = [resource for grant in earlier for resource in _reach(grant)]
    limits = proposed_limits(tools, duration_s, calls, size, runs)
    policy = {
        "capabilities": [tool.id for tool in tools],
        "tasks": proposed_tasks(_split(tasks), tools, offer["tasks"]),
        "resources": _split(resources),
        "duration_seconds": duration_s,
        "transmission": limits.transmission_bytes > 0,
        "limits": msgspec.structs.asdict(limits),
        "on_behalf_of": on_behalf_of,
    }
    note("\n".join(_explain(name, tools, policy, limits)))
    if earlier:
        note("This replaces its earlier grant, whose records it keeps and whose unfinished work stops.")
    for other in listed["clients"]:
        if other["name"] == name and not other["revoked"] and other is not client:
            note(f"Another client of this name, {other['client_id']}, keeps its own credential and grants.")
    if not yes:
        require_consent("Give this grant?", f"no consent was given, so {unchanged}")

    if client_id is None:
        make_folder(workspace.credentials)
        if client:  # It was revoked, so its token is worthless.
            credential.unlink()
        enrolled = owner.act("enroll", {"name": name, "credential_file": str(credential)})
        client_id = result_of(enrolled)["client_id"]
    policy["resources"] = [*_split(resources), *kept]
    grant = result_of(owner.act("delegate", {"client_id": client_id, "policy": policy}))
    for old in earlier:
        result_of(owner.act("revoke", {"grant_id": old["grant_id"]}))
    granted = f"Granted {grant['grant_id']} until {grant['expires_at']}."
    # -P keeps the folder that the client starts in from supplying modules.
    place = [*_place(owner), "--credential", str(credential)]
    server, hook = ([sys.executable, "-P", "-m", "broker", command, *place] for command in ("mcp", "hook"))
    if dialect is None:
        if any(tool.external for tool in tools):
            note(f"For tools that run in your own program, give `Client` the file {quoted(credential, 400)}.")
        note(f"{granted} Put this in the client's configuration:")
        print_json({"mcpServers": {name: {"command": server[0], "args": server[1:]}}})
        return
    entry = DIALECTS[dialect].settings(name, server)
    if hooks:
        note(granted)
        give_hooks(dialect, hook, None if all(tool.external for tool in tools) else entry, settings_file)
    else:
        note(f"{granted} Put this in the project's {DIALECTS[dialect].file}:")
        click.echo(DIALECTS[dialect].text(entry).encode(), nl=False)
