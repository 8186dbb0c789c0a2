"""`broker upstream`: puts MCP servers behind the gate, with the host running or not."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from broker.cli.as_person import as_owner, is_at_workspace
from broker.cli.common import (
    json_option,
    note,
    print_json,
    print_table,
    printable,
    require_consent,
    root_option,
)
from broker.cli.upstream_editor import UpstreamEditor, editor_for, open_editor
from broker.cli.upstream_login import log_in, login, logout
from broker.cli.upstream_review import changes_of, print_changes, print_tools, propose
from broker.client import Person
from broker.config import Config, load_config
from broker.domain.errors import BrokerError, invalid, nearest, quoted
from broker.domain.tools import BANDS
from broker.upstream import importing
from broker.upstream.client_files import ClientFile, read_client_file
from broker.upstream.offerings import tools_in
from broker.upstream.pins import read_pins
from broker.upstream.review import Proposals, Review
from broker.upstream.secrecy import names_a_secret
from broker.upstream.settings import Settings, configured
from broker.upstream.treatment import spec_of
from broker.upstream.variables import Filled
from broker.workspace import Workspace

_NONE_YET = "there are no upstreams; `broker upstream import` or `add` makes one"


def _consent_options(command: Callable[..., Any]) -> Callable[..., Any]:
    yes = click.option("--yes", "-y", is_flag=True, help="Accept without being asked. Lowers no band.")
    trust = click.option(
        "--trust-hints/--ignore-hints",
        "hints",
        default=None,
        help="Whether the server's own hints may lower bands. Default: only if you confirm them.",
    )
    return yes(trust(root_option(command)))


@click.group()
def upstream() -> None:
    """Put MCP servers behind the gate. Each command works with the host running or stopped."""
    # A failure is reported once, as the command's error.
    logging.getLogger("broker.upstream").setLevel(logging.ERROR)


upstream.add_command(login)
upstream.add_command(logout)


@upstream.command()
@click.argument("name")
@click.argument("command", nargs=-1)
@click.option("--url", help="An HTTP endpoint, in place of COMMAND.")
@click.option("--oauth", is_flag=True, help="Log in to --url with OAuth.")
@click.option("--per-user", is_flag=True, help="As --oauth, and each person links an account of their own.")
@click.option(
    "--env", "variables", multiple=True, metavar="NAME[=VALUE]", help="NAME alone is a host's secret."
)
@click.option("--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="VALUE may be ${VARIABLE}.")
@click.option("--ca", type=click.Path(dir_okay=False, exists=True), help="Certificates to trust for --url.")
@click.option("--cwd", type=click.Path(file_okay=False, exists=True), help="Where COMMAND starts.")
@click.option("--band", type=click.Choice(BANDS), help="For all its tools. Default: elevated.")
@click.option("--label", "labels", multiple=True, help="For all its tools, such as private or outbound.")
@_consent_options
def add(
    workspace: Workspace,
    name: str,
    command: tuple[str, ...],
    url: str | None,
    oauth: bool,
    per_user: bool,
    variables: tuple[str, ...],
    headers: tuple[str, ...],
    ca: str | None,
    cwd: str | None,
    band: str | None,
    labels: tuple[str, ...],
    yes: bool,
    hints: bool | None,
) -> None:
    """Add a server to broker.toml, and accept its tools.

    \b
    broker upstream add files -- mcp-server-filesystem /srv/notes
    broker upstream add tickets --url https://example.com/mcp --header 'Authorization: Bearer ${TOKEN}'
    """
    if bool(command) == bool(url):
        raise click.UsageError("give either `-- COMMAND [ARGUMENTS]` or --url")
    if not all(":" in header for header in headers):
        raise click.UsageError("write a --header as 'NAME: VALUE'")
    entry = {
        "command": command[0] if command else None,
        "args": command[1:],
        "cwd": cwd,
        "env": dict(variable.split("=", 1) for variable in variables if "=" in variable),
        "url": url,
        "headers": {key.strip(): text.strip() for key, text in (header.split(":", 1) for header in headers)},
    }
    source = ClientFile({name: entry})
    draft = importing.draft(workspace, name, source, name, partial(_input, source, yes))
    for variable in variables:
        if "=" not in variable:
            draft.table.setdefault("env", {})[variable] = {"env": variable}
    given = {"ca": ca and str(Path(ca).absolute()), "band": band, "labels": labels}
    given["oauth"] = "per-user" if per_user else "shared" if oauth else None
    draft.table |= {key: value for key, value in given.items() if value}
    _write(workspace, draft)
    pinned = read_pins(workspace, name)  # A table that was deleted by hand leaves its pins.
    try:
        if oauth or per_user:
            log_in(workspace, name)
        _end_with(_accept(workspace, [name], yes, hints).faults)
    except BaseException:
        if read_pins(workspace, name) == pinned:
            _take_back(workspace, draft)
        raise


@upstream.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--only", multiple=True, metavar="NAME", help="Import only this server. Repeatable.")
@_consent_options
def import_servers(
    workspace: Workspace, file: Path, only: tuple[str, ...], yes: bool, hints: bool | None
) -> None:
    """Add the servers of a client's configuration FILE, and accept their tools. FILE is not changed."""
    source, names, faults = read_client_file(file), [], []
    ask = cache(partial(_input, source, yes))
    for folder in source.other_projects:
        note(f"skipped the servers of the project {quoted(folder, 400)}: run this there to import them")
    for given in set(only) - source.servers.keys():
        raise invalid(f"{file} has no server {quoted(given)}", nearest(given, source.servers))
    for given in only or source.servers:
        if reason := importing.reason_to_skip(source, given):
            note(f"skipped {quoted(given)}: {reason}")
            continue
        try:
            draft = importing.draft(workspace, importing.upstream_name(given), source, given, ask)
            if not _is_written(workspace, draft):
                _write(workspace, draft)
            if draft.unread:
                note(f"  not read, of {quoted(given)}: {', '.join(map(quoted, draft.unread))}")
            if draft.unset:
                note(f"  not set here, and so left out: {', '.join(map(quoted, draft.unset))}")
            names.append(draft.name)
        except BrokerError as error:
            faults.append(f"{quoted(given)} was not imported: {error}")
    accepted, refused = _accept(workspace, names, yes, hints)
    if accepted:
        allowed = ",".join(f"{name}.*" for name in accepted)
        note(f"Next: broker connect NAME --allow '{allowed}' --for 8h")
        note(f"Its entry replaces these servers in {file}. One that stays there bypasses the gate.")
    _end_with(faults + refused)


