"""Makes an upstream's table from an entry of a client's configuration, with the secrets taken out."""

import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from io import StringIO
from itertools import pairwise
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from broker.config.models import validate
from broker.config.upstreams import SecretValue, Upstream
from broker.domain.errors import Refusal, invalid, quoted
from broker.domain.tools import BUILTIN_DOMAINS
from broker.upstream.client_entries import Entry, EntryOAuth
from broker.upstream.client_files import ClientFile
from broker.upstream.pins import secrets_folder
from broker.upstream.secrecy import is_a_setting, looks_secret, names_a_secret
from broker.upstream.variables import Filled, Variables
from broker.workspace import Workspace, expand_home, make_folder, write_private

_NEEDS_ITS_FOLDER = re.compile(r"-m|run|(--[\w-]+=)?(\.\.?(/.*)?|\w[\w./-]*\.[a-z]\w{0,6})")
"""As in `python -m server`, `uv run server`, `./data` and `notes.db`."""
_WELL_KNOWN = re.compile(r"/\.well-known/(oauth-authorization-server|openid-configuration)")
"""What the address of an issuer's metadata has more than the issuer."""
_FILLS_VARIABLES = re.compile(r"mcp-remote(@.*)?|(.*/)?(ba|z)?sh")


@dataclass
class Draft:
    """An upstream's table, and the secrets that it points to."""

    name: str
    workspace: Workspace
    table: dict[str, Any] = field(default_factory=dict)
    secrets: dict[Path, str] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    """The keys of the entry that the table does not reflect."""
    unset: list[str] = field(default_factory=list)
    """Variables that the client hands on only if they are set, and that are not."""

    def argument(self, label: str, before: str, text: str, variables: Variables) -> Any:
        """A secret follows a flag such as `--token`, or a name such as `TOKEN=` or `X-Api-Key:`."""
        if re.fullmatch(r"-[\w-]+", before) and names_a_secret(before) and not text.startswith("--"):
            return self.value(label, text, variables, secret=True)
        if (named := re.match(r"([\w-]+)(=(?=[^=])|: ?(?!//))", text)) and names_a_secret(named[1]):
            return self.value(label, text, variables, secret=True, prefix=named[0])
        return self.value(label, text, variables, secret=False)

    def value(self, label: str, text: str, variables: Variables, *, secret: bool, prefix: str = "") -> Any:
        """`${NAME}` of a secret stays a reference to the host's environment; any other is filled in now."""
        if scheme := re.match(r"(Authorization: ?)?(Bearer|Basic|Token) ", text):
            prefix = scheme[0]
        prefixed = {"prefix": prefix} if prefix else {}
        rest = text.removeprefix(prefix)
        if (name := variables.reference(rest)) and (secret or scheme or names_a_secret(name)):
            return {"env": name, **prefixed}
        filled = variables.fill(text)
        if variables.left_to_program and re.fullmatch(r"\$\{\w+\}", filled.text.removeprefix(prefix)):
            return filled.text
        text = filled.text
        is_path = text.startswith(("/", "~/", "./")) and os.path.lexists(variables.folder / expand_home(text))
        if is_path or len(text) < len(prefix) + 4 or text.lower() in ("true", "false", "none"):
            return text
        if not (secret or filled.secret or looks_secret(text)):
            return text
        file = secrets_folder(self.workspace, self.name) / re.sub(r"[^\w-]", "_", label)
        while file in self.secrets:
            file = file.with_name(f"{file.name}_")
        self.secrets[file] = text.removeprefix(prefix)
        return {"file": str(file.relative_to(self.workspace.root)), **prefixed}

    def write_secrets(self) -> None:
        for file, secret in self.secrets.items():
            for folder in (self.workspace.root, self.workspace.upstreams, file.parent):
                make_folder(folder)
            write_private(file, secret.encode() + b"\n")

    def delete_secrets(self) -> None:
        for file in self.secrets:
            file.unlink(missing_ok=True)
        with suppress(OSError):
            secrets_folder(self.workspace, self.name).rmdir()

    def differences(self, known: Upstream) -> list[str]:
        """The keys in which `known` is another server, or lacks a restriction of this one."""
        new = validate(Upstream, self.table)
        keys = [
            key
            for key in ("command", "env", "url", "headers")
            if self._spelt(getattr(known, key), {}) != self._spelt(getattr(new, key), self.secrets)
        ]
        included = known.include_tools if known.include_tools is not None else ("*",)
        differs = {
            "cwd": known.cwd not in (None, new.cwd),
            "include_tools": new.include_tools is not None and not {*included} <= {*new.include_tools},
            "exclude_tools": not {*new.exclude_tools} <= {*known.exclude_tools},
        }
        return keys + [key for key in differs if differs[key]]

    def _spelt(self, value: Any, unwritten: dict[Path, str]) -> Any:
        """With what the files hold, so that it does not matter which values are kept in them."""
        if isinstance(value, dict):
            return {key: self._spelt(item, unwritten) for key, item in value.items()}
        if isinstance(value, list):
            return [self._spelt(item, unwritten) for item in value]
        if isinstance(value, SecretValue) and value.file:
            file = self.workspace.root / value.file
            with suppress(OSError, UnicodeDecodeError):
                return value.prefix + (unwritten.get(file) or file.read_text()).strip()
        return value


