"""`broker login` and `logout`: OAuth with a host, for the command line, the Python client and hooks."""

import secrets
import shlex
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import click
import httpx2
import msgspec
from platformdirs import user_config_path

from broker.admin.dialects import DIALECTS
from broker.cli.browser import visit
from broker.cli.common import note, root_option
from broker.cli.connect import give_hooks
from broker.cli.endpoint import FILE
from broker.cli.values import OutputPath
from broker.client import Client
from broker.connection import Endpoint, Issued, read_token
from broker.domain.errors import Refusal, invalid, quoted
from broker.domain.tokens import challenge_of
from broker.hooks.settings import FILES, SettingsFile
from broker.workspace import Workspace, expand_home, make_folder, write_private

_KEPT = ("role", "id", "grant_id", "expires_at")
_TIMEOUT = httpx2.Timeout(30)


def _ask(endpoint: Endpoint, path: str, **body: Any) -> dict[str, Any]:
    def send(url: str) -> httpx2.Response:
        try:
            with httpx2.Client(
                verify=endpoint.tls, timeout=endpoint.timeout(_TIMEOUT), trust_env=False
            ) as http:
                response = http.request("POST" if body else "GET", url + path, **body)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise endpoint.explain(error) from None
        if response.status_code == 503:
            raise Refusal("unavailable", "the host is a standby, or takes no requests now", "try again")
        return response

    response = endpoint.ask(send)
    if response.status_code == 404:
        message = f"the host at {quoted(endpoint.url)} signs nobody in"
        raise Refusal("not_found", message, "check the URL; the owner adds `[offers.NAME]` or `[sign_in]`")
    try:
        reply = msgspec.json.decode(response.content, type=dict[str, Any])
    except msgspec.DecodeError:
        raise invalid(f"the reply of {quoted(endpoint.url)} is not a broker's", "check the URL") from None
    if response.is_error:
        raise _refused(reply)
    return reply


def _refused(answer: dict[str, Any]) -> Refusal:
    return Refusal(
        "login_failed", f"the login failed: {answer.get('error_description') or answer.get('error')}"
    )