def _is_written(workspace: Workspace, draft: importing.Draft) -> bool:
    """Whether an earlier import left this very server, so that importing can be repeated."""
    known = load_config(workspace).upstreams.get(draft.name)
    if known and (keys := draft.differences(known)):
        other = ", ".join(map(quoted, keys))
        message = f"there is already an upstream {quoted(draft.name)}, which differs in {other}"
        raise invalid(message, f"edit its table, or run `broker upstream remove {draft.name}` first")
    return known is not None


def _input(source: ClientFile, yes: bool, name: str) -> Filled:
    """What VS Code would ask its user for `${input:NAME}`."""
    declared = source.inputs.get(name, {})
    secret = bool(declared.get("password")) or names_a_secret(name)
    variable = "BROKER_INPUT_" + re.sub(r"\W", "_", name).upper()
    value, default = os.environ.get(variable), declared.get("default")
    if value is None and (sys.stdin.isatty() or not yes):
        question = printable(str(declared.get("description", name)))
        value = click.prompt(question, default, hide_input=secret, show_default=False, err=True)
    if value is None and default is None:
        message = f"it needs a value for {quoted(f'${{input:{name}}}')}"
        raise invalid(message, f"run this in a terminal, or set {variable}")
    return Filled(str(default if value is None else value), secret)


def _write(workspace: Workspace, draft: importing.Draft) -> None:
    settings = Settings(workspace)
    settings.add(draft.name, draft.table)
    draft.write_secrets()
    settings.save()
    note(f"added [upstreams.{draft.name}] to {workspace.config}")
    if "cwd" in draft.table:
        note(f"  it starts in {quoted(draft.table['cwd'], 400)}")
    for file in draft.secrets:
        note(f"  a secret is kept in {file}")


def _take_back(workspace: Workspace, draft: importing.Draft) -> None:
    if "oauth" in draft.table:
        with suppress(BrokerError), open_editor(workspace) as editor:
            editor.account("logout_upstream", name=draft.name)
    settings = Settings(workspace)
    settings.remove(draft.name)
    settings.save()
    draft.delete_secrets()
    note(f"took [upstreams.{draft.name}] out again, as it was not accepted")


