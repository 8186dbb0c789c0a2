"""`broker upstream login` and `logout`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import click

from broker.cli.as_person import as_owner, is_at_workspace
from broker.cli.browser import visit
from broker.cli.common import note
from broker.cli.upstream_editor import UpstreamEditor, editor_for, open_editor
from broker.client import Person
from broker.domain.errors import quoted
from broker.upstream.pins import read_pins
from broker.upstream.settings import Settings, configured
from broker.workspace import Workspace


@click.command()
@click.argument("name")
@click.option("--browser/--no-browser", default=True, help="Whether to open a browser on this machine.")
@as_owner
def login(owner: Person, name: str, browser: bool) -> None:
    """Log in to a server that uses OAuth. Every agent's calls to it then run as that account.

    If the browser is on another machine, its last page will not load. Paste that page's address here.
    """
    if not is_at_workspace(owner):
        _log_in(partial(editor_for, owner), name, browser)
        return
    workspace = owner.connection.endpoint.workspace
    log_in(workspace, name, browser=browser)
    if read_pins(workspace, name) is None:
        note(f"Next: broker upstream accept {name}")


def log_in(workspace: Workspace, name: str, *, browser: bool = True) -> None:
    settings = Settings(workspace)
    upstream = configured(settings.config, name)
    if upstream.url and not upstream.oauth:
        settings.update(name, {"oauth": "shared"})
        settings.save()
        note(f'set oauth = "shared" in [upstreams.{name}]; it applies at the next `accept` or start')
    _log_in(partial(open_editor, workspace), name, browser)


def _log_in(opened: Callable[[], AbstractContextManager[UpstreamEditor]], name: str, browser: bool) -> None:
    with opened() as editor:
        url = editor.account("start_upstream_login", name=name)["url"]
    callback_url = visit(url, browser=browser)
    with opened() as editor:
        scopes = editor.account("finish_upstream_login", name=name, callback_url=callback_url)["scopes"]
    note(f"logged in to {quoted(name)}" + (f", with the scopes {' '.join(scopes)}" if scopes else ""))


@click.command()
@click.argument("name")
@as_owner
def logout(owner: Person, name: str) -> None:
    """Forget a server's OAuth tokens, and ask for them to be revoked."""
    with editor_for(owner) as editor:
        revoked = editor.account("logout_upstream", name=name)["revoked"]
    note(
        f"logged out of {quoted(name)}; its authorization server revoked {'the' if revoked else 'no'} tokens"
    )
