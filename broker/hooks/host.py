"""One connection to the host. The Python client would take longer to import than a whole hook may."""

import json
import ssl
from functools import cached_property
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from broker.hooks.protocol import Blocked

_CONNECT_S = 5


def told(problem: dict[str, Any]) -> str:
    """An error or a wait of the host's, with its rules and its hint."""
    rules = f" [{', '.join(problem['rules'])}]" if problem.get("rules") else ""
    hint = f"\nhint: {problem['hint']}" if problem.get("hint") else ""
    return f"{problem['message']}{rules}{hint}"


class Host:
    def __init__(
        self,
        credential: str | Path,
        grant: str | None = None,
        root: str | Path | None = None,
        url: str | None = None,
        ca: str | Path | None = None,
    ) -> None:
        self._credential, self._grant, self._root, self._url, self._ca = credential, grant, root, url, ca

    def post(self, route: str, **body: Any) -> Any:
        connection, prefix, headers = self._opened
        try:
            connection.request(
                "POST", f"{prefix}/v1/{route}", json.dumps(body, ensure_ascii=False).encode(), headers
            )
            response = connection.getresponse()
            reply = json.loads(response.read())
        except UnicodeEncodeError:
            raise Blocked("the call holds text that is not Unicode") from None
        except (OSError, HTTPException, ValueError) as error:
            raise Blocked(f"the host's reply was lost, or is not a broker's: {error}") from None
        if response.status not in (200, 202, 403):
            raise Blocked(f"the host refused the request: {told(reply['error'])}")
        return reply

    @cached_property
    def grant_id(self) -> str:
        """Looked up each time, so that a renewal needs no new settings."""
        if self._grant:
            return self._grant
        live: list[str] = [
            grant["grant_id"]
            for grant in self.post("readiness")["grants"]
            if any(tool.startswith("coding_agent.") for tool in grant["capabilities"])
        ]
        if not live:
            raise Blocked(
                "there is no live grant of `coding_agent.*`\nhint: ask your user to run `broker renew`"
            )
        if len(live) > 1:
            raise Blocked(
                "several live grants have `coding_agent.*`\nhint: ask your user to give the hook --grant"
            )
        return live[0]

    def _find(self) -> tuple[str, Path | None]:
        """The host's URL, and the certificate to trust. None is what the system trusts."""
        ca = Path(self._ca).expanduser() if self._ca else None
        issued = json.loads(
            Path(self._credential).expanduser().read_bytes()
        )  # `broker login` names the host.
        if url := self._url or issued.get("url"):
            return url, ca or issued.get("ca")
        if not self._root:
            from broker.workspace import Workspace  # Slow, so `connect` names the root.

            self._root = Workspace.locate().root
        root = Path(self._root).expanduser()
        if not (root / "host.json").exists():
            raise _unreachable(f"no host is running at the workspace `{root}`")
        return _member(root / "host.json", "url"), ca or root / "external-tls/server.pem"

    @cached_property
    def _opened(self) -> tuple[HTTPSConnection, str, dict[str, str]]:
        token = _member(Path(self._credential).expanduser(), "token")
        url, certificate = self._find()
        if (parts := urlsplit(url)).scheme != "https":
            raise Blocked(f"`{url}` is not HTTPS, so no token is sent to it")
        try:
            tls = ssl.create_default_context(cafile=certificate)
        except OSError as error:
            raise Blocked(f"cannot read the host's certificate `{certificate}`: {error.strerror}") from None
        connection = HTTPSConnection(parts.netloc, timeout=_CONNECT_S, context=tls)
        try:
            connection.connect()
        except OSError as error:
            raise _unreachable(f"cannot connect to the host at `{url}`: {error}") from None
        connection.sock.settimeout(None)  # The process's alarm bounds all that follows.
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        return connection, parts.path.rstrip("/"), headers


def _unreachable(why: str) -> Blocked:
    return Blocked(f"{why}\nhint: no tool can be used without it; ask your user to check `broker serve`")


def _member(path: Path, name: str) -> str:
    try:
        value = json.loads(path.read_bytes())[name].strip()
    except OSError as error:
        raise Blocked(f"cannot read `{path}`: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        value = ""
    # The error for a bad header would quote a token to the model.
    if not (value and value.isascii() and value.isprintable()):
        raise Blocked(f"`{path}` is not JSON with a `{name}`")
    return str(value)
