"""One connection to the host. The Python client would take longer to import than a whole hook may."""

import json
import ssl
from collections.abc import Callable
from functools import cached_property, partial
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from broker.hooks.protocol import Blocked

_CONNECT_S = 5
_NO_HOST = "no tool can be used without it; ask your user to check `broker serve`"


def told(problem: dict[str, Any]) -> str:
    """An error or a wait of the host's, with its rules and its hint."""
    rules = f" [{', '.join(problem['rules'])}]" if problem.get("rules") else ""
    hint = f"\nhint: {problem['hint']}" if problem.get("hint") else ""
    return f"{problem['message']}{rules}{hint}"


class _Unserved(Blocked):
    def __init__(self, code: str, message: str, hint: str | None = None) -> None:
        super().__init__(code, message, hint)

    def __str__(self) -> str:
        return told({"message": self.args[1], "hint": self.args[2]})


class HostConnection:
    def __init__(
        self,
        credential: str | Path,
        grant: str | None = None,
        root: str | Path | None = None,
        url: str | None = None,
        ca: str | Path | None = None,
    ) -> None:
        self._credential, self._grant, self._root, self._url, self._ca = credential, grant, root, url, ca
        self._idle: dict[str, HTTPSConnection] = {}

    def post(self, route: str, **body: Any) -> Any:
        try:
            content = json.dumps(body, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise Blocked("the call holds text that is not Unicode") from None
        return self._ask(route, content)

    @cached_property
    def _ask(self) -> Callable[[str, bytes], Any]:
        token = _member(Path(self._credential).expanduser(), "token")
        url, certificate = self._find()
        try:
            tls = ssl.create_default_context(cafile=certificate)
        except OSError as error:
            raise Blocked(f"cannot read the host's certificate `{certificate}`: {error.strerror}") from None
        send = partial(self._send, token, tls)
        return _with_failover(url, tls, send) if "," in url else partial(send, _CONNECT_S, _checked(url))

    def _send(
        self, token: str, tls: ssl.SSLContext, connect_s: int, url: str, route: str, body: bytes
    ) -> Any:
        parts = urlsplit(url)
        if (connection := self._idle.pop(url, None)) is None:
            connection = HTTPSConnection(parts.netloc, timeout=connect_s, context=tls)
            try:
                connection.connect()
            except OSError as error:
                code = "untrusted_host" if isinstance(error, ssl.SSLCertVerificationError) else "unavailable"
                raise _Unserved(code, f"cannot connect to the host at `{url}`: {error}", _NO_HOST) from None
            connection.sock.settimeout(None)  # The process's alarm bounds all that follows.
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        try:
            connection.request("POST", f"{parts.path.rstrip('/')}/v1/{route}", body, headers)
            response = connection.getresponse()
            reply = json.loads(response.read())
        except (OSError, HTTPException, ValueError) as error:
            connection.close()
            raise _Unserved(
                "lost_reply", f"the host's reply was lost, or is not a broker's: {error}"
            ) from None
        if response.status not in (200, 202, 403):
            connection.close()
            problem = reply["error"]
            message = f"the host refused the request: {told(problem | {'hint': None})}"
            raise _Unserved(problem["code"], message, problem.get("hint"))
        self._idle[url] = connection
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
            raise _Unserved("unavailable", f"no host is running at the workspace `{root}`", _NO_HOST)
        return _member(root / "host.json", "url"), ca or root / "external-tls/server.pem"


def _with_failover(text: str, tls: ssl.SSLContext, send: Callable[..., Any]) -> Callable[[str, bytes], Any]:
    from broker.domain.errors import BrokerError, Refusal  # With one host, the hook is spared these.
    from broker.failover import CONNECT_S, Failover, in_thread, split_urls

    failover = Failover([_checked(url) for url in split_urls(text)], tls)

    def attempt(url: str, route: str, body: bytes) -> Any:
        try:
            return send(CONNECT_S, url, route, body)
        except _Unserved as error:
            raise Refusal(*error.args) from None

    def ask(route: str, body: bytes) -> Any:
        try:
            # Whatever became of a request, the tool does not run without the reply.
            return failover.ask(lambda url: in_thread(partial(attempt, url, route, body)), acts=False)
        except BrokerError as error:
            raise _Unserved(error.code, error.message, error.hint) from None

    return ask


def _checked(url: str) -> str:
    if urlsplit(url).scheme != "https":
        raise Blocked(f"`{url}` is not HTTPS, so no token is sent to it")
    return url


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
