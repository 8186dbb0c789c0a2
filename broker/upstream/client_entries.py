"""One server's entry in a client's configuration, in the spellings of the common clients."""

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from broker.domain.errors import invalid, quoted

_MAY_RESTRICT = re.compile(
    r"allow|deny|denied|block|forbid|[ei][xn]clude|(dis|en)able|restrict|sandbox|read.?only|permission"
    r"|tools|filter|whitelist|blacklist|experimental_environment|environment_id",
    re.IGNORECASE,
)
_RESTRICT_NOTHING = {"alwaysAllow", "autoApproveTools", "default_tools_approval_mode", "sandbox"}
"""`sandbox` counts only under `sandboxEnabled`."""


def _as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, bool | int | float) else value


def _set_only(table: Any) -> Any:
    return {k: v for k, v in table.items() if v is not None} if isinstance(table, dict) else table


Text = Annotated[str, BeforeValidator(_as_text)]
Texts = Annotated[dict[str, Text], BeforeValidator(_set_only)]


def _spelt(*names: str) -> Any:
    """Of two spellings in one entry the first is read, and the other counts as unread."""
    return Field(None, validation_alias=AliasChoices(*names))


def _as_words(value: Any) -> Any:
    return value.split() if isinstance(value, str) else value


class EntryOAuth(BaseModel):
    model_config = ConfigDict(extra="allow")

    enabled: bool = True
    id: Text | None = _spelt("clientId", "client_id")
    secret: Text | None = _spelt("clientSecret", "client_secret")
    scopes: Annotated[list[str] | None, BeforeValidator(_as_words)] = _spelt("scopes", "scope")
    issuer: str | None = _spelt("issuer", "authServerMetadataUrl")
    redirect_uri: str | None = _spelt("redirectUri")
    port: int | None = _spelt("callbackPort", "callback_port")


class Entry(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: str | None = None
    """The connection finds the transport by itself."""
    command: str | None = None
    args: list[Text] = []
    env: Texts = {}
    env_file: str | None = _spelt("envFile")
    env_vars: list[str] = []
    cwd: str | None = None
    url: str | None = _spelt("httpUrl", "url", "serverUrl")
    headers: Texts | None = _spelt("headers", "http_headers")
    env_http_headers: dict[str, str] = {}
    bearer_token_env_var: str | None = None
    oauth: EntryOAuth | None = None
    disabled: bool = False
    enabled: bool = True
    include: list[str] | None = _spelt("includeTools", "enabled_tools", "enabledTools")
    exclude: list[str] | None = _spelt("excludeTools", "disabled_tools", "disabledTools")
    startup_timeout_sec: float | None = None
    startup_timeout_ms: float | None = None
    tool_timeout_sec: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _common_form(cls, given: Any) -> Any:
        if not isinstance(entry := _set_only(given), dict):
            return given
        if "\\u0000" in json.dumps(entry, default=str).replace("\\\\", ""):
            raise ValueError("it holds a NUL character")
        if isinstance(entry.get("command"), dict):  # Zed nests these.
            nested = dict(entry["command"])
            entry |= {"command": nested.pop("path", None), **_set_only(nested)}
        if isinstance(line := entry.get("command"), str) and not entry.get("args") and _is_a_line(line):
            entry["command"], *entry["args"] = shlex.split(line)
        if isinstance(entry.get("tools"), list) and "includeTools" not in entry:  # GitHub Copilot.
            entry["includeTools"] = entry.pop("tools")
        if isinstance(entry.get("oauth"), bool):
            entry["oauth"] = {"enabled": entry["oauth"]}
        return entry

    @property
    def unread(self) -> list[str]:
        return list(self.model_extra or ())

    @property
    def is_the_broker(self) -> bool:
        words = [Path(self.command or "").name, *self.args]
        return "broker" in words and bool({"mcp", "docs-mcp"} & set(words))

    def refuse_lost_restrictions(self) -> None:
        unread = self.model_extra or {}
        if unread.get("sandboxEnabled"):
            hint = "`broker upstream add` it in a container, or remove that key to run it unconfined"
            raise invalid("`sandboxEnabled` confines it, and the broker has no sandbox for a program", hint)
        for key, value in unread.items():
            if key in _RESTRICT_NOTHING or (key == "tools" and _only_asks(value)):
                continue
            if _MAY_RESTRICT.search(key) and value is not False:
                hint = "list its tools in `includeTools` or `excludeTools`, or remove that key"
                raise invalid(f"{quoted(key)} may restrict it, and the broker does not read that key", hint)


def _is_a_line(command: str) -> bool:
    """Cursor takes `npx -y server` for a command. A program's path may have a space in it too."""
    words = command.split()
    if len(words) < 2 or shutil.which(command):
        return False
    return not set("/$") & set(words[0]) or bool(shutil.which(words[0]))


def _only_asks(tools: Any) -> bool:
    """Whether this is Codex's table of the tools that it asks its user about, with none switched off."""
    return isinstance(tools, dict) and all(
        isinstance(own, dict) and own.get("enabled", True) for own in tools.values()
    )
