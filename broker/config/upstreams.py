"""`[upstreams.NAME]` in broker.toml."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, StrictBool, Tag, model_validator

from broker.config.models import StrictModel
from broker.config.secrets import Secret
from broker.domain.errors import SetupError, quoted
from broker.domain.tools import BUILTIN_DOMAINS, Band

Seconds = Annotated[float, Field(gt=0, le=86400)]


class SecretValue(Secret):
    """A value that is kept elsewhere, and is removed from all that the upstream says."""

    prefix: str = ""
    """Put before the secret, such as `Bearer `."""


def _form(value: Any) -> str:
    return "secret" if isinstance(value, dict | SecretValue) else "text"


Value = Annotated[Annotated[str, Tag("text")] | Annotated[SecretValue, Tag("secret")], Discriminator(_form)]


def _dotted(table: Any) -> Any:
    """TOML reads `a.b = 1`, with no quotes around the key, as a table within a table."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = {f"{key}.{k}": v for k, v in _dotted(value).items()} if isinstance(value, dict) else {}
        for name, member in (inner or {key: value}).items():
            if any(f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in flat):
                raise ValueError(f"{quoted(name)} is declared twice, or both as a value and as an object")
            if "" in name.split("."):
                raise ValueError(f"{quoted(name)} is not a name such as `parameters.amount`")
            flat[name] = member
    return flat


FieldType = Literal["string", "integer", "number", "boolean", "strings", "integers", "numbers", "booleans"]


class ResultSettings(StrictModel):
    record_results: StrictBool = False
    """Receipts hold each result as it was released, after masking. An erasure removes it."""
    salt_results: StrictBool = False
    """`result_sha256` is salted with a secret, so that a short result cannot be guessed from it."""


