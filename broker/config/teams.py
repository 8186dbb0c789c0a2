"""`[sign_in]`, `[offers.NAME]` and `[oauth]` in broker.toml."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from broker.config.models import StrictModel
from broker.config.secrets import Secret
from broker.domain.grants import MAX_COUNT
from broker.quantities import BYTES, TIME

LOOPBACK_NAMES = ("127.0.0.1", "::1", "localhost")

Duration = Annotated[int, BeforeValidator(TIME.read, json_schema_input_type=str)]
Size = Annotated[int, BeforeValidator(BYTES.read, json_schema_input_type=str | int)]
Count = Annotated[StrictInt, Field(ge=0, le=MAX_COUNT)]


def is_protected(url: str) -> bool:
    """Whether what is sent to it is safe from the network."""
    parts = urlsplit(url)
    return bool(parts.hostname) and (
        parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in LOOPBACK_NAMES)
    )


def _issuer(url: str) -> str:
    if not is_protected(url) or "?" in url or "#" in url or "/.well-known/" in url:
        raise ValueError("it is an https:// URL, with no query and no `/.well-known/`")
    return url


class SignInSettings(StrictModel):
    issuer: Annotated[str, AfterValidator(_issuer)]
    """The OpenID Connect provider, exactly as it names itself."""
    client_id: str
    """The Workbench's id at the provider."""
    client_secret: Secret | None = None
    """Its secret, unless it is a public client."""
    ca: Path | None = None
    """The certificate to trust for the provider. Default: what the system trusts."""
    scopes: tuple[str, ...] | None = None
    """Default: `openid`, `profile` and `email`, and `groups` and `offline_access` where supported."""
    parameters: dict[str, str] = {}
    """More for the provider's authorization request, such as `prompt`."""
    groups_claim: str = "groups"
    """The claim that lists a person's groups."""
    groups: tuple[str, ...] | None = None
    """If given, only members of these groups may sign in."""
    tenant: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The tenant of those who sign in. Default: the issuer."""
    recheck_s: Annotated[StrictInt, Field(ge=1, le=86400)] = 300
    """How often the provider is asked again about each active person."""
    unconfirmed_s: Annotated[StrictInt, Field(ge=1, le=366 * 86400)] = 12 * 3600
    """How long a sign-in counts while the provider cannot be asked."""


class Offer(StrictModel):
    """A grant that members of some groups may take for their own agent."""

    description: str = ""
    """Shown on the consent page."""
    groups: tuple[str, ...] = ()
    """Who may take it, besides the owner."""
    allow: Annotated[tuple[str, ...], Field(min_length=1)]
    """Tools, such as `files.*`."""
    duration_s: Duration = Field("1h", alias="for", validate_default=True)
    """How long each grant lasts."""
    calls: Count | None = None
    """The most tool calls. Default: as with `broker connect`."""
    size: Size | None = Field(None, alias="bytes")
    """The most data sent to the client. Default: 16 KiB for each call."""
    runs: Count | None = None
    """The most simulation runs. Default: 10,000 if it simulates."""
    tasks: tuple[str, ...] = ()
    """Default: every task but `so101-pick-place`, if a tool needs one."""
    per_day: Annotated[StrictInt, Field(ge=1, le=86400)] | None = None
    """The most grants that one person takes in 24 hours. Default: as many as cover that time."""


class OAuthSettings(StrictModel):
    client_hosts: tuple[str, ...] = ()
    """The hosts from which MCP clients' Client ID Metadata Documents are fetched. Other clients register."""