def upstream_name(given: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", given.lower()).strip("-")[:40] or "server"
    return f"{name}-server" if name in BUILTIN_DOMAINS else name


def reason_to_skip(source: ClientFile, given: str) -> str | None:
    if given in source.switched_off:
        return "the client's settings switch it off"
    try:
        entry = validate(Entry, source.servers[given])
    except Refusal:
        return None  # `draft` says what is wrong.
    if entry.is_the_broker:
        return "it is the broker itself"
    return "it is disabled" if entry.disabled or not entry.enabled else None


def draft(
    workspace: Workspace, name: str, source: ClientFile, given: str, ask: Callable[[str], Filled]
) -> Draft:
    """Raises a Refusal where the table would allow more than the entry `given` does."""
    entry = validate(Entry, source.servers[given])
    entry.refuse_lost_restrictions()
    made = Draft(name, workspace, unread=entry.unread)
    variables = Variables(source.syntax, source.folder, ask)
    from_file = _read_env_file(_path(entry.env_file, variables)) if entry.env_file else {}
    variables = replace(variables, own=from_file | entry.env)
    if entry.command:
        _add_command(made, entry, entry.command, variables, in_project=source.project is not None)
        _add_env(made, entry, from_file, variables)
    if entry.url:
        made.table["url"] = made.value("url", entry.url, variables, secret=False)
        if entry.env and not entry.command:
            made.unread.append("env")
    _add_headers(made, entry, variables)
    if entry.oauth and entry.oauth.enabled:
        _add_oauth(made, entry.oauth, variables)
    optional = {
        "include_tools": None if entry.include == ["*"] else entry.include,
        "exclude_tools": [*(entry.exclude or ()), *source.denied.get(given, ())] or None,
        "timeout_s": entry.tool_timeout_sec,
        "start_timeout_s": entry.startup_timeout_sec or (entry.startup_timeout_ms or 0) / 1000 or None,
    }
    made.table |= {key: value for key, value in optional.items() if value is not None}
    return made


def _path(text: str, variables: Variables) -> Path:
    return variables.folder / expand_home(variables.fill(text).text)


def _add_command(made: Draft, entry: Entry, program: str, variables: Variables, *, in_project: bool) -> None:
    program = variables.fill(program).text
    folder = _path(entry.cwd or ".", variables)
    if "/" in program:
        program = str(folder / expand_home(program))
    elif "PATH" not in entry.env and (found := shutil.which(program)):
        program = str(Path(found).absolute())  # The host may be started with another PATH.
    fills = any(map(_FILLS_VARIABLES.fullmatch, [program, *entry.args]))
    made.table["command"] = [program] + [
        made.argument(f"argument-{index}", before, text, replace(variables, left_to_program=fills))
        for index, (before, text) in enumerate(pairwise(["", *entry.args]), 1)
    ]
    relative = [text for text in (*entry.args, *entry.env.values()) if text and not text.startswith("/")]
    needed = any(_NEEDS_ITS_FOLDER.fullmatch(text) or os.path.lexists(folder / text) for text in relative)
    if entry.cwd or in_project or needed:
        made.table["cwd"] = str(folder)


def _add_env(made: Draft, entry: Entry, from_file: dict[str, str], variables: Variables) -> None:
    literal = replace(variables, syntax="none")
    env = _handed_on(made, {name: name for name in entry.env_vars}, variables, names_a_secret)
    for key, text in (from_file | entry.env).items():
        # Within `env`, a variable of the same name is the environment's.
        others = replace(variables, own={k: v for k, v in variables.own.items() if k != key})
        env[key] = made.value(key, text, others if key in entry.env else literal, secret=names_a_secret(key))
    if env:
        made.table["env"] = env


def _add_headers(made: Draft, entry: Entry, variables: Variables) -> None:
    headers = {
        key: made.value(key, text, variables, secret=not is_a_setting(key, text))
        for key, text in (entry.headers or {}).items()
    }
    headers |= _handed_on(made, entry.env_http_headers, variables, lambda key: not is_a_setting(key, ""))
    if entry.bearer_token_env_var:
        headers["Authorization"] = {"env": entry.bearer_token_env_var, "prefix": "Bearer "}
    if headers:
        made.table["headers"] = headers


def _add_oauth(made: Draft, oauth: EntryOAuth, variables: Variables) -> None:
    """A registered client is of use only with its issuer: its secret goes to no server that merely asks."""
    if "url" not in made.table or "authorization" in map(str.lower, made.table.get("headers", ())):
        made.unread.append("oauth")
        return
    made.unread += [f"oauth.{key}" for key in oauth.model_extra or ()]
    client: dict[str, Any] = {"scopes": oauth.scopes}
    if oauth.issuer:
        client["issuer"] = _WELL_KNOWN.sub("", variables.fill(oauth.issuer).text)
        client["id"] = oauth.id and variables.fill(oauth.id).text
        client["secret"] = oauth.secret and made.value("client-secret", oauth.secret, variables, secret=True)
        client["redirect_uri"] = oauth.redirect_uri or (
            oauth.port and f"http://localhost:{oauth.port}/callback"
        )
    elif oauth.id:
        made.unread.append("oauth.clientId")
    made.table["oauth"] = "shared"
    if client := {key: value for key, value in client.items() if value}:
        made.table["oauth_client"] = client


def _handed_on(
    made: Draft, names: dict[str, str], variables: Variables, is_secret: Callable[[str], bool]
) -> dict[str, Any]:
    """Codex names a variable of its own environment for each key, and leaves out those that are not set."""
    made.unset += [name for name in names.values() if not os.environ.get(name)]
    braces = replace(variables, syntax="braces", own={})
    return {
        key: made.value(key, f"${{{name}}}", braces, secret=is_secret(key))
        for key, name in names.items()
        if name not in made.unset
    }


def _read_env_file(path: Path) -> dict[str, str]:
    try:
        lines = list(parse_stream(StringIO(path.read_text("utf-8-sig"))))
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise invalid(f"cannot read its `envFile`, {quoted(path, 400)}: {reason}") from None
    for line in lines:
        if line.error:
            raise invalid(
                f"line {line.original.line} of its `envFile`, {quoted(path, 400)}, is not NAME=VALUE"
            )
    return {line.key: line.value for line in lines if line.key and line.value is not None}