@upstream.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@_consent_options
def accept(workspace: Workspace, names: tuple[str, ...], yes: bool, hints: bool | None) -> None:
    """Pin the tools that a server offers now, and apply its table in broker.toml."""
    _end_with(_accept(workspace, names, yes, hints).faults)


class _Accepted(NamedTuple):
    names: list[str]
    faults: list[str]


def _accept(workspace: Workspace, names: Iterable[str], yes: bool, hints: bool | None) -> _Accepted:
    """One confirmation covers all of `names`. One that fails does not stop the others."""
    done, trusted = _Accepted([], []), not yes if hints is None else hints
    with open_editor(workspace) as editor:
        reviews = _reviews(editor, dict.fromkeys(names), done.faults)
        proposed = [(review, propose(workspace, review, trusted, confirmed=not yes)) for review in reviews]
        if proposed and not yes:
            require_consent(
                "Accept these tools, with these settings?", "not confirmed, so nothing was accepted"
            )
        for review, settings in proposed:
            try:
                _pin(editor, review, settings)
                done.names.append(review.name)
            except BrokerError as error:
                done.faults.append(str(error))
    return done


def _reviews(editor: UpstreamEditor, names: Iterable[str], faults: list[str]) -> Iterator[Review]:
    """A server that cannot be asked adds to `faults`, and does not stop the others."""
    for name in names:
        try:
            yield editor.review(name)
        except BrokerError as error:
            faults.append(str(error))


def _end_with(faults: list[str]) -> None:
    for fault in faults:
        note(f"error: {fault}")
    if faults:
        raise click.exceptions.Exit(1)


def _pin(editor: UpstreamEditor, review: Review, settings: Proposals) -> None:
    warning = editor.accept(review, settings)
    note(f"accepted {quoted(review.name)}; tools: {len(review.tools)}")
    if warning:
        note(f"warning: {warning}")


@upstream.command()
@click.argument("name", required=False)
@json_option
@root_option
def diff(workspace: Workspace, name: str | None, as_json: bool) -> None:
    """Show how the tools that a server offers differ from the accepted ones. Default: every server."""
    names = [name] if name else list(load_config(workspace).upstreams)
    faults: list[str] = []
    with open_editor(workspace) as editor:
        reviews = list(_reviews(editor, names, faults))
    if as_json:
        print_json({review.name: changes_of(review) for review in reviews})
    elif not names:
        note(_NONE_YET)
    else:
        for review in reviews:
            print_changes(review, with_new=True)
            if review.differs:
                note(f"`broker upstream accept {review.name}` pins these")
            else:
                click.echo(f"{review.name}: no changes")
    _end_with(faults)


@upstream.command("list")
@click.argument("name", required=False)
@json_option
@as_owner
def list_upstreams(owner: Person, name: str | None, as_json: bool) -> None:
    """List the upstreams or, with NAME, the accepted tools of one as broker.toml sets them."""
    workspace, here = owner.connection.endpoint.workspace, is_at_workspace(owner)
    if name and not here:
        raise click.UsageError("one upstream's table is read from the workspace, so leave out NAME")
    config = load_config(workspace) if here else Config()
    if name:
        own, pins = configured(config, name), read_pins(workspace, name)
        tools = tools_in(pins.tools) if pins else {}
        specs = [spec_of(name, own, tool, tools[tool]) for tool in filter(own.admits, tools)]
        return print_json(specs) if as_json else print_tools(specs)
    waiting: dict[str, Any] = {"state": "not accepted", "tools": 0, "held_back": [], "problem": None}
    with editor_for(owner) as editor:
        health = dict.fromkeys(config.upstreams, waiting) | editor.health()
    if as_json:
        return print_json(health)
    if not health:
        return note(_NONE_YET)
    return print_table(
        ["upstream", "state", "tools", "held back", "problem"],
        [[key, _state(h), h["tools"], ", ".join(h["held_back"]), h["problem"]] for key, h in health.items()],
    )


def _state(health: dict[str, Any]) -> str:
    words = "{state}: {linked} linked, {connected} connected" if "linked" in health else "{state}"
    return words.format_map(health)


@upstream.command()
@click.argument("name")
@click.option("--yes", "-y", is_flag=True, hidden=True, expose_value=False)
@root_option
def remove(workspace: Workspace, name: str) -> None:
    """Take a server away, with its table in broker.toml, its pins and its imported secrets."""
    with open_editor(workspace) as editor:
        editor.remove(name)
    note(f"removed {quoted(name)}")
