"""How to reach an upstream, with its secrets read, and how to keep them from going further."""

import json
import os
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec

from broker.config.secrets import read_secret
from broker.config.upstreams import OAuthClient, SecretValue, Upstream, url_fault
from broker.domain.errors import SetupError, quoted
from broker.upstream.accounts import Account
from broker.upstream.pacing import Pace
from broker.upstream.secrecy import is_a_setting
from broker.workspace import Workspace, expand_home

if TYPE_CHECKING:
    from broker.state.upstream_tokens import UpstreamTokens

MASK = "[secret]"
_SHORTEST = 4
"""Masking anything shorter would garble ordinary text, and give the secret away by where it struck."""
_KEY_IN_A_PATH = 20
_TOKENS_KEPT = 12
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_SCALAR = re.compile(_STRING + rb"|(?<![\w.+-])-?\d++(?![.eE])")
_STRETCH = re.compile(rb'(?:%s|[^",]++|,){1,500}+' % _STRING)
"""A short run of JSON that ends between two tokens."""
_NETWORK_VARIABLE = re.compile(
    r"(npm_config_)?(https?_|all_|no_?)?proxy|node_use_env_proxy|ssl_cert_(file|dir)|\w+_ca_bundle"
    r"|node_(extra_ca_certs|use_system_ca)|npm_config_cafile|pip_cert|git_ssl_ca(info|path)"
    r"|uv_(native_tls|system_certs)|deno_(cert|tls_ca_store)|grpc_default_ssl_roots_file_path",
    re.IGNORECASE,
)
"""What a program needs of the host's environment behind a company's proxy or certificate authority."""


class Scrubber:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._secrets, self._tokens = [*secrets], list[str]()
        self.learn(())

    def learn(self, tokens: Iterable[str]) -> None:
        """Tokens come and go, so only the latest are kept."""
        self._tokens = [*dict.fromkeys([*tokens, *self._tokens])][:_TOKENS_KEPT]
        forms: set[str] = set()
        for secret in (*self._secrets, *self._tokens):
            forms |= {secret, json.dumps(secret)[1:-1], quote(secret, safe="")}
            forms |= {part for part in _parts(secret) if len(part) >= 8}
        self._forms = sorted((form for form in forms if len(form) >= _SHORTEST), key=len, reverse=True)

    def text(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, MASK)
        return text

    def value(self, value: Any) -> Any:
        if not self._forms:
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        return MASK if type(value) is int and str(value) in self._forms else value

    async def encoded(self, text: bytes, pace: Pace) -> bytes:
        """As `value`, for valid JSON text. Raises ValueError for half of a surrogate pair."""
        # But for these two escapes, JSON has one way to write a string.
        signs = [b"\\u", b"\\/", *(msgspec.json.encode(form)[1:-1] for form in self._forms)]
        if not any([sign in text async for sign in pace.through(signs)]):
            return text
        clean = bytearray()
        async for found in pace.through(_STRETCH.finditer(text)):
            stretch = found[0]
            clean += _SCALAR.sub(self._scalar, stretch) if any(map(stretch.__contains__, signs)) else stretch
        return bytes(clean)

    def _scalar(self, found: re.Match[bytes]) -> bytes:
        return msgspec.json.encode(self.value(msgspec.json.decode(found[0])))


def _parts(secret: str) -> list[str]:
    """What a server may quote of a longer secret: a line, a token without its scheme, a key in a URL."""
    parts = [line.strip() for line in secret.splitlines()] + secret.split()[-1:]
    if "://" in secret:
        address, _, query = secret.partition("://")[2].partition("?")
        parts.append(address.rpartition("@")[0].partition(":")[2])
        parts += [step for step in address.split("/")[1:] if len(step) >= _KEY_IN_A_PATH]
        pairs = (pair.partition("=") for pair in query.split("&"))
        parts += [value for name, _, value in pairs if not is_a_setting(name, value)]
    return parts


@dataclass(frozen=True, repr=False)
class Address:
    command: list[str]
    cwd: Path
    env: dict[str, str]
    url: str
    headers: dict[str, str]
    ca: Path | None
    scrubber: Scrubber = field(compare=False)
    oauth: OAuthClient | None = None
    client_secret: str | None = None
    account: Account | None = field(default=None, compare=False)


def folder_of(upstream: Upstream, workspace: Workspace) -> Path | None:
    return upstream.cwd and workspace.root / expand_home(upstream.cwd)


def read_address(
    name: str,
    upstream: Upstream,
    workspace: Workspace,
    tokens: "UpstreamTokens | None" = None,
    person: str = "",
) -> Address:
    """Raises SetupError if a secret is missing or cannot be used."""
    secrets = []

    def read(value: str | SecretValue) -> str:
        if isinstance(value, str):
            return value
        secrets.append(read_secret(value, workspace, f"a secret of the upstream {quoted(name)}"))
        return value.prefix + secrets[-1]

    url = read(upstream.url or "")
    if isinstance(upstream.url, SecretValue) and (fault := url_fault(url, upstream.ca)):
        raise SetupError("invalid_config", f"the secret `url` of the upstream {quoted(name)}: {fault}")
    network = {k: v for k, v in os.environ.items() if upstream.command and _NETWORK_VARIABLE.fullmatch(k)}
    secrets += [found[1] for value in network.values() if (found := re.search(r":([^:/]+)@", value))]
    client = upstream.oauth_client
    return Address(
        command=[read(part) for part in upstream.command or ()],
        # Not the host's own folder, which may be the workspace, and differs from one start to the next.
        cwd=folder_of(upstream, workspace) or Path("/"),
        env=network | {key: read(value) for key, value in upstream.env.items()},
        url=url,
        headers={key: read(value) for key, value in upstream.headers.items()},
        ca=upstream.ca and workspace.root / expand_home(upstream.ca),
        oauth=client if upstream.oauth else None,
        client_secret=read(SecretValue(**client.secret.model_dump())) if client.secret else None,
        account=Account(tokens, workspace, name, url, person) if tokens and upstream.oauth else None,
        scrubber=Scrubber(secrets),
    )


def own_trust(ca: Path) -> ssl.SSLContext:
    """Trusts the certificates in `ca` alone. Raises SetupError."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        reason = (
            "it holds no PEM certificate, or a damaged one"
            if isinstance(error, ssl.SSLError)
            else error.strerror
        )
        raise SetupError("invalid_config", f"cannot read `ca`, {ca}: {reason}") from None
    # An intermediate's or the server's own will do too, as is Python's default from 3.13.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