def _tokens(endpoint: Endpoint, *, as_person: bool, browser: bool) -> dict[str, Any]:
    server = _ask(endpoint, "/.well-known/oauth-authorization-server")
    endpoint = replace(endpoint, url=endpoint.address())  # A code works once, so nothing is sent twice.
    if not str(server.get("authorization_endpoint")).startswith(("https://", "http://127.0.0.1:")):
        raise invalid(f"the reply of {quoted(endpoint.url)} is not a broker's", "check the URL")
    with socket.create_server(("127.0.0.1", 0)) as free:
        redirect_uri = f"http://127.0.0.1:{free.getsockname()[1]}/callback"
    application = {"client_name": "broker login", "redirect_uris": [redirect_uri]}
    client_id, verifier = (
        _ask(endpoint, "/oauth/register", json=application)["client_id"],
        secrets.token_hex(),
    )
    both = {"client_id": client_id, "redirect_uri": redirect_uri, "resource": endpoint.address()}
    asked = both | {"response_type": "code", "state": secrets.token_urlsafe()}
    asked |= {"code_challenge": challenge_of(verifier), "code_challenge_method": "S256"}
    asked |= {"scope": "person"} if as_person else {}
    ended_at = visit(f"{server['authorization_endpoint']}?{urlencode(asked)}", browser=browser)
    answer = dict(parse_qsl(urlsplit(ended_at).query))
    if answer.get("iss") != server.get("issuer"):
        raise Refusal("login_failed", f"the answer comes from another issuer, {quoted(answer.get('iss'))}")
    if "code" not in answer:
        raise _refused(answer)
    exchange = {"grant_type": "authorization_code", "code": answer["code"], "code_verifier": verifier}
    return _ask(endpoint, "/oauth/token", data=both | exchange)


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@click.option("--person", "as_person", is_flag=True, help="Get your own credential, and not an agent's.")
@click.option(
    "--output", "-o", type=OutputPath(dir_okay=False), help="The file. Default: one in your settings folder."
)
@click.option("--ca", type=FILE, help="The certificate to trust. Default: what the system trusts.")
@click.option(
    "--hooks", type=click.Choice(list(FILES)), help="Print hooks that govern this client's own tools."
)
@click.option("--merge", type=FILE, help="Put the hooks into this settings file, and keep all else in it.")
@click.option("--browser/--no-browser", default=True, help="Whether to open a browser on this machine.")
@root_option
def login(
    workspace: Workspace,
    urls: tuple[str, ...],
    as_person: bool,
    output: Path | None,
    ca: Path | None,
    hooks: str | None,
    merge: Path | None,
    browser: bool,
) -> None:
    """Sign in to the host at URL, take a grant from one of its offers, and write a credential file.

    The file names the host, so `--credential FILE` is all that other commands need. With --person it is
    your own, for `inbox`, `approve` and your roles' commands; keep that one from your agent.
    For several hosts, give the URL of each.
    """
    if (merge and not hooks) or (hooks and as_person):
        raise click.UsageError("--merge needs --hooks, and --hooks is for an agent, so not with --person")
    settings_file = SettingsFile(expand_home(merge)) if merge else None
    names = [name.rstrip("/").removesuffix("/mcp") for name in " ".join(urls).replace(",", " ").split()]
    typed = ",".join(name if "://" in name else f"https://{name}" for name in names or [""])
    hosts = Endpoint(workspace, typed).urls
    url, place = ",".join(hosts), urlsplit(hosts[0])
    if not ca and place.hostname in ("127.0.0.1", "localhost") and workspace.certificate.exists():
        ca = workspace.certificate
    trusted = ca and str(expand_home(ca).absolute())
    if output is None:
        folder = user_config_path("broker") / "logins"
        make_folder(folder)
        output = folder / f"{place.netloc.replace(':', '_')}-{'person' if as_person else 'agent'}.json"
    output = expand_home(output).absolute()
    if not output.parent.is_dir():
        raise invalid(f"there is no folder {quoted(output.parent, 400)}")
    if output.exists() and not Issued.read(output):
        raise invalid(f"{quoted(output, 400)} exists, and is not from `broker login`", "name another with -o")

    tokens = _tokens(Endpoint(workspace, url, trusted, is_away=True), as_person=as_person, browser=browser)
    fields = {"token": tokens["access_token"], "url": url, "ca": trusted} | {k: tokens.get(k) for k in _KEPT}
    content = msgspec.json.encode({name: value for name, value in fields.items() if value})
    write_private(output, msgspec.json.format(content) + b"\n")
    note(f"Logged in until {tokens.get('expires_at')}.")
    if hooks:
        _set_up_hooks(output, hooks, settings_file)
    else:
        note(f"Try: broker {'inbox' if as_person else 'discover'} --credential {shlex.quote(str(output))}")


def _set_up_hooks(credential: Path, dialect: str, settings_file: SettingsFile | None) -> None:
    with Client(credential) as client:
        tools = client.discover()
    if not any(tool.domain == "coding_agent" for tool in tools):
        raise invalid(
            "hooks would block every tool, since this grant has no `coding_agent.*`", "take another offer"
        )
    server, hook = (
        [sys.executable, "-P", "-m", "broker", command, "--credential", str(credential)]
        for command in ("mcp", "hook")
    )
    entry = None if all(tool.external for tool in tools) else DIALECTS[dialect].settings("broker", server)
    give_hooks(dialect, hook, entry, settings_file)


@click.command()
@click.option("--credential", type=FILE, required=True, help="The file that `broker login` wrote.")
@root_option
def logout(workspace: Workspace, credential: Path) -> None:
    """Revoke a credential from `broker login`, and remove its file. Its grant stays until it expires."""
    token = read_token(credential)
    if not Issued.read(credential):
        raise invalid(f"{quoted(credential, 400)} is not from `broker login`", "the owner revokes others")
    _ask(Endpoint(workspace).for_holder_of(credential), "/oauth/revoke", data={"token": token})
    expand_home(credential).unlink()
    note("Logged out.")
