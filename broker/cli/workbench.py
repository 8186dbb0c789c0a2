"""`broker open` and `broker docs-mcp`."""

import secrets
import signal
import webbrowser
from pathlib import Path

import click

from broker.cli.common import note, root_option
from broker.cli.endpoint import FILE, endpoint_options, located_at
from broker.client import Owner, Person, result_of
from broker.connection import Endpoint
from broker.domain.errors import Refusal
from broker.domain.tokens import token_digest
from broker.workspace import Workspace


def _ask(endpoint: Endpoint, credential: Path | None, arguments: dict[str, str | None]) -> dict[str, str]:
    """A credential file need not say whose it is, and the host takes each kind on a route of its own."""
    for party in (Owner, Person) if credential else (Owner,):
        try:
            with party(credential or endpoint.workspace.owner_credential, **located_at(endpoint)) as asker:
                return dict(result_of(asker.act("open_workbench", arguments)))
        except Refusal as refusal:
            if refusal.code != "unauthenticated":
                raise
    hint = "a client's token opens no page, nor does a removed person's"
    raise Refusal("unauthenticated", "this credential is not the owner's or a person's", hint)


@click.command("open")
@click.option("--print", "only_print", is_flag=True, help="Print the link instead of opening it.")
@click.option("--credential", type=FILE, help="A person's credential. Default: the workspace's owner.json.")
@click.option("--person", metavar="NAME", help="As the owner: print a link to hand to this person.")
@endpoint_options
def open_workbench(endpoint: Endpoint, only_print: bool, credential: Path | None, person: str | None) -> None:
    """Open the Workbench in the browser, through a link that works once and for ten minutes."""
    # The host records an action's arguments and result, so it is told only the secret's digest.
    secret = secrets.token_urlsafe(32)
    opened = _ask(endpoint, credential, {"link_sha256": token_digest(secret).hex(), "person": person})
    from_elsewhere = bool(person or (endpoint.for_holder_of(credential) if credential else endpoint).url)
    if from_elsewhere and not opened["public_url"]:
        note("This link works only on the host's machine. For others, set `public_url` under [workbench].")
    link = f"{(from_elsewhere and opened['public_url']) or opened['url']}/sign-in/{secret}"
    if only_print or person:
        click.echo(link)
    elif webbrowser.open(link):
        note("Opened the Workbench in your browser.")
    else:
        note("No browser could be started. Open this link, which works once:")
        click.echo(link)


@click.command("docs-mcp")
@root_option
def docs_mcp(workspace: Workspace) -> None:
    """Serve the manual to an MCP client over stdio. It needs no host or credential, and operates nothing."""
    from broker.mcp.docs import docs_server  # The SDK takes over a second to import.

    # It has nothing to save, and the SDK would first wait for a line of input.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    docs_server().run()
