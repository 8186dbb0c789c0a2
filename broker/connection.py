"""Finds a host, verifies its certificate, and exchanges JSON with it. Never starts one."""

import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx2
import msgspec

from broker.domain.errors import Forbidden, OutcomeUnknown, Refusal, SetupError, advice, invalid, quoted
from broker.domain.operations import ErrorReply
from broker.failover import CONNECT_S, Failover, in_thread, split_urls
from broker.workspace import Workspace, expand_home

T = TypeVar("T")

_TIMEOUT = httpx2.Timeout(90, connect=5)
_UNHURRIED = httpx2.Timeout(90, connect=5, read=None)
"""Longer than the host holds a request."""


_SLOW_ACTIONS = (
    "erase",
    "reload_policy",
    "approve_rules",
    "roll_back_rules",
    "reload_tools",
    "accept_upstream",
)


class _Credential(msgspec.Struct):
    token: str


class Issued(msgspec.Struct):
    """What a credential file from `broker login` says of its host."""

    url: str
    ca: str | None = None

    @classmethod
    def read(cls, credential: str | Path) -> "Issued | None":
        """What is wrong with a file is reported when its token is read."""
        with suppress(OSError, UnicodeDecodeError, msgspec.DecodeError):
            return msgspec.json.decode(expand_home(credential).read_text("utf-8-sig"), type=cls)
        return None


class _HostFile(msgspec.Struct):
    url: str


def read_token(path: str | Path) -> str:
    try:
        text = expand_home(path).read_text("utf-8-sig")
        token = msgspec.json.decode(text, type=_Credential).token.strip()
    except OSError as error:
        message = f"cannot read the credential {quoted(path, 400)}: {error.strerror}"
        hint = advice(error, "name the file that `broker connect` or `enroll` wrote")
        raise SetupError("credential", message, hint) from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        token = ""
    if not (token and token.isascii() and token.isprintable()):
        message = f"{quoted(path, 400)} is not a credential file"
        raise SetupError("credential", message, "it is UTF-8 JSON with a `token`, as `enroll` writes it")
    return token


def _checked_url(url: str) -> str:
    if not url.lower().startswith("https://"):
        raise SetupError("insecure_url", f"{quoted(url)} is not HTTPS, so no token is sent to it")
    try:
        parts = urlsplit(url)
        # Reading the port checks its range, and the socket would encode the name in this way.
        usable = parts.port != 0 and (parts.hostname or "").encode("idna")
    except ValueError:
        usable = False
    if not usable or "?" in url or "#" in url or "," in parts.netloc:
        raise invalid(f"{quoted(url)} is not a host's URL", "it reads https://NAME:PORT")
    return url.rstrip("/")


@dataclass(frozen=True)
class Endpoint:
    """Where the host is. `url` and `ca` stand in for the workspace, and `port` for its host.json."""

    workspace: Workspace
    url: str | None = None
    """One, or several with commas between."""
    ca: str | Path | None = None
    port: int | None = None
    is_away: bool = False
    """The host is not that of any workspace on this machine."""

    def for_holder_of(self, credential: str | Path) -> "Endpoint":
        if self.port or not (issued := Issued.read(credential)):
            return self
        return replace(self, url=self.url or issued.url, ca=self.ca or issued.ca, is_away=True)

    @cached_property
    def urls(self) -> list[str]:
        return [_checked_url(url) for url in split_urls(self.url)] if self.url else []

    @cached_property
    def failover(self) -> Failover | None:
        return Failover(self.urls, self.tls) if len(self.urls) > 1 else None

    def ask(self, send: Callable[[str], T], *, acts: bool = False) -> T:
        """`send` is given the host's URL. With several hosts it may run again, in another thread."""
        if self.failover:
            return self.failover.ask(lambda url: in_thread(partial(send, url)), acts=acts)
        return send(self.address())

    def timeout(self, usual: httpx2.Timeout) -> httpx2.Timeout:
        return httpx2.Timeout(**usual.as_dict() | {"connect": CONNECT_S}) if self.failover else usual

    def address(self) -> str:
        """Read anew for each request, since a host that restarts may move."""
        if self.urls:
            return (self.failover and self.failover.active) or self.urls[0]
        if self.port:
            return _checked_url(f"https://127.0.0.1:{self.port}")
        try:
            url = msgspec.json.decode(self.workspace.host_file.read_bytes(), type=_HostFile).url
        except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            raise self.not_running() from None
        except OSError as error:
            message = f"cannot read {quoted(self.workspace.host_file, 400)}: {error.strerror}"
            raise Refusal("unavailable", message, advice(error, "check --root")) from None
        return _checked_url(url)

    @property
    def _place(self) -> str:
        if self.failover:
            return "that URL"  # The failover names each before its fault.
        return quoted(self.url) if self.url else f"the workspace {quoted(self.workspace.root, 400)}"

    def not_running(self) -> Refusal:
        message = f"no host is running at {self._place}"
        return Refusal("unavailable", message, "the owner starts it with `broker serve`")

    @property
    def trusted(self) -> Path | None:
        """The one certificate to trust. With a `url` alone there is none, and the system's are trusted."""
        if self.url and not self.ca and (self.is_away or not self.workspace.certificate.exists()):
            return None
        return expand_home(self.ca or self.workspace.certificate)

    @cached_property
    def tls(self) -> ssl.SSLContext:
        if (certificate := self.trusted) is None:
            return ssl.create_default_context()
        try:
            return ssl.create_default_context(cafile=certificate)
        except OSError as error:
            message = f"cannot read the host's certificate {quoted(certificate, 400)}: {error.strerror}"
            hint = "check --root, or give --url and --ca"
            hint = hint if isinstance(error, ssl.SSLError) else advice(error, hint)
            raise SetupError("certificate", message, hint) from None

    def explain(self, error: httpx2.HTTPError | httpx2.InvalidURL) -> Refusal | OutcomeUnknown:
        """Tells a request that was never sent from one whose reply was lost."""
        if isinstance(error, httpx2.InvalidURL):
            return Refusal("invalid_request", f"{quoted(self.url)} is not a URL: {error}")
        if not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout):
            hint = "send the same request, with the same UUID, to learn what became of it"
            return OutcomeUnknown("lost_reply", f"the reply was lost: {error or type(error).__name__}", hint)
        if "certificate has expired" in str(error):
            hint = "the owner stops the host and runs `broker certificate renew`"
            return Refusal("untrusted_host", "the host's certificate has expired, so no token was sent", hint)
        # A handshake that merely breaks off is a host that is stopping.
        if "SSL" in str(error) and "EOF" not in str(error):
            message = f"the server did not present the host's certificate, so no token was sent: {error}"
            return Refusal("untrusted_host", message, "check --root, --port, --url and --ca")
        cause = _first_cause(error)
        if isinstance(cause, ConnectionRefusedError):
            return self.not_running()
        why = str(cause) if isinstance(error, httpx2.ConnectError) else "it took too long"
        message = f"cannot connect to the host at {self._place}: {why or 'it closed the connection'}"
        return Refusal("unavailable", message, "nothing was sent, so try again; the host's log may say more")


