"""A host on a thread of the test's own process, and the owner's own certificate."""

import json
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from anyio.from_thread import start_blocking_portal
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from broker.cli.server import serving
from broker.host.host import open_host
from broker.workspace import write_private


@contextmanager
def served(workspace, *, clock=None, port=0, http_mcp=False):
    """Quicker to start than a process, and its clock can be set. Gives the `Host`."""

    @asynccontextmanager
    async def running():
        async with open_host(workspace, clock=clock) as host, serving(host, port, http_mcp):
            yield host

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(running()) as host:
        yield host


def make_certificate(folder, *names, days=90):
    """Writes own.pem and own.key, as an owner would get them for `names`."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "the owner's")])
    listed = [x509.IPAddress(ip_address(n)) if n[-1].isdigit() else x509.DNSName(n) for n in names]
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=30))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectAlternativeName(listed), critical=False)
        .sign(key, hashes.SHA256())
    )
    write_private(folder / "own.pem", certificate.public_bytes(Encoding.PEM))
    write_private(folder / "own.key", key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))


def host_table(**settings):
    """`[host]` with the files of `make_certificate`. None leaves a setting out."""
    settings = {"certificate": "own.pem", "key": "own.key", "url": "https://broker.test:8443"} | settings
    return "[host]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items() if v is not None)
