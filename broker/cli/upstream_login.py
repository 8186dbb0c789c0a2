"""`broker upstream login` and `logout`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import click

from broker.cli.as_person import as_owner, is_at_workspace
from broker.cli.browser import visit
from broker.cli.common import note
from broker.cli.upstream_editor import UpstreamEditor, editor_for, open_editor
from broker.client import Owner, Person, result_of
from broker.domain.errors import quoted
from broker.upstream.pins import read_pins
from broker.upstream.settings import Settings, configured
from broker.workspace import Workspace


class _Actions(NamedTuple):
    start: str
    finish: str
    end: str


_SHARED = _Actions("start_upstream_login", "finish_upstream_login", "logout_upstream")
_OWN = _Actions("start_account_link", "finish_account_link", "unlink_account")


def _actions(party: Person, name: str) -> _Actions:
    """For a person, a `per-user` upstream's name means their own account, whatever their roles."""
    if isinstance(party, Owner):
        return _SHARED
    return _OWN if name in result_of(party.act("list_accounts", {}))["accounts"] else _SHARED


@click.command()
@click.argument("name")
@click.option("--browser/--no-browser", default=True, help="Whether to open a browser on this machine.")
@as_owner
def login(owner: Person, name: str, browser: bool) -> None:
    """Log in to a server that uses OAuth. Every agent's calls to it then run as that account.

    At a `per-user` server, a person links their own account with --credential, and the owner's login
    serves only to list the tools.

    If the browser is on another machine, its last page will not load. Paste that page's address here.
    """
    if not is_at_workspace(owner):
        _log_in(partial(editor_for, owner), name, browser, _actions(owner, name))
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
    _log_in(partial(open_editor, workspace), name, browser, _SHARED)


def _log_in(
    opened: Callable[[], AbstractContextManager[UpstreamEditor]], name: str, browser: bool, actions: _Actions
) -> None:
    with opened() as editor:
        url = editor.account(actions.start, name=name)["url"]
    callback_url = visit(url, browser=browser)
    with opened() as editor:
        scopes = editor.account(actions.finish, name=name, callback_url=callback_url)["scopes"]
    note(f"logged in to {quoted(name)}" + (f", with the scopes {' '.join(scopes)}" if scopes else ""))


@click.command()
@click.argument("name")
@as_owner
def logout(owner: Person, name: str) -> None:
    """Forget a server's OAuth tokens (at a `per-user` one, your own), and ask for them to be revoked."""
    with editor_for(owner) as editor:
        revoked = editor.account(_actions(owner, name).end, name=name)["revoked"]
    note(
        f"logged out of {quoted(name)}; its authorization server revoked {'the' if revoked else 'no'} tokens"
    )
