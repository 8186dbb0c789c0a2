"""broker.toml."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AnyHttpUrl, Field, StrictBool, StrictInt, field_validator

from broker.config.external import CodingAgent, ExternalTools
from broker.config.models import StrictModel, validate
from broker.config.secrets import Secret
from broker.config.simulation import OwnController, OwnTask, SimulationSettings
from broker.config.teams import OAuthSettings, Offer, SignInSettings
from broker.config.upstreams import ResultSettings, Upstream
from broker.domain.bounds import Bounds
from broker.domain.errors import Refusal, SetupError, quoted
from broker.domain.tools import BUILTIN_DOMAINS, Band
from broker.workspace import Workspace

Port = Annotated[StrictInt, Field(ge=0, le=65535)]
Label = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]


class HostSettings(StrictModel):
    port: Port = 0
    """0 keeps the last port if it is free, and else picks one."""
    listen: str = "127.0.0.1"
    """An address beyond loopback also needs `certificate`, `key` and `url`."""
    certificate: Path | None = None
    """The owner's own certificate chain, served to clients that ask for the name in `url`."""
    key: Path | None = None
    """Its private key, in PEM with no passphrase."""
    url: AnyHttpUrl | None = None
    """How clients on other machines reach the API."""


class StateSettings(StrictModel):
    url: Secret
    """A `postgresql://` URL. Needs the `postgres` extra."""
    schema_name: Annotated[str, Field(alias="schema", pattern=r"^[a-z_][a-z0-9_]{0,62}$")] = "broker"
    """Each workspace in a database has its own."""
    takeover_s: Annotated[StrictInt, Field(ge=1, le=3600)] = 10
    """How long an active host may be silent before it loses its place."""
    drain_s: Annotated[StrictInt, Field(ge=0, le=3600)] = 10
    """How long a host that is told to stop waits for the calls that it is running."""


class ToolSettings(ResultSettings):
    band: Band | None = None
    """May raise a built-in tool's band, never lower it."""
    labels: tuple[Label, ...] = ()
    """Labels for rules to name, and for `context.seen`."""


class FrontEnd(StrictModel):
    """A front end that may sign user contexts. The table's name is the JWT's `iss`."""

    algorithm: Literal["EdDSA", "ES256", "RS256", "HS256"] = "EdDSA"
    key: Secret
    """The PEM public key or, for HS256, the shared secret."""


class Webhook(StrictModel):
    url: AnyHttpUrl
    secret: Secret
    """A Standard Webhooks secret: `whsec_` and base64."""
    previous_secret: Secret | None = None
    """While the secret is being replaced, each message is signed with this one too."""

    @property
    def secrets(self) -> list[Secret]:
        return [self.secret, *filter(None, [self.previous_secret])]


class WorkbenchSettings(StrictModel):
    port: Port = 0
    """The loopback HTTP port. 0 keeps the last one if it is free, and else picks one."""
    public_url: AnyHttpUrl | None = None
    """Also serves the Workbench over HTTPS at this URL. Needs `certificate` and `key`."""
    public_listen: str = "127.0.0.1"
    """The address to listen on for `public_url`."""
    public_port: Port | None = None
    """The port to listen on, if a proxy stands between. Default: that of `public_url`."""
    certificate: Path | None = None
    """The certificate chain for `public_url`, in PEM: absolute or from the workspace."""
    key: Path | None = None
    """Its private key, in PEM with no passphrase."""
    session_s: Annotated[StrictInt, Field(ge=1, le=30 * 86400)] = 12 * 3600
    """How long a sign-in lasts."""


class TelemetrySettings(StrictModel):
    endpoint: AnyHttpUrl | None = None
    """An OTLP/HTTP receiver, such as `http://127.0.0.1:4318`. Needs the `telemetry` extra."""
    interval_s: Annotated[float, Field(gt=0, le=3600)] = 10
    """Time between exports."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug` logs a line for each receipt."""


class RoleSettings(StrictModel):
    reviewer: tuple[str, ...] = ()
    """The groups whose members have the rules."""
    auditor: tuple[str, ...] = ()
    """The groups whose members read the record."""
    operator: tuple[str, ...] = ()
    """The groups whose members run clients, grants and upstreams' logins."""
    second_reviewer: StrictBool = False
    """No reviewer can change the rules without another's approval."""


class Config(StrictModel):
    host: HostSettings = HostSettings()
    state: StateSettings | None = None
    bounds: Bounds = Bounds()
    tools: dict[str, ToolSettings] = {}
    tasks: dict[Label, OwnTask] = {}
    controllers: dict[Label, OwnController] = {}
    simulation: SimulationSettings = SimulationSettings()
    upstreams: dict[str, Upstream] = {}
    external: ExternalTools = {}
    coding_agent: CodingAgent | None = None
    plugins: list[str] = []
    """The `broker.tools` entry points to load."""
    front_ends: dict[str, FrontEnd] = {}
    roles: RoleSettings = RoleSettings()
    sign_in: SignInSettings | None = None
    offers: dict[Label, Offer] = {}
    oauth: OAuthSettings = OAuthSettings()
    webhooks: list[Webhook] = []
    workbench: WorkbenchSettings = WorkbenchSettings()
    telemetry: TelemetrySettings = TelemetrySettings()

    @field_validator("tools", mode="before")
    @classmethod
    def _unquoted_ids(cls, tools: Any) -> Any:
        """To TOML, `[tools.simulation.start]` is a table inside a table."""
        if not isinstance(tools, dict):
            return tools
        flat: dict[str, Any] = {}
        for name, table in tools.items():
            nested = name in BUILTIN_DOMAINS and isinstance(table, dict)
            found = {f"{name}.{tool}": part for tool, part in table.items()} if nested else {name: table}
            if twice := flat.keys() & found.keys():
                raise ValueError(f"{quoted(min(twice))} is given twice")
            flat |= found
        return flat


def parse_config(text: str, source: Path) -> Config:
    try:
        return validate(Config, tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise SetupError("invalid_config", f"{source} is not valid TOML: {error}") from None
    except Refusal as error:
        raise SetupError("invalid_config", f"{source}: {error.message}", error.hint) from None


def load_config(workspace: Workspace) -> Config:
    try:
        return parse_config(workspace.config.read_text("utf-8-sig"), workspace.config)
    except FileNotFoundError:
        if workspace.config.is_symlink():  # The defaults would silently lower bands and drop labels.
            message = f"{workspace.config} is a link to nothing"
            raise SetupError("invalid_config", message, "mend the link, or remove it") from None
        return Config()
    except UnicodeDecodeError:
        raise SetupError("invalid_config", f"{workspace.config} is not UTF-8", "save it as UTF-8") from None
