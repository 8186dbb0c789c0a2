"""Serving other machines. Whatever address a setting names, these tests bind only 127.0.0.1."""

import ssl

import httpx2
import pytest

from broker.admin import identity
from broker.client import Owner, Refusal, result_of
from broker.config import parse_config
from broker.connection import read_token
from broker.domain.errors import SetupError
from broker.host.exposure import addresses
from broker.host.listening import bind
from broker.workspace import Workspace
from tests.harness import write_workspace
from tests.ops.support import host_table, make_certificate, served

ELSEWHERE = "192.0.2.7"


@pytest.fixture
def workspace(tmp_path):
    make_certificate(tmp_path, "broker.test", "*.fleet.test", ELSEWHERE)
    return Workspace.locate(tmp_path)


@pytest.fixture
def bound(monkeypatch):
    """The addresses and ports that the host asks for, each with the free loopback port that it is given."""
    asked = []

    def bind_loopback(store, setting, address, port):
        listener = bind("127.0.0.1", 0)
        asked.append((address, port, listener.getsockname()[1]))
        return listener

    monkeypatch.setattr("broker.cli.server.bind_remembered", bind_loopback)
    monkeypatch.setattr("broker.web.serving.bind_remembered", lambda *_: bind("127.0.0.1", 0))
    return asked


def ask_as(name, port, workspace):
    """Asks for the status as a client would that reaches this port by `name`, and trusts only own.pem."""
    trust = ssl.create_default_context(cafile=workspace.root / "own.pem")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    headers = {"authorization": f"Bearer {read_token(workspace.owner_credential)}"}
    with httpx2.Client(verify=trust, trust_env=False, headers=headers) as http:
        url = f"https://127.0.0.1:{port}/v1/owner/inbox"
        return http.post(url, json={}, extensions={"sni_hostname": name}).status_code


def test_on_one_socket_the_name_chooses_the_certificate(workspace, bound):
    write_workspace(workspace.root, host_table(listen="0.0.0.0"))
    with served(workspace, port=None), Owner(root=workspace.root) as owner:
        [(address, wanted, port)] = bound
        assert (address, wanted) == ("0.0.0.0", 8443)
        assert ask_as("broker.test", port, workspace) == ask_as("Broker.TEST", port, workspace) == 200
        with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            ask_as("one.fleet.test", port, workspace)
        assert result_of(owner.act("status"))["waiting"] == 0


def test_an_interface_gets_the_owners_certificate_and_loopback_keeps_the_workspaces(workspace, bound):
    write_workspace(workspace.root, host_table(listen=ELSEWHERE, url=f"https://{ELSEWHERE}", port=9000))
    with served(workspace, port=None), Owner(root=workspace.root) as local:
        outer, inner = bound
        assert (outer[:2], inner[:2]) == ((ELSEWHERE, 9000), ("127.0.0.1", outer[2]))
        assert ask_as(ELSEWHERE, outer[2], workspace) == 200
        assert local.act("status").status == "succeeded"
        with Owner(root=workspace.root, port=outer[2]) as misled, pytest.raises(Refusal) as refusal:
            misled.act("status")
        assert refusal.value.code == "untrusted_host"


def test_without_a_certificate_it_refuses_before_it_binds(workspace, bound):
    write_workspace(workspace.root, '[host]\nlisten = "0.0.0.0"')
    with pytest.raises(SetupError, match="needs `certificate`, `key` and `url`"), served(workspace):
        pass
    assert bound == []
    assert not workspace.host_file.exists()


def checked(workspace, table):
    identity.create(workspace)
    return list(addresses(workspace, parse_config(table, workspace.config).host))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("", ["127.0.0.1"]),
        ('[host]\nlisten = "::1"', ["::1", "127.0.0.1"]),
        (host_table(), ["127.0.0.1"]),
        (host_table(listen="::", url="https://one.fleet.test"), ["::", "127.0.0.1"]),
    ],
)
def test_only_an_explicit_address_leaves_loopback(workspace, table, expected):
    assert checked(workspace, table) == expected


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"listen": "::", "certificate": None, "key": None, "url": None}, "needs `certificate`"),
        ({"listen": ELSEWHERE, "key": None}, "needs `certificate`"),
        ({"url": None}, "needs `certificate`"),
        ({"listen": "localhost"}, "not an IP address"),
        ({"listen": ""}, "not an IP address"),
        ({"url": "http://broker.test"}, "is `https://NAME`"),
        ({"url": "https://broker.test/api"}, "is `https://NAME`"),
        ({"listen": "0.0.0.0", "url": f"https://{ELSEWHERE}"}, "use a DNS name"),
        ({"url": "https://other.test"}, "is not for `other.test`.*`broker.test`"),
        ({"url": "https://a.b.fleet.test"}, "is not for"),
        ({"certificate": "missing.pem"}, "missing.pem"),
        ({"key": "external-tls/server.key"}, "cannot use"),
    ],
)
def test_a_mistake_is_named(workspace, settings, words):
    with pytest.raises(SetupError, match=words):
        checked(workspace, host_table(**settings))


def test_an_expired_certificate_is_refused(workspace):
    make_certificate(workspace.root, "broker.test", days=-1)
    with pytest.raises(SetupError, match="is valid only from"):
        checked(workspace, host_table())
