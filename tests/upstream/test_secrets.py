import pytest
from mcp.shared.exceptions import MCPError

from broker.config.models import validate
from broker.config.upstreams import Upstream
from broker.domain.errors import BrokerError
from broker.upstream.address import Scrubber, read_address
from broker.upstream.transports import explain
from broker.workspace import Workspace


def test_a_key_in_a_secret_url_is_masked_on_its_own():
    scrubber = Scrubber(["https://mcp.example.com/servers/k3Jd9sLq0Zx8Vb2Nm4Tw/mcp?sig=a1b2c3d4e5"])
    said = "servers at mcp.example.com know no k3Jd9sLq0Zx8Vb2Nm4Tw or a1b2c3d4e5"
    assert scrubber.text(said) == "servers at mcp.example.com know no [secret] or [secret]"


def test_a_secret_with_quotes_is_masked_in_a_refusal_to_connect():
    secret = """it's-"mine"-4711"""
    reason = explain(MCPError(-32000, f"wrong password {secret}"))
    assert Scrubber([secret]).text(reason) == "it answered: wrong password [secret]"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"url": {"env": "SECRET"}}, "http:// or https://"),
        ({"url": "https://me:hunter2@127.0.0.1/mcp"}, "belongs in a secret"),
    ],
)
def test_a_url_that_cannot_be_used_is_named_and_not_shown(tmp_path, monkeypatch, table, message):
    monkeypatch.setenv("SECRET", "127.0.0.1/mcp?key=hunter2")
    with pytest.raises(BrokerError, match=message) as caught:
        read_address("s", validate(Upstream, table), Workspace(tmp_path))
    assert "hunter2" not in str(caught.value)