class _Treatment(ResultSettings):
    band: Band | None = None
    """Default: the upstream's, else `elevated`."""
    writes: StrictBool | None = None
    """Default: the upstream's, else true."""
    labels: tuple[Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")], ...] = ()
    """A tool has its own and its upstream's."""


class UpstreamTool(_Treatment):
    paths: tuple[str, ...] | None = None
    """Arguments that hold a path or a list of paths, each resolved and decided."""
    redact: tuple[str, ...] | None = None
    """Arguments that Cedar does not see, and that receipts hold as keyed digests."""
    urls: tuple[str, ...] | None = None
    """Arguments that hold a URL or a list of URLs, which rules read as `context.url`."""
    emails: tuple[str, ...] | None = None
    """Arguments that hold mail addresses, which rules read as `context.email`."""
    sql: Annotated[dict[str, str], BeforeValidator(_dotted)] | None = None
    """Arguments that hold SQL, each with its dialect, which rules read as `context.sql`."""
    commands: tuple[str, ...] | None = None
    """Arguments that hold a shell line, whose simple commands rules read as `context.command`."""
    fields: Annotated[dict[str, FieldType], BeforeValidator(_dotted)] = {}
    """Types for fields of a free-form object, by dotted name. They are enforced, and rules can read them."""
    timeout_s: Seconds | None = None
    """Default: the upstream's."""


class OAuthClient(StrictModel):
    """How the broker is known to an upstream's authorization server. By default it registers itself."""

    id: str | None = None
    """A client that you registered. It needs `issuer`."""
    secret: Secret | None = None
    """That client's secret."""
    issuer: str | None = None
    """The only authorization server to use."""
    metadata_url: str | None = None
    """A client ID metadata document that you publish, for servers that take one."""
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    """With `client_credentials`, which needs `id` and `secret`, nobody logs in."""
    scopes: tuple[str, ...] | None = None
    """Default: those that the upstream asks for."""
    resource: str | None = None
    """The resource indicator. Default: what the upstream publishes, which must match `url`."""
    redirect_uri: str | None = None
    """Default: `http://127.0.0.1:8976/{issuer_hash}/callback`. One with no `{issuer_hash}` needs `issuer`."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.secret and not self.id) or (self.id and not self.issuer):
            raise ValueError("`secret` needs `id`, and `id` needs the `issuer` with which it is registered")
        if self.grant == "client_credentials" and not self.secret:
            raise ValueError("`client_credentials` needs `id`, `secret` and `issuer`")
        if self.redirect_uri and "{issuer_hash}" not in self.redirect_uri and not self.issuer:
            raise ValueError("`redirect_uri` needs `issuer`, or `{issuer_hash}` in its path")
        return self


class Upstream(_Treatment):
    command: Annotated[list[Value], Field(min_length=1)] | None = None
    """The program and its arguments, for a server on stdio. No shell reads them."""
    cwd: Path | None = None
    """Where the program starts, and where a relative path in a call leads from."""
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Value] = {}
    """The program's environment, besides HOME, LOGNAME, PATH, SHELL, TERM, USER, and proxies and CAs."""
    url: Value | None = None
    """The endpoint of a server on streamable HTTP or the older HTTP+SSE."""
    headers: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]+$")], Value] = {}
    """Sent with every request to `url`."""
    ca: Path | None = None
    """Certificates to trust for `url`, in place of the system's."""
    oauth: Literal["shared", "per-user"] | None = None
    """Every call uses the owner's one login, or with `per-user` the account of the person it acts for."""
    signed_users: StrictBool = False
    """With `per-user`, a front end's signed user reaches the account of the person it names exactly."""
    oauth_client: OAuthClient = OAuthClient()
    timeout_s: Seconds = 120
    """A call with no answer by then has an unknown outcome."""
    start_timeout_s: Seconds = 30
    """Time to start, connect and list the tools."""
    include_tools: tuple[str, ...] | None = None
    """The only tools that can be accepted, whatever the server comes to offer. `*` stands for any text."""
    exclude_tools: tuple[str, ...] = ()
    """Tools that cannot be accepted, even if `include_tools` has them."""
    resources: StrictBool = False
    """Serves its resources and templates, as `NAME.resources.list`, `.read` and `.complete`."""
    prompts: StrictBool = False
    """Serves its prompts, as `NAME.prompts.list`, `.get` and `.complete`."""
    tools: dict[str, UpstreamTool] = {}

    @model_validator(mode="before")
    @classmethod
    def _one_list(cls, table: Any) -> Any:
        """Whoever copies an `mcpServers` entry by hand brings its `command` and `args` along."""
        if isinstance(table, dict) and ("args" in table or isinstance(table.get("command"), str)):
            raise ValueError('write `command = ["PROGRAM", "ARGUMENT", …]`, as one list with no `args`')
        return table

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either `command` or `url`")
        if self.url is not None and self.env:
            raise ValueError("`env` goes with `command`; a `url` takes `headers`")
        if self.command and (self.headers or self.ca):
            raise ValueError("`headers` and `ca` go with `url`; a `command` takes `env`")
        if self.oauth and (self.command or "authorization" in map(str.lower, self.headers)):
            raise ValueError("`oauth` goes with a `url` that has no `Authorization` header")
        if "oauth_client" in self.model_fields_set and not self.oauth:
            raise ValueError('`oauth_client` needs `oauth = "shared"` or `"per-user"`')
        if self.signed_users and self.oauth != "per-user":
            raise ValueError('`signed_users` needs `oauth = "per-user"`')
        if self.oauth == "per-user" and self.oauth_client.grant == "client_credentials":
            raise ValueError('`client_credentials` are one account, so they need `oauth = "shared"`')
        if isinstance(self.url, str) and re.match(r"\w+://[^/?#]*@", self.url):
            raise ValueError("a `url` with a password in it belongs in a secret")
        if isinstance(self.url, str) and (fault := url_fault(self.url, self.ca)):
            raise ValueError(fault)
        return self

    def admits(self, tool: str) -> bool:
        included = self.include_tools is None or any(fnmatchcase(tool, name) for name in self.include_tools)
        if offering := re.fullmatch(
            r"(resource|prompt)s\.(list|read|get|complete)|(prompt) .*", tool, re.DOTALL
        ):
            included = included or (self.resources if offering[1] == "resource" else self.prompts)
        return included and not any(fnmatchcase(tool, name) for name in self.exclude_tools)

    @property
    def secrets(self) -> list[Secret]:
        values = [*(self.command or ()), self.url, *self.env.values(), *self.headers.values()]
        return [value for value in (*values, self.oauth_client.secret) if isinstance(value, Secret)]

    @property
    def origin(self) -> dict[str, Any]:
        """Which server this is, and whether each person has an account there. It holds no secret."""
        whose = {"oauth"} if self.oauth == "per-user" else set()
        return self.model_dump(mode="json", include={"command", "cwd", "env", "url", "headers", *whose})


def result_settings(*tables: ResultSettings) -> dict[str, Any]:
    """For a ToolSpec. A tool has what any of its tables asks for."""
    return {key: any(getattr(table, key) for table in tables) for key in ResultSettings.model_fields}


def url_fault(url: str, ca: Path | None) -> str | None:
    """It never quotes the URL, which may be a secret."""
    if not re.fullmatch(r"https?://[^/?#\s]+([/?]\S*)?", url):
        return "`url` is http:// or https://, then a host, with no spaces"
    return "`ca` needs an https:// `url`" if ca and not url.startswith("https://") else None


def check_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,39}", name):
        hint = "use up to 40 of a-z, 0-9 and `-`, starting with a letter or digit"
        raise SetupError("invalid_config", f"{quoted(name)} cannot name an upstream", hint)
    if name in BUILTIN_DOMAINS:
        message = f"{quoted(name)} is a built-in domain, and cannot name an upstream"
        raise SetupError("invalid_config", message, "choose another name")
    return name
