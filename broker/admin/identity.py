"""The host's TLS certificate, which is the only one that its clients trust."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from broker.domain.errors import SetupError
from broker.workspace import Workspace, make_folder, write_private

LIFETIME = timedelta(days=825)
"""The longest that macOS accepts of a server's certificate."""
PIN = "certificate_sha256"
"""The setting that holds the fingerprint of the certificate that this workspace made."""


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def create(workspace: Workspace, now: datetime | None = None) -> x509.Certificate:
    now = now or datetime.now(UTC)
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "broker host")])
    addresses = [x509.IPAddress(ip_address("127.0.0.1")), x509.IPAddress(ip_address("::1"))]
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now - timedelta(days=1) + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([*addresses, x509.DNSName("localhost")]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    make_folder(workspace.certificate.parent)
    write_private(
        workspace.tls_key,
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
    write_private(workspace.certificate, certificate.public_bytes(pem))
    return certificate


def check(workspace: Workspace, pinned: str | None) -> x509.Certificate:
    """Raises unless the identity is whole, unchanged and in date. It is never mended silently."""
    for path in (workspace.certificate, workspace.tls_key):
        if not path.exists():
            raise _broken(f"the host's TLS identity is incomplete: {path} is missing")
    try:
        certificate, *others = x509.load_pem_x509_certificates(workspace.certificate.read_bytes())
        key = serialization.load_pem_private_key(workspace.tls_key.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise _broken(f"the TLS certificate or key in {workspace.certificate.parent} is damaged") from None
    if certificate.not_valid_after_utc <= datetime.now(UTC):
        raise _broken(f"the TLS certificate expired on {certificate.not_valid_after_utc:%Y-%m-%d}")
    # Clients trust every certificate in the file.
    if others or pinned not in (None, fingerprint(certificate)):
        raise _broken(f"the TLS certificate {workspace.certificate} has changed since this workspace made it")
    if key.public_key() != certificate.public_key():
        raise _broken(f"the TLS key {workspace.tls_key} has changed: it does not match the certificate")
    if datetime.now(UTC) < certificate.not_valid_before_utc:
        raise _broken("the TLS certificate is not valid yet, so this machine's clock is probably wrong")
    return certificate


def _broken(message: str) -> SetupError:
    hint = "put the original files back, or make a new identity with `broker certificate renew`"
    return SetupError("tls_identity", message, hint)
