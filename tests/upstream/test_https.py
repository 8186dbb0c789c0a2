"""Upstreams over TLS, against a server on this machine with a certificate from an authority of its own."""

import json
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import ThreadingHTTPServer
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.harness import write_workspace
from tests.upstream.support import JsonHandler, accept, governed, upstream_cli

pytestmark = pytest.mark.anyio

RESULT = {"content": [{"type": "text", "text": "done"}]}


class Authority:
    def __init__(self, folder, name):
        self.folder, self.file = folder, folder / f"{name}.pem"
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.name = x509.Name.from_rfc4514_string(f"CN={name}")
        signs = x509.KeyUsage(*[False] * 5, True, True, False, False)
        self.file.write_bytes(self._sign(self.name, self.key, 1, x509.BasicConstraints(True, 0), signs))

    def _sign(self, subject, key, days, *critical):
        now, own = datetime.now(UTC), self.key.public_key()
        builder = (
            x509.CertificateBuilder(self.name, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=9))
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(own), critical=False)
        )
        for extension in critical:
            builder = builder.add_extension(extension, critical=True)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def issue(self, name=None, days=1):
        """A server's TLS context. Its certificate is left in server.pem."""
        key, chain, secret = (
            ec.generate_private_key(ec.SECP256R1()),
            self.folder / "server.pem",
            self.folder / "key",
        )
        named = x509.DNSName(name) if name else x509.IPAddress(ip_address("127.0.0.1"))
        subject = x509.Name.from_rfc4514_string("CN=server")
        chain.write_bytes(self._sign(subject, key, days, x509.SubjectAlternativeName([named])))
        secret.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain, secret)
        return context


class Handler(JsonHandler):
    def parse_request(self):
        parsed = super().parse_request()
        self.server.tokens.append(self.headers["authorization"])
        return parsed

    def call(self, request):
        self.server.calls += 1
        self.answer(request, RESULT)


class Server(ThreadingHTTPServer):
    """Each connection carries one request, under the `tls` of that moment."""

    def get_request(self):
        connection, address = super().get_request()
        connection.settimeout(10)
        return self.tls.wrap_socket(connection, server_side=True), address

    @property
    def url(self):
        return f"https://127.0.0.1:{self.server_port}/mcp"

    def table(self, ca=None):
        head = (
            f'[upstreams.s]\nurl = "{self.url}"\nband = "standard"\nheaders.Authorization.env = "TLS_TOKEN"\n'
        )
        return head + (f"ca = {json.dumps(str(ca))}\n" if ca else "")


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "ours")


@pytest.fixture
def server(authority, monkeypatch):
    monkeypatch.setenv("TLS_TOKEN", "open-sesame")
    with Server(("127.0.0.1", 0), Handler) as server:
        server.tls, server.tokens, server.calls = authority.issue(), [], 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def tried(root, table):
    write_workspace(root, table)
    done = upstream_cli(root, "accept", "s", "--yes")
    return done.exit_code, done.stderr


async def test_calls_go_to_a_server_that_ca_vouches_for_and_to_no_other(tmp_path, server, authority):
    async with governed(tmp_path, server.table(authority.file)) as (host, agent):
        assert await agent.result("s.act") == RESULT
        assert set(server.tokens) == {"open-sesame"}

        heard, other = len(server.tokens), Authority(tmp_path, "other")
        server.tls = other.issue()
        unsent = await agent.call("s.act")
        assert (unsent.status, unsent.error.code) == ("failed", "upstream_unavailable")
        assert "certificate is not trusted" in host.host.health()["upstreams"]["s"]["problem"]
        assert len(server.tokens) == heard

        host.workspace.config.write_text(server.table(other.file))
        assert (await accept(host, "s")).status == "succeeded"
        assert await agent.result("s.act") == RESULT
    assert server.calls == 2


@pytest.mark.parametrize(
    ("issued", "trusted", "reason"),
    [
        ({}, None, "unable to get local issuer"),
        ({}, "other", "unable to get local issuer"),
        ({"name": "elsewhere.test"}, "ours", "mismatch"),
        ({"days": -1}, "ours", "expired"),
    ],
)
def test_a_server_that_is_not_trusted_never_sees_the_token(
    tmp_path, server, authority, issued, trusted, reason
):
    Authority(tmp_path, "other")
    server.tls = authority.issue(**issued)
    code, said = tried(tmp_path / "workspace", server.table(trusted and tmp_path / f"{trusted}.pem"))
    assert (code, server.tokens) == (1, [])
    assert all(words in said for words in ("certificate is not trusted", reason, "`ca`")), said


def test_ca_takes_the_place_of_the_systems_certificates(tmp_path, server, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    assert tried(tmp_path / "workspace", server.table(Authority(tmp_path, "other").file))[0] == 1


@pytest.mark.parametrize("form", ["from the workspace", "from home", "BOM and CRLF", "the server's own"])
def test_ca_is_read_as_people_keep_it(tmp_path, server, authority, form, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    pem = (
        "\ufeff" + authority.file.read_text() + "# Autorité\n" + Authority(tmp_path, "other").file.read_text()
    )
    (tmp_path / "saved.pem").write_text(pem, "utf-8", newline="\r\n")
    ca = {
        "from the workspace": "../ours.pem",
        "from home": "~/ours.pem",
        "BOM and CRLF": "../saved.pem",
        "the server's own": "../server.pem",
    }[form]
    code, said = tried(tmp_path / "workspace", server.table(ca))
    assert code == 0, said


@pytest.mark.parametrize(
    ("ca", "reason"),
    [
        ("missing.pem", "No such file"),
        ("~no-such-user/ca.pem", "No such file"),
        ("../key", "no PEM certificate"),
    ],
)
def test_a_ca_that_cannot_be_used_is_named(tmp_path, server, ca, reason):
    code, said = tried(tmp_path / "workspace", server.table(ca))
    assert (code, "`ca`" in said, reason in said) == (1, True, True), said


@pytest.mark.parametrize("url", ['"http://127.0.0.1:PORT/mcp"', '{ env = "PLAIN_URL" }'])
def test_ca_is_not_silently_ignored_beside_a_plain_url(tmp_path, server, authority, url, monkeypatch):
    monkeypatch.setenv("PLAIN_URL", server.url.replace("https", "http"))
    table = server.table(authority.file).replace(
        f'"{server.url}"', url.replace("PORT", str(server.server_port))
    )
    code, said = tried(tmp_path / "workspace", table)
    assert (code, "`ca` needs an https:// `url`" in said) == (1, True), said


def test_add_takes_a_ca(tmp_path, server, authority, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = upstream_cli(tmp_path / "workspace", "add", "s", "--url", server.url, "--ca", "ours.pem", "--yes")
    assert done.exit_code == 0, done.output
