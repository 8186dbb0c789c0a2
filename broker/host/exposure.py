"""Where the host listens, and with which certificate. Nothing here opens a socket."""

import ssl
from datetime import UTC, datetime
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from cryptography import x509
from pydantic import AnyHttpUrl

from broker.config import HostSettings, WorkbenchSettings
from broker.domain.errors import SetupError, quoted
from broker.host.listening import PEM_HINT, tls_context
from broker.workspace import Workspace, expand_home

LOOPBACK = "127.0.0.1"
_SHARED_WITH_LOOPBACK = (LOOPBACK, "0.0.0.0")
"""The one socket of these addresses also serves this machine's clients."""


def addresses(workspace: Workspace, settings: HostSettings) -> dict[str, ssl.SSLContext]:
    """Each address to listen on. Clients on this machine always get the workspace's certificate."""
    place = f"{workspace.config}: "
    if (listen := _as_address(settings.listen)) is None:
        message = f"{place}`host.listen` is not an IP address: {quoted(settings.listen)}"
        raise SetupError("invalid_config", message, "give the address of one interface, or `0.0.0.0` for all")
    local, url = tls_context(workspace.certificate, workspace.tls_key), settings.url
    if listen.is_loopback and not (settings.certificate or settings.key or url):
        return {str(listen): local, LOOPBACK: local}
    if not (settings.certificate and settings.key and url):
        message = f"{place}to serve other machines, `[host]` needs `certificate`, `key` and `url`"
        raise SetupError("invalid_config", message, "use a certificate that those machines trust")
    if not _is_origin(url):
        message = f"{place}`host.url` is `https://NAME` or `https://NAME:PORT`"
        raise SetupError("invalid_config", message, "leave out any path, query or user name")
    shared, name = str(listen) in _SHARED_WITH_LOOPBACK, _name_in(url)
    if shared and _as_address(name):
        # TLS clients announce a name but never an address, so only the socket could tell them apart.
        message = f"{place}`host.url` holds an IP address, so `host.listen` cannot be `{listen}`"
        raise SetupError("invalid_config", message, "use a DNS name, or listen on that interface's address")
    _, public = own_certificate(workspace, settings.certificate, settings.key, url)

    def choose(connection: ssl.SSLSocket | ssl.SSLObject, wanted: str | None, _: object) -> None:
        if wanted and wanted.lower() == name:
            connection.context = public

    local.sni_callback = choose
    return {str(listen): local} if shared else {str(listen): public, LOOPBACK: local}


def origins(settings: HostSettings, port: int) -> list[str]:
    """The API's addresses. The one for other machines is first."""
    places = [(LOOPBACK, port), ("localhost", port)]
    if url := settings.url:
        places.insert(0, (url.host or "", url.port or 443))
    return [f"https://{name}:{port}".lower().removesuffix(":443") for name, port in places]


def public_workbench(workspace: Workspace, settings: WorkbenchSettings) -> ssl.SSLContext | None:
    """The TLS context for the Workbench's `public_url`, if it has one."""
    place, url = f"{workspace.config}: ", settings.public_url
    if not (url or settings.certificate or settings.key):
        return None
    if not (url and settings.certificate and settings.key):
        message = f"{place}`[workbench]` needs `public_url`, `certificate` and `key` together"
        raise SetupError("invalid_config", message, "give all three, or none")
    if not _is_origin(url):
        message = f"{place}`workbench.public_url` is `https://NAME` or `https://NAME:PORT`"
        raise SetupError("invalid_config", message, "give the Workbench a host name of its own, with no path")
    return tls_context(*(workspace.root / expand_home(path) for path in (settings.certificate, settings.key)))


def _is_origin(url: AnyHttpUrl) -> bool:
    extras = url.query or url.fragment or url.username
    return url.scheme == "https" and url.path == "/" and bool(url.port) and not extras


def own_certificate(
    workspace: Workspace, certificate: Path, key: Path, url: AnyHttpUrl
) -> tuple[x509.Certificate, ssl.SSLContext]:
    """Raises unless the owner's certificate matches its key, is in date and is for the name in `url`."""
    certificate, key = (workspace.root / expand_home(path) for path in (certificate, key))
    try:
        context = tls_context(certificate, key)
        leaf = x509.load_pem_x509_certificate(certificate.read_bytes())
    except ValueError:
        raise SetupError("tls_identity", f"{certificate} is not a certificate", PEM_HINT) from None
    start, end = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    if not start <= datetime.now(UTC) < end:
        message = f"{certificate} is valid only from {start:%Y-%m-%d} to {end:%Y-%m-%d}"
        raise SetupError("tls_identity", message, "replace it, or set this machine's clock")
    name, names = _name_in(url), _names_in(leaf)
    if name not in names and (_as_address(name) or f"*.{name.partition('.')[2]}" not in names):
        message = f"{certificate} is not for {quoted(name)}"
        listed = ", ".join(map(quoted, names[:10])) or "none"
        raise SetupError("tls_identity", message, f"use one of its alternative names in the URL: {listed}")
    return leaf, context


def _names_in(certificate: x509.Certificate) -> list[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    return [str(name.value).lower() for name in names if isinstance(name, x509.DNSName | x509.IPAddress)]


def _name_in(url: AnyHttpUrl) -> str:
    return (url.host or "").strip("[]").removesuffix(".")


def _as_address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None