def _first_cause(error: BaseException) -> BaseException:
    """The HTTP client wraps the system's error in several of its own."""
    while True:
        inner = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
        if (inner := inner or error.__context__) is None or getattr(error, "errno", None):
            return error
        error = inner


def decode_reply(response: httpx2.Response, kind: type[T]) -> T:
    """Raises the Refusal of a request that made no operation."""
    try:
        # A 403 is a denied call, or else a request that no role reaches.
        if response.status_code in (200, 202, 403) and not response.content.startswith(b'{"error"'):
            return msgspec.json.decode(response.content, type=kind)
        error = msgspec.json.decode(response.content, type=ErrorReply).error
    except msgspec.DecodeError:
        message = f"the reply, with HTTP status {response.status_code}, is not a broker's"
        raise OutcomeUnknown(
            "lost_reply", message, "send the same request again, with the same UUID"
        ) from None
    if error.rules:
        raise Forbidden(error.code, error.message, error.hint, error.rules)
    raise Refusal(error.code, error.message, error.hint)


class Connection:
    def __init__(self, endpoint: Endpoint, credential: str | Path) -> None:
        self.endpoint = endpoint.for_holder_of(credential)
        self._credential = credential

    @cached_property
    def _http(self) -> httpx2.Client:
        headers = {
            "authorization": f"Bearer {read_token(self._credential)}",
            "content-type": "application/json",
        }
        # Proxies named in the environment have no business seeing this traffic.
        return httpx2.Client(verify=self.endpoint.tls, headers=headers, timeout=_TIMEOUT, trust_env=False)

    def post(self, path: str, body: Any, kind: type[T]) -> T:
        # Counting a new tally from the whole record, proving guarantees or erasing can take any time.
        is_slow = isinstance(body, dict) and body.get("action") in _SLOW_ACTIONS
        timeout = self.endpoint.timeout(_UNHURRIED if is_slow else _TIMEOUT)
        request_id = body.get("request_id") if isinstance(body, dict) else None
        try:
            content = msgspec.json.encode(body)
        except UnicodeEncodeError:
            raise invalid("the request holds text that is not UTF-8") from None

        def send(url: str) -> T:
            try:
                response = self._http.post(url + path, content=content, timeout=timeout)
            except (httpx2.HTTPError, httpx2.InvalidURL) as error:
                raise self.endpoint.explain(error) from None
            return decode_reply(response, kind)

        try:
            return self.endpoint.ask(send, acts=request_id is not None)
        except OutcomeUnknown as lost:
            if request_id:
                lost.hint = f"send it again with the request UUID {request_id} to learn what became of it"
            raise

    def close(self) -> None:
        if http := self.__dict__.pop("_http", None):
            http.close()
